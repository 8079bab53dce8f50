import type { Host } from '../../lb/host';
import type { Cluster } from '../../resources/model/clusters';
import type { HttpHashPolicy, HttpRetry } from '../../resources/model/http';
import { NONE } from '../../resources/validation';
import type { HeaderList } from '../../routing/http-headers';
import { askedDelayMs, hostsOfLeftPriorities } from '../../routing/retry-conditions';
import type { Environment } from '../../util/environment';
import type { HttpAttempt } from '../http';
import type { Outgoing } from '../http/sender';
import type { Forwarding } from './index';

/** What one request has used of its retries, and how long it waits for the next. */
export class Retries {
  /** The host of each attempt that failed. */
  readonly tried: Host[] = [];
  private used: number;
  private giveBack: (() => void) | undefined;

  /** `earlier` is what the request had on the route that it has left. */
  constructor(
    readonly policy: HttpRetry,
    private readonly env: Environment,
    earlier: Retries | undefined,
  ) {
    this.used = earlier?.used ?? 0;
  }

  /** Whether the attempt under way can be followed by no other. */
  get exhausted(): boolean {
    return this.used >= this.policy.retries;
  }

  /** The request has ended in a way that asks for no retry. */
  unneeded(): void {
    this.policy.rules?.budget?.earn(this.env.clock.now());
  }

  /** Takes a retry, which is held until `release`, or gives the limit that leaves none. */
  take(reserve: () => (() => void) | string, failed: Host | undefined): string | undefined {
    this.release();
    const { rules } = this.policy;
    if (rules) {
      if (rules.budget?.spend(this.env.clock.now()) === false) return 'the retry budget is spent';
    } else {
      const place = reserve();
      if (typeof place === 'string') return place;
      this.giveBack = place;
    }
    this.used++;
    if (failed) this.tried.push(failed);
    return undefined;
  }

  release(): void {
    this.giveBack?.();
    this.giveBack = undefined;
  }

  /** Waits up to half as long again as the response asks, or else anywhere below a doubling ceiling. */
  delayMs(response: HeaderList | undefined): number {
    const { random } = this.env;
    if (this.policy.rules) return this.policy.rules.delayMs(this.used, random);
    const asked = response && askedDelayMs(this.policy, response);
    if (asked) return asked * (1 + random() / 2);
    const { baseBackoffMs, maxBackoffMs } = this.policy;
    return random() * Math.min(baseBackoffMs * 2 ** Math.min(this.used - 1, 64), maxBackoffMs);
  }
}

/** What a cluster's balancer is told of one attempt. */
export class HttpPick implements HttpAttempt {
  readonly path: string;
  readonly hashPolicies = NONE;
  readonly channelId = 0;
  hash: bigint | undefined;
  admitted: boolean;
  readonly affinity: readonly string[] | undefined;
  readonly avoid: readonly Host[] | undefined;
  readonly repicks: number;
  readonly skipsPrioritiesOf: readonly Host[] | undefined;

  /** As in Envoy, a retry is not dropped, and leaves the endpoint that its session is tied to. */
  constructor(
    private readonly forwarding: Forwarding,
    retry: Retries | undefined,
  ) {
    this.path = forwarding.request.path;
    this.hash = forwarding.hash;
    this.admitted = retry !== undefined;
    this.affinity = retry ? undefined : forwarding.affinity;
    this.avoid = retry?.tried;
    this.repicks = retry?.policy.repicks ?? 0;
    this.skipsPrioritiesOf = retry && hostsOfLeftPriorities(retry.policy, retry.tried);
  }

  version(cluster: Cluster): Outgoing['version'] {
    return versionFor(this.forwarding, cluster);
  }

  header(name: string): string | undefined {
    return this.forwarding.request.header(name);
  }

  hashBy(policies: readonly HttpHashPolicy[]): bigint | undefined {
    return this.forwarding.hashBy?.(policies);
  }
}

/**
 * The version of HTTP for a request that is not to use its cluster's.
 * A TCP proxy would pass on whatever its caller speaks. gRPC works only over HTTP/2, and Linkerd,
 * whose routes are `plain`, never takes a caller off it.
 */
export function versionFor(
  { request, settings, table }: Forwarding,
  cluster: Cluster,
): Outgoing['version'] {
  if (request.protocol !== 'HTTP/2') return table.http.tcp ? 'http1' : undefined;
  return cluster.followsCaller || settings.plain || request.isGrpc ? 'http2' : undefined;
}
