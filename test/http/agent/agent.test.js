'use strict';

const { AsyncLocalStorage } = require('node:async_hooks');
const { execFile } = require('node:child_process');
const { once } = require('node:events');
const http = require('node:http');
const https = require('node:https');
const { promisify } = require('node:util');
const t = require('tap');
const { ListenerType, XdsError, registerFilter } = require('xds-mesh');
const { MeshAgent } = require('xds-mesh/http');
const { listener, route, routes, service } = require('xds-mesh/testing');
const { answerTo, errorOf, localAgent, lookup, startAgent } = require('../../support/agent');
const { until } = require('../../support/caller');
const { startHttpBackend } = require('../../support/http');
const { serve } = require('../../support/http-upstream');
const { scratch } = require('../../support/scratch');

const count = sockets => Object.values(sockets).flat().length;

/** Runs a function in a new process, which must exit by itself, and gives what it returned. */
async function inProcess(program, ...args) {
  const source = `(${program})(...${JSON.stringify(args)}).then(r => console.log(JSON.stringify(r)))`;
  const options = { cwd: __dirname, env: {} };
  return JSON.parse((await promisify(execFile)(process.execPath, ['-e', source], options)).stdout);
}

t.test('a request that fails after its endpoint has had it is not said to be refused', async t => {
  registerFilter('agent.Broken', {
    onResponse() {
      throw new Error('broken');
    },
  });
  const { open, controlPlane, backend } = await startAgent(t);
  const type = name => `type.googleapis.com/${name}`;
  const typed_config = { '@type': type('xds.type.v3.TypedStruct'), type_url: type('agent.Broken') };
  const router = {
    name: 'router',
    typed_config: { '@type': type('envoy.extensions.filters.http.router.v3.Router') },
  };
  await controlPlane.push(
    listener('orders', {
      connectionManager: { http_filters: [{ name: 'broken', typed_config }, router] },
    }),
  );
  t.match(await errorOf(open().end()), { code: 'ECONNRESET', cause: { code: 'FILTER_FAILED' } });
  t.equal(backend.requests.length, 1);
});

t.test('each request on a kept socket takes its own route', async t => {
  const { ask, controlPlane, xds } = await startAgent(t);
  const toGreen = route('green', { match: { prefix: '/green' } });
  await controlPlane.push(service('green', [await startHttpBackend(t, 'green')]));
  await controlPlane.push(routes('orders', [toGreen, route('orders')]));
  await xds.ready('orders');
  const seen = [];
  for (const path of ['/', '/green', '/']) {
    const { headers, req } = await ask({ path });
    seen.push([headers['x-backend'], req.reusedSocket]);
  }
  t.strictSame(seen, [
    ['blue', false],
    ['green', true],
    ['blue', true],
  ]);
});

t.test("the pool's own options apply", async t => {
  const single = await startAgent(t, { agent: { maxSockets: 1 } });
  const answers = await Promise.all([single.ask(), single.ask(), single.ask()]);
  t.equal(new Set(answers.map(({ req }) => req.socket)).size, 1);

  const { ask, backend } = await startAgent(t, { agent: { keepAlive: false } });
  const [first, second] = [await ask(), await ask()];
  t.not(first.req.socket, second.req.socket);
  t.equal(first.headers.connection, 'close');
  await until(() => first.req.socket.destroyed);
  t.equal(backend.requests[0].headers.connection, 'keep-alive', "the mesh's connection stays");
});

t.test('a timeout of the request or of the agent is emitted', async t => {
  const own = await startAgent(t);
  const shared = await startAgent(t, { agent: { timeout: 10 } });
  own.hold();
  shared.hold();
  const ways = [() => own.open({ timeout: 10 }), () => own.open().setTimeout(10), shared.open];
  for (const open of ways) {
    const request = open();
    await once(request.end(), 'timeout');
    t.equal((await errorOf(request.destroy())).code, 'ECONNRESET');
  }
});

t.test('what the mesh cannot route is a system error whose cause says why', async t => {
  const { open } = await startAgent(t, { route: { match: { path: '/items' } } });
  const error = await errorOf(open().end());
  t.match(error, { code: 'ECONNREFUSED', cause: { code: 'NO_ROUTE' } });
  t.ok(error.cause instanceof XdsError);

  const code = await inProcess(async () => {
    const agent = new (require('xds-mesh/http').MeshAgent)();
    const request = require('node:http').get('http://orders/', { agent, lookup() {} });
    return (await require('node:events').once(request, 'error'))[0].cause.code;
  });
  t.equal(code, 'BOOTSTRAP_MISSING');
});

t.test('a request that is aborted at any stage leaves nothing held', async t => {
  const circuit_breakers = { thresholds: [{ max_requests: 1 }] };
  const mesh = await startAgent(t, { cluster: { circuit_breakers }, agent: { maxHosts: 1 } });
  const { agent, backend, held, open, resource } = mesh;
  const abort = request => new Promise(resolve => request.destroy().on('close', resolve));
  const start = (...args) => open(...args).on('error', () => {});
  mesh.hold();

  await abort(start().end());
  const waiting = start({}, 'http://unknown/').end();
  await until(() => resource(ListenerType, 'unknown'));
  await abort(waiting);

  const uploading = start({ method: 'POST' });
  uploading.write('part');
  const { req } = await held(1);
  await abort(uploading);
  t.equal((await errorOf(req)).code, 'ECONNRESET', 'the upload does not look whole');

  const unanswered = start().end();
  await held(2);
  await abort(unanswered);

  const downloading = start().end();
  (await held(3)).res.write('part');
  await once(downloading, 'response');
  await abort(downloading);

  await until(() => backend.sockets.size === 0 && !resource(ListenerType, 'unknown'));
  t.equal(count(agent.sockets), 0);
  backend.handler = undefined;
  t.equal((await mesh.ask()).statusCode, 200, 'the one place under the breaker is free');
});

t.test('a scan of hosts leaves its sockets and subscriptions bounded', async t => {
  const options = { agent: { maxHosts: 4, maxFreeSockets: 5 } };
  const { agent, backend, controlPlane, open, resource } = await startAgent(t, options);
  const names = Array.from({ length: 30 }, (_, i) => `host-${i}`);
  await controlPlane.push(names.map(name => service(name, [backend])));
  await Promise.all(names.map(name => answerTo(open({}, `http://${name}/`))));
  await until(() => Object.keys(agent.freeSockets).length === 5);
  t.strictSame(Object.keys(agent.sockets), []);
  await until(() => names.filter(name => resource(ListenerType, name)).length <= 4);
});

t.test('destroy() fails what is in flight and frees all, and the agent still works', async t => {
  const { agent, ask, backend, held, hold, open, resource } = await startAgent(t);
  hold();
  const failed = errorOf(open().end());
  await held();
  agent.destroy();
  t.equal((await failed).code, 'ECONNRESET');
  await until(() => backend.sockets.size === 0 && !resource(ListenerType, 'orders'));
  backend.handler = undefined;
  t.equal((await ask()).statusCode, 200);
});

t.test('destroy() also fails the requests that wait for a socket', async t => {
  const { agent, backend, held, hold, open } = await startAgent(t, { agent: { maxSockets: 1 } });
  hold();
  const errors = [0, 1, 2].map(() => errorOf(open().end()));
  await held();
  agent.destroy();
  for (const error of errors) t.equal((await error).code, 'ECONNRESET');
  t.equal(backend.requests.length, 1);
});

t.test('other hosts and Unix sockets go to the fallback', async t => {
  const fallback = localAgent({ keepAlive: true });
  t.teardown(() => fallback.destroy());
  const { ask, open } = await startAgent(t, { agent: { hosts: ['orders'], fallback } });
  const outside = await startHttpBackend(t, 'outside');
  const socketPath = scratch(t)('socket');
  const local = http.createServer((_, res) => res.end('unix'));
  await serve(t, local, socketPath);

  t.match((await answerTo(open({}, `http://${outside.address}/`))).body, /outside/);
  t.equal((await ask({ socketPath })).body, 'unix');
  t.match((await ask({ hostname: 'ORDERS.' })).body, /blue/);
  await until(() => count(fallback.freeSockets) === 2);
});

t.test('as the global agent, it leaves other hosts to the one that it replaced', async t => {
  const { xds } = await startAgent(t);
  const outside = await startHttpBackend(t, 'outside');
  const { globalAgent } = http;
  t.teardown(() => (http.globalAgent = globalAgent));
  const original = (http.globalAgent = localAgent());
  const agents = [0, 1].map(
    () => (http.globalAgent = new MeshAgent({ client: xds, hosts: ['orders'] })),
  );
  t.teardown(() => agents.forEach(agent => agent.destroy()));
  for (const agent of [undefined, ...agents]) {
    const { req, body } = await answerTo(http.request(`http://${outside.address}/`, { agent }));
    t.match(body, /outside/);
    t.equal(req.agent, original);
  }
  t.match((await answerTo(http.request('http://orders/', { lookup }))).body, /blue/);
});

t.test('as the global agent, its options also hold for a request with `agent: false`', async t => {
  const { xds } = await startAgent(t);
  const outside = await startHttpBackend(t, 'outside');
  const { globalAgent } = http;
  t.teardown(() => (http.globalAgent = globalAgent));
  const agent = (http.globalAgent = new MeshAgent({ client: xds, hosts: ['orders'] }));
  t.teardown(() => agent.destroy());
  const ask = host => answerTo(http.request(`http://${host}/`, { agent: false, lookup }));

  t.match(await ask('orders'), { body: /blue/, headers: { connection: 'close' } });
  t.match(await ask(outside.address), { body: /outside/, headers: { connection: 'close' } });
  await until(() => count(agent.sockets) + count(agent.freeSockets) === 0);
});

t.test("a failure on a reused socket is heard in its own request's async context", async t => {
  const { ask, backend, open } = await startAgent(t);
  const storage = new AsyncLocalStorage();
  t.teardown(() => storage.disable());
  await storage.run('first', ask);
  backend.handler = req => req.socket.destroy();
  const request = storage.run('second', open).end();
  const heard = ['error', 'close'].map(
    event => new Promise(resolve => request.on(event, () => resolve(storage.getStore()))),
  );
  t.strictSame(await Promise.all(heard), ['second', 'second']);
  t.ok(request.reusedSocket);
});

const skip = !process.allowedNodeEnvironmentFlags.has('--use-env-proxy') && 'Node has no proxyEnv';
t.test("the fallback's egress proxy still applies", { skip }, async t => {
  const [proxy, direct] = [await startHttpBackend(t, 'proxy'), await startHttpBackend(t, 'direct')];
  const proxyEnv = { http_proxy: `http://me:pw@${proxy.address}`, no_proxy: direct.address };
  const agent = { hosts: ['orders'], fallback: localAgent({ proxyEnv }) };
  const { open } = await startAgent(t, { agent });
  const seen = async url => JSON.parse((await answerTo(open({}, url))).body);
  t.match(await seen('http://far.invalid/a'), {
    backend: 'proxy',
    url: 'http://far.invalid/a',
    headers: { 'proxy-authorization': `Basic ${btoa('me:pw')}` },
  });
  for (const url of [`http://${direct.address}/a`, 'http://orders/a']) {
    const { url: target, headers } = await seen(url);
    t.strictSame([target, headers['proxy-authorization']], ['/a', undefined]);
  }
});

t.test('an https: URL is refused, however the agent is given it', async t => {
  const { agent } = await startAgent(t, { agent: { protocol: 'https:' } });
  const wrapper = { addRequest: (...args) => agent.addRequest(...args) };
  for (const each of [agent, wrapper]) {
    const request = () => https.request('https://orders/', { agent: each, lookup });
    t.throws(request, { code: 'ERR_INVALID_PROTOCOL' });
  }
});

t.test('bad options and hosts are refused by name', async t => {
  for (const [name, value] of Object.entries({
    client: {},
    listener: '',
    hosts: 'orders',
    fallback: {},
    maxHosts: 0,
    maxRetryBodyBytes: -1,
    proxyEnv: {},
    scheduling: 'random',
  })) {
    t.throws(() => new MeshAgent({ [name]: value }), new RegExp(name, 'i'), name);
  }
  const { open } = await startAgent(t);
  for (const hostname of ['evil@orders', 'orders/x', 'orders:80']) {
    t.throws(() => open({ hostname }), { code: 'ERR_INVALID_URL' }, hostname);
  }
});

t.test('a traced request has one span and one traceparent, and holds no process', async t => {
  const { backend, controlPlane } = await startAgent(t);
  backend.server.on('upgrade', (_, socket) =>
    socket.write('HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n', () =>
      socket.pipe(socket),
    ),
  );
  const { spans, traceparent, isRecording } = await inProcess(async bootstrap => {
    const sdk = require('@opentelemetry/sdk-trace-node');
    const exporter = new sdk.InMemorySpanExporter();
    const spanProcessors = [new sdk.SimpleSpanProcessor(exporter)];
    const provider = new sdk.NodeTracerProvider({ spanProcessors });
    provider.register();
    new (require('@opentelemetry/instrumentation-http').HttpInstrumentation)();
    new (require('@opentelemetry/instrumentation-undici').UndiciInstrumentation)();
    const { once } = require('node:events');
    const client = new (require('xds-mesh').XdsClient)({ bootstrap });
    const agent = new (require('xds-mesh/http').MeshAgent)({ client });
    const get = headers => require('http').get('http://orders/', { agent, headers, lookup() {} });

    const [response] = await once(get(), 'response');
    const { headers } = await require('node:stream/consumers').json(response);
    await provider.forceFlush();
    const spans = exporter.getFinishedSpans().map(span => span.spanContext().spanId);

    const [, socket] = await once(get({ connection: 'upgrade', upgrade: 'echo' }), 'upgrade');
    socket.write('x');
    const span = await new Promise(resolve =>
      socket.on('data', () => resolve(provider.getTracer('app').startSpan('message'))),
    );
    socket.destroy();
    await once((await once(get(), 'response'))[0].resume(), 'end');
    // Nobody reads this one, so its socket never goes back to the pool.
    await once(get(), 'response');
    return { spans, traceparent: headers.traceparent, isRecording: span.isRecording() };
  }, controlPlane.bootstrap());
  t.equal(spans.length, 1);
  t.match(traceparent, new RegExp(`^00-\\w+-${spans[0]}-01$`));
  t.ok(isRecording, "the application's own listeners are still traced");
});
