import type { Mesh } from '../client/mesh';
import type { FilterChain, SocketListener } from '../resources/model/listener';
import type { RouteConfiguration } from '../resources/model/routes';
import { RouteConfigurationType } from '../resources/types';
import type { Ends } from '../routing/peer';
import { quote } from '../util/text';
import { Link } from '../watchers/graph/routes-link';
import { chooseChain } from './chain-choice';
import { type HandshakeOwner, Handshaker } from './handshake';
import { ChainRouter } from './router';

export interface GenerationOwner extends HandshakeOwner {
  readonly mesh: Mesh;
  changed(): void;
}

export interface LiveChain {
  readonly generation: Generation;
  readonly config: FilterChain;
  readonly handshaker: Handshaker | undefined;
  readonly link: Link<RouteConfiguration> | undefined;
  /** Unset while it has no routes. */
  router: ChainRouter | undefined;
}

/**
 * One version of a Listener, with the routes and certificates that it names. It follows them for as
 * long as anything holds it, so a draining connection still gets each change of policy.
 */
export class Generation {
  readonly chains = new Map<FilterChain, LiveChain>();
  /** A newer Listener has arrived. */
  superseded = false;
  private holds = 1;
  private awaitedCertificates = 0;

  constructor(
    readonly listener: SocketListener,
    private readonly owner: GenerationOwner,
  ) {
    const { mesh } = owner;
    const linkOwner = {
      resources: mesh.resources,
      changed: () => {
        this.refresh();
        owner.changed();
      },
    };
    const reachable = listener.chains.filter(chain => chain.match);
    for (const config of reachable.concat(listener.defaultChain ?? [])) {
      const { tls, http: { routes, routesSource } = {} } = config;
      const handle = tls && mesh.certificates.open(tls, 'server');
      this.chains.set(config, {
        generation: this,
        config,
        handshaker: tls && handle && new Handshaker(tls, handle, owner),
        link:
          typeof routes === 'string'
            ? new Link(RouteConfigurationType, routes, routesSource, linkOwner)
            : undefined,
        router: undefined,
      });
      if (!handle) continue;
      this.awaitedCertificates++;
      void handle.ready().then(() => {
        this.awaitedCertificates--;
        owner.changed();
      });
    }
    this.refresh();
  }

  /** Whether all that it names has arrived or failed (gRFC A36). */
  get warm(): boolean {
    if (this.awaitedCertificates > 0) return false;
    return [...this.chains.values()].every(({ link }) => !link || (link.value ?? link.error));
  }

  /** Why some of its calls are sure to fail, if they are. */
  get fault(): string | undefined {
    for (const { router, link, config } of this.chains.values()) {
      if (config.problem) return config.problem;
      if (!router) return `${config.path} has no routes: ${link?.error?.message ?? 'none yet'}`;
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
    for (const { link, handshaker } of this.chains.values()) {
      link?.cancel();
      handshaker?.certificates.close();
    }
  }

  private refresh(): void {
    for (const chain of this.chains.values()) {
      const {
        config: { http },
        link,
        router,
      } = chain;
      if (!http) continue;
      const routes = typeof http.routes === 'object' ? http.routes : link?.value;
      // A control plane may remove the old routes as soon as it has sent the new Listener.
      if (!routes && this.superseded && link?.error?.code === 'RESOURCE_REMOVED') continue;
      if (routes !== router?.routeConfiguration)
        chain.router = routes && new ChainRouter(routes, http);
    }
  }
}
