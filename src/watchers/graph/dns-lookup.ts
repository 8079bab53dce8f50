// One DNS query, of the system's resolver or of the servers that a cluster names.
import dns from 'node:dns';
import type { DnsDiscovery } from '../../resources/model/clusters';

export interface Answer {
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
export const NO_RECORDS: readonly unknown[] = [dns.NOTFOUND, dns.NODATA];
/** What c-ares falls back on when the system names no server. */
const NO_SYSTEM_SERVER = '127.0.0.1';
const QUERY_OPTIONS = { timeout: 2000, tries: 2 };

export class DnsLookup {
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
    const options = {
      all: true,
      family: family === 'v4' ? 4 : family === 'v6' ? 6 : 0,
      hints: settings.routableOnly ? dns.ADDRCONFIG : 0,
    } as const;
    dns.lookup(isAbsolute ? host.replace(/\.?$/, '.') : host, options, (error, records) =>
      done(error ? failure([error]) : answerOf(records, family)),
    );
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
