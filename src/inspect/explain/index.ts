// Explains a request under an xDS bootstrap.
import type { Bootstrap } from '../../bootstrap';
import type { ListenerServices } from '../../inbound/chains';
import { fillTemplate } from '../../resources/xdstp';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { XdsStores } from '../dump';
import { Caller } from './caller';
import type { Deadline } from './graph';
import { ExplanationBuilder, INBOUND } from './report';
import { ResourceChain } from './resources';
import { explainServed } from './served';
import type { ExplainOptions, Explanation } from './types';
import { deadlineOf, type ExplainedMesh, withTarget } from './walk';

export type { ExplainOptions, Explanation };

type Client = XdsStores & { readonly bootstrap: Bootstrap; readonly env: Environment };

/** @internal Rejects only if the arguments make no sense. */
export async function explain(
  mesh: ExplainedMesh & ListenerServices,
  client: Client,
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
  if (options.caller !== undefined) return explainCaller(mesh, client, setup, target, options);
  const found = await withTarget(mesh, target, options, setup, async context => {
    const { graph, deadline, report } = context;
    await runtimeSettled(env, deadline);
    const table = await graph.table();
    const chain = new ResourceChain(client);
    const { routes, host = graph.discovered } = graph.seen?.origin ?? {};
    chain.addListener(graph.listenerName, routes?.name, host?.name);
    if (!table || table instanceof XdsError) {
      report.fail({ error: table ?? chain.whyPending('the routes'), share: 1 });
    } else {
      for (const name of await context.walk(table, whyPending)) chain.addCluster(name);
    }
    chain.report(report);
  });
  return found.finish();
}

async function explainCaller(
  mesh: ExplainedMesh & ListenerServices,
  client: Client,
  setup: string,
  target: string,
  options: ExplainOptions,
): Promise<Explanation> {
  const report = new ExplanationBuilder(new Caller(target, options), INBOUND);
  const { serverListenerTemplate: template, envoy } = client.bootstrap;
  const name = options.listener ?? (template && fillTemplate(template, report.request.target));
  const deadline = deadlineOf(options);
  const watch = { close: deadline.end };
  report.checked('bootstrap', setup);
  try {
    if (!name && !envoy) {
      const needs = 'server_listener_resource_name_template in the bootstrap, or a `listener`';
      throw new XdsError('BOOTSTRAP_INVALID', `A served port needs ${needs}`);
    }
    mesh.opened(watch);
    await runtimeSettled(client.env, deadline);
    await explainServed(mesh, name, new ResourceChain(client), deadline, report);
  } catch (error) {
    if (!(error instanceof XdsError)) throw error;
    report.fail({ error, share: 1 });
  } finally {
    deadline.end();
    mesh.closed(watch);
  }
  return report.finish();
}

async function runtimeSettled({ runtime }: Environment, deadline: Deadline): Promise<void> {
  const following = runtime?.follow(deadline.wake);
  await deadline.until(() => runtime?.settled ?? true);
  following?.cancel();
}
