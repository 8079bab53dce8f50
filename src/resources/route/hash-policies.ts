import type * as main from '../../wire/config';
import * as wire from '../../wire/http-routes';
import type { HttpHashPolicy } from '../model/http';
import type { Validation } from '../validation';
import { validatePolicy } from './hash-policy';
import { decodeDeferred } from './reading';
import { headerText, token } from './text';

/** Undefined if gRPC reads them all. */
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
