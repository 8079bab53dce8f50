// What Linkerd can ask of a request and Envoy's matchers cannot.
import type { StringMatcher } from '../../resources/model/matchers';
import type { RouteCondition } from '../../resources/model/routes';
import { matchesString } from '../../resources/string-match';
import type { Validation } from '../../resources/validation';
import { describeValue } from '../../routing/describe';
import { quote } from '../../util/text';
import { readPolicyRegex } from './regex';
import type * as wire from './wire';

/** A gRPC channel's calls have no `:method` yet. */
export function methodIs(method: string): RouteCondition {
  return {
    description: `method is ${quote(method)}`,
    matches: request => (request.header(':method') ?? 'POST') === method,
  };
}

interface RankedHost {
  /** Any exact name outranks any suffix, and a longer one a shorter. */
  readonly rank: readonly [kind: number, length: number];
  readonly condition: RouteCondition;
}

/** `authority` stands for that of a request that has none, as a gRPC channel's call does not. */
export function readHost(
  message: wire.HostMatch,
  authority: string,
  check: Validation,
): RankedHost {
  if (!message.match) check.reject('', 'has neither exact nor suffix');
  const isExact = message.match === 'exact';
  const labels = message.suffix?.reverseLabels.toReversed() ?? [];
  const text = (message.exact ?? labels.map(label => `.${label}`).join('')).toLowerCase();
  return {
    rank: [isExact ? 2 : 1, text.length],
    condition: {
      description: `host is ${quote(isExact ? text : `*${text}`)}`,
      matches(request) {
        let host = (request.header(':authority') ?? authority).replace(/:\d*$/, '').toLowerCase();
        if (host.endsWith('.') && !text.endsWith('.')) host = host.slice(0, -1);
        return isExact ? host === text : host.endsWith(text);
      },
    },
  };
}

/** Unlike Envoy, Linkerd decodes the query, and takes any value of a repeated parameter. */
export function readQuery(message: wire.QueryMatch, check: Validation): RouteCondition {
  const { name } = message;
  if (!name) check.reject('name', 'is required');
  if (!message.value) check.reject('', 'has neither exact nor regex');
  const test: StringMatcher =
    message.value === 'regex'
      ? { kind: 'regex', regex: readPolicyRegex('regex', message.regex ?? '', check, true) }
      : { kind: 'exact', value: message.exact ?? '', ignoreCase: false };
  return {
    description: describeValue('query', { name, test, invert: false, missingIsEmpty: false }),
    matches(request) {
      const values = new URLSearchParams(searchOf(request.header(':path'))).getAll(name);
      return values.some(value => matchesString(test, value));
    },
  };
}

/** With its `?`, or empty. */
export function searchOf(target = ''): string {
  const mark = target.indexOf('?');
  return mark < 0 ? '' : target.slice(mark);
}
