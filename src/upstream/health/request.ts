// The request of an HTTP or gRPC health check.
import type { IncomingHttpHeaders } from 'node:http';
import { hostname as machineName } from 'node:os';
import type { HeaderAddition, ValuePart } from '../../resources/model/http';
import type { ProbeTarget } from './probe';

export interface Request {
  readonly method: string;
  readonly host: string;
  readonly path: string;
  readonly headers: Readonly<Record<string, string>>;
  readonly body: Uint8Array | undefined;
  /** Once the response's body has this many bytes, no more are read. */
  readonly limit: number;
}

export interface Response {
  readonly status: number;
  readonly headers: IncomingHttpHeaders;
  readonly trailers: IncomingHttpHeaders;
  readonly body: Buffer;
}

/** One connection's worth of HTTP, made again whenever it is lost. */
export interface Client {
  send(request: Request, signal: AbortSignal): Promise<Response>;
  disconnect(): void;
}

/** Servers know a health check by it. */
export const USER_AGENT = 'Envoy/HC';
const AUTHORITY = /^[\w.~:[\]-]+$/;
const UNPRINTABLE = /[^ -~]/g;

/** The cluster's name is the last resort but one: servers refuse a name like `outbound|80||web`. */
export function hostOf(configured: string | undefined, target: ProbeTarget): string {
  const { hostname, cluster, address } = target;
  return (
    hostname ?? configured ?? [cluster, address].find(name => AUTHORITY.test(name)) ?? 'localhost'
  );
}

export function addHeaders(
  headers: Map<string, string>,
  additions: readonly HeaderAddition[],
  target: ProbeTarget,
): Record<string, string> {
  for (const { name, value: parts, action, keepEmpty } of additions) {
    const value = parts.map(part => fill(part, target)).join('');
    const old = headers.get(name);
    const isExcused = action === (old === undefined ? 'overwrite_if_present' : 'add_if_absent');
    if (isExcused || (!value && !keepEmpty)) continue;
    const joins = action === 'append' && old !== undefined;
    headers.set(name, joins ? `${old}${name === 'cookie' ? '; ' : ','}${value}` : value);
  }
  return Object.fromEntries(headers);
}

/** An operator about the caller or the route is empty, since a check has neither. */
function fill(part: ValuePart, target: ProbeTarget): string {
  if (typeof part === 'string') return part;
  switch (part.command) {
    case 'UPSTREAM_HOST':
    case 'UPSTREAM_REMOTE_ADDRESS':
      return target.address.replace(UNPRINTABLE, '_');
    case 'UPSTREAM_CLUSTER':
      return target.cluster.replace(UNPRINTABLE, '_');
    case 'HOSTNAME':
      return machineName().replace(UNPRINTABLE, '_');
    default:
      return '';
  }
}
