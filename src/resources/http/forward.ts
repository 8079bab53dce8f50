import { quote } from '../../util/text';
import type * as main from '../../wire/config';
import type * as wire from '../../wire/http-routes';
import type { HttpForward, HttpRetry } from '../model/http';
import type { Validation } from '../validation';
import { validateCorsField } from './cors-policy';
import { validateHttpHashPolicies } from './hash-policies';
import { defined, fromEnum } from './reading';
import { validateHttpRetry } from './retry';
import { validateHostRewrite, validatePathRewrite } from './rewrites';
import { headerText } from './text';

const NOT_FOUND_STATUSES = [503, 404, 500];

class Upgrades extends Map<string, boolean> {
  toJSON(): Record<string, boolean> {
    return Object.fromEntries(this);
  }
}

/** `outer` has the fields that gRPC reads too, and `message` the rest. */
export function validateHttpForward(
  outer: main.RouteAction,
  message: wire.RouteAction,
  hostRetry: HttpRetry | undefined,
  check: Validation,
): HttpForward {
  const { clusterNotFoundResponseCode: notFound } = message;
  const maxStream = outer.maxStreamDuration?.maxStreamDuration;
  return defined({
    timeoutMs: check.duration('timeout', outer.timeout),
    idleTimeoutMs: check.duration('idle_timeout', message.idleTimeout),
    maxStreamMs: check.duration('max_stream_duration.max_stream_duration', maxStream),
    retry: outer.retryPolicy ? validateHttpRetry(outer.retryPolicy, check) : hostRetry,
    pathRewrite: validatePathRewrite(message, check),
    hostRewrite: validateHostRewrite(message, outer.autoHostRewrite?.value ?? false, check),
    appendForwardedHost: message.appendXForwardedHost || undefined,
    hashPolicies: validateHttpHashPolicies(outer.hashPolicy, check),
    upgrades: validateUpgrades(message, check),
    clusterNotFoundStatus: notFound
      ? fromEnum('cluster_not_found_response_code', notFound, NOT_FOUND_STATUSES, check)
      : undefined,
    cors: validateCorsField(message, check),
  });
}

function validateUpgrades(
  { upgradeConfigs }: wire.RouteAction,
  check: Validation,
): Upgrades | undefined {
  if (upgradeConfigs.length === 0) return undefined;
  const upgrades = new Upgrades();
  check.each('upgrade_configs', upgradeConfigs, ({ upgradeType, enabled }) => {
    const name = headerText('upgrade_type', upgradeType.toLowerCase(), check);
    if (!name) check.reject('upgrade_type', 'is required');
    if (upgrades.has(name)) check.reject('upgrade_type', `repeats ${quote(name)}`);
    upgrades.set(name, enabled?.value ?? true);
  });
  return upgrades;
}
