// What a socket Listener asks of connections. A gateway's belong to the user's own server.
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';
import { tcpKeepaliveOf } from '../cluster/protocol-options';
import type { TcpKeepalive } from '../model/connections';
import type { ConnectionDemands } from '../model/http-settings';
import { DOWNSTREAM_TLS, RAW_BUFFER } from '../type-url';
import { FieldError, Validation } from '../validation';
import { type Chain, filterTypesOf, isNetworkRbac } from './filter-chains';
import { SKIPPED_FILTER } from './http-filters';

const FILTER_CHAIN_MATCHER = 32;
const FCDS_CONFIG = 36;
/** By Linux's numbers for their level and name, which are what control planes send. */
const SOCKET_OPTIONS = { '1/9': 'on', '6/4': 'time', '6/5': 'interval', '6/6': 'probes' } as const;
const TCP_USER_TIMEOUT = '6/18';
const STALL_TIMEOUT = 'per_connection_buffer_high_watermark_timeout';

/** Whether something other than `filter_chain_match` gives a connection its chain. */
export function hasChooser(listener: Uint8Array): boolean {
  return [FILTER_CHAIN_MATCHER, FCDS_CONFIG].some(number => fieldsAt(listener, number).length > 0);
}

/** Undefined if any connection will do. */
export function demandsOf(
  listener: wire.Listener,
  choosesChain: boolean,
  { path, message }: Chain,
  check: Validation,
): ConnectionDemands | undefined {
  if (choosesChain) {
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
  if (message.filters.some(isNetworkRbac)) {
    return { problem: `${path}.filters has network RBAC, which \`skipFilters\` cannot waive` };
  }
  // A client has no use for any of this, so a fault in it must not reject the Listener.
  const own = new Validation(check.context);
  try {
    const keepalive = validateTcpKeepalive(listener, own);
    const tls = own.within(`${path}.transport_socket`, () => validateTransport(message, own));
    return keepalive || tls ? { keepalive, tls } : undefined;
  } catch (error) {
    if (!(error instanceof FieldError)) throw error;
    return { problem: error.message };
  } finally {
    for (const field of own.skipped) check.skip(field);
  }
}

/** That of accepted connections, from `tcp_keepalive` or else from `socket_options`. */
export function validateTcpKeepalive(
  { tcpKeepalive, socketOptions, perConnectionBufferHighWatermarkTimeout: stalled }: wire.Listener,
  check: Validation,
): TcpKeepalive | undefined {
  // It is another way to notice a dead caller, and one that we lack.
  if (check.duration(STALL_TIMEOUT, stalled)) check.reject(STALL_TIMEOUT, 'is not supported');
  const set: Partial<Record<'on' | 'time' | 'interval' | 'probes', number>> = {};
  check.each('socket_options', socketOptions, ({ level, name, intValue, bufValue }) => {
    const key = `${String(level)}/${String(name)}`;
    if (key === TCP_USER_TIMEOUT) check.reject('', 'is TCP_USER_TIMEOUT, which Node cannot set');
    const option = SOCKET_OPTIONS[key as keyof typeof SOCKET_OPTIONS] as
      keyof typeof set | undefined;
    if (!option) return check.skip('');
    if (bufValue?.length) check.reject('buf_value', 'is not supported; use `int_value`');
    set[option] = Number(intValue ?? 0);
  });
  if (tcpKeepalive || !set.on) return tcpKeepaliveOf(tcpKeepalive);
  const { time, interval, probes } = set;
  return { timeMs: time && time * 1000, intervalMs: interval && interval * 1000, probes };
}

function validateTransport(
  { transportSocket }: wire.FilterChain,
  check: Validation,
): ConnectionDemands['tls'] {
  if (!transportSocket) return undefined;
  const any = transportSocket.typedConfig;
  const type = any ? typeNameOf(any.type_url) : transportSocket.name;
  if (type === RAW_BUFFER) return undefined;
  if (!any || type !== DOWNSTREAM_TLS)
    check.reject('', `is ${quote(type)}, which is not supported`);
  if (check.context.filters.get(type) !== SKIPPED_FILTER) {
    check.reject(
      '',
      `asks for TLS; set that up on your own server, and list ${type} in \`skipFilters\``,
    );
  }
  const { validateCallerTls } = require('./caller-tls') as typeof import('./caller-tls');
  return check.within('typed_config', () => validateCallerTls(any.value, check));
}
