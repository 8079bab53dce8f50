import { meshOf } from '../client/base-client';
import { joinedMesh, type MeshLease } from '../client/default-client';
import { XdsResolver } from '../resolver/resolver';
import { registerScheme } from '../resolver/scheme';
import type { TargetName } from '../resources/target-name';
import { LinkerdClient, LinkerdProvider } from './client';

export { LinkerdClient, type LinkerdClientEvents } from './client';
export type { LinkerdClientOptions } from './options';
export { getCallerIdentity } from './inbound';
export { serve, type ServedPort, type ServeOptions } from '../server/serve';

export interface RegisterOptions {
  /** By default, the first call makes a client from the `LINKERD2_PROXY_*` variables. */
  readonly client?: LinkerdClient;
}

let registered: LinkerdClient | undefined;
let fromEnvironment: LinkerdClient | undefined;

class LinkerdResolver extends XdsResolver {
  private readonly client = registered;

  protected override lease(): MeshLease {
    const joined = this.client ? undefined : joinedMesh();
    if (joined?.provider instanceof LinkerdProvider) return { mesh: joined };
    return { mesh: meshOf(this.client ?? (fromEnvironment ??= new LinkerdClient())) };
  }

  protected override format({ authority, name }: TargetName): string {
    return `linkerd://${authority}${name && '/'}${name}`;
  }
}

/** Teaches grpc-js the `linkerd:` scheme. Call it before making the channels that use it. */
export function register({ client }: RegisterOptions = {}): void {
  if (client !== undefined && !(client instanceof LinkerdClient)) {
    throw new TypeError('`client` must be a LinkerdClient');
  }
  registerScheme('linkerd', LinkerdResolver);
  registered = client;
}
