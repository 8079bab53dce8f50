// RBAC's `rules` (gRFC A41) and the actions of its `matcher`, from the wire to plain values.
import { textMatcher, validateHeader, validateString } from '../../resources/matchers';
import type { StringMatcher } from '../../resources/model/matchers';
import { wrongType } from '../../resources/type-url';
import type { Validation } from '../../resources/validation';
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { envoy, type xds } from '../../wire/generated/rbac';
import { typeNameOf } from '../../wire/scalars';
import { validateMetadataMatcher } from '../metadata';
import { unpack, validateMatcher } from './matcher';
import {
  allOf,
  anyOf,
  type Branch,
  headerRule,
  metadataRule,
  not,
  PATH,
  rangeRule,
  type Rule,
  type Subject,
  templateRule,
  textRule,
  unknown,
} from './rules';
import { type UriTemplate, validateUriTemplate } from './uri-template';

type Permission = envoy.config.rbac.v3.Permission;
type Principal = envoy.config.rbac.v3.Principal;
type Extension = envoy.config.core.v3.TypedExtensionConfig;
type Read<M> = (message: M, check: Validation, place: Place) => Rule;

interface Place {
  readonly depth: number;
  /** Whether the rules judge connections, whose requests they cannot see. */
  readonly isNetwork: boolean;
}

export interface Policy {
  /** What logs and `explain` call it. */
  readonly name: string;
  /** What dynamic metadata calls it. */
  readonly id: string;
  readonly action: 'ALLOW' | 'DENY' | 'LOG';
}

export interface RuleSet {
  readonly branches: readonly Branch<Policy>[];
  /** The action of its policies. Only with `ALLOW` is a request that matches none of them denied. */
  readonly action: Policy['action'];
  /** Whether any of its policies has the action `LOG`. */
  readonly logs: boolean;
}

/** The index is the number of `Action`. */
const ACTIONS = ['ALLOW', 'DENY', 'LOG'] as const;
const { MetadataSource } = envoy.config.rbac.v3;
const MAX_DEPTH = 32;
const MAX_PORT = 65535;
const URI_TEMPLATE = 'envoy.extensions.path.match.uri_template.v3.UriTemplateMatchConfig';
const { UriTemplateMatchConfig } = envoy.extensions.path.match.uri_template.v3;
const MTLS = 'envoy.extensions.rbac.principals.mtls_authenticated.v3.Config';
const { Config: MtlsConfig } = envoy.extensions.rbac.principals.mtls_authenticated.v3;
const TLS: Rule = { kind: 'hasTls' };

export function validateRules(
  message: envoy.config.rbac.v3.RBAC,
  isNetwork: boolean,
  check: Validation,
): RuleSet {
  const action = validateAction(message.action, check);
  const loggers = message.auditLoggingOptions?.loggerConfigs ?? [];
  check.each('audit_logging_options.logger_configs', loggers, logger => {
    if (!logger.isOptional) check.refuse('', 'is not supported and not marked `is_optional`');
  });
  const place = { depth: 0, isNetwork };
  // They go in order of name, so that the one reported does not depend on the encoding.
  const branches = Object.entries(message.policies)
    .sort(([a], [b]) => (a < b ? -1 : 1))
    .map(([name, policy]) => ({
      action: { name, id: name, action },
      rule: check.within(`policies[${quote(name)}]`, () =>
        allOf([
          anyOf(list('permissions', policy.permissions, permission, check, place)),
          anyOf(list('principals', policy.principals, principal, check, place)),
        ]),
      ),
    }));
  return { branches, action, logs: action === 'LOG' };
}

export function validateRuleMatcher(
  message: xds.type.matcher.v3.Matcher,
  isNetwork: boolean,
  check: Validation,
): RuleSet {
  let logs = false;
  const readAction = (extension: xds.core.v3.TypedExtensionConfig): Policy => {
    const { type, url, bytes } = unpack(extension, check);
    return check.within('typed_config', () => {
      if (type !== 'envoy.config.rbac.v3.Action') check.reject('', wrongType(url, 'not Action'));
      const { name: id, action: number } = check.decode(envoy.config.rbac.v3.Action, bytes);
      if (!id) check.reject('name', 'is required');
      const action = validateAction(number, check);
      logs ||= action === 'LOG';
      // Envoy Gateway calls every action ALLOW or DENY, and gives its rule's name to the extension.
      return { name: (id === action && extension.name) || id, id, action };
    });
  };
  const branches = validateMatcher(message, { isNetwork, readAction }, check);
  return { branches, action: 'ALLOW', logs };
}

function validateAction(number: number, check: Validation): Policy['action'] {
  return ACTIONS[number] ?? check.reject('action', `is unknown (${number})`);
}

function permission(message: Permission, check: Validation, place: Place): Rule {
  const { andRules, orRules, notRule, destinationIp, requestedServerName, uriTemplate } = message;
  const { destinationPort: port, destinationPortRange: ports } = message;
  if (andRules) return allOf(list('and_rules.rules', andRules.rules, permission, check, place));
  if (orRules) return anyOf(list('or_rules.rules', orRules.rules, permission, check, place));
  if (notRule) {
    return not(check.within('not_rule', () => permission(notRule, check, deeper(place, check))));
  }
  if (destinationIp) return rangeRule('destination_ip', { kind: 'localIp' }, destinationIp, check);
  if (port != null) {
    if (port > MAX_PORT) check.reject('destination_port', `is ${port}, above ${MAX_PORT}`);
    return textRule({ kind: 'localPort' }, textMatcher('exact', String(port), false), check);
  }
  if (ports) {
    const { start, end } = ports;
    if (start < 0 || start >= end || end > MAX_PORT + 1) {
      check.reject(
        'destination_port_range',
        `is [${start}, ${end}), which is not a range of ports`,
      );
    }
    return { kind: 'localPort', start, end };
  }
  if (requestedServerName) {
    return text('requested_server_name', { kind: 'serverName' }, requestedServerName, check);
  }
  if (uriTemplate)
    return ofRequest('uri_template', check, place, () => template(uriTemplate, check));
  return message.matcher ? unknown('matcher', check) : common(message, check, place);
}

function principal(message: Principal, check: Validation, place: Place): Rule {
  const { andIds, orIds, notId, authenticated, sourceIp, directRemoteIp, remoteIp } = message;
  if (andIds) return allOf(list('and_ids.ids', andIds.ids, principal, check, place));
  if (orIds) return anyOf(list('or_ids.ids', orIds.ids, principal, check, place));
  if (notId)
    return not(check.within('not_id', () => principal(notId, check, deeper(place, check))));
  if (authenticated) {
    const { principalName: name } = authenticated;
    if (!name) return TLS;
    return allOf([TLS, text('authenticated.principal_name', { kind: 'principal' }, name, check)]);
  }
  if (sourceIp) return rangeRule('source_ip', { kind: 'remoteIp' }, sourceIp, check);
  if (directRemoteIp) {
    return rangeRule('direct_remote_ip', { kind: 'directIp' }, directRemoteIp, check);
  }
  if (remoteIp) return rangeRule('remote_ip', { kind: 'clientIp' }, remoteIp, check);
  if (message.filterState) return unknown('filter_state', check);
  if (!message.custom) return common(message, check, place);
  const any = message.custom.typedConfig;
  return any && typeNameOf(any.type_url) === MTLS
    ? check.within('custom.typed_config', () => mtlsAuthenticated(any.value, check))
    : unknown('custom', check);
}

function common(message: Permission | Principal, check: Validation, place: Place): Rule {
  const { any, header, urlPath, sourcedMetadata } = message;
  if (any != null) return any || check.reject('any', 'must be true');
  if (header) return ofRequest('header', check, place, () => headerCondition(header, check));
  if (urlPath) {
    return ofRequest('url_path', check, place, () => text('path', PATH, urlPath.path, check));
  }
  if (message.metadata) return metadata('metadata', message.metadata, check);
  if (!sourcedMetadata) check.reject('', 'has no rule');
  const { metadataMatcher, metadataSource } = sourcedMetadata;
  return metadataSource === MetadataSource.DYNAMIC
    ? metadata('sourced_metadata.metadata_matcher', metadataMatcher, check)
    : unknown('sourced_metadata', check);
}

/** Envoy tries these on a connection as if it were an empty request, which no DENY would stop. */
function ofRequest(field: string, check: Validation, place: Place, read: () => Rule): Rule {
  const rule = check.within(field, read);
  return place.isNetwork ? unknown(field, check) : rule;
}

function metadata(
  field: string,
  message: envoy.type.matcher.v3.MetadataMatcher | null | undefined,
  check: Validation,
): Rule {
  if (!message) check.reject(field, 'is required');
  const matcher = check.within(field, () => validateMetadataMatcher(message, check));
  const rule = metadataRule(matcher, matcher.value);
  return matcher.invert ? not(rule) : rule;
}

function headerCondition(message: wire.HeaderMatcher, check: Validation): Rule {
  const header = validateHeader(message, check);
  if (check.rules.nacksUnsupported && /^(:scheme$|grpc-)/.test(header.name)) {
    check.reject('name', `is ${quote(message.name)}, which a policy may not match`);
  }
  return header.name === ':scheme' ? unknown('name', check) : headerRule(header);
}

function template(extension: Extension, check: Validation): Rule {
  const { type, url, bytes } = unpack(extension, check);
  return check.within('typed_config', () => {
    if (type !== URI_TEMPLATE) check.reject('', wrongType(url, 'not UriTemplateMatchConfig'));
    const { pathTemplate } = check.decode(UriTemplateMatchConfig, bytes);
    const read = (text: string): UriTemplate => validateUriTemplate('path_template', text, check);
    return templateRule(read(pathTemplate), read(pathTemplate.toLowerCase()));
  });
}

function mtlsAuthenticated(bytes: Uint8Array, check: Validation): Rule {
  const { sanMatcher, anyValidatedClientCertificate } = check.decode(MtlsConfig, bytes);
  if (!sanMatcher) {
    if (anyValidatedClientCertificate) return { kind: 'hasCertificate' };
    check.reject('', 'needs `san_matcher` or `any_validated_client_certificate`');
  }
  const { validateSanMatcher } =
    require('../../resources/tls/secrets') as typeof import('../../resources/tls/secrets');
  const san = check.within('san_matcher', () => validateSanMatcher(sanMatcher, check));
  const { type, oid, matcher } = san;
  // A certificate for `*.shop` is one for `web.shop`.
  const texts: StringMatcher[] =
    type === 'DNS' && matcher.kind === 'exact'
      ? [matcher.value, matcher.value.replace(/^[^.]+(?=\.)/, '*')].map(host =>
          textMatcher('exact', host, true),
        )
      : [matcher];
  return anyOf(texts.map(one => textRule({ kind: 'san', type, oid }, one, check)));
}

function text(
  field: string,
  subject: Subject,
  message: wire.StringMatcher | null | undefined,
  check: Validation,
): Rule {
  if (!message) check.reject(field, 'is required');
  return check.within(field, () => textRule(subject, validateString(message, check), check));
}

function list<M>(
  field: string,
  items: readonly M[],
  read: Read<M>,
  check: Validation,
  place: Place,
): readonly Rule[] {
  // As in Envoy. An empty list would match everything or nothing, and neither is likely meant.
  if (items.length === 0) check.reject(field, 'needs at least one entry');
  return check.each(field, items, item => read(item, check, deeper(place, check)));
}

function deeper(place: Place, check: Validation): Place {
  if (place.depth >= MAX_DEPTH) check.reject('', `is nested over ${MAX_DEPTH} rules deep`);
  return { ...place, depth: place.depth + 1 };
}
