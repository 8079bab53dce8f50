import type { ClusterDump } from '../../inspect/dump';

/** Rates are averaged over about this long, or else over the time between two readings. */
const WINDOW_MS = 5000;

/** By cluster, then by address. */
export type Counts = ReadonlyMap<string, ReadonlyMap<string, number>>;

/** Turns the endpoints' request counts into requests a second. */
export class RateMeter {
  private readonly readings: { at: number; counts: Counts }[] = [];

  /** Gives nothing the first time. Clusters that have had no request are left out. */
  *read(clusters: readonly ClusterDump[], at: number): Generator<void, Counts | undefined> {
    const { readings } = this;
    while (readings[1] && at - readings[1].at >= WINDOW_MS) readings.shift();
    const [base] = readings;
    const counts = new Map<string, Map<string, number>>();
    const rates = new Map<string, Map<string, number>>();
    for (const { name, endpoints } of clusters) {
      yield;
      const used = endpoints.filter(({ requests }) => requests);
      if (used.length === 0) continue;
      const now = new Map(used.map(({ address, requests = 0 }) => [address, requests]));
      counts.set(name, now);
      if (!base) continue;
      const before = base.counts.get(name);
      // A count falls when a channel closes and takes its own part with it.
      const rateOf = ([address, count]: [string, number]): [string, number] => [
        address,
        (Math.max(count - (before?.get(address) ?? 0), 0) * 1000) / (at - base.at),
      ];
      rates.set(name, new Map([...now].map(rateOf)));
    }
    readings.push({ at, counts });
    return base && rates;
  }
}

export function sum(values: Iterable<number> = []): number {
  let total = 0;
  for (const value of values) total += value;
  return total;
}
