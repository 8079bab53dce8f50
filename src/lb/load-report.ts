// What a backend says of its own load, in ORCA's format (gRFC A51).
import { snakeCase } from '../util/text';
import { OrcaLoadReport } from '../wire/load';
import type { Outcome, Trailers } from './lease';

/** A report is kept as the backend sent it, so any number may be negative, infinite or NaN. */
export type LoadReport = OrcaLoadReport;

export type Utilization = 'cpuUtilization' | 'memUtilization' | 'applicationUtilization';

const TRAILER = 'endpoint-load-metrics-bin';

/** The report's own fields, by the names that a control plane uses for them. */
export const UTILIZATIONS = new Map<string, Utilization>([
  ['cpu_utilization', 'cpuUtilization'],
  ['mem_utilization', 'memUtilization'],
  ['application_utilization', 'applicationUtilization'],
]);

/** An unreadable report is no report. */
export function decodeLoadReport(bytes: Uint8Array): LoadReport | undefined {
  try {
    return OrcaLoadReport.decode(bytes);
  } catch {
    return undefined;
  }
}

export function loadReportIn(trailers: Trailers, outcome?: Outcome): LoadReport | undefined {
  const [value] = trailers.get(TRAILER);
  if (value === undefined) return outcome === undefined ? undefined : httpReportIn(trailers);
  return decodeLoadReport(typeof value === 'string' ? Buffer.from(value, 'base64') : value);
}

/** Reads the text and JSON forms, which only HTTP backends use. */
function httpReportIn(headers: Trailers): LoadReport | undefined {
  const [json] = headers.get('endpoint-load-metrics-json');
  const text = json ? `JSON ${String(json)}` : headers.get('endpoint-load-metrics').join();
  if (text.startsWith('BIN ')) return decodeLoadReport(Buffer.from(text.slice(4), 'base64'));
  return text ? parseLoadHeader(text) : undefined;
}

/** Reads `cpu_utilization`, `named_metrics.queue` and the like (gRFC A114). */
export function metricOf(report: LoadReport, name: string): number | undefined {
  const field = UTILIZATIONS.get(name);
  if (field) return report[field];
  return (
    entryOf(report.namedMetrics, 'named_metrics.', name) ??
    entryOf(report.utilization, 'utilization.', name)
  );
}

function entryOf(map: Record<string, number>, prefix: string, name: string): number | undefined {
  const key = name.slice(prefix.length);
  return name.startsWith(prefix) && Object.hasOwn(map, key) ? map[key] : undefined;
}

const NUMBERS = new Map(
  (
    ['cpuUtilization', 'memUtilization', 'applicationUtilization', 'rpsFractional', 'eps'] as const
  ).flatMap(spellings),
);
const MAPS = new Map((['namedMetrics', 'utilization'] as const).flatMap(spellings));

/** Reads the text or JSON of `endpoint-load-metrics`. An unreadable header is no report. */
function parseLoadHeader(text: string): LoadReport | undefined {
  const metrics = text.startsWith('JSON ') ? fromJson(text.slice(5)) : fromText(text);
  if (!metrics) return undefined;
  const report = OrcaLoadReport.decode(new Uint8Array());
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
    const fields = Object.entries<unknown>(JSON.parse(text) as Record<string, unknown>);
    return fields.flatMap(([name, value]): [string, unknown][] => {
      if (!MAPS.has(name)) return [[name, value]];
      return Object.entries(value as object).map(([key, each]) => [`${name}.${key}`, each]);
    });
  } catch {
    return undefined;
  }
}

function spellings<Field extends string>(field: Field): [string, Field][] {
  return [field, snakeCase(field)].map(name => [name, field]);
}
