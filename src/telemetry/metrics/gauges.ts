// The gauges of gRFC A78. A series that has been seen stays, at zero, so that none goes stale.
import { authorityOf, isXdstp } from '../../resources/xdstp';
import type { Entry } from '../../watchers/store/entry';
import type { Store } from '../../watchers/store/store';
import { CONNECTED, type Definition, EVERY_TARGET, RESOURCES, typeName } from './definitions';
import { Instrument, type Series } from './instrument';

interface Gauge {
  readonly definition: Definition;
  read(stores: readonly Store[]): Iterable<Series>;
}

export function createGauges(): Gauge[] {
  return [gauge(CONNECTED, measureConnections), gauge(RESOURCES, countResources)];
}

function gauge(
  definition: Definition,
  measure: (instrument: Instrument, stores: readonly Store[]) => void,
): Gauge {
  const instrument = new Instrument(definition);
  const read = (stores: readonly Store[]): Iterable<Series> => {
    for (const series of instrument.series) series.sum = 0;
    measure(instrument, stores);
    return instrument.series;
  };
  return { definition, read };
}

/** A server that several stores use works only if it does for each. */
function measureConnections(instrument: Instrument, stores: readonly Store[]): void {
  const failing = new Set<Series>();
  for (const { standing } of stores) {
    if (standing.works === undefined) continue;
    const series = instrument.with(EVERY_TARGET, standing.server);
    if (!standing.works) failing.add(series);
    series.sum = failing.has(series) ? 0 : 1;
  }
}

function countResources(instrument: Instrument, stores: readonly Store[]): void {
  for (const table of stores.flatMap(({ tables }) => [...tables.values()])) {
    const found = new Map<string, Series>();
    for (const entry of table.entries.values()) {
      const authority = isXdstp(entry.name) ? authorityOf(entry.name) : '#old';
      const state = cacheState(entry);
      const key = `${state} ${authority}`;
      let series = found.get(key);
      if (!series) {
        series = instrument.with(EVERY_TARGET, authority, state, typeName(table.typeUrl));
        found.set(key, series);
      }
      series.sum++;
    }
  }
}

/** With the states that gRFC A88 adds. */
function cacheState({ status, held }: Entry<unknown>): string {
  const isStale = held && status !== 'ACKED' && status !== 'TIMEOUT';
  return status.toLowerCase() + (isStale ? '_but_cached' : '');
}
