// Finds the policy that a request matches. Long lists are indexed, and the tests that cost most are
// answered once for each connection or gRPC method, at a byte for each answer.
import { LRUCache } from 'lru-cache';
import { matchesString } from '../../resources/matchers';
import type { StringMatcher, ValueMatcher } from '../../resources/model/matchers';
import { matchesValue } from '../../routing/match';
import type { Peer } from '../../routing/request';
import type { StreamRequest } from '../../routing/stream';
import { type Check, Facts } from './facts';

/** A shorter list is quicker to try in turn. */
const MIN_INDEXED = 8;
/** Callers choose their paths, so what is kept for them has a limit. */
const MAX_METHODS = 256;
const MAX_METHOD_LENGTH = 256;

/** The answers to tests that depend on one key alone. */
class Memo<Key> {
  private size = 0;

  constructor(
    private readonly store: {
      get(key: Key): Uint8Array | undefined;
      set(key: Key, answers: Uint8Array): unknown;
    },
    /** Undefined for a request whose answers are not kept. */
    private readonly keyOf: (facts: Facts) => Key | undefined,
  ) {}

  /** Every check is added before the first is run. */
  add(check: Check): Check {
    const slot = this.size++;
    return facts => {
      const key = this.keyOf(facts);
      if (key === undefined) return check(facts);
      let answers = this.store.get(key);
      if (!answers) this.store.set(key, (answers = new Uint8Array(this.size)));
      return (answers[slot] ||= check(facts) ? 1 : 2) === 1;
    };
  }
}

export class Engine {
  private readonly byConnection = new Memo<Peer>(new WeakMap(), ({ peer }) => peer);
  private readonly byMethod = new Memo<string>(
    new LRUCache<string, Uint8Array>({ max: MAX_METHODS }),
    ({ request: { isGrpc, path } }) =>
      isGrpc && path.length <= MAX_METHOD_LENGTH ? path : undefined,
  );
  private readonly first: (facts: Facts) => number;

  constructor(private readonly policies: readonly Policy[]) {
    this.first = this.compileList(policies.map(({ rule }) => rule));
  }

  /** The first policy that matches, if any does. */
  match(request: StreamRequest, peer: Peer): Policy | undefined {
    const position = this.first(new Facts(request, peer));
    return position < 0 ? undefined : this.policies[position];
  }

  /** What it returns gives the position of the first rule that holds, or -1. */
  private compileList(rules: readonly Rule[]): (facts: Facts) => number {
    const checks = rules.map(rule => this.compile(rule));
    if (rules.length < MIN_INDEXED) return facts => checks.findIndex(check => check(facts));
    const index = new RuleIndex(rules, checks);
    return facts => index.first(facts);
  }

  private compile(rule: Rule): Check {
    if (typeof rule === 'boolean') return () => rule;
    if (rule.kind === 'not') {
      const check = this.compile(rule.rule);
      return facts => !check(facts);
    }
    if (!('rules' in rule)) return this.compileTest(rule);
    if (rule.kind === 'or') {
      const first = this.compileList(rule.rules);
      return facts => first(facts) >= 0;
    }
    const checks = rule.rules.map(member => this.compile(member));
    return facts => checks.every(check => check(facts));
  }

  private compileTest(test: Test): Check {
    const check: Check = facts => answer(test, facts);
    if (!('text' in test) || test.text.kind !== 'regex') return check;
    return (test.kind === 'path' ? this.byMethod : this.byConnection).add(check);
  }
}

function answer(test: Test, facts: Facts): boolean {
  switch (test.kind) {
    case 'secure':
      return facts.peer.secure;
    case 'gateway':
      return facts.isGateway;
    case 'token':
      return facts.hasToken;
    case 'remoteIp':
    case 'clientIp':
    case 'localIp': {
      const bits = facts.address(test.kind);
      return bits ? bits.startsWith(test.prefix) : test.inDoubt;
    }
    case 'localPort': {
      const port = facts.peer.localPort;
      return port ? port >= test.start && port < test.end : test.inDoubt;
    }
    case 'path':
      return facts.paths(test.inDoubt).some(path => matchesString(test.text, path));
    case 'principal':
      return facts.principals(test.inDoubt).some(name => matchesString(test.text, name));
    case 'serverName':
      return facts.serverNames(test.inDoubt).some(name => matchesString(test.text, name));
    case 'header':
      return matchesHeader(test.header, test.inDoubt, facts);
  }
}

/** An inverted test holds if no reading matches, so for it more readings make a match less likely. */
function matchesHeader(header: ValueMatcher, inDoubt: boolean, facts: Facts): boolean {
  const values = facts.header(header.name, inDoubt !== header.invert);
  if (values.length <= 1) return matchesValue(header, values[0]);
  const matches = (value: string): boolean => matchesValue(header, value);
  return header.invert ? values.every(matches) : values.some(matches);
}

/**
 * Some questions have no sure answer: a fact is unknown, or Envoy, gRPC and the application would
 * each read it differently. `inDoubt` is the answer to give then, and is the one that counts against
 * the caller at that place in the rules.
 */
interface Doubtful {
  readonly inDoubt: boolean;
}

export type Test =
  /** `prefix` is in the form that `addressBits` gives. `clientIp` is after the trusted hops. */
  | (Doubtful & { readonly kind: 'remoteIp' | 'clientIp' | 'localIp'; readonly prefix: string })
  /** `start` is in the range, `end` is not. */
  | (Doubtful & { readonly kind: 'localPort'; readonly start: number; readonly end: number })
  | (Doubtful & {
      readonly kind: 'path' | 'principal' | 'serverName';
      readonly text: StringMatcher;
    })
  | (Doubtful & { readonly kind: 'header'; readonly header: ValueMatcher })
  /** Whether the connection has TLS, a gateway is asking, or the request carries a token. */
  | { readonly kind: 'secure' | 'gateway' | 'token' };

/** Permissions and principals alike. */
export type Rule =
  | boolean
  | Test
  | { readonly kind: 'and' | 'or'; readonly rules: readonly Rule[] }
  | { readonly kind: 'not'; readonly rule: Rule };

export interface Policy {
  readonly name: string;
  readonly rule: Rule;
}

export interface RuleSet {
  /** Whether a request must match a policy, or must match none. */
  readonly action: 'allow' | 'deny';
  /** In order of name, so that the one reported does not depend on the encoding. */
  readonly policies: readonly Policy[];
}

// Finds the few rules of a long list that a request could match, such as those of a block list.

/** A rule that has keys can match only if, for one of them, the subject begins with the prefix. */
interface Key {
  /** The kind of a test, or a header's name after `HEADER`. */
  readonly subject: string;
  readonly prefix: string;
}

interface Table {
  /** Positions in the list of rules, in order. */
  readonly byPrefix: Map<string, number[]>;
  readonly lengths: Set<number>;
}

const HEADER = 'header ';

class RuleIndex {
  private readonly tables = new Map<string, Table>();
  private readonly unkeyed: number[] = [];

  /** Each of `checks` answers the rule at its position. */
  constructor(
    rules: readonly Rule[],
    private readonly checks: readonly Check[],
  ) {
    const uses = new Map<string, number>();
    const idOf = ({ subject, prefix }: Key): string => `${subject} ${prefix}`;
    const usesOf = (key: Key): number => uses.get(idOf(key)) ?? 0;
    for (const test of rules.flatMap(testsOf)) {
      const key = keyOf(test);
      if (key) uses.set(idOf(key), usesOf(key) + 1);
    }
    rules.forEach((rule, position) => {
      const keys = keysOf(rule, usesOf);
      if (!keys) this.unkeyed.push(position);
      for (const key of keys ?? []) this.add(key, position);
    });
  }

  /** The position of the first rule that holds, or -1. */
  first(facts: Facts): number {
    let first = this.checks.length;
    for (const [subject, { byPrefix, lengths }] of this.tables) {
      const values = valuesOf(subject, facts);
      if (!values) {
        for (const positions of byPrefix.values()) first = this.search(positions, first, facts);
        continue;
      }
      for (const value of values) {
        for (const length of lengths) {
          const positions = length <= value.length && byPrefix.get(value.slice(0, length));
          if (positions) first = this.search(positions, first, facts);
        }
      }
    }
    first = this.search(this.unkeyed, first, facts);
    return first < this.checks.length ? first : -1;
  }

  /** The first of `positions` whose rule holds, if that comes before `limit`, and else `limit`. */
  private search(positions: readonly number[], limit: number, facts: Facts): number {
    for (const position of positions) {
      if (position >= limit) break;
      if (this.checks[position]?.(facts)) return position;
    }
    return limit;
  }

  private add({ subject, prefix }: Key, position: number): void {
    let table = this.tables.get(subject);
    if (!table) this.tables.set(subject, (table = { byPrefix: new Map(), lengths: new Set() }));
    table.lengths.add(prefix.length);
    if (!table.byPrefix.get(prefix)?.push(position)) table.byPrefix.set(prefix, [position]);
  }
}

/** Every reading of the subject. Undefined if it is unknown, so that any rule might match. */
function valuesOf(subject: string, facts: Facts): readonly string[] | undefined {
  switch (subject) {
    case 'path':
      return facts.paths(true);
    case 'principal':
      return facts.principals(true);
    case 'remoteIp':
    case 'clientIp':
    case 'localIp':
      return facts.address(subject) ? [facts.address(subject)] : undefined;
    default:
      return facts.header(subject.slice(HEADER.length), true);
  }
}

function keyOf(test: Test): Key | undefined {
  const literal = (subject: string, text: StringMatcher): Key | undefined =>
    (text.kind === 'exact' || text.kind === 'prefix') && !text.ignoreCase
      ? { subject, prefix: text.value }
      : undefined;
  if ('prefix' in test) return { subject: test.kind, prefix: test.prefix };
  if (test.kind === 'path' || test.kind === 'principal') return literal(test.kind, test.text);
  if (test.kind !== 'header') return undefined;
  const { name, test: text, invert, missingIsEmpty } = test.header;
  return invert || missingIsEmpty || !('value' in text) ? undefined : literal(HEADER + name, text);
}

function testsOf(rule: Rule): Test[] {
  if (typeof rule === 'boolean' || rule.kind === 'not') return [];
  return 'rules' in rule ? rule.rules.flatMap(testsOf) : [rule];
}

/** Of the parts that must all hold, it takes the one whose keys the fewest other rules share. */
function keysOf(rule: Rule, usesOf: (key: Key) => number): Key[] | undefined {
  if (typeof rule === 'boolean') return rule ? undefined : [];
  if (rule.kind === 'not') return undefined;
  if (!('rules' in rule)) {
    const key = keyOf(rule);
    return key && [key];
  }
  const parts = rule.rules.flatMap(member => {
    const keys = keysOf(member, usesOf);
    return keys ? [{ keys, uses: keys.reduce((most, key) => Math.max(most, usesOf(key)), 0) }] : [];
  });
  if (rule.kind === 'and') return parts.sort((a, b) => a.uses - b.uses)[0]?.keys;
  return parts.length === rule.rules.length ? parts.flatMap(({ keys }) => keys) : undefined;
}
