// The `XDS_MESH_*` variables, and under Istio the pod's annotations, which say what stays outside
// the mesh and how long traffic waits.
import { isIP, isIPv6 } from 'node:net';
import { ROOT_VARIABLE } from '../istio/mounts';
import type { StatusPorts } from '../istio/status/settings';
import type { Strings } from '../istio/pod';
import { addressBits, rangeBits } from '../routing/address-bits';
import { MAX_TIMEOUT_MS } from '../util/clock';
import { messageOf, XdsError } from '../util/errors';
import { hostMatcher } from '../util/host-patterns';
import { didYouMean, nearest } from '../util/spelling';
import { quote } from '../util/text';

const VARIABLES = [
  'XDS_MESH_EXCLUDE_INBOUND_PORTS',
  'XDS_MESH_EXCLUDE_OUTBOUND_PORTS',
  'XDS_MESH_EXCLUDE_HOSTS',
  'XDS_MESH_INCLUDE_HOSTS',
  'XDS_MESH_WAIT_MS',
  'XDS_MESH_SKIP_FILTERS',
  'XDS_MESH_STATUS_PORTS',
  ROOT_VARIABLE,
] as const;
const WAIT_MS = 30_000;
const TRAFFIC = 'traffic.sidecar.istio.io';

type Variable = (typeof VARIABLES)[number];
type PortTest = (port: number) => boolean;
/** `host` is a name in lower case, or an IP address with no brackets. A lookup has port 0. */
type HostTest = (host: string, port: number) => boolean;

export interface Settings {
  readonly inbound: {
    /** How long a caller waits for the port's first configuration. */
    readonly waitMs: number;
    readonly isExcluded: (port: number) => boolean;
  };
  readonly outbound: {
    /** How long a connection waits for the configuration that says where it goes. */
    readonly waitMs: number;
    readonly isExcluded: HostTest;
    /** If it is set, only these hosts are in the mesh, and each is asked for by its name. */
    readonly isIncluded?: HostTest;
    /** It is set if the pod's annotations keep some addresses outside, whatever name has led to one. */
    readonly isUncaptured?: HostTest | undefined;
  };
  readonly skipFilters: readonly string[];
  /** Istio's ports for metrics and for readiness, unless they are turned off. */
  readonly statusPorts: StatusPorts | undefined;
}

/** Throws an XdsError that names the variable or annotation at fault. */
export function readSettings(annotations: Strings = {}, statsPort = 15020): Settings {
  checkSpelling();
  const capture = readCapture(annotations);
  const isExcludedInbound = readPorts('XDS_MESH_EXCLUDE_INBOUND_PORTS');
  const waitMs = readWait('XDS_MESH_WAIT_MS');
  const isExcludedPort = readPorts('XDS_MESH_EXCLUDE_OUTBOUND_PORTS');
  const isExcludedHost = readHosts('XDS_MESH_EXCLUDE_HOSTS');
  const included = readList('XDS_MESH_INCLUDE_HOSTS');
  const isIncluded = readHosts('XDS_MESH_INCLUDE_HOSTS', included);
  const withoutPorts = included.map(item => (isIP(item) ? item : item.replace(/:\d+$/, '')));
  const isIncludedOnAnyPort = readHosts('XDS_MESH_INCLUDE_HOSTS', withoutPorts);
  return {
    inbound: { waitMs, isExcluded: port => isExcludedInbound(port) || !capture.takesInbound(port) },
    outbound: {
      waitMs,
      isExcluded: (host, port) =>
        isExcludedPort(port) || capture.skipsOutbound(port) || isExcludedHost(host, port),
      isUncaptured: capture.skipsAddress,
      isIncluded:
        included.length > 0
          ? (host, port) => (port ? isIncluded : isIncludedOnAnyPort)(host, port)
          : undefined,
    },
    skipFilters: readList('XDS_MESH_SKIP_FILTERS'),
    statusPorts: readStatusPorts('XDS_MESH_STATUS_PORTS', statsPort),
  };
}

/** Reads the annotations by which Istio's redirection to a sidecar leaves traffic alone. */
function readCapture(annotations: Strings) {
  const listOf = (name: string, unset = ''): [origin: string, items: string[]] => [
    `the annotation ${TRAFFIC}/${name}`,
    splitList(annotations[`${TRAFFIC}/${name}`] ?? unset),
  ];
  const isAll = ([, items]: ReturnType<typeof listOf>): boolean => items.join() === '*';
  const inbound = listOf('includeInboundPorts', '*');
  const skipsInbound = portTest(...listOf('excludeInboundPorts'));
  const takesPort = portTest(...listOf('includeOutboundPorts'));
  const included = listOf('includeOutboundIPRanges', '*');
  const excluded = listOf('excludeOutboundIPRanges');
  const isIncluded = isAll(included) ? () => true : rangeTest(...included);
  const isExcluded = rangeTest(...excluded);
  const skipsAddress: HostTest = (address, port) =>
    isExcluded(address) || !(isIncluded(address) || takesPort(port));
  return {
    // As in Istio, a list of inbound ports is not narrowed by the exclusions.
    takesInbound: isAll(inbound) ? (port: number) => !skipsInbound(port) : portTest(...inbound),
    skipsOutbound: portTest(...listOf('excludeOutboundPorts')),
    skipsAddress: isAll(included) && excluded[1].length === 0 ? undefined : skipsAddress,
  };
}

/** An application may have variables of its own with our prefix, so only a near miss is refused. */
function checkSpelling(): void {
  for (const name of Object.keys(process.env)) {
    const meant = name.startsWith('XDS_MESH_') ? nearest(name, VARIABLES) : undefined;
    if (meant?.isSlip && meant.name !== name) {
      throw invalid(`${quote(name)} is not a variable of xds-mesh${didYouMean(meant.name)}`);
    }
  }
}

function readList(variable: Variable): string[] {
  return splitList(process.env[variable] ?? '');
}

function splitList(text: string): string[] {
  return text.split(/[\s,]+/).filter(Boolean);
}

function readWait(variable: Variable): number {
  const text = process.env[variable]?.trim();
  if (!text) return WAIT_MS;
  if (/^[1-9]\d*$/.test(text) && Number(text) <= MAX_TIMEOUT_MS) return Number(text);
  const wanted = `a whole number of milliseconds from 1 to ${MAX_TIMEOUT_MS}`;
  throw invalid(`${variable} is ${quote(text)}, which is not ${wanted}`);
}

function readPorts(variable: Variable): PortTest {
  return portTest(variable, readList(variable));
}

function portTest(origin: string, items: readonly string[]): PortTest {
  const ranges = items.map(item => {
    const [, first, last = first] = /^(\d+)(?:-(\d+))?$/.exec(item) ?? [];
    const [low, high] = [Number(first), Number(last)];
    if (low >= 1 && low <= high && high <= 65535) return { low, high };
    const wanted = 'a port from 1 to 65535, or a range like 9000-9099';
    throw invalid(`${origin} has ${quote(item)}, which is not ${wanted}`);
  });
  return port => ranges.some(({ low, high }) => port >= low && port <= high);
}

function readStatusPorts(variable: Variable, statsPort: number): StatusPorts | undefined {
  const items = readList(variable);
  if (items.join() === 'off') return undefined;
  if (items.length === 0) return { stats: statsPort, ready: 15021 };
  const [stats = 0, ready = 0] = items.map(item => (/^\d+$/.test(item) ? Number(item) : 0));
  const isValid = [stats, ready].every(port => port >= 1 && port <= 65535);
  if (isValid && stats !== ready && items.length === 2) return { stats, ready };
  throw invalid(
    `${variable} is ${quote(items.join())}, which is not "off" or two ports like 15020,15021`,
  );
}

function readHosts(variable: Variable, items = readList(variable)): HostTest {
  if (items.length === 0) return () => false;
  const isRange = (item: string): boolean => item.includes('/') || isIP(item) !== 0;
  const isInRange = rangeTest(variable, items.filter(isRange));
  const patterns = items.filter(item => !isRange(item));
  let matches: (host: string) => boolean;
  try {
    matches = hostMatcher(patterns, variable);
  } catch (error) {
    throw invalid(messageOf(error));
  }
  return (host, port) => {
    if (isInRange(host)) return true;
    const name = isIPv6(host) ? `[${host}]` : host.replace(/\.$/, '');
    return matches(port === 80 ? name : `${name}:${port}`);
  };
}

function rangeTest(origin: string, items: readonly string[]): (host: string) => boolean {
  const ranges = items.map(item => readRange(origin, item));
  return host => {
    const bits = ranges.length > 0 ? addressBits(host) : '';
    return ranges.some(range => bits.startsWith(range));
  };
}

/** An address alone is a range of one. */
function readRange(origin: string, item: string): string {
  const [, address = '', length] = /^(.*)\/(\d+)$/.exec(item) ?? [];
  const bits = length ? rangeBits(address, Number(length)) : addressBits(item);
  if (bits) return bits;
  throw invalid(`${origin} has ${quote(item)}, which is not a range like 10.0.0.0/8`);
}

function invalid(problem: string): XdsError {
  return new XdsError('BOOTSTRAP_INVALID', problem);
}
