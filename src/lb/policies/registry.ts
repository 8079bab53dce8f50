import { quote } from '../../util/text';
import { BUILT_IN } from '.';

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
