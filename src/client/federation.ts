import type { Bootstrap } from '../bootstrap';
import type { ServerConfig } from '../rpc/server-config';
import type { Environment } from '../util/environment';
import type { Authority } from '../watchers/store/federation/chain';
import { type Directory, Scope } from '../watchers/store/federation/scope';
import { Upstream } from '../watchers/store/federation/upstream';
import type { Resources } from '../watchers/store/store';
import type { Server } from './server';

/** The servers of a client that has more than one, or has authorities (gRFCs A47 and A71). */
export class Federation {
  /** By their config's JSON, so that identical servers share a stream. */
  private readonly upstreams = new Map<string, Upstream>();
  private readonly directory: Directory;

  constructor(
    bootstrap: Bootstrap,
    private readonly addServer: (config: ServerConfig) => Server,
    private readonly env: Environment,
  ) {
    const plain = this.authorityOf(bootstrap.servers, false);
    const authorities = new Map<string, Authority>();
    for (const [name, { servers, fallbackOnReachabilityOnly }] of bootstrap.authorities ?? []) {
      const configs = servers.length > 0 ? servers : bootstrap.servers;
      authorities.set(name, this.authorityOf(configs, fallbackOnReachabilityOnly));
    }
    this.directory = { plain, authorities };
  }

  /** A view of every server, which decides for itself when to fall back. */
  newScope(): Resources {
    return new Scope(this.directory, this.env.log);
  }

  close(): void {
    for (const upstream of this.upstreams.values()) upstream.stopTimer();
  }

  private authorityOf(
    configs: readonly ServerConfig[],
    fallbackOnReachabilityOnly: boolean,
  ): Authority {
    const upstreams = configs.map(config => {
      const key = JSON.stringify(config);
      const upstream =
        this.upstreams.get(key) ?? new Upstream(this.addServer(config).store, this.env.clock);
      this.upstreams.set(key, upstream);
      return upstream;
    });
    return { upstreams: [...new Set(upstreams)], fallbackOnReachabilityOnly };
  }
}
