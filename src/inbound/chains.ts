// A Listener's filter chains: what each needs before it can serve, and which takes a connection.
import type { ChainMatch, FilterChain, SocketListener } from '../resources/model/listener';
import type { RouteConfiguration } from '../resources/model/routes';
import { RouteConfigurationType } from '../resources/types';
import { TlsAcceptor } from '../security/acceptor';
import type { Certificates, TlsHandle } from '../security/certificates';
import type { Environment } from '../util/environment';
import { bitsOf } from '../util/ip-bits';
import { quote } from '../util/text';
import { Dependency } from '../watchers/graph/dependency';
import type { Resources } from '../watchers/store/store';
import type { Ends } from './caller';
import { ChainRouter } from './router';

const NO_MATCH = -1;

/** What a server uses of its client. */
export interface ListenerServices {
  readonly env: Environment;
  readonly resources: Resources;
  readonly certificates: Certificates;
}

export interface LiveChain {
  readonly version: ListenerVersion;
  readonly config: FilterChain;
  readonly certificates: TlsHandle | undefined;
  readonly acceptor: TlsAcceptor | undefined;
  /** It is set if the routes come by RDS. */
  readonly rds: Dependency<RouteConfiguration> | undefined;
  /** It is unset while the chain has no routes. */
  router: ChainRouter | undefined;
}

/**
 * One version of a Listener, with the routes and certificates that it names. It follows them for as
 * long as anything holds it, so a draining connection still gets each change of policy.
 */
export class ListenerVersion {
  readonly chains = new Map<FilterChain, LiveChain>();
  /** It is true once a newer Listener has arrived. */
  superseded = false;
  private holds = 1;
  private awaitedCertificates = 0;

  constructor(
    readonly listener: SocketListener,
    services: ListenerServices,
    changed: () => void,
  ) {
    const owner = {
      resources: services.resources,
      changed: () => {
        this.refresh();
        changed();
      },
    };
    const reachable = listener.chains.filter(chain => chain.match);
    for (const config of reachable.concat(listener.defaultChain ?? [])) {
      const { tls, http: { routes, routesSource } = {} } = config;
      const certificates = tls && services.certificates.open(tls, 'server');
      this.chains.set(config, {
        version: this,
        config,
        certificates,
        acceptor: tls && certificates && new TlsAcceptor(certificates, { ...tls, protocol: 'h2' }),
        rds:
          typeof routes === 'string'
            ? new Dependency(RouteConfigurationType, routes, routesSource, owner)
            : undefined,
        router: undefined,
      });
      if (!certificates) continue;
      this.awaitedCertificates++;
      void certificates.ready().then(() => {
        this.awaitedCertificates--;
        changed();
      });
    }
    this.refresh();
  }

  /** Whether all that it names has arrived or failed (gRFC A36). */
  get warm(): boolean {
    if (this.awaitedCertificates > 0) return false;
    return [...this.chains.values()].every(({ rds }) => !rds || (rds.value ?? rds.error));
  }

  /** Why some of its calls are sure to fail, if they are. */
  get fault(): string | undefined {
    for (const { router, rds, config } of this.chains.values()) {
      if (config.problem) return config.problem;
      if (!router) return `${config.path} has no routes: ${rds?.error?.message ?? 'none yet'}`;
      const { name, virtualHosts } = router.routeConfiguration;
      if (
        virtualHosts.some(host => host.routes.some(({ action }) => action.kind !== 'nonForwarding'))
      ) {
        return `RouteConfiguration ${quote(name)} has a route without non_forwarding_action`;
      }
    }
    return undefined;
  }

  chainFor(ends: Ends): LiveChain | undefined {
    const config = chooseChain(this.listener, ends);
    return config && this.chains.get(config);
  }

  hold(): void {
    this.holds++;
  }

  release(): void {
    if (--this.holds > 0) return;
    for (const { rds, certificates } of this.chains.values()) {
      rds?.cancel();
      certificates?.close();
    }
  }

  private refresh(): void {
    for (const chain of this.chains.values()) {
      const { rds, router } = chain;
      const { http } = chain.config;
      if (!http) continue;
      const routes = typeof http.routes === 'object' ? http.routes : rds?.value;
      // A control plane may remove the old routes as soon as it has sent the new Listener.
      if (!routes && this.superseded && rds?.error?.code === 'RESOURCE_REMOVED') continue;
      if (routes !== router?.routeConfiguration)
        chain.router = routes && new ChainRouter(routes, http);
    }
  }
}

/** A range of no bits still names a family, and so beats having no range. */
function rangeScore(ranges: readonly string[], bits: string): number {
  if (ranges.length === 0) return 0;
  return ranges.reduce(
    (best, range) => (bits.startsWith(range) ? Math.max(best, range.length) : best),
    NO_MATCH,
  );
}

/**
 * Each criterion in turn keeps only the chains that it fits best. As in Envoy, a chain that loses
 * one is not tried again when the winners fail a later one (gRFC A36).
 */
function chooseChain(listener: SocketListener, ends: Ends): FilterChain | undefined {
  const { remoteAddress: remote, remotePort, localAddress: local, localPort } = ends;
  const [source, destination] = [bitsOf(remote), bitsOf(local)];
  const isLocal = remote === local || remote === '::1' || remote.startsWith('127.');
  const type = isLocal ? 'local' : 'external';
  const criteria: ((match: ChainMatch) => number)[] = [
    ({ destinationPort: port }) => (port === undefined ? 0 : port === localPort ? 1 : NO_MATCH),
    match => rangeScore(match.destinations, destination),
    match => Number(match.rawBuffer),
    match => rangeScore(match.directSources, source),
    ({ sourceType }) => (sourceType === 'any' ? 0 : sourceType === type ? 1 : NO_MATCH),
    match => rangeScore(match.sources, source),
    ({ sourcePorts: ports }) =>
      ports.length === 0 ? 0 : ports.includes(remotePort) ? 1 : NO_MATCH,
  ];
  let { chains } = listener;
  for (const criterion of criteria) {
    const scores = chains.map(({ match }) => (match ? criterion(match) : NO_MATCH));
    const best = scores.reduce((a, b) => Math.max(a, b), 0);
    chains = chains.filter((_, index) => scores[index] === best);
  }
  return chains[0] ?? listener.defaultChain;
}
