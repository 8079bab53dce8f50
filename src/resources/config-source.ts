import * as wire from '../wire/config';
import type { ConfigSource } from './model/config-source';
import type { Validation } from './validation';

/** A control plane may point only at itself, so that it cannot make us read files or dial out. */
export function validateConfigSource(
  field: string,
  source: wire.ConfigSource | null | undefined,
  check: Validation,
): ConfigSource | undefined {
  if (!source) check.reject(field, 'is required');
  if (!source.ads && !source.self) check.reject(field, 'must be `ads` or `self`');
  if (source.resourceApiVersion === wire.core.ApiVersion.V2) {
    check.reject(`${field}.resource_api_version`, 'is V2; v3 is needed');
  }
  return source.self ? check.context.source : undefined;
}
