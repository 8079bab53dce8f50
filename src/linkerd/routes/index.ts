// Service profiles and outbound policies, as the routes and clusters that our adapters run.
import { isDeepStrictEqual } from 'node:util';
import type { ConnectionManager, VirtualHost } from '../../resources/model/routes';
import { type Backend, Backends, type ToEndpoint } from './backends';
import { Check } from './check';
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
  /** The Listener's connection manager, still without its routes. */
  readonly manager: ConnectionManager;
  readonly clusters: Map<string, Backend>;
  readonly skipped: string[];
}

const MANAGER: ConnectionManager = { filters: [ROUTE_FILTER], timeoutMs: 0 };

/** Throws an error that begins with the field at fault, if what would serve cannot be used. */
export function translate({ name, profile, policy, toEndpoint }: Discovered): Translation {
  const check = new Check();
  const pod = profile?.endpoint;
  // A policy names no identity for an address, and a meshed pod is never called in plaintext.
  const backends = new Backends(name, address =>
    toEndpoint(pod?.tlsIdentity && isDeepStrictEqual(pod.addr, address.addr) ? pod : address),
  );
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

/**
 * A profile's routes and splits displace the policy, but its `endpoint` does not. The controller
 * gives one for any address at all, and the policy of an EgressNetwork may forbid that address.
 */
export function displacesPolicy(profile: wire.Profile | undefined): boolean {
  if (!profile) return false;
  return profile.routes.length > 0 || profile.dstOverrides.some(({ weight }) => weight > 0);
}
