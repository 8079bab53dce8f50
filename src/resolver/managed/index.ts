// Connections that the mesh secures or tunes, whatever credentials and options the channel has.
import { experimental } from '@grpc/grpc-js';
import type { ConnectionListener, LoadWatcher } from '../../lb/transport';
import { type EndpointTls, forRequests, requestName } from '../../resources/cluster/socket-match';
import type { Endpoint } from '../../resources/model/clusters';
import type { ConnectionSettings } from '../../resources/model/connections';
import type { MeshedPeer } from '../../resources/model/tls';
import { Connector, serialOf } from '../../rpc/connector';
import { hasOwnTls, INCOMPATIBLE, MESH_TLS_OPTION, wrapConnectors } from '../../rpc/grpc-internals';
import {
  CERTIFICATES_UNAVAILABLE,
  type ClientTls,
  ClusterTls,
  PeerTls,
} from '../../security/client-tls';
import type { TlsOwner } from '../../security/dialer';
import { HANDSHAKE_FAILED, lateRefusal, likelyRefusal } from '../../security/handshake';
import type { Principals } from '../../security/peer-certificate';
import { withSource } from '../../security/tcp';
import { XdsError } from '../../util/errors';
import { type ClusterChannel, type GrpcConnection, openConnection } from '../connection';
import { applySettings, type TransportPlan } from './transport';

/** grpc-js's pool shares a subchannel only between equal options. */
const SETTINGS_OPTION = 'xds-mesh.settings';
const CLIENT_OPTION = 'xds-mesh.client';
/** What grpc-js says of a connection that ends after the handshake, and before HTTP/2 begins. */
const CUT_SHORT = /^(Failed to connect|Connection closed before|(read|write) E[A-Z]+)/;

interface ConnectionPlan extends TransportPlan {
  readonly tls?: ClientTls;
  /** It is equal exactly when a connection made under one `tls` will do for the other. */
  readonly tlsKey?: string;
}

export function openManaged(
  endpoint: Endpoint,
  settings: ConnectionSettings | undefined,
  wanted: EndpointTls | undefined,
  owner: TlsOwner,
  channel: ClusterChannel,
  listener: ConnectionListener,
): GrpcConnection {
  const { env } = owner;
  const { peer, http2Keepalive = settings?.http2Keepalive } = endpoint;
  const plan = { settings: { ...settings, http2Keepalive }, env };
  // A client's timers and certificates end with it, so two clients share no connection.
  const options = { ...channel.options, [CLIENT_OPTION]: serialOf(env) };
  const open = (to: Endpoint, more?: Partial<ConnectionPlan>): GrpcConnection =>
    new ManagedConnection(to, { ...plan, ...more }, { ...channel, options }, listener);
  if (peer) {
    const dialled = { ...endpoint, address: peer.address, additionalAddresses: [] };
    const secured = { tls: new PeerTls(peer), tlsKey: peer.key };
    return new PeerConnection(peer, () => open(dialled, secured), listener);
  }
  if (!wanted) return open(endpoint);
  const name = requestName(channel.authority);
  const named = forRequests(wanted, name);
  const { autoName } = wanted.tls;
  return open(endpoint, {
    tls: new ClusterTls(owner.certificates, named, channel.alpn),
    tlsKey: named.key + (channel.alpn?.key ?? ''),
    naming: autoName && { name, header: autoName.header, rewrittenHost: endpoint.hostname },
  });
}

/** It is ready only on a socket that is known to have been made by the plan. */
class ManagedConnection implements GrpcConnection {
  private readonly inner: GrpcConnection;

  constructor(
    endpoint: Endpoint,
    private readonly plan: ConnectionPlan,
    channel: ClusterChannel,
    private readonly listener: ConnectionListener,
  ) {
    const { tls, tlsKey, settings, naming } = plan;
    const helper = experimental.createChildChannelControlHelper(channel.helper, {
      createSubchannel: (address, options) =>
        manage(channel.helper.createSubchannel(address, options), plan),
    });
    const options = {
      ...channel.options,
      [SETTINGS_OPTION]: JSON.stringify([settings, naming]),
      ...(tls && { [MESH_TLS_OPTION]: tlsKey }),
    };
    try {
      this.inner = openConnection(endpoint, { ...channel, helper, options }, this);
    } catch (error) {
      tls?.release?.();
      throw error;
    }
  }

  get subchannel(): experimental.SubchannelInterface | null {
    return this.inner.subchannel;
  }

  get hasMeshTls(): boolean {
    const { subchannel } = this;
    return this.plan.tls !== undefined && subchannel !== null && !hasOwnTls(subchannel);
  }

  get principals(): Principals | undefined {
    const { subchannel } = this;
    return subchannel ? securedBy.get(subchannel.getRealSubchannel())?.principals : undefined;
  }

  get obstacle(): XdsError | undefined {
    const { tls } = this.plan;
    if (!(tls instanceof ClusterTls) || tls.isSettled) return undefined;
    return new XdsError('CERTIFICATE_UNAVAILABLE', 'its TLS certificates have not arrived yet');
  }

  report(...[state, reason]: Parameters<ConnectionListener['report']>): void {
    const { tls } = this.plan;
    const isExplained = tls && state === 'failed' && typeof reason === 'string';
    this.listener.report(state, isExplained ? explainFailure(reason, tls) : reason);
  }

  connect(): void {
    this.inner.connect();
  }

  watchLoad(watcher: LoadWatcher): () => void {
    return this.inner.watchLoad(watcher);
  }

  close(): void {
    this.inner.close();
    this.plan.tls?.release?.();
  }
}

/** A subchannel from the pool keeps the TLS of the connection that first had it. */
const securedBy = new WeakMap<object, ClientTls>();

/** The subchannel may outlive its connection in the pool, so this must not refer to that. */
function manage(
  subchannel: experimental.SubchannelInterface,
  plan: ConnectionPlan,
): experimental.SubchannelInterface {
  const { tls, settings } = plan;
  const carriesTls = hasOwnTls(subchannel);
  const real = subchannel.getRealSubchannel();
  if (tls && !securedBy.has(real)) securedBy.set(real, tls);
  wrapConnectors(subchannel, own => ({
    secureConnector: new Connector(tls, settings, own, carriesTls),
    address: address => withSource(address, settings),
    connected: (original, session) => applySettings(original, session, plan),
  }));
  return subchannel;
}

/**
 * Returns an XdsError if the fault is one of identity. grpc-js passes on only the text of an error,
 * so its first words say what kind it is.
 */
function explainFailure(reason: string, { hasCertificate }: ClientTls): XdsError | string {
  if (reason.startsWith(CERTIFICATES_UNAVAILABLE)) {
    return new XdsError('CERTIFICATE_UNAVAILABLE', reason);
  }
  if (reason.startsWith(HANDSHAKE_FAILED) || reason.startsWith(INCOMPATIBLE)) {
    return new XdsError('HANDSHAKE_FAILED', reason);
  }
  const refusal = lateRefusal(new Error(reason), hasCertificate);
  if (refusal || !CUT_SHORT.test(reason)) return refusal ?? reason;
  const problem = `the server hung up right after it; ${likelyRefusal(hasCertificate)}`;
  return new XdsError('HANDSHAKE_FAILED', HANDSHAKE_FAILED + problem);
}

/** The connection to a meshed pod, which has a subchannel only while we have a certificate. */
class PeerConnection implements GrpcConnection {
  private inner: GrpcConnection | undefined;
  private readonly unsubscribe: () => void;

  constructor(
    private readonly peer: MeshedPeer,
    private readonly open: () => GrpcConnection,
    private readonly listener: ConnectionListener,
  ) {
    this.unsubscribe = peer.certificate.onChange(() => {
      if (!this.inner || this.obstacle) this.connect();
    });
  }

  get subchannel(): experimental.SubchannelInterface | null {
    return this.inner?.subchannel ?? null;
  }

  get hasMeshTls(): boolean | undefined {
    return this.inner?.hasMeshTls;
  }

  get obstacle(): XdsError | undefined {
    const current = this.peer.certificate.current();
    return current instanceof XdsError ? current : undefined;
  }

  connect(): void {
    const { obstacle } = this;
    if (!obstacle) return (this.inner ??= this.open()).connect();
    this.inner?.close();
    this.inner = undefined;
    if (this.peer.certificate.isSettled) this.listener.report('failed', obstacle);
  }

  watchLoad(watcher: LoadWatcher): () => void {
    return this.inner?.watchLoad(watcher) ?? (() => undefined);
  }

  close(): void {
    this.unsubscribe();
    this.inner?.close();
  }
}
