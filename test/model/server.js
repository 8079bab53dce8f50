// A control plane that sends the least that the protocol allows, one response at a time.
const { Root } = require('protobufjs');
const { schema } = require('../../dist/wire/generated/schema');
const { KINDS, build, isListed, kindOf } = require('./resources');

const root = Root.fromJSON(schema);
const message = name => root.lookupType(`envoy.service.discovery.v3.${name}`);
const Wrapper = message('Resource');
const WRAPPER = 'type.googleapis.com/envoy.service.discovery.v3.Resource';
/** A type whose empty responses show, once they are ACKed, that the client has caught up. */
const PING = 'type.googleapis.com/test.Ping';
const KIND_BY_URL = new Map(Object.entries(KINDS).map(([kind, { type }]) => [type.typeUrl, kind]));

/** One kind of resource on one stream. */
class Subscription {
  names = new Set();
  wildcard = false;
  /** What the client is believed to hold, by name. */
  sent = new Map();
  /** Names that it has just asked about. */
  asked = new Set();

  covers(name) {
    return this.wildcard || this.names.has(name);
  }

  forgetUncovered() {
    for (const name of this.sent.keys()) if (!this.covers(name)) this.sent.delete(name);
  }
}

class Stream {
  subscriptions = new Map();
  /** The first request that carried each nonce. */
  replies = new Map();
  canPing = false;
  #nonces = 0;

  constructor(server, call) {
    this.server = server;
    this.call = call;
  }

  receive(bytes) {
    const request = this.constructor.Request.decode(bytes);
    const { typeUrl, responseNonce } = request;
    if (!this.replies.has(responseNonce)) this.replies.set(responseNonce, request);
    if (typeUrl === PING) return void (this.canPing = true);
    const kind = KIND_BY_URL.get(typeUrl);
    const isFirst = !this.subscriptions.has(kind);
    if (isFirst) this.subscriptions.set(kind, new Subscription());
    const subscription = this.subscriptions.get(kind);
    this.subscribe(kind, subscription, request, isFirst);
    subscription.forgetUncovered();
  }

  /** The next response that is owed, trying kinds in `order`. */
  owed(order) {
    for (const kind of order) {
      const subscription = this.subscriptions.get(kind);
      if (!subscription) continue;
      const { sent, asked } = subscription;
      const all = this.server.all(kind).filter(({ name }) => subscription.covers(name));
      const changed = all.filter(({ name, version }) => sent.get(name) !== version);
      const gone = [...sent.keys()].filter(name => !this.server.world.has(name));
      const response = this.respond(kind, subscription, all, changed, gone);
      for (const { name, version } of changed) sent.set(name, version);
      for (const name of gone) sent.delete(name);
      asked.clear();
      if (response) return { kind, removed: [], ...response };
    }
    return undefined;
  }

  heartbeat(kind) {
    const { sent, version = '' } = this.subscriptions.get(kind) ?? {};
    const resources = this.server
      .all(kind)
      .filter(({ name, ttlMs }) => ttlMs && sent?.has(name))
      .map(each => ({ ...each, label: undefined, version: version || each.version }));
    return resources.length > 0 ? { kind, version, resources, removed: [] } : undefined;
  }

  /** Returns the nonce. With no argument, it sends a ping. */
  send({ kind, version = '', resources = [], removed = [] } = {}) {
    const nonce = String(++this.#nonces);
    const typeUrl = kind ? KINDS[kind].type.typeUrl : PING;
    const wrapped = resources.map(({ name, label, version, ttlMs }) => ({
      name,
      version,
      resource: label && { type_url: typeUrl, value: build(name, label) },
      ttl: ttlMs && { seconds: Math.floor(ttlMs / 1000), nanos: (ttlMs % 1000) * 1e6 },
    }));
    const fields = { typeUrl, nonce, ...this.fields(version, wrapped, removed) };
    this.call.write(this.constructor.Response.encode(fields).finish());
    return nonce;
  }
}

class WorldStream extends Stream {
  static Request = message('DiscoveryRequest');
  static Response = message('DiscoveryResponse');

  subscribe(kind, subscription, { resourceNames: names, versionInfo, errorDetail }, isFirst) {
    for (const name of names) if (!subscription.names.has(name)) subscription.asked.add(name);
    subscription.names = new Set(names);
    // An empty list is the wildcard, until the stream has named something.
    subscription.wildcard = names.length === 0 && (isFirst || subscription.wildcard);
    if (!versionInfo && !errorDetail) subscription.sent.clear();
    for (const name of subscription.asked) subscription.sent.delete(name);
    if (!isFirst || !subscription.wildcard) return;
    // Only for a wildcard does a version say what the client holds.
    if (versionInfo !== this.server.versionOf(kind)) return void subscription.asked.add('*');
    subscription.version = versionInfo;
    for (const { name, version } of this.server.all(kind)) subscription.sent.set(name, version);
  }

  respond(kind, subscription, all, changed, gone) {
    const hasNews = isListed(kind) && gone.length + subscription.asked.size > 0;
    if (changed.length === 0 && !hasNews) return undefined;
    const version = (subscription.version = this.server.versionOf(kind));
    const resources = (isListed(kind) ? all : changed).map(each => ({ ...each, version }));
    return { version, resources };
  }

  fields(versionInfo, wrapped) {
    const resources = wrapped.map(each =>
      each.ttl ? { type_url: WRAPPER, value: Wrapper.encode(each).finish() } : each.resource,
    );
    return { versionInfo, resources };
  }
}

class DeltaStream extends Stream {
  static Request = message('DeltaDiscoveryRequest');
  static Response = message('DeltaDiscoveryResponse');

  subscribe(kind, subscription, request) {
    const { names, sent, asked } = subscription;
    for (const name of request.resourceNamesUnsubscribe) names.delete(name);
    for (const name of request.resourceNamesSubscribe) names.add(name);
    subscription.wildcard = names.has('*');
    // Either is answered afresh, the first only if the wildcard still covers the name.
    for (const name of [...request.resourceNamesUnsubscribe, ...request.resourceNamesSubscribe]) {
      if (this.server.world.has(name)) sent.delete(name);
      else if (name !== '*' && subscription.covers(name)) asked.add(name);
    }
    for (const held of Object.entries(request.initialResourceVersions)) sent.set(...held);
  }

  respond(kind, { asked, names }, all, resources, gone) {
    const { world, saysAbsent } = this.server;
    const absent = [...asked].filter(name => !world.has(name) && (saysAbsent || !names.has(name)));
    const removed = [...new Set([...gone, ...absent])];
    return resources.length + removed.length > 0 ? { version: '', resources, removed } : undefined;
  }

  fields(systemVersionInfo, resources, removedResources) {
    return { systemVersionInfo, resources, removedResources };
  }
}

class Server {
  /** Each resource, as `{ name, label, version, ttlMs }`. */
  world = new Map();
  stream;
  isUp = true;
  #changes = { listener: 0, routes: 0, cluster: 0, endpoints: 0 };

  /** With `saysAbsent`, Delta answers for a name that it lacks. `onLink` hears of each stream. */
  constructor({ isDelta, saysAbsent }, onLink) {
    this.Stream = isDelta ? DeltaStream : WorldStream;
    this.saysAbsent = saysAbsent;
    this.onLink = onLink;
  }

  all(kind) {
    return KINDS[kind].names.map(name => this.world.get(name)).filter(Boolean);
  }

  versionOf(kind) {
    return `v${this.#changes[kind]}`;
  }

  /** With no label, it removes the resource. */
  set(name, label, ttlMs) {
    const version = `v${++this.#changes[kindOf(name)]}`;
    if (label) this.world.set(name, { name, label, version, ttlMs });
    else this.world.delete(name);
  }

  /** `call` has `write(bytes)` and `end(code)`. Returns nothing if the server is down. */
  accept(call) {
    this.onLink(this.isUp ? 'up' : 'failing');
    return (this.stream = this.isUp ? new this.Stream(this, call) : undefined);
  }

  closed(stream) {
    if (!stream || this.stream !== stream) return;
    this.stream = undefined;
    this.onLink('down');
  }

  disconnect(code) {
    const { stream } = this;
    this.closed(stream);
    stream?.call.end(code);
  }
}

module.exports = { PING, Server };
