// What a backend says of its own load, in ORCA's format (gRFC A51).
import { OrcaLoadReport } from '../wire/load';
import type { Trailers } from './lease';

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

export function loadReportIn(trailers: Trailers): LoadReport | undefined {
  const [value] = trailers.get(TRAILER);
  if (value === undefined) return undefined;
  return decodeLoadReport(typeof value === 'string' ? Buffer.from(value, 'base64') : value);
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
