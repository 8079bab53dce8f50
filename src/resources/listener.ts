import * as wire from '../wire/config';
import { typeNameOf } from '../wire/scalars';
import { CONNECTION_MANAGER, validateConnectionManager } from './connection-manager';
import type { Listener } from './model/routes';
import { wrongType } from './type-url';
import type { Validation } from './validation';

/** Under the profile `grpc`, nothing in these is a reason for a client to reject a Listener. */
const SOCKET_FIELDS = /^(filter_chains|default_filter_chain|listener_filters)/;

export function validateListener(bytes: Uint8Array, check: Validation): Listener {
  const isEnvoy = check.context.profile === 'envoy';
  const message = check.decode(wire.listener.Listener, bytes, isEnvoy ? undefined : SOCKET_FIELDS);
  const { name, apiListener } = message;
  if (!apiListener && isEnvoy) {
    const { validateSocketListener } =
      require('./socket-listener') as typeof import('./socket-listener');
    return validateSocketListener(message, bytes, check);
  }
  if (message.filterChains.length > 0) check.skip('filter_chains');
  if (message.defaultFilterChain) check.skip('default_filter_chain');
  if (message.listenerFilters.length > 0) check.skip('listener_filters');
  if (!apiListener) return { name, http: undefined };
  const http = check.within('api_listener.api_listener', () => {
    const any = apiListener.apiListener ?? check.reject('', 'is required');
    if (typeNameOf(any.type_url) !== CONNECTION_MANAGER) {
      check.reject('', wrongType(any.type_url, 'not HttpConnectionManager'));
    }
    return validateConnectionManager(any.value, check);
  });
  return { name, http };
}
