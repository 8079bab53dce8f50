// A Listener's filter chains on one port, with what each needs before it can serve.
import { chainsForPort, chooseChain, listenerFiltersFor } from '../resources/listener/chain-match';
import { type ActiveFilter, createFilters } from '../filters/runner';
import type {
  FilterChain,
  Inspected,
  ServedChain,
  SocketListener,
} from '../resources/model/listener';
import type { RouteConfiguration } from '../resources/model/routes';
import { RouteConfigurationType } from '../resources/types';
import { NONE } from '../resources/validation';
import { TlsAcceptor } from '../security/acceptor';
import type { Certificates, TlsHandle } from '../security/certificates';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import { Dependency } from '../watchers/graph/dependency';
import { DiscoveredFilters } from '../watchers/graph/extensions';
import type { Resources } from '../watchers/store/store';
import { ApplicationCluster, clusterOf } from './application-cluster';
import type { Connection } from './connection';
import type { Application } from './port';
import { ChainRouter, type ServerRole } from './router';

/** What a server uses of its client. */
export interface ListenerServices {
  readonly env: Environment;
  readonly resources: Resources;
  readonly certificates: Certificates;
}

function roleOf(listener: SocketListener, kind: Application['kind']): ServerRole {
  return listener.isGrpc && kind === 'grpc' ? 'server' : 'sidecar';
}

/** Why a chain can give an application of this kind no connection, if it cannot. */
export function problemOf(
  { path, served, serverProblem, http }: FilterChain,
  kind: Application['kind'],
): string | undefined {
  if (!served || !http) return serverProblem;
  if (kind === 'tcp') return `${path} is for HTTP, and a TCP server needs a tcp_proxy`;
  if (kind !== 'grpc') return undefined;
  if (http.settings?.gateway?.codec === 'HTTP1') {
    return `${path} has the codec_type HTTP1, but gRPC needs HTTP/2`;
  }
  const alpn = served.tls?.alpn ?? NONE;
  const lacksHttp2 = alpn.length > 0 && !alpn.includes('h2');
  return lacksHttp2 ? `${path} lacks "h2" in its alpn_protocols, which gRPC needs` : undefined;
}

export class LiveChain {
  /** Exactly one of these is set. */
  readonly served: ServedChain | undefined;
  readonly problem: string | undefined;
  readonly certificates: TlsHandle | undefined;
  /** It is set if the routes come by RDS. */
  readonly rds: Dependency<RouteConfiguration> | undefined;
  /** It is set if any of its HTTP filters comes by ECDS. */
  readonly ecds: DiscoveredFilters | undefined;
  /** It is set under Istio's virtualInbound. */
  readonly cluster: ApplicationCluster | undefined;
  /** It is unset while the chain has no routes. */
  router: ChainRouter | undefined;
  private readonly acceptors = new Map<string | undefined, TlsAcceptor>();
  private filters: { runtime: unknown; active: readonly ActiveFilter[] } | undefined;

  constructor(
    readonly version: ListenerVersion,
    readonly config: FilterChain,
    private readonly services: ListenerServices,
    changed: () => void,
  ) {
    this.problem = problemOf(config, version.kind);
    if (this.problem) return;
    const { routes, routesSource } = config.http ?? {};
    this.served = config.served;
    const tls = config.served?.tls;
    this.certificates = tls && services.certificates.open(tls, 'server');
    const owner = {
      resources: services.resources,
      changed: () => {
        this.refresh();
        this.cluster?.wake();
        changed();
      },
    };
    const { env } = services;
    const isVirtual = version.listener.takesRedirected === 'all' && env.podAddress;
    const name = isVirtual && clusterOf(config);
    if (name) this.cluster = new ApplicationCluster(name, owner, env, version.reaches);
    if (typeof routes === 'string') {
      this.rds = new Dependency(RouteConfigurationType, routes, routesSource, owner);
    }
    if (config.http?.filters.some(filter => filter.discovery)) {
      this.ecds = new DiscoveredFilters({ name: config.path, http: config.http }, owner);
    }
    this.refresh();
  }

  /** Why it lets no request or connection through, if that is so. */
  get failure(): string | undefined {
    const { problem = this.cluster?.problem, config, router, rds } = this;
    if (problem) return problem;
    if (!config.http || router) return undefined;
    return `${config.path} has no routes: ${rds?.error?.message ?? 'none yet'}`;
  }

  get networkFilters(): readonly ActiveFilter[] {
    const runtime = this.services.env.runtime?.snapshot;
    if (!this.filters || this.filters.runtime !== runtime) {
      const active = createFilters(this.served?.filters ?? NONE, NONE, 'sidecar', runtime);
      this.filters = { runtime, active };
    }
    return this.filters.active;
  }

  /** Node refuses a caller that shares no ALPN value with it, so each value has its own acceptor. */
  acceptorFor(protocol: string | undefined): TlsAcceptor | undefined {
    const { certificates, acceptors } = this;
    const tls = this.served?.tls;
    if (tls && certificates && !acceptors.has(protocol)) {
      acceptors.set(protocol, new TlsAcceptor(certificates, { ...tls, protocol }));
    }
    return acceptors.get(protocol);
  }

  private refresh(): void {
    const { rds, ecds, router, version, config } = this;
    const http = ecds ? ecds.read() : config.http;
    if (!http) return;
    const routes = typeof http.routes === 'object' ? http.routes : rds?.value;
    // A control plane may remove the old routes as soon as it has sent the new Listener.
    if (!routes && version.superseded && rds?.error?.code === 'RESOURCE_REMOVED') return;
    if (router && routes === router.routeConfiguration && http === router.http) return;
    const { role, listener } = version;
    this.router = routes && new ChainRouter(routes, http, role, listener.isGrpc, this.cluster);
  }
}

/**
 * One version of a Listener, with the routes and certificates that it names. It follows them for as
 * long as anything holds it, so a draining connection still gets each change of policy.
 */
export class ListenerVersion {
  readonly role: ServerRole;
  /** These are equal exactly when the port's listener filters are, and its PROXY filters. */
  readonly inspectionId: string;
  readonly proxyId: string;
  /** It is true once a newer Listener has arrived. */
  superseded = false;
  private readonly chains = new Map<FilterChain, LiveChain>();
  private holds = 1;
  private awaitedCertificates = 0;

  constructor(
    readonly listener: SocketListener,
    private readonly port: number,
    readonly kind: Application['kind'],
    services: ListenerServices,
    changed: () => void,
    /** With it, a chain serves only if its Cluster leads to the application. */
    readonly reaches?: (endpoints: string[] | undefined) => boolean,
  ) {
    this.role = roleOf(listener, kind);
    const filters = listenerFiltersFor(listener, port).map(each => ({ ...each, disabledFor: 0 }));
    this.inspectionId = JSON.stringify(filters);
    this.proxyId = JSON.stringify(filters.filter(each => each.kind === 'proxy'));
    for (const config of chainsForPort(listener, port)) {
      const chain = new LiveChain(this, config, services, changed);
      this.chains.set(config, chain);
      if (!chain.certificates) continue;
      this.awaitedCertificates++;
      void chain.certificates.ready().then(() => {
        this.awaitedCertificates--;
        changed();
      });
    }
  }

  /** Whether all that it names has arrived or failed (gRFC A36). */
  get warm(): boolean {
    if (this.awaitedCertificates > 0) return false;
    return [...this.chains.values()].every(
      ({ rds, ecds, cluster }) =>
        (!rds || (rds.value ?? rds.error)) && (!ecds || ecds.read()) && cluster?.isWarm !== false,
    );
  }

  /** Why some of its calls are sure to fail, if they are. */
  get fault(): string | undefined {
    for (const { failure, router, config } of this.chains.values()) {
      // A sidecar's Listener has chains for each protocol, and a TCP server needs only its own.
      if (failure && !(this.kind === 'tcp' && config.served)) return failure;
      if (!router || this.role !== 'server') continue;
      const { name, virtualHosts } = router.routeConfiguration;
      if (
        virtualHosts.some(host => host.routes.some(({ action }) => action.kind !== 'nonForwarding'))
      ) {
        return `RouteConfiguration ${quote(name)} has a route without non_forwarding_action`;
      }
    }
    return this.failure;
  }

  /** Why no caller at all can be served, if that is so. */
  get failure(): string | undefined {
    let first: string | undefined;
    let lacking: string | undefined;
    // It stops at one that works, since each chain's certificates take milliseconds to load.
    for (const { failure, certificates } of this.chains.values()) {
      const material = failure ? undefined : certificates?.current();
      if (material instanceof XdsError) lacking ??= material.message;
      else if (failure) first ??= failure;
      else return undefined;
    }
    // A chain that has failed may be one that was never meant for this kind of server.
    return lacking ?? first ?? `its Listener has no filter chain for port ${this.port}`;
  }

  chainFor({ restored, ends }: Connection, inspected: Inspected): LiveChain | undefined {
    const config = chooseChain(this.listener, restored ?? ends, inspected);
    return config && this.chains.get(config);
  }

  hold(): void {
    this.holds++;
  }

  release(): void {
    if (--this.holds > 0) return;
    for (const { rds, ecds, cluster, certificates } of this.chains.values()) {
      cluster?.cancel();
      rds?.cancel();
      ecds?.cancel();
      certificates?.close();
    }
  }
}
