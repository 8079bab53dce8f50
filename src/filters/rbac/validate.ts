// RBAC rules, from the wire to plain values (gRFC A41).
import {
  matchesString,
  validateHeader,
  validateRegex,
  validateString,
} from '../../resources/matchers';
import type { Regex, StringMatcher } from '../../resources/model/matchers';
import { wrongType } from '../../resources/type-url';
import type { Validation } from '../../resources/validation';
import { rangeBits } from '../../routing/address-bits';
import { matchesValue } from '../../routing/match';
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/rbac';
import { typeNameOf } from '../../wire/scalars';
import type { Rule, RuleSet } from './engine';

type Permission = envoy.config.rbac.v3.Permission;
type Principal = envoy.config.rbac.v3.Principal;
type Read<M> = (message: M, check: Validation, place: Place) => Rule;

interface Place {
  readonly depth: number;
  /** The answer that counts against the caller: a match in a DENY, and the opposite under a `not`. */
  readonly inDoubt: boolean;
}

const { Action } = envoy.config.rbac.v3.RBAC;
const { MetadataSource } = envoy.config.rbac.v3;
const MAX_DEPTH = 32;
const MAX_PORT = 65535;
/** These concern one hop and not the request, so a policy never sees them. */
const HOP_BY_HOP = ['keep-alive', 'proxy-connection', 'transfer-encoding'];
/** Envoy's policies can see these, but a gateway has taken them off by then. */
const CONSUMED = ['connection', 'expect', 'trailer'];
const URI_TEMPLATE = 'envoy.extensions.path.match.uri_template.v3.UriTemplateMatchConfig';
const { UriTemplateMatchConfig } = envoy.extensions.path.match.uri_template.v3;
const GATEWAY: Rule = { kind: 'gateway' };

/** Undefined for rules that decide nothing. */
export function validateRuleSet(
  message: envoy.config.rbac.v3.RBAC,
  check: Validation,
): RuleSet | undefined {
  const { action, auditLoggingOptions: audit } = message;
  if (!(action in Action)) check.reject('action', `is unknown (${action})`);
  check.each('audit_logging_options.logger_configs', audit?.loggerConfigs ?? [], logger => {
    if (!logger.isOptional) check.refuse('', 'is not supported and not marked `is_optional`');
  });
  const place = { depth: 0, inDoubt: action === Action.DENY };
  const policies = Object.entries(message.policies)
    .sort(([a], [b]) => (a < b ? -1 : 1))
    .map(([name, policy]) => ({
      name,
      rule: check.within(`policies[${quote(name)}]`, (): Rule => ({
        kind: 'and',
        rules: [
          set('or', 'permissions', policy.permissions, permission, check, place),
          set('or', 'principals', policy.principals, principal, check, place),
        ],
      })),
    }));
  if (action === Action.LOG) return void check.skip('');
  return { action: action === Action.ALLOW ? 'allow' : 'deny', policies };
}

function permission(message: Permission, check: Validation, place: Place): Rule {
  const { andRules, orRules, notRule, destinationIp, requestedServerName, uriTemplate } = message;
  const { destinationPort: port, destinationPortRange: ports } = message;
  const { inDoubt } = place;
  if (andRules) return set('and', 'and_rules.rules', andRules.rules, permission, check, place);
  if (orRules) return set('or', 'or_rules.rules', orRules.rules, permission, check, place);
  if (notRule) return not('not_rule', notRule, permission, check, place);
  if (destinationIp) return ipRange('localIp', 'destination_ip', destinationIp, check, place);
  if (port != null) {
    if (port > MAX_PORT) check.reject('destination_port', `is ${port}, above ${MAX_PORT}`);
    return { kind: 'localPort', start: port, end: port + 1, inDoubt };
  }
  if (ports) {
    const { start, end } = ports;
    if (start < 0 || start >= end || end > MAX_PORT + 1) {
      check.reject(
        'destination_port_range',
        `is [${start}, ${end}), which is not a range of ports`,
      );
    }
    return { kind: 'localPort', start, end, inDoubt };
  }
  if (requestedServerName) {
    const name = text('requested_server_name', requestedServerName, check);
    const sent: Rule = { kind: 'serverName', text: name, inDoubt };
    if (check.rules.matchesServerName) return sent;
    // A gRPC server takes the name to be empty, whatever the caller sent.
    return choose(GATEWAY, sent, either(sent, matchesString(name, ''), place));
  }
  if (uriTemplate) {
    const regex = check.within('uri_template.typed_config', () => template(uriTemplate, check));
    return { kind: 'path', text: { kind: 'regex', regex }, inDoubt };
  }
  return message.matcher ? unknown('matcher', check, place) : common(message, check, place);
}

function principal(message: Principal, check: Validation, place: Place): Rule {
  const { andIds, orIds, notId, authenticated, sourceIp, directRemoteIp, remoteIp } = message;
  if (andIds) return set('and', 'and_ids.ids', andIds.ids, principal, check, place);
  if (orIds) return set('or', 'or_ids.ids', orIds.ids, principal, check, place);
  if (notId) return not('not_id', notId, principal, check, place);
  if (authenticated) {
    const { principalName } = authenticated;
    if (!principalName) return { kind: 'secure' };
    const name = text('authenticated.principal_name', principalName, check);
    const named: Rule = { kind: 'principal', text: name, inDoubt: place.inDoubt };
    return { kind: 'and', rules: [{ kind: 'secure' }, named] };
  }
  if (sourceIp) return ipRange('remoteIp', 'source_ip', sourceIp, check, place);
  if (directRemoteIp) return ipRange('remoteIp', 'direct_remote_ip', directRemoteIp, check, place);
  if (remoteIp) return ipRange('clientIp', 'remote_ip', remoteIp, check, place);
  if (message.filterState) return unknown('filter_state', check, place);
  return message.custom ? unknown('custom', check, place) : common(message, check, place);
}

function common(message: Permission | Principal, check: Validation, place: Place): Rule {
  const { any, header, urlPath, metadata, sourcedMetadata } = message;
  if (any != null) return any || check.reject('any', 'must be true');
  if (header) return check.within('header', () => headerRule(header, check, place));
  if (urlPath) {
    const path = text('url_path.path', urlPath.path, check);
    return { kind: 'path', text: path, inDoubt: place.inDoubt };
  }
  if (metadata) return metadataRule('metadata', metadata, check, place);
  if (!sourcedMetadata) check.reject('', 'has no rule');
  const { metadataMatcher, metadataSource } = sourcedMetadata;
  return metadataMatcher && metadataSource === MetadataSource.DYNAMIC
    ? metadataRule('sourced_metadata', metadataMatcher, check, place)
    : unknown('sourced_metadata', check, place);
}

/** Metadata is what Envoy's other filters have found out, and none of those runs here. */
function metadataRule(
  field: string,
  { filter, path, invert }: envoy.type.matcher.v3.MetadataMatcher,
  check: Validation,
  place: Place,
): Rule {
  const doubtful = unknown(field, check, place);
  const isClaim =
    filter === 'envoy.filters.http.jwt_authn' ||
    (filter === 'istio_authn' && path[0]?.key.startsWith('request.auth.'));
  // A request with no token has no claims, and no matcher holds for a value that is absent.
  return isClaim ? choose({ kind: 'token' }, doubtful, invert) : doubtful;
}

function unknown(field: string, check: Validation, { inDoubt }: Place): boolean {
  check.skip(`${field} (cannot be evaluated, so it counts against the caller)`);
  return inDoubt;
}

function headerRule(message: wire.HeaderMatcher, check: Validation, place: Place): Rule {
  const header = validateHeader(message, check);
  const { name } = header;
  const { inDoubt } = place;
  if (name === ':scheme' || name.startsWith('grpc-')) {
    check.reject('name', `is ${quote(message.name)}, which a policy may not match`);
  }
  if (name === 'host')
    return { kind: 'header', header: { ...header, name: ':authority' }, inDoubt };
  const sent: Rule = { kind: 'header', header, inDoubt };
  const absent = matchesValue(header, undefined);
  if (HOP_BY_HOP.includes(name)) return absent;
  if (CONSUMED.includes(name)) return choose(GATEWAY, inDoubt, sent);
  // gRPC hides this header from policies (gRFC A41), and Envoy does not.
  return name === 'te' ? either(sent, absent, place) : sent;
}

/** `*` and `{name}` are one segment of a path, `**` is any number, and `{name=a/*}` names a part. */
function template(
  { typedConfig: any }: envoy.config.core.v3.TypedExtensionConfig,
  check: Validation,
): Regex {
  if (!any) check.reject('', 'is required');
  if (typeNameOf(any.type_url) !== URI_TEMPLATE) {
    check.reject('', wrongType(any.type_url, 'not UriTemplateMatchConfig'));
  }
  const { pathTemplate } = check.decode(UriTemplateMatchConfig, any.value);
  const globs = pathTemplate.replace(/\{\w+(?:=([^{}]+))?\}/g, (_, part?: string) => part ?? '*');
  if (!globs.startsWith('/') || /[{}]|\*{3}|[^/*]\*/.test(globs)) {
    check.reject('path_template', `is ${quote(pathTemplate)}, which is not a valid template`);
  }
  const regex = globs.replace(/\*\*?|[\\^$.|?+()[\]]/g, part =>
    part === '**' ? '.*' : part === '*' ? '[^/]+' : `\\${part}`,
  );
  return validateRegex('path_template', { regex }, check);
}

function choose(condition: Rule, then: Rule, otherwise: Rule): Rule {
  return {
    kind: 'or',
    rules: [
      { kind: 'and', rules: [condition, then] },
      { kind: 'and', rules: [{ kind: 'not', rule: condition }, otherwise] },
    ],
  };
}

/** Two readings of one rule, which leave it in doubt where they disagree. */
function either(one: Rule, other: Rule, { inDoubt }: Place): Rule {
  return { kind: inDoubt ? 'or' : 'and', rules: [one, other] };
}

function ipRange(
  kind: 'localIp' | 'remoteIp' | 'clientIp',
  field: string,
  { addressPrefix, prefixLen }: envoy.config.core.v3.CidrRange,
  check: Validation,
  { inDoubt }: Place,
): Rule {
  const length = prefixLen?.value ?? 0;
  const prefix = rangeBits(addressPrefix, length);
  if (!prefix) check.reject(field, `is ${quote(`${addressPrefix}/${length}`)}, not an IP range`);
  return { kind, prefix, inDoubt };
}

function text(
  field: string,
  message: wire.StringMatcher | null | undefined,
  check: Validation,
): StringMatcher {
  if (!message) check.reject(field, 'is required');
  return check.within(field, () => validateString(message, check));
}

function set<M>(
  kind: 'and' | 'or',
  field: string,
  items: readonly M[],
  read: Read<M>,
  check: Validation,
  place: Place,
): Rule {
  // As in Envoy. An empty list would match everything or nothing, and neither is likely meant.
  if (items.length === 0) check.reject(field, 'needs at least one entry');
  const rules = check.each(field, items, item => read(item, check, deeper(place, check)));
  return rules.length === 1 ? (rules[0] as Rule) : { kind, rules };
}

function not<M>(field: string, item: M, read: Read<M>, check: Validation, place: Place): Rule {
  const negated = { ...place, inDoubt: !place.inDoubt };
  return {
    kind: 'not',
    rule: check.within(field, () => read(item, check, deeper(negated, check))),
  };
}

function deeper({ depth, inDoubt }: Place, check: Validation): Place {
  if (depth >= MAX_DEPTH) check.reject('', `is nested over ${MAX_DEPTH} rules deep`);
  return { depth: depth + 1, inDoubt };
}
