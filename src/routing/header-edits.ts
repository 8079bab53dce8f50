import { hostname } from 'node:os';
import { matchesString } from '../resources/matchers';
import type { HeaderEdits, ValuePart } from '../resources/model/http';
import type { RoutePlan } from './route-plan';
import type { Stream, StreamRequest, StreamResponse } from './stream';

/** The headers of a request or a response, by their names in lower case. */
export interface EditableHeaders {
  /** Repeated headers are joined with commas. */
  get(name: string): string | undefined;
  all(name: string): readonly string[];
  add(name: string, value: string): void;
  set(name: string, value: string): void;
  remove(name: string): void;
  removeWhere(isUnwanted: (name: string) => boolean): void;
  /** Lists each line, in order. */
  pairs(): [name: string, value: string][];
  /**
   * It is set on a channel, where call credentials may yet add a header that was absent. It asks
   * for an edit that depends on that to be decided again once they have.
   */
  decideLater?(name: string, edit: ConditionalEdit): void;
}

export interface ConditionalEdit {
  readonly action: 'add_if_absent' | 'overwrite_if_present';
  readonly value: string;
}

/** Envoy keeps each of these as one line, and many servers would read only the first of two. */
const SINGLE_LINE = new Set([
  'accept',
  'authorization',
  'content-type',
  'user-agent',
  'via',
  'x-forwarded-for',
  'x-forwarded-host',
  'x-forwarded-port',
  'x-forwarded-proto',
  'x-request-id',
]);

/**
 * Applies each level in turn. Within one, as in Envoy, removals come first, values and conditions
 * see none of the level's own additions, and overwrites come before appends.
 */
export function applyEdits(
  levels: readonly HeaderEdits[],
  headers: EditableHeaders,
  facts: Facts,
): void {
  for (const { remove, removeMatching: matcher, add } of levels) {
    if (matcher) headers.removeWhere(name => isEditable(name) && matchesString(matcher, name));
    for (const name of remove) headers.remove(name);
    const overwrites: [string, string][] = [];
    const appends: [string, string, 'append' | 'add_if_absent'][] = [];
    for (const { name, value: parts, action, keepEmpty } of add) {
      if (action === 'add_if_absent' && headers.get(name) !== undefined) continue;
      const value = evaluate(parts, facts);
      if (value === '' && !keepEmpty) continue;
      if (action === 'append' || action === 'add_if_absent') appends.push([name, value, action]);
      else if (action === 'overwrite' || headers.get(name) !== undefined) {
        overwrites.push([name, value]);
      } else headers.decideLater?.(name, { action, value });
    }
    for (const [name, value] of overwrites) headers.set(name, value);
    for (const [name, value, action] of appends) {
      append(headers, name, value);
      if (action === 'add_if_absent') headers.decideLater?.(name, { action, value });
    }
  }
}

/** Gives a test for the names of the headers that these levels may change. */
export function editedBy(levels: readonly HeaderEdits[]): (name: string) => boolean {
  const names = new Set(levels.flatMap(({ remove, add }) => [...remove, ...add.map(a => a.name)]));
  const matchers = levels.flatMap(level => level.removeMatching ?? []);
  return name =>
    names.has(name) || (isEditable(name) && matchers.some(each => matchesString(each, name)));
}

const isEditable = (name: string): boolean => !name.startsWith(':') && name !== 'host';

/** Applies a route's edits to the response that its request gets. */
export function editResponse(
  route: RoutePlan,
  request: Facts['request'],
  response: StreamResponse,
): void {
  if (route.responseEdits.length === 0) return;
  applyEdits(route.responseEdits, response.headers, { request, route, response });
}

export function append(headers: EditableHeaders, name: string, value: string): void {
  const before = SINGLE_LINE.has(name) ? headers.get(name) : undefined;
  if (before) headers.set(name, `${before},${value}`);
  else headers.add(name, value);
}

// Envoy's `%COMMAND%` operators in the values of added headers.

/** What the operators read of a stream. */
export interface Facts extends Partial<Pick<Stream, 'route' | 'response'>> {
  readonly request: Pick<StreamRequest, 'peer' | 'clientAddress' | 'protocol' | 'firstHeader'>;
}

const NOT_IN_A_HEADER = /[^\t\x20-\x7e\x80-\xff]/g;
const NOT_ASCII = /[\u0080-\uffff]/;
const URI = /^[a-z][a-z\d+.-]*:/i;
let ownHostname: string | undefined;

/** An operator with no value gives nothing. The result is always valid in a header. */
export function evaluate(parts: readonly ValuePart[], facts: Facts): string {
  let value = '';
  for (const part of parts) {
    if (typeof part === 'string') value += part;
    else
      value += String(operate(part.command, part.argument, facts) ?? '').slice(0, part.maxLength);
  }
  return value.replace(NOT_IN_A_HEADER, '');
}

/** Node holds a header as one character for each byte, and configuration is UTF-8. */
function bytesOf(text: string): string {
  return NOT_ASCII.test(text) ? Buffer.from(text).toString('latin1') : text;
}

function operate(command: string, argument: string, facts: Facts): string | number | undefined {
  const { request, route, response } = facts;
  const status = response?.status;
  const { peer } = request;
  const client = request.clientAddress ?? peer?.remoteAddress;
  // An address from `x-forwarded-for` has no port.
  const clientPort = peer && (client === peer.remoteAddress ? peer.remotePort : 0);
  switch (command) {
    case 'REQ':
      return either(argument, name => request.firstHeader(name));
    case 'RESP':
      return either(argument, name =>
        name === ':status' ? status : response?.headers.all(name)[0],
      );
    case 'RESPONSE_CODE':
      return status ?? 0;
    case 'DOWNSTREAM_REMOTE_ADDRESS':
      return withPort(client, clientPort);
    case 'DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT':
      return client;
    case 'DOWNSTREAM_REMOTE_PORT':
      return clientPort;
    case 'DOWNSTREAM_LOCAL_ADDRESS':
      return withPort(peer?.localAddress, peer?.localPort);
    case 'DOWNSTREAM_LOCAL_ADDRESS_WITHOUT_PORT':
      return peer?.localAddress;
    case 'DOWNSTREAM_LOCAL_PORT':
      return peer?.localPort;
    case 'DOWNSTREAM_PEER_URI_SAN':
      return peer?.principals.filter(principal => URI.test(principal)).join();
    case 'UPSTREAM_HOST':
    case 'UPSTREAM_REMOTE_ADDRESS':
      return response?.upstream?.address;
    case 'UPSTREAM_CLUSTER':
      return route && bytesOf(route.cluster);
    case 'PROTOCOL':
      return request.protocol ?? 'HTTP/2';
    case 'HOSTNAME':
      return (ownHostname ??= bytesOf(hostname()));
    case 'ROUTE_NAME':
      return route && bytesOf(route.route.name);
    case 'VIRTUAL_HOST_NAME':
      return route && bytesOf(route.virtualHost.name);
    default:
      return undefined;
  }
}

/** `a?b` names header `a`, or else `b`. */
function either<T>(argument: string, read: (name: string) => T | undefined): T | undefined {
  const [main = '', alternative] = argument.split('?');
  return read(main) ?? (alternative ? read(alternative) : undefined);
}

function withPort(address: string | undefined, port = 0): string | undefined {
  return address && (address.includes(':') ? `[${address}]:${port}` : `${address}:${port}`);
}

/** CGI, and the frameworks that follow it, read `x_user` and `x-user` as one header. */
export function withHyphens(header: string): string {
  return header.includes('_') ? header.replaceAll('_', '-') : header;
}
