import { credentials, type experimental } from '@grpc/grpc-js';
import type { Mesh } from '../../client/mesh';
import type { ConnectionListener, LoadWatcher } from '../../lb/transport';
import { parseAddress } from '../../resources/address';
import type { Cluster, Endpoint } from '../../resources/model/clusters';
import type { EndpointTls } from '../../resources/socket-match';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { GrpcChannel, GrpcConnection } from '../connection';
import { type ConnectorSource, TLS_OPTION } from '../credentials';
import { openConnection } from '../open';
import { explainFailure } from './failures';
import { SharedTls } from './shared';

const takesTls = new WeakMap<GrpcChannel, boolean>();

/**
 * grpc-js does not show a balancer the channel's credentials. They see each new subchannel's
 * options, though, so this makes one that is never connected, and that the pool soon drops.
 */
function hasXdsCredentials(channel: GrpcChannel, { address }: Endpoint): boolean {
  if (!takesTls.has(channel)) {
    let isTaken = false;
    const probe: ConnectorSource = {
      createConnector() {
        isTaken = true;
        return {
          waitForReady: () => Promise.resolve(),
          connect: () => Promise.reject(new Error('this subchannel is not for use')),
          getCallCredentials: () => credentials.createEmpty(),
          destroy: () => undefined,
        };
      },
    };
    const options = { [TLS_OPTION]: probe, 'grpc.enable_channelz': 0 };
    channel.helper.createSubchannel(parseAddress(address), options);
    // Only now: a probe that threw must not be remembered as leave to use the fallback.
    takesTls.set(channel, isTaken);
  }
  return takesTls.get(channel) === true;
}

/** Opens a connection to an endpoint whose cluster asks for TLS. Throws if it must not be made. */
export function openSecurely(
  endpoint: Endpoint,
  cluster: Cluster,
  wanted: EndpointTls,
  { mesh, channel }: { readonly mesh: Mesh; readonly channel: GrpcChannel },
  listener: ConnectionListener,
): GrpcConnection {
  const subject = `Cluster ${quote(cluster.name)}`;
  const { log } = mesh.env;
  if (hasXdsCredentials(channel, endpoint)) {
    if (wanted.tls.trust.roots.kind === 'system' && wanted.names.length === 0) {
      log.warn(
        `${subject} trusts the system's roots and names no server, so any public certificate ` +
          'will do. Set match_typed_subject_alt_names or auto_sni_san_validation',
      );
    }
    return new TlsConnection(endpoint, SharedTls.hold(mesh, wanted), channel, listener);
  }
  const advice = 'pass XdsChannelCredentials to the channel';
  if (mesh.settings.profile === 'envoy') {
    throw new XdsError('CERTIFICATE_UNAVAILABLE', `the cluster asks for TLS; ${advice}`);
  }
  // A channel opts in to the control plane's security (gRFC A29).
  log.warn(
    `${subject} asks for TLS, but the channel's own credentials are used instead; ${advice}`,
  );
  return openConnection(endpoint, channel, listener);
}

class TlsConnection implements GrpcConnection {
  private readonly inner: GrpcConnection;

  constructor(
    endpoint: Endpoint,
    private readonly tls: SharedTls,
    channel: GrpcChannel,
    listener: ConnectionListener,
  ) {
    const options = { ...channel.options, [TLS_OPTION]: tls };
    const report: ConnectionListener['report'] = (state, reason) =>
      listener.report(
        state,
        state === 'failed' && typeof reason === 'string'
          ? explainFailure(reason, tls.wanted)
          : reason,
      );
    try {
      this.inner = openConnection(endpoint, { ...channel, options }, { report });
    } catch (error) {
      tls.release();
      throw error;
    }
  }

  get subchannel(): experimental.SubchannelInterface | null {
    return this.inner.subchannel;
  }

  get obstacle(): XdsError | undefined {
    if (this.tls.settled) return undefined;
    return new XdsError('CERTIFICATE_UNAVAILABLE', 'its TLS certificates have not arrived yet');
  }

  connect(): void {
    this.inner.connect();
  }

  watchLoad(watcher: LoadWatcher): () => void {
    return this.inner.watchLoad(watcher);
  }

  close(): void {
    this.inner.close();
    this.tls.release();
  }
}
