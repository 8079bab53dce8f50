// Plays steps to one client and to the model, and compares them after each event.
const assert = require('node:assert/strict');
const { XdsClient, defineResourceType } = require('xds-mesh');
const { ManualClock } = require('xds-mesh/testing');
const { bootstrapFor } = require('../support/scripted-client');
const { CacheModel } = require('./cache-model');
const { INVALID, KINDS, NAMES, isListed, kindOf } = require('./resources');
const { PING, Server } = require('./server');
const { TargetModel } = require('./target-model');
const { WATCHERS } = require('./watchers');

const PingType = defineResourceType({ typeUrl: PING, decode: String });
/** More than this after one step, and the client and the server are in a loop. */
const MAX_RESPONSES = 60;

const activeTimers = () => process.getActiveResourcesInfo().filter(is => is === 'Timeout').length;

class Run {
  targets = new Map();
  /** By `<what> <name>`, such as `target l0`. */
  watchers = new Map();
  clock = new ManualClock();
  #complaints = [];
  #timersBefore = activeTimers();

  constructor(transport, { isDelta, saysAbsent, order }, counts) {
    this.counts = counts;
    this.transport = transport;
    this.order = order;
    this.cache = new CacheModel(isDelta);
    this.server = transport.server = new Server({ isDelta, saysAbsent }, link => {
      this.cache.linkIs(link);
      this.#updateModel();
    });
    this.xds = new XdsClient({
      bootstrap: bootstrapFor(transport.uri, isDelta ? 'DELTA_GRPC' : 'GRPC'),
      clock: this.clock,
      random: () => 0.5,
      logger: { warn: text => text.includes('listener threw') && this.#complaints.push(text) },
    });
    this.xds.watch(PingType, 'ping');
  }

  /** Returns what each watcher has seen by the end of the step. */
  async play([action, ...details]) {
    if (action === 'wait') await this.#wait(...details);
    else if (action === 'heartbeat') await this.#heartbeat(...details);
    else if (action === 'toggle') await this.#toggle(...details);
    else if (action === 'disconnect') await this.#disconnect(...details);
    else if (action === 'recover') this.server.isUp = true;
    else for (const change of details) this.server.set(...change);
    await this.#answer();
    return [...this.watchers].map(([key, { seen }]) => `${key}: ${seen()}`).join('; ');
  }

  async start() {
    await this.#catchUp();
    // A client that hears nothing would agree with the model at every step.
    assert.ok(this.server.stream, 'the client has not reached the server');
  }

  /** A watcher sees only warm snapshots, so this asks which routes would really take a call. */
  checkServing() {
    if (this.targets.size === 0) return;
    for (const { listener, tables } of this.xds.dump().targets) {
      const clusters = tables[0]?.routes.map(route => route.clusters[0].name);
      const { serving } = this.targets.get(listener);
      assert.deepEqual(clusters, serving?.clusters, `${listener} serves the wrong routes`);
    }
  }

  async close() {
    await this.xds.close();
    await this.transport.drained();
    assert.equal(this.clock.pending, 0, 'a timer is left');
    assert.ok(activeTimers() <= this.#timersBefore, 'a system timer is left');
    assert.equal(this.server.stream, undefined, 'a stream is left');
    assert.equal(this.transport.connections, 0, 'a connection is left');
    const left = this.xds.dump().servers[0].types.filter(t => t.wildcard || t.resources.length);
    assert.deepEqual(left, [], 'a subscription is left');
  }

  async #toggle(what, name) {
    const key = `${what} ${name}`;
    this.watchers.get(key)?.watch.close();
    if (!this.watchers.delete(key)) {
      const complain = text => this.#complaints.push(text);
      this.watchers.set(key, { what, name, ...WATCHERS[what](this.xds, name, complain) });
    }
    if (what === 'target' && !this.targets.delete(name)) {
      this.targets.set(name, new TargetModel(name));
    }
    await this.#catchUp();
  }

  async #disconnect(code, staysDown) {
    if (staysDown) this.server.isUp = false;
    this.server.disconnect(code);
    await this.#catchUp();
  }

  /** Stops at each timer of the client and each deadline of the model. */
  async #wait(ms) {
    const { cache, clock } = this;
    for (const end = cache.now + ms; cache.now < end;) {
      let next = Math.min(end, clock.timers.first?.at ?? end);
      for (const { deadlines } of [cache, ...this.targets.values()]) {
        for (const at of deadlines) if (at > cache.now && at < next) next = at;
      }
      clock.advance(next - cache.now);
      cache.timeIs(clock.now());
      this.#updateModel();
      cache.giveUpOnAbsent();
      await this.#catchUp();
      await this.#answer();
    }
  }

  async #heartbeat() {
    for (const kind of this.order) {
      const response = this.server.stream?.heartbeat(kind);
      if (!response) continue;
      await this.#send(response);
      await this.#answer();
      // A heartbeat for what the client lacks makes it ask again, which Delta can do only by name.
      const { entries, named, wildcards, isDelta } = this.cache;
      for (const { name } of response.resources) {
        const canAsk = named.has(name) || (wildcards.has(kind) && !isDelta);
        if (!canAsk || this.server.world.get(name).label === INVALID) continue;
        assert.ok(entries.get(name)?.label, `${name} has heartbeats, and is not fetched again`);
      }
    }
  }

  async #answer() {
    for (let count = 0, response; (response = this.server.stream?.owed(this.order)); count++) {
      assert.ok(count < MAX_RESPONSES, 'the client asks again without end');
      await this.#send(response);
    }
    if (this.server.stream) this.#checkUpToDate();
  }

  async #send(response) {
    const { stream } = this.server;
    const nonce = stream.send(response);
    const refused = this.cache.receive(response);
    this.counts.add('responses');
    if (refused.length > 0) this.counts.add('nacks');
    await this.#catchUp();
    const reply = stream.replies.get(nonce);
    if (refused.length === 0) return assert.equal(reply?.errorDetail, null, 'an ACK is due');
    // A repeated NACK is held back, and none is sent for a type that the client has just left.
    if (!reply || (!this.cache.isDelta && !reply.errorDetail && !this.#wants(response.kind)))
      return;
    for (const name of refused)
      assert.ok(reply.errorDetail?.message.includes(name), 'a NACK is due');
  }

  async #catchUp() {
    this.#updateModel();
    await this.transport.quiet(this.xds);
    assert.equal(this.#complaints[0], undefined);
    for (const [key, { seen, expected }] of this.watchers) {
      const [actual, wanted] = [seen(), expected(this)];
      if (actual !== wanted) assert.fail(`${key} shows ${actual}, but the model has ${wanted}`);
    }
    for (const target of this.targets.values()) {
      for (const state of target.states) this.counts.add(state);
    }
    if (this.server.stream) for (const kind of this.order) this.#checkSubscription(kind);
  }

  #updateModel() {
    const names = new Set();
    const wildcards = new Set();
    for (const { what, name } of this.watchers.values()) {
      if (what === 'wildcard') wildcards.add(name);
      else names.add(this.cache.want(name).name);
    }
    for (const target of this.targets.values()) {
      target.update(this.cache);
      for (const name of target.needs) names.add(name);
    }
    this.cache.keepOnly(names, wildcards);
  }

  #wants(kind) {
    const { named, wildcards } = this.cache;
    return wildcards.has(kind) || KINDS[kind].names.some(name => named.has(name));
  }

  #checkSubscription(kind) {
    const { named, wildcards, isDelta } = this.cache;
    const subscription = this.server.stream.subscriptions.get(kind);
    // State of the World has no way to leave a wildcard for nothing, or to add names to one.
    if (!isDelta && subscription?.wildcard && (wildcards.has(kind) || !this.#wants(kind))) return;
    const isRight =
      Boolean(subscription?.wildcard) === wildcards.has(kind) &&
      KINDS[kind].names.every(name => Boolean(subscription?.names.has(name)) === named.has(name));
    if (!isRight)
      assert.fail(`it asks for [${[...(subscription?.names ?? [])]}] of [${[...named]}]`);
  }

  /** The model is told what was sent. This shows that the client asked for all that it needed. */
  #checkUpToDate() {
    const { entries, wildcards, named, isDelta } = this.cache;
    for (const name of NAMES) {
      const kind = kindOf(name);
      if (!named.has(name) && !wildcards.has(kind)) continue;
      const { label, ttlMs } = this.server.world.get(name) ?? {};
      const entry = entries.get(name);
      if (label === entry?.label || label === INVALID || (ttlMs && !entry?.label)) continue;
      // A removal may be beyond the protocol to tell, or be waiting for the server's silence.
      if (!label && (isDelta ? entry.absentAt : !isListed(kind))) continue;
      assert.fail(`${name} is left at ${entry?.label}, though the server has ${label}`);
    }
  }
}

module.exports = { Run };
