import type { Host } from '../../lb/host';
import type { HttpHashPolicy } from '../../resources/model/http';
import { hostsOfLeftPriorities } from '../../routing/retry-conditions';
import type { HttpAttempt } from '../http';
import type { Forwarding } from './forwarding';
import type { Retries } from './retries';

const NONE: readonly never[] = [];

/** What a cluster's balancer is told of one attempt. */
export class Pick implements HttpAttempt {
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

  header(name: string): string | undefined {
    return this.forwarding.request.header(name);
  }

  hashBy(policies: readonly HttpHashPolicy[]): bigint | undefined {
    return this.forwarding.hashBy?.(policies);
  }
}
