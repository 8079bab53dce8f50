// Service profiles and outbound policies, as the routes and clusters that our adapters run.
import type { ConnectionManager, VirtualHost } from '../../resources/model/routes';
import { type Backend, Backends, type ToEndpoint } from './backends';
import { newCheck } from './check';
import { ROUTE_FILTER } from './filter';
import { PolicyReader } from './policy';
import { readProfile } from './profile';
import type * as wire from './wire';

export type { Backend } from './backends';

interface Discovered {
  /** The target, as `host:port`. */
  readonly name: string;
  readonly profile?: wire.Profile | undefined;
  readonly policy?: wire.Policy | undefined;
  readonly toEndpoint: ToEndpoint;
}

interface Translation {
  readonly virtualHost: VirtualHost;
  /** For the Listener, which adds the routes to it. */
  readonly manager: ConnectionManager;
  readonly clusters: Map<string, Backend>;
  readonly skipped: string[];
}

const MANAGER: ConnectionManager = { filters: [ROUTE_FILTER], timeoutMs: 0 };

/** Throws an error that begins with the field at fault, if what would serve cannot be used. */
export function translate({ name, profile, policy, toEndpoint }: Discovered): Translation {
  const check = newCheck();
  const backends = new Backends(name, toEndpoint);
  const routes =
    policy && !displacesPolicy(profile)
      ? new PolicyReader(name, backends, check).read(policy)
      : readProfile(name, profile, backends, check);
  return {
    virtualHost: { name, domains: ['*'], routes, filterOverrides: {} },
    manager: MANAGER,
    clusters: backends.clusters,
    skipped: [...check.skipped],
  };
}

export function displacesPolicy(profile: wire.Profile | undefined): boolean {
  if (!profile) return false;
  const { endpoint, routes, dstOverrides } = profile;
  return !!endpoint || routes.length > 0 || dstOverrides.some(({ weight }) => weight > 0);
}
