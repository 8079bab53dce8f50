import dns from 'node:dns';
import { isIP } from 'node:net';
import { formatAddress, parseAddress } from '../../resources/address';
import type { DnsDiscovery, Endpoint, Endpoints } from '../../resources/model/clusters';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';

/**
 * The system resolver cannot be cancelled or given a timeout, so we stop waiting for it instead.
 */
const PATIENCE_MS = 15_000;
const RETRY_MS = 1000;

interface Lookup {
  /** The last good answer, which outlasts any failure. */
  addresses: readonly string[];
  /** Why the latest attempt failed. Empty if it did not; unset until one has ended. */
  problem: string | undefined;
  timer?: Timer;
}

/** Keeps the host names of a DNS cluster resolved. */
export class DnsEndpoints {
  value: Endpoints | undefined;
  error: XdsError | undefined;
  private readonly lookups = new Map<string, Lookup>();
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
    const known = previous?.discovery.family === discovery.family ? previous.lookups : undefined;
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
    for (const { timer } of this.lookups.values()) timer?.cancel();
  }

  private resolve(host: string, lookup: Lookup): void {
    const { clock } = this.env;
    const { family, refreshMs } = this.discovery;
    const silence = `no answer in ${PATIENCE_MS / 1000} s`;
    lookup.timer = clock.after(PATIENCE_MS, () => this.record(host, lookup, [], silence));
    const only = family === 'v4' ? 4 : family === 'v6' ? 6 : 0;
    dns.lookup(host, { all: true, family: only }, (error, found) => {
      if (this.cancelled) return;
      const addresses = error ? [] : preferred(found, family);
      lookup.timer?.cancel();
      const delayMs = addresses.length > 0 ? refreshMs : Math.min(refreshMs, RETRY_MS);
      lookup.timer = clock.after(delayMs, () => this.resolve(host, lookup));
      this.record(host, lookup, addresses, addresses.length ? '' : (error?.code ?? 'no addresses'));
    });
  }

  private record(host: string, lookup: Lookup, addresses: string[], problem: string): void {
    // Servers rotate their answers, which must not look like a change.
    const isNew = addresses.length > 0 && !sameSet(addresses, lookup.addresses);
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
    // The authority of a DNS endpoint is the name that was looked up (gRFC A81).
    const named = { ...endpoint, hostname: endpoint.hostname || endpoint.address };
    if (this.discovery.kind === 'strict_dns')
      return addresses.map(address => ({ ...named, address }));
    const [address, ...additionalAddresses] = addresses;
    return address ? [{ ...named, address, additionalAddresses }] : [];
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

function preferred(found: dns.LookupAddress[], family: DnsDiscovery['family']): string[] {
  const wanted = family === 'prefer_v4' ? 4 : family === 'prefer_v6' ? 6 : 0;
  const best = found.filter(entry => entry.family === wanted);
  return [...new Set((best.length > 0 ? best : found).map(({ address }) => address))];
}

function sameSet(a: readonly string[], b: readonly string[]): boolean {
  return a.length === b.length && new Set([...a, ...b]).size === a.length;
}
