import {
  ADVICE as XDS_ADVICE,
  ExplanationBuilder,
  type Fault,
  type MeshWording,
} from '../inspect/explain/report';
import type { ExplainOptions, Explanation, LinkName } from '../inspect/explain/types';
import { type ExplainContext, withTarget } from '../inspect/explain/walk';
import { XdsError } from '../util/errors';
import { listSome, plural, quote } from '../util/text';
import { NAME_FORM } from './addresses';
import type { LinkerdProvider } from './client';
import type { Feed } from './destination/feed';
import type { ServiceListener } from './destination/service';
import { workloadOf } from './dump';

const VARIABLES = "Check this container's LINKERD2_PROXY_* variables";
const LOG = "Check that controller's log";

/** What to check, where Linkerd differs from xDS. */
const ADVICE: MeshWording['advice'] = {
  BOOTSTRAP_MISSING: VARIABLES,
  BOOTSTRAP_INVALID: VARIABLES,
  NO_SOURCE: VARIABLES,
  TARGET_INVALID: `Write the target as linkerd:///${NAME_FORM}`,
  SERVER_UNREACHABLE: 'Run `linkerd check`, and check that this pod can reach that controller',
  STREAM_FAILED: LOG,
  CLIENT_CLOSED: 'Keep the LinkerdClient open for as long as it is in use',
  RESOURCE_INVALID: 'Correct the ServiceProfile, HTTPRoute or GRPCRoute that the field comes from',
  RESOURCE_NOT_FOUND: "Check the Service's name, namespace and port with `kubectl get service`",
  RESOURCE_UNAVAILABLE: LOG,
  WAIT_ABORTED: `${LOG}, or wait longer`,
  NO_ROUTE: "Compare the request with the Service's HTTPRoutes or GRPCRoutes, or add a route",
  NO_ENDPOINTS:
    'Check that the Service has ready pods. The controller leaves out a pod that is labelled ' +
    'as meshed and has no container named linkerd-proxy',
  CERTIFICATE_UNAVAILABLE:
    "Check the LINKERD2_PROXY_IDENTITY_* variables, the token, and the identity controller's log",
  HANDSHAKE_FAILED:
    "Check LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS, and that the server's certificate is for the name that is expected",
};

export const WORDING: MeshWording = { scheme: 'linkerd', advice: ADVICE };

/** Rejects only if the arguments make no sense. */
export async function explain(
  provider: LinkerdProvider,
  target: string,
  options: ExplainOptions = {},
): Promise<Explanation> {
  const setup = `Linkerd, as ${quote(workloadOf(provider.context.config))}`;
  const report = await withTarget(provider.mesh, target, options, setup, context =>
    follow(provider, context),
  );
  return report.finish(WORDING);
}

async function follow(
  provider: LinkerdProvider,
  { graph, deadline, report, walk }: ExplainContext,
): Promise<void> {
  const { identity } = provider.context;
  if (identity && !identity.isSettled) await deadline.within(identity.settled());
  const { discovery } = provider;
  const { listenerName } = provider.locate(report.request.name, undefined);
  const listener = discovery?.listeners.get(listenerName);
  const feeds = new Set(listener?.service.feeds);
  const endpointsOf = (cluster: string): Feed[] => {
    const feed = discovery?.endpoints.get(listener?.pathOf(cluster) ?? '');
    return feed ? [feed] : [];
  };
  const table = await graph.table();
  if (!table || table instanceof XdsError) {
    const awaited = listener?.awaited ?? [];
    const culprit = awaited.find(feed => feed.error === table) ?? awaited[0];
    report.fail(faultOf(table ?? whyPending(awaited), culprit));
  } else {
    const clusters = await walk(table, name => whyPending(endpointsOf(name)));
    for (const feed of clusters.flatMap(endpointsOf)) feeds.add(feed);
    if (listener) report.checked('references', sourceOfRoutes(listener));
  }
  reportFeeds([...feeds], report);
  const { error } = identity?.describe() ?? {};
  if (error) report.warn('identity', `The last request for a certificate failed: ${error}`);
}

/** Tells failed handshakes, and the policy controller's faults, from those of discovery. */
function faultOf(error: XdsError, feed: Feed | undefined): Fault {
  if (error.message.includes('TLS handshake failed: ')) {
    return { error, share: 1, link: 'identity', check: ADVICE.HANDSHAKE_FAILED };
  }
  return { error, share: 1, link: linkOf(error, feed) };
}

function linkOf({ code }: XdsError, feed: Feed | undefined): LinkName {
  return feed?.controller.kind === 'policy' ? 'policy' : XDS_ADVICE[code][0];
}

function whyPending(feeds: readonly Feed[]): XdsError {
  const silent = feeds.find(({ controller }) => controller.state !== 'connected');
  if (silent) {
    const problem = `No answer had come from ${silent.controller.description} when the wait ended`;
    return new XdsError('SERVER_UNREACHABLE', problem);
  }
  const what = listSome(feeds, feed => `the ${feed.subject} from ${feed.controller.description}`);
  return new XdsError('WAIT_ABORTED', `The wait ended before ${what || 'the routes'} had arrived`);
}

function sourceOfRoutes(listener: ServiceListener): string {
  if (listener.isProfileInForce) return 'a ServiceProfile, which displaces any outbound policy';
  return listener.policyInForce ? 'the outbound policy' : 'no profile or policy has routes';
}

function reportFeeds(feeds: readonly Feed[], report: ExplanationBuilder): void {
  const controllers = [...new Set(feeds.map(feed => feed.controller))];
  const connected = controllers.filter(({ state }) => state === 'connected');
  if (connected.length > 0) {
    report.checked(
      'connection',
      listSome(connected, ({ description }) => description),
    );
  }
  const held = feeds.filter(({ version }) => version > 0);
  if (held.length > 0) {
    report.checked('version', "Linkerd's messages have none");
    report.checked('ack', `the messages of ${plural(held.length, 'stream')} are in use`);
  }
  for (const feed of feeds) {
    const { version, fault = feed.controller.error, skipped, subject } = feed;
    if (fault) {
      const stale = version > 0 ? '. The last good one is in use' : '';
      report.warn(linkOf(fault, feed), version > 0 ? `${fault.message}${stale}` : fault.message);
    }
    if (skipped.length > 0) {
      report.note('ack', `Skipped in the ${subject}: ${listSome(skipped, String)}`);
    }
  }
}
