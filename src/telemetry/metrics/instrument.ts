import { printable, truncate } from '../../util/text';
import type { Definition } from './definitions';

const MAX_SERIES = 10_000;
const MAX_LABEL_LENGTH = 256;
/** Every label of the one series that takes what is past the limit. */
const OVERFLOW = '#other';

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
  /** Told of each value as it is added. */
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
