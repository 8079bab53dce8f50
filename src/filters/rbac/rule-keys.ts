// Works out what text a request must have for a rule to hold, which is what rules are indexed by.
import type { StringMatcher } from '../../resources/model/matchers';
import { ANY_TEXT, type Rule, type Subject } from './rules';

export type Literal = Exclude<StringMatcher, { kind: 'regex' }>;

/** It is met if a reading of the subject matches the text. */
export interface Key {
  readonly subject: Subject;
  readonly text: Literal;
  /** Whether every reading counts, and whether the key is met if the subject is unknown. */
  readonly inDoubt: boolean;
  /** It is the same for keys that differ only in their text's value. */
  readonly table: string;
}

/** A rule can hold only if this is met. `all` of none always is, and `any` of none never is. */
export type Need = Key | { readonly all: readonly Need[] } | { readonly any: readonly Need[] };

const NOTHING: Need = { all: [] };
/** A literal character, an escaped one, a class, a quantifier, a group's start, or other syntax. */
const TOKEN =
  /([^\\[{()|.^$?*+])|\\([^\w\x80-\u{10ffff}])|\\[dswb]|\[(?!\^\])(?:[^\\[\]]|\\[^Q])+\]|([?*+]|\{\d+(?:,\d*)?\})|\((?:\?:|(?!\?))|[)|.^$]/guy;

export function needOf(rule: Rule, inDoubt: boolean): Need {
  if (typeof rule === 'boolean') return rule ? NOTHING : { any: [] };
  const keys = (subject: Subject, literals: readonly Literal[]): Need => ({
    all: literals.map(text => ({
      subject,
      text,
      inDoubt,
      table: JSON.stringify([subject, text.kind, text.ignoreCase, inDoubt]),
    })),
  });
  switch (rule.kind) {
    case 'and':
    case 'or':
    case 'either': {
      const needs = rule.rules.map(member => needOf(member, inDoubt));
      const isAny = rule.kind === 'or' || (rule.kind === 'either' && inDoubt);
      return isAny ? { any: needs } : { all: needs };
    }
    case 'text':
      return keys(rule.subject, literalsOf(rule.text));
    case 'json': {
      // No matcher holds for a value that is absent.
      const path = rule.path.slice(0, -1);
      if (path.length === 0) return NOTHING;
      return keys(
        { kind: 'metadataKeys', filter: rule.filter, path },
        inOrder(rule.path.slice(-1)),
      );
    }
    case 'template':
      return keys(rule.subject, inOrder(rule.template.literals));
    case 'header': {
      const { name, test, invert, missingIsEmpty } = rule.header;
      if (invert || missingIsEmpty || (test.kind === 'present' && !test.present)) return NOTHING;
      const text = test.kind === 'present' || test.kind === 'range' ? ANY_TEXT : test;
      return keys({ kind: 'header', name }, literalsOf(text));
    }
    default:
      return NOTHING;
  }
}

function literalsOf(text: StringMatcher): readonly Literal[] {
  return text.kind === 'regex' ? inOrder(runsOf(text.regex.source)) : [text];
}

/** The first run begins the text and the last one ends it, with anything at all between them. */
function inOrder(runs: readonly string[]): Literal[] {
  const last = runs.length - 1;
  return runs.flatMap((value, i): Literal | [] => {
    const kind = last === 0 ? 'exact' : i === 0 ? 'prefix' : i === last ? 'suffix' : 'contains';
    return value ? { kind, value, ignoreCase: false } : [];
  });
}

/**
 * The runs of plain text in a regex, outside its groups, such as `/ns/shop/` in Istio's test of a
 * namespace. It gives none if it meets syntax that it does not know, such as a flag.
 */
function runsOf(regex: string): string[] {
  const source = regex.replace(/^\^(?![?*+{])/, '');
  const runs: string[][] = [[]];
  let [depth, read] = [0, 0];
  for (const [token, plain, escaped, quantifier] of source.matchAll(TOKEN)) {
    read += token.length;
    if (token.startsWith('(')) depth++;
    if (token === ')') depth--;
    if (depth > 0 || (token === '$' && read === source.length)) continue;
    if (token === '|') return [];
    // What a quantifier follows may be left out or repeated.
    if (quantifier) runs.at(-1)?.pop();
    const character = plain ?? escaped;
    if (character) runs.at(-1)?.push(character);
    else runs.push([]);
  }
  return read === source.length ? runs.map(run => run.join('')) : [];
}
