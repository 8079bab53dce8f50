import type { ResourceType } from '../../resources/resource-type';
import { authorityOf } from '../../resources/xdstp';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Subscription } from './entry';

/** The subscription to an `xdstp:` name that no server may be asked for (gRFC A47). */
export function unlistedAuthority<T>(type: ResourceType<T>, name: string): Subscription<T> {
  const error = new XdsError(
    'AUTHORITY_UNKNOWN',
    `${type.label} ${quote(name)} belongs to the authority ${quote(authorityOf(name))}, which ` +
      'is not among the `authorities` in the bootstrap',
  );
  return failedSubscription(name, error);
}

export function withoutAds<T>(type: ResourceType<T>, name: string): Subscription<T> {
  const problem =
    `${type.label} ${quote(name)} has nowhere to come from: nothing names another source for it, ` +
    'and the bootstrap has no `dynamic_resources.ads_config`';
  return failedSubscription(name, new XdsError('NO_SOURCE', problem));
}

export function failedSubscription<T>(name: string, error: XdsError): Subscription<T> {
  const state = { name, value: undefined, error };
  return { ...state, covered: () => [state], cancel: () => undefined };
}
