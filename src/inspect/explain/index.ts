import type { Mesh } from '../../client/mesh';
import type { UpstreamTls } from '../../resources/model/tls';
import { listenerNameOf } from '../../resources/target-name';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { inquire, type Inquiry } from './inquiry';
import type { Patience } from './patience';
import { Report } from './report';
import { ExplainedRequest } from './request';
import { ResourceChain } from './resources';
import type { ExplainOptions, Explanation } from './types';
import { walk } from './walk';

export type { ExplainOptions, Explanation };

/**
 * Rejects only if the arguments make no sense.
 * @internal
 */
export async function explain(
  mesh: Mesh,
  target: string,
  options: ExplainOptions = {},
): Promise<Explanation> {
  const { node, envoy } = mesh.bootstrap;
  const setup = `${envoy ? 'Envoy' : 'gRPC'} format, node id ${quote(node.id)}`;
  const report = await inquire(mesh, target, options, setup, inquiry => follow(mesh, inquiry));
  return report.finish();
}

/**
 * For when there can be no client.
 * @internal
 */
export function explainBootstrap(
  error: XdsError,
  target: string,
  options: ExplainOptions,
): Explanation {
  const report = new Report(new ExplainedRequest(target, options));
  report.fail({ error, share: 1 });
  return report.finish();
}

async function follow(mesh: Mesh, { graph, patience, prober, report }: Inquiry): Promise<void> {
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
