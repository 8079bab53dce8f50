// The conditions that RBAC's `rules`, its `matcher` and CEL are all translated to.
import { matchesString } from '../../resources/matchers';
import type { StringMatcher, ValueMatcher } from '../../resources/model/matchers';
import type { SanType } from '../../resources/model/tls';
import type { Validation } from '../../resources/validation';
import { rangeBits } from '../../routing/address-bits';
import { coversEitherEnd, foldMatcher } from '../../routing/loose-path';
import { matchesValue } from '../../routing/match';
import { quote } from '../../util/text';
import type { JsonMatcher, MetadataPath } from '../metadata';
import type { UriTemplate } from './uri-template';

/** Something about a request that is read as text. It may have no value, or several. */
export type Subject =
  | { readonly kind: 'path' | 'principal' | 'serverName' | 'certificateSubject' | 'headerNames' }
  /** The path as a loose router reads it, which only a served HTTP request has. */
  | { readonly kind: 'loosePath'; readonly eitherEnd: boolean; readonly withQuery: boolean }
  /** `direct` is the socket's, `remote` follows a PROXY header, and `client` the trusted hops. */
  | { readonly kind: 'directIp' | 'remoteIp' | 'clientIp' | 'localIp' }
  | { readonly kind: 'clientPort' | 'localPort' | 'clientIpAndPort' }
  /** Addresses in the form that `addressBits` gives, in which a range is a prefix. */
  | { readonly kind: 'bits'; readonly of: Subject }
  | { readonly kind: 'header'; readonly name: string }
  /** `sanList` is all the names of one type, joined with commas. */
  | { readonly kind: 'san' | 'sanList'; readonly type: SanType; readonly oid?: string | undefined }
  /** The value if it is a string, the strings in it if it is a list, or the keys of an object. */
  | (MetadataPath & { readonly kind: 'metadata' | 'metadataItems' | 'metadataKeys' });

export type Test =
  | { readonly kind: 'text'; readonly subject: Subject; readonly text: StringMatcher }
  | { readonly kind: 'header'; readonly header: ValueMatcher }
  | { readonly kind: 'template'; readonly subject: Subject; readonly template: UriTemplate }
  | (MetadataPath & { readonly kind: 'json'; readonly value: JsonMatcher })
  /** `start` is in the range, `end` is not. */
  | { readonly kind: 'localPort'; readonly start: number; readonly end: number }
  /** These are the facts of the same names. */
  | { readonly kind: 'hasTls' | 'hasCertificate' | 'isGateway' | 'isCall' };

/**
 * Some questions have no sure answer: a fact is unknown, or Envoy, gRPC and the application would
 * each read it differently. Such a rule is in doubt, as are `either`'s where they disagree, and the
 * engine then takes whichever answer counts against the caller.
 */
export type Rule =
  | boolean
  | Test
  | { readonly kind: 'and' | 'or' | 'either'; readonly rules: readonly Rule[] }
  | { readonly kind: 'not'; readonly rule: Rule };

/** A request gets the first action that a list of these leads to. */
export type Branch<Action> =
  | { readonly rule: Rule; readonly action: Action }
  | { readonly rule: Rule; readonly branches: readonly Branch<Action>[] };

/** These concern one hop and not the request, so a policy never sees them. */
const HOP_BY_HOP = ['keep-alive', 'proxy-connection', 'transfer-encoding'];
/** A server's policies can see these, but a gateway has taken them off by then. */
const CONSUMED = ['connection', 'expect', 'trailer'];
const GATEWAY: Rule = { kind: 'isGateway' };
const CALL: Rule = { kind: 'isCall' };
const DOUBT = either(true, false);
export const PATH: Subject = { kind: 'path' };
/** It matches any text, and so tests that there is some. */
export const ANY_TEXT: StringMatcher = { kind: 'prefix', value: '', ignoreCase: false };

export function allOf(rules: readonly Rule[]): Rule {
  return rules.length === 1 ? (rules[0] as Rule) : { kind: 'and', rules };
}

export function anyOf(rules: readonly Rule[]): Rule {
  return rules.length === 1 ? (rules[0] as Rule) : { kind: 'or', rules };
}

export function not(rule: Rule): Rule {
  return { kind: 'not', rule };
}

function either(...rules: Rule[]): Rule {
  return { kind: 'either', rules };
}

function choose(condition: Rule, then: Rule, otherwise: Rule): Rule {
  return anyOf([allOf([condition, then]), allOf([not(condition), otherwise])]);
}

/** Reports a condition that is always in doubt. */
export function unknown(field: string, check: Validation): Rule {
  check.skip(`${field} (cannot be evaluated, so it counts against the caller)`);
  return DOUBT;
}

export function textRule(subject: Subject, text: StringMatcher, check: Validation): Rule {
  if (subject.kind === 'header') {
    return headerRule({ name: subject.name, test: text, invert: false, missingIsEmpty: false });
  }
  const sent: Rule = { kind: 'text', subject, text };
  if (subject.kind === 'path') return orLoosely(sent, looseText(text, false));
  if (subject.kind !== 'serverName' || check.rules.matchesServerName) return sent;
  // A gRPC server takes the name to be empty, whatever the caller sent.
  return choose(CALL, either(sent, matchesString(text, '')), sent);
}

export function templateRule(template: UriTemplate, folded: UriTemplate): Rule {
  // One that takes any ending is a prefix.
  const eitherEnd = !template.loose.source.endsWith('.*$');
  const subject: Subject = { kind: 'loosePath', eitherEnd, withQuery: false };
  return orLoosely(
    { kind: 'template', subject: PATH, template },
    { kind: 'template', subject, template: folded },
  );
}

/** A path that matches only as the application may read it is in doubt. */
function orLoosely(sent: Rule, loose: Rule): Rule {
  return anyOf([sent, either(false, loose)]);
}

function looseText(text: StringMatcher, withQuery: boolean): Rule {
  const subject: Subject = { kind: 'loosePath', eitherEnd: coversEitherEnd(text), withQuery };
  return { kind: 'text', subject, text: foldMatcher(text) };
}

export function headerRule(header: ValueMatcher): Rule {
  const { name } = header;
  if (name === 'host') return { kind: 'header', header: { ...header, name: ':authority' } };
  // Over HTTP/2 it is the caller's word, and Envoy makes up one of its own for HTTP/1.1.
  if (name === ':scheme') return DOUBT;
  const sent: Rule = { kind: 'header', header };
  const { test, invert } = header;
  if (name === ':path' && test.kind !== 'present' && test.kind !== 'range') {
    const plain: Rule = { kind: 'header', header: { ...header, invert: false } };
    const rule = orLoosely(plain, looseText(test, true));
    return invert ? not(rule) : rule;
  }
  const absent = matchesValue(header, undefined);
  if (HOP_BY_HOP.includes(name)) return absent;
  if (CONSUMED.includes(name)) return choose(GATEWAY, DOUBT, sent);
  // gRPC hides this header from policies (gRFC A41), and Envoy does not.
  return name === 'te' ? choose(anyOf([CALL, GATEWAY]), either(sent, absent), sent) : sent;
}

/** Tests of strings become tests of text, which the engine can index. */
export function metadataRule({ filter, path }: MetadataPath, value: JsonMatcher): Rule {
  if (value.kind === 'or' && value.matchers.length > 0) {
    return anyOf(value.matchers.map(one => metadataRule({ filter, path }, one)));
  }
  const item = value.kind === 'list' ? value.oneOf : value;
  if (item.kind !== 'string') return { kind: 'json', filter, path, value };
  const kind = item === value ? 'metadata' : 'metadataItems';
  return { kind: 'text', subject: { kind, filter, path }, text: item.text };
}

export function rangeRule(
  field: string,
  of: Subject,
  { addressPrefix, prefixLen }: { addressPrefix: string; prefixLen?: { value: number } | null },
  check: Validation,
): Rule {
  const length = prefixLen?.value ?? 0;
  const value = rangeBits(addressPrefix, length);
  if (!value) check.reject(field, `is ${quote(`${addressPrefix}/${length}`)}, not an IP range`);
  const text = { kind: 'prefix', value, ignoreCase: false } as const;
  return { kind: 'text', subject: { kind: 'bits', of }, text };
}
