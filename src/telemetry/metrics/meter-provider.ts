// As much of OpenTelemetry's API as we use, so that our types compile without it.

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
