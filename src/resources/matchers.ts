import { messageOf } from '../util/errors';
import { quote, snakeCase, truncate } from '../util/text';
import type * as wire from '../wire/config';
import type { PathMatcher, Regex, StringMatcher, ValueMatcher } from './model/matchers';
import type { RouteMatch } from './model/routes';
import type { Validation } from './validation';

export function validateRouteMatch(message: wire.RouteMatch, check: Validation): RouteMatch {
  const { runtimeFraction } = message;
  return {
    path: validatePath(message, check),
    headers: check.each('headers', message.headers, header => validateHeader(header, check)),
    query: check.each('query_parameters', message.queryParameters, parameter =>
      validateQueryParameter(parameter, check),
    ),
    grpcOnly: Boolean(message.grpc),
    fraction: runtimeFraction
      ? check.fraction('runtime_fraction.default_value', runtimeFraction.defaultValue)
      : 1,
    ...(runtimeFraction?.runtimeKey && { fractionKey: runtimeFraction.runtimeKey }),
  };
}

function validatePath(message: wire.RouteMatch, check: Validation): PathMatcher {
  const { prefix, path, pathSeparatedPrefix, safeRegex } = message;
  const ignoreCase = message.caseSensitive?.value === false;
  if (path != null) return text('exact', path, ignoreCase);
  if (prefix != null) return text('prefix', prefix, ignoreCase);
  if (pathSeparatedPrefix != null) {
    if (check.context.profile === 'envoy' && !/^[^?#]+[^?#/]$/.test(pathSeparatedPrefix)) {
      check.reject('path_separated_prefix', 'must be a path with no query and no final slash');
    }
    return text('segments', pathSeparatedPrefix, ignoreCase);
  }
  if (safeRegex) return { kind: 'regex', regex: validateRegex('safe_regex', safeRegex, check) };
  check.reject('', 'needs one of `prefix`, `path`, `safe_regex` and `path_separated_prefix`');
}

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
  if (exactMatch != null) return text('exact', exactMatch, false);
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
    if (value) return text(kind, value, false);
  }
  // Envoy reads a name alone as a test for presence; gRPC has no such form.
  if (check.context.profile === 'envoy') return { kind: 'present', present: true };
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
  if (exact != null) return text('exact', exact, ignoreCase);
  if (safeRegex) return { kind: 'regex', regex: validateRegex('safe_regex', safeRegex, check) };
  for (const kind of PARTIAL_KINDS) {
    const value = message[kind];
    if (value === '') check.reject(kind, 'is empty');
    if (value) return text(kind, value, ignoreCase);
  }
  check.reject('', 'needs one of `exact`, `prefix`, `suffix`, `contains` and `safe_regex`');
}

export function validateRegex(field: string, message: wire.RegexMatcher, check: Validation): Regex {
  const { compileRegex } = require('./regex') as typeof import('./regex');
  try {
    return compileRegex(message.regex);
  } catch (error) {
    const why = truncate(messageOf(error), 200);
    check.reject(`${field}.regex`, `${quote(message.regex)} is not a usable RE2 regex: ${why}`);
  }
}

function text<Kind>(
  kind: Kind,
  value: string,
  ignoreCase: boolean,
): { kind: Kind; value: string; ignoreCase: boolean } {
  return { kind, value: ignoreCase ? value.toLowerCase() : value, ignoreCase };
}
