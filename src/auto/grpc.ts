// Gives grpc-js's channels our resolver. A call that meets the patched socket is framed three times,
// and costs over twice as much, so an ordinary target takes the resolver wherever that does the same.
// A bundled copy of grpc-js is out of reach, and always meets the socket.
import {
  type ChannelCredentials,
  type ChannelOptions,
  experimental,
  Metadata,
  status,
} from '@grpc/grpc-js';
import { Socket } from 'node:net';
import type { MeshLease } from '../client/default-client';
import type { Mesh } from '../client/mesh';
import type { RoutedCall } from '../resolver/call';
import { ORDINARY_TARGET_OPTION } from '../resolver/connection';
import { XdsResolver } from '../resolver/resolver';
import { registerScheme } from '../resolver/scheme';
import type { CallMaker } from '../resolver/sidecar-call';
import { canonicalHost, isLoopback, parseHostPort } from '../resources/address';
import { UNINSPECTED } from '../resources/listener/chain-match';
import type { ConnectionRoute, Destination, Dialled } from '../resources/model/destination';
import type { Inspected } from '../resources/model/listener';
import { channelModules, ConnectorCredentials, isInsecure } from '../rpc/grpc-internals';
import { XdsError } from '../util/errors';
import { Lookup, type Rules, toDialled } from './dialled';

type ProxiedTarget = ReturnType<ReturnType<typeof channelModules>['proxies']['mapProxyName']>;

const SCHEME = 'xds-mesh-auto';
/** grpc-js keeps an option with this prefix from its subchannels, so channels still share them. */
const TARGET_OPTION = `${experimental.SUBCHANNEL_ARGS_EXCLUDE_KEY_PREFIX}.${SCHEME}`;
const GRPC_PORT = 443;
const H2C: Inspected = { ...UNINSPECTED, applicationProtocols: ['h2c'] };
/** A sidecar dials for each call, so an endpoint that is back must not wait out gRPC's long backoff. */
const SIDECAR_OPTIONS = {
  'grpc.initial_reconnect_backoff_ms': 100,
  'grpc.max_reconnect_backoff_ms': 2000,
};
const OUTSIDE: ConnectionRoute = { kind: 'outside' };

/** A host and port that may be in the mesh. */
interface OrdinaryTarget {
  readonly uri: experimental.GrpcUri;
  readonly dialled: Dialled;
  /** What its calls carry, unless they say otherwise. */
  readonly authority: string;
  /** What the channel's first bytes show. */
  readonly inspected: Inspected;
  /** Whether our resolver may carry its calls. */
  readonly isRoutable: boolean;
  /** It is set if grpc-js would have gone through the proxy that the environment names. */
  readonly proxy: ProxiedTarget | undefined;
  readonly mesh: () => Mesh;
  readonly rules: Rules;
}

export function routeGrpc(mesh: () => Mesh, rules: Rules): void {
  registerScheme('xds', XdsResolver);
  registerScheme(SCHEME, OrdinaryResolver);

  // A resolver sees neither its channel's credentials nor, under a proxy variable, its target.
  const { channels } = channelModules();
  channels.InternalChannel = class extends channels.InternalChannel {
    declare private readonly ordinary: OrdinaryTarget | undefined;

    constructor(target: string, credentials: ChannelCredentials, options: ChannelOptions) {
      const uri = uriOf(target);
      const ordinary = uri && readTarget(uri, credentials, options, mesh, rules);
      if (!ordinary) super(target, credentials, options);
      else {
        const own = { ...options, [TARGET_OPTION]: ordinary };
        super(`${SCHEME}:${ordinary.uri.path}`, credentials, own);
      }
      this.ordinary = ordinary;
    }

    override getTarget(): string {
      return this.ordinary ? experimental.uriToString(this.ordinary.uri) : super.getTarget();
    }
  };
}

/** Reads a target as grpc-js will. Linkerd's code is loaded only if a channel asks for it. */
function uriOf(target: string): experimental.GrpcUri | undefined {
  const { uris, resolvers } = channelModules();
  const uri = uris.parseUri(target);
  if (!uri) return undefined;
  if (target.startsWith('linkerd://') && resolvers.mapUriDefaultScheme(uri) !== uri) {
    (require('../linkerd') as typeof import('../linkerd')).register();
  }
  return resolvers.mapUriDefaultScheme(uri) ?? undefined;
}

/** Gives undefined for a channel that is left as it is. */
function readTarget(
  uri: experimental.GrpcUri,
  credentials: ChannelCredentials,
  options: ChannelOptions,
  mesh: () => Mesh,
  rules: Rules,
): OrdinaryTarget | undefined {
  const isOwn = credentials instanceof ConnectorCredentials;
  if (isOwn || !['dns', 'ipv4', 'ipv6'].includes(uri.scheme ?? '')) return undefined;
  const place = parseHostPort(uri.path) && experimental.splitHostPort(uri.path);
  if (!place) return undefined;
  const [host, port] = [canonicalHost(place.host), place.port ?? GRPC_PORT];
  const asked = !isLoopback(host) && toDialled(host, port, new Lookup(host, {}), rules, mesh);
  if (!asked) return undefined;

  const mapped = channelModules().proxies.mapProxyName(uri, options);
  const proxy = mapped.target === uri ? undefined : mapped;
  const hasTls = !isInsecure(credentials);
  // Our resolver's config would take the place of the channel's own retries and timeouts.
  const isRoutable = !hasTls && !options['grpc.service_config']?.includes('"methodConfig"');
  if (!isRoutable && !proxy) return undefined;
  const inspected: Inspected = hasTls
    ? { serverName: host, transportProtocol: 'tls', applicationProtocols: ['h2'] }
    : H2C;
  const authority = options['grpc.default_authority'] || uri.path;
  // With `inspected`, the mesh takes the host that is dialled for that of the requests too.
  const dialled = { ...asked, inspected: authority === uri.path ? inspected : undefined };
  return { uri, dialled, authority, inspected, isRoutable, proxy, mesh, rules };
}

/** Asks the mesh where a target leads, and then stands for our resolver or for grpc-js's own. */
class OrdinaryResolver implements experimental.Resolver {
  private readonly target: OrdinaryTarget;
  /** grpc-js keeps a config selector across idle times, so a channel never changes kind. */
  private chosen: experimental.Resolver | undefined;
  private isProxied = false;
  /** It never connects. The search ends if it is destroyed, as any connection's does. */
  private seeker: Socket | undefined;
  private readonly retry = new experimental.BackoffTimeout(() => this.updateResolution());

  constructor(
    _uri: experimental.GrpcUri,
    private readonly listener: experimental.ResolverListener,
    private readonly options: ChannelOptions,
  ) {
    this.target = options[TARGET_OPTION] as OrdinaryTarget;
    this.retry.unref();
  }

  static getDefaultAuthority({ path }: experimental.GrpcUri): string {
    return path;
  }

  updateResolution(): void {
    // A host that goes through the proxy meets no socket of ours, and may have joined the mesh since.
    if (this.chosen && !this.isProxied) return this.chosen.updateResolution();
    if (this.seeker) return;
    const { Outbound } = require('../outbound') as typeof import('../outbound');
    const { mesh, rules, dialled } = this.target;
    this.seeker = new Socket();
    Outbound.of(mesh()).find(dialled, this.seeker, rules.waitMs, found => {
      this.seeker = undefined;
      if (found instanceof XdsError) this.failed(found);
      else this.follow(routeOf(found, this.target));
    });
  }

  destroy(): void {
    this.seeker?.destroy();
    this.seeker = undefined;
    this.retry.stop();
    this.chosen?.destroy();
  }

  private follow(route: ConnectionRoute | undefined): void {
    const { target, listener, options } = this;
    const proxy = route?.kind === 'outside' ? target.proxy : undefined;
    this.retry.reset();
    if (!proxy || !this.isProxied) {
      const isRouted = route?.kind === 'http' && target.isRoutable && !this.chosen;
      const extra = proxy?.extraOptions;
      this.isProxied = proxy !== undefined;
      this.chosen?.destroy();
      this.chosen = isRouted
        ? new JoinedResolver(route.dialled, target, listener, options)
        : experimental.createResolver(
            proxy?.target ?? target.uri,
            // A resolver's attributes become options of its subchannels.
            (list, attributes, ...rest) => listener(list, { ...attributes, ...extra }, ...rest),
            options,
          );
    }
    this.chosen?.updateResolution();
  }

  private failed({ message: details }: XdsError): void {
    const error = { code: status.UNAVAILABLE, details, metadata: new Metadata() };
    this.retry.runOnce();
    // grpc-js forbids an answer before `updateResolution` returns.
    process.nextTick(() => {
      if (this.retry.isRunning()) this.listener({ ok: false, error }, {}, { ok: false, error }, '');
    });
  }
}

/** Gives undefined if no chain takes the channel's connections, which each of them will be told. */
function routeOf(destination: Destination, target: OrdinaryTarget): ConnectionRoute | undefined {
  if (destination === 'outside') return OUTSIDE;
  try {
    const route = destination.route(target.inspected);
    return route.kind === 'http' && route.isOutside?.(target.authority) ? OUTSIDE : route;
  } catch {
    return undefined;
  }
}

class JoinedResolver extends XdsResolver {
  private readonly mesh: Mesh;
  private readonly sidecarCall: CallMaker | undefined;

  constructor(
    dialled: string,
    { authority: host, mesh }: OrdinaryTarget,
    listener: experimental.ResolverListener,
    options: ChannelOptions,
  ) {
    const { authority, name } = mesh().provider.targetOfHost(dialled);
    super({ scheme: SCHEME, authority, path: encodeURIComponent(name) }, listener, {
      ...options,
      ...(mesh().env.podAddress && SIDECAR_OPTIONS),
      'grpc.default_authority': host,
      [ORDINARY_TARGET_OPTION]: 1,
    });
    this.mesh = mesh();
    const { env } = this.mesh;
    if (!env.podAddress) return;
    const { sidecarCalls } =
      require('../resolver/sidecar-call') as typeof import('../resolver/sidecar-call');
    this.sidecarCall = sidecarCalls(env.podAddress, env);
  }

  protected override newCall(...given: ConstructorParameters<typeof RoutedCall>): RoutedCall {
    return this.sidecarCall?.(...given) ?? super.newCall(...given);
  }

  protected override lease(): MeshLease {
    return { mesh: this.mesh };
  }
}
