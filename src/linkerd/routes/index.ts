// Service profiles and outbound policies, as the routes and clusters that our adapters run.
import { isDeepStrictEqual } from 'node:util';
import type { ConnectionManager, Route, VirtualHost } from '../../resources/model/routes';
import { NONE } from '../../resources/validation';
import { listenerSuffix } from '../addresses';
import { type Backend, Backends, type ToEndpoint } from './backends';
import { Check } from './check';
import { ROUTE_FILTER } from './filter';
import { PolicyReader } from './policy';
import { readConnectionProfile, readProfile } from './profile';
import { onlyForwards } from './rule';
import type * as wire from './wire';

export type { Backend } from './backends';

interface Discovered {
  /** The target, as `host:port`. */
  readonly name: string;
  /** It is set for connections that are not read as HTTP, and is empty unless they are TLS. */
  readonly serverName?: string | undefined;
  readonly profile?: wire.Profile | undefined;
  readonly policy?: wire.Policy | undefined;
  readonly toEndpoint: ToEndpoint;
}

export interface Translation {
  readonly virtualHost: VirtualHost;
  /** The Listener's connection manager, still without its routes. */
  readonly manager: ConnectionManager;
  readonly clusters: Map<string, Backend>;
  readonly skipped: string[];
}

const HTTP: ConnectionManager = { filters: [ROUTE_FILTER], timeoutMs: 0 };
/** A sidecar puts no limit on a connection's age or idleness. */
const TCP: ConnectionManager = {
  filters: NONE,
  timeoutMs: 0,
  tcp: { idleTimeoutMs: 0, maxConnectionMs: undefined, maxConnectionJitter: 0 },
};

/** Throws an error that begins with the field at fault, if what would serve cannot be used. */
export function translate(discovered: Discovered): Translation {
  const { name, serverName, profile, toEndpoint } = discovered;
  const check = new Check();
  const pod = profile?.endpoint;
  // A policy names no identity for an address, and a meshed pod is never called in plaintext.
  const backends = new Backends(name, listenerSuffix(serverName), address =>
    toEndpoint(pod?.tlsIdentity && isDeepStrictEqual(pod.addr, address.addr) ? pod : address),
  );
  const routes = readRoutes(discovered, backends, check);
  return {
    virtualHost: { name, domains: ['*'], routes, filterOverrides: {} },
    manager: serverName === undefined ? HTTP : TCP,
    clusters: backends.clusters,
    skipped: [...check.skipped],
  };
}

function readRoutes(discovered: Discovered, backends: Backends, check: Check): Route[] {
  const { name, serverName, profile, policy } = discovered;
  if (policy && !displacesPolicy(discovered)) {
    const reader = new PolicyReader(name, backends, check);
    if (serverName === undefined) return reader.read(policy);
    return [reader.readConnection(policy, serverName)];
  }
  if (serverName === undefined) return readProfile(name, profile, backends, check);
  return [readConnectionProfile(name, profile, backends, check)];
}

/** Whether all that is routed goes to the target's own address, in plaintext and unchanged. */
export function passesThrough({ virtualHost, clusters }: Translation): boolean {
  const isDirect = ({ source }: Backend): boolean =>
    source.kind === 'fixed' &&
    source.endpoint.address === virtualHost.name &&
    !source.endpoint.peer;
  return [...clusters.values()].every(isDirect) && virtualHost.routes.every(onlyForwards);
}

/**
 * A profile's routes and splits displace the policy, but its `endpoint` does not. The controller
 * gives one for any address at all, and the policy of an EgressNetwork may forbid that address.
 */
export function displacesPolicy({
  serverName,
  profile,
  policy,
}: Pick<Discovered, 'serverName' | 'profile' | 'policy'>): boolean {
  if (!profile) return false;
  const hasSplit = profile.dstOverrides.some(({ weight }) => weight > 0);
  // Its routes say nothing about a connection, and TLSRoutes outrank its split.
  if (serverName !== undefined) return hasSplit && !policy?.protocol?.tls;
  return hasSplit || profile.routes.length > 0;
}
