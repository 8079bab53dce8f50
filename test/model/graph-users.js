// Users come and go on one Listener's graph while its scopes, VHDS hosts, ECDS configs and
// aggregates change. Whatever the order, each must end up with what a new graph would give it.
const assert = require('node:assert/strict');
const fc = require('fast-check');
const { XdsError, ...types } = require('xds-mesh');
const { ManualClock } = require('xds-mesh/testing');
const { HttpTargets } = require('../../dist/http/targets');
const { Targets } = require('../../dist/watchers/graph/targets');

const HOSTS = ['a', 'b', 'c'];
const KEYS = ['k1', 'k2'];

const hosting = (domain, ...names) => ({
  name: `${domain}>${names}`,
  domains: [domain],
  routes: [{ action: { kind: 'forward', clusters: names.map(name => ({ name })) } }],
});
const routes = name => [
  { name, virtualHosts: [hosting('*', 'c1')] },
  { name, virtualHosts: [hosting('a', 'c2'), hosting('b', 'c1', 'c3')] },
  { name, virtualHosts: [hosting('c', 'c3')], vhds: {} },
];
const scopes = (name, key) => [
  { name, key: [key], routes: 'r1' },
  { name, key: [key], routes: 'r2', onDemand: true },
  { name, key: [key], routes: { name: 'inline', virtualHosts: [hosting('*', 'c2')] } },
];
const clusters = (name, ...members) =>
  [
    { kind: 'eds', name: 'e1' },
    { kind: 'eds', name: 'e2' },
    { kind: 'aggregate', clusters: members },
  ].map(discovery => ({ name, discovery, policy: {} }));
const fragments = [{ header: 'key', separator: '', element: 0 }];
const discovered = { name: 'f', discovery: { name: 'f', types: ['t'], warms: true } };
const managers = [
  { routes: 'r1' },
  { routes: 'r2' },
  { routes: 'r2', filters: [discovered] },
  { routes: routes('inline')[1] },
  { scoped: { name: 'srds', fragments } },
  { scoped: { name: 'list', fragments, scopes: scopes('s1', 'k1').slice(0, 1) } },
];

/** Each resource's type, name and possible values, as they are once decoded. */
const RESOURCES = [
  ['Listener', 'l', managers.map(http => ({ name: 'l', http: { filters: [], ...http } }))],
  ['ExtensionConfig', 'f', [{ type: 't', filter: {} }]],
  ['RouteConfiguration', 'r1', routes('r1')],
  ['RouteConfiguration', 'r2', routes('r2')],
  ['ScopedRouteConfiguration', 's1', scopes('s1', 'k1')],
  ['ScopedRouteConfiguration', 's2', scopes('s2', 'k2')],
  ...['r1/a', 'r1/b', 'r2/a', 'r2/b'].map(name => [
    'VirtualHost',
    name,
    [hosting('*', 'c1'), hosting('a', 'c3')],
  ]),
  ['Cluster', 'c1', clusters('c1', 'c2', 'c3')],
  ['Cluster', 'c2', clusters('c2', 'c3')],
  ['Cluster', 'c3', clusters('c3', 'c1')],
  ['Endpoints', 'e1', [{ priorities: [] }]],
  ['Endpoints', 'e2', [{ priorities: [] }]],
];

/** Stands in for the store. A resource has neither value nor error until it is first set. */
class FakeResources {
  states = RESOURCES.map(([type, name]) => ({ type: types[`${type}Type`], name }));
  subscriptions = new Set();

  subscribe(type, name, subscriber) {
    const states = this.states.filter(s => s.type === type && (name === '*' || s.name === name));
    const subscription = {
      __proto__: name === '*' ? { type, name, answered: true } : states[0],
      subscriber,
      covered: () => states,
      cancel: () => this.subscriptions.delete(subscription),
    };
    this.subscriptions.add(subscription);
    return subscription;
  }

  /** `version` is the place of a value, or the code of the error that takes its place. */
  set(index, version) {
    const state = this.states[index];
    const values = RESOURCES[index][2];
    const isLost = typeof version === 'string';
    state.value = isLost ? undefined : structuredClone(values[version % values.length]);
    state.error = isLost ? new XdsError(version, `${state.name} is gone`) : undefined;
    for (const { covered, subscriber } of [...this.subscriptions]) {
      if (covered().includes(state)) subscriber.changed('update', state);
    }
  }

  get names() {
    return [...new Set([...this.subscriptions].map(({ name }) => name))].sort();
  }
}

const requestFor = (authority, key) => ({ authority, path: '/', firstHeader: () => key });
const showCluster = ({ name, error, members, cluster }) =>
  error?.message ?? members?.map(showCluster) ?? `${name} ${cluster.discovery.name}`;

function show({ table, error, paused }) {
  if (!table) return error?.message ?? 'waiting';
  const cells = [...table.cells.values()];
  assert.ok(!cells.some(cell => cell.retired), 'A table in service has a retired cell');
  const filters = table.http.filters.map(({ problem }) => problem);
  const shown = cells.map(cell => [cell.paused, cell.resolved && showCluster(cell.resolved)]);
  return [paused, table.virtualHost.name, filters, shown];
}

/** One client's graph, with a channel for each host and a dispatcher that keeps two hosts. */
class Users {
  channels = new Map();
  waiting = 0;

  constructor(resources, clock) {
    this.env = { clock, log: { warn: assert.fail } };
    this.targets = new Targets(this.env, () => resources);
  }

  openTarget(_, host, observer) {
    return this.targets.open({ listenerName: 'l', host }, observer, error => error);
  }

  toggleChannel(host) {
    this.channels.get(host)?.handle.release();
    if (this.channels.delete(host)) return;
    const channel = { heard: undefined };
    const targetChanged = () => (channel.heard = this.view(channel));
    channel.handle = this.openTarget('l', host, { targetChanged });
    this.channels.set(host, channel);
  }

  /** Looking loads the scopes that are on demand. */
  view({ handle }) {
    return KEYS.map(key => show(handle.target.routingFor(requestFor('', key))));
  }

  request(host, key, done) {
    this.dispatcher ??= new HttpTargets(this, { listener: 'l', maxHosts: 2 });
    this.waiting++;
    this.dispatcher.find(requestFor(host, key), found => {
      this.waiting--;
      done?.(found);
    });
  }

  closeDispatcher() {
    this.dispatcher?.close();
    this.dispatcher = undefined;
  }
}

const turn = () => new Promise(setImmediate);
const host = fc.constantFrom(...HOSTS);
const version = fc.oneof(
  { weight: 4, arbitrary: fc.nat(5) },
  fc.constantFrom('RESOURCE_REMOVED', 'RESOURCE_EXPIRED'),
);
const step = fc.oneof(
  { weight: 2, arbitrary: fc.tuple(fc.constant('set'), fc.constant(0), version) },
  { weight: 5, arbitrary: fc.tuple(fc.constant('set'), fc.nat(RESOURCES.length - 1), version) },
  { weight: 2, arbitrary: fc.tuple(fc.constant('channel'), host) },
  { weight: 3, arbitrary: fc.tuple(fc.constant('request'), host, fc.constantFrom(...KEYS)) },
  { weight: 5, arbitrary: fc.constantFrom(['turn'], ['turn'], ['microtask'], ['advance']) },
  fc.constant(['closeDispatcher']),
);
const usersCase = fc.record({
  start: fc.array(fc.option(fc.nat(5)), {
    minLength: RESOURCES.length,
    maxLength: RESOURCES.length,
  }),
  steps: fc.array(step, { maxLength: 60, size: 'max' }),
});

async function checkUsers({ start, steps }, counts) {
  const clock = new ManualClock();
  const resources = new FakeResources();
  const users = new Users(resources, clock);
  start.forEach((given, index) => given === null || resources.set(index, given));
  const actions = {
    set: (...change) => resources.set(...change),
    channel: name => users.toggleChannel(name),
    request: (...request) => users.request(...request),
    closeDispatcher: () => users.closeDispatcher(),
    advance: () => clock.advance(150),
  };
  for (const [name, ...args] of steps) {
    if (name === 'turn') await turn();
    else if (name === 'microtask') await undefined;
    else actions[name](...args);
  }

  resources.states.forEach(({ value, error }, index) => {
    if (!value && !error) resources.set(index, 'RESOURCE_NOT_FOUND');
  });
  // One grace may end in routes that start another.
  for (let i = 0; i < 4; i++) await turn().then(() => clock.advance(250));
  await turn();
  assert.equal(users.waiting, 0, 'A request is still waiting');

  const copy = Object.assign(new FakeResources(), { states: resources.states });
  const fresh = new Users(copy, clock);
  for (const name of users.channels.keys()) fresh.toggleChannel(name);
  await turn();
  for (const [name, { heard }] of users.channels) {
    assert.deepEqual(heard, fresh.channels.get(name).heard, `The channel to ${name} is behind`);
    counts.add(users.channels.get(name).handle.target.scopes ? 'scopedChannels' : 'channels');
  }
  for (const [name, key] of HOSTS.flatMap(each => KEYS.map(key => [each, key]))) {
    const found = [];
    [users, fresh].forEach((each, i) => each.request(name, key, given => (found[i] = given)));
    await turn();
    const [ours, theirs] = [0, 1].map(i => found[i].message ?? show(found[i]));
    assert.deepEqual(ours, theirs, `The host ${name} is behind`);
  }

  for (const each of [users, fresh]) each.closeDispatcher();
  await turn();
  assert.deepEqual(resources.names, copy.names, 'The subscriptions differ');
  for (const name of [...users.channels.keys()]) users.toggleChannel(name);
  await turn();
  assert.deepEqual(resources.names, [], 'Subscriptions outlive their users');
}

module.exports = { checkUsers, usersCase };
