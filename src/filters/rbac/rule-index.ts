// Finds the few rules of a long list that a request could match. Each rule is filed under the keys
// that the fewest others share, and rules that still share one are filed again by what else they need.
import type { Facts } from './facts';
import { type Memo, type Source, sourceOf } from './memo';
import { type Key, type Need, needOf } from './rule-keys';
import type { Rule, Subject } from './rules';

export interface Entry<T> {
  readonly rule: Rule;
  readonly inDoubt: boolean;
  /** It must give undefined unless `rule` holds. */
  readonly decide: (facts: Facts) => T | undefined;
}

interface Candidate<T> extends Pick<Entry<T>, 'decide'> {
  readonly position: number;
  readonly need: Need;
  readonly keys: readonly Key[];
  /** The id of the last request that tried it, since one may meet many of its keys. */
  lastFacts: number;
}

/** One request's way through one list. It holds the earliest entry that has decided so far. */
interface Search<T> {
  readonly facts: Facts;
  position: number;
  result: T | undefined;
}

interface Scope {
  /** The tables that led here, which have nothing more to tell. */
  readonly used: readonly string[];
  /** How many more keys the list may file, so that its memory stays in proportion to its size. */
  readonly budget: { keys: number };
  readonly memo: Memo;
}

/** A shorter list is quicker to try in turn. */
const MIN_INDEXED = 8;
const MAX_FILINGS = 16;
/** This bounds the work for each character of a request. The rest of a key is left to its rule. */
const MAX_KEY_LENGTH = 256;

/** What it returns gives the result of the first entry that has one. Ask it once for each `Facts`. */
export function firstOf<T>(
  entries: readonly Entry<T>[],
  memo: Memo,
): (facts: Facts) => T | undefined {
  if (entries.length < MIN_INDEXED) {
    return facts => {
      for (const { decide } of entries) {
        const result = decide(facts);
        if (result !== undefined) return result;
      }
      return undefined;
    };
  }
  const budget = { keys: 0 };
  const all = new Bucket<T>({ used: [], budget, memo });
  entries.forEach(({ rule, inDoubt, decide }, position) => {
    const need = needOf(rule, inDoubt);
    const keys = keysIn(need);
    budget.keys += MAX_FILINGS * (keys.length + 1);
    all.add({ position, need, keys, decide, lastFacts: 0 });
  });
  return facts => {
    const search: Search<T> = { facts, position: Infinity, result: undefined };
    all.search(search);
    return search.result;
  };
}

/** Rules in their list's order. A long one is indexed when a request first reaches it. */
class Bucket<T> {
  private candidates: Candidate<T>[] = [];
  private groups: Group<T>[] | undefined = undefined;
  private lastFacts = 0;

  constructor(private readonly scope: Scope) {}

  add(candidate: Candidate<T>): void {
    if (this.candidates.at(-1) !== candidate) this.candidates.push(candidate);
  }

  search(search: Search<T>): void {
    if (this.lastFacts === search.facts.id) return;
    this.lastFacts = search.facts.id;
    for (const group of (this.groups ??= this.index())) {
      for (const bucket of group.find(search.facts)) bucket.search(search);
    }
    for (const candidate of this.candidates) {
      if (candidate.position >= search.position) return;
      if (candidate.lastFacts === search.facts.id) continue;
      candidate.lastFacts = search.facts.id;
      const result = candidate.decide(search.facts);
      if (result === undefined) continue;
      search.position = candidate.position;
      search.result = result;
    }
  }

  /** Moves the candidates that have keys into tables. */
  private index(): Group<T>[] {
    const { candidates, scope } = this;
    const size = candidates.reduce((sum, { keys }) => sum + keys.length + 1, 0);
    if (candidates.length < MIN_INDEXED || size > scope.budget.keys) return [];
    scope.budget.keys -= size;
    const uses = new Map<string, Map<string, number>>();
    for (const { table, text } of candidates.flatMap(({ keys }) => keys)) {
      if (scope.used.includes(table)) continue;
      const counts = ensure(uses, table, () => new Map<string, number>());
      counts.set(text.value, (counts.get(text.value) ?? 0) + 1);
    }
    const groups = new Map<string, Group<T>>();
    this.candidates = candidates.filter(candidate => {
      const rarest = rarestKeys(candidate.need, key => uses.get(key.table)?.get(key.text.value));
      for (const key of rarest?.keys ?? []) {
        const [names, name] = namesOf(key.subject);
        const source = sourceOf(key.subject);
        const id = JSON.stringify([names, source]);
        const group = ensure(groups, id, () => new Group<T>(names, source, scope));
        group.add(name, key, candidate);
      }
      return !rarest;
    });
    return [...groups.values()];
  }
}

/** The tables of all headers, or of all the keys of one object, of which a request has only a few. */
class Group<T> {
  private readonly tables = new Map<string, Table<T>>();
  private readonly byName = new Map<string, Table<T>[]>();
  /** Gives the buckets whose keys a request meets. */
  readonly find: (facts: Facts) => readonly Bucket<T>[];

  constructor(
    private readonly names: Subject | undefined,
    source: Source | undefined,
    private readonly scope: Scope,
  ) {
    this.find = scope.memo.of(source, facts => this.search(facts));
  }

  add(name: string, key: Key, candidate: Candidate<T>): void {
    ensure(this.tables, key.table, () => {
      const table = new Table<T>(key, { ...this.scope, used: [...this.scope.used, key.table] });
      ensure(this.byName, name, () => []).push(table);
      return table;
    }).add(key.text.value, candidate);
  }

  private search(facts: Facts): Bucket<T>[] {
    const isLarge = this.names && this.byName.size >= MIN_INDEXED;
    const names = isLarge ? facts.read(this.names, true) : undefined;
    const tables = names
      ? [...new Set(names)].flatMap(name => this.byName.get(name) ?? [])
      : this.tables.values();
    const found: Bucket<T>[] = [];
    for (const table of tables) table.search(facts, found);
    return found.length > MIN_INDEXED ? [...new Set(found)] : found;
  }
}

/** Rules by the text that one subject must be, begin with, end with or contain. */
class Table<T> {
  /** These are by exact text, or else by the number of a node in the trie. */
  private readonly buckets = new Map<string | number, Bucket<T>>();
  /** The trie's edges. It reads seven bits of a character, and so may only find too many rules. */
  private readonly edges = new Map<number, number>();
  private readonly ifUnknown: Bucket<T>;

  constructor(
    private readonly key: Key,
    private readonly scope: Scope,
  ) {
    this.ifUnknown = new Bucket(scope);
  }

  add(text: string, candidate: Candidate<T>): void {
    const { edges, key } = this;
    const isExact = key.text.kind === 'exact';
    let node = 0;
    for (let i = 0; !isExact && i < Math.min(text.length, MAX_KEY_LENGTH); i++) {
      node = ensure(edges, this.edge(node, text, i), () => edges.size + 1);
    }
    ensure(this.buckets, isExact ? text : node, () => new Bucket<T>(this.scope)).add(candidate);
    if (key.inDoubt) this.ifUnknown.add(candidate);
  }

  /** Adds to `found` the buckets whose text a request has. */
  search(facts: Facts, found: Bucket<T>[]): void {
    const { subject, inDoubt, text } = this.key;
    const readings = facts.read(subject, inDoubt);
    if (!readings) return void found.push(this.ifUnknown);
    for (const reading of readings) {
      const value = text.ignoreCase ? reading.toLowerCase() : reading;
      const whole = this.buckets.get(text.kind === 'exact' ? value : 0);
      if (whole) found.push(whole);
      const starts = text.kind === 'contains' ? value.length : Number(text.kind !== 'exact');
      for (let start = 0; start < starts; start++) this.walk(value, start, found);
    }
  }

  private walk(value: string, start: number, found: Bucket<T>[]): void {
    let node: number | undefined = 0;
    for (let i = start; i < value.length; i++) {
      node = this.edges.get(this.edge(node, value, i));
      if (node === undefined) return;
      const bucket = this.buckets.get(node);
      if (bucket) found.push(bucket);
    }
  }

  /** A suffix is read from its end. */
  private edge(node: number, text: string, i: number): number {
    const at = this.key.text.kind === 'suffix' ? text.length - 1 - i : i;
    return node * 128 + (text.charCodeAt(at) & 127);
  }
}

function ensure<K, V>(map: Map<K, V>, key: K, create: () => V): V {
  let value = map.get(key);
  if (value === undefined) map.set(key, (value = create()));
  return value;
}

/** The subject that lists the names that a request has, and the name that this subject needs. */
function namesOf(subject: Subject): [Subject | undefined, string] {
  if (subject.kind === 'header' && !subject.name.startsWith(':')) {
    return [{ kind: 'headerNames' }, subject.name];
  }
  if (!('path' in subject) || subject.path.length < 2) return [undefined, ''];
  const { filter, path } = subject;
  return [{ kind: 'metadataKeys', filter, path: path.slice(0, -1) }, path.at(-1) ?? ''];
}

function keysIn(need: Need): Key[] {
  return 'table' in need ? [need] : ('all' in need ? need.all : need.any).flatMap(keysIn);
}

/** Keys of which one must be met, and how many rules share the commonest. There may be none such. */
function rarestKeys(
  need: Need,
  usesOf: (key: Key) => number | undefined,
): { keys: Key[]; uses: number } | undefined {
  if ('table' in need) {
    const uses = usesOf(need);
    return uses === undefined ? undefined : { keys: [need], uses };
  }
  const members = 'all' in need ? need.all : need.any;
  const parts = members.flatMap(member => rarestKeys(member, usesOf) ?? []);
  parts.sort((a, b) => a.uses - b.uses);
  if ('all' in need) return parts[0];
  if (parts.length < members.length) return undefined;
  return { keys: parts.flatMap(({ keys }) => keys), uses: parts.at(-1)?.uses ?? 0 };
}
