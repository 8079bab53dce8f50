// What the end of an attempt says of its endpoint.
import type { Outcome, Trailers } from '../../lb/lease';

/** `limited` is a 429 or RESOURCE_EXHAUSTED. `none` is an attempt that its caller gave up. */
export type Verdict = 'success' | 'limited' | 'failure' | 'none';

const CANCELLED = 1;
const RESOURCE_EXHAUSTED = 8;
/** UNKNOWN, DEADLINE_EXCEEDED, PERMISSION_DENIED, INTERNAL, UNAVAILABLE and DATA_LOSS. */
export const GRPC_FAILURES = new Set([2, 4, 7, 13, 14, 15]);

export function verdictOf(outcome: Outcome | undefined, trailers: Trailers): Verdict {
  if (outcome === undefined || outcome === CANCELLED) return 'none';
  if (outcome === 'local_failure') return 'failure';
  // gRPC that is sent as an HTTP request is judged as gRPC.
  const code = outcome < 100 ? outcome : numberIn(trailers, 'grpc-status');
  if (code === RESOURCE_EXHAUSTED || outcome === 429) return 'limited';
  return (code === undefined ? outcome >= 500 : GRPC_FAILURES.has(code)) ? 'failure' : 'success';
}

/** How long a 429, a 503 or a gRPC failure asks to be left alone. Zero if it does not say. */
export function retryAfterMs(outcome: Outcome | undefined, trailers: Trailers): number {
  if (outcome !== 429 && outcome !== 503) return numberIn(trailers, 'grpc-retry-pushback-ms') ?? 0;
  const seconds = numberIn(trailers, 'retry-after');
  if (seconds !== undefined) return seconds * 1000;
  const text = String(trailers.get('retry-after')[0]);
  // `Date.parse` finds a date in almost anything.
  const wait = text.endsWith(' GMT') ? Date.parse(text) - Date.now() : 0;
  return wait > 0 ? wait : (numberIn(trailers, 'grpc-retry-pushback-ms') ?? 0);
}

function numberIn(trailers: Trailers, name: string): number | undefined {
  const [text] = trailers.get(name);
  return typeof text === 'string' && /^\d+$/.test(text) ? Number(text) : undefined;
}
