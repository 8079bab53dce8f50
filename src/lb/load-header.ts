// The text and JSON forms of a load report, which HTTP backends put in `endpoint-load-metrics`.
import type { LoadReport } from './load-report';

const NUMBERS = new Map(
  (
    ['cpuUtilization', 'memUtilization', 'applicationUtilization', 'rpsFractional', 'eps'] as const
  ).flatMap(spellings),
);
const MAPS = new Map((['namedMetrics', 'utilization'] as const).flatMap(spellings));

/** Fills in an empty `report`. An unreadable header is no report. */
export function parseLoadHeader(text: string, report: LoadReport): LoadReport | undefined {
  const metrics = text.startsWith('JSON ') ? fromJson(text.slice(5)) : fromText(text);
  if (!metrics) return undefined;
  for (const field of MAPS.values()) report[field] = Object.create(null) as Record<string, number>;
  for (const [name, value] of metrics) {
    const dot = name.indexOf('.');
    const map = dot > 0 ? MAPS.get(name.slice(0, dot)) : undefined;
    const field = NUMBERS.get(name);
    if (!map && !field) continue;
    const number = typeof value === 'string' && value.trim() ? Number(value) : value;
    if (typeof number !== 'number' || !Number.isFinite(number)) return undefined;
    if (field) report[field] = number;
    else if (map) report[map][name.slice(dot + 1)] = number;
  }
  return report;
}

/** `TEXT cpu_utilization=0.3, named_metrics.queue=4`. Some backends send `name:value` alone. */
function fromText(text: string): [string, unknown][] | undefined {
  const metrics: [string, unknown][] = [];
  for (const pair of text.replace(/^TEXT /, '').split(',')) {
    const at = pair.includes('=') ? pair.indexOf('=') : pair.indexOf(':');
    if (at > 0) metrics.push([pair.slice(0, at).trim(), pair.slice(at + 1)]);
    else if (pair.trim()) return undefined;
  }
  return metrics;
}

function fromJson(text: string): [string, unknown][] | undefined {
  try {
    return Object.entries(JSON.parse(text) as object).flatMap<[string, unknown]>(([name, value]) =>
      MAPS.has(name)
        ? Object.entries(value as object).map(([key, each]): [string, unknown] => [
            `${name}.${key}`,
            each,
          ])
        : [[name, value]],
    );
  } catch {
    return undefined;
  }
}

function spellings<Field extends string>(field: Field): [string, Field][] {
  const snake = field.replace(/[A-Z]/g, letter => `_${letter.toLowerCase()}`);
  return [field, snake].map(name => [name, field]);
}
