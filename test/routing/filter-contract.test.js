'use strict';

// What any filter may count on, on every adapter. It is more than `registerFilter` shows, so this
// adds to the table.
const http = require('node:http');
const { Readable } = require('node:stream');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { createProxyHandler } = require('xds-mesh/http');
const { listener, serverListener, service } = require('xds-mesh/testing');
const { FILTERS } = require('../../dist/filters');
const { HeaderList } = require('../../dist/routing/http-headers');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { listen, request, typed } = require('../support/gateway');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { createServer } = require('../support/xds-server');

/** The hooks of the filters `first` and `second`, which each test sets. */
const hooks = { first: {}, second: {} };
const live = name =>
  Object.fromEntries(
    ['onRequest', 'onResponse', 'onEnd'].map(hook => [
      hook,
      (...given) => hooks[name][hook]?.(...given),
    ]),
  );
FILTERS.set('acme.v1', () => ({
  type: 'acme.v1.Probe',
  sides: ['outbound', 'inbound'],
  parse: () => undefined,
  create: (_, { name }) => live(name),
}));
t.teardown(() => FILTERS.delete('acme.v1'));
const filters = Object.keys(hooks).map(name => ({ name, typed_config: typed('acme.v1.Probe') }));
const router = {
  name: 'router',
  typed_config: typed('envoy.extensions.filters.http.router.v3.Router'),
};
const connectionManager = { http_filters: [...filters, router] };
const use = (first, second = {}) => Object.assign(hooks, { first, second });

/** Each adapter gives `send`, which resolves with whether the request was served. */
async function start(t) {
  const mesh = await startHttpMesh(t);
  const [web, rpc] = [await startHttpBackend(t), await startBackend(t, 'blue')];
  const filtered = (name, backend) => [
    listener(name, { connectionManager }),
    ...service(name, [backend]).slice(1),
  ];
  await mesh.controlPlane.push([...filtered('web', web), ...filtered('rpc', rpc)]);
  const handler = createProxyHandler({ listener: 'web', client: mesh.xds, onError: () => {} });
  t.teardown(handler.close);
  const port = await listen(t, http.createServer(handler));
  const served = await createServer(t, mesh).bind();
  await mesh.controlPlane.push(serverListener(served.address, { connectionManager }));
  await served.bound;
  const headers = { 'x-asked': '1' };
  const call = caller => async () => (await caller.call({ metadata: headers })).code === 0;
  const adapters = {
    channel: call(mesh.client('rpc')),
    server: call(served.dial()),
    dispatcher: () => mesh.echo('http://web/', { headers }).then(Boolean, () => false),
    gateway: async () => (await request(port, '/', { headers })).status === 200,
  };
  return { ...mesh, adapters, web, port };
}

t.test('a filter lists headers, shares metadata, calls a cluster and sees the outcome', async t => {
  const { adapters } = await start(t);
  for (const [name, send] of Object.entries(adapters)) {
    let ended;
    const ask = { method: 'GET', authority: 'web', path: '/ask', headers: new HeaderList() };
    const limits = { timeoutMs: 10_000, maxResponseBytes: 10_000 };
    use(
      {
        async onRequest({ request, metadata, services }) {
          metadata.set('listed', new Map(request.headers.pairs()).get('x-asked'));
          const answer = await new Promise(done =>
            services.http('web', { ...ask, ...limits }, done),
          );
          metadata.set('answer', JSON.parse(answer.body).url);
        },
      },
      { onEnd: stream => (ended = stream) },
    );
    t.ok(await send(), name);
    const { metadata, outcome, timings } = await until(() => ended);
    t.same(Object.fromEntries(metadata), { listed: '1', answer: '/ask' });
    const isGrpc = name === 'channel' || name === 'server';
    t.strictSame(
      [outcome.httpStatus, outcome.grpcStatus, outcome.error],
      [200, isGrpc ? 0 : undefined, undefined],
    );
    t.ok(timings.startedAt <= timings.respondedAt && timings.respondedAt <= timings.endedAt);
  }
});

t.test('a filter that throws or rejects fails its request alone', async t => {
  const { adapters } = await start(t);
  const fail = () => {
    throw new Error('broken');
  };
  for (const [name, send] of Object.entries(adapters)) {
    for (const broken of [
      { onRequest: fail },
      { onRequest: async () => fail() },
      { onResponse: fail },
    ]) {
      let ends = 0;
      use({ onEnd: () => ends++ }, broken);
      t.notOk(await send(), `${name}, ${Object.keys(broken)}`);
      await until(() => ends === 1);
    }
    use({ onEnd: fail });
    t.ok(await send(), `${name} serves on`);
  }
});

t.test('a filter reads the start of a body, which is still sent on whole', async t => {
  const { adapters, echo, port } = await start(t);
  let read;
  use({ onRequest: async stream => void (read = await stream.body(8)) });
  const reused = function* (body) {
    const memory = Buffer.alloc(1);
    for (const letter of body) yield memory.fill(letter);
  };
  const { dispatcher } = await start(t);
  const upload = async body => {
    const response = await dispatcher.request({
      origin: 'http://web',
      path: '/',
      method: 'PUT',
      body,
    });
    return JSON.parse(await text(response.body));
  };
  const ways = {
    text: upload,
    iterable: body => upload(reused(body)),
    objects: body => upload(Readable.from([...body])),
    fetch: body => echo('http://web/', { method: 'PUT', body }),
    gateway: async body => (await request(port, '/', { method: 'PUT', body })).seen,
  };
  for (const [name, send] of Object.entries(ways)) {
    for (const body of ['', '12345678', '123456789', 'x'.repeat(name === 'gateway' ? 1e6 : 200)]) {
      const seen = await send(body);
      t.same(
        [seen.body === body, String(read.bytes), read.isWhole],
        [true, body.slice(0, 8), body.length <= 8],
        `${name}, ${body.length} bytes`,
      );
    }
  }
  t.ok(await adapters.server());
  t.equal(read.bytes[0], 0, "a server's filter sees the frame of the first message");
  t.notOk(await adapters.channel(), 'a channel has no body to show, and fails closed');
});
