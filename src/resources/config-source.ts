import * as wire from '../wire/config';
import type { ConfigSource } from './model/config-source';
import { describeSource } from './transports';
import type { Validation } from './validation';

/** Undefined for the client's ADS server. */
export function validateConfigSource(
  field: string,
  source: wire.ConfigSource | null | undefined,
  check: Validation,
): ConfigSource | undefined {
  if (!source) check.reject(field, 'is required');
  const isPlain =
    !source.initialFetchTimeout && source.resourceApiVersion !== wire.core.ApiVersion.V2;
  if (isPlain && source.ads) return undefined;
  if (isPlain && source.self) return check.context.source;
  return check.within(field, () => describeSource(source, check));
}

/** An encoded ConfigSource message, such as a bootstrap's `lds_config`. Even ADS gets a value. */
export function readConfigSource(bytes: Uint8Array, check: Validation): ConfigSource {
  return describeSource(check.decode(wire.core.ConfigSource, bytes), check);
}
