import { messageOf } from '../../util/errors';
import type { Log } from '../../util/log';
import { VERSION } from '../../util/version';
import type { ClientMetrics } from './client-metrics';
import { createGauges, type Definition } from './instruments';

// This is as much of OpenTelemetry's API as we use, so that our types compile without it.
type Attributes = Record<string, string>;

interface InstrumentOptions {
  description?: string;
  unit?: string;
  valueType?: number;
  advice?: { explicitBucketBoundaries?: number[] };
}

type GaugeCallback = (result: { observe(value: number, attributes?: Attributes): void }) => void;

export interface MeterLike {
  createCounter(
    name: string,
    options?: InstrumentOptions,
  ): { add(value: number, attributes?: Attributes): void };
  createHistogram(
    name: string,
    options?: InstrumentOptions,
  ): { record(value: number, attributes?: Attributes): void };
  createObservableGauge(
    name: string,
    options?: InstrumentOptions,
  ): { addCallback(callback: GaugeCallback): void };
}

/** An OpenTelemetry `MeterProvider`: the SDK's, or the API's `metrics.getMeterProvider()`. */
export interface MeterProviderLike {
  getMeter(name: string, version?: string): MeterLike;
}

/** OpenTelemetry's `ValueType.INT`. */
const INT = 0;

/** Clients that share a provider share its gauges, or one's reading would replace another's. */
const clientsOf = new WeakMap<MeterProviderLike, Set<ClientMetrics>>();

/** @internal Records a client's metrics with `provider`, from now on. */
export function exportTo(
  provider: MeterProviderLike,
  metrics: ClientMetrics,
  log: Log,
): { close(): void } {
  const meter = provider.getMeter('xds-mesh', VERSION);
  for (const { definition, recorders } of Object.values(metrics.instruments)) {
    const record = recorderOf(meter, definition);
    recorders.push((value, attributes) => {
      try {
        record(value, attributes);
      } catch (error) {
        log.warn(`The meterProvider threw: ${messageOf(error)}`, 'meterProvider');
      }
    });
  }
  const clients = clientsOf.get(provider) ?? observeGauges(meter);
  clientsOf.set(provider, clients.add(metrics));
  return { close: () => void clients.delete(metrics) };
}

function recorderOf(
  meter: MeterLike,
  { name, description, unit, bounds }: Definition,
): (value: number, attributes: Attributes) => void {
  if (bounds) {
    const advice = { explicitBucketBoundaries: [...bounds] };
    const histogram = meter.createHistogram(name, { description, unit, advice });
    return (value, attributes) => histogram.record(value, attributes);
  }
  const counter = meter.createCounter(name, { description, unit, valueType: INT });
  return (value, attributes) => counter.add(value, attributes);
}

/** Returns the set of clients that the gauges cover. */
function observeGauges(meter: MeterLike): Set<ClientMetrics> {
  const clients = new Set<ClientMetrics>();
  for (const gauge of createGauges()) {
    const { name, description, unit } = gauge.definition;
    meter.createObservableGauge(name, { description, unit, valueType: INT }).addCallback(result => {
      const stores = [...clients].flatMap(client => client.stores());
      for (const { sum, attributes } of gauge.read(stores)) result.observe(sum, attributes);
    });
  }
  return clients;
}
