import { type Metric, type MetricFamily, MetricType } from '../../wire/metrics';
import type { ClientMetrics } from './client-metrics';
import { createGauges, type Definition, type Series } from './instruments';

export interface FamilyOptions {
  readonly countersAsDeltas: boolean;
  readonly tagsAsLabels: boolean;
}

/** Turns a client's metrics into Prometheus families. As in Envoy, each has one series. */
export class Families {
  private readonly gauges = createGauges();
  private readonly lastSent = new Map<Series, Pick<Series, 'sum' | 'buckets'>>();

  constructor(
    private readonly metrics: ClientMetrics,
    private readonly options: FamilyOptions,
  ) {}

  /** Each series is read when its turn comes, and counts as sent from then on. */
  *take(): Generator<MetricFamily, void> {
    for (const { definition, series: all } of Object.values(this.metrics.instruments)) {
      const { bounds } = definition;
      for (const series of all) {
        yield bounds
          ? this.family(definition, series, MetricType.HISTOGRAM, this.histogram(series, bounds))
          : this.family(definition, series, MetricType.COUNTER, this.counter(series));
      }
    }
    for (const gauge of this.gauges) {
      for (const series of gauge.read(this.metrics.stores())) {
        const value = { gauge: { value: series.sum } };
        yield this.family(gauge.definition, series, MetricType.GAUGE, value);
      }
    }
  }

  private counter(series: Series): Metric {
    const { sum } = this.options.countersAsDeltas ? this.sinceLast(series) : series;
    return { counter: { value: sum } };
  }

  /** Envoy's histograms cover one interval, whatever its counters do. */
  private histogram(series: Series, bounds: readonly number[]): Metric {
    const { sum, buckets } = this.sinceLast(series);
    let count = 0;
    const bucket = bounds.map((upperBound, i) => ({
      upperBound,
      cumulativeCount: (count += buckets[i] ?? 0),
    }));
    return { histogram: { sampleCount: count + (buckets.at(-1) ?? 0), sampleSum: sum, bucket } };
  }

  private sinceLast(series: Series): Pick<Series, 'sum' | 'buckets'> {
    const { sum, buckets } = series;
    const last = this.lastSent.get(series);
    this.lastSent.set(series, { sum, buckets: [...buckets] });
    return {
      sum: sum - (last?.sum ?? 0),
      buckets: buckets.map((count, i) => count - (last?.buckets[i] ?? 0)),
    };
  }

  private family(
    { name }: Definition,
    { attributes }: Series,
    type: MetricFamily['type'],
    value: Metric,
  ): MetricFamily {
    const tags = Object.entries(attributes);
    const metric = { ...value, timestampMs: Date.now() };
    if (this.options.tagsAsLabels) {
      const label = tags.map(([name, value]) => ({ name, value }));
      return { name, type, metric: [{ ...metric, label }] };
    }
    const parts = tags.flatMap(([tag, text]) =>
      text ? [tag.slice(tag.lastIndexOf('.') + 1), text] : [],
    );
    return { name: [name, ...parts].join('.'), type, metric: [metric] };
  }
}
