// Reads the generic matcher, xds.type.matcher.v3.Matcher, into branches for the engine. It knows
// nothing of RBAC, since whoever calls it reads the actions.
import { textMatcher, validateString } from '../../resources/matchers';
import type { StringMatcher } from '../../resources/model/matchers';
import { wrongType } from '../../resources/type-url';
import type { Validation } from '../../resources/validation';
import { isPublicHeader, REDACTED } from '../../routing/describe';
import { quote } from '../../util/text';
import { envoy, xds } from '../../wire/generated/rbac';
import { typeNameOf } from '../../wire/scalars';
import { validateJsonMatcher, validateMetadataPath } from '../metadata';
import { validateCel } from './cel';
import {
  allOf,
  anyOf,
  type Branch,
  metadataRule,
  not,
  rangeRule,
  type Rule,
  type Subject,
  textRule,
  unknown,
} from './rules';

type Extension = xds.core.v3.TypedExtensionConfig;
type Matcher = xds.type.matcher.v3.Matcher;
type Predicate = xds.type.matcher.v3.Matcher.MatcherList.Predicate;
/** It is undefined for an input that we lack. */
type Input = Subject | 'cel' | undefined;

export interface MatcherScope<Action> {
  /** Whether it judges connections, which have no headers. */
  readonly isNetwork: boolean;
  /** Any inputs of its own, by their message names. */
  readonly inputs?: ReadonlyMap<string, Subject>;
  readAction(action: Extension): Action;
}

const { common_inputs: inputs, input_matchers: matchers } = envoy.extensions.matching;
const NETWORK = 'envoy.extensions.matching.common_inputs.network.v3';
const SSL = 'envoy.extensions.matching.common_inputs.ssl.v3';
const HEADER_INPUT = 'envoy.type.matcher.v3.HttpRequestHeaderMatchInput';
const CEL_INPUT = 'xds.type.matcher.v3.HttpAttributesCelMatchInput';
const PLAIN_INPUTS = new Map<string, Subject>([
  [`${NETWORK}.DestinationIPInput`, { kind: 'localIp' }],
  [`${NETWORK}.DestinationPortInput`, { kind: 'localPort' }],
  [`${NETWORK}.SourceIPInput`, { kind: 'clientIp' }],
  [`${NETWORK}.SourcePortInput`, { kind: 'clientPort' }],
  [`${NETWORK}.DirectSourceIPInput`, { kind: 'directIp' }],
  [`${NETWORK}.ServerNameInput`, { kind: 'serverName' }],
  [`${SSL}.UriSanInput`, { kind: 'sanList', type: 'URI' }],
  [`${SSL}.DnsSanInput`, { kind: 'sanList', type: 'DNS' }],
  [`${SSL}.SubjectInput`, { kind: 'certificateSubject' }],
]);

/**
 * Lists and trees alike become branches to try in order, with the most specific key of a tree
 * first. As in Envoy, a nested matcher that finds no action leaves the request to the next branch.
 */
export function validateMatcher<Action>(
  { matcherList: list, matcherTree: tree, onNoMatch }: Matcher,
  scope: MatcherScope<Action>,
  check: Validation,
): Branch<Action>[] {
  const listed = list
    ? atLeast(1, 'matcher_list.matchers', list.matchers, check, ({ predicate, onMatch }) => {
        const rule = validatePredicate('predicate', predicate, scope, check);
        return validateOnMatch('on_match', onMatch, rule, scope, check);
      })
    : [];
  return [
    ...listed,
    ...(tree ? check.within('matcher_tree', () => validateTree(tree, scope, check)) : []),
    ...(onNoMatch ? [validateOnMatch('on_no_match', onNoMatch, true, scope, check)] : []),
  ];
}

function validateOnMatch<Action>(
  field: string,
  message: xds.type.matcher.v3.Matcher.OnMatch | null | undefined,
  rule: Rule,
  scope: MatcherScope<Action>,
  check: Validation,
): Branch<Action> {
  const { action, matcher } = message ?? check.reject(field, 'is required');
  if (action)
    return { rule, action: check.within(`${field}.action`, () => scope.readAction(action)) };
  if (!matcher) check.reject(field, 'needs an `action` or a `matcher`');
  const branches = check.within(`${field}.matcher`, () => validateMatcher(matcher, scope, check));
  return { rule, branches };
}

function validateTree<Action>(
  { input, exactMatchMap, prefixMatchMap, customMatch }: xds.type.matcher.v3.Matcher.MatcherTree,
  scope: MatcherScope<Action>,
  check: Validation,
): Branch<Action>[] {
  const subject = validateInput(input, scope, check);
  if (customMatch) {
    return check.within('custom_match', () => validateIpTree(customMatch, subject, scope, check));
  }
  const kind = exactMatchMap ? 'exact' : 'prefix';
  const { map } = exactMatchMap ?? prefixMatchMap ?? check.reject('', 'needs a map');
  const entries = Object.entries(map).sort(([a], [b]) => b.length - a.length);
  if (entries.length === 0) check.reject(`${kind}_match_map.map`, 'needs at least one entry');
  const isSecret =
    typeof subject === 'object' && subject.kind === 'header' && !isPublicHeader(subject.name);
  return entries.map(([key, onMatch]) => {
    const rule = inputRule(subject, textMatcher(kind, key, false), check);
    const field = `${kind}_match_map.map[${isSecret ? REDACTED : quote(key)}]`;
    return validateOnMatch(field, onMatch, rule, scope, check);
  });
}

function validateIpTree<Action>(
  extension: Extension,
  subject: Input,
  scope: MatcherScope<Action>,
  check: Validation,
): Branch<Action>[] {
  const { type, url, bytes } = unpack(extension, check);
  if (type !== 'xds.type.matcher.v3.IPMatcher') {
    check.refuse('typed_config', wrongType(url, 'which is not supported'));
  }
  const { rangeMatchers } = check.decode(xds.type.matcher.v3.IPMatcher, bytes);
  const branches = check.each('range_matchers', rangeMatchers, ({ ranges, onMatch }) => {
    const then = [validateOnMatch('on_match', onMatch, true, scope, check)];
    return atLeast(1, 'ranges', ranges, check, range => {
      const rule =
        typeof subject === 'object'
          ? rangeRule('', subject, range, check)
          : unknown('input', check);
      return { rule, branches: then, length: range.prefixLen?.value ?? 0 };
    });
  });
  return branches.flat().sort((a, b) => b.length - a.length);
}

function validatePredicate(
  field: string,
  message: Predicate | null | undefined,
  scope: MatcherScope<unknown>,
  check: Validation,
): Rule {
  if (!message) check.reject(field, 'is required');
  const { singlePredicate: single, orMatcher, andMatcher, notMatcher } = message;
  const read = (): Rule => {
    const each = (name: string, items: readonly Predicate[]): readonly Rule[] =>
      atLeast(2, name, items, check, item => validatePredicate('', item, scope, check));
    if (orMatcher) return anyOf(each('or_matcher.predicate', orMatcher.predicate));
    if (andMatcher) return allOf(each('and_matcher.predicate', andMatcher.predicate));
    if (notMatcher) return not(validatePredicate('not_matcher', notMatcher, scope, check));
    if (!single) check.reject('', 'has no condition');
    return check.within('single_predicate', () => {
      const { valueMatch, customMatch } = single;
      const input = validateInput(single.input, scope, check);
      if (customMatch) return validateCustom(customMatch, input, check);
      if (!valueMatch) check.reject('', 'needs a `value_match` or a `custom_match`');
      const text = check.within('value_match', () => validateString(valueMatch, check));
      return inputRule(input, text, check);
    });
  };
  return field ? check.within(field, read) : read();
}

function inputRule(input: Input, text: StringMatcher, check: Validation): Rule {
  if (typeof input !== 'object') return unknown('input', check);
  const rule = textRule(input, text, check);
  if (input.kind !== 'serverName') return rule;
  // To a matcher, a caller that sent no server name has none, and not an empty one.
  return allOf([
    rule,
    not({ kind: 'text', subject: input, text: textMatcher('exact', '', false) }),
  ]);
}

function validateCustom(extension: Extension, input: Input, check: Validation): Rule {
  const { type, bytes } = check.within('custom_match', () => unpack(extension, check));
  const rule = check.within('custom_match.typed_config', () => {
    if (type === 'xds.type.matcher.v3.CelMatcher' && input === 'cel') {
      return validateCel(bytes, check);
    }
    if (typeof input !== 'object') return undefined;
    if (type === 'envoy.extensions.matching.input_matchers.ip.v3.Ip') {
      const { cidrRanges } = check.decode(matchers.ip.v3.Ip, bytes);
      return anyOf(
        atLeast(1, 'cidr_ranges', cidrRanges, check, range => rangeRule('', input, range, check)),
      );
    }
    const isMetadata = type === 'envoy.extensions.matching.input_matchers.metadata.v3.Metadata';
    if (!isMetadata || input.kind !== 'metadata') return undefined;
    const { value, invert } = check.decode(matchers.metadata.v3.Metadata, bytes);
    const found = metadataRule(input, validateJsonMatcher('value', value, check));
    return invert ? not(found) : found;
  });
  return rule ?? unknown(input ? 'custom_match' : 'input', check);
}

function validateInput(
  extension: Extension | null | undefined,
  { isNetwork, inputs: own }: MatcherScope<unknown>,
  check: Validation,
): Input {
  if (!extension) check.reject('input', 'is required');
  const { type, url, bytes } = check.within('input', () => unpack(extension, check));
  return check.within('input.typed_config', (): Input => {
    if (isNetwork && (type === HEADER_INPUT || type === CEL_INPUT)) {
      check.reject('', wrongType(url, 'but a connection is not an HTTP request'));
    }
    if (type === CEL_INPUT) return 'cel';
    if (type === HEADER_INPUT) {
      const { headerName } = check.decode(envoy.type.matcher.v3.HttpRequestHeaderMatchInput, bytes);
      return { kind: 'header', name: headerName.toLowerCase() };
    }
    if (type !== `${NETWORK}.DynamicMetadataInput`) return own?.get(type) ?? PLAIN_INPUTS.get(type);
    const message = check.decode(inputs.network.v3.DynamicMetadataInput, bytes);
    return { kind: 'metadata', ...validateMetadataPath(message, check) };
  });
}

export function unpack(
  { typedConfig: any }: Pick<Extension, 'typedConfig'>,
  check: Validation,
): { type: string; url: string; bytes: Uint8Array } {
  if (!any) check.reject('typed_config', 'is required');
  return { type: typeNameOf(any.type_url), url: any.type_url, bytes: any.value };
}

function atLeast<M, T>(
  count: 1 | 2,
  field: string,
  items: readonly M[],
  check: Validation,
  read: (item: M) => T,
): readonly T[] {
  if (items.length < count) {
    check.reject(field, `needs at least ${count === 1 ? 'one entry' : 'two entries'}`);
  }
  return check.each(field, items, read);
}
