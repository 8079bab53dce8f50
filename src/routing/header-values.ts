// Envoy's `%COMMAND%` operators in the values of added headers.
import { hostname } from 'node:os';
import type { ValuePart } from '../resources/model/http';
import type { EditPlan } from './edit-plan';
import type { RouteRequest } from './request';

/** What the operators read of a request. */
export interface DescribedRequest extends Pick<RouteRequest, 'peer' | 'clientAddress'> {
  /** In Envoy's spelling. Unset is `HTTP/2`, as for a gRPC call. */
  readonly protocol?: string;
  firstHeader(name: string): string | undefined;
}

/** What is known of a request so far. */
export interface Facts {
  readonly request: DescribedRequest;
  readonly plan: EditPlan;
  readonly cluster: string;
  /** That of the endpoint that answered. */
  readonly address?: string | undefined;
  readonly status?: number;
  readonly response?: { all(name: string): readonly string[] };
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
  const { request, plan, response, status } = facts;
  const { peer } = request;
  const client = request.clientAddress ?? peer?.remoteAddress;
  // An address from `x-forwarded-for` has no port.
  const clientPort = peer && (client === peer.remoteAddress ? peer.remotePort : 0);
  switch (command) {
    case 'REQ':
      return either(argument, name => request.firstHeader(name));
    case 'RESP':
      return either(argument, name => (name === ':status' ? status : response?.all(name)[0]));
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
      return facts.address;
    case 'UPSTREAM_CLUSTER':
      return bytesOf(facts.cluster);
    case 'PROTOCOL':
      return request.protocol ?? 'HTTP/2';
    case 'HOSTNAME':
      return (ownHostname ??= bytesOf(hostname()));
    case 'ROUTE_NAME':
      return bytesOf(plan.route.name);
    case 'VIRTUAL_HOST_NAME':
      return bytesOf(plan.table.virtualHost.name);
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
