// Matchers of headers, query parameters and other text.
import { messageOf } from '../util/errors';
import { snakeCase, truncate } from '../util/text';
import type * as wire from '../wire/config';
import type { PathMatcher, Regex, StringMatcher, ValueMatcher } from './model/matchers';
import type { Validation } from './validation';

export function validateHeader(message: wire.HeaderMatcher, check: Validation): ValueMatcher {
  if (!message.name) check.reject('name', 'is required');
  return {
    name: message.name.toLowerCase(),
    test: validateHeaderTest(message, check),
    invert: message.invertMatch,
    missingIsEmpty: message.treatMissingHeaderAsEmpty,
  };
}

function validateHeaderTest(message: wire.HeaderMatcher, check: Validation): ValueMatcher['test'] {
  const { stringMatch, exactMatch, safeRegexMatch, rangeMatch, presentMatch } = message;
  if (stringMatch) return check.within('string_match', () => validateString(stringMatch, check));
  if (exactMatch != null) return textMatcher('exact', exactMatch, false);
  if (presentMatch != null) return { kind: 'present', present: presentMatch };
  if (safeRegexMatch) {
    return { kind: 'regex', regex: validateRegex('safe_regex_match', safeRegexMatch, check) };
  }
  if (rangeMatch) {
    return { kind: 'range', start: rangeMatch.start.toString(), end: rangeMatch.end.toString() };
  }
  for (const kind of PARTIAL_KINDS) {
    const value = message[`${kind}Match`];
    if (value === '') check.reject(snakeCase(`${kind}Match`), 'is empty');
    if (value) return textMatcher(kind, value, false);
  }
  // Envoy reads a name alone as a test for presence; gRPC has no such form.
  if (check.rules.bareHeaderMatchesPresence) return { kind: 'present', present: true };
  check.reject('', 'needs a condition, such as `string_match` or `present_match`');
}

export function validateQueryParameter(
  { name, stringMatch, presentMatch }: wire.QueryParameterMatcher,
  check: Validation,
): ValueMatcher {
  if (!name) check.reject('name', 'is required');
  const test: ValueMatcher['test'] = stringMatch
    ? check.within('string_match', () => validateString(stringMatch, check))
    : { kind: 'present', present: presentMatch ?? true };
  return { name, test, invert: false, missingIsEmpty: false };
}

const PARTIAL_KINDS = ['prefix', 'suffix', 'contains'] as const;

export function validateString(message: wire.StringMatcher, check: Validation): StringMatcher {
  const { exact, safeRegex, ignoreCase } = message;
  if (exact != null) return textMatcher('exact', exact, ignoreCase);
  if (safeRegex) return { kind: 'regex', regex: validateRegex('safe_regex', safeRegex, check) };
  for (const kind of PARTIAL_KINDS) {
    const value = message[kind];
    if (value === '') check.reject(kind, 'is empty');
    if (value) return textMatcher(kind, value, ignoreCase);
  }
  check.reject('', 'needs one of `exact`, `prefix`, `suffix`, `contains` and `safe_regex`');
}

export function validateRegex(
  field: string,
  message: Pick<wire.RegexMatcher, 'regex'>,
  check: Validation,
): Regex {
  const { compileRegex } = require('./regex') as typeof import('./regex');
  try {
    return compileRegex(message.regex, check);
  } catch (error) {
    // Neither the expression nor the part of it that RE2 quotes is repeated: it may hold a secret.
    const why = truncate(messageOf(error).replace(/: `.*/s, ''), 200);
    check.reject(`${field}.regex`, `is not a usable RE2 regex: ${why}`);
  }
}

export function matchesString(matcher: StringMatcher | PathMatcher, text: string): boolean {
  if (matcher.kind === 'regex') return matcher.regex.matches(text);
  const { value } = matcher;
  const subject = matcher.ignoreCase ? text.toLowerCase() : text;
  switch (matcher.kind) {
    case 'exact':
      return subject === value;
    case 'prefix':
      return subject.startsWith(value);
    case 'suffix':
      return subject.endsWith(value);
    case 'contains':
      return subject.includes(value);
    case 'segments':
      return subject.startsWith(value) && (subject[value.length] ?? '/') === '/';
  }
}

export function textMatcher<Kind>(
  kind: Kind,
  value: string,
  ignoreCase: boolean,
): { kind: Kind; value: string; ignoreCase: boolean } {
  return { kind, value: ignoreCase ? value.toLowerCase() : value, ignoreCase };
}
