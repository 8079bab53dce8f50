'use strict';

// What `registerFilter` promises besides the cases of test/adapters, which run on every adapter.
const { once } = require('node:events');
const { inspect } = require('node:util');
const { Writer } = require('protobufjs');
const t = require('tap');
const { ExtensionConfigType, ListenerType, registerFilter } = require('xds-mesh');
const { cluster, endpoints, route, routes } = require('xds-mesh/testing');
const { withFilters } = require('../adapters/cases/words');
const { until } = require('../support/caller');
const { edge, startGateway, typed } = require('../support/gateway');
const { startHttpBackend } = require('../support/http');
const { callerTls, downstreamTls, manager, startSidecar } = require('../support/sidecar');

const ENVOY = { profile: 'envoy' };
let registrations = 0;

/** Registers a filter under a type of its own, and gives a way to list it. */
function define(definition, type = `registered.Filter${registrations++}`) {
  registerFilter(type, definition);
  const struct = value => typed('udpa.type.v1.TypedStruct', { type_url: `a/${type}`, value });
  const entry = (value, fields) => ({ name: 'f', typed_config: struct(value), ...fields });
  return { type, struct, entry };
}

const answering = { onRequest: (_, config) => ({ status: 200, body: JSON.stringify(config) }) };
const discovered = type => ({
  name: 'f',
  config_discovery: { config_source: { ads: {} }, type_urls: [`a/${type}`] },
});

/** The ECDS resource `f`, whose configuration is these bytes. */
function packed(type, bytes) {
  const any = Writer.create().uint32(10).string(`a/${type}`).uint32(18).bytes(bytes).finish();
  const resource = Writer.create().uint32(10).string('f').uint32(18).bytes(any).finish();
  return { typeUrl: ExtensionConfigType.typeUrl, name: 'f', bytes: resource };
}

t.test('a TypedStruct is given as JSON, and so are the fields of a JSON document', async t => {
  const { type, entry } = define(answering);
  const value = { list: [1, 'two', null, { deep: true }], snake_case: '' };
  const { send, controlPlane } = await startGateway(t, { filters: [entry(value)] });
  t.strictSame(JSON.parse((await send()).body), value);
  await controlPlane.push(edge({ filters: [{ name: 'f', typed_config: typed(type, { a: 1 }) }] }));
  await until(async () => (await send()).body === '{"a":1}');
});

t.test('a `parse` that throws or waits rejects the update, and the last one serves', async t => {
  const { entry } = define({
    ...answering,
    parse({ key, waits }) {
      if (waits) return Promise.reject(new Error('late'));
      if (!key) throw new Error('key is required');
      return key;
    },
  });
  const { send, controlPlane } = await startGateway(t, { filters: [entry({ key: 'a' })] });
  await send();
  const nack = async value =>
    (await controlPlane.push(edge({ filters: [entry(value)] }))).errorDetail?.message;
  t.match(await nack({}), /http_filters\[0\]\.typed_config was refused by .*: key is required/);
  t.match(await nack({ waits: true }), 'must be synchronous');
  t.equal((await send()).body, '"a"');
});

t.test('bytes go through `decode`, and a configuration may come by ECDS', async t => {
  const { type, struct } = define({
    ...answering,
    decode: bytes => ({ word: bytes.toString() }),
    parse: ({ word }) => word.toUpperCase(),
  });
  const { send, controlPlane } = await startGateway(t, { filters: [discovered(type)] });
  await controlPlane.push(packed(type, Buffer.from('one')));
  t.equal((await send()).body, '"ONE"');
  const typed_config = struct({ word: 'two' });
  await controlPlane.push(
    typed('envoy.config.core.v3.TypedExtensionConfig', { name: 'f', typed_config }),
  );
  await until(async () => (await send()).body === '"TWO"');
});

t.test('bytes that nothing can decode fail requests, and are not taken for none', async t => {
  const { type } = define({ onRequest() {} });
  const { statusOf, controlPlane, errors } = await startGateway(
    t,
    { filters: [discovered(type)] },
    ENVOY,
  );
  await controlPlane.push(packed(type, Buffer.alloc(0)));
  t.equal(await statusOf(), 200);
  await controlPlane.push(packed(type, Buffer.from('deny')));
  await until(async () => (await statusOf()) === 500);
  t.match(errors.at(-1).message, 'has no `decode`');
});

t.test('it stands in for an Envoy filter whose override has a type of its own', async t => {
  const type = 'envoy.extensions.filters.http.golang.v3alpha.Config';
  const override = { type: `${type}sPerRoute`, parse: ({ name }) => ({ chosen: name }) };
  const onRequest = (_, config, listed) => ({ status: 200, body: listed[config.chosen ?? 'a'] });
  const { entry } = define({ override, onRequest }, type);
  const typed_per_filter_config = { f: typed(override.type, { name: 'b' }) };
  const table = routes('edge', [
    route('edge', { match: { path: '/b' }, typed_per_filter_config }),
    route('edge'),
  ]);
  const filters = [entry({ a: 'first', b: 'second' })];
  const { send } = await startGateway(t, { filters }, { routes: table });
  t.same([(await send('/a')).body, (await send('/b')).body], ['first', 'second']);
});

t.test('it sees the request and its body, which is still sent on whole', async t => {
  const seen = [];
  const { entry } = define({
    async onRequest(request) {
      const { protocol, method, authority, path, search, peer, headers } = request;
      const [start, whole] = await Promise.all([request.body(2), request.body(100)]);
      seen.push({ protocol, method, authority, path, search, peer });
      seen.push(headers.entries().filter(([name]) => /^(x-a|host)$/.test(name)));
      seen.push([String(start.bytes), start.isWhole, String(whole.bytes), whole.isWhole]);
      whole.bytes.fill(0);
    },
  });
  const { send, port } = await startGateway(t, { filters: [entry()] });
  const headers = { host: 'shop', 'X-A': ['1', '2'] };
  const answer = await send('/a?b=c', { method: 'PUT', body: 'hello', headers });
  t.equal(answer.seen.body, 'hello');
  const peer = { address: '127.0.0.1', localPort: port, secure: false, principals: [] };
  t.strictSame(seen, [
    { protocol: 'http', method: 'PUT', authority: 'shop', path: '/a', search: '?b=c', peer },
    headers['X-A'].map(value => ['x-a', value]),
    ['he', false, 'hello', true],
  ]);
});

t.test('a read of the body that it does not wait for loses none of it', async t => {
  const { entry } = define({ onRequest: request => void request.body(100_000) });
  const { send } = await startGateway(t, { filters: [entry()] });
  const body = 'x'.repeat(500_000);
  t.ok((await send('/', { method: 'PUT', body })).seen.body === body);
});

t.test('it has 5 s, after which its signal aborts and its answer is ignored', async t => {
  const held = [];
  const { entry } = define({
    onRequest: request =>
      request.path === '/held' ? new Promise(pass => held.push({ request, pass })) : undefined,
  });
  const gateway = await startGateway(t, { filters: [entry()] }, { manualClock: true });
  const { statusOf, clock, errors, backend, connect } = gateway;
  const status = statusOf('/held');
  const { request, pass } = await until(() => held[0]);
  clock.advance(4999);
  t.same([await statusOf('/other'), request.signal.aborted], [200, false]);
  clock.advance(1);
  pass();
  t.same([await status, request.signal.reason.name], [500, 'TimeoutError']);
  t.match(errors[0], { code: 'FILTER_FAILED', message: /"f" failed: .* within 5000 ms/ });
  request.headers.set('x-late', 'line\nbreak');
  request.metadata.set('late', { a: 1 });
  t.same([request.headers.get('x-late'), request.metadata.get('late')], [undefined, undefined]);
  await t.rejects(request.body(1), /only during onRequest/);

  const socket = connect('GET /held HTTP/1.1\r\nHost: a\r\n\r\n');
  const { signal } = (await until(() => held[1])).request;
  socket.destroy();
  await once(signal, 'abort');
  t.equal(signal.reason.name, 'AbortError', 'it also aborts when the caller leaves');
  t.same(
    backend.requests.map(({ url }) => url),
    ['/other'],
  );
});

t.test('an edit that comes after its answer does not reach the endpoint', async t => {
  let first;
  const early = define({ onRequest: request => void (first = request) });
  const late = define({ onRequest: () => first.headers.set('x-late', '1') });
  const filters = [early.entry(), late.entry({}, { name: 'g' })];
  const { headersSeen } = await startGateway(t, { filters });
  t.equal((await headersSeen())['x-late'], undefined);
});

t.test('an `onResponse` that throws or waits keeps the response from the caller', async t => {
  const { entry } = define({
    onResponse({ request, headers }) {
      if (request.path === '/waits') return Promise.reject(new Error('late'));
      if (request.path === '/throws') headers.set('content-length', '0');
    },
  });
  const { statusOf } = await startGateway(t, { filters: [entry()] });
  t.same([await statusOf('/waits'), await statusOf('/throws'), await statusOf()], [500, 500, 200]);
});

t.test('a retry on a new route is not judged twice, nor let past other rules', async t => {
  let runs = 0;
  const { entry, struct } = define({ onRequest: ({ path }) => void (path === '/held' && runs++) });
  async function retryOn(fields) {
    const retry_policy = { retry_on: '5xx', retry_back_off: { base_interval: '0.001s' } };
    const table = routes('edge', [route('edge', { action: { retry_policy } })]);
    const gateway = await startGateway(t, { filters: [entry()] }, { ...ENVOY, routes: table });
    const green = await startHttpBackend(t, 'green');
    let held;
    gateway.backend.handler = (req, res, echo) => (req.url === '/held' ? (held = res) : echo());
    const status = gateway.statusOf('/held');
    await until(() => held, 'the first attempt');
    const next = routes('edge', [route('green', fields)]);
    await gateway.controlPlane.push([next, cluster('green'), endpoints('green', [green])]);
    await until(async () => (await gateway.send()).seen?.backend === 'green', 'the new routes');
    held.writeHead(503).end();
    return status;
  }
  t.same([await retryOn({}), runs], [200, 1]);
  t.equal(await retryOn({ typed_per_filter_config: { f: struct({ strict: true }) } }), 500);
});

t.test('a filter does not run on a side that it does not list', async t => {
  const { entry, type } = define({ sides: ['network', 'cluster'], onRequest() {} });
  for (const listed of [entry(), discovered(type)]) {
    const { statusOf, errors } = await startGateway(t, { filters: [listed] }, ENVOY);
    t.equal(await statusOf(), 500);
    t.match(errors[0].message, 'not supported as an HTTP filter');
  }
});

t.test('nor does a served port run one that is only for outbound requests', async t => {
  const { entry } = define({ sides: ['outbound'], onRequest: () => t.fail('it ran') });
  const { push, served, get, warnings } = await startSidecar(t);
  await push({ filter_chains: [{ filters: [manager('a', { filters: [entry()] })] }] });
  await served.ready();
  t.equal((await get()).status, 500);
  t.match(warnings.join(), 'not registered for the side "inbound"');
});

t.test('a network filter judges each connection once, and fails that one alone', async t => {
  const seen = [];
  const { entry } = define({
    sides: ['network'],
    timeoutMs: 100,
    onRequest({ protocol, peer }, { banned }) {
      const name = peer.principals[0].split('/').pop();
      seen.push(`${protocol} ${name}`);
      if (name === 'throws') throw new Error('broken');
      if (name === 'hangs') return new Promise(() => {});
      return name === banned ? { status: 403 } : undefined;
    },
  });
  const { push, served, open, get, warnings } = await startSidecar(t);
  const filters = [entry({ banned: 'eve' }), manager()];
  await push({ filter_chains: [{ transport_socket: downstreamTls(), filters }] });
  await served.ready();
  const ann = await open({ tls: callerTls('ann') });
  t.equal((await ann.get()).status, 200);
  for (const name of ['eve', 'throws', 'hangs']) {
    t.equal((await get({ tls: callerTls(name) })).status, 'closed', name);
  }
  t.equal((await ann.get()).status, 200);
  t.same(seen, ['tcp ann', 'tcp eve', 'tcp throws', 'tcp hangs']);
  t.match(warnings.join(), /"f" failed: broken.*"f" failed: it gave no answer within 100 ms/);
});

t.test("a cluster's filter that waits fails its request, and its signal aborts", async t => {
  let signal;
  const { entry } = define({
    sides: ['cluster'],
    onRequest: request => once((signal = request.signal), 'abort'),
  });
  const { controlPlane, statusOf, errors } = await startGateway(t);
  await controlPlane.push(cluster('edge', withFilters(entry())));
  await until(async () => (await statusOf()) >= 500);
  t.match(errors[0], { code: 'FILTER_FAILED', message: /must not wait/ });
  t.ok(signal.aborted);
});

t.test('its configuration is in no dump, and `explain` does not run it', async t => {
  const { entry } = define({ onRequest: () => t.fail('it ran') });
  const { xds, received } = await startGateway(t, { filters: [entry({ word: 'hunter2' })] });
  const explanation = await xds.explain('http://edge');
  t.match(explanation.links.at(-1).notes, [/Filter "f" .*not tried/]);
  const watch = xds.watch(ListenerType, 'edge');
  const [listener] = await once(watch, 'update');
  await received(ListenerType, 'edge');
  t.notMatch(JSON.stringify(xds.dump()) + inspect(listener, { depth: 20 }), 'hunter2');
});

t.test('one that is registered late takes effect when its resource next changes', async t => {
  const type = 'registered.Late';
  const listed = value => [{ name: 'f', typed_config: typed(type, value) }];
  const { statusOf, controlPlane } = await startGateway(t, { filters: listed() }, ENVOY);
  t.equal(await statusOf(), 500);
  registerFilter(type, { onRequest: () => ({ status: 418 }) });
  t.equal(await statusOf(), 500);
  await controlPlane.push(edge({ filters: listed({ version: 2 }) }));
  await until(async () => (await statusOf()) === 418);
});

t.test('a registration that makes no sense throws, and registers nothing', async t => {
  const onRequest = () => {};
  const { type: taken } = define({ onRequest });
  const FILTERS = 'envoy.extensions.filters';
  for (const [type, definition, message] of [
    [taken, { onRequest }, /already a filter/],
    [`${FILTERS}.http.rbac.v3.RBAC`, { onRequest }, /is built in/],
    [`${FILTERS}.http.rbac.v3.RBACPerRoute`, { onRequest }, /is built in/],
    [`${FILTERS}.http.router.v3.Router`, { onRequest }, /is built in/],
    [`${FILTERS}.network.tcp_proxy.v3.TcpProxy`, { onRequest }, /is built in/],
    ['type.googleapis.com/acme.Auth', { onRequest }, /name of a message/],
    ['registered.Bad', undefined, /a definition/],
    ['registered.Bad', { onrequest: onRequest }, /an `onRequest` or/],
    ['registered.Bad', { onRequest: true }, /`onRequest` to be a function/],
    ['registered.Bad', { onRequest, sides: ['server'] }, /`sides`/],
    ['registered.Bad', { onRequest, timeoutMs: Infinity }, /`timeoutMs`/],
    ['registered.Bad', { onRequest, override: { type: taken } }, /already a filter/],
  ]) {
    t.throws(() => registerFilter(type, definition), { name: 'TypeError', message });
  }
  registerFilter('registered.Bad', { onRequest });
});
