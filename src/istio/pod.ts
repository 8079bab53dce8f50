// What a pod says of itself and of its mesh, in the variables and files that Istio's agent is given.
import { existsSync } from 'node:fs';
import { isIP } from 'node:net';
import { resolve } from 'node:path';
import { canonicalHost, parseAddress } from '../resources/address';
import { isObject } from '../util/collections';
import { parseDocument } from '../util/document';
import { messageOf, XdsError } from '../util/errors';
import { quote } from '../util/text';
import { MIB, readTextFile } from '../util/text-file';
import { type Mounts, mountsOf, type Variables } from './mounts';

export type Strings = Readonly<Record<string, string>>;

/** istiod, or its certificate authority if that is elsewhere. */
export interface Server {
  readonly address: string;
  /** The name that its certificate must have. */
  readonly name: string;
  /** It is unset for the system's roots. */
  readonly rootsFile: string | undefined;
  /** For messages: what sets its address. */
  readonly setting: string;
}

export interface Pod {
  readonly name: string;
  readonly namespace: string;
  readonly ip: string;
  readonly serviceAccount: string;
  readonly labels: Strings;
  readonly annotations: Strings;
  /** The process's variables, over those of the ProxyConfig's `proxyMetadata`. */
  readonly env: Variables;
  /** The annotation `proxy.istio.io/config`, over `PROXY_CONFIG`. */
  readonly proxyConfig: Readonly<Record<string, unknown>>;
  readonly mounts: Mounts;
  readonly clusterId: string;
  readonly clusterDomain: string;
  readonly trustDomain: string;
  readonly discovery: Server;
  readonly ca: Server;
  readonly certificate: {
    readonly lifetimeSeconds: number;
    /** The share of its life that is left when it is renewed, give or take `jitter`. */
    readonly graceRatio: number;
    readonly jitter: number;
  };
}

const ISTIOD = 'istiod.istio-system.svc';
export const DEFAULT_ADDRESS = `${ISTIOD}:15012`;
const CONFIG_ANNOTATION = 'proxy.istio.io/config';

/** The field of the pod that each required variable comes from. */
const FIELD_PATHS = {
  POD_NAME: 'metadata.name',
  POD_NAMESPACE: 'metadata.namespace',
  INSTANCE_IP: 'status.podIP',
  SERVICE_ACCOUNT: 'spec.serviceAccountName',
};

export const TOKEN_FIX =
  'mount a projected serviceAccountToken with the audience istio-ca and the path istio-token at /var/run/secrets/tokens';
const ROOTS_FIX = 'mount the ConfigMap istio-ca-root-cert at /var/run/secrets/istio';
const POD_INFO_FIX =
  'mount a downwardAPI volume with the items labels (metadata.labels) and annotations (metadata.annotations) at /etc/istio/pod';

const invalid = (problem: string): XdsError => new XdsError('BOOTSTRAP_INVALID', problem);

/** Throws an XdsError that names the fix, if the pod cannot join the mesh as it is. */
export function readPod(variables: Variables): Pod {
  const mounts = mountsOf(variables);
  checkComplete(variables, mounts);
  const annotations = readDownwardApi(mounts.annotations);
  checkHasNoProxy(annotations);
  const layers = [
    readProxyConfig('PROXY_CONFIG', variables.PROXY_CONFIG),
    readProxyConfig(`the annotation ${CONFIG_ANNOTATION}`, annotations[CONFIG_ANNOTATION]),
  ];
  const proxyConfig = Object.assign({}, ...layers) as Pod['proxyConfig'];
  const inherited = layers.flatMap(({ proxyMetadata }) => Object.entries(proxyMetadata ?? {}));
  const set = [...inherited, ...Object.entries(variables)].filter(([, value]) => value != null);
  const env: Variables = Object.fromEntries(set.map(([name, value]) => [name, String(value)]));
  checkSupported(env, proxyConfig);
  checkHeaders(env);

  const namespace = readName(env, 'POD_NAMESPACE');
  const ip = env.INSTANCE_IP?.trim() ?? '';
  if (!isIP(ip)) throw invalid(`INSTANCE_IP is ${quote(ip)}; ${fixFor('INSTANCE_IP')}`);
  const configured = proxyConfig.discoveryAddress as string | undefined;
  const address = annotations['sidecar.istio.io/discoveryAddress'] || configured;
  const setting = `discoveryAddress in PROXY_CONFIG or the annotation ${CONFIG_ANNOTATION}`;
  const discovery = readServer(address || DEFAULT_ADDRESS, setting, env.ISTIOD_SAN);
  const ca = env.CA_ADDR ? readServer(env.CA_ADDR, 'CA_ADDR') : discovery;
  return {
    name: readName(env, 'POD_NAME'),
    namespace,
    ip: canonicalHost(ip),
    serviceAccount: readName(env, 'SERVICE_ACCOUNT'),
    labels: readDownwardApi(mounts.labels),
    annotations,
    env,
    proxyConfig,
    mounts,
    clusterId: env.ISTIO_META_CLUSTER_ID?.trim() || 'Kubernetes',
    clusterDomain: readClusterDomain(mounts.resolver, namespace),
    trustDomain: env.TRUST_DOMAIN?.trim() || 'cluster.local',
    discovery: { ...discovery, rootsFile: findRoots(env, 'XDS_ROOT_CA', mounts) },
    ca: { ...ca, rootsFile: findRoots(env, 'CA_ROOT_CA', mounts) },
    certificate: {
      lifetimeSeconds: readSeconds(env, 'SECRET_TTL') ?? 24 * 3600,
      graceRatio: readRatio(env, 'SECRET_GRACE_PERIOD_RATIO') ?? 0.5,
      jitter: readRatio(env, 'SECRET_GRACE_PERIOD_RATIO_JITTER') ?? 0.01,
    },
  };
}

function fixFor(variable: keyof typeof FIELD_PATHS): string {
  return `set it from the fieldRef ${FIELD_PATHS[variable]}`;
}

/** Everything that is missing is named at once, since each try costs the operator a rollout. */
function checkComplete(env: Variables, mounts: Mounts): void {
  const needsRoots = !env.XDS_ROOT_CA || !env.CA_ROOT_CA;
  const files = [
    { path: mounts.token, fix: TOKEN_FIX },
    ...(needsRoots ? [{ path: mounts.roots, fix: ROOTS_FIX }] : []),
    { path: existsSync(mounts.labels) ? mounts.annotations : mounts.labels, fix: POD_INFO_FIX },
  ];
  const problems = [
    ...files
      .filter(({ path }) => !existsSync(path))
      .map(({ path, fix }) => `${path} does not exist: ${fix}`),
    ...(Object.keys(FIELD_PATHS) as (keyof typeof FIELD_PATHS)[])
      .filter(variable => !env[variable]?.trim())
      .map(variable => `${variable} is not set: ${fixFor(variable)}`),
  ];
  if (problems.length === 0) return;
  throw new XdsError('BOOTSTRAP_MISSING', `the pod cannot join Istio. ${problems.join('. ')}`);
}

/** A proxy in front of us would end callers' TLS, and would take the mesh's rules a second time. */
function checkHasNoProxy(annotations: Strings): void {
  if (annotations['sidecar.istio.io/status'] !== undefined) {
    throw invalid(
      'the pod was also given an Istio sidecar, as its annotation sidecar.istio.io/status shows: ' +
        'add the label sidecar.istio.io/inject: "false" to its template',
    );
  }
  if (annotations['ambient.istio.io/redirection'] === 'enabled') {
    throw invalid(
      "the pod is also in Istio's ambient mode, as its annotation ambient.istio.io/redirection " +
        'shows: add the label istio.io/dataplane-mode: none to its template',
    );
  }
}

/** With these the agent would get or use its certificate in a way that we cannot. */
function checkSupported(env: Variables, proxyConfig: Pod['proxyConfig']): void {
  const unsupported = {
    FILE_MOUNTED_CERTS: isTrue(env.FILE_MOUNTED_CERTS),
    PROV_CERT: env.PROV_CERT,
    CA_PROVIDER: env.CA_PROVIDER && env.CA_PROVIDER !== 'Citadel',
    COMPLIANCE_POLICY: env.COMPLIANCE_POLICY,
    controlPlaneAuthPolicy: proxyConfig.controlPlaneAuthPolicy === 'NONE',
  };
  const [setting] = Object.entries(unsupported).find(([, isSet]) => isSet) ?? [];
  if (setting) throw invalid(`${setting} is not supported: remove it, or keep this pod's sidecar`);
}

/** A header that cannot be sent would fail every call, and look like a refusal of the token. */
function checkHeaders(env: Variables): void {
  for (const [variable, value = ''] of Object.entries(env)) {
    const name = /^(?:XDS|CA)_HEADER_(.*)/.exec(variable)?.[1];
    if (name === undefined || (/^[\w.-]+$/.test(name) && /^[ -~]*$/.test(value.trim()))) continue;
    throw invalid(`${quote(variable)} has a name or a value that no header can hold`);
  }
}

/** As Go reads a boolean. */
export function isTrue(text: string | undefined): boolean {
  return /^(1|t|true)$/i.test(text ?? '');
}

function readName(env: Variables, variable: keyof typeof FIELD_PATHS): string {
  const name = env[variable]?.trim() ?? '';
  if (/^[a-z\d][a-z\d.-]{0,252}$/.test(name)) return name;
  throw invalid(`${variable} is ${quote(name)}, which is no Kubernetes name; ${fixFor(variable)}`);
}

const ESCAPE = /\\(?:x([\da-f]{2})|u([\da-f]{4})|U(00(?:0[\da-f]|10)[\da-f]{4})|(.))/g;
const CONTROLS: Strings = { a: '\x07', b: '\b', f: '\f', n: '\n', r: '\r', t: '\t', v: '\v' };

function unescape(_: string, x?: string, u?: string, U?: string, other = ''): string {
  const code = x ?? u ?? U;
  return code ? String.fromCodePoint(parseInt(code, 16)) : (CONTROLS[other] ?? other);
}

/** The kubelet writes one `key="value"` on each line, with the value quoted as Go does. */
function readDownwardApi(path: string): Strings {
  let text: string;
  try {
    text = readTextFile(path, 4 * MIB);
  } catch (error) {
    throw invalid(`${path} ${messageOf(error)}: ${POD_INFO_FIX}`);
  }
  const entries = text.split('\n').flatMap((line, index): [string, string][] => {
    if (!line.trim()) return [];
    const [, key, quoted] = /^([^=]+)="(.*)"$/s.exec(line.trim()) ?? [];
    if (key === undefined || quoted === undefined) {
      throw invalid(`line ${index + 1} of ${path} is not key="value": ${POD_INFO_FIX}`);
    }
    return [[key, quoted.replace(ESCAPE, unescape)]];
  });
  return Object.fromEntries(entries);
}

/** Its fields may be spelt as in a .proto file. */
function readProxyConfig(origin: string, text: string | undefined): Record<string, unknown> {
  if (!text?.trim()) return {};
  let document: unknown;
  try {
    document = parseDocument(text) ?? {};
  } catch (error) {
    throw invalid(`${origin} ${messageOf(error)}`);
  }
  if (!isObject(document)) throw invalid(`${origin} must be a ProxyConfig, in JSON or YAML`);
  const camelCase = (key: string): string => key.replace(/_./g, at => at.charAt(1).toUpperCase());
  const config = Object.fromEntries(
    Object.entries(document).map(([key, value]) => [camelCase(key), value]),
  );
  if (typeof (config.discoveryAddress ?? '') !== 'string') {
    throw invalid(`discoveryAddress in ${origin} must be a host and port`);
  }
  if (!isObject(config.proxyMetadata ?? {})) {
    throw invalid(`proxyMetadata in ${origin} must be a map of variables`);
  }
  return config;
}

function readServer(given: string, setting: string, name?: string): Omit<Server, 'rootsFile'> {
  const address = given.trim();
  const port = Number(/^(?:[\w.-]+|\[[\da-f:.]+\]):(\d+)$/i.exec(address)?.[1]);
  const place = port >= 1 && port <= 65535 && parseAddress(address);
  if (!place || !('host' in place)) {
    throw invalid(`${setting} is ${quote(address)}, not a host and port like ${DEFAULT_ADDRESS}`);
  }
  // As in the agent, this is taken for a forwarded port.
  const host = place.host === 'localhost' ? ISTIOD : place.host;
  return { address, setting, name: name?.trim() || host };
}

function findRoots(env: Variables, variable: string, mounts: Mounts): string | undefined {
  const path = env[variable]?.trim();
  if (!path) return mounts.roots;
  if (path === 'SYSTEM') return undefined;
  if (existsSync(path)) return resolve(path);
  throw invalid(`${variable} must be SYSTEM or the path of a file that exists`);
}

/** The injector tells the agent this. The kubelet tells every pod, as its first search domain. */
function readClusterDomain(path: string, namespace: string): string {
  const prefix = `${namespace}.svc.`;
  try {
    const domains = /^search\s(.*)/m.exec(readTextFile(path, MIB))?.[1]?.split(/\s+/);
    const own = domains?.find(domain => domain.startsWith(prefix));
    if (own) return own.slice(prefix.length).replace(/\.$/, '');
  } catch {
    // A pod with no resolver of its own has the default, as it has with the agent.
  }
  return 'cluster.local';
}

/** Reads a duration in Go's format. */
function readSeconds(env: Variables, variable: string): number | undefined {
  const text = env[variable]?.trim();
  if (!text) return undefined;
  const [, h = 0, m = 0, s = 0] = /^(?:([\d.]+)h)?(?:([\d.]+)m)?(?:([\d.]+)s)?$/.exec(text) ?? [];
  const seconds = Math.floor(Number(h) * 3600 + Number(m) * 60 + Number(s));
  if (seconds >= 1 && Number.isSafeInteger(seconds)) return seconds;
  throw invalid(`${variable} is ${quote(text)}, which is not a duration like 24h or 1h30m`);
}

function readRatio(env: Variables, variable: string): number | undefined {
  const text = env[variable]?.trim();
  if (!text) return undefined;
  if (Number(text) >= 0 && Number(text) <= 1) return Number(text);
  throw invalid(`${variable} is ${quote(text)}, which is not a number from 0 to 1`);
}
