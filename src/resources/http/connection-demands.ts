// What a socket Listener asks of connections. A gateway's belong to the user's own server.
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { fieldsAt, flagAt } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';
import { type Chain, filterTypesOf } from '../filter-chains';
import { SKIPPED_FILTER } from '../http-filters';
import type { ConnectionDemands } from '../model/http-settings';
import { DOWNSTREAM_TLS, RAW_BUFFER } from '../type-url';
import type { Validation } from '../validation';

const FILTER_CHAIN_MATCHER = 32;
const FCDS_CONFIG = 36;
const REQUIRE_CLIENT_CERTIFICATE = 2;

/** Undefined if any connection will do. */
export function demandsOf(
  listener: wire.Listener,
  bytes: Uint8Array,
  chainCount: number,
  { path, message, isSelective }: Chain,
  check: Validation,
): ConnectionDemands | undefined {
  const hasChooser = [FILTER_CHAIN_MATCHER, FCDS_CONFIG].some(n => fieldsAt(bytes, n).length > 0);
  if (chainCount > 1 || isSelective || hasChooser) {
    return { problem: 'it chooses a filter chain by the connection, which a gateway does not do' };
  }
  const readsProxyProtocol = listener.listenerFilters.some(filter =>
    (filterTypesOf(filter)[0] ?? filter.name).includes('.proxy_protocol'),
  );
  if (readsProxyProtocol || message.useProxyProto?.value) {
    return {
      problem: "it takes callers' addresses from the PROXY protocol, which is not supported",
    };
  }
  if (!message.transportSocket) return undefined;
  const any = message.transportSocket.typedConfig;
  const type = any ? typeNameOf(any.type_url) : message.transportSocket.name;
  if (type === RAW_BUFFER) return undefined;
  if (!any || type !== DOWNSTREAM_TLS) {
    return { problem: `${path}.transport_socket is ${quote(type)}, which is not supported` };
  }
  if (check.context.filters.get(type) !== SKIPPED_FILTER) {
    return {
      problem: `${path}.transport_socket asks for TLS; set that up on your own server, and list ${type} in \`skipFilters\``,
    };
  }
  const isMutual = fieldsAt(any.value, REQUIRE_CLIENT_CERTIFICATE).some(flag => flagAt(flag, 1));
  return { tls: isMutual ? 'mutual' : 'any' };
}
