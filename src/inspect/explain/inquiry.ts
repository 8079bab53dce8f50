// How every explanation begins and ends, whatever the mesh.
import type { Mesh } from '../../client/mesh';
import { XdsError } from '../../util/errors';
import { ExplainedGraph } from './graph';
import { Patience } from './patience';
import { Prober } from './probe';
import { Report } from './report';
import { ExplainedRequest } from './request';
import type { ExplainOptions } from './types';

/** Longer than the 15 s after which a resource is known to be missing. */
const TIMEOUT_MS = 20_000;

export interface Inquiry {
  readonly graph: ExplainedGraph;
  readonly patience: Patience;
  readonly prober: Prober | undefined;
  readonly report: Report;
}

/**
 * Holds the target open while `follow` runs. `setup` sums up the client's own settings. Rejects
 * only if the arguments make no sense.
 */
export async function inquire(
  mesh: Mesh,
  target: string,
  options: ExplainOptions,
  setup: string,
  follow: (inquiry: Inquiry) => Promise<void>,
): Promise<Report> {
  const { timeoutMs = TIMEOUT_MS, signal, probe = true } = options;
  if (typeof timeoutMs !== 'number' || !(timeoutMs >= 0)) {
    throw new TypeError('`timeoutMs` must be a number of milliseconds');
  }
  const report = new Report(new ExplainedRequest(target, options));
  report.checked('bootstrap', setup);
  const patience = new Patience(timeoutMs, signal);
  const watch = { close: patience.end };
  let graph: ExplainedGraph | undefined;
  try {
    graph = new ExplainedGraph(mesh, report.request, patience);
    mesh.opened(watch);
    await follow({ graph, patience, prober: probe ? new Prober(patience) : undefined, report });
  } catch (error) {
    if (!(error instanceof XdsError)) throw error;
    report.fail({ error, share: 1 });
  } finally {
    patience.end();
    graph?.close();
    mesh.closed(watch);
  }
  return report;
}
