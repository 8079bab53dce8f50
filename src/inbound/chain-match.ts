// Which of a Listener's filter chains takes a connection.
import type {
  ChainMatch,
  ConnectionEnds,
  FilterChain,
  Inspected,
  SocketListener,
} from '../resources/model/listener';
import { bitsOf } from '../util/ip-bits';

const NO_MATCH = -1;

/** With no values it is 0, which any match beats. `score` gives zero for a value that does not fit. */
function best<T>(values: readonly T[], score: (value: T) => number): number {
  if (values.length === 0) return 0;
  return values.reduce((most, value) => Math.max(most, score(value) || NO_MATCH), NO_MATCH);
}

/** A range of no bits still names a family, and so beats having no range. */
const rangeScore = (ranges: readonly string[], bits: string): number =>
  best(ranges, range => (bits.startsWith(range) ? range.length : 0));

/** The name itself beats every wildcard, and a longer wildcard beats a shorter one. */
function nameScore(pattern: string, name: string): number {
  if (!pattern.startsWith('.')) return pattern === name ? Infinity : 0;
  return name.length > pattern.length && name.endsWith(pattern) ? pattern.length : 0;
}

/**
 * Each criterion in turn keeps only the chains that it fits best. As in Envoy, a chain that loses
 * one is not tried again when the winners fail a later one (gRFC A36).
 */
export function chooseChain(
  listener: SocketListener,
  ends: ConnectionEnds,
  inspected: Inspected,
): FilterChain | undefined {
  const { serverName, transportProtocol, applicationProtocols: offered } = inspected;
  const { remoteAddress: remote, remotePort, localAddress: local, localPort } = ends;
  const [source, destination] = [bitsOf(remote), bitsOf(local)];
  const direct = ends.directAddress ? bitsOf(ends.directAddress) : source;
  // To gRPC all of 127.0.0.0/8 is loopback, and to Envoy just one address of it.
  const isLoopback = listener.isGrpc ? remote.startsWith('127.') : remote === '127.0.0.1';
  const isLocal = isLoopback || remote === '::1' || remote === local;
  if (listener.matcher) {
    const name = listener.matcher(ends, inspected, isLocal);
    return listener.chains.find(chain => chain.name === name) ?? listener.defaultChain;
  }
  const type = isLocal ? 'local' : 'external';
  const one = <T>(wanted: T, any: T, given: T): number =>
    wanted === any ? 0 : wanted === given ? 1 : NO_MATCH;
  const criteria: ((match: ChainMatch) => number)[] = [
    match => one(match.destinationPort, undefined, localPort),
    match => rangeScore(match.destinations, destination),
    match => best(match.serverNames, pattern => nameScore(pattern, serverName)),
    match => one(match.transportProtocol, '', transportProtocol),
    match =>
      best(match.applicationProtocols, protocol =>
        offered.includes(protocol) ? offered.length - offered.indexOf(protocol) : 0,
      ),
    match => rangeScore(match.directSources, direct),
    match => one(match.sourceType, 'any', type),
    match => rangeScore(match.sources, source),
    match => best(match.sourcePorts, port => Number(port === remotePort)),
  ];
  let { chains } = listener;
  for (const criterion of criteria) {
    const scores = chains.map(({ match }) => (match ? criterion(match) : NO_MATCH));
    const most = scores.reduce((a, b) => Math.max(a, b), 0);
    chains = chains.filter((_, index) => scores[index] === most);
  }
  return chains[0] ?? listener.defaultChain;
}

/** The chains that some connection to `port` could get. */
export function chainsForPort(listener: SocketListener, port: number): readonly FilterChain[] {
  const { chains, defaultChain, inspection, takesRedirected } = listener;
  const forPort = (wanted: number | undefined): FilterChain[] =>
    chains.filter(({ match }) => match && match.destinationPort === wanted);
  const mayNamePort = !takesRedirected && inspection?.filters.some(({ kind }) => kind === 'proxy');
  const own = mayNamePort ? chains.filter(({ match }) => match) : forPort(port);
  return (own.length > 0 ? own : forPort(undefined)).concat(defaultChain ?? []);
}
