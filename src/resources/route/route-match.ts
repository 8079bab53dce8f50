import type * as wire from '../../wire/config';
import { validateHeader, validateQueryParameter, validateRegex } from '../matchers';
import type { PathMatcher } from '../model/matchers';
import type { RouteMatch } from '../model/routes';
import { textMatcher } from '../string-match';
import type { Validation } from '../validation';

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
  if (path != null) return textMatcher('exact', path, ignoreCase);
  if (prefix != null) return textMatcher('prefix', prefix, ignoreCase);
  if (pathSeparatedPrefix != null) {
    if (check.rules.validatesProxySettings && !/^[^?#]+[^?#/]$/.test(pathSeparatedPrefix)) {
      check.reject('path_separated_prefix', 'must be a path with no query and no final slash');
    }
    return textMatcher('segments', pathSeparatedPrefix, ignoreCase);
  }
  if (safeRegex) return { kind: 'regex', regex: validateRegex('safe_regex', safeRegex, check) };
  check.reject('', 'needs one of `prefix`, `path`, `safe_regex` and `path_separated_prefix`');
}
