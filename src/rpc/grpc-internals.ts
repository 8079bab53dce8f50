// Every use of grpc-js's private members. Any release may change them, so each is checked before it
// is relied on. If one is missing, calls fail with an error that names the installed version:
// carrying on could drop TLS, a header edit or a policy.
import {
  type CallCredentials,
  Channel,
  ChannelCredentials,
  type ChannelOptions,
  type ConnectionInjector,
  connectivityState,
  credentials,
  type experimental,
  Metadata,
  Server,
  ServerCredentials,
  status,
  type StatusObject,
} from '@grpc/grpc-js';
import type { SubchannelPool } from '@grpc/grpc-js/build/src/subchannel-pool';
import type {
  SubchannelConnector,
  Transport as GrpcTransport,
} from '@grpc/grpc-js/build/src/transport';
import type { Http2Server, Http2Session, IncomingHttpHeaders, ServerHttp2Stream } from 'node:http2';
import type { OwnTls } from '../resources/model/health-checks';
import { lazy } from '../util/descriptors';
import { direct } from '../util/direct';
import { outliveStreams } from '../util/http2';
import { type HandshakeLimit, serialOf, TimedConnector } from './connector';

type Subchannel = experimental.SubchannelInterface;
type RealSubchannel = ReturnType<Subchannel['getRealSubchannel']>;

/** It must not throw, since grpc-js would then try the attempt again without end. */
export type OpenStream = RealSubchannel['createCall'];
export type Stream = ReturnType<OpenStream>;
export type StreamListener = Parameters<OpenStream>[3];
export type StreamStatus = Parameters<StreamListener['onReceiveStatus']>[0];

/** @internal One HTTP/2 connection of a subchannel. */
export interface Transport extends GrpcTransport {
  readonly userAgent: string;
  readonly session: Http2Session;
  removeActiveCall(stream: Stream): void;
}

interface SubchannelMembers {
  /** It is set only while the subchannel is ready, and only after its listeners have been told. */
  readonly transport: Transport | null;
  secureConnector: experimental.SecureConnector;
  connector: SubchannelConnector;
}

/** The type of each member that we use, by its path. */
type Shape = Readonly<Record<string, 'function' | 'object' | 'string'>>;

const CREDENTIALS: Shape = {
  'channel.credentials._createSecureConnector': 'function',
  'channel.credentials._isSecure': 'function',
};
const SUBCHANNEL: Shape = { createCall: 'function', transport: 'object' };
const CONNECTORS: Shape = {
  'secureConnector.connect': 'function',
  'connector.connect': 'function',
};
const TRANSPORT: Shape = {
  userAgent: 'string',
  'session.ping': 'function',
  getAuthContext: 'function',
  removeActiveCall: 'function',
  createCall: 'function',
  shutdown: 'function',
  addDisconnectListener: 'function',
};

/** The first words of every error about a grpc-js that we cannot use. */
export const INCOMPATIBLE = 'xds-mesh cannot use @grpc/grpc-js';

export function incompatible(problem: string): string {
  const { version } = require('@grpc/grpc-js/package.json') as { version: string };
  return `${INCOMPATIBLE} ${version}, since ${problem}; install 1.14, and bundle all of it or none`;
}

/** Returns the error's text if `owner`, which is a `what`, does not have `shape`. */
function check(what: string, owner: unknown, shape: Shape): string | undefined {
  for (const [path, type] of Object.entries(shape)) {
    const member = path
      .split('.')
      .reduce((parent, name) => (parent as Record<string, unknown> | undefined)?.[name], owner);
    if (typeof member !== type) return incompatible(`its ${what} has no private member ${path}`);
  }
  return undefined;
}

function membersOf(subchannel: Subchannel): SubchannelMembers {
  return subchannel.getRealSubchannel() as unknown as SubchannelMembers;
}

/** The real subchannels whose connectors are wrapped, and whether both were seen at work. */
const wrapped = new WeakMap<object, boolean>();

/** Says why no call may be given to a subchannel that has become ready, if that is so. */
export function whyUnusable(subchannel: Subchannel): string | undefined {
  const real = subchannel.getRealSubchannel();
  const problem =
    check('subchannel', subchannel, CREDENTIALS) ?? check('subchannel', real, SUBCHANNEL);
  if (problem || wrapped.get(real) !== false) return problem;
  return (
    check('subchannel', real, CONNECTORS) ??
    incompatible("it connected without the mesh's TLS and connection settings")
  );
}

/**
 * Checks each transport that a subchannel comes to have, and passes its session to
 * `outliveStreams`. A second call changes nothing.
 */
export function guardTransports(subchannel: Subchannel): void {
  subchannel.getRealSubchannel().addConnectivityStateListener(guardTransport);
}

function guardTransport(subchannel: Subchannel): void {
  queueMicrotask(() => {
    const real = subchannel.getRealSubchannel();
    if (real.getConnectivityState() !== connectivityState.READY) return;
    const { transport } = membersOf(real);
    const problem = check('transport', transport, TRANSPORT);
    if (transport && !problem) return outliveStreams(transport.session);
    real.createCall = (_, __, ___, listener) =>
      refusedCall(listener, status.UNAVAILABLE, problem ?? INCOMPATIBLE);
  });
}

/** Does so for all of a channel's subchannels, to which its pool is the only way. */
export function guardChannel(channel: Channel): void {
  const shape: Shape = { 'internalChannel.subchannelPool.getOrCreateSubchannel': 'function' };
  const problem = check('channel', channel, shape);
  if (problem) {
    channel.close();
    throw new Error(problem);
  }
  const pool = (channel as unknown as { internalChannel: { subchannelPool: SubchannelPool } })
    .internalChannel.subchannelPool;
  const create = pool.getOrCreateSubchannel.bind(pool);
  pool.getOrCreateSubchannel = (target, address, ...rest) => {
    // grpc-js gives the address to `net.connect` as its options.
    const subchannel = create(target, direct(address), ...rest);
    guardTransports(subchannel);
    return subchannel;
  };
}

/**
 * The credentials of the channel that made `subchannel`, without any call credentials. grpc-js
 * shows a balancer neither. If they cannot be found, it returns the error.
 */
function credentialsOf(subchannel: Subchannel): ChannelCredentials | Error {
  type Composed = ChannelCredentials & { channelCredentials?: Composed };
  const problem = check('subchannel', subchannel, CREDENTIALS);
  if (problem) return new Error(problem);
  let found = (subchannel as unknown as { channel: { credentials: Composed } }).channel.credentials;
  while (found.channelCredentials) found = found.channelCredentials;
  return found;
}

/** @internal */
export type TransportMethods = Pick<Transport, 'createCall' | 'shutdown' | 'addDisconnectListener'>;

/** What takes part in each connection of a subchannel. */
interface ConnectorHooks {
  /** It takes the place of the connector that the channel's credentials gave. */
  readonly secureConnector: experimental.SecureConnector & { readonly hasConnected: boolean };
  address(address: experimental.SubchannelAddress): experimental.SubchannelAddress;
  /** Whatever it returns takes the place of the new transport's own methods. */
  connected(original: TransportMethods, session: Http2Session): TransportMethods | undefined;
}

/**
 * grpc-js lets a balancer choose neither credentials nor socket options, so a subchannel's
 * connectors are wrapped before it first connects. One from the pool may be wrapped already.
 * Until it has connected through both wrappers, `whyUnusable` rejects it.
 * @internal
 */
export function wrapConnectors(
  subchannel: Subchannel,
  createHooks: (own: experimental.SecureConnector) => ConnectorHooks,
): void {
  const real = membersOf(subchannel);
  if (wrapped.has(real)) return;
  wrapped.set(real, false);
  if (check('subchannel', real, CONNECTORS)) return;
  const { connector } = real;
  const hooks = createHooks(real.secureConnector);
  real.secureConnector = hooks.secureConnector;
  real.connector = {
    connect: async (address, ...rest) => {
      const transport = (await connector.connect(hooks.address(address), ...rest)) as Transport;
      wrapped.set(real, hooks.secureConnector.hasConnected);
      // `guardTransports` refuses every call on it.
      if (check('transport', transport, TRANSPORT)) return transport;
      const original = {
        createCall: transport.createCall.bind(transport),
        shutdown: transport.shutdown.bind(transport),
        addDisconnectListener: transport.addDisconnectListener.bind(transport),
      };
      const { createCall, shutdown, addDisconnectListener } =
        hooks.connected(original, transport.session) ?? original;
      return Object.assign(transport, { createCall, shutdown, addDisconnectListener });
    },
    shutdown: () => connector.shutdown(),
  };
}

/**
 * grpc-js waits for ever on a peer that accepts the connection and says nothing, and so never dials
 * it again. A subchannel from the pool takes the limit that it was given last.
 * @internal
 */
export function limitHandshakes(subchannel: Subchannel, limit: HandshakeLimit): void {
  const real = membersOf(subchannel);
  if (check('subchannel', real, CONNECTORS)) return;
  const { secureConnector } = real;
  if (secureConnector instanceof TimedConnector) secureConnector.limit = limit;
  else
    real.secureConnector = new TimedConnector(
      secureConnector,
      subchannel.getRealSubchannel(),
      limit,
    );
}

/** Only a subchannel's `createCall` sees an attempt's final headers, its stream and its status. */
export function streamsOf(subchannel: Subchannel): OpenStream {
  const real = subchannel.getRealSubchannel();
  return (...call) => real.createCall(...call);
}

/** A subchannel to give grpc-js as a pick, whose streams are opened by `createCall`. */
export function withStreams(subchannel: Subchannel, createCall: OpenStream): Subchannel {
  return new PickedSubchannel(subchannel, createCall) as unknown as Subchannel;
}

/** It has only what grpc-js asks of a subchannel that has been picked. */
class PickedSubchannel {
  constructor(
    private readonly inner: Subchannel,
    readonly createCall: OpenStream,
  ) {}

  getRealSubchannel(): this {
    return this;
  }

  getCallCredentials(): ReturnType<Subchannel['getCallCredentials']> {
    return this.inner.getCallCredentials();
  }

  getConnectivityState(): connectivityState {
    return this.inner.getConnectivityState();
  }

  getChannelzRef(): ReturnType<Subchannel['getChannelzRef']> {
    return this.inner.getChannelzRef();
  }

  getAddress(): string {
    return this.inner.getAddress();
  }
}

/** A stream that ends without being sent, for an `OpenStream` to return in place of throwing. */
export function refusedCall(listener: StreamListener, code: status, details: string): Stream {
  process.nextTick(() => listener.onReceiveStatus({ code, details, metadata: new Metadata() }));
  const ignore = (): void => undefined;
  return {
    cancelWithStatus: ignore,
    sendMessageWithContext: ignore,
    startRead: ignore,
    halfClose: ignore,
    getPeer: () => 'unknown',
    getAuthContext: () => ({}),
    getCallNumber: () => 0,
    getDeadlineInfo: () => [],
  };
}

/**
 * The transport of a ready subchannel. Its members are not checked again for each call, since
 * `guardTransports` refuses every stream on a transport that lacks one.
 * @internal
 */
export function transportOf(subchannel: Subchannel): Transport | undefined {
  return membersOf(subchannel).transport ?? undefined;
}

interface Connected {
  readonly subchannel: Subchannel | null;
  readonly hasMeshTls?: boolean | undefined;
}

export function isSecure({ subchannel }: Connected): boolean {
  return Boolean(subchannel && transportOf(subchannel)?.getAuthContext?.().transportSecurityType);
}

/** Whether the channel's own credentials secure it. They vouch for the channel's authority alone. */
export function isSecuredByChannel(connection: Connected): boolean {
  return !connection.hasMeshTls && isSecure(connection);
}

/** Only a response that is all trailers has a content type in them. A local failure has none. */
export function isTrailersOnly({ metadata }: StatusObject): boolean {
  return metadata.get('content-type').length > 0;
}

/** grpc-js holds the process while a transport has active calls, and has no option against it. */
export function letProcessExit(subchannel: Subchannel, stream: Stream): void {
  transportOf(subchannel)?.removeActiveCall?.(stream);
}

/** The call credentials of a subchannel in plaintext, by which `guardCallCredentials` knows it. */
const IN_PLAINTEXT = credentials.createEmpty();
const NOT_IN_PLAINTEXT =
  'call credentials are never sent in plaintext: no TLS is configured for this endpoint, ' +
  "and the channel's credentials or their fallback are insecure";
const inPlaintext = (): typeof IN_PLAINTEXT => IN_PLAINTEXT;

/** The option of a subchannel that has the mesh's TLS. Its value tells one TLS from another. */
export const MESH_TLS_OPTION = 'xds-mesh.tls';

/** Channel credentials that stand aside wherever the mesh secures the connection (gRFC A29). */
export class XdsChannelCredentials extends ChannelCredentials {
  /** @internal */
  readonly fallback: ChannelCredentials;

  /** @param fallback For clusters that ask for no TLS. It is never used because TLS has failed. */
  constructor(fallback: ChannelCredentials) {
    super();
    if (!(fallback instanceof ChannelCredentials)) {
      throw new TypeError(
        'XdsChannelCredentials needs fallback credentials, such as credentials.createInsecure()',
      );
    }
    this.fallback = fallback;
  }

  _isSecure(): boolean {
    return true;
  }

  _equals(other: ChannelCredentials): boolean {
    return other instanceof XdsChannelCredentials && this.fallback._equals(other.fallback);
  }

  _createSecureConnector(
    target: experimental.GrpcUri,
    options: ChannelOptions,
    callCredentials?: CallCredentials,
  ): experimental.SecureConnector {
    if (MESH_TLS_OPTION in options) {
      return credentials.createInsecure()._createSecureConnector(target, options, callCredentials);
    }
    if (this.fallback._isSecure()) {
      return this.fallback._createSecureConnector(target, options, callCredentials);
    }
    const sent = callCredentials ? refusePlaintext() : IN_PLAINTEXT;
    return this.fallback._createSecureConnector(target, options, sent);
  }
}

/** Whether the channel makes a handshake of its own even where the mesh has made one. */
export function hasOwnTls(subchannel: Subchannel): boolean {
  const own = credentialsOf(subchannel);
  return !(own instanceof Error) && own._isSecure() && !(own instanceof XdsChannelCredentials);
}

/** grpc-js's insecure credentials would send a token as it is. */
function refusePlaintext(): CallCredentials {
  return credentials.createFromMetadataGenerator((_, done) =>
    done(Object.assign(new Error(NOT_IN_PLAINTEXT), { code: status.UNAUTHENTICATED })),
  );
}

/** @internal The TLS, if any, that a channel's calls get where the cluster asks for none. */
export function ownTlsOf(channel: {
  readonly helper: experimental.ChannelControlHelper;
  readonly options: ChannelOptions;
  readonly target: experimental.GrpcUri;
}): OwnTls | undefined {
  const { helper, options, target } = channel;
  // Only a subchannel leads to the credentials. This one never connects, and is soon dropped.
  const given = credentialsOf(helper.createSubchannel({ path: '' }, { 'grpc.enable_channelz': 0 }));
  if (given instanceof Error) return { key: given.message, secure: () => Promise.reject(given) };
  const own = given instanceof XdsChannelCredentials ? given.fallback : given;
  if (!own._isSecure()) return undefined;
  return {
    // Channels with the same credentials share their health checks.
    key: JSON.stringify([serialOf(own), options['grpc.ssl_target_name_override'] ?? target]),
    async secure(socket) {
      const connector = own._createSecureConnector(target, options);
      try {
        await connector.waitForReady();
        return (await connector.connect(socket)).socket;
      } finally {
        connector.destroy();
      }
    },
  };
}

/** The credentials of a channel of our own, whose sockets all pass through our connectors. */
export class ConnectorCredentials extends ChannelCredentials {
  constructor(
    private readonly hasTls: boolean,
    private readonly createConnector: () => experimental.SecureConnector,
  ) {
    super();
  }

  _isSecure(): boolean {
    return this.hasTls;
  }

  _equals(other: ChannelCredentials): boolean {
    return this === other;
  }

  _createSecureConnector(): experimental.SecureConnector {
    return this.createConnector();
  }
}

/** Marks a new subchannel that neither the mesh nor its channel secures. */
export function markPlaintext(subchannel: Subchannel, options: ChannelOptions): void {
  if (MESH_TLS_OPTION in options) return;
  const own = credentialsOf(subchannel);
  if (own instanceof Error || !own._isSecure()) subchannel.getCallCredentials = inPlaintext;
}

/**
 * Fails a call that has `credentials` of its own, if it was picked for a plaintext connection.
 * grpc-js shows them to nobody: it merges their output into `metadata`, and then reads `picked`.
 */
export function guardCallCredentials(picked: experimental.PickResult, metadata: Metadata): void {
  const { subchannel } = picked;
  if (subchannel?.getCallCredentials() !== IN_PLAINTEXT) return;
  metadata.merge = added => {
    if (Object.keys(added.getMap()).length === 0) return;
    const view = withStreams(subchannel, (_, __, ___, listener) =>
      refusedCall(listener, status.UNAUTHENTICATED, NOT_IN_PLAINTEXT),
    );
    // The endpoint is not to blame.
    Object.assign(picked, { subchannel: view, onCallStarted: null, onCallEnded: null });
  };
}

const PROXY_VARIABLES = ['grpc_proxy', 'https_proxy', 'http_proxy'];
const directSchemes = new Set<string>();
/** Whether grpc-js has been seen to ask our wrapper about a target's proxy. */
let isAskedForProxy = false;

/**
 * With a proxy variable set, grpc-js replaces a new channel's target with the proxy's address, so
 * no resolver sees it and the mesh's TLS is skipped. Only the caller's own options can stop that,
 * so the function that does it is wrapped. It throws if that has no effect.
 */
export function exemptFromProxies(scheme: string): void {
  if (directSchemes.size === 0) {
    const { proxies: proxying } = channelModules();
    const { mapProxyName } = proxying;
    proxying.mapProxyName = (target, options) => {
      isAskedForProxy = true;
      const isDirect = directSchemes.has(target.scheme ?? '');
      return isDirect ? { target, extraOptions: {} } : mapProxyName(target, options);
    };
  }
  directSchemes.add(scheme);
  if (isAskedForProxy || !PROXY_VARIABLES.some(name => process.env[name])) return;
  new Channel(`${scheme}:///`, credentials.createInsecure(), { 'grpc.enable_channelz': 0 }).close();
  if (isAskedForProxy) return;
  throw new Error(
    incompatible(`it would send ${scheme}: targets to the proxy that the environment names`),
  );
}

/** @internal The modules in which grpc-js makes a channel, and reads its target. */
export const channelModules = lazy(() => ({
  channels:
    require('@grpc/grpc-js/build/src/internal-channel') as typeof import('@grpc/grpc-js/build/src/internal-channel'),
  uris: require('@grpc/grpc-js/build/src/uri-parser') as typeof import('@grpc/grpc-js/build/src/uri-parser'),
  resolvers:
    require('@grpc/grpc-js/build/src/resolver') as typeof import('@grpc/grpc-js/build/src/resolver'),
  proxies:
    require('@grpc/grpc-js/build/src/http_proxy') as typeof import('@grpc/grpc-js/build/src/http_proxy'),
}));

/** It takes anything, so that grpc-js can give its own error for what are not credentials. */
export function isInsecure(given: unknown): boolean {
  return given instanceof ChannelCredentials && !given._isSecure();
}

/** Lets the control plane secure an `XdsServer`'s port (gRFC A29). */
export class XdsServerCredentials extends ServerCredentials {
  readonly #fallback: ServerCredentials;

  /** `fallback` is used only for a filter chain that asks for no TLS. */
  constructor(fallback: ServerCredentials) {
    super({});
    if (!(fallback instanceof ServerCredentials) || fallback instanceof XdsServerCredentials) {
      throw new TypeError('XdsServerCredentials needs other ServerCredentials to fall back on');
    }
    this.#fallback = fallback;
  }

  getFallbackCredentials(): ServerCredentials {
    return this.#fallback;
  }

  /** Only a plain `Server` asks for these, and its bind fails with what is thrown. */
  override _getConstructorOptions(): never {
    throw new Error(
      'XdsServerCredentials work only with an XdsServer: a plain grpc.Server has no Listener to ' +
        'take its TLS and access rules from',
    );
  }

  _equals(other: ServerCredentials): boolean {
    return other instanceof XdsServerCredentials && this.#fallback._equals(other.#fallback);
  }
}

export function isSameCredentials(a: ServerCredentials, b: ServerCredentials): boolean {
  return a._equals(b);
}

export function hasServerTls(serverCredentials: ServerCredentials): boolean {
  return serverCredentials._isSecure();
}

/** A handler's call leads through each interceptor's to the one that has the HTTP/2 stream. */
export function streamOfCall(call: object): object | undefined {
  type Link = { call?: Link; nextCall?: Link; stream?: object };
  let link = call as Link | undefined;
  while (link && !link.stream) link = link.nextCall ?? link.call;
  return link?.stream;
}

export function requestsClientCertificate(serverCredentials: ServerCredentials): boolean {
  return Boolean(serverCredentials._getConstructorOptions()?.requestCert);
}

type ServeStream = (stream: ServerHttp2Stream, headers: IncomingHttpHeaders) => void;

/**
 * An interceptor would cost each call several objects, run only for methods that exist, and not see
 * the headers as they were sent. So this removes a server's listener for new streams, and gives it
 * to the caller as `serve`. It throws if that listener cannot be found.
 */
export function takeStreams(
  server: Server,
  serverCredentials: ServerCredentials,
): { injector: ConnectionInjector; http2: Http2Server; serve: ServeStream } {
  const injector = Server.prototype.createConnectionInjector.call(server, serverCredentials);
  const { http2Servers } = server as unknown as { http2Servers?: Map<Http2Server, unknown> };
  const http2 = http2Servers instanceof Map ? [...http2Servers.keys()].at(-1) : undefined;
  const [listener, ...others] = (http2?.listeners('stream') ?? []) as ServeStream[];
  if (!http2 || !listener || others.length > 0) {
    injector.destroy();
    throw new Error(incompatible("its server's private member http2Servers has changed"));
  }
  http2.removeAllListeners('stream').on('session', outliveStreams);
  return { injector, http2, serve: listener };
}

/** Whether any copy of grpc-js made this server, which shows only in its listener's name. */
export function isGrpcListener(http2: Http2Server): boolean {
  return http2
    .listeners('stream')
    .some(({ name }) => name === 'bound _streamHandler' || name === 'bound _channelzHandler');
}
