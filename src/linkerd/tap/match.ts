// An ObserveRequest, checked and turned into a predicate.
import { addressBits } from '../../routing/address-bits';
import { messageOf } from '../../util/errors';
import { io } from '../../wire/generated/linkerd-tap';
import { MessageReader } from '../../wire/runtime';
import type { TapPeer, TapRequest } from './registry';

type Match = io.linkerd.proxy.tap.ObserveRequest.Match;
type Tcp = io.linkerd.proxy.tap.ObserveRequest.Match.Tcp;
type Http = io.linkerd.proxy.tap.ObserveRequest.Match.Http;
type Test<T> = (subject: T) => boolean;

/** Every request pays for the whole match, so its size is limited. */
const MAX_TERMS = 1000;
const MAX_DEPTH = 32;

export interface TapQuery {
  readonly matches: Test<TapRequest>;
  /** How many requests to follow. */
  readonly limit: number;
  readonly withHeaders: boolean;
}

/** Throws an error that names the field at fault. */
export function parseQuery(bytes: Buffer): TapQuery {
  const reader = new MessageReader(bytes);
  let message;
  try {
    message = io.linkerd.proxy.tap.ObserveRequest.decode(reader);
  } catch (cause) {
    throw new Error(`The request cannot be decoded: ${messageOf(cause)}`, { cause });
  }
  const unsafe = reader.unread?.find(({ problem }) => problem);
  if (unsafe) refuse(unsafe.path, unsafe.problem ?? '');
  if (message.limit === 0) refuse('limit', 'must be above zero');
  return {
    matches: compile(message.match, 'match', 1, { terms: 0 }),
    limit: message.limit,
    withHeaders: Boolean(message.extract?.http?.headers),
  };
}

function refuse(path: string, problem: string): never {
  throw new Error(`${path} ${problem}`);
}

function compile(
  match: Match | null | undefined,
  path: string,
  depth: number,
  size: { terms: number },
): Test<TapRequest> {
  if (depth > MAX_DEPTH) refuse('match', `is nested over the limit of ${MAX_DEPTH}`);
  if (++size.terms > MAX_TERMS) refuse('match', `has over the limit of ${MAX_TERMS} terms`);
  const { all, any, not, source, destination, http, destinationLabel, routeLabel } = match ?? {};
  const list = all ?? any;
  if (list) {
    // Linkerd's proxy passes over a list's empty members.
    const tests = list.matches.flatMap((each, i) =>
      each.match ? compile(each, `${path}.${match?.match}.matches[${i}]`, depth + 1, size) : [],
    );
    if (all) return request => tests.every(test => test(request));
    return request => tests.some(test => test(request));
  }
  if (not) {
    const test = compile(not, `${path}.not`, depth + 1, size);
    return request => !test(request);
  }
  const side = source ? 'source' : 'destination';
  const tcp = source ?? destination;
  if (tcp) {
    const test = compileTcp(tcp, `${path}.${side}`);
    return request => test(request[side]);
  }
  const label = destinationLabel ?? routeLabel;
  if (label) {
    const { key, value } = label;
    const field = routeLabel ? 'route_label' : 'destination_label';
    if (!key || !value) refuse(`${path}.${field}`, 'needs a key and a value');
    return request =>
      (routeLabel ? request.routeLabels : request.destination.labels)[key] === value;
  }
  return http ? compileHttp(http, `${path}.http`) : refuse(path, 'is required');
}

function compileTcp({ ports, netmask }: Tcp, path: string): Test<TapPeer> {
  if (ports) {
    const min = ports.min || ports.max;
    const max = ports.max || ports.min;
    if (min === 0 || Math.max(min, max) > 65535) refuse(`${path}.ports`, 'must be from 1 to 65535');
    return ({ port = 0 }) => port >= min && port <= max;
  }
  if (!netmask) refuse(path, 'needs ports or a netmask');
  const bits = bitsFromWire(netmask.ip ?? {});
  if (!bits) refuse(`${path}.netmask.ip`, 'is required');
  const width = bits.length - 2;
  if (netmask.mask === 0 || netmask.mask > width) {
    refuse(`${path}.netmask.mask`, `must be from 1 to ${width}`);
  }
  const prefix = bits.slice(0, netmask.mask + 2);
  return ({ ip = '' }) => addressBits(ip).startsWith(prefix);
}

function compileHttp(http: Http, path: string): Test<TapRequest> {
  const { Scheme, HttpMethod } = io.linkerd.proxy.http_types;
  const field = http.match ?? refuse(path, 'needs a scheme, a method, an authority or a path');
  if (field === 'authority' || field === 'path') {
    const { exact, prefix, match } = http[field] ?? {};
    if (!match) refuse(`${path}.${field}`, 'needs exact or prefix');
    if (match === 'exact') return request => request[field] === exact;
    return request => request[field].startsWith(prefix ?? '');
  }
  const { type, registered, unregistered } = http[field] ?? {};
  const names = field === 'scheme' ? Scheme.Registered : HttpMethod.Registered;
  const name = type === 'registered' ? names[registered ?? 0] : unregistered;
  if (!name) refuse(`${path}.${field}`, 'is missing or unknown');
  const wanted = field === 'scheme' ? name.toLowerCase() : name;
  return request => request[field] === wanted;
}

/** An address as `addressBits` writes it, or an empty string if it is unset. */
function bitsFromWire({ ipv4, ipv6 }: io.linkerd.proxy.net.IPAddress.$Properties): string {
  const bits = (value: number | bigint, width: number): string =>
    value.toString(2).padStart(width, '0');
  if (ipv6) return `v6${bits(ipv6.first ?? 0n, 64)}${bits(ipv6.last ?? 0n, 64)}`;
  return typeof ipv4 === 'number' ? `v4${bits(ipv4, 32)}` : '';
}
