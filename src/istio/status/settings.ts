// The two variables by which Istio's injector tells the agent of the application's probes and metrics.
import { validateHeaderName, validateHeaderValue } from 'node:http';
import { isObject } from '../../util/collections';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Pod } from '../pod';

export interface HttpGet {
  readonly port: number;
  readonly path: string;
  /** Their names are in lower case. */
  readonly headers: Readonly<Record<string, string>>;
}

export type AppProbe = { readonly port: number; readonly timeoutMs: number } & (
  | ({ readonly kind: 'http'; readonly isSecure: boolean } & HttpGet)
  | { readonly kind: 'tcp' }
  | { readonly kind: 'grpc'; readonly service: string }
);

export interface StatusPorts {
  readonly stats: number;
  readonly ready: number;
}

/** What the status ports need to know of their pod. */
export type StatusPod = Pick<Pod, 'name' | 'namespace' | 'ip' | 'env'>;

export interface StatusSettings {
  readonly ports: StatusPorts;
  readonly podIp: string;
  /** Pods on the host's network share their loopback, and must not count one another's requests. */
  readonly podName: string;
  /** By their paths on the status port. */
  readonly probes: ReadonlyMap<string, AppProbe>;
  readonly scrapes: readonly HttpGet[];
}

const PROBE_PATH = /^\/app-health\/[^/]+\/(livez|readyz|startupz)$/;
/** The kubelet's own default is a second, and it gives up first. This only frees the connection. */
const PROBE_TIMEOUT_SECONDS = 10;
const TEXT_FORMAT = { accept: 'text/plain;version=0.0.4' };

/** Throws an XdsError that names the variable at fault. */
export function readStatusSettings(pod: StatusPod, ports: StatusPorts): StatusSettings {
  const own = [ports.stats, ports.ready];
  const probes = readVariable(pod, 'ISTIO_KUBE_APP_PROBERS', json =>
    Object.entries(json).map(([path, probe]) => [path, readProbe(path, probe, own)] as const),
  );
  return {
    ports,
    podIp: pod.ip,
    podName: encodeURI(`${pod.namespace}/${pod.name}`),
    probes: new Map(probes),
    scrapes: readVariable(pod, 'ISTIO_PROMETHEUS_ANNOTATIONS', json => readScrapes(json, own)),
  };
}

function readVariable<T>(
  pod: StatusPod,
  name: string,
  read: (json: Record<string, unknown>) => T[],
): T[] {
  const text = pod.env[name]?.trim();
  if (!text) return [];
  let json: unknown;
  try {
    json = JSON.parse(text);
  } catch {
    // The parser's own message would quote the text, which may have a header's secret.
  }
  try {
    if (!isObject(json)) throw new Error('it must be a JSON object');
    return read(json);
  } catch (error) {
    throw new XdsError('BOOTSTRAP_INVALID', `${name} is unusable: ${messageOf(error)}`);
  }
}

function readProbe(path: string, probe: unknown, own: readonly number[]): AppProbe {
  const where = quote(path);
  if (!PROBE_PATH.test(path)) {
    throw new Error(`${where} is not /app-health/<container>/ and livez, readyz or startupz`);
  }
  const { httpGet, tcpSocket, grpc, timeoutSeconds } = isObject(probe) ? probe : {};
  const [action, other] = [httpGet, tcpSocket, grpc].filter(isObject);
  if (!action || other) throw new Error(`${where} must have one of httpGet, tcpSocket and grpc`);
  const seconds = timeoutSeconds || PROBE_TIMEOUT_SECONDS;
  if (typeof seconds !== 'number' || !Number.isInteger(seconds) || seconds < 0 || seconds > 3600) {
    throw new Error(`the timeoutSeconds of ${where} must be a whole number up to 3600`);
  }
  const common = { port: readPort(action.port, where, own), timeoutMs: seconds * 1000 };
  if (action === tcpSocket) return { kind: 'tcp', ...common };
  if (action === grpc) {
    return {
      kind: 'grpc',
      ...common,
      service: typeof action.service === 'string' ? action.service : '',
    };
  }
  const headers: Record<string, string> = {};
  const listed = (action.httpHeaders ?? []) as { name: string; value: string }[];
  if (!Array.isArray(listed) || !listed.every(isObject)) {
    throw new Error(`the httpHeaders of ${where} must be a list of names and values`);
  }
  for (const { name, value } of listed) {
    validateHeaderName(name);
    validateHeaderValue(name, value);
    const earlier = headers[name.toLowerCase()];
    headers[name.toLowerCase()] = typeof earlier === 'string' ? `${earlier}, ${value}` : value;
  }
  const isSecure = action.scheme === 'HTTPS';
  return { kind: 'http', ...common, path: readPath(action.path, '/', where), headers, isSecure };
}

function readScrapes(json: Record<string, unknown>, own: readonly number[]): HttpGet[] {
  if (String(json.scrape) === 'false') return [];
  const targets: unknown[] =
    Array.isArray(json.targets) && json.targets.length > 0 ? json.targets : [json];
  return targets.map(target => {
    const { port, path } = isObject(target) ? target : {};
    return {
      port: readPort(port || 80, 'a target', own),
      path: readPath(path, '/metrics', 'a target'),
      headers: TEXT_FORMAT,
    };
  });
}

function readPort(value: unknown, owner: string, own: readonly number[]): number {
  const port = ['number', 'string'].includes(typeof value) ? Number(value) : NaN;
  if (!Number.isInteger(port) || port < 1 || port > 65535) {
    throw new Error(`the port of ${owner} must be a number from 1 to 65535, and not a name`);
  }
  if (own.includes(port))
    throw new Error(`the port of ${owner} is ${port}, which would call itself`);
  return port;
}

function readPath(value: unknown, usual: string, owner: string): string {
  const path = value || usual;
  if (typeof path !== 'string') throw new Error(`the path of ${owner} must be a string`);
  return path.replace(/^(?!\/)/, '/').replace(/[^!-~]+/g, encodeURIComponent);
}
