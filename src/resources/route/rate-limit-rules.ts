import * as wire from '../../wire/http-routes';
import { validateHeader, validateQueryParameter } from '../matchers';
import type { RateLimitAction, RateLimitRule } from '../model/http';
import type { ForwardAction } from '../model/routes';
import type { Validation } from '../validation';
import { defined, fromEnum, headerToRead, tolerantly, unlessEmpty } from './reading';

export const MAX_STAGE = 10;
const MAX_HITS = 1_000_000_000;
const MAX_UNIT = 6;
const REPORTS_LIMIT = [undefined, false, true];

/**
 * The rules of a route or a virtual host. They are read apart from its other settings, since a fault
 * in them concerns only the requests that meet a rate limit filter.
 */
export function readRateLimits(
  type: 'VirtualHost' | 'RouteAction',
  { deferred }: { readonly deferred: readonly Uint8Array[] },
  check: Validation,
): Pick<ForwardAction, 'rateLimits' | 'includesHostRateLimits'> {
  if (deferred.length === 0) return {};
  const { value, problem = '' } = tolerantly(check, () => {
    const message = check.decode<Pick<wire.RouteAction, 'rateLimits' | 'includeVhRateLimits'>>(
      wire.route[type],
      Buffer.concat(deferred),
      { unused: /^(?!rate_limits)/ },
    );
    return defined({
      rateLimits: unlessEmpty(validateRateLimitRules(message.rateLimits, check)),
      includesHostRateLimits: message.includeVhRateLimits?.value || undefined,
    });
  });
  return value ?? { rateLimits: [{ stage: 0, disableKey: '', actions: [], problem }] };
}

/** Reads the field `rate_limits`, of a route, a virtual host or a filter. */
export function validateRateLimitRules(
  messages: readonly wire.RateLimit[],
  check: Validation,
): readonly RateLimitRule[] {
  return check.each('rate_limits', messages, message => {
    const { stage, disableKey, actions, hitsAddend, xRatelimitOption: option } = message;
    if (actions.length === 0) check.reject('actions', 'is required');
    if (hitsAddend && !hitsAddend.number) check.reject('hits_addend.number', 'is required');
    const reportsLimit = fromEnum('x_ratelimit_option', option, REPORTS_LIMIT, check);
    const hits = hitsAddend?.number?.value.toString();
    return {
      stage: atMost('stage', stage?.value ?? 0, MAX_STAGE, check),
      disableKey,
      actions: check.each('actions', actions, action => validateAction(action, check)),
      ...(hits && { hitsAddend: atMost('hits_addend.number', Number(hits), MAX_HITS, check) }),
      ...defined({ limit: validateLimit(message, check), reportsLimit }),
    };
  });
}

function validateLimit({ limit }: wire.RateLimit, check: Validation): RateLimitRule['limit'] {
  if (!limit) return undefined;
  const { requestsPerUnit, unit } =
    limit.rateLimit ?? check.reject('limit.rate_limit', 'is required');
  return { requestsPerUnit, unit: atMost('limit.rate_limit.unit', unit, MAX_UNIT, check) };
}

function validateAction(message: wire.RateLimitAction, check: Validation): RateLimitAction {
  const { maskedRemoteAddress: masked, genericKey, requestHeaders, queryParameters } = message;
  const required = (field: string, text: string) => text || check.reject(field, 'is required');
  if (message.sourceCluster) return { kind: 'source_cluster' };
  if (message.destinationCluster) return { kind: 'destination_cluster' };
  if (message.remoteAddress) return { kind: 'remote_address' };
  if (masked) {
    return check.within('masked_remote_address', () => ({
      kind: 'masked_remote_address',
      v4Bits: atMost('v4_prefix_mask_len', masked.v4PrefixMaskLen?.value ?? 32, 32, check),
      v6Bits: atMost('v6_prefix_mask_len', masked.v6PrefixMaskLen?.value ?? 128, 128, check),
    }));
  }
  if (genericKey) {
    const value = required('generic_key.descriptor_value', genericKey.descriptorValue);
    return { kind: 'generic_key', key: genericKey.descriptorKey || 'generic_key', value };
  }
  if (requestHeaders) {
    return {
      kind: 'header',
      name: headerToRead('request_headers.header_name', requestHeaders.headerName, check),
      key: required('request_headers.descriptor_key', requestHeaders.descriptorKey),
      skipIfAbsent: requestHeaders.skipIfAbsent,
    };
  }
  if (queryParameters) {
    return {
      kind: 'query',
      name: required('query_parameters.query_parameter_name', queryParameters.queryParameterName),
      key: required('query_parameters.descriptor_key', queryParameters.descriptorKey),
      skipIfAbsent: queryParameters.skipIfAbsent,
    };
  }
  return validateMatchAction(message, check);
}

function validateMatchAction(
  { headerValueMatch: byHeader, queryParameterValueMatch: byQuery }: wire.RateLimitAction,
  check: Validation,
): RateLimitAction {
  const message = byHeader ?? byQuery ?? check.reject('', 'is empty');
  const kind = byHeader ? 'header_match' : 'query_match';
  return check.within(byHeader ? 'header_value_match' : 'query_parameter_value_match', () => {
    const field = byHeader ? 'headers' : 'query_parameters';
    const matchers = byHeader
      ? check.each(field, byHeader.headers, header => validateHeader(header, check))
      : check.each(field, byQuery?.queryParameters ?? [], one =>
          validateQueryParameter(one, check),
        );
    if (matchers.length === 0) check.reject(field, 'is required');
    return {
      kind,
      key: message.descriptorKey || kind,
      value: message.descriptorValue || check.reject('descriptor_value', 'is required'),
      expectMatch: message.expectMatch?.value ?? true,
      matchers,
    };
  });
}

function atMost(field: string, value: number, limit: number, check: Validation): number {
  if (value > limit) check.reject(field, `is ${value}, above ${limit}`);
  return value;
}
