import type * as wire from '../../wire/http-routes';
import { validateString } from '../matchers';
import type { CorsPolicy } from '../model/http';
import type { Validation } from '../validation';
import { defined, headerText, unlessEmpty } from './reading';

/** The `cors` field of a route or a virtual host, which came before the filter's overrides. */
export function validateCorsField(
  { cors }: Pick<wire.RouteAction, 'cors'>,
  check: Validation,
): CorsPolicy | undefined {
  return cors ? check.within('cors', () => validateCorsPolicy(cors, check)) : undefined;
}

export function validateCorsPolicy(message: wire.CorsPolicy, check: Validation): CorsPolicy {
  const { filterEnabled, allowOriginStringMatch: origins } = message;
  const text = (field: string, value: string) => headerText(field, value, check) || undefined;
  if (message.shadowEnabled) check.skip('shadow_enabled');
  return {
    fraction: filterEnabled
      ? check.fraction('filter_enabled.default_value', filterEnabled.defaultValue)
      : 1,
    ...defined({
      fractionKey: filterEnabled?.runtimeKey || undefined,
      origins: unlessEmpty(
        check.each('allow_origin_string_match', origins, origin => validateString(origin, check)),
      ),
      methods: text('allow_methods', message.allowMethods),
      headers: text('allow_headers', message.allowHeaders),
      exposedHeaders: text('expose_headers', message.exposeHeaders),
      maxAge: text('max_age', message.maxAge),
      credentials: message.allowCredentials?.value,
      privateNetwork: message.allowPrivateNetworkAccess?.value,
      forwardsOtherPreflights: message.forwardNotMatchingPreflights?.value,
    }),
  };
}
