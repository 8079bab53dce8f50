import type { Bootstrap } from '../bootstrap';
import type { Transport } from '../resources/model/config-source';
import { RULES } from '../resources/profile';
import type { ServerFeatures } from '../resources/server-features';
import { resolveServer, resolveService } from './management';

/**
 * Throws unless a server with `features` may send us to `transport`, and we know how to get there.
 * A gRPC bootstrap lists whom the client talks to, so its control plane can make it neither read a
 * file nor dial another server (gRFC A47), unless it is trusted (A81) or the target is allowed
 * (A102).
 */
export function admitSource(
  transport: Transport,
  bootstrap: Bootstrap,
  features: ServerFeatures,
): void {
  if (transport.kind === 'ads') return;
  const isConfined = !RULES[bootstrap.profile].trustsEveryServer && !features.trusted;
  if (transport.kind === 'file') {
    if (!isConfined) return;
    throw new Error(
      'it names a local file, which under a gRPC bootstrap needs `trusted_xds_server` among the ' +
        "server's `server_features`",
    );
  }
  for (const server of transport.servers) {
    if (transport.forFilter) resolveService(server, bootstrap, features);
    else resolveServer(server, transport.kind, bootstrap, features);
  }
}
