// What a target should serve, given the cache: gRFC A74, and "The warming graph" in
// docs/architecture.md. It is worked out afresh after every event, where the client tracks changes.
const GRACE_MS = 250;

const endpointsOf = cluster => cluster.split('/')[0];
const isUsable = entry => entry.state === 'held' || entry.state === 'removed';

class ClusterModel {
  /** The version of the Cluster that serves, and a newer one whose endpoints are still to come. */
  current;
  next;
  /** Unset while it warms. Otherwise `{ endpoints }` or `{ problem }`. */
  outcome;
  graceEndsAt;

  constructor(name) {
    this.name = name;
  }

  /** `isOutgoing` if only routes that are being replaced name it. */
  update(cache, isOutgoing) {
    const cluster = cache.want(this.name);
    const endpointsFor = label => label && cache.want(endpointsOf(label));
    const wasServing = Boolean(this.outcome?.endpoints);
    this.next = undefined;
    if (cluster.label) {
      const isCold = endpointsFor(cluster.label).state === 'pending';
      if (isCold && wasServing && isUsable(endpointsFor(this.current))) this.next = cluster.label;
      else this.current = cluster.label;
    }
    const endpoints = endpointsFor(this.current);
    const { state } = cluster.label ? endpoints : cluster;
    if (state === 'removed' && wasServing && isUsable(endpoints)) {
      this.graceEndsAt ??= cache.now + GRACE_MS;
      if (endpoints.label) this.outcome = { cluster: this.current, endpoints: endpoints.label };
      if (this.next || isOutgoing || cache.now < this.graceEndsAt) return;
    }
    this.graceEndsAt = undefined;
    if (!cluster.label) this.current = undefined;
    if (state === 'held') this.outcome = { cluster: this.current, endpoints: endpoints.label };
    else this.outcome = state === 'pending' ? undefined : { problem: state };
  }

  get needs() {
    return [this.name, ...[this.current, this.next].filter(Boolean).map(endpointsOf)];
  }

  toString() {
    const { cluster, endpoints, problem } = this.outcome;
    return `${this.name}=${problem ?? `${cluster}@${endpoints}`}`;
  }
}

class TargetModel {
  /** Tables, each `{ listener, routes, clusters }`. */
  serving;
  warming;
  /** The last snapshot that a watcher was given, until it is withdrawn. */
  snapshot;
  #clusters = new Map();
  #routesName;
  #graceEndsAt;

  constructor(name) {
    this.name = name;
  }

  update(cache) {
    const awaitsRoutes = this.#followRoutes(cache);
    const newest = this.warming ?? this.serving;
    this.#keepClustersOf(this.serving, this.warming);
    for (const [name, cluster] of this.#clusters) {
      cluster.update(cache, awaitsRoutes || !newest.clusters.includes(name));
    }
    if (this.warming && (!this.serving || this.#isWarm(this.warming))) {
      this.serving = this.warming;
      this.warming = undefined;
      this.#keepClustersOf(this.serving);
    }
    if (!this.serving) this.snapshot = undefined;
    else if (this.#isWarm(this.serving)) {
      const { listener, clusters } = this.serving;
      this.snapshot = [listener, ...clusters.map(name => this.#clusters.get(name))].join(' ');
    }
  }

  get needs() {
    const clusters = [...this.#clusters.values()].flatMap(cluster => cluster.needs);
    return [this.name, this.#routesName, this.serving?.routes, ...clusters].filter(Boolean);
  }

  get deadlines() {
    return [this.#graceEndsAt, ...[...this.#clusters.values()].map(each => each.graceEndsAt)];
  }

  /** Which of the states that are worth reaching it is in. They are counted after each event. */
  get states() {
    const clusters = [...this.#clusters.values()];
    const states = {
      serving: this.serving,
      warmingRoutes: this.warming,
      warmingCluster: clusters.some(({ next }) => next),
      leftRoutes: this.serving && this.serving.routes !== this.#routesName,
      removedRoutes: this.serving && this.#graceEndsAt,
      removedCluster: clusters.some(({ graceEndsAt }) => graceEndsAt),
    };
    return Object.keys(states).filter(name => states[name]);
  }

  /** Returns whether the Listener names routes that are still to come. */
  #followRoutes(cache) {
    const { label: listener } = cache.want(this.name);
    const name = (this.#routesName = listener?.startsWith('r') ? listener : undefined);
    const { state, label } = name ? cache.want(name) : { label: listener };
    // Nothing is served past its TTL, even while its successor warms.
    const served = this.serving?.routes;
    if (served && cache.want(served).state === 'expired') this.serving = undefined;
    this.#graceEndsAt =
      state === 'removed' && this.serving ? (this.#graceEndsAt ?? cache.now + GRACE_MS) : undefined;
    if (label) {
      const table = { listener, routes: name, clusters: label.split('+') };
      const isServed = JSON.stringify(table) === JSON.stringify(this.serving);
      if (this.warming || !isServed) this.warming = table;
    } else {
      const waits = this.serving && (state === 'pending' || cache.now < this.#graceEndsAt);
      if (!waits) this.serving = undefined;
      // Routes that the Listener leaves before they are warm never serve.
      if (!waits || this.warming?.routes !== name) this.warming = undefined;
    }
    return state === 'pending';
  }

  #isWarm({ clusters }) {
    return clusters.every(name => this.#clusters.get(name).outcome);
  }

  #keepClustersOf(...tables) {
    const names = tables.flatMap(table => table?.clusters ?? []);
    const old = this.#clusters;
    this.#clusters = new Map(names.map(name => [name, old.get(name) ?? new ClusterModel(name)]));
  }
}

module.exports = { TargetModel };
