// Finds what a sidecar would do with a connection. A sidecar sees only the address that was dialled.
// We may also have a name, and a Service's full name saves the look-up.
import { setMaxListeners } from 'node:events';
import { isIP } from 'node:net';
import { formatAddress, isLoopback, parseHostPort } from '../../resources/address';
import type { Destination, Dialled, Wait } from '../../resources/model/destination';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { canonicalName, within } from '../addresses';
import type { LinkerdConfig } from '../config';
import type { LinkerdContext } from '../context';
import type { Discovery } from '../destination';
import { type Found, Watches } from './watches';

const UNTOUCHED: Destination = { inspection: undefined, route: () => ({ kind: 'outside' }) };
/** A name with more addresses than this is carried to its first, and the others are not watched. */
const MAX_ADDRESSES = 32;
/** A Service's name, or that of one of its pods, up to the cluster's domain. */
const SERVICE = /^(?:[a-z\d-]{1,63}\.){2,3}svc\.$/;

export class Destinations {
  private readonly watches: Watches;
  private readonly isInCluster: (address: string) => boolean;
  private readonly domain: string;
  /** What a pod's resolver appends to a short name, in order. */
  private readonly searchPath: readonly string[];

  constructor(context: LinkerdContext, discovery: () => Discovery) {
    this.watches = new Watches(context, discovery);
    this.isInCluster = within(context.config.outbound.profileNetworks);
    const domain = (this.domain = clusterDomainOf(context.config));
    const namespace = namespaceOf(context.config);
    this.searchPath = [
      ...(namespace ? [`${namespace}.svc.${domain}`] : []),
      `svc.${domain}`,
      domain,
    ];
  }

  find(dialled: Dialled, wait: Wait): Destination | Promise<Destination> {
    const { target, address } = dialled;
    // A target may have no port, or be no host at all.
    const { host, port } = (target && parseHostPort(canonicalName(target))) ?? dialled;
    const known = this.watches.peek(nameOf(address ?? host, port));
    if (known && !(known instanceof XdsError)) {
      return known.isOutside ? outside(dialled, known) : known;
    }
    const asked = { ...dialled, host, port };
    const { signal } = wait;
    if (!isIP(address ?? host)) return this.byName(asked, signal);
    return this.byAddresses([address ?? host], asked, signal);
  }

  async knows(host: string, signal: AbortSignal): Promise<boolean> {
    // The controllers take any port of a Service that exists.
    const found = await this.search(host, 80, signal);
    return found !== undefined && !(found instanceof XdsError);
  }

  private async byName(dialled: Dialled, signal: AbortSignal): Promise<Destination> {
    const { host, port } = dialled;
    const isFull = this.isServiceName(host);
    const named = isFull ? await this.search(host, port, signal) : undefined;
    if (named && !(named instanceof XdsError)) return named;
    // An ExternalName Service is known only to DNS, and so are some names of a headless one.
    const addresses = await dialled.resolve();
    if (addresses.length > 0) return this.byAddresses(addresses, dialled, signal);
    if (dialled.isExcluded?.()) return 'outside';
    const completed = named ?? (await this.search(host, port, signal));
    if (completed && !(completed instanceof XdsError)) return completed;
    // With no address to connect to, the application meets the failure of its own look-up.
    if (!dialled.target) return 'outside';
    throw named ?? new XdsError('DNS_FAILED', `${quote(host)} is no Service, and has no address`);
  }

  /** Gives the Service that a name stands for, or why the last that it might stand for is none. */
  private async search(
    host: string,
    port: number,
    signal: AbortSignal,
  ): Promise<Found | XdsError | undefined> {
    const names = this.isServiceName(host) ? [host] : this.searchPath.map(end => `${host}.${end}`);
    let found;
    for (const name of names.filter(each => this.isServiceName(each))) {
      found = await this.watches.answer(`${name}:${port}`, signal);
      if (!(found instanceof XdsError)) break;
    }
    return found;
  }

  /**
   * A sidecar accepts every connection, so an application never gets past a name's first address.
   * One that connects for itself may, and so all of them must be outside.
   */
  private async byAddresses(
    addresses: readonly string[],
    dialled: Dialled,
    signal: AbortSignal,
  ): Promise<Destination> {
    const remote = addresses.filter(address => !this.isLocal(address));
    if (remote.length === 0) return outside(dialled, UNTOUCHED);
    const asked = remote.slice(0, remote.length > MAX_ADDRESSES ? 1 : undefined);
    if (asked.length > 1) setMaxListeners(2 * MAX_ADDRESSES, signal);
    const answers = await Promise.all(
      asked.map(address =>
        this.watches
          .answer(nameOf(address, dialled.port), signal)
          .catch((error: XdsError) => error),
      ),
    );
    const first = answers[0] as Found | XdsError;
    if (first instanceof XdsError) throw first;
    const isOutside = answers.every(found => !(found instanceof XdsError) && found.isOutside);
    return isOutside && asked.length === remote.length ? outside(dialled, first) : first;
  }

  private isServiceName(host: string): boolean {
    return host.endsWith(this.domain) && SERVICE.test(host.slice(0, -this.domain.length));
  }

  /** No sidecar sees loopback, but a cluster on one machine may say that its networks are there. */
  private isLocal(address: string): boolean {
    return isLoopback(address) && !this.isInCluster(address);
  }
}

/**
 * A caller that has asked for the mesh has no other way to connect. Its name is `carried` to the
 * address that was judged, since another look-up might give another.
 */
function outside({ host, target }: Dialled, carried: Destination): Destination {
  if (!target) return 'outside';
  return isIP(host) ? UNTOUCHED : carried;
}

/** To the controllers, no address has a zone. */
function nameOf(host: string, port: number): string {
  return formatAddress(host.replace(/%.*/s, ''), port);
}

/** The destination controller is a Service too. If the guess is wrong, names only go by DNS. */
function clusterDomainOf({ controllers }: LinkerdConfig): string {
  const { host = '' } = parseHostPort(controllers.destination?.address ?? '') ?? {};
  return /\.svc\.(.+)$/.exec(host)?.[1] ?? 'cluster.local';
}

function namespaceOf({ contextToken }: LinkerdConfig): string | undefined {
  return /"ns"\s*:\s*"([a-z\d-]+)"/.exec(contextToken)?.[1];
}
