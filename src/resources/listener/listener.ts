import * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';
import { readName } from '../../wire/scan';
import type { Listener } from '../model/routes';
import { wrongType } from '../type-url';
import type { Validation } from '../validation';
import { CONNECTION_MANAGER, validateConnectionManager } from './connection-manager';
import { isForProxy, noteGateway } from './gateways';
import { validateSocketListener } from './socket-listener';

const API_LISTENER = 19;
/** Under the profile `grpc`, nothing in these is a reason for a client to reject a Listener. */
const SOCKET_FIELDS = /^(filter_chains|default_filter_chain|listener_filters|address)/;
/** Nor are these under the profile `envoy`, since a call comes by no connection. */
const CONNECTION_FIELDS = /^address|^[^.]+\.(filter_chain_match|transport_socket)/;

export function validateListener(bytes: Uint8Array, check: Validation): Listener {
  noteGateway(bytes, check);
  const isEnvoy = isForProxy(check);
  const unused = isEnvoy ? CONNECTION_FIELDS : SOCKET_FIELDS;
  if (isForServer(bytes, check.context.serverListenerTemplate)) {
    const { validateServerListener } =
      require('./server-listener') as typeof import('./server-listener');
    return validateServerListener(bytes, check);
  }
  const message = check.decode(wire.listener.Listener, bytes, { unused });
  const { name, apiListener } = message;
  if (message.address) check.skip('address');
  if (message.useOriginalDst) check.skip('use_original_dst');
  if (!apiListener && isEnvoy) {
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
  // Envoy ignores them beside an API listener, but whoever wrote them expects callers to be checked.
  const chains = [...message.filterChains, message.defaultFilterChain];
  if (!chains.some(chain => chain?.transportSocket)) return { name, http };
  const problem = 'it has both an api_listener and a filter chain with a transport_socket';
  return { name, http: { ...http, settings: { ...http.settings, connection: { problem } } } };
}

/** The name tells a server's Listener from a proxy's, which may hold what a server must reject. */
function isForServer(bytes: Uint8Array, template: string | undefined): boolean {
  if (template === undefined || fieldsAt(bytes, API_LISTENER).length > 0) return false;
  // An xdstp name's parameters may come in any order.
  const [prefix = ''] = template.split(template.startsWith('xdstp:') ? /%s|\?/ : '%s');
  return readName(bytes).startsWith(prefix);
}
