import * as grpc from '@grpc/grpc-js';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import { OWN_LISTEN } from '../../inbound/served-port';
import { formatAddress } from '../../resources/address';
import type { Endpoint } from '../../resources/model/clusters';
import type { Route } from '../../resources/model/routes';
import { takeStreams } from '../../rpc/grpc-internals';
import { asHttp2, type TlsAcceptor } from '../../security/acceptor';
import type { Clock } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf } from '../../util/errors';
import type { AttemptTap, SentAttempt, TappedExchange } from '../../util/tap';
import { printable } from '../../util/text';
import type { LinkerdConfig } from '../config';
import type { LinkerdContext } from '../context';
import type { Identity } from '../identity';
import { canonicalDnsName } from '../identity/names';
import { callerNameOf, meshAcceptor } from '../inbound/identity';
import { parseQuery } from './match';
import type { TapLabels, TapRegistry } from './registry';
import { TapSession } from './session';

/** Opens the tap port, if the client has a tap identity to serve. */
export function startTap(context: LinkerdContext): void {
  const { config, identity, taps, env } = context;
  if (!config.tap || !identity) return;
  const server = new TapServer(config.tap, identity, taps, env);
  env.tap = new OutboundTap(taps);
  context.addDump('tap', () => server.describe());
  context.onClose(() => server.close());
}

type Call = grpc.ServerWritableStream<Buffer, Buffer>;

const OBSERVE = '/io.linkerd.proxy.tap.Tap/Observe';
const MAX_TAPS = 100;
const MAX_CONNECTIONS = 256;
const MAX_REQUEST_BYTES = 64 * 1024;
/** How long a connection may last without showing the tap identity. */
const STRANGER_MS = 10_000;

/** Serves `Observe` to one identity. It does not keep the process alive. */
class TapServer {
  readonly clock: Clock;
  /** How many events slow tappers have missed. */
  dropped = 0;
  private readonly listener = createServer({
    noDelay: true,
    keepAlive: true,
    keepAliveInitialDelay: 10_000,
  });
  private readonly acceptor: TlsAcceptor;
  private readonly sockets = new Set<Socket>();
  private readonly forTapper = injectorFor(call => this.observe(call));
  private readonly forStrangers = injectorFor(call =>
    refuse(call, grpc.status.UNAUTHENTICATED, 'Only the tap identity may tap'),
  );
  private calls = 0;
  private nextBase = 0;
  private failure: string | undefined;

  constructor(
    private readonly settings: NonNullable<LinkerdConfig['tap']>,
    identity: Identity,
    readonly taps: TapRegistry,
    env: Environment,
  ) {
    this.clock = env.clock;
    this.acceptor = meshAcceptor(identity, { requiresClientCertificate: true });
    this.listener.maxConnections = MAX_CONNECTIONS;
    this.listener.on('connection', socket => this.accept(socket));
    this.listener.on('error', error => {
      const address = formatAddress(settings.listenAddress.host, settings.listenAddress.port);
      this.failure = `Tap cannot listen on ${address}: ${messageOf(error)}`;
      env.log.warn(this.failure);
    });
    this.listener
      .listen({ ...settings.listenAddress, exclusive: true, [OWN_LISTEN]: true })
      .unref();
  }

  describe(): object {
    const bound = this.listener.address() as AddressInfo | null;
    return {
      tapper: this.settings.name,
      ...(bound && { address: formatAddress(bound.address, bound.port) }),
      taps: this.calls,
      droppedEvents: this.dropped,
      ...(this.failure && { lastFailure: this.failure }),
    };
  }

  close(): Promise<unknown> {
    this.forTapper.destroy();
    this.forStrangers.destroy();
    for (const socket of this.sockets) socket.destroy();
    return new Promise(resolve => this.listener.close(resolve));
  }

  private accept(socket: Socket): void {
    const timer = this.clock.after(STRANGER_MS, () => socket.destroy());
    this.sockets.add(socket.unref());
    socket.on('error', () => socket.destroy());
    socket.on('close', () => {
      timer.cancel();
      this.sockets.delete(socket);
    });
    this.acceptor.accept(socket, {
      secured: secure => {
        const identity = callerNameOf(secure);
        const isTapper = identity === canonicalDnsName(this.settings.name);
        const who = identity ?? 'a certificate with no name';
        if (isTapper) timer.cancel();
        else this.failure = printable(`Refused ${who}, which is not the tap identity`);
        (isTapper ? this.forTapper : this.forStrangers).injectConnection(asHttp2(secure));
      },
      failed: reason => {
        this.failure = printable(`A handshake failed: ${reason}`);
      },
    });
  }

  private observe(call: Call): void {
    if (call.cancelled) return;
    if (this.calls >= MAX_TAPS) {
      return refuse(call, grpc.status.RESOURCE_EXHAUSTED, `The limit of ${MAX_TAPS} taps are open`);
    }
    let query;
    try {
      query = parseQuery(call.request);
    } catch (error) {
      return refuse(call, grpc.status.INVALID_ARGUMENT, messageOf(error));
    }
    const session = new TapSession(this.nextBase++ >>> 0, query, call, this);
    this.calls++;
    // grpc-js emits this however the call ends.
    call.once('cancelled', () => {
      this.calls--;
      session.close();
    });
    call.sendMetadata(new grpc.Metadata());
  }
}

function injectorFor(handle: (call: Call) => void): grpc.ConnectionInjector {
  const server = new grpc.Server({
    'grpc.enable_channelz': 0,
    'grpc.max_receive_message_length': MAX_REQUEST_BYTES,
    'grpc.max_concurrent_streams': 2 * MAX_TAPS,
  });
  const asIs = (bytes: Buffer): Buffer => bytes;
  server.register(OBSERVE, handle, asIs, asIs, 'serverStream');
  const { injector, http2, serve } = takeStreams(server, grpc.ServerCredentials.createInsecure());
  // Its sessions come by `takeStreams` so that no caller can abort Node 20.
  http2.on('stream', serve);
  return injector;
}

function refuse(call: Call, code: grpc.status, details: string): void {
  call.emit('error', { code, details });
}

/** Offers what the adapters send to the taps, with the labels that Linkerd's proxy gives it. */
class OutboundTap implements AttemptTap {
  constructor(private readonly taps: TapRegistry) {}

  get active(): boolean {
    return this.taps.active;
  }

  begin({ endpoint, route, ...request }: SentAttempt): TappedExchange | undefined {
    const { address, labels, peer } = endpoint as Endpoint;
    const [, ip, port] = /^\[?(.*?)\]?:(\d+)$/.exec(address) ?? [];
    const security: TapLabels = peer
      ? { tls: 'true', server_id: peer.identity }
      : { tls: 'no_identity', no_tls_reason: 'not_provided_by_service_discovery' };
    return this.taps.begin({
      ...request,
      direction: 'outbound',
      // No connection leads from the application to us.
      source: { ip: undefined, port: undefined, labels: {} },
      destination: { ip, port: Number(port), labels: { ...labels, ...security } },
      routeLabels: (route as Route | undefined)?.labels ?? {},
    });
  }
}
