import { isIP } from 'node:net';
import { formatAddress, type HostPort, isLoopbackIp, splitHostPort } from '../resources/address';
import { parseRoots } from '../resources/tls/pem';
import { messageOf, XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { DefaultPolicy, LinkerdClientOptions, LinkerdSettings } from './options';

export type { DefaultPolicy };
export type ControllerName = 'destination' | 'policy' | 'identity';

export interface ControllerConfig {
  /** It is `host:port`. */
  readonly address: string;
  /** Its TLS identity. Without one it is called in plaintext, which only loopback may use. */
  readonly name: string | undefined;
}

export interface IdentityConfig {
  readonly name: string;
  readonly tokenFile: string;
  /** This is PEM text. */
  readonly trustAnchors: string;
  readonly minRefreshMs: number;
  readonly maxRefreshMs: number;
}

export interface LinkerdConfig {
  /** One that has no address is never contacted. */
  readonly controllers: Readonly<Record<ControllerName, ControllerConfig | undefined>>;
  /** This PEM text is set if any controller has a name, or there is an identity. */
  readonly trustAnchors: string | undefined;
  /** It is set if, and only if, the identity controller is. */
  readonly identity: IdentityConfig | undefined;
  /** The destination API's `context_token`. It may be empty. */
  readonly contextToken: string;
  /** It names us in both policy APIs, and is empty only with no policy controller. */
  readonly workload: string;
  /** After each, a stream is opened afresh. Zero is never. */
  readonly streams: {
    readonly initialTimeoutMs: number;
    readonly idleTimeoutMs: number;
    readonly lifetimeMs: number;
  };
  readonly outbound: {
    /** Each is `ip/prefix`. If there are none, any address may be the cluster's. */
    readonly profileNetworks: readonly string[];
    /** How long a connection may be silent before it is taken for TCP. */
    readonly detectTimeoutMs: number;
    /** How long a destination that nobody dials stays watched. */
    readonly discoveryIdleMs: number;
  };
  readonly inbound: {
    readonly listenAddress: HostPort | undefined;
    readonly defaultPolicy: DefaultPolicy;
    /** Each is `ip/prefix`. */
    readonly clusterNetworks: readonly string[];
  };
  /** It is unset if nobody may tap. */
  readonly tap: { readonly name: string; readonly listenAddress: HostPort } | undefined;
}

const VARIABLES: Readonly<Record<keyof LinkerdSettings, string>> = {
  destinationAddress: 'DESTINATION_SVC_ADDR',
  destinationName: 'DESTINATION_SVC_NAME',
  destinationContext: 'DESTINATION_CONTEXT',
  profileNetworks: 'DESTINATION_PROFILE_NETWORKS',
  policyAddress: 'POLICY_SVC_ADDR',
  policyName: 'POLICY_SVC_NAME',
  policyWorkload: 'POLICY_WORKLOAD',
  clusterNetworks: 'POLICY_CLUSTER_NETWORKS',
  identityAddress: 'IDENTITY_SVC_ADDR',
  identityName: 'IDENTITY_SVC_NAME',
  localName: 'IDENTITY_LOCAL_NAME',
  tokenFile: 'IDENTITY_TOKEN_FILE',
  trustAnchors: 'IDENTITY_TRUST_ANCHORS',
  minRefresh: 'IDENTITY_MIN_REFRESH',
  maxRefresh: 'IDENTITY_MAX_REFRESH',
  streamInitialTimeout: 'CONTROL_STREAM_INITIAL_TIMEOUT',
  streamIdleTimeout: 'CONTROL_STREAM_IDLE_TIMEOUT',
  streamLifetime: 'CONTROL_STREAM_LIFETIME',
  outboundDetectTimeout: 'OUTBOUND_DETECT_TIMEOUT',
  outboundDiscoveryIdleTimeout: 'OUTBOUND_DISCOVERY_IDLE_TIMEOUT',
  inboundListenAddress: 'INBOUND_LISTEN_ADDR',
  inboundDefaultPolicy: 'INBOUND_DEFAULT_POLICY',
  controlListenAddress: 'CONTROL_LISTEN_ADDR',
  tapName: 'TAP_SVC_NAME',
};

const DEFAULT_POLICIES: readonly DefaultPolicy[] = [
  'all-unauthenticated',
  'all-authenticated',
  'cluster-unauthenticated',
  'cluster-authenticated',
  'deny',
  'audit',
];

const UNIT_MS: Readonly<Record<string, number>> = {
  ms: 1,
  s: 1000,
  m: 60_000,
  h: 3_600_000,
  d: 86_400_000,
};

type Read = (option: keyof LinkerdSettings) => Setting;

export function variableOf(option: keyof LinkerdSettings): string {
  return `LINKERD2_PROXY_${VARIABLES[option]}`;
}

/** Options override variables. Throws an XdsError that names the setting at fault. */
export function readConfig(
  options: LinkerdClientOptions,
  env = options.env ?? process.env,
): LinkerdConfig {
  const read: Read = option =>
    new Setting(option, options[option], variableOf(option), env[variableOf(option)]);
  const controllers = {
    destination: readController(read, 'destination'),
    policy: readController(read, 'policy'),
    identity: readController(read, 'identity'),
  };
  if (!Object.values(controllers).some(Boolean)) {
    const problem = `No Linkerd controller has an address: set ${read('destinationAddress').names}`;
    throw new XdsError('BOOTSTRAP_MISSING', problem);
  }
  const workload = read('policyWorkload');
  if (controllers.policy) workload.required('the policy controller has an address');
  const trustAnchors = readTrustAnchors(read('trustAnchors'));
  return {
    controllers,
    trustAnchors,
    identity: controllers.identity && readIdentity(read),
    contextToken: read('destinationContext').token(),
    workload: workload.token(),
    streams: {
      initialTimeoutMs: read('streamInitialTimeout').duration(3000),
      idleTimeoutMs: read('streamIdleTimeout').duration(5 * 60_000),
      lifetimeMs: read('streamLifetime').duration(60 * 60_000),
    },
    outbound: {
      profileNetworks: read('profileNetworks').networks(),
      detectTimeoutMs: read('outboundDetectTimeout').duration(10_000),
      discoveryIdleMs: read('outboundDiscoveryIdleTimeout').duration(5000),
    },
    inbound: readInbound(read),
    tap: readTap(read),
  };
}

function readController(read: Read, kind: ControllerName): ControllerConfig | undefined {
  if (!read(`${kind}Address`).isSet) return undefined;
  const address = read(`${kind}Address`).address();
  const name = read(`${kind}Name`);
  // The token may go in plaintext, and DNS could lead any other name off this machine.
  const isLocal = isLoopbackIp(address.host) || /^localhost\.?$/i.test(address.host);
  if (!isLocal) name.required(`the ${kind} controller is not on loopback`);
  if (name.isSet) read('trustAnchors').required(`the ${kind} controller is reached over TLS`);
  return { address: formatAddress(address.host, address.port), name: name.identity() || undefined };
}

function readTrustAnchors(setting: Setting): string | undefined {
  if (!setting.isSet) return undefined;
  // A YAML block that was indented too far is still the certificate that was meant.
  const text = `${setting.text().replace(/^[ \t]+|\r/gm, '')}\n`;
  try {
    parseRoots({ label: 'must be PEM text, not a path, and', text });
  } catch (error) {
    throw setting.invalid(messageOf(error));
  }
  return text;
}

function readIdentity(read: Read): IdentityConfig {
  const reason = 'the identity controller has an address';
  const minRefreshMs = read('minRefresh').duration(10_000);
  const maxRefreshMs = read('maxRefresh').duration(24 * 3_600_000);
  if (minRefreshMs === 0) throw read('minRefresh').invalid('must be above zero');
  if (minRefreshMs > maxRefreshMs) {
    throw read('minRefresh').invalid(`is longer than ${variableOf('maxRefresh')}`);
  }
  return {
    name: read('localName').required(reason).identity(),
    tokenFile: read('tokenFile').required(reason).text(),
    trustAnchors: readTrustAnchors(read('trustAnchors').required(reason)) ?? '',
    minRefreshMs,
    maxRefreshMs,
  };
}

function readInbound(read: Read): LinkerdConfig['inbound'] {
  const policy = read('inboundDefaultPolicy');
  const wanted = policy.text() || 'all-unauthenticated';
  const defaultPolicy = DEFAULT_POLICIES.find(name => name === wanted);
  if (!defaultPolicy) {
    throw policy.invalid(`is ${quote(wanted)}, not one of ${DEFAULT_POLICIES.join(', ')}`);
  }
  const networks = read('clusterNetworks');
  if (wanted.startsWith('cluster-')) networks.required(`the default policy is ${wanted}`);
  const clusterNetworks = networks.networks();
  const listenAddress = read('inboundListenAddress').listenAddress();
  return { listenAddress, defaultPolicy, clusterNetworks };
}

function readTap(read: Read): LinkerdConfig['tap'] {
  const name = read('tapName').identity();
  if (!name) return undefined;
  read('identityAddress').required('tap is served only over mutual TLS');
  const listenAddress = read('controlListenAddress').listenAddress();
  return { name, listenAddress: listenAddress ?? { host: '0.0.0.0', port: 4190 } };
}

/** One option, or else its variable. Its errors name whichever was used. */
class Setting {
  private readonly value: unknown;
  private readonly origin: string;
  /** Both ways to set it. */
  readonly names: string;

  constructor(option: string, given: unknown, variable: string, text: string | undefined) {
    const value = given ?? text;
    this.value = typeof value === 'string' ? value.trim() || undefined : value;
    this.origin = given == null ? variable : `The option \`${option}\` (${variable})`;
    this.names = `${variable} (or the option \`${option}\`)`;
  }

  get isSet(): boolean {
    return this.value !== undefined;
  }

  invalid(problem: string): XdsError {
    return new XdsError('BOOTSTRAP_INVALID', `${this.origin} ${problem}`);
  }

  /** Throws unless it is set. */
  required(reason: string): this {
    if (this.isSet) return this;
    throw new XdsError('BOOTSTRAP_MISSING', `${this.names} must be set, because ${reason}`);
  }

  /** It is empty if unset. */
  text(): string {
    const { value = '' } = this;
    if (typeof value !== 'string') throw this.invalid('must be a string');
    return value;
  }

  /** Kubernetes leaves `$(NAME)` as it is unless NAME is defined earlier in the list. */
  expanded(): string {
    const text = this.text();
    const [reference] = /\$\(\w+\)/.exec(text) ?? [];
    if (!reference) return text;
    throw this.invalid(`holds ${quote(reference)}: define that variable before this one`);
  }

  /** Text as it is, or an object as JSON. */
  token(): string {
    return typeof this.value === 'object' ? JSON.stringify(this.value) : this.expanded();
  }

  /** Each is `ip/prefix`. */
  networks(): string[] {
    const items: unknown[] = Array.isArray(this.value) ? this.value : this.text().split(',');
    const networks = items.map(item => String(item).trim()).filter(Boolean);
    for (const network of networks) {
      const [, ip = '', prefix] = /^([^/%]+)\/(\d{1,3})$/.exec(network) ?? [];
      if (!isIP(ip) || Number(prefix) > (isIP(ip) === 4 ? 32 : 128)) {
        throw this.invalid(`has ${quote(network)}, which is not a network like 10.0.0.0/8`);
      }
    }
    return networks;
  }

  /** A DNS name in lower case, which is empty if unset. */
  identity(): string {
    const text = this.expanded().toLowerCase();
    if (!text || (text.length <= 253 && /^[\w-]+(\.[\w-]+)*$/.test(text) && !isIP(text)))
      return text;
    const example = 'web.shop.serviceaccount.identity.linkerd.cluster.local';
    throw this.invalid(`is ${quote(text)}, which is not a name like ${example}`);
  }

  /** Returns milliseconds. */
  duration(otherwise: number): number {
    const { value = otherwise } = this;
    if (typeof value === 'number' && value >= 0 && Number.isFinite(value)) return value;
    const text = typeof value === 'number' ? String(value) : this.text();
    const [, count, unit = ''] = /^(\d{1,15})(ms|s|m|h|d)$/.exec(text) ?? [];
    if (count ?? text === '0') return Number(count ?? 0) * (UNIT_MS[unit] ?? 0);
    throw this.invalid(`is ${quote(text)}, not a whole number with a unit: ms, s, m, h or d`);
  }

  /** A name or an IP address, and a port to connect to. */
  address(): HostPort {
    const address = splitHostPort(this.expanded());
    if (address?.port) return address;
    throw this.invalid(`is ${quote(this.text())}, which is not host:port`);
  }

  /** An IP address and a port, which may be 0 for any. */
  listenAddress(): HostPort | undefined {
    if (!this.isSet) return undefined;
    const address = splitHostPort(this.expanded());
    if (address && isIP(address.host)) return address;
    throw this.invalid(`is ${quote(this.text())}, which is not ip:port`);
  }
}
