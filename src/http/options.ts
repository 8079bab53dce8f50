// The options that a dispatcher and an agent share, and the hosts that they put in the mesh.
import { type MeshClient, meshOf } from '../client/base-client';
import { hostMatcher, nameOf } from '../util/host-patterns';
import { checkTargetOptions } from './targets';

export interface MeshHttpOptions {
  /**
   * An XdsClient or a LinkerdClient. By default, the one given to `register()`, or else one made
   * from the environment's bootstrap.
   */
  readonly client?: MeshClient;
  /** The one Listener that routes every host. By default, a URL's host and port name it. */
  readonly listener?: string;
  /**
   * Which hosts of `http:` URLs are in the mesh: names such as `orders`, `orders:8080` and
   * `*.svc.cluster.local`, or a function of the host and any port. By default, all are. An `https:`
   * URL never is, since a cluster might send it unencrypted.
   */
  readonly hosts?: readonly string[] | ((host: string) => boolean);
  /** How many idle hosts stay subscribed. 10,000 by default. */
  readonly maxHosts?: number;
  /** How much of a request's body is kept for retries and mirrors. 1 MiB by default. */
  readonly maxRetryBodyBytes?: number;
}

/** @internal Throws unless they make sense. */
export function checkOptions(options: MeshHttpOptions): void {
  const { client, maxRetryBodyBytes: bytes = 0 } = options;
  checkTargetOptions(options);
  if (client !== undefined) meshOf(client);
  if (!Number.isSafeInteger(bytes) || bytes < 0) {
    throw new TypeError('`maxRetryBodyBytes` must be an integer, zero or more');
  }
}

/** @internal `fault` says what the other runtimes do that would let requests go round the mesh. */
export function requireNode(name: string, fault: string): void {
  const runtime = ['Bun', 'Deno'].find(each => each.toLowerCase() in process.versions);
  if (!runtime) return;
  throw new TypeError(
    `A ${name} needs Node: ${runtime}'s ${fault}, so requests would go round the mesh`,
  );
}

/** @internal The one spelling of an `http:` URL's host, with any port but 80. It names a Listener. */
export const hostIn = (url: URL): string => nameOf(url) + (url.port && `:${url.port}`);

/** @internal Decides which origins are in the mesh. */
export class MeshHosts {
  private readonly includes: ((host: string) => boolean) | undefined;
  private lastOrigin: string | undefined;
  private lastHost: string | undefined;

  constructor(hosts: MeshHttpOptions['hosts']) {
    if (hosts === undefined || typeof hosts === 'function') this.includes = hosts;
    else if (Array.isArray(hosts)) this.includes = hostMatcher(hosts, '`hosts`');
    else throw new TypeError('`hosts` must be an array or a function');
  }

  /**
   * Gives the origin's host, with any port but 80, or undefined if it is not in the mesh. Throws a
   * TypeError if it is not a URL.
   */
  hostOf(origin: string): string | undefined {
    if (origin !== this.lastOrigin) {
      const url = new URL(origin);
      this.lastOrigin = origin;
      this.lastHost = url.protocol === 'http:' ? hostIn(url) : undefined;
    }
    const { lastHost: host, includes } = this;
    return host !== undefined && (!includes || includes(host)) ? host : undefined;
  }
}
