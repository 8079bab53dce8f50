// Which of a Listener's filter chains takes a connection.
import type {
  ChainMatch,
  ConnectionEnds,
  FilterChain,
  Inspected,
  ListenerFilter,
  PortPredicate,
  SocketListener,
} from '../model/listener';
import { bitsOf } from '../../util/ip-bits';

type Value = string | number;

/** What a connection offers a criterion, best first. `lengths` are those of its values, longest first. */
type Offer = (lengths: readonly number[]) => readonly Value[];

/** They are in Envoy's order. A chain that has no value for one fits any connection, though worst. */
const CRITERIA: readonly ((match: ChainMatch) => readonly Value[])[] = [
  ({ destinationPort: port }) => (port === undefined ? [] : [port]),
  match => match.destinations,
  match => match.serverNames,
  ({ transportProtocol: protocol }) => (protocol ? [protocol] : []),
  match => match.applicationProtocols,
  match => match.directSources,
  ({ sourceType: type }) => (type === 'any' ? [] : [type]),
  match => match.sources,
  match => match.sourcePorts,
];

/** The chains that the criteria so far have left. It is divided by the next when that is first needed. */
class Branch {
  private next: Map<Value | undefined, Branch> | undefined;
  private lengths: readonly number[] = [];

  constructor(readonly chains: FilterChain[] = []) {}

  follow(depth: number, offer: Offer): Branch | undefined {
    const next = (this.next ??= this.divide(depth));
    return next.get(offer(this.lengths).find(value => next.has(value)));
  }

  private divide(depth: number): Map<Value | undefined, Branch> {
    const next = new Map<Value | undefined, Branch>();
    for (const chain of this.chains) {
      const values = chain.match && CRITERIA[depth]?.(chain.match);
      for (const value of values?.length === 0 ? [undefined] : (values ?? [])) {
        if (!next.has(value)) next.set(value, new Branch());
        next.get(value)?.chains.push(chain);
      }
    }
    const lengths = [...next.keys()].flatMap(key => (typeof key === 'string' ? key.length : []));
    this.lengths = [...new Set(lengths)].sort((a, b) => b - a);
    return next;
  }
}

const roots = new WeakMap<SocketListener, Branch>();

/** A range of no bits still names a family, and so beats having no range. */
const rangesOf =
  (address: string): Offer =>
  lengths => {
    const bits = lengths.length > 0 ? bitsOf(address) : '';
    return lengths.map(length => bits.slice(0, length));
  };

/** The name itself beats every wildcard, which begins with a dot, and a longer one beats a shorter. */
const patternsOf =
  (name: string): Offer =>
  lengths =>
    lengths
      .filter(length => length <= name.length)
      .map(length => name.slice(name.length - length))
      .filter(pattern => pattern.startsWith('.') !== (pattern === name));

/**
 * Each criterion in turn keeps only the chains that it fits best. As in Envoy, a chain that loses
 * one is not tried again when the winners fail a later one (gRFC A36).
 */
export function chooseChain(
  listener: SocketListener,
  ends: ConnectionEnds,
  inspected: Inspected,
): FilterChain | undefined {
  const { remoteAddress: remote, localAddress: local } = ends;
  // To gRPC all of 127.0.0.0/8 is loopback, and to Envoy just one address of it.
  const isLoopback = listener.isGrpc ? remote.startsWith('127.') : remote === '127.0.0.1';
  const isLocal = isLoopback || remote === '::1' || remote === local;
  if (listener.matcher) {
    const name = listener.matcher(ends, inspected, isLocal);
    return listener.chains.find(chain => chain.name === name) ?? listener.defaultChain;
  }
  const offers: Offer[] = [
    () => [ends.localPort],
    rangesOf(local),
    patternsOf(inspected.serverName),
    () => [inspected.transportProtocol],
    () => inspected.applicationProtocols,
    rangesOf(ends.directAddress || remote),
    () => [isLocal ? 'local' : 'external'],
    rangesOf(remote),
    () => [ends.remotePort],
  ];
  let branch = roots.get(listener);
  if (!branch) roots.set(listener, (branch = new Branch([...listener.chains])));
  for (const [depth, offer] of offers.entries()) branch = branch?.follow(depth, offer);
  return branch?.chains[0] ?? listener.defaultChain;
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

export const UNINSPECTED: Inspected = {
  serverName: '',
  transportProtocol: 'raw_buffer',
  applicationProtocols: [],
};

/** The listener filters that run for connections to `port`. */
export function listenerFiltersFor({ inspection }: SocketListener, port: number): ListenerFilter[] {
  return (
    inspection?.filters.filter(({ disabledFor }) => !disabledFor || !holds(disabledFor, port)) ?? []
  );
}

function holds(predicate: PortPredicate, port: number): boolean {
  if (predicate.kind === 'range') return port >= predicate.start && port < predicate.end;
  const test = (each: PortPredicate): boolean => holds(each, port);
  if (predicate.kind === 'all') return predicate.of.every(test);
  return predicate.of.some(test) === (predicate.kind === 'any');
}
