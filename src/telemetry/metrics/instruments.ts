// Every metric. The names under `grpc.` are those of gRFC A78.
import { authorityOf, isXdstp } from '../../resources/xdstp';
import { printable, truncate } from '../../util/text';
import type { Entry } from '../../watchers/store/entry';
import type { Store } from '../../watchers/store/store';

export interface Definition {
  readonly name: string;
  readonly description: string;
  readonly unit: string;
  readonly labels: readonly string[];
  /** A histogram has the inclusive upper bound of each bucket but the last. */
  readonly bounds?: readonly number[];
}

const TARGET = 'grpc.target';
const SERVER = 'grpc.xds.server';
const TYPE = 'grpc.xds.resource_type';
const CLUSTER = 'xds_mesh.cluster';
const PROTOCOL = 'xds_mesh.protocol';
const REASON = 'xds_mesh.reason';

const MAX_SERIES = 10_000;
const MAX_LABEL_LENGTH = 256;
/** Every label of the one series that takes what is past the limit. */
const OVERFLOW = '#other';

/** The two gauges are worked out when they are read. */
const CONNECTED: Definition = {
  name: 'grpc.xds_client.connected',
  description: '1 while the xDS server works, and otherwise 0.',
  unit: '{connected}',
  labels: [TARGET, SERVER],
};
const RESOURCES: Definition = {
  name: 'grpc.xds_client.resources',
  description: 'The xDS resources that are wanted or held.',
  unit: '{resource}',
  labels: [TARGET, 'grpc.xds.authority', 'grpc.xds.cache_state', TYPE],
};

export const RECORDED = {
  serverFailures: {
    name: 'grpc.xds_client.server_failure',
    description: 'Times that an xDS server stopped working.',
    unit: '{failure}',
    labels: [TARGET, SERVER],
  },
  valid: {
    name: 'grpc.xds_client.resource_updates_valid',
    description: 'Resources that arrived and were accepted, changed or not.',
    unit: '{resource}',
    labels: [TARGET, SERVER, TYPE],
  },
  invalid: {
    name: 'grpc.xds_client.resource_updates_invalid',
    description: 'Resources that arrived and were rejected.',
    unit: '{resource}',
    labels: [TARGET, SERVER, TYPE],
  },
  resourceExpiries: {
    name: 'xds_mesh.resource.expiries',
    description: 'Resources whose TTL ran out.',
    unit: '{resource}',
    labels: [SERVER, TYPE],
  },
  requests: {
    name: 'xds_mesh.cluster.requests',
    description: 'Attempts on an endpoint that have ended.',
    unit: '{request}',
    labels: [CLUSTER, PROTOCOL, 'xds_mesh.status'],
  },
  duration: {
    name: 'xds_mesh.cluster.request.duration',
    description: 'The time from sending an attempt to its end.',
    unit: 's',
    labels: [CLUSTER, PROTOCOL],
    bounds: [
      0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60,
    ],
  },
  retries: {
    name: 'xds_mesh.cluster.retries',
    description: 'Attempts that were sent after the first of their request.',
    unit: '{request}',
    labels: [CLUSTER],
  },
  ejections: {
    name: 'xds_mesh.cluster.ejections',
    description: 'Endpoints that outlier detection ejected.',
    unit: '{ejection}',
    labels: [CLUSTER, REASON],
  },
  clusterExpiries: {
    name: 'xds_mesh.cluster.expiries',
    description: 'Times that the TTL of a cluster or of its endpoints ran out.',
    unit: '{resource}',
    labels: [CLUSTER, TYPE],
  },
  refusals: {
    name: 'xds_mesh.requests.refused',
    description: 'Requests that were refused, or for which no route or endpoint was found.',
    unit: '{request}',
    labels: [CLUSTER, REASON],
  },
} satisfies Record<string, Definition>;

/** gRPC has a client for each target, and ours serves them all. */
export const EVERY_TARGET = '#client';

/** The value of `grpc.xds.resource_type`. */
export function typeName(typeUrl: string): string {
  return typeUrl.slice(typeUrl.lastIndexOf('/') + 1);
}

export type Attributes = Record<string, string>;
type Recorder = (value: number, attributes: Attributes) => void;

/** The running total for one set of label values. */
export class Series {
  sum = 0;
  /** For a histogram, the number of values in each bucket. */
  readonly buckets: number[];

  constructor(
    private readonly instrument: Instrument,
    readonly attributes: Attributes,
  ) {
    const { bounds } = instrument.definition;
    this.buckets = new Array<number>(bounds ? bounds.length + 1 : 0).fill(0);
  }

  add(value: number): void {
    const { definition, recorders } = this.instrument;
    const { bounds } = definition;
    this.sum += value;
    if (bounds) {
      let index = 0;
      while (value > (bounds[index] ?? Infinity)) index++;
      this.buckets[index] = (this.buckets[index] ?? 0) + 1;
    }
    for (const record of recorders) record(value, this.attributes);
  }
}

/** One metric's series, of which there is a bounded number whatever names it is given. */
export class Instrument {
  /** They are told of each value as it is added. */
  readonly recorders: Recorder[] = [];
  private readonly byLabels = new Map<string, Series>();

  constructor(readonly definition: Definition) {}

  get series(): Iterable<Series> {
    return this.byLabels.values();
  }

  /** `values` are in the order of the definition's labels. */
  with(...values: string[]): Series {
    // A printable value has no line break, so no two lists share a key.
    const labels = values.map(value => printable(truncate(value, MAX_LABEL_LENGTH)));
    const known = this.byLabels.get(labels.join('\n'));
    if (known) return known;
    if (this.byLabels.size >= MAX_SERIES) labels.fill(OVERFLOW);
    const key = labels.join('\n');
    const attributes = this.definition.labels.map((name, i) => [name, labels[i] ?? ''] as const);
    const series = this.byLabels.get(key) ?? new Series(this, Object.fromEntries(attributes));
    this.byLabels.set(key, series);
    return series;
  }
}

interface Gauge {
  readonly definition: Definition;
  read(stores: readonly Store[]): Iterable<Series>;
}

export function createGauges(): Gauge[] {
  return [gauge(CONNECTED, measureConnections), gauge(RESOURCES, countResources)];
}

/** A series that has been seen stays, at zero, so that none goes stale. */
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
  for (const { health } of stores) {
    if (health.works === undefined) continue;
    const series = instrument.with(EVERY_TARGET, health.server);
    if (!health.works) failing.add(series);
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

/** It includes the states that gRFC A88 adds. */
function cacheState({ status, held }: Entry<unknown>): string {
  const isStale = held && status !== 'ACKED' && status !== 'TIMEOUT';
  return status.toLowerCase() + (isStale ? '_but_cached' : '');
}
