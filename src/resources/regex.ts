import { LRUCache } from 'lru-cache';
import { RE2JS } from 're2js';
import type { Regex } from './model/matchers';
import type { Validation } from './validation';

const MAX_SOURCE_LENGTH = 10_000;
const MAX_PROGRAM_SIZE = 10_000;
/** Seventy bytes of source can compile to most of a megabyte. */
const MAX_RESOURCE_PROGRAM_SIZE = 1_000_000;
/** Ignoring case, a range is compiled one code point at a time: milliseconds for a wide one. */
const MAX_WIDE_FOLDED_RANGES = 16;
const IGNORES_CASE = /\(\?[a-zA-Z]*i/;
const WIDE_RANGE_END = /-(?:\\x\{|[\u0100-\uffff])/g;

class CompiledRegex implements Regex {
  readonly #program: RE2JS;
  #folded: RE2JS | undefined;

  constructor(readonly source: string) {
    if (source.length > MAX_SOURCE_LENGTH) {
      throw new Error(`it is longer than the limit of ${MAX_SOURCE_LENGTH} characters`);
    }
    const wideRanges = IGNORES_CASE.test(source) ? (source.match(WIDE_RANGE_END)?.length ?? 0) : 0;
    if (wideRanges > MAX_WIDE_FOLDED_RANGES) {
      const limit = `the limit of ${MAX_WIDE_FOLDED_RANGES} Unicode ranges`;
      throw new Error(`it ignores case in more than ${limit}`);
    }
    this.#program = RE2JS.compile(source);
  }

  get size(): number {
    return this.#program.programSize();
  }

  matches(text: string): boolean {
    return this.#program.matches(text);
  }

  /** A range of wide characters is slow to fold, so an expression that has one keeps its case. */
  matchesIgnoringCase(text: string): boolean {
    this.#folded ??= this.source.match(WIDE_RANGE_END)
      ? this.#program
      : RE2JS.compile(this.source, RE2JS.CASE_INSENSITIVE);
    return this.#folded.matches(text);
  }

  firstMatch(text: string): string | undefined {
    const matcher = this.#program.matcher(text);
    return matcher.find() ? text.slice(matcher.start(), matcher.end()) : undefined;
  }

  replaceAll(text: string, substitution: string): string {
    const matcher = this.#program.matcher(text);
    const groups = this.#program.groupCount();
    const expand = (_: string, next: string): string => {
      if (next === '\\') return next;
      return Number(next) <= groups ? (matcher.group(Number(next)) ?? '') : '';
    };
    let result = '';
    let copied = -1;
    while (matcher.find()) {
      const [start, end] = [matcher.start(), matcher.end()];
      // RE2 passes over an empty match that directly follows another match.
      if (end === copied) continue;
      result +=
        text.slice(Math.max(copied, 0), start) + substitution.replace(/\\([\d\\])/g, expand);
      copied = end;
    }
    return result + text.slice(Math.max(copied, 0));
  }
}

/** Weak, so that an update reuses the expressions in service but retired ones are not kept. */
const compiled = new LRUCache<string, WeakRef<CompiledRegex>>({
  max: 1024,
  maxSize: 256 * 1024,
  sizeCalculation: (_, source) => source.length + 1,
});

/** The expressions of each resource being validated, and their size in all. */
const tallies = new WeakMap<Validation, { size: number; known: Map<string, CompiledRegex> }>();

/** Throws if `source` is not valid RE2, or is past a limit. */
export function compileRegex(source: string, check: Validation): Regex {
  const tally = tallies.get(check) ?? { size: 0, known: new Map<string, CompiledRegex>() };
  tallies.set(check, tally);
  let regex = tally.known.get(source);
  // Some faults are only reported, and validation goes on: it must not go on compiling.
  if (!regex && tally.size <= MAX_RESOURCE_PROGRAM_SIZE) {
    regex = compiled.get(source)?.deref() ?? new CompiledRegex(source);
    compiled.set(source, new WeakRef(regex));
    tally.size += regex.size;
    tally.known.set(source, regex);
  }
  if (regex && regex.size > MAX_PROGRAM_SIZE) {
    throw new Error(`it compiles to more than the limit of ${MAX_PROGRAM_SIZE} instructions`);
  }
  if (!regex || tally.size > MAX_RESOURCE_PROGRAM_SIZE) {
    const limit = `the limit of ${MAX_RESOURCE_PROGRAM_SIZE} instructions`;
    throw new Error(`it takes the resource's expressions over ${limit} in all`);
  }
  return regex;
}
