// Every policy by name: those that are built in, and those that users register.
import type { PolicyTable } from '../../resources/cluster/lb-policy';
import type { Locality, PolicyConfig } from '../../resources/model/clusters';
import { lazy } from '../../util/descriptors';
import { quote } from '../../util/text';
import type { Policy, PolicyContext, PolicyType, Weighed, WeighedHost } from '../policy';
import { roundRobin } from './round-robin';

/** Each policy's package in `envoy.extensions.load_balancing_policies`, and its message there. */
const MESSAGES = {
  round_robin: 'RoundRobin',
  client_side_weighted_round_robin: 'ClientSideWeightedRoundRobin',
  least_request: 'LeastRequest',
  maglev: 'Maglev',
  pick_first: 'PickFirst',
  random: 'Random',
  random_subsetting: 'RandomSubsetting',
  ring_hash: 'RingHash',
};
/** @internal */
export type BuiltInName = keyof typeof MESSAGES;
/** @internal */
export const BUILT_IN: ReadonlyMap<string, string> = new Map(Object.entries(MESSAGES));

/** Most clusters use round robin, and load none of the others. */
const others = lazy(() => require('./list') as typeof import('./list'));

function builtIn(name: string): PolicyType | undefined {
  if (name === 'round_robin') return roundRobin;
  return BUILT_IN.has(name) ? others().TYPES[name as BuiltInName] : undefined;
}

/** @internal Policies that no xDS resource can name. The entry point that uses one adds it. */
export const PRIVATE = new Map<string, Pick<PolicyType, 'create'>>();

/** @internal */
export const policies: PolicyTable = {
  fromList: (list, check) => others().parseList(list, check),
  fromFields(name, cluster, check) {
    const type = builtIn(name);
    return type?.parseFields && configOf(name, type, type.parseFields(cluster, check));
  },
};

/** @internal */
export function configOf(name: string, type: PolicyType, settings: unknown): PolicyConfig {
  const { byLocality = false, zoneAware } = type.localities?.(settings) ?? {};
  return zoneAware ? { name, byLocality, zoneAware, settings } : { name, byLocality, settings };
}

/** @internal */
export function createPolicy({ name, settings }: PolicyConfig, context: PolicyContext): Policy {
  const type = builtIn(name) ?? PRIVATE.get(name);
  return type ? type.create(settings, context) : others().createCustom(name, settings, context);
}

/** @internal Asks a policy's `expect`. */
export function expectedWeights<H extends WeighedHost>(
  { name, settings }: PolicyConfig,
  hosts: readonly H[],
  localities: readonly Locality[],
): Weighed<H>[] {
  const expected = builtIn(name)?.expect?.(settings, hosts, localities);
  return expected ?? hosts.map(host => ({ host, weight: 1 }));
}

/** An endpoint, as a policy sees it. It is the same object for as long as the policy has it. */
export interface PolicyEndpoint {
  /** `10.0.0.1:80`, `[::1]:80` or `unix:/run/orders.sock`. */
  readonly address: string;
  readonly weight: number;
  readonly locality: { readonly region: string; readonly zone: string; readonly subZone: string };
  /** This channel's calls to it that have not ended. */
  readonly activeCalls: number;
}

export interface PolicyRequest {
  readonly path: string;
  /** A header's values, joined by commas. */
  header(name: string): string | undefined;
}

/** Chooses among the endpoints of one priority, or of one locality under `wrr_locality`. */
export interface CustomPolicy {
  /** Returns one of `ready`, which is never empty and is the same array until it changes. */
  pick(ready: readonly PolicyEndpoint[], request: PolicyRequest): PolicyEndpoint;
  /** A call that was sent to `endpoint` has ended. */
  callEnded?(
    endpoint: PolicyEndpoint,
    outcome: { readonly ok: boolean; trailer(name: string): string | Buffer | undefined },
  ): void;
  /** The policy will not be used again. */
  close?(): void;
}

export interface PolicyDefinition<Config = Record<string, unknown>> {
  /** Checks the control plane's JSON, and throws to reject it. It may be called more than once. */
  parse?(json: Record<string, unknown>): Config;
  create(config: Config): CustomPolicy;
}

/** @internal */
export const registered = new Map<string, PolicyDefinition<unknown>>();

/**
 * Adds a load balancing policy, which a cluster selects with a `TypedStruct` whose `type_url` ends
 * in `/name` (gRFC A52). Call it before any client receives such a cluster.
 */
export function registerPolicy<Config = Record<string, unknown>>(
  name: string,
  definition: PolicyDefinition<Config>,
): void {
  if (typeof name !== 'string' || !/^[^/]+$/.test(name)) {
    throw new TypeError('A policy needs a name with no slash in it, such as "acme.Nearest"');
  }
  if (typeof definition?.create !== 'function') {
    throw new TypeError(`Policy ${quote(name)} needs a create function`);
  }
  if (BUILT_IN.has(name) || registered.has(name)) {
    throw new TypeError(`There is already a policy named ${quote(name)}`);
  }
  registered.set(name, definition);
}
