// Explains a request under an xDS bootstrap.
import type { Bootstrap } from '../../bootstrap';
import { listenerNameOf } from '../../resources/target-name';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { XdsStores } from '../dump';
import { ResourceChain } from './resources';
import type { ExplainOptions, Explanation } from './types';
import { type ExplainedMesh, withTarget } from './walk';

export type { ExplainOptions, Explanation };

/** @internal Rejects only if the arguments make no sense. */
export async function explain(
  mesh: ExplainedMesh,
  client: XdsStores & { readonly bootstrap: Bootstrap; readonly env: Environment },
  target: string,
  options: ExplainOptions = {},
): Promise<Explanation> {
  const { bootstrap, env } = client;
  const whyPending = (cluster: string): XdsError => {
    const chain = new ResourceChain(client);
    chain.addCluster(cluster);
    return chain.whyPending(`the endpoints of Cluster ${quote(cluster)}`);
  };
  const setup = `${bootstrap.envoy ? 'Envoy' : 'gRPC'} format, node id ${quote(bootstrap.node.id)}`;
  const found = await withTarget(mesh, target, options, setup, async context => {
    const { graph, deadline, report } = context;
    const following = env.runtime?.follow(deadline.wake);
    await deadline.until(() => env.runtime?.settled ?? true);
    following?.cancel();
    const table = await graph.table();
    const chain = new ResourceChain(client);
    const { routes, host = graph.discovered } = graph.seen?.origin ?? {};
    chain.addListener(listenerNameOf(report.request.name, bootstrap), routes?.name, host?.name);
    if (!table || table instanceof XdsError) {
      report.fail({ error: table ?? chain.whyPending('the routes'), share: 1 });
    } else {
      for (const name of await context.walk(table, whyPending)) chain.addCluster(name);
    }
    chain.report(report);
  });
  return found.finish();
}
