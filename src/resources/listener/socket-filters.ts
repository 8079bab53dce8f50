// What a Listener's network filters, listener filters and transport sockets are, by their types.
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { typeNameOf } from '../../wire/scalars';
import { DOWNSTREAM_TLS, isV2, RAW_BUFFER, wrongType } from '../type-url';
import type { Validation } from '../validation';
import { filterTypeUrl } from './http-filters';

/** A network filter or a listener filter. */
export interface SocketFilter {
  readonly name: string;
  readonly typedConfig?: wire.Any | null;
  readonly configDiscovery?: wire.ExtensionConfigSource | null;
}

type KnownListenerFilter = 'tls_inspector' | 'http_inspector' | 'original_dst' | 'proxy_protocol';

/** They go by a message name or by their own. */
const LISTENER_FILTERS =
  /^envoy\.(?:extensions\.)?filters\.listener\.(tls_inspector|http_inspector|original_dst|proxy_protocol)(?:\.v3\.\w+)?$/;

/** The types that its configuration may have, which are one unless that comes by ECDS. */
export function typesOf(
  { typedConfig, configDiscovery }: SocketFilter,
  check: Validation,
): string[] {
  const urls = typedConfig ? [filterTypeUrl(typedConfig, check)] : configDiscovery?.typeUrls;
  return urls?.map(typeNameOf) ?? [];
}

export function listenerFilterOf(
  filter: SocketFilter,
  check: Validation,
): KnownListenerFilter | undefined {
  const name = typesOf(filter, check)[0] ?? filter.name;
  return LISTENER_FILTERS.exec(name)?.[1] as KnownListenerFilter | undefined;
}

/** A filter that we cannot run may be all that guards a route, so only the user can waive it. */
export function refuseFilter(filter: SocketFilter, check: Validation): void {
  const types = typesOf(filter, check);
  if (types.length === 0) check.reject('', `(${quote(filter.name)}) needs a typed_config`);
  const needed = types.find(type => !check.context.filters.get(type)?.waived);
  if (needed === undefined) return check.skip('');
  const field = filter.typedConfig ? 'typed_config' : 'config_discovery';
  if (isV2(needed)) check.reject(field, wrongType(needed, ''));
  const advice = 'which is not supported; list it in `skipFilters` to go without it';
  check.refuse(field, wrongType(needed, advice));
}

/** The bytes of its DownstreamTlsContext, unless the chain is in plaintext. */
export function tlsContextOf(
  socket: wire.FilterChain['transportSocket'],
  check: Validation,
): Uint8Array | undefined {
  if (!socket) return undefined;
  const any = socket.typedConfig ?? check.reject('typed_config', 'is required');
  const type = typeNameOf(any.type_url);
  if (type === RAW_BUFFER) return undefined;
  if (type === DOWNSTREAM_TLS) return any.value;
  check.refuse('typed_config', wrongType(any.type_url, 'not DownstreamTlsContext'));
}
