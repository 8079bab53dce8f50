import type { Environment } from '../../../util/environment';
import type { Resources, Store } from '../store';
import type { Authority } from './chain';
import { type Directory, Scope } from './scope';
import { Upstream } from './upstream';

/** A bootstrap's servers, in order of preference. An authority that lists none uses the default. */
interface ServerLists<Config> {
  readonly servers: readonly Config[];
  readonly authorities?: ReadonlyMap<
    string,
    { readonly servers: readonly Config[]; readonly fallbackOnReachabilityOnly: boolean }
  >;
}

/** The servers of a client that has more than one, or has authorities (gRFCs A47 and A71). */
export class Federation<Config> {
  /** They are keyed by their config's JSON, so that identical servers share a stream. */
  private readonly upstreams = new Map<string, Upstream>();
  private readonly directory: Directory;

  constructor(
    bootstrap: ServerLists<Config>,
    addServer: (config: Config) => Store,
    private readonly env: Environment,
  ) {
    const upstreamOf = (config: Config): Upstream => {
      const key = JSON.stringify(config);
      const upstream = this.upstreams.get(key) ?? new Upstream(addServer(config), env.clock);
      this.upstreams.set(key, upstream);
      return upstream;
    };
    const defaults = [...new Set(bootstrap.servers.map(upstreamOf))];
    const authorities = new Map<string, Authority>();
    for (const [name, { servers, fallbackOnReachabilityOnly }] of bootstrap.authorities ?? []) {
      const upstreams = servers.length > 0 ? [...new Set(servers.map(upstreamOf))] : defaults;
      authorities.set(name, { upstreams, fallbackOnReachabilityOnly });
    }
    this.directory = {
      plain: { upstreams: defaults, fallbackOnReachabilityOnly: false },
      authorities,
    };
  }

  /** A view of every server, which decides for itself when to fall back. */
  newScope(): Resources {
    return new Scope(this.directory, this.env.log);
  }

  close(): void {
    for (const upstream of this.upstreams.values()) upstream.stopTimer();
  }
}
