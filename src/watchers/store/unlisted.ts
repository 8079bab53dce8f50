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
  const state = { name, value: undefined, error };
  return { ...state, covered: () => [state], cancel: () => undefined };
}
