// Envoy's `%COMMAND%` operators in the values of added headers.
import { hostname } from 'node:os';
import type { ValuePart } from '../resources/model/http';
import type { Stream, StreamRequest } from './stream';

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
