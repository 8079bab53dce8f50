const t = require('tap');
const testing = require('xds-mesh/testing');
const { encodeAny, encodeJson, typeOf } = require('../../dist/wire/json');

const { ManualClock, cluster, endpoints, listener, route, routes, service } = testing;
const CLUSTER = 'envoy.config.cluster.v3.Cluster';
const hex = json => Buffer.from(encodeJson(CLUSTER, json)).toString('hex');

function decoded(json) {
  const { typeUrl, bytes } = encodeAny(json);
  return typeOf(typeUrl).decode(bytes);
}

t.test('both spellings of a field give the same protobuf bytes', async t => {
  // name = 1, type = 2, connect_timeout = 4 { seconds = 1, nanos = 500000000 }
  const expected = '0a0161' + '1003' + '2208' + '0801' + '1080cab5ee01';
  t.equal(hex({ name: 'a', type: 'EDS', connect_timeout: '1.5s' }), expected);
  t.equal(hex({ name: 'a', type: 3, connectTimeout: '1.5s', lbPolicy: null }), expected);
});

t.test('a field that we do not read is sent empty, unless it has a default value', async t => {
  for (const value of [{ anything: [1] }, {}, [{}], 'text', 7, true]) {
    t.equal(hex({ cleanup_interval: value }), 'a20100');
  }
  for (const value of [false, 0, '', [], null]) t.equal(hex({ cleanupInterval: value }), '');
});

t.test('an Any of a foreign type keeps its type URL, and loses its body', async t => {
  // The second shares its last part with a message of ours.
  for (const typeUrl of ['type.googleapis.com/acme.Socket', 'type.googleapis.com/Cluster']) {
    const transport_socket = { typed_config: { '@type': typeUrl, name: 'x' } };
    const any = decoded(cluster('a', { transport_socket })).transportSocket.typedConfig;
    t.equal(any.type_url, typeUrl);
    t.equal(any.value.length, 0);
  }
});

t.test('a default value that selects a oneof member is kept', async t => {
  const match = { prefix: '', headers: [{ name: 'h', present_match: false }] };
  const [host] = decoded(routes('r', [route('c', { match })])).virtualHosts;
  t.equal(host.routes[0].match.pathSpecifier, 'prefix');
  t.equal(host.routes[0].match.headers[0].headerMatchSpecifier, 'presentMatch');
});

t.test('a map keeps a key named __proto__', async t => {
  const typed_per_filter_config = JSON.parse('{ "__proto__": { "@type": "acme/Filter" } }');
  const message = decoded(routes('r', 'c', { typed_per_filter_config }));
  t.same(Object.keys(message.typedPerFilterConfig), ['__proto__']);
});

t.test('a mistake is reported with its path', async t => {
  const matching = match => routes('r', [route('a'), route('b', { match })]);
  const loop = { '@type': cluster('a')['@type'] };
  loop.transport_socket = { typed_config: loop };
  for (const [json, message] of [
    [matching({ prefx: '/' }), 'virtual_hosts[0].routes[1].match.prefx is not a known field'],
    [matching({ Prefix: '/' }), 'did you mean prefix?'],
    [matching({ prefix: '/', path: '/' }), 'match.path cannot be set together with prefix'],
    [matching({ prefix: 1 }), 'match.prefix is not valid: expected string'],
    [matching({ headers: {} }), 'match.headers must be an array'],
    [matching({ headers: [null] }), 'match.headers[0] must be an object'],
    [matching({ '\x1b[2J': 1 }), 'match.\\u001b[2J is not'],
    [cluster('a', { type: 'EDZ' }), 'type is not valid: unknown enum value: "EDZ" (STATIC, '],
    [cluster('a', { connect_timeout: 5 }), 'connect_timeout is not valid'],
    [{ ...cluster('a'), edsClusterConfig: {} }, 'together with eds_cluster_config'],
    [listener('l', { connectionManager: { rdss: {} } }), 'api_listener.api_listener.rdss is not'],
    [listener('l', { api_listener: { api_listener: { rds: {} } } }), '.@type must be a type URL'],
    [loop, 'is nested more than 100 deep'],
  ]) {
    t.throws(() => encodeAny(json), { message }, message);
  }
});

t.test('endpoints takes addresses, backends and localities', async t => {
  const backend = { address: '[::1]:81', weight: 2, health: 'DRAINING', name: 'ignored' };
  const localities = decoded(
    endpoints('e', ['127.0.0.1:80', { backends: [backend], priority: 1, weight: null }]),
  ).endpoints;
  const summary = localities.map(({ locality, priority, loadBalancingWeight, lbEndpoints }) => {
    const [{ endpoint, healthStatus, loadBalancingWeight: weight }] = lbEndpoints;
    const { address, portValue } = endpoint.address.socketAddress;
    return [
      [locality.zone, priority, loadBalancingWeight?.value],
      [address, portValue, healthStatus, weight?.value],
    ].flat();
  });
  t.strictSame(summary, [
    ['zone-0', 0, 1, '127.0.0.1', 80, 0, undefined],
    ['zone-1', 1, undefined, '::1', 81, 3, 2],
  ]);
  t.throws(() => endpoints('e', ['localhost']), /host:port, but got "localhost"/);
});

t.test('overrides replace fields in either spelling, and undefined drops one', async t => {
  const overrides = { type: undefined, edsClusterConfig: { service_name: 'other' } };
  const [, , built] = service('s', [], { cluster: overrides });
  t.strictSame(built, {
    '@type': `type.googleapis.com/${CLUSTER}`,
    name: 's',
    eds_cluster_config: { service_name: 'other' },
  });
});

t.test('a listener can hold its routes inline', async t => {
  const split = routes('r', [route({ a: 9, b: 1 }, { action: { timeout: '2s' } })]);
  const { value, type_url } = decoded(listener('l', { routes: split })).apiListener.apiListener;
  const manager = typeOf(type_url).decode(value);
  const action = manager.routeConfig.virtualHosts[0].routes[0].route;
  t.equal(manager.rds, null);
  t.equal(Number(action.timeout.seconds), 2);
  t.same(
    action.weightedClusters.clusters.map(({ name, weight }) => `${name}=${weight.value}`),
    ['a=9', 'b=1'],
  );
});

t.test('a manual clock runs each timer at its own time, new ones included', async t => {
  const clock = new ManualClock();
  const times = [];
  const record = () => times.push(clock.now());
  clock.after(30, record);
  clock.after(10, () => clock.after(5, record));
  clock.after(20, record).cancel();
  clock.after(41, record);
  clock.advance(40);
  t.same([times, clock.now(), clock.pending], [[15, 30], 40, 1]);
  t.throws(() => clock.advance(-1), RangeError);
});
