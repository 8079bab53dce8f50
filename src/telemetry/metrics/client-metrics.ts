import type { CallObserver, Outcome } from '../../lb/lease';
import type { ClusterMonitor } from '../../lb/services';
import type { Cluster } from '../../resources/model/clusters';
import { ClusterType, EndpointsType } from '../../resources/types';
import type { Clock } from '../../util/clock';
import type { Log } from '../../util/log';
import { statusName } from '../../util/protocol';
import type { Store } from '../../watchers/store/store';
import { EVERY_TARGET, Instrument, RECORDED, type Series, typeName } from './instruments';
import { exportTo, type MeterProviderLike } from './open-telemetry';

type Instruments = Readonly<Record<keyof typeof RECORDED, Instrument>>;

/** One client's counters, which every exporter shares. */
export class ClientMetrics {
  readonly instruments = Object.fromEntries(
    Object.entries(RECORDED).map(([key, definition]) => [key, new Instrument(definition)]),
  ) as Instruments;
  readonly monitor: ClusterMonitor = {
    forCluster: name => this.observerOf(name),
    ejected: (name, reason) => this.instruments.ejections.with(name, reason).add(1),
  };
  /** Cluster names by EDS name are kept for a moment, since resources tend to expire together. */
  private owners: Map<string, string[]> | undefined;

  constructor(
    readonly stores: () => Store[],
    private readonly clock: Clock,
  ) {}

  serverFailed(server: string): void {
    this.instruments.serverFailures.with(EVERY_TARGET, server).add(1);
  }

  received(server: string, typeUrl: string, valid: number, invalid: number): void {
    const labels = [EVERY_TARGET, server, typeName(typeUrl)];
    if (valid > 0) this.instruments.valid.with(...labels).add(valid);
    if (invalid > 0) this.instruments.invalid.with(...labels).add(invalid);
  }

  expired(server: string, typeUrl: string, name: string): void {
    const { resourceExpiries, clusterExpiries } = this.instruments;
    const type = typeName(typeUrl);
    resourceExpiries.with(server, type).add(1);
    if (typeUrl === ClusterType.typeUrl) clusterExpiries.with(name, type).add(1);
    if (typeUrl !== EndpointsType.typeUrl) return;
    for (const cluster of this.ownersOf(name)) clusterExpiries.with(cluster, type).add(1);
  }

  /** Records with an OpenTelemetry provider too, from now on. */
  exportTo(provider: MeterProviderLike, log: Log): { close(): void } {
    return exportTo(provider, this, log);
  }

  private observerOf(cluster: string): CallObserver {
    const { clock, instruments } = this;
    const byOutcome = new Map<Outcome | undefined, { requests: Series; duration: Series }>();
    const record = (outcome: Outcome | undefined, seconds: number): void => {
      let series = byOutcome.get(outcome);
      if (!series) {
        const [protocol, status] = describeOutcome(outcome);
        series = {
          requests: instruments.requests.with(cluster, protocol, status),
          duration: instruments.duration.with(cluster, protocol),
        };
        byOutcome.set(outcome, series);
      }
      series.requests.add(1);
      series.duration.add(seconds);
    };
    return {
      callStarted() {
        const startedAt = clock.now();
        return (_ok, _trailers, outcome) => record(outcome, (clock.now() - startedAt) / 1000);
      },
    };
  }

  private ownersOf(endpointsName: string): readonly string[] {
    if (!this.owners) {
      this.owners = clustersByEdsName(this.stores());
      setImmediate(() => (this.owners = undefined)).unref();
    }
    return this.owners.get(endpointsName) ?? [];
  }
}

function describeOutcome(outcome: Outcome | undefined): [protocol: string, status: string] {
  if (outcome === undefined) return ['http', 'cancelled'];
  if (typeof outcome !== 'number') return [outcome === 'local_failure' ? 'http' : 'tcp', outcome];
  return outcome < 100 ? ['grpc', statusName(outcome)] : ['http', String(outcome)];
}

function clustersByEdsName(stores: readonly Store[]): Map<string, string[]> {
  const owners = new Map<string, string[]>();
  for (const { tables } of stores) {
    for (const { name, value } of tables.get(ClusterType.typeUrl)?.entries.values() ?? []) {
      const discovery = (value as Cluster | undefined)?.discovery;
      if (discovery?.kind !== 'eds') continue;
      const names = owners.get(discovery.name) ?? [];
      if (names.push(name) === 1) owners.set(discovery.name, names);
    }
  }
  return owners;
}
