'use strict';

const { execFile } = require('node:child_process');
const { once } = require('node:events');
const { Readable, Writable } = require('node:stream');
const { promisify } = require('node:util');
const axios = require('axios');
const t = require('tap');
const undici = require('undici');
const { WebSocketServer } = require('ws');
const { ListenerType, XdsClient, XdsError } = require('xds-mesh');
const { MeshDispatcher } = require('xds-mesh/http');
const { ControlPlane, cluster, listener, routes, service } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { setEnv } = require('../support/scratch');

const ORDERS = 'http://orders';

async function start(t, options) {
  const mesh = await startHttpMesh(t, options);
  const blue = await startHttpBackend(t, 'blue');
  await mesh.controlPlane.push(service('orders', [blue]));
  const request = options =>
    mesh.dispatcher.request({ origin: ORDERS, path: '/', method: 'GET', ...options });
  const seen = async options => (await request(options)).body.json();
  return { ...mesh, blue, request, seen };
}

/** Resolves with the next response that the backend is asked for, which it leaves to the test. */
const nextResponse = backend =>
  new Promise(resolve => (backend.handler = (_, res) => resolve(res)));

/** Resolves with `read()` once it has stood still for 200 turns of the event loop. */
async function plateau(read) {
  for (let last, still = 0; ; await new Promise(setImmediate)) {
    still = read() === last ? still + 1 : 0;
    last = read();
    if (still === 200) return last;
  }
}

t.test("Node's fetch, undici and axios all reach the mesh", async t => {
  const { dispatcher, echo } = await start(t);
  const expected = { backend: 'blue', url: '/a?b=1', headers: { host: 'orders' }, body: 'hi' };
  const url = `${ORDERS}/a?b=1`;
  const init = { method: 'POST', body: 'hi', dispatcher };
  t.match(await echo(url, init), expected);
  t.match(await (await undici.fetch(url, init)).json(), expected);
  t.match(await (await undici.request(url, init)).body.json(), expected);
  const viaAxios = await axios.post(url, 'hi', { adapter: 'fetch', fetchOptions: { dispatcher } });
  t.match(viaAxios.data, expected);

  let text = '';
  const write = (chunk, _, done) => done(void (text += chunk));
  await undici.stream(url, init, () => new Writable({ write }));
  t.match(JSON.parse(text), expected);

  const piped = undici.pipeline(url, { method: 'POST', dispatcher }, ({ body }) => body).end('hi');
  t.match(JSON.parse(Buffer.concat(await piped.toArray())), expected);
});

t.test('interceptors compose with it, and the result closes it', async t => {
  const { dispatcher, blue } = await start(t);
  blue.handler = (req, res, echo) =>
    req.url === '/old' ? res.writeHead(302, { location: '/new' }).end() : echo();
  const composed = dispatcher.compose(undici.interceptors.redirect({ maxRedirections: 1 }));
  const { body } = await undici.request(`${ORDERS}/old`, { dispatcher: composed });
  t.match(await body.json(), { url: '/new' });
  await composed.close();
  t.ok(dispatcher.closed);
});

t.test('handlers of both kinds get hints, repeated headers, the body and trailers', async t => {
  const { dispatcher, blue } = await start(t);
  blue.handler = (_, res) => {
    res.writeEarlyHints({ link: '</a>; rel=preload' });
    res.writeHead(201, 'Made', {
      'set-cookie': ['a=1', 'b=2'],
      'x-word': 'café',
      trailer: 'x-sum',
    });
    res.addTrailers({ 'x-sum': '7' });
    res.end(Buffer.from('done'));
  };
  const record = makeHandler =>
    new Promise((resolve, reject) => {
      const log = [];
      const handler = makeHandler(
        (...event) => void log.push(event),
        () => resolve(log),
        reject,
      );
      dispatcher.dispatch({ origin: new URL(ORDERS), path: '/', method: 'GET' }, handler);
    });
  const { parseHeaders } = undici.util;
  const old = await record((note, end, onError) => ({
    onConnect: () => note('start'),
    onHeaders: (status, raw, _, text) => note(status, text, parseHeaders(raw)),
    onData: chunk => note(`${chunk}`),
    onComplete: raw => end(note(parseHeaders(raw))),
    onError,
  }));
  const modern = await record((note, end, fail) => ({
    onRequestStart: () => note('start'),
    onResponseStart: (_, status, headers, text) => note(status, text, headers),
    onResponseData: (_, chunk) => note(`${chunk}`),
    onResponseEnd: (_, trailers) => end(note(trailers)),
    onResponseError: (_, error) => fail(error),
  }));
  for (const log of [old, modern]) {
    t.match(log, [
      ['start'],
      [103, 'Early Hints', { link: '</a>; rel=preload' }],
      [201, 'Made', { 'set-cookie': ['a=1', 'b=2'], 'x-word': 'café' }],
      ['done'],
      [{ 'x-sum': '7' }],
    ]);
  }
});

t.test('every form of headers arrives the same', async t => {
  const { seen } = await start(t);
  const pairs = [
    ['X-One', '1'],
    ['x-many', 'a'],
    ['x-many', 'b'],
  ];
  const forms = [
    { 'X-One': 1, 'x-many': ['a', 'b'], 'x-unset': undefined, connection: 'keep-alive' },
    pairs.flat(),
    pairs,
    pairs.values(),
    new Headers(pairs),
    new Map([pairs[0], ['x-many', ['a', 'b']]]),
  ];
  for (const headers of forms) {
    const got = (await seen({ headers })).headers;
    t.same([got['x-one'], got['x-many'], got['x-unset']], ['1', 'a, b', undefined]);
  }
  t.equal((await seen({ query: { a: [1, 2], b: 'x y' } })).url, '/?a=1&a=2&b=x%20y');
});

t.test('every form of body arrives whole', async t => {
  const { seen } = await start(t);
  const bytes = new TextEncoder().encode('..héllo');
  const forms = {
    string: 'héllo',
    buffer: Buffer.from('héllo'),
    view: bytes.subarray(2),
    arrayBuffer: bytes.slice(2).buffer,
    stream: Readable.from(['hé', 'llo']),
    webStream: new Blob(['héllo']).stream(),
    iterable: ['hé', Buffer.from('llo')],
    generator: (async function* () {
      yield 'héllo';
    })(),
    blob: new Blob(['hé', 'llo']),
  };
  for (const [name, body] of Object.entries(forms)) {
    t.equal((await seen({ method: 'PUT', body })).body, 'héllo', name);
  }
  for (const Form of [FormData, undici.FormData]) {
    const form = new Form();
    form.append('say "it"', 'one\ntwo');
    form.append('file', new Blob(['abc'], { type: 'text/csv' }), 'a.csv');
    const { headers, body } = await seen({ method: 'POST', body: form });
    t.equal(Number(headers['content-length']), Buffer.byteLength(body));
    const parsed = await new undici.Response(body, { headers }).formData();
    t.equal(parsed.get('say "it"'), 'one\r\ntwo');
    const file = parsed.get('file');
    t.same([file.name, file.type, await file.text()], ['a.csv', 'text/csv', 'abc']);
  }
});

t.test("a malformed request is refused with undici's error, and reaches no endpoint", async t => {
  const { request, blue } = await start(t);
  const malformed = [
    { headers: { 'x-a': 'b\r\nx-b: c' } },
    { headers: { 'x a': 'b' } },
    { headers: { ':path': '/b' } },
    { headers: ['odd'] },
    { headers: { 'x-a': {} } },
    { headers: { host: ['a', 'b'] } },
    { headers: { 'content-length': '-1' } },
    { headers: { 'transfer-encoding': 'chunked' } },
    { path: '/a b' },
    { path: 'a' },
    { path: '/?a', query: { b: 1 } },
    { method: 'G T' },
    { body: 7 },
    { origin: undefined },
  ];
  for (const options of malformed) {
    await t.rejects(request(options), { code: 'UND_ERR_INVALID_ARG' }, JSON.stringify(options));
  }
  t.same(blue.requests, []);
});

t.test('options that make no sense are refused at once', async t => {
  const bad = [
    { client: {} },
    { listener: '' },
    { hosts: 'orders' },
    { hosts: ['http://orders'] },
    { hosts: ['a*b'] },
    { hosts: [''] },
    { fallback: {} },
    { maxHosts: 0 },
    { maxRetryBodyBytes: -1 },
  ];
  for (const options of bad) {
    t.throws(() => new MeshDispatcher(options), new RegExp(`\`${Object.keys(options)}\``));
  }
});

t.test('`hosts` says what is in the mesh, and https never is', async t => {
  const isInMesh = async (hosts, origin) => {
    const fallback = { dispatch: (_, handler) => handler.onError(new Error('outside')) };
    const dispatcher = new MeshDispatcher({ hosts, fallback, client });
    const error = await dispatcher.request({ origin, path: '/', method: 'GET' }).catch(e => e);
    return error.message !== 'outside' && error.code === 'CLIENT_CLOSED';
  };
  const { xds: client } = await start(t);
  await client.close();
  const list = ['Orders', 'pay:8080', 'web:80', '*.svc.local', 'edge-*', '[::1]'];
  const inside = 'orders ORDERS:9 pay:8080 web web:80 a.b.svc.local:1 edge-1 [::1]:2';
  const outside = 'orders2 pay pay:808 web:81 svc.local a.svcxlocal a.svc.local.test edge-';
  for (const host of inside.split(' ')) t.ok(await isInMesh(list, `http://${host}`), host);
  for (const host of outside.split(' ')) t.notOk(await isInMesh(list, `http://${host}`), host);
  t.ok(await isInMesh(undefined, 'http://anything'));
  t.notOk(await isInMesh([], ORDERS));
  t.ok(await isInMesh(host => host === 'pay:1', 'http://pay:1'));
  for (const hosts of [undefined, list, () => true])
    t.notOk(await isInMesh(hosts, 'https://orders'));
});

t.test('no spelling of a host escapes `hosts`, or names another Listener', async t => {
  const fallback = { dispatch: (_, handler) => handler.onError(new Error('outside')) };
  const spellings = {
    orders: [
      'ORDERS',
      'orders.',
      'orders..:80',
      '%6frders',
      'ｏrders',
      'orders。',
      'a:b@orders:080',
    ],
    '10.0.0.1': ['10.1', '0xa000001', '012.0.0.1', '10.0.0.1.', '[::ffff:10.0.0.1]'],
    '[::1]:81': ['[0:0::01]:081'],
    'xn--caf-dma.svc': ['CAFÉ.svc.'],
  };
  const { controlPlane, xds: client, blue } = await start(t);
  await controlPlane.push(Object.keys(spellings).map(name => service(name, [blue])));
  const lists = [
    Object.keys(spellings),
    ['Orders.', '[::ffff:a00:1]', '[0::0:1]', 'café.svc'],
    ['ord*', '*.0.1', '[::1]', '*.svc.'],
    host => Object.hasOwn(spellings, host),
  ];
  for (const hosts of lists) {
    const dispatcher = new MeshDispatcher({ hosts, fallback, client });
    t.teardown(() => dispatcher.destroy());
    for (const [host, others] of Object.entries(spellings)) {
      for (const other of others) {
        const { body } = await dispatcher.request({
          origin: `http://${other}`,
          path: '/',
          method: 'GET',
        });
        t.equal((await body.json()).headers.host, host, `${other} in ${hosts}`);
      }
    }
  }
});

t.test("under Istio, a URL with no port names port 80's Listener", async t => {
  const { controlPlane, blue } = await start(t);
  await controlPlane.push(service('cart:80', [blue]), service('cart:81', [blue]));
  const node = { id: 'web', metadata: { GENERATOR: 'grpc' } };
  const client = new XdsClient({ bootstrap: controlPlane.bootstrap({ node }) });
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => dispatcher.destroy().then(() => client.close()));
  for (const url of ['http://cart', 'http://cart:80', 'http://cart:81']) {
    t.equal((await fetch(url, { dispatcher })).status, 200, url);
  }
});

t.test("a request may give its own content-length, if it is the body's", async t => {
  const { echo, failure } = await start(t);
  const init = length => ({ method: 'POST', body: 'hello', headers: { 'content-length': length } });
  t.match(await echo(ORDERS, init('5')), { body: 'hello', headers: { 'content-length': /^5$/ } });
  for (const length of ['4', '55', '5, 6']) {
    t.match((await failure(ORDERS, init(length))).message, /content.length/i, length);
  }
});

t.test('as the global dispatcher, it sends other hosts straight to them', async t => {
  const { dispatcher } = await start(t, { dispatcher: { hosts: ['orders'] } });
  const outside = await startHttpBackend(t, 'outside');
  const before = undici.getGlobalDispatcher();
  undici.setGlobalDispatcher(dispatcher);
  t.teardown(() => undici.setGlobalDispatcher(before));
  t.match(await (await fetch(ORDERS)).json(), { backend: 'blue' });
  t.match(await (await fetch(`http://${outside.address}`)).json(), { backend: 'outside' });
});

t.test(
  'as the global dispatcher for every host, it can still poll a REST control plane',
  async t => {
    const controlPlane = await ControlPlane.start({ rest: true });
    t.teardown(() => controlPlane.close());
    const blue = await startHttpBackend(t, 'blue');
    await controlPlane.push(service('orders', [blue]));
    const bootstrap = controlPlane.envoyBootstrap();
    const api_config_source = {
      api_type: 'REST',
      cluster_names: ['xds-rest'],
      refresh_delay: '1s',
    };
    bootstrap.dynamic_resources.lds_config = { api_config_source };
    const client = new XdsClient({ bootstrap, logger: { warn() {} } });
    t.teardown(() => client.close());
    const dispatcher = new MeshDispatcher({ client });
    const before = undici.getGlobalDispatcher();
    undici.setGlobalDispatcher(dispatcher);
    t.teardown(() => dispatcher.destroy(void undici.setGlobalDispatcher(before)));
    t.match(await (await fetch(ORDERS)).json(), { backend: 'blue' });
    t.same(controlPlane.subscriptions(ListenerType), [], 'the Listener did not come over gRPC');
  },
);

t.test('WebSockets and raw upgrades pass through', async t => {
  const { dispatcher, blue } = await start(t);
  const server = new WebSocketServer({ server: blue.server, path: '/chat' });
  server.on('connection', socket => socket.on('message', text => socket.send(`${text}!`)));
  const socket = new undici.WebSocket('ws://orders/chat', { dispatcher });
  await once(socket, 'open');
  socket.send('hi');
  t.equal((await once(socket, 'message'))[0].data, 'hi!');
  socket.close();
  await once(socket, 'close');

  const headers = { 'sec-websocket-version': '13', 'sec-websocket-key': `${'A'.repeat(22)}==` };
  const raw = await undici.upgrade(`${ORDERS}/chat`, { dispatcher, headers });
  t.ok(raw.headers['sec-websocket-accept']);
  raw.socket.on('error', () => {}).destroy();
  await t.rejects(undici.upgrade(`${ORDERS}/other`, { dispatcher, headers }), /bad upgrade/);
  await once(new undici.WebSocket('ws://orders/other', { dispatcher }), 'error');
});

t.test('a slow reader holds back the writer, in each direction', async t => {
  const { request, blue } = await start(t);
  const CHUNKS = 1024;
  const chunk = Buffer.alloc(64 * 1024);
  let made;
  function* source() {
    for (made = 0; made < CHUNKS; made++) yield chunk;
  }
  const sizeOf = stream => stream.reduce((size, { length }) => size + length, 0);

  blue.handler = (_, res) => Readable.from(source(), { objectMode: false }).pipe(res);
  const { body } = await request();
  t.ok((await plateau(() => made)) < CHUNKS / 2, 'the response waits');
  t.equal(await sizeOf(body), CHUNKS * chunk.length);

  const arrived = nextResponse(blue);
  const upload = request({ method: 'PUT', body: source() });
  const res = await arrived;
  t.ok((await plateau(() => made)) < CHUNKS / 2, 'the request waits');
  res.end(`${await sizeOf(res.req)}`);
  t.equal(await (await upload).body.json(), CHUNKS * chunk.length);
});

t.test('a request can be aborted at every stage', async t => {
  const { controlPlane, dispatcher, fetch, blue } = await start(t);
  const abortAfter = async (url, reached, init) => {
    const controller = new AbortController();
    const result = fetch(url, { signal: controller.signal, ...init }).then(r => r.text());
    const value = await reached;
    controller.abort();
    await t.rejects(result, { name: 'AbortError' });
    return value;
  };
  await abortAfter('http://late', controlPlane.waitForSubscription(ListenerType, 'late'));
  await controlPlane.push(listener('cold'), routes('cold'), cluster('cold'));
  await abortAfter(
    'http://cold',
    controlPlane.nextRequest(r => /Assignment/.test(r.typeUrl)),
  );

  const unanswered = await abortAfter(ORDERS, nextResponse(blue));
  const begun = nextResponse(blue).then(res => new Promise(r => res.write('a', () => r(res))));
  const halfRead = await abortAfter(ORDERS, begun);
  const body = new ReadableStream({ start: stream => stream.enqueue(Buffer.from('a')) });
  const halfSent = await abortAfter(ORDERS, nextResponse(blue), {
    method: 'PUT',
    body,
    duplex: 'half',
  });
  await until(() => [unanswered, halfRead, halfSent].every(res => res.destroyed));
  await dispatcher.close();
  t.equal(blue.requests.length, 3);
});

t.test('a body or a handler that fails ends only its own request', async t => {
  const { dispatcher, request, seen } = await start(t);
  const body = new Readable({ read() {} });
  const waiting = request({ origin: 'http://late', method: 'PUT', body });
  body.destroy(new Error('disk'));
  await t.rejects(waiting, /disk/);
  const error = await new Promise(onError => {
    const onHeaders = () => JSON.parse('{');
    const options = { origin: ORDERS, path: '/', method: 'GET' };
    dispatcher.dispatch(options, { onConnect() {}, onHeaders, onError });
  });
  t.type(error, SyntaxError);
  t.match(await seen(), { backend: 'blue' });
});

t.test('close waits for requests and then lets go, and destroy fails them', async t => {
  const { controlPlane, dispatcher, request, blue, xds } = await start(t);
  const arrived = nextResponse(blue);
  const slow = request();
  const closed = new Promise(resolve => dispatcher.close(resolve));
  await t.rejects(request(), { code: 'UND_ERR_CLOSED' });
  (await arrived).end('late');
  t.equal(await (await slow).body.text(), 'late');
  t.equal(await closed, null);
  await controlPlane.waitForUnsubscription(ListenerType, 'orders');
  await until(() => blue.sockets.size === 0);

  const other = new MeshDispatcher({ client: xds });
  const send = url => undici.request(url, { dispatcher: other }).catch(error => error);
  const reached = nextResponse(blue);
  const results = Promise.all([send(ORDERS), send('http://late')]);
  await reached;
  const reason = new Error('shutting down');
  await Promise.all([other.close(), other.destroy(reason)]);
  t.same(
    (await results).map(error => error === reason),
    [true, true],
  );
  t.match(await send(ORDERS), { code: 'UND_ERR_DESTROYED' });
  await until(() => blue.sockets.size === 0);
});

t.test(
  'the default client is the registered one, and a missing bootstrap is the cause',
  async t => {
    await start(t);
    const dispatcher = new MeshDispatcher();
    t.teardown(() => dispatcher.destroy());
    t.match(await (await fetch(ORDERS, { dispatcher })).json(), { backend: 'blue' });

    require('xds-mesh').register();
    setEnv(t, { GRPC_XDS_BOOTSTRAP: '', GRPC_XDS_BOOTSTRAP_CONFIG: '' });
    const { cause } = await fetch(ORDERS, { dispatcher: new MeshDispatcher() }).catch(e => e);
    t.type(cause, XdsError);
    t.equal(cause.code, 'BOOTSTRAP_MISSING');
  },
);

t.test('a waiting request keeps the process alive, and an idle dispatcher does not', async t => {
  const { controlPlane, blue } = await start(t);
  const script = `
    const dispatcher = new (require('xds-mesh/http').MeshDispatcher)();
    fetch('http://late', { dispatcher }).then(r => r.json()).then(r => console.log(r.backend));`;
  const env = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()) };
  const run = promisify(execFile)(process.execPath, ['-e', script], { env, cwd: __dirname });
  await controlPlane.waitForSubscription(ListenerType, 'late');
  await controlPlane.push(service('late', [blue]));
  t.equal((await run).stdout, 'blue\n');
});
