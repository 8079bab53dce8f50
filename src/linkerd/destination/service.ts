import { status } from '@grpc/grpc-js';
import { isIP } from 'node:net';
import { isDeepStrictEqual } from 'node:util';
import { splitHostPort } from '../../resources/address';
import type { Cluster } from '../../resources/model/clusters';
import type { ConnectionManager, Listener, VirtualHost } from '../../resources/model/routes';
import { NONE } from '../../resources/validation';
import { messageOf, XdsError } from '../../util/errors';
import type { Log } from '../../util/log';
import { quote } from '../../util/text';
import { io as destination } from '../../wire/generated/linkerd-destination';
import { io as outbound } from '../../wire/generated/linkerd-outbound';
import { listenerSuffix, toWireIp, within } from '../addresses';
import type { LinkerdContext } from '../context';
import type { Controller } from '../controller';
import { type Backend, displacesPolicy, translate, type Translation } from '../routes';
import { endpointsOf, toEndpoint } from './endpoints';
import { type Api, destinationRequest, type Feed, LatestFeed, policyRequest, Slot } from './feed';

type Profile = destination.linkerd.proxy.destination.DestinationProfile;
type Policy = outbound.linkerd.proxy.outbound.OutboundPolicy;

const FINAL = [status.INVALID_ARGUMENT, status.FAILED_PRECONDITION, status.UNIMPLEMENTED];

const GET_PROFILE: Api = {
  label: 'profile',
  method: '/io.linkerd.proxy.destination.Destination/GetProfile',
  messageType: 'linkerd.Profile',
  finalCodes: FINAL,
};

const WATCH_POLICY: Api = {
  label: 'outbound policy',
  method: '/io.linkerd.proxy.outbound.OutboundPolicies/Watch',
  messageType: 'linkerd.OutboundPolicy',
  finalCodes: [...FINAL, status.NOT_FOUND],
};

/** The profile and outbound policy of one `host:port`, which are watched while anything observes it. */
export class Service {
  /** It is unset for an address outside the cluster, about which a sidecar does not ask either. */
  readonly profileFeed: LatestFeed<Profile> | undefined;
  readonly policyFeed: LatestFeed<Policy> | undefined;
  /** What the controller would say of an address outside the cluster. */
  private readonly assumedProfile: Profile | undefined;
  private readonly observers = new Set<() => void>();

  constructor(
    readonly name: string,
    controller: Controller,
    private readonly context: LinkerdContext,
    private readonly onUnused: () => void,
  ) {
    const { contextToken, workload, outbound: settings } = context.config;
    const changed = (): void => {
      for (const observer of [...this.observers]) if (this.observers.has(observer)) observer();
    };
    // Each is judged alone, so that neither is blamed for the other, or hidden by it.
    const accept = (profile?: Profile, policy?: Policy): string[] =>
      [undefined, ''].flatMap(serverName => this.translate(serverName, profile, policy).skipped);
    const { host = '', port = 0 } = splitHostPort(name) ?? {};
    const networks = settings.profileNetworks;
    if (isIP(host) && networks.length > 0 && !within(networks)(host)) {
      const endpoint = { addr: { ip: toWireIp(host), port } };
      const assumed = { endpoint, routes: NONE, dstOverrides: NONE };
      this.assumedProfile = assumed as unknown as Profile;
    } else {
      this.profileFeed = new LatestFeed(
        GET_PROFILE,
        name,
        controller,
        destinationRequest(name, contextToken),
        destination.linkerd.proxy.destination.DestinationProfile,
        { changed, accept: profile => accept(profile) },
      );
    }
    const policies = context.controller('policy');
    this.policyFeed =
      policies &&
      new LatestFeed(
        WATCH_POLICY,
        name,
        policies,
        policyRequest(name, workload),
        outbound.linkerd.proxy.outbound.OutboundPolicy,
        { changed, accept: policy => accept(undefined, policy) },
      );
  }

  get feeds(): Feed[] {
    return [this.profileFeed, this.policyFeed].filter(feed => feed !== undefined);
  }

  get profile(): Profile | undefined {
    return this.profileFeed?.value ?? this.assumedProfile;
  }

  get policy(): Policy | undefined {
    return this.policyFeed?.isDeclined ? undefined : this.policyFeed?.value;
  }

  /** The streams that have yet to answer. */
  get unanswered(): Feed[] {
    // A controller that refuses our request has not said that there is no policy to keep to.
    return this.feeds.filter(
      feed => feed.version === 0 && !(feed === this.policyFeed ? feed.isDeclined : feed.final),
    );
  }

  /** Calls `changed` on any news, until the returned function is called. */
  observe(changed: () => void): () => void {
    this.observers.add(changed);
    return () => {
      if (!this.observers.delete(changed) || this.observers.size > 0) return;
      for (const feed of this.feeds) feed.close();
      this.onUnused();
    };
  }

  /** `serverName` is as `listenerSuffix` takes it. */
  translate(
    serverName: string | undefined,
    profile: Profile | undefined,
    policy: Policy | undefined,
  ): Translation {
    const { name, context } = this;
    return translate({
      name,
      serverName,
      profile,
      policy,
      toEndpoint: address => toEndpoint(address, context.identity),
    });
  }
}

/** A Service as one Listener and its clusters: for its requests, or for its other connections. */
export class ServiceListener {
  readonly slot: Slot<Listener>;
  /** The graph holds these. One that the routes have left serves until its successor is warm. */
  private readonly clusters = new Map<string, Slot<Cluster>>();
  private backends: ReadonlyMap<string, Backend> = new Map();
  private served: { profile: Profile | undefined; policy: Policy | undefined } | undefined;
  private untranslatable: XdsError | undefined;

  constructor(
    readonly service: Service,
    private readonly serverName: string | undefined,
    private readonly log: Log,
    onUnused: () => void,
  ) {
    const stop = service.observe(() => this.refresh());
    this.slot = new Slot(service.name + listenerSuffix(serverName), () => {
      onUnused();
      stop();
    });
    this.refresh();
  }

  /** Whether the profile displaces any outbound policy. */
  get isProfileInForce(): boolean {
    const { profile, policy } = this.service;
    return displacesPolicy({ serverName: this.serverName, profile, policy });
  }

  get policyInForce(): Policy | undefined {
    return this.isProfileInForce ? undefined : this.service.policy;
  }

  /** The streams that must answer before the routes are known. */
  get awaited(): Feed[] {
    const { unanswered, policyFeed } = this.service;
    // Only the policy can say whether a connection has TLSRoutes.
    const needsPolicy = this.serverName !== undefined || !this.isProfileInForce;
    return unanswered.filter(feed => needsPolicy || feed !== policyFeed);
  }

  /** The `Get` path of one of its backends, if it has one. */
  pathOf(cluster: string): string | undefined {
    const discovery = this.clusters.get(cluster)?.value?.discovery;
    return discovery?.kind === 'eds' ? discovery.name : undefined;
  }

  cluster(name: string): Slot<Cluster> {
    let slot = this.clusters.get(name);
    if (!slot) {
      this.clusters.set(name, (slot = new Slot(name, () => this.clusters.delete(name))));
      this.fill(slot);
    }
    return slot;
  }

  private refresh(): void {
    const { slot, served, awaited, policyInForce: policy } = this;
    if (awaited.length > 0) return slot.set(slot.value, awaited.find(feed => feed.error)?.error);
    const { profile } = this.service;
    if (!served || served.profile !== profile || served.policy !== policy) {
      this.served = { profile, policy };
      this.publish(profile, policy);
    }
    slot.set(slot.value, this.untranslatable);
  }

  private publish(profile: Profile | undefined, policy: Policy | undefined): void {
    const { service, serverName, slot } = this;
    try {
      const { virtualHost, manager, clusters } = service.translate(serverName, profile, policy);
      this.untranslatable = undefined;
      this.backends = clusters;
      for (const cluster of this.clusters.values()) this.fill(cluster);
      slot.set(listenerOf(slot.name, virtualHost, manager));
    } catch (cause) {
      const problem = `Cannot route to ${quote(service.name)}: ${messageOf(cause)}`;
      this.untranslatable = new XdsError('RESOURCE_INVALID', problem, { cause });
      this.log.warn(problem);
    }
  }

  private fill(slot: Slot<Cluster>): void {
    const backend = this.backends.get(slot.name);
    if (backend?.source.kind === 'refusal') {
      slot.set(undefined, new XdsError(backend.source.code, backend.source.message));
    } else if (backend) {
      const cluster = clusterOf(backend);
      if (!isDeepStrictEqual(cluster, slot.value)) slot.set(cluster);
    } else if (!slot.value) {
      const problem = `${quote(this.service.name)} has no backend ${quote(slot.name)}`;
      slot.set(undefined, new XdsError('RESOURCE_NOT_FOUND', problem));
    }
  }
}

function clusterOf({ cluster: base, source }: Backend): Cluster {
  const cluster = { ...base, label: `Backend ${quote(base.name)}` };
  if (source.kind === 'get') return { ...cluster, discovery: { kind: 'eds', name: source.path } };
  const endpoints = endpointsOf(cluster.name, source.kind === 'fixed' ? [source.endpoint] : []);
  return { ...cluster, discovery: { kind: 'static', endpoints } };
}

function listenerOf(name: string, host: VirtualHost, manager: ConnectionManager): Listener {
  const virtualHosts = [{ ...host, label: `Service ${quote(host.name)}` }];
  const routes = { name, virtualHosts, ignorePort: false, ignoreCase: true, filterOverrides: {} };
  return { name, http: { ...manager, routes } };
}
