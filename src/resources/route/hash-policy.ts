import type * as main from '../../wire/config';
import * as wire from '../../wire/http-routes';
import { validateRegex } from '../matchers';
import type { HttpHashPolicy } from '../model/http';
import type { HashPolicy } from '../model/routes';
import type { Validation } from '../validation';
import { decodeDeferred, headerText, token } from './reading';

const CHANNEL_ID = 'io.grpc.channel_id';

/** Policies of kinds that a gRPC call has nothing for are passed over (gRFC A42). */
export function validateHashPolicies(
  messages: readonly main.HashPolicy[],
  check: Validation,
): readonly HashPolicy[] {
  const policies = check.each('hash_policy', messages, message => validatePolicy(message, check));
  return policies.filter(policy => policy !== undefined);
}

export function validatePolicy(
  { header, filterState, terminal }: main.HashPolicy,
  check: Validation,
): HashPolicy | undefined {
  if (filterState?.key === CHANNEL_ID) return { kind: 'channel', terminal };
  if (filterState) check.skip('filter_state');
  if (!header) return undefined;
  const { pattern, substitution = '' } = header.regexRewrite ?? {};
  const regex = pattern && validateRegex('header.regex_rewrite.pattern', pattern, check);
  const rewrite = regex ? { regex, substitution } : undefined;
  return { kind: 'header', name: header.headerName.toLowerCase(), rewrite, terminal };
}

/** Gives undefined if gRPC's own reading has all of the policies. */
export function validateHttpHashPolicies(
  messages: readonly main.HashPolicy[],
  check: Validation,
): readonly HttpHashPolicy[] | undefined {
  if (messages.every(({ deferred }) => deferred.length === 0)) return undefined;
  return check
    .each(
      'hash_policy',
      messages,
      outer => validatePolicy(outer, check) ?? validateOwn(outer, check),
    )
    .filter(policy => policy !== undefined);
}

function validateOwn(outer: main.HashPolicy, check: Validation): HttpHashPolicy | undefined {
  const { terminal } = outer;
  const message = decodeDeferred(wire.route.RouteAction.HashPolicy, outer, check);
  const { cookie, connectionProperties, queryParameter } = message;
  if (connectionProperties?.sourceIp) return { kind: 'source_ip', terminal };
  if (queryParameter) {
    if (!queryParameter.name) check.reject('query_parameter.name', 'is required');
    return { kind: 'query', name: queryParameter.name, terminal };
  }
  if (!cookie) return undefined;
  return {
    kind: 'cookie',
    name: token('cookie.name', cookie.name, check),
    ttlMs: check.duration('cookie.ttl', cookie.ttl),
    path: attributeText('cookie.path', cookie.path, check),
    attributes: check.each('cookie.attributes', cookie.attributes, ({ name, value }) => [
      token('name', name, check),
      attributeText('value', value, check),
    ]),
    terminal,
  };
}

function attributeText(field: string, text: string, check: Validation): string {
  if (text.includes(';')) check.reject(field, 'has a ";", which would begin another attribute');
  return headerText(field, text, check);
}
