// Matchers of the dynamic metadata that filters leave for one another in `Stream.metadata`.
import { matchesString, validateString } from '../resources/matchers';
import type { StringMatcher } from '../resources/model/matchers';
import type { Validation } from '../resources/validation';
import type { envoy } from '../wire/generated/rbac';

export interface MetadataPath {
  /** The namespace. */
  readonly filter: string;
  /** It has at least one key. */
  readonly path: readonly string[];
}

export interface MetadataMatcher extends MetadataPath {
  readonly value: JsonMatcher;
  readonly invert: boolean;
}

/** Envoy's `ValueMatcher`. */
export type JsonMatcher =
  | { readonly kind: 'equal'; readonly value: null | boolean | number }
  /** `start` is in the range, `end` is not. */
  | { readonly kind: 'range'; readonly start: number; readonly end: number }
  | { readonly kind: 'string'; readonly text: StringMatcher }
  /** A container is a list or an object. */
  | { readonly kind: 'present' | 'container' }
  | { readonly kind: 'list'; readonly oneOf: JsonMatcher }
  | { readonly kind: 'or'; readonly matchers: readonly JsonMatcher[] };

type Metadata = ReadonlyMap<string, unknown>;

export function validateMetadataMatcher(
  message: envoy.type.matcher.v3.MetadataMatcher,
  check: Validation,
): MetadataMatcher {
  return {
    ...validateMetadataPath(message, check),
    value: validateJsonMatcher('value', message.value, check),
    invert: message.invert,
  };
}

export function validateMetadataPath(
  { filter, path }: { filter: string; path: readonly { key: string }[] },
  check: Validation,
): MetadataPath {
  if (!filter) check.reject('filter', 'is required');
  if (path.length === 0) check.reject('path', 'needs at least one entry');
  const keys = check.each('path', path, ({ key }) => key || check.reject('key', 'is required'));
  return { filter, path: keys };
}

export function validateJsonMatcher(
  field: string,
  message: envoy.type.matcher.v3.ValueMatcher | null | undefined,
  check: Validation,
): JsonMatcher {
  if (!message) check.reject(field, 'is required');
  return check.within(field, () => validatePattern(message, check));
}

function validatePattern(
  message: envoy.type.matcher.v3.ValueMatcher,
  check: Validation,
): JsonMatcher {
  const { doubleMatch, stringMatch, boolMatch, presentMatch, listMatch, orMatch } = message;
  if (message.nullMatch) return { kind: 'equal', value: null };
  if (boolMatch != null) return { kind: 'equal', value: boolMatch };
  if ([doubleMatch?.exact, doubleMatch?.range?.start, doubleMatch?.range?.end].includes(NaN)) {
    check.reject('double_match', 'has a NaN, which nothing would match');
  }
  if (doubleMatch?.exact != null) return { kind: 'equal', value: doubleMatch.exact };
  if (doubleMatch?.range) return { kind: 'range', ...doubleMatch.range };
  if (stringMatch) {
    const text = check.within('string_match', () => validateString(stringMatch, check));
    return { kind: 'string', text };
  }
  // In Envoy, `present_match: false` matches nothing, not even a value that is absent.
  if (presentMatch != null)
    return presentMatch ? { kind: 'present' } : { kind: 'or', matchers: [] };
  if (listMatch) {
    return {
      kind: 'list',
      oneOf: validateJsonMatcher('list_match.one_of', listMatch.oneOf, check),
    };
  }
  if (!orMatch) check.reject('', 'needs a condition, such as `string_match` or `present_match`');
  const field = 'or_match.value_matchers';
  if (orMatch.valueMatchers.length < 2) check.reject(field, 'needs at least two entries');
  const matchers = check.each(field, orMatch.valueMatchers, item => validatePattern(item, check));
  return { kind: 'or', matchers };
}

/**
 * Undefined if no filter supplies the first key of the path. Envoy's answer might then come from a
 * filter that we lack, so the caller must take whichever answer is the more secure.
 */
export function matchesMetadata(matcher: MetadataMatcher, metadata: Metadata): boolean | undefined {
  if (!isSupplied(matcher, metadata)) return undefined;
  return matchesJson(matcher.value, metadataValue(matcher, metadata)) !== matcher.invert;
}

/** A filter that can supply a key sets it whenever it runs, if only to `undefined`. */
export function isSupplied({ filter, path }: MetadataPath, metadata: Metadata): boolean {
  return has(metadata.get(filter), path[0] ?? '');
}

/** Undefined if it is absent. */
export function metadataValue({ filter, path }: MetadataPath, metadata: Metadata): unknown {
  let value = metadata.get(filter);
  for (const key of path) value = has(value, key) ? value[key] : undefined;
  return value;
}

/** A path goes through objects alone, and never into a list or a prototype. */
function has(value: unknown, key: string): value is Record<string, unknown> {
  return typeof value === 'object' && !!value && !Array.isArray(value) && Object.hasOwn(value, key);
}

export function matchesJson(matcher: JsonMatcher, value: unknown): boolean {
  switch (matcher.kind) {
    case 'equal':
      return value === matcher.value;
    case 'range':
      return typeof value === 'number' && value >= matcher.start && value < matcher.end;
    case 'string':
      return typeof value === 'string' && matchesString(matcher.text, value);
    case 'present':
      return value !== undefined;
    case 'container':
      return typeof value === 'object' && value !== null;
    case 'list':
      return Array.isArray(value) && value.some(item => matchesJson(matcher.oneOf, item));
    case 'or':
      return matcher.matchers.some(one => matchesJson(one, value));
  }
}
