import type { Mesh } from '../../client/mesh';
import type { UpstreamTls } from '../../resources/model/tls';
import { listenerNameOf } from '../../resources/target-name';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { ExplainedGraph } from './graph';
import { Patience } from './patience';
import { Prober } from './probe';
import { ExplanationBuilder } from './report';
import { ExplainedRequest } from './request';
import { ResourceChain } from './resources';
import type { ExplainOptions, Explanation } from './types';
import { walk } from './walk';

export type { ExplainOptions, Explanation };

/** This is longer than the 15 s after which a resource is known to be missing. */
const TIMEOUT_MS = 20_000;

/** @internal */
export interface ExplainContext {
  readonly graph: ExplainedGraph;
  readonly patience: Patience;
  readonly prober: Prober | undefined;
  readonly report: ExplanationBuilder;
}

/** @internal Rejects only if the arguments make no sense. */
export async function explain(
  mesh: Mesh,
  target: string,
  options: ExplainOptions = {},
): Promise<Explanation> {
  const { node, envoy } = mesh.bootstrap;
  const setup = `${envoy ? 'Envoy' : 'gRPC'} format, node id ${quote(node.id)}`;
  const report = await withTarget(mesh, target, options, setup, context => follow(mesh, context));
  return report.finish();
}

/** @internal Explains why there can be no client. */
export function explainBootstrap(
  error: XdsError,
  target: string,
  options: ExplainOptions,
): Explanation {
  const report = new ExplanationBuilder(new ExplainedRequest(target, options));
  report.fail({ error, share: 1 });
  return report.finish();
}

async function follow(
  mesh: Mesh,
  { graph, patience, prober, report }: ExplainContext,
): Promise<void> {
  const { env } = mesh;
  const following = env.runtime?.follow(patience.wake);
  try {
    await patience.until(() => env.runtime?.settled ?? true);
    const table = await graph.table();
    const chain = new ResourceChain(mesh);
    const { routes, host = graph.discovered } = graph.seen?.origin ?? {};
    chain.addListener(
      listenerNameOf(report.request.name, mesh.bootstrap),
      routes?.name,
      host?.name,
    );
    if (!table || table instanceof XdsError) {
      report.fail({ error: table ?? chain.whyPending('the routes'), share: 1 });
    } else {
      await walk(
        table,
        {
          env,
          prober,
          hostsOf: name => mesh.services.hostsOf(name),
          checkCertificates: tls => checkCertificates(mesh, tls, patience),
          clusters: async names => {
            const clusters = await graph.clusters(names, name => whyPending(mesh, name));
            for (const name of names) chain.addCluster(name);
            return clusters;
          },
        },
        report,
      );
    }
    chain.report(report);
  } finally {
    following?.cancel();
  }
}

function whyPending(mesh: Mesh, cluster: string): XdsError {
  const chain = new ResourceChain(mesh);
  chain.addCluster(cluster);
  return chain.whyPending(`the endpoints of Cluster ${quote(cluster)}`);
}

async function checkCertificates(
  mesh: Mesh,
  tls: UpstreamTls,
  patience: Patience,
): Promise<XdsError | undefined> {
  const handle = mesh.certificates.open(tls, 'client');
  const isReady = await patience.within(handle.ready().then(() => true));
  const material = isReady ? handle.current() : undefined;
  handle.close();
  if (material && !(material instanceof XdsError)) return undefined;
  const why = material?.message ?? 'they had not arrived when the wait ended';
  return new XdsError('CERTIFICATE_UNAVAILABLE', `TLS certificates are unavailable: ${why}`);
}

/**
 * @internal Holds the target open while `follow` runs, whatever the mesh. `setup` sums up the
 * client's own settings. Rejects only if the arguments make no sense.
 */
export async function withTarget(
  mesh: Mesh,
  target: string,
  options: ExplainOptions,
  setup: string,
  follow: (context: ExplainContext) => Promise<void>,
): Promise<ExplanationBuilder> {
  const { timeoutMs = TIMEOUT_MS, signal, probe = true } = options;
  if (typeof timeoutMs !== 'number' || !(timeoutMs >= 0)) {
    throw new TypeError('`timeoutMs` must be a number of milliseconds');
  }
  const report = new ExplanationBuilder(new ExplainedRequest(target, options));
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
