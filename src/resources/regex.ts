import { LRUCache } from 'lru-cache';
import { RE2JS } from 're2js';
import type { Regex } from './model/matchers';

const MAX_SOURCE_LENGTH = 10_000;
const MAX_PROGRAM_SIZE = 10_000;
/** Ignoring case, a range is compiled one code point at a time: milliseconds for a wide one. */
const MAX_WIDE_FOLDED_RANGES = 16;
const IGNORES_CASE = /\(\?[a-zA-Z]*i/;
const WIDE_RANGE_END = /-(?:\\x\{|[\u0100-\uffff])/g;

class CompiledRegex implements Regex {
  readonly #program: RE2JS;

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
    if (this.#program.programSize() > MAX_PROGRAM_SIZE) {
      throw new Error(`it compiles to more than the limit of ${MAX_PROGRAM_SIZE} instructions`);
    }
  }

  matches(text: string): boolean {
    return this.#program.matches(text);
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
const compiled = new LRUCache<string, WeakRef<Regex>>({
  max: 1024,
  maxSize: 256 * 1024,
  sizeCalculation: (_, source) => source.length + 1,
});

/** Throws if `source` is not valid RE2. */
export function compileRegex(source: string): Regex {
  let regex = compiled.get(source)?.deref();
  if (!regex) compiled.set(source, new WeakRef((regex = new CompiledRegex(source))));
  return regex;
}
