// The series of Istio's metrics. A series goes by the text of its labels, which is written once, and
// is all that one process needs to add its counts to another's.
import { isObject } from '../../util/collections';
import { printable, truncate } from '../../util/text';

export interface Family {
  readonly name: string;
  readonly type: 'counter' | 'histogram';
  /** A histogram has the inclusive upper bound of each bucket but the last. */
  readonly bounds?: readonly number[];
}

/** A counter's value, or a histogram's sum and then the count of each bucket. */
export type Values = number[];
/** What some series have gained. */
export type Increase = readonly [Family, readonly (readonly [labels: string, Values])[]];

export const PROMETHEUS_TEXT = 'text/plain; version=0.0.4; charset=utf-8';
/** A histogram's series usually takes about 20 kB of the page, so this is what bounds a scrape. */
const MAX_SERIES = 2000;
/** Past that limit, this many more keep their `BOUNDED` labels. */
const MAX_OVERFLOW_SERIES = 200;
const MAX_LABEL_LENGTH = 256;
const OVERFLOW = '#other';
/** These have few values, and are all that an error rate needs. */
const BOUNDED = /^(reporter|request_protocol|response_code|authz_\w+)$/;
const LABEL = /\b(\w+)="(?:[^"\\\n]|\\.)*"/g;

/** A label's value has at most this much of any text. */
export function shorten(value: string): string {
  return truncate(value, MAX_LABEL_LENGTH);
}

export function labelText(labels: Iterable<readonly [name: string, value: string]>): string {
  // An escaped control character is six times as long, so the value is cut again.
  const escape = (value: string): string =>
    shorten(printable(shorten(value))).replace(/["\\]/g, '\\$&');
  return Array.from(labels, ([name, value]) => `${name}="${escape(value)}"`).join();
}

/** Checks what another process has sent. */
export function isIncrease(value: unknown): value is Increase {
  const isListOf = (list: unknown, isItem: (item: unknown) => boolean): boolean =>
    Array.isArray(list) && list.every(isItem);
  const isAmount = (amount: unknown): boolean => Number.isFinite(amount) && (amount as number) >= 0;
  const isSeries = (series: unknown): boolean => {
    const [labels, values] = Array.isArray(series) ? (series as unknown[]) : [];
    const isText = typeof labels === 'string' && /^,*$/.test(labels.replace(LABEL, ''));
    return isText && isListOf(values, isAmount);
  };
  const [family, changed] = Array.isArray(value) ? (value as unknown[]) : [];
  const { name, type, bounds } = isObject(family) ? family : {};
  const isShaped = bounds
    ? type === 'histogram' && isListOf(bounds, Number.isFinite)
    : type === 'counter';
  return typeof name === 'string' && /^\w+$/.test(name) && isShaped && isListOf(changed, isSeries);
}

export function observe(values: Values, bounds: readonly number[], value: number): void {
  let index = 0;
  while (index < bounds.length && value > (bounds[index] as number)) index++;
  (values[0] as number) += value;
  (values[index + 1] as number)++;
}

export class Registry {
  private readonly families = new Map<string, { family: Family; series: Map<string, Values> }>();
  /** What each series had at the last `takeIncreases`. */
  private readonly taken = new Map<Values, Values>();

  get isEmpty(): boolean {
    return this.families.size === 0;
  }

  /** Gives undefined if the family is known already, with other buckets. */
  series(family: Family, labels: string): Values | undefined {
    let known = this.families.get(family.name);
    if (!known) this.families.set(family.name, (known = { family, series: new Map() }));
    if (String(known.family.bounds) !== String(family.bounds)) return undefined;
    const { series } = known;
    let key = labels;
    if (series.size >= MAX_SERIES && !series.has(key)) key = overflowOf(labels, BOUNDED);
    if (series.size >= MAX_SERIES + MAX_OVERFLOW_SERIES && !series.has(key))
      key = overflowOf(labels);
    let values = series.get(key);
    if (!values) {
      values = new Array<number>(family.bounds ? family.bounds.length + 2 : 1).fill(0);
      series.set(key, values);
    }
    return values;
  }

  /** Gives what has been counted since the last call, and every series that is new since then. */
  takeIncreases(): Increase[] {
    const increases: Increase[] = [];
    for (const { family, series } of this.families.values()) {
      const changed: [string, Values][] = [];
      for (const [labels, values] of series) {
        const before = this.taken.get(values);
        if (before?.every((value, i) => value === values[i])) continue;
        changed.push([labels, values.map((value, i) => value - (before?.[i] ?? 0))]);
        this.taken.set(values, values.slice());
      }
      if (changed.length > 0) increases.push([family, changed]);
    }
    return increases;
  }

  add(increases: readonly Increase[]): void {
    for (const [family, changed] of increases) {
      for (const [labels, gained] of changed) {
        const values = this.series(family, labels);
        values?.forEach((value, i) => (values[i] = value + (gained[i] ?? 0)));
      }
    }
  }

  /** Prometheus's text format, a series at a time. */
  *text(): Generator<string> {
    for (const { family, series } of this.families.values()) {
      const { name, type, bounds } = family;
      yield `# TYPE ${name} ${type}\n`;
      for (const [labels, [sum, ...buckets]] of series) {
        if (!bounds) {
          yield `${name}{${labels}} ${sum}\n`;
          continue;
        }
        let count = 0;
        const lines = buckets.map(
          (each, i) =>
            `${name}_bucket{${labels && `${labels},`}le="${bounds[i] ?? '+Inf'}"} ${(count += each)}\n`,
        );
        yield `${lines.join('')}${name}_sum{${labels}} ${sum}\n${name}_count{${labels}} ${count}\n`;
      }
    }
  }
}

function overflowOf(labels: string, kept?: RegExp): string {
  return labels.replace(LABEL, (label, name: string) =>
    kept?.test(name) ? label : `${name}="${OVERFLOW}"`,
  );
}

/** As in a proxy, all that this thread counts is in one place, whichever client carried it. */
export const registry = new Registry();

/** Each counts what a connection or a stream that is still open has carried so far. */
export const openStreams = new Map<object, () => void>();

/** Gives the registry once it has all that open streams have carried. */
export function upToDate(): Registry {
  for (const report of openStreams.values()) report();
  return registry;
}
