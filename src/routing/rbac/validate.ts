// RBAC rules, from the wire to plain values (gRFC A41).
import { isForProxy } from '../../resources/gateways';
import { validateHeader, validateString } from '../../resources/matchers';
import type { StringMatcher } from '../../resources/model/matchers';
import { matchesString } from '../../resources/string-match';
import type { Validation } from '../../resources/validation';
import { matchesValue } from '../match';
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/rbac';
import { rangeBits } from './address-bits';
import type { Rule, RuleSet } from './model';

type Permission = envoy.config.rbac.v3.Permission;
type Principal = envoy.config.rbac.v3.Principal;
type Read<M> = (message: M, check: Validation, depth: number) => Rule;

const { Action } = envoy.config.rbac.v3.RBAC;
const MAX_DEPTH = 32;
const MAX_PORT = 65535;
/** These concern one hop and not the request, so a policy never sees them. */
const HOP_BY_HOP = ['connection', 'keep-alive', 'proxy-connection', 'te', 'transfer-encoding'];

/** Undefined for rules that decide nothing. */
export function validateRuleSet(
  message: envoy.config.rbac.v3.RBAC,
  check: Validation,
): RuleSet | undefined {
  const { action, auditLoggingOptions: audit } = message;
  if (!(action in Action)) check.reject('action', `is unknown (${action})`);
  check.each('audit_logging_options.logger_configs', audit?.loggerConfigs ?? [], logger => {
    if (!logger.isOptional) check.reject('', 'is not supported and not marked `is_optional`');
  });
  const policies = Object.entries(message.policies)
    .sort(([a], [b]) => (a < b ? -1 : 1))
    .map(([name, policy]) => ({
      name,
      rule: check.within(`policies[${quote(name)}]`, (): Rule => ({
        kind: 'and',
        rules: [
          set('or', 'permissions', policy.permissions, permission, check, 0),
          set('or', 'principals', policy.principals, principal, check, 0),
        ],
      })),
    }));
  if (action === Action.LOG) return void check.skip('');
  return { action: action === Action.ALLOW ? 'allow' : 'deny', policies };
}

function permission(message: Permission, check: Validation, depth: number): Rule {
  const { andRules, orRules, notRule, destinationIp, requestedServerName } = message;
  const { destinationPort: port, destinationPortRange: ports } = message;
  if (andRules) return set('and', 'and_rules.rules', andRules.rules, permission, check, depth);
  if (orRules) return set('or', 'or_rules.rules', orRules.rules, permission, check, depth);
  if (notRule) return not('not_rule', notRule, permission, check, depth);
  if (destinationIp) return ipRange('localIp', 'destination_ip', destinationIp, check);
  if (port != null) {
    if (port > MAX_PORT) check.reject('destination_port', `is ${port}, above ${MAX_PORT}`);
    return { kind: 'localPort', start: port, end: port + 1 };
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
    const name = text('requested_server_name', requestedServerName, check);
    if (check.context.profile === 'envoy') return { kind: 'serverName', name };
    // gRPC takes the name to be empty, whatever the caller sent.
    if (!isForProxy(check)) check.skip('requested_server_name');
    return onGateway({ kind: 'serverName', name }, matchesString(name, ''));
  }
  return common(message, check);
}

function principal(message: Principal, check: Validation, depth: number): Rule {
  const { andIds, orIds, notId, authenticated, sourceIp, directRemoteIp, remoteIp } = message;
  if (andIds) return set('and', 'and_ids.ids', andIds.ids, principal, check, depth);
  if (orIds) return set('or', 'or_ids.ids', orIds.ids, principal, check, depth);
  if (notId) return not('not_id', notId, principal, check, depth);
  if (authenticated) {
    const name = authenticated.principalName ?? undefined;
    return {
      kind: 'authenticated',
      name: name && text('authenticated.principal_name', name, check),
    };
  }
  if (sourceIp) return ipRange('remoteIp', 'source_ip', sourceIp, check);
  if (directRemoteIp) return ipRange('remoteIp', 'direct_remote_ip', directRemoteIp, check);
  if (remoteIp) {
    // A server rejects every setting that could tell this address from the socket's.
    const range = ipRange('remoteIp', 'remote_ip', remoteIp, check);
    return onGateway({ kind: 'clientIp', prefix: range.prefix }, range);
  }
  return common(message, check);
}

function common(
  { any, header, urlPath, metadata }: Permission | Principal,
  check: Validation,
): Rule {
  if (any != null) return any || check.reject('any', 'must be true');
  if (header) return check.within('header', () => headerRule(header, check));
  if (urlPath) return { kind: 'path', path: text('url_path.path', urlPath.path, check) };
  // This is what Envoy's other filters have found out, and there are none here.
  if (metadata) return metadata.invert;
  check.reject('', 'has no rule');
}

function headerRule(message: wire.HeaderMatcher, check: Validation): Rule {
  const header = validateHeader(message, check);
  const { name } = header;
  if (name === ':scheme' || name.startsWith('grpc-')) {
    check.reject('name', `is ${quote(message.name)}, which a policy may not match`);
  }
  if (name === 'upgrade')
    return onGateway({ kind: 'header', header }, matchesValue(header, undefined));
  if (HOP_BY_HOP.includes(name)) return matchesValue(header, undefined);
  if (name === 'host') return { kind: 'header', header: { ...header, name: ':authority' } };
  // As in Envoy, a second line must not hide the first from a gateway's rule.
  return onGateway({ kind: 'headerLine', header }, { kind: 'header', header });
}

function onGateway(rule: Rule, otherwise: Rule): Rule {
  const gateway: Rule = { kind: 'gateway' };
  return {
    kind: 'or',
    rules: [
      { kind: 'and', rules: [gateway, rule] },
      { kind: 'and', rules: [{ kind: 'not', rule: gateway }, otherwise] },
    ],
  };
}

function ipRange(
  kind: 'localIp' | 'remoteIp',
  field: string,
  { addressPrefix, prefixLen }: envoy.config.core.v3.CidrRange,
  check: Validation,
): Rule & { readonly prefix: string } {
  const length = prefixLen?.value ?? 0;
  const prefix = rangeBits(addressPrefix, length);
  if (!prefix) check.reject(field, `is ${quote(`${addressPrefix}/${length}`)}, not an IP range`);
  return { kind, prefix };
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
  depth: number,
): Rule {
  // As in Envoy. An empty list would match everything or nothing, and neither is likely meant.
  if (items.length === 0) check.reject(field, 'needs at least one entry');
  return { kind, rules: check.each(field, items, item => read(item, check, deeper(depth, check))) };
}

function not<M>(field: string, item: M, read: Read<M>, check: Validation, depth: number): Rule {
  return { kind: 'not', rule: check.within(field, () => read(item, check, deeper(depth, check))) };
}

function deeper(depth: number, check: Validation): number {
  if (depth >= MAX_DEPTH) check.reject('', `is nested over ${MAX_DEPTH} rules deep`);
  return depth + 1;
}
