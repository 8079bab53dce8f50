// Some clients, such as grpc-js, look a name up for themselves and then dial its address. This
// remembers which name an address came from, and answers for a name that only the mesh knows.
import { LRUCache } from 'lru-cache';
import dns, { type LookupAddress, type LookupOptions } from 'node:dns';
import { syncBuiltinESMExports } from 'node:module';
import { isIP } from 'node:net';
import { canonicalHost, isLoopback } from '../resources/address';
import { isDirect, isExemptLookup } from '../util/direct';

const MAX_NAMES = 10_000;
/** It is in a reserved range, which no network routes. */
const STAND_IN = '240.250.';
const NO_ANSWER = [dns.NOTFOUND, 'EAI_AGAIN'];

type Found = string | LookupAddress | readonly LookupAddress[];
type Callback = (error: NodeJS.ErrnoException | null, found?: Found, family?: number) => void;

const BOUNDS = { maxSize: MAX_NAMES, sizeCalculation: () => 1 };
const names = new LRUCache<string, { readonly name: string; readonly isShared: boolean }>(BOUNDS);
const standIns = new LRUCache<string, string>(BOUNDS);
/** It starts anywhere, so that an address from another thread or process is unlikely to mean a name here. */
let issued = Math.floor(Math.random() * 0x10000);

/** The name whose lookup last gave this address. */
export const nameOf = (address: string): string | undefined => names.get(address)?.name;

/** Whether the lookups of several names have given this address, as they do for a CDN's. */
export const isShared = (address: string): boolean => names.get(address)?.isShared === true;

/** The address that stands for a name of the mesh. */
export function standInOf(name: string): string {
  let address = standIns.get(name);
  while (!address || (nameOf(address) ?? name) !== name) {
    address = `${STAND_IN}${(++issued >> 8) & 255}.${issued & 255}`;
  }
  standIns.set(name, address);
  names.set(address, { name, isShared: false });
  return address;
}

export const isStandIn = (address: string): boolean =>
  address.startsWith(STAND_IN) && names.has(address);

/** `isInMesh` is asked about a name that DNS does not know, and must not reject. */
export function watchLookups(isInMesh: (host: string) => Promise<boolean>): void {
  async function standInFor(
    name: string,
    options: unknown,
    error: unknown,
  ): Promise<LookupAddress | LookupAddress[]> {
    const host = canonicalHost(name);
    const { all, family = options } = (options ?? {}) as LookupOptions;
    const mayAnswer =
      NO_ANSWER.includes((error as NodeJS.ErrnoException).code ?? '') &&
      family !== 6 &&
      family !== 'IPv6';
    if (!mayAnswer || isExemptLookup(host) || !(await isInMesh(host))) throw error;
    const address = standInOf(host);
    return all ? [{ address, family: 4 }] : { address, family: 4 };
  }

  const { lookup } = dns;
  dns.lookup = like(lookup, (name: string, ...rest: unknown[]): unknown => {
    const callback = rest.at(-1) as Callback;
    const options = rest.slice(0, -1);
    if (typeof callback !== 'function' || !isWatched(name, options[0])) {
      return Reflect.apply(lookup, dns, [name, ...rest]);
    }
    const answered: Callback = (error, ...found) => {
      if (!error) {
        remember(name, found[0]);
        return callback(error, ...found);
      }
      standInFor(name, options[0], error).then(
        it => process.nextTick(callback, null, ...(Array.isArray(it) ? [it] : [it.address, 4])),
        () => process.nextTick(callback, error),
      );
    };
    return Reflect.apply(lookup, dns, [name, ...options, answered]);
  });

  const { promises } = dns;
  const promised = promises.lookup;
  promises.lookup = like(promised, (name: string, ...rest: unknown[]): unknown => {
    const found = Reflect.apply(promised, promises, [name, ...rest]) as Promise<Found>;
    if (!isWatched(name, rest[0])) return found;
    return found.then(
      value => remember(name, value),
      error => standInFor(name, rest[0], error),
    );
  });
  syncBuiltinESMExports();
}

function isWatched(name: unknown, options: unknown): boolean {
  return typeof name === 'string' && name !== '' && !isIP(name) && !isDirect(options);
}

function remember(given: string, found: Found | undefined): Found | undefined {
  const name = canonicalHost(given);
  for (const each of [found ?? []].flat()) {
    const address = canonicalHost(typeof each === 'string' ? each : each.address);
    if (isLoopback(address)) continue;
    const last = names.get(address);
    names.set(address, { name, isShared: !!last && (last.isShared || last.name !== name) });
  }
  return found;
}

/** `util.promisify` reads a property of the function. */
function like<T extends object>(
  original: T,
  wrapper: (name: string, ...rest: unknown[]) => unknown,
): T {
  const { prototype, ...properties } = Object.getOwnPropertyDescriptors(
    original,
  ) as PropertyDescriptorMap;
  return Object.defineProperties(wrapper, properties) as unknown as T;
}
