import type { Verdict } from '../../lb/services';
import { addressesOf } from '../../resources/cluster/endpoints';
import { tlsFor } from '../../resources/cluster/socket-match';
import type { Cluster, Endpoint, Locality } from '../../resources/model/clusters';
import type { HealthCheck, OwnTls } from '../../resources/model/health-checks';
import { type Dialer, plainDialer, secure, type TlsOwner, withOwnTls } from '../../security/dialer';
import { CheckLoop, type Schedule } from './check-loop';
import { ASKED_TO_LEAVE, createProbe } from './probe';

export interface Checked {
  readonly cluster: Pick<Cluster, 'name' | 'security' | 'connection'>;
  readonly checks: readonly HealthCheck[];
  readonly endpoint: Endpoint;
  readonly locality: Locality;
  readonly ownTls?: OwnTls | undefined;
}

const WORST_FIRST = ['DRAINING', 'UNHEALTHY', 'TIMEOUT', undefined, 'DEGRADED', 'HEALTHY'] as const;

/** Probes one endpoint with all its cluster's checks, until it is closed. It knows no balancer. */
export class HealthChecker {
  private readonly dialers: Dialer[] = [];
  private readonly loops: readonly CheckLoop[];

  /**
   * @param owner Its certificates are read only for an endpoint that has TLS.
   * @param probed Called after each probe, and never at once.
   */
  constructor(
    checked: Checked,
    schedule: Schedule,
    owner: TlsOwner,
    probed: (passed: boolean) => void,
  ) {
    const { cluster, endpoint } = checked;
    this.loops = checked.checks.map(check => {
      const dialer = dialerFor(checked, check, owner);
      this.dialers.push(dialer);
      // The credentials of a gRPC channel offer HTTP/2, whatever the check's version.
      const usesAlpn = check.probe.kind === 'http' && ownTlsFor(checked, check);
      const probe = createProbe(usesAlpn ? { ...check.probe, usesAlpn: true } : check.probe, {
        cluster: cluster.name,
        address: endpoint.address,
        hostname: endpoint.healthChecks?.hostname,
        dialer,
        alpn: check.alpn,
      });
      return new CheckLoop(check, probe, schedule, owner.env, probed);
    });
  }

  /** Gives the worst of its checks' verdicts, or none until one has failed or all have passed. */
  get verdict(): Verdict | undefined {
    for (const health of WORST_FIRST) {
      const loop = this.loops.find(({ verdict }) => verdict?.health === health);
      if (loop) return loop.verdict;
    }
    return undefined;
  }

  /** Is called when the schedule's `hasTraffic` has changed. */
  reschedule(): void {
    for (const loop of this.loops) loop.reschedule();
  }

  exclude(): void {
    for (const loop of this.loops)
      if (loop.verdict?.health !== 'DRAINING') loop.fail(ASKED_TO_LEAVE);
  }

  close(): void {
    for (const loop of this.loops) loop.stop();
    for (const dialer of this.dialers.splice(0)) dialer.close();
  }
}

/** Where an endpoint's checks go. */
export function checkedAddresses(endpoint: Endpoint): string[] {
  const { address, port } = endpoint.healthChecks ?? {};
  if (address) return [address];
  return addressesOf(endpoint).map(each =>
    port && !each.startsWith('unix:') ? each.replace(/\d+$/, String(port)) : each,
  );
}

/** The endpoint and locality by which a check chooses among the cluster's TLS settings. */
export function asMatched(
  { endpoint, locality }: Pick<Checked, 'endpoint' | 'locality'>,
  { socketLabels }: HealthCheck,
): Pick<Checked, 'endpoint' | 'locality'> {
  if (!socketLabels) return { endpoint, locality };
  return { endpoint: { ...endpoint, socketLabels }, locality: { ...locality, socketLabels } };
}

/**
 * A channel's own TLS is what its calls get on the endpoint's own port, where the cluster asks for
 * none. It says nothing of another port, or of a check that chooses its own transport socket.
 */
export function ownTlsFor(checked: Checked, check: HealthCheck): OwnTls | undefined {
  const { cluster, endpoint, locality, ownTls } = checked;
  if (!ownTls || check.socketLabels || checkedAddresses(endpoint)[0] !== endpoint.address)
    return undefined;
  return cluster.security && tlsFor(cluster.security, endpoint, locality) ? undefined : ownTls;
}

function dialerFor(checked: Checked, check: HealthCheck, owner: TlsOwner): Dialer {
  const { cluster } = checked;
  const plain = plainDialer(
    checkedAddresses(checked.endpoint),
    owner.env.clock,
    cluster.connection,
  );
  const { problem } = checked.endpoint.healthChecks ?? {};
  if (problem) return { ...plain, dial: () => Promise.reject(new Error(problem)) };
  const ownTls = ownTlsFor(checked, check);
  if (ownTls) return withOwnTls(plain, ownTls);
  if (!cluster.security) return plain;
  try {
    return secure(plain, owner, { security: cluster.security, ...asMatched(checked, check) });
  } catch (error) {
    return { ...plain, dial: () => Promise.reject(error as Error) };
  }
}
