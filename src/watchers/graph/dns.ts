import { isIP } from 'node:net';
import { isDeepStrictEqual } from 'node:util';
import { formatAddress, parseAddress } from '../../resources/address';
import type { DnsDiscovery, Endpoint, Endpoints } from '../../resources/model/clusters';
import { Backoff } from '../../util/backoff';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { type Answer, DnsLookup, NO_RECORDS } from './dns-lookup';

/**
 * The system resolver cannot be cancelled or given a timeout, so we stop waiting for it instead.
 */
const PATIENCE_MS = 15_000;
const RETRY_MS = 1000;
/** Stands for a TTL that the system's resolver does not tell. Few records have a shorter one. */
const ASSUMED_TTL_MS = 5000;

interface Lookup {
  /** The last answer, which outlasts any failure to get another. */
  addresses: readonly string[];
  /** Why the latest attempt failed. Empty if it did not; unset until one has ended. */
  problem: string | undefined;
  timer?: Timer;
  /** Set while its queries fail, if the cluster says how to retry them. */
  backoff?: Backoff | undefined;
}

/** Keeps the host names of a DNS cluster resolved. */
export class DnsEndpoints {
  value: Endpoints | undefined;
  error: XdsError | undefined;
  private readonly lookups = new Map<string, Lookup>();
  private readonly dns: DnsLookup;
  /** How many names have had neither an answer nor a failure. */
  private unanswered = 0;
  private rebuilding = false;
  private cancelled = false;

  constructor(
    private readonly clusterName: string,
    private readonly discovery: DnsDiscovery,
    private readonly env: Environment,
    private readonly changed: () => void,
    /** Of the cluster's last version, whose answers must outlast a failure too. */
    previous: DnsEndpoints | undefined,
  ) {
    this.dns = new DnsLookup(discovery);
    const asksAlike =
      previous?.discovery.family === discovery.family &&
      isDeepStrictEqual(previous.discovery.resolver, discovery.resolver);
    const known = asksAlike ? previous.lookups : undefined;
    for (const { address } of discovery.endpoints.priorities.flat().flatMap(l => l.endpoints)) {
      const name = nameIn(address);
      if (!name) continue;
      const addresses = known?.get(name.host)?.addresses ?? [];
      this.lookups.set(name.host, { addresses, problem: undefined });
    }
    this.unanswered = this.lookups.size;
    if (this.unanswered === 0) this.value = discovery.endpoints;
    for (const [host, lookup] of this.lookups) this.resolve(host, lookup);
  }

  cancel(): void {
    this.cancelled = true;
    this.dns.cancel();
    for (const { timer } of this.lookups.values()) timer?.cancel();
  }

  private resolve(host: string, lookup: Lookup): void {
    const { clock } = this.env;
    const silence = { addresses: [], problem: `no answer in ${PATIENCE_MS / 1000} s` };
    lookup.timer = clock.after(PATIENCE_MS, () => this.record(host, lookup, silence));
    this.dns.ask(host, answer => {
      if (this.cancelled) return;
      lookup.timer?.cancel();
      lookup.timer = clock.after(this.delayAfter(answer, lookup), () => this.resolve(host, lookup));
      this.record(host, lookup, answer);
    });
  }

  private delayAfter({ problem, ttlMs }: Answer, lookup: Lookup): number {
    const { refreshMs, jitterMs, ttl, retryMs } = this.discovery;
    const { random } = this.env;
    if (problem) {
      if (!retryMs) return Math.min(refreshMs, RETRY_MS);
      const [initialMs, maxMs] = retryMs;
      return (lookup.backoff ??= new Backoff({ initialMs, maxMs, multiplier: 2 }, random)).next();
    }
    lookup.backoff = undefined;
    // As in Envoy, a TTL of zero leaves it to the refresh rate.
    const lifeMs = ttlMs === undefined ? Math.min(refreshMs, ASSUMED_TTL_MS) : ttlMs || refreshMs;
    return (ttl ? Math.max(lifeMs, ttl.minMs) : refreshMs) + (jitterMs && jitterMs * random());
  }

  private record(host: string, lookup: Lookup, { addresses, problem = '' }: Answer): void {
    // A strict name's records are its endpoints, so with none left it has none. Their addresses may
    // by now be another service's. A logical name keeps its last, as in Envoy and gRPC.
    const isAnswer =
      !problem || (this.discovery.kind === 'strict_dns' && NO_RECORDS.includes(problem));
    // Servers rotate their answers, which must not look like a change.
    const isNew = isAnswer && !sameSet(addresses, lookup.addresses);
    if (!isNew && problem === lookup.problem) return;
    if (lookup.problem === undefined) this.unanswered--;
    if (isNew) lookup.addresses = addresses;
    lookup.problem = problem;
    if (problem) this.env.log.warn(this.describe(host, problem));
    if (this.unanswered > 0 || this.rebuilding || (this.value && !isNew)) return;
    this.rebuilding = true;
    setImmediate(() => this.rebuild());
  }

  private rebuild(): void {
    this.rebuilding = false;
    if (this.cancelled) return;
    const { endpoints } = this.discovery;
    const seen = new Set<string>();
    const priorities = endpoints.priorities.map(localities =>
      localities.map(locality => ({
        ...locality,
        endpoints: locality.endpoints
          .flatMap(endpoint => this.expand(endpoint))
          .filter(({ address }) => !seen.has(address) && seen.add(address)),
      })),
    );
    const [[host, { problem = '' }] = ['', {}]] = this.lookups;
    this.value = seen.size > 0 ? { ...endpoints, priorities } : undefined;
    this.error = this.value ? undefined : new XdsError('DNS_FAILED', this.describe(host, problem));
    this.changed();
  }

  private expand(endpoint: Endpoint): Endpoint[] {
    const name = nameIn(endpoint.address);
    if (!name) return [endpoint];
    const found = this.lookups.get(name.host)?.addresses ?? [];
    const addresses = found.map(ip => formatAddress(ip, name.port));
    if (this.discovery.kind === 'strict_dns')
      return addresses.map(address => ({ ...endpoint, address }));
    const [address, ...additionalAddresses] = addresses;
    return address ? [{ ...endpoint, address, additionalAddresses }] : [];
  }

  private describe(host: string, problem: string): string {
    return `Cluster ${quote(this.clusterName)} cannot resolve ${quote(host)} in DNS: ${problem}`;
  }
}

/** Undefined for an address that needs no lookup. */
function nameIn(address: string): { host: string; port: number } | undefined {
  const parsed = parseAddress(address);
  return 'host' in parsed && !isIP(parsed.host) ? parsed : undefined;
}

function sameSet(a: readonly string[], b: readonly string[]): boolean {
  return a.length === b.length && new Set([...a, ...b]).size === a.length;
}
