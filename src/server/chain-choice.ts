import type { ChainMatch, FilterChain, SocketListener } from '../resources/model/listener';
import type { Ends } from '../routing/peer';
import { bitsOf } from '../util/ip-bits';

const NO_MATCH = -1;

/** A range of no bits still names a family, and so beats having no range. */
function rangeScore(ranges: readonly string[], bits: string): number {
  if (ranges.length === 0) return 0;
  return ranges.reduce(
    (best, range) => (bits.startsWith(range) ? Math.max(best, range.length) : best),
    NO_MATCH,
  );
}

/**
 * Each criterion in turn keeps only the chains that it fits best. As in Envoy, a chain that loses
 * one is not tried again when the winners fail a later one (gRFC A36).
 */
export function chooseChain(listener: SocketListener, ends: Ends): FilterChain | undefined {
  const { remoteAddress: remote, remotePort, localAddress: local, localPort } = ends;
  const [source, destination] = [bitsOf(remote), bitsOf(local)];
  const isLocal = remote === local || remote === '::1' || remote.startsWith('127.');
  const type = isLocal ? 'local' : 'external';
  const criteria: ((match: ChainMatch) => number)[] = [
    ({ destinationPort: port }) => (port === undefined ? 0 : port === localPort ? 1 : NO_MATCH),
    match => rangeScore(match.destinations, destination),
    match => Number(match.rawBuffer),
    match => rangeScore(match.directSources, source),
    ({ sourceType }) => (sourceType === 'any' ? 0 : sourceType === type ? 1 : NO_MATCH),
    match => rangeScore(match.sources, source),
    ({ sourcePorts: ports }) =>
      ports.length === 0 ? 0 : ports.includes(remotePort) ? 1 : NO_MATCH,
  ];
  let { chains } = listener;
  for (const criterion of criteria) {
    const scores = chains.map(({ match }) => (match ? criterion(match) : NO_MATCH));
    const best = scores.reduce((a, b) => Math.max(a, b), 0);
    chains = chains.filter((_, index) => scores[index] === best);
  }
  return chains[0] ?? listener.defaultChain;
}
