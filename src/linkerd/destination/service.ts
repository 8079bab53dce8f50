import { status } from '@grpc/grpc-js';
import { isDeepStrictEqual } from 'node:util';
import type { Cluster } from '../../resources/model/clusters';
import type { ConnectionManager, Listener, VirtualHost } from '../../resources/model/routes';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { io as destination } from '../../wire/generated/linkerd-destination';
import { io as outbound } from '../../wire/generated/linkerd-outbound';
import type { LinkerdContext } from '../context';
import type { Controller } from '../controller';
import { type Backend, displacesPolicy, translate } from '../routes';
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

/** Translates the profile and outbound policy of one `host:port` into a Listener and clusters. */
export class Service {
  readonly listener: Slot<Listener>;
  readonly profile: LatestFeed<Profile>;
  readonly policy: LatestFeed<Policy> | undefined;
  /** The graph holds these. One that the routes have left serves until its successor is warm. */
  private readonly clusters = new Map<string, Slot<Cluster>>();
  private backends: ReadonlyMap<string, Backend> = new Map();
  private served: { profile: Profile | undefined; policy: Policy | undefined } | undefined;
  private untranslatable: XdsError | undefined;

  constructor(
    readonly name: string,
    controller: Controller,
    private readonly context: LinkerdContext,
    onUnused: () => void,
  ) {
    const { contextToken, workload } = context.config;
    const changed = (): void => this.refresh();
    const policies = context.controller('policy');
    this.listener = new Slot(name, onUnused);
    // Each is judged alone, so that neither is blamed for the other, or hidden by it.
    this.profile = new LatestFeed(
      GET_PROFILE,
      name,
      controller,
      destinationRequest(name, contextToken),
      destination.linkerd.proxy.destination.DestinationProfile,
      { changed, accept: profile => this.translate(profile, undefined).skipped },
    );
    this.policy =
      policies &&
      new LatestFeed(
        WATCH_POLICY,
        name,
        policies,
        policyRequest(name, workload),
        outbound.linkerd.proxy.outbound.OutboundPolicy,
        { changed, accept: policy => this.translate(undefined, policy).skipped },
      );
  }

  get feeds(): Feed[] {
    return this.policy ? [this.profile, this.policy] : [this.profile];
  }

  /** Whether the profile displaces any outbound policy. */
  get isProfileInForce(): boolean {
    return displacesPolicy(this.profile.value);
  }

  get policyInForce(): Policy | undefined {
    return this.isProfileInForce || this.policy?.isDeclined ? undefined : this.policy?.value;
  }

  /** The streams that must answer before the routes are known. */
  get awaited(): Feed[] {
    const { profile, policy } = this;
    // A controller that refuses our request has not said that there is no policy to keep to.
    const lacksPolicy = policy && !policy.value && !policy.isDeclined && !this.isProfileInForce;
    return [...(profile.value || profile.final ? [] : [profile]), ...(lacksPolicy ? [policy] : [])];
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

  close(): void {
    for (const feed of this.feeds) feed.close();
  }

  private refresh(): void {
    const { listener, served, awaited, policyInForce: policy } = this;
    if (awaited.length > 0) {
      return listener.set(listener.value, awaited.find(feed => feed.error)?.error);
    }
    const profile = this.profile.value;
    if (!served || served.profile !== profile || served.policy !== policy) {
      this.served = { profile, policy };
      this.publish(profile, policy);
    }
    listener.set(listener.value, this.untranslatable);
  }

  private translate(
    profile: Profile | undefined,
    policy: Policy | undefined,
  ): ReturnType<typeof translate> {
    const { name, context } = this;
    return translate({
      name,
      profile,
      policy,
      toEndpoint: address => toEndpoint(address, context.identity),
    });
  }

  private publish(profile: Profile | undefined, policy: Policy | undefined): void {
    const { name, listener } = this;
    try {
      const { virtualHost, manager, clusters } = this.translate(profile, policy);
      this.untranslatable = undefined;
      this.backends = clusters;
      for (const slot of this.clusters.values()) this.fill(slot);
      listener.set(listenerOf(name, virtualHost, manager));
    } catch (cause) {
      const problem = `Cannot route to ${quote(name)}: ${messageOf(cause)}`;
      this.untranslatable = new XdsError('RESOURCE_INVALID', problem, { cause });
      this.profile.controller.env.log.warn(problem);
    }
  }

  private fill(slot: Slot<Cluster>): void {
    const backend = this.backends.get(slot.name);
    if (backend) {
      const cluster = clusterOf(backend);
      if (!isDeepStrictEqual(cluster, slot.value)) slot.set(cluster);
    } else if (!slot.value) {
      const problem = `${quote(this.name)} has no backend ${quote(slot.name)}`;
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
  const virtualHosts = [{ ...host, label: `Service ${quote(name)}` }];
  const routes = { name, virtualHosts, ignorePort: false, ignoreCase: true, filterOverrides: {} };
  return { name, http: { ...manager, routes } };
}
