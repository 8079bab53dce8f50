// Finds what a sidecar would do with a connection. A sidecar sees only the address that was dialled.
// We may also have a name, and a Service's full name saves the look-up.
import { setMaxListeners } from 'node:events';
import { isIP, isIPv4 } from 'node:net';
import type { Destination, Dialled } from '../../resources/model/destination';
import { addressBits } from '../../routing/address-bits';
import { XdsError } from '../../util/errors';
import { canonicalName, formatHostPort, parseHostPort, within } from '../addresses';
import type { LinkerdConfig } from '../config';
import type { LinkerdContext } from '../context';
import type { Discovery } from '../destination';
import { type Found, Watches } from './watches';

/** No pod's redirection takes these. Linux connects to loopback in place of the last two. */
const isLoopback = within(['127.0.0.0/8', '::1/128', '0.0.0.0/32', '::/128']);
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

  find(dialled: Dialled, signal: AbortSignal): Destination | Promise<Destination> {
    const { host, port, address = host } = dialled;
    const known = this.watches.peek(formatHostPort({ host: address, port }));
    if (known && !(known instanceof XdsError)) return known.isOutside ? 'outside' : known;
    if (!isIP(address)) return this.byName(dialled, signal);
    return this.isLocal(address) ? 'outside' : this.byAddresses([address], port, signal);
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
    if (addresses.length > 0) return this.byAddresses(addresses, port, signal);
    if (named) throw named;
    const completed = await this.search(host, port, signal);
    // With no address to connect to, the application meets the failure of its own look-up.
    return !completed || completed instanceof XdsError ? 'outside' : completed;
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
    port: number,
    signal: AbortSignal,
  ): Promise<Destination> {
    const remote = addresses.filter(address => !this.isLocal(address));
    const asked = remote.slice(0, remote.length > MAX_ADDRESSES ? 1 : undefined);
    if (asked.length > 1) setMaxListeners(2 * MAX_ADDRESSES, signal);
    const answers = await Promise.all(
      asked.map(address =>
        this.watches.answer(nameOf(address, port), signal).catch((error: XdsError) => error),
      ),
    );
    const [first] = answers;
    if (first instanceof XdsError) throw first;
    const outside = answers.filter(found => !(found instanceof XdsError) && found.isOutside);
    return !first || outside.length === remote.length ? 'outside' : first;
  }

  private isServiceName(host: string): boolean {
    return host.endsWith(this.domain) && SERVICE.test(host.slice(0, -this.domain.length));
  }

  /** A cluster's own networks come first, since one on a single machine may be on loopback. */
  private isLocal(address: string): boolean {
    return isLoopback(address) && !this.isInCluster(address);
  }
}

/** The controllers know an IPv4 address only as such, and no address has a zone. */
function nameOf(address: string, port: number): string {
  if (isIPv4(address)) return `${address}:${port}`;
  const bits = addressBits(address);
  const octets = bits.startsWith('v4') ? bits.slice(2).match(/.{8}/g) : null;
  const host = octets?.map(octet => parseInt(octet, 2)).join('.') ?? address.replace(/%.*/s, '');
  return canonicalName({ authority: '', name: formatHostPort({ host, port }) });
}

/** The destination controller is a Service too. If the guess is wrong, names only go by DNS. */
function clusterDomainOf({ controllers }: LinkerdConfig): string {
  const { host = '' } = parseHostPort(controllers.destination?.address ?? '') ?? {};
  return /\.svc\.(.+?)\.?$/.exec(host.toLowerCase())?.[1] ?? 'cluster.local';
}

function namespaceOf({ contextToken }: LinkerdConfig): string | undefined {
  return /"ns"\s*:\s*"([a-z\d-]+)"/.exec(contextToken)?.[1];
}
