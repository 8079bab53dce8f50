// What an application has dialled, as the mesh is asked about it.
import dns, { type LookupAddress, type LookupOptions } from 'node:dns';
import { isIP, type LookupFunction } from 'node:net';
import type { Mesh } from '../client/mesh';
import { canonicalHost, formatAddress } from '../resources/address';
import type { Dialled } from '../resources/model/destination';
import { direct, isExempt } from '../util/direct';
import { isShared, isStandIn, nameOf } from './dns';
import type { Settings } from './settings';

export type Rules = Settings['outbound'];

/** `given` is as `canonicalHost` gives it. It is undefined if the rules alone keep that outside the mesh. */
export function toDialled(
  given: string,
  port: number,
  lookup: Lookup,
  { isExcluded, isIncluded, isUncaptured }: Rules,
  mesh: () => Mesh,
): Dialled | undefined {
  const name = nameOf(given);
  const hosts = name ? [name, given] : [given];
  if (hosts.some(host => isExcluded(host, port) || isExempt(host, port))) return undefined;
  if (isUncaptured && isIP(given) && !isStandIn(given) && isUncaptured(given, port))
    return undefined;
  const included = isIncluded && hosts.find(host => isIncluded(host, port));
  if (isIncluded && !included) return undefined;
  const hostPort = included && formatAddress(included, port).replace(/:80$/, '');
  let hasExcluded = false;
  return {
    host: name ?? given,
    port,
    address: name && given,
    isShared: name !== undefined && isShared(given),
    inspected: undefined,
    target: hostPort ? mesh().provider.targetOfHost(hostPort) : undefined,
    goesByAddress: isUncaptured !== undefined && !isIP(given),
    async resolve() {
      const addresses = (await lookup.find()).map(({ address }) => canonicalHost(address));
      // A name with an address that a sidecar would see stays in the mesh, whichever is dialled.
      const isUnseen = addresses.length > 0 && addresses.every(each => isUncaptured?.(each, port));
      hasExcluded = isUnseen || addresses.some(address => isExcluded(address, port));
      return hasExcluded ? [] : addresses;
    },
    isExcluded: () => hasExcluded,
  };
}

/** A name of the mesh needs no DNS, so a failure of DNS itself does not refuse it. */
function isDnsFailure({ code = '', syscall = '' }: NodeJS.ErrnoException): boolean {
  return (
    /^(getaddrinfo|query)/.test(syscall) || [dns.NOTFOUND, dns.NODATA, 'EAI_AGAIN'].includes(code)
  );
}

type Answered = (error: Error | null, found: LookupAddress[]) => void;

/** One connection's lookup. If the mesh has judged its answer, no other answer may be dialled. */
export class Lookup {
  private answer: Parameters<Answered> | undefined;

  /** `options` are those of the application's `connect`. */
  constructor(
    private readonly host: string,
    private readonly options: LookupOptions & { readonly lookup?: LookupFunction | undefined },
  ) {}

  /** Whether the application has a `lookup` of its own, which may be there to keep it from some hosts. */
  get isOwn(): boolean {
    return (this.options.lookup ?? dns.lookup) !== dns.lookup;
  }

  /** It is empty until the host has been looked up. */
  get addresses(): readonly LookupAddress[] {
    return this.answer?.[1] ?? [];
  }

  /** Whether the application's `lookup` refuses the host. It may be shown a stand-in address. */
  async refuses(): Promise<boolean> {
    if (!this.answer && !isIP(this.host)) await this.find(options => options);
    const [error] = this.answer ?? [];
    return !!error && !isDnsFailure(error);
  }

  /** Gives nothing if the lookup fails. */
  find(mark: (options: LookupOptions) => LookupOptions = direct): Promise<LookupAddress[]> {
    const { family = 0, hints = family ? 0 : dns.ADDRCONFIG } = this.options;
    const found = new Promise<LookupAddress[]>(resolve => {
      this.ask(mark({ family, hints, all: true }), (...answer) =>
        resolve((this.answer = answer)[1]),
      );
    });
    // What the application's `lookup` throws is its connection's error.
    return found.catch((error: Error) => (this.answer = [error, []])[1]);
  }

  /** It is the `lookup` of Node's own `connect`. */
  readonly replay: LookupFunction = (_, options, done) => {
    const answered: Answered = (error, found) => {
      const [first] = found;
      if (options.all || !first) done(error, found);
      else done(null, first.address, first.family);
    };
    if (this.answer) process.nextTick(answered, ...this.answer);
    else this.ask(direct(options), answered);
  };

  private ask(options: LookupOptions, done: Answered): void {
    const { host } = this;
    const lookup = this.options.lookup ?? dns.lookup;
    lookup(host, options, (error, found, family) => {
      if (error) return done(error, []);
      // The application's `lookup` may give one address whatever it is asked, or call `dns.lookup`.
      const all = Array.isArray(found)
        ? found
        : [{ address: found, family: family ?? isIP(found) }];
      const isReal = ({ address }: LookupAddress): boolean =>
        typeof address === 'string' && !isStandIn(address);
      if (all.length > 0 && all.every(isReal)) return done(null, all);
      const details = { code: dns.NOTFOUND, syscall: 'getaddrinfo', hostname: host };
      done(Object.assign(new Error(`getaddrinfo ENOTFOUND ${host}`), details), []);
    });
  }
}
