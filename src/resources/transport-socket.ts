// How a cluster secures its connections. What asks for anything but plaintext never gets plaintext.
import type * as wire from '../wire/config';
import { typeNameOf } from '../wire/scalars';
import { decodeHttpOptions, HTTP_OPTIONS } from './cluster-http';
import type { ClusterSecurity } from './model/clusters';
import type { UpstreamTls } from './model/tls';
import { validateLabels } from './socket-match';
import { UPSTREAM_TLS, validateUpstreamTls } from './tls';
import { wrongType } from './type-url';
import type { Validation } from './validation';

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
  const tls = transportSocket ? validateSocket(transportSocket, check) : undefined;
  const matches = check.each('transport_socket_matches', transportSocketMatches, entry => ({
    name: entry.name,
    labels: entry.match ? validateLabels('match', entry.match, check) : {},
    tls: validateSocket(entry.transportSocket, check),
  }));
  if (!tls && !matches.some(match => match.tls)) return undefined;
  refuseAuthorityCheck(message, check);
  return { tls, matches };
}

/** Envoy can check a server's name against each request's authority. Skipped, any name would do. */
function refuseAuthorityCheck(message: wire.Cluster, check: Validation): void {
  const refuse = (options: {
    upstreamHttpProtocolOptions?: { autoSanValidation: boolean } | null;
  }): void => {
    if (!options.upstreamHttpProtocolOptions?.autoSanValidation) return;
    check.reject(
      'upstream_http_protocol_options.auto_san_validation',
      'is not supported; use SAN matchers or auto_sni_san_validation',
    );
  };
  refuse(message);
  for (const any of Object.values(message.typedExtensionProtocolOptions)) {
    if (typeNameOf(any.type_url) !== HTTP_OPTIONS) continue;
    // What it skips is reported where the rest of it is read.
    check.within('typed_extension_protocol_options', () =>
      refuse(decodeHttpOptions(any.value, check, /^/)),
    );
  }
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
