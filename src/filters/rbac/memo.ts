// Remembers what depends on a connection alone, or on one token's claims, since both come again.
import type { MetadataPath } from '../metadata';
import type { Facts } from './facts';
import type { Rule, Subject } from './rules';

/** What an answer depends on: the connection, or the value of one key of the metadata. */
export type Source = 'peer' | MetadataPath;

/** So that a connection's memory does not grow with the rules that its requests try. */
const MAX_ANSWERS = 32;
const OF_PEER = new Set([
  ...[
    'principal',
    'serverName',
    'san',
    'sanList',
    'certificateSubject',
    'hasTls',
    'hasCertificate',
  ],
  ...['directIp', 'remoteIp', 'localIp', 'localPort'],
]);

export class Memo {
  private readonly answers = new WeakMap<object, Map<unknown, unknown>>();

  /** `compute` must read nothing but `source`. With none, nothing is remembered. */
  of<T>(source: Source | undefined, compute: (facts: Facts) => T): (facts: Facts) => T {
    if (!source) return compute;
    return facts => {
      const key = source === 'peer' ? facts.peer : facts.metadata(source);
      if (typeof key !== 'object' || !key) return compute(facts);
      let answers = this.answers.get(key);
      // Other metadata is made for each request.
      if (!answers && (source === 'peer' || Object.isFrozen(key))) {
        this.answers.set(key, (answers = new Map()));
      }
      const known = answers?.get(compute) as T | undefined;
      if (known !== undefined) return known;
      const answer = compute(facts);
      if (answers && answers.size < MAX_ANSWERS) answers.set(compute, answer);
      return answer;
    };
  }
}

/** Gives undefined for what may differ with each request, or depends on several sources. */
export function sourceOf(item: Rule | Subject): Source | undefined {
  if (typeof item === 'boolean') return undefined;
  if ('filter' in item) return { filter: item.filter, path: item.path.slice(0, 1) };
  if (item.kind === 'text') return sourceOf(item.subject);
  if (item.kind === 'bits') return sourceOf(item.of);
  if (item.kind === 'not') return sourceOf(item.rule);
  if (!('rules' in item)) return OF_PEER.has(item.kind) ? 'peer' : undefined;
  const source = item.rules[0] === undefined ? undefined : sourceOf(item.rules[0]);
  return source && item.rules.slice(1).every(rule => isSame(sourceOf(rule), source))
    ? source
    : undefined;
}

function isSame(one: Source | undefined, other: Source): boolean {
  if (typeof one !== 'object' || typeof other !== 'object') return one === other;
  return one.filter === other.filter && one.path[0] === other.path[0];
}
