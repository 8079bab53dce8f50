// What a backend says of its own load, in ORCA's format (gRFC A51).
import { OrcaLoadReport } from '../wire/load';
import type { Outcome, Trailers } from './lease';
import { parseLoadHeader } from './load-header';

/** As the backend sent it: any number may be negative, infinite or NaN. */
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

/** The forms that only HTTP backends use. */
function httpReportIn(headers: Trailers): LoadReport | undefined {
  const [json] = headers.get('endpoint-load-metrics-json');
  const text = json ? `JSON ${String(json)}` : headers.get('endpoint-load-metrics').join();
  if (text.startsWith('BIN ')) return decodeLoadReport(Buffer.from(text.slice(4), 'base64'));
  const report = text ? decodeLoadReport(new Uint8Array()) : undefined;
  return report && parseLoadHeader(text, report);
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
