// The links between the bootstrap and the route table: connection, version, ACK and references.
import type { Cluster } from '../../resources/model/clusters';
import type { ResourceType } from '../../resources/resource-type';
import {
  ClusterType,
  EndpointsType,
  ListenerType,
  RouteConfigurationType,
  VirtualHostType,
} from '../../resources/types';
import { canonicalName } from '../../resources/xdstp';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { listSome, plural, quote } from '../../util/text';
import type { Entry } from '../../watchers/store/entry';
import type { Store } from '../../watchers/store/store';
import { FOR_GRPC } from '../../wire/runtime';
import type { XdsStores } from '../dump';
import { ADVICE, type ExplanationBuilder } from './report';
import type { Asked } from './request';

interface StoredResource<T = unknown> {
  readonly label: string;
  /** Its type and name, as messages give them. */
  readonly subject: string;
  readonly entry: Entry<T>;
  readonly store: Store;
}

/** The resources that one request depends on, as the stores have them. */
export class ResourceChain {
  private readonly seen = new Map<string, StoredResource>();

  constructor(private readonly client: XdsStores & { readonly env: Environment }) {}

  /** `routes` and `host` name the resources that the serving table came as, if there is one. */
  addListener(name: string, routes: string | undefined, host: string | undefined): void {
    const named = this.add(ListenerType, name)?.http?.routes;
    if (routes !== undefined) this.add(RouteConfigurationType, routes);
    if (typeof named === 'string') this.add(RouteConfigurationType, named);
    if (host !== undefined) this.add(VirtualHostType, host);
  }

  addCluster(name: string): void {
    const names = new Set([name]);
    for (const each of names) {
      const discovery = this.add<Cluster>(ClusterType, each)?.discovery;
      if (discovery?.kind === 'eds') this.add(EndpointsType, discovery.name);
      if (discovery?.kind === 'aggregate')
        for (const member of discovery.clusters) names.add(member);
    }
  }

  /** Why time ran out. `otherwise` is what was awaited, if no one resource can be blamed. */
  whyPending(otherwise: string): XdsError {
    const late = [...this.seen.values()].filter(({ entry }) => !entry.held && !entry.ownError);
    const silent = this.client.servers.find(
      ({ store, stream }) => stream.state === 'connecting' && late.some(l => l.store === store),
    );
    if (silent) {
      const problem = `The xDS server at ${silent.config.uri} had not answered when the wait ended`;
      return new XdsError('SERVER_UNREACHABLE', problem);
    }
    const what = listSome(late, ({ subject, store }) => `${subject} from ${store.origin}`);
    return new XdsError('WAIT_ABORTED', `The wait ended before ${what || otherwise} had arrived`);
  }

  report(report: ExplanationBuilder<Asked>): void {
    const all = [...this.seen.values()];
    const held = all.filter(({ entry }) => entry.held);
    const stores = [...new Set(all.map(({ store }) => store))];
    const inUse = stores.filter(store => store.error?.stage !== 'connection');
    const origins = listSome(inUse, store => store.origin);
    if (origins) report.checked('connection', origins);
    for (const store of this.stores()) {
      // Any ADS server counts, since one that is down is why a fallback is in use.
      const isAds = this.client.servers.some(server => server.store === store);
      if (!store.error || !(isAds || stores.includes(store))) continue;
      const isStale = held.some(each => each.store === store);
      const { code, message } = store.error;
      report.warn(ADVICE[code][0], isStale ? `${message}. What it last sent is in use` : message);
    }
    if (held.length === 0) return;
    report.checked('version', describeVersions(held));
    report.checked('ack', `${plural(held.length, 'resource')} accepted`);
    report.checked('references', describeReferences(held));
    for (const resource of held) this.noteOn(resource, report);
  }

  private noteOn(
    { subject, entry: { held, ownError } }: StoredResource,
    report: ExplanationBuilder<Asked>,
  ): void {
    if (!held) return;
    if (ownError) {
      const last = `The last good version, ${quote(held.version)}, is still in use`;
      report.warn(ADVICE[ownError.code][0], `${ownError.message}. ${last}`);
    }
    if (held.ttl) {
      const seconds = Math.max(
        Math.round((held.ttl.expiresAt - this.client.env.clock.now()) / 1000),
        0,
      );
      report.note('version', `${subject} expires in ${seconds} s unless it is renewed`);
    }
    const isHttp = report.request.protocol !== 'grpc';
    const skipped = held.skipped.filter(path => !(isHttp && path.endsWith(FOR_GRPC)));
    if (skipped.length > 0) {
      report.note('ack', `${subject} has skipped settings: ${listSome(skipped, String)}`);
    }
  }

  /** If several servers were asked for it, this takes the copy of the first that has sent it. */
  private add<T>(type: ResourceType<T>, name: string): T | undefined {
    const subject = `${type.label} ${quote(name)}`;
    const copies = this.stores().flatMap(store => {
      const entry = store.tables.get(type.typeUrl)?.entries.get(canonicalName(name));
      return entry ? { label: type.label, subject, entry, store } : [];
    });
    const best = copies.find(({ entry }) => entry.held) ?? copies.at(-1);
    if (best) this.seen.set(`${type.label} ${name}`, best);
    return best?.entry.value as T | undefined;
  }

  private stores(): Store[] {
    const { servers, sources } = this.client;
    return [...servers, ...sources.open.values()].map(({ store }) => store);
  }
}

function describeReferences(held: readonly StoredResource[]): string {
  return byType(held, (label, all) =>
    all.length > 1 ? plural(all.length, label) : all[0]?.subject,
  );
}

function describeVersions(held: readonly StoredResource[]): string {
  const versionsOf = (all: readonly StoredResource[]): string[] => [
    ...new Set(all.map(({ entry }) => entry.held?.version ?? '')),
  ];
  const [first, ...others] = versionsOf(held);
  if (others.length === 0) return first ? `all at ${quote(first)}` : 'none is given';
  return byType(held, (label, all) => `${label} at ${listSome(versionsOf(all), quote)}`);
}

function byType(
  held: readonly StoredResource[],
  describe: (label: string, all: readonly StoredResource[]) => string | undefined,
): string {
  return [...new Set(held.map(({ label }) => label))]
    .map(type =>
      describe(
        type,
        held.filter(({ label }) => label === type),
      ),
    )
    .join(', ');
}
