import { isDeepStrictEqual } from 'node:util';
import { addressesOf, isUsable } from '../resources/cluster/endpoints';
import { tlsFor } from '../resources/cluster/socket-match';
import type { Cluster, Endpoint, Endpoints, Locality } from '../resources/model/clusters';
import { NONE } from '../resources/validation';
import type { Clock } from '../util/clock';
import type { Environment } from '../util/environment';
import { CheckedHosts } from './checked-hosts';
import { Host, type HostObserver, type HostOwner } from './host';
import { planLevels } from './levels';
import { createPolicy } from './policies';
import { type ChangeListener, HostGroup, Priority } from './priority';
import type { ClusterServices } from './services';
import type { Connection, Transport } from './transport';

/** A cluster's endpoints, laid out in priorities and localities. Hosts that stay are left alone. */
export class HostSet<C extends Connection> implements HostOwner<C>, HostObserver<C> {
  priorities: readonly Priority<C>[] = NONE;
  /** This has the hosts in no group too: draining, outside a subset, or failing their checks. */
  hosts = new Map<string, Host<C>>();
  checks: CheckedHosts | undefined;
  private byAddress: Map<string, Host<C>> | undefined;

  constructor(
    public cluster: Cluster,
    public endpoints: Endpoints,
    readonly transport: Transport<C> & { readonly services: ClusterServices },
    private readonly env: Environment,
    private readonly listener: ChangeListener,
  ) {
    this.followChecks();
    this.layOut(false);
  }

  get clock(): Clock {
    return this.env.clock;
  }

  update(cluster: Cluster, endpoints: Endpoints): void {
    const same = (field: keyof Cluster): boolean =>
      isDeepStrictEqual(cluster[field], this.cluster[field]);
    const samePolicy = same('policy') && same('hashPolicies');
    const isOutdated =
      !same('connection') ||
      (cluster.reconnectsOnHostChange && !listSameHosts(endpoints, this.endpoints));
    const sameHosts =
      endpoints === this.endpoints &&
      same('affinityHealth') &&
      same('panicThreshold') &&
      cluster.security === this.cluster.security &&
      cluster.healthChecks === this.cluster.healthChecks;
    this.cluster = cluster;
    this.endpoints = endpoints;
    if (!sameHosts) this.followChecks();
    if (!samePolicy || !sameHosts) this.layOut(samePolicy);
    if (isOutdated) for (const host of this.hosts.values()) host.disconnect();
  }

  /** The host that a session is tied to, if it can still take its calls (gRFC A55, A61). */
  forSession(addresses: readonly string[]): Host<C> | undefined {
    this.byAddress ??= new Map(
      [...this.hosts.values()].flatMap(host => addressesOf(host.endpoint).map(at => [at, host])),
    );
    for (const address of addresses) {
      const host = this.byAddress.get(address);
      if (!host || host.state === 'failed' || host.failingChecks) continue;
      if (this.cluster.affinityHealth.includes(host.endpoint.health)) return host;
    }
    return undefined;
  }

  /** Gives an endpoint's key in `hosts`. */
  keyOf(endpoint: Endpoint, locality: Locality): string {
    return keyOf(endpoint) + tlsKeyOf(this.cluster, endpoint, locality);
  }

  hostChanged(): void {
    this.listener.changed();
  }

  close(): void {
    this.checks?.close();
    for (const host of this.hosts.values()) discard(host);
    this.retire(this.priorities, []);
  }

  /** What the health checks say of an endpoint has changed. */
  verdictsChanged(): void {
    this.layOut(true);
    this.listener.changed();
  }

  private followChecks(): void {
    if (this.cluster.healthChecks) {
      (this.checks ??= new CheckedHosts(this, this.transport.services.health)).update();
    } else {
      this.checks?.close();
      this.checks = undefined;
    }
  }

  private layOut(keepPolicies: boolean): void {
    const { hosts: oldHosts, priorities: oldPriorities, cluster, env, listener } = this;
    const oldGroups = oldPriorities.map(({ groups }) => groups);
    this.hosts = new Map();
    this.byAddress = undefined;
    const plans = planLevels(this.checks?.judged() ?? this.endpoints, cluster);
    this.priorities = plans.map((plan, index) => {
      const priority = oldPriorities[index] ?? new Priority<C>(env, listener);
      const kept = new Map(keepPolicies ? priority.groups.map(old => [old.key, old]) : []);
      const groups = plan.groups.map(({ key, localities, fullWeight, headroom }) => {
        const group = kept.get(key) ?? this.createGroup(key);
        group.fullWeight = fullWeight;
        group.headroom = headroom;
        const hosts = localities.flatMap(locality => this.adopt(locality, oldHosts));
        group.setHosts(hosts, plan.localities);
        return group;
      });
      priority.setGroups(groups, plan);
      return priority;
    });
    for (const { key, endpoint, locality } of this.checks?.failing() ?? NONE) {
      if (!this.hosts.has(key)) this.keep(key, endpoint, locality, oldHosts);
    }
    for (const host of oldHosts.values()) discard(host);
    for (const host of this.hosts.values()) {
      const isUnused = host.observer === this && !host.pinned && isUsable(host.endpoint);
      if (isUnused) host.disconnect();
    }
    this.retire(
      oldPriorities.slice(this.priorities.length),
      oldGroups.slice(0, this.priorities.length).flat(),
    );
  }

  /** Takes a locality's hosts from `oldHosts` or makes them, and returns those that policies get. */
  private adopt(locality: Locality, oldHosts: Map<string, Host<C>>): Host<C>[] {
    const keepsDraining = this.cluster.affinityHealth.includes('DRAINING');
    const usable: Host<C>[] = [];
    for (const endpoint of locality.endpoints) {
      if (!isUsable(endpoint) && !(keepsDraining && endpoint.health === 'DRAINING')) continue;
      const host = this.keep(this.keyOf(endpoint, locality), endpoint, locality, oldHosts);
      if (isUsable(endpoint)) usable.push(host);
    }
    return usable;
  }

  private keep(
    key: string,
    endpoint: Endpoint,
    locality: Locality,
    oldHosts: Map<string, Host<C>>,
  ): Host<C> {
    const host = oldHosts.get(key) ?? new Host(endpoint, locality, this);
    oldHosts.delete(key);
    this.hosts.set(key, host);
    const before = host.endpoint.http2Keepalive;
    const now = endpoint.http2Keepalive;
    host.endpoint = endpoint;
    host.locality = locality;
    host.observer = this;
    if (before !== now && !isDeepStrictEqual(before, now)) host.disconnect();
    const { check } = host;
    host.check = this.checks?.of(key);
    if (host.check !== check) host.publish();
    return host;
  }

  private createGroup(key: string): HostGroup<C> {
    const { env, listener, cluster } = this;
    const changed = (): void => listener.changed();
    const context = { ...env, hashPolicies: cluster.hashPolicies, changed };
    return new HostGroup<C>(key, createPolicy(cluster.policy, context), listener);
  }

  /** Ends `priorities`, and those of `groups` that are out of use. Their hosts are dealt with apart. */
  private retire(priorities: readonly Priority<C>[], groups: HostGroup<C>[]): void {
    const candidates = groups.concat(priorities.flatMap(priority => priority.groups));
    for (const priority of priorities) {
      priority.setGroups(NONE);
      priority.stop();
    }
    const inUse = new Set(this.priorities.flatMap(priority => priority.groups));
    for (const group of candidates) if (!inUse.has(group)) group.policy.close?.();
  }
}

function listSameHosts(a: Endpoints, b: Endpoints): boolean {
  const keysOf = ({ priorities }: Endpoints): Set<string> =>
    new Set(priorities.flat().flatMap(({ endpoints }) => endpoints.map(keyOf)));
  return a === b || isDeepStrictEqual(keysOf(a), keysOf(b));
}

/** An endpoint is its set of addresses, in whatever order (gRFC A61). */
function keyOf(endpoint: Endpoint): string {
  return endpoint.additionalAddresses.length
    ? addressesOf(endpoint).sort().join()
    : endpoint.address;
}

/** Other TLS settings make another host, so that no connection outlives those it was made under. */
function tlsKeyOf({ security }: Cluster, endpoint: Endpoint, locality: Locality): string {
  if (endpoint.peer) return ` ${endpoint.peer.key}`;
  const tls = security && tlsFor(security, endpoint, locality);
  return tls ? ` ${tls.key}` : '';
}

function discard<C extends Connection>(host: Host<C>): void {
  host.observer = undefined;
  host.disconnect();
}
