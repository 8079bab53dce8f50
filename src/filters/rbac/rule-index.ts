// Finds the few rules of a long list that a request could match, such as those of a block list.
import type { StringMatcher } from '../../resources/model/matchers';
import type { Rule, Test } from './engine';
import type { Check, Facts } from './facts';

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

export class RuleIndex {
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
