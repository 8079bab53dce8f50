// The endpoints of a cluster that names its hosts in DNS.
import dns from 'node:dns';
import { isIP } from 'node:net';
import { isDeepStrictEqual } from 'node:util';
import { formatAddress, parseAddress } from '../../resources/address';
import type { DnsDiscovery, Endpoint, Endpoints } from '../../resources/model/clusters';
import { Backoff } from '../../util/backoff';
import type { Timer } from '../../util/clock';
import { direct } from '../../util/direct';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';

/** The system resolver cannot be cancelled or given a timeout, so we stop waiting for it instead. */
const TIMEOUT_MS = 15_000;
const RETRY_MS = 1000;
/** Stands for a TTL that the system's resolver does not tell. Few records have a shorter one. */
const ASSUMED_TTL_MS = 5000;

interface Lookup {
  /** The last answer, which outlasts any failure to get another. */
  addresses: readonly string[];
  /** Why the latest attempt failed. It is empty if that succeeded, and unset until one has ended. */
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
    private readonly cell: { readonly name: string; changed(): void },
    private readonly discovery: DnsDiscovery,
    private readonly env: Environment,
    /** The endpoints of the cluster's last version, whose answers must outlast a failure too. */
    previous: object | undefined,
  ) {
    this.dns = new DnsLookup(discovery);
    const asksAlike =
      previous instanceof DnsEndpoints &&
      previous.discovery.family === discovery.family &&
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
    const silence = { addresses: [], problem: `no answer in ${TIMEOUT_MS / 1000} s` };
    lookup.timer = clock.after(TIMEOUT_MS, () => this.record(host, lookup, silence));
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
    this.cell.changed();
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
    return `Cluster ${quote(this.cell.name)} cannot resolve ${quote(host)} in DNS: ${problem}`;
  }
}

/** Returns undefined for an address that needs no lookup. */
function nameIn(address: string): { host: string; port: number } | undefined {
  const parsed = parseAddress(address);
  return 'host' in parsed && !isIP(parsed.host) ? parsed : undefined;
}

function sameSet(a: readonly string[], b: readonly string[]): boolean {
  return a.length === b.length && new Set([...a, ...b]).size === a.length;
}

interface Answer {
  readonly addresses: readonly string[];
  /** The shortest of the records' TTLs. The system's resolver does not tell it. */
  readonly ttlMs?: number;
  /** Why there is no address. */
  readonly problem?: string;
}

interface DnsRecord extends dns.LookupAddress {
  readonly ttl?: number;
}

/** These say that the name has no address. Any other error leaves that open. */
const NO_RECORDS: readonly unknown[] = [dns.NOTFOUND, dns.NODATA];
/** What c-ares falls back on when the system names no server. */
const NO_SYSTEM_SERVER = '127.0.0.1';
const QUERY_OPTIONS = { timeout: 2000, tries: 2 };

/** Queries the system's resolver, or the servers that a cluster names. */
class DnsLookup {
  private readonly resolver: dns.promises.Resolver | undefined;

  constructor(private readonly discovery: Pick<DnsDiscovery, 'family' | 'resolver'>) {
    const { servers, isFallback } = discovery.resolver;
    if (servers.length === 0) return;
    const resolver = new dns.promises.Resolver(QUERY_OPTIONS);
    if (isFallback && resolver.getServers().join() !== NO_SYSTEM_SERVER) return;
    resolver.setServers(servers);
    this.resolver = resolver;
  }

  ask(host: string, done: (answer: Answer) => void): void {
    const { family, resolver: settings } = this.discovery;
    if (this.resolver) return void this.askServers(this.resolver, host).then(done);
    // A final dot turns off the search domains, and the hosts file too.
    const isAbsolute = !settings.usesSearchDomains && host !== 'localhost';
    const name = isAbsolute ? host.replace(/\.?$/, '.') : host;
    askSystem(name, { family, routableOnly: settings.routableOnly }, done);
  }

  /** A query that is under way would keep the process alive. */
  cancel(): void {
    this.resolver?.cancel();
  }

  private async askServers(resolver: dns.promises.Resolver, host: string): Promise<Answer> {
    const { family } = this.discovery;
    const records: DnsRecord[] = [];
    const errors: NodeJS.ErrnoException[] = [];
    const versions = family === 'v4' ? [4] : family === 'v6' ? [6] : [6, 4];
    await Promise.all(
      versions.map(async version => {
        try {
          const found = await resolver[version === 4 ? 'resolve4' : 'resolve6'](host, {
            ttl: true,
          });
          records.push(...found.map(record => ({ ...record, family: version })));
        } catch (error) {
          errors.push(error as NodeJS.ErrnoException);
        }
      }),
    );
    return records.length > 0 ? answerOf(records, family) : failure(errors);
  }
}

export function askSystem(
  host: string,
  { family, routableOnly }: { family: DnsDiscovery['family']; routableOnly?: boolean },
  done: (answer: Answer) => void,
): void {
  const options = {
    all: true,
    family: family === 'v4' ? 4 : family === 'v6' ? 6 : 0,
    hints: routableOnly ? dns.ADDRCONFIG : 0,
  } as const;
  dns.lookup(host, direct(options), (error, records) =>
    done(error ? failure([error]) : answerOf(records, family)),
  );
}

function answerOf(records: readonly DnsRecord[], family: DnsDiscovery['family']): Answer {
  if (records.length === 0) return failure([]);
  const wanted = family === 'prefer_v4' ? 4 : family === 'prefer_v6' ? 6 : 0;
  const best = records.filter(record => record.family === wanted);
  const used = best.length > 0 ? best : records;
  const ttl = used.reduce((least, { ttl = Infinity }) => Math.min(least, ttl), Infinity);
  const addresses = [...new Set(used.map(({ address }) => address))];
  return ttl === Infinity ? { addresses } : { addresses, ttlMs: ttl * 1000 };
}

/** One family's want of records does not show that the other, whose query failed, has none. */
function failure(errors: readonly NodeJS.ErrnoException[]): Answer {
  const error = errors.find(({ code }) => !NO_RECORDS.includes(code)) ?? errors[0];
  return { addresses: [], problem: error ? (error.code ?? error.message) : dns.NODATA };
}
