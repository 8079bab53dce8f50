// How a cluster secures its connections. What asks for anything but plaintext never gets plaintext.
import type * as wire from '../../wire/config';
import { typeNameOf } from '../../wire/scalars';
import { decodeHttpOptions, HTTP_OPTIONS } from '../cluster/cluster-http';
import { validateLabels } from '../cluster/socket-match';
import type { ClusterSecurity } from '../model/clusters';
import type { AutoName, UpstreamTls } from '../model/tls';
import { wrongType } from '../type-url';
import type { Validation } from '../validation';
import { UPSTREAM_TLS, validateUpstreamTls } from './tls';

const PLAINTEXT = 'envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer';
/** Each endpoint is compared with each. */
const MAX_MATCHES = 256;

/** Unset if every connection is in plaintext. */
export function validateSecurity(
  message: wire.Cluster,
  check: Validation,
): ClusterSecurity | undefined {
  const { transportSocket, transportSocketMatches } = message;
  if (transportSocketMatches.length > MAX_MATCHES) {
    check.reject('transport_socket_matches', `is over the limit of ${MAX_MATCHES} entries`);
  }
  const autoName = readAutoName(message, check);
  const read = (socket: wire.Cluster['transportSocket']): UpstreamTls | undefined => {
    const tls = validateSocket(socket, check);
    return tls && autoName ? { ...tls, autoName } : tls;
  };
  const tls = transportSocket ? read(transportSocket) : undefined;
  const matches = check.each('transport_socket_matches', transportSocketMatches, entry => ({
    name: entry.name,
    labels: entry.match ? validateLabels('match', entry.match, check) : {},
    tls: read(entry.transportSocket),
  }));
  if (!tls && !matches.some(match => match.tls)) return undefined;
  return { tls, matches };
}

/** The extension's options take the place of the cluster's own, which are deprecated. */
export function readAutoName(message: wire.Cluster, check: Validation): AutoName | undefined {
  const any = Object.values(message.typedExtensionProtocolOptions).find(
    ({ type_url: url }) => typeNameOf(url) === HTTP_OPTIONS,
  );
  // What it skips is reported where the rest of it is read.
  const extension =
    any &&
    check.within('typed_extension_protocol_options', () =>
      decodeHttpOptions(any.value, check, /^/),
    );
  const options = extension?.upstreamHttpProtocolOptions ?? message.upstreamHttpProtocolOptions;
  if (!options?.autoSni && !options?.autoSanValidation) return undefined;
  return {
    header: options.overrideAutoSniHeader.toLowerCase() || undefined,
    isSent: options.autoSni,
    isVerified: options.autoSanValidation,
  };
}

function validateSocket(
  socket: wire.Cluster['transportSocket'],
  check: Validation,
): UpstreamTls | undefined {
  if (!socket) check.reject('transport_socket', 'is required');
  return check.within('transport_socket.typed_config', () => {
    const any = socket.typedConfig ?? check.reject('', 'is required');
    const type = typeNameOf(any.type_url);
    if (type === PLAINTEXT) return undefined;
    if (type !== UPSTREAM_TLS) {
      check.reject('', wrongType(any.type_url, 'but must be an UpstreamTlsContext or a RawBuffer'));
    }
    return validateUpstreamTls(any.value, check.context.tls, check);
  });
}
