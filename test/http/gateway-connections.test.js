'use strict';

const http = require('node:http');
const http2 = require('node:http2');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { register, XdsClient } = require('xds-mesh');
const { createProxyHandler, MeshDispatcher } = require('xds-mesh/http');
const { listener, route, routes, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const {
  chainOf,
  deny,
  edge,
  listen,
  request,
  socketListener,
  startGateway,
  typed,
} = require('../support/gateway');
const { startHttpBackend } = require('../support/http');
const { startMesh } = require('../support/mesh');

const get = (path, more = '') => `GET ${path} HTTP/1.1\r\nhost: a\r\n${more}\r\n`;
const LAST = 'connection: close\r\n';

t.test('pipelined requests are served one at a time, and answered in order', async t => {
  const filters = [deny({ permission: { url_path: { path: { exact: '/refused' } } } })];
  const { connect, backend, statusOf } = await startGateway(t, { filters });
  const paths = Array.from({ length: 100 }, (_, i) => (i % 10 === 9 ? '/refused' : `/${i}`));
  const first = new Promise(resolve => (backend.handler = (req, res, echo) => resolve(echo)));
  const answers = text(connect(paths.map(path => get(path)).join('') + get('/last', LAST)));
  const release = await first;
  backend.handler = undefined;
  t.equal(await statusOf('/other'), 200);
  t.same(
    backend.requests.map(({ url }) => url),
    ['/0', '/other'],
  );
  release();
  t.same(
    [...(await answers).matchAll(/"url":"(.*?)"|HTTP\/1.1 403/g)].map(
      ([, url]) => url ?? '/refused',
    ),
    [...paths, '/last'],
  );
});

t.test('a connection is not read while many of its requests wait', async t => {
  const { connect, backend, server, statusOf } = await startGateway(t);
  backend.handler = (req, res, echo) => req.url === '/held' || echo();
  let parsed = 0;
  server.on('request', ({ url }) => url === '/held' && parsed++);
  connect(get('/held').repeat(50_000));
  await until(() => backend.requests.length > 0);
  // Each of these takes several turns of the event loop, in which the flood could be read.
  for (let i = 0; i < 20; i++) await statusOf('/');
  t.ok(parsed < 5000, `${parsed} were read`);
});

t.test('a connection closes once it has had its requests, or its time', async t => {
  const common_http_protocol_options = {
    max_requests_per_connection: 3,
    max_connection_duration: '10s',
  };
  const { send, clock } = await startGateway(
    t,
    { common_http_protocol_options },
    { manualClock: true },
  );
  const agent = new http.Agent({ keepAlive: true });
  t.teardown(() => agent.destroy());
  const next = async () => (await send('/', { agent })).headers.connection;
  t.same([await next(), await next(), await next()], ['keep-alive', 'keep-alive', 'close']);
  t.equal(await next(), 'keep-alive');
  await clock.advance(10_000);
  t.equal(await next(), 'close');
});

t.test("the Listener's limits on connections become its server's, while it has them", async t => {
  const serve = handler => http.createServer({ connectionsCheckingInterval: 20 }, handler);
  const { send, statusOf, raw, controlPlane, server } = await startGateway(t, {}, { serve });
  const limits = () => [server.headersTimeout, server.keepAliveTimeout, server.maxHeaderSize];
  const own = limits();
  const big = { headers: { big: 'x'.repeat(20_000) } };
  t.equal(await statusOf('/', big), 431);

  const use = async (server_name, settings) => {
    await controlPlane.push(edge({ server_name, ...settings }));
    await until(async () => (await send('/')).headers.server === server_name);
  };
  const common_http_protocol_options = { idle_timeout: '70s' };
  await use('roomy', { max_request_headers_kb: 32, common_http_protocol_options });
  t.match(
    await send('/', big),
    { status: 431, headers: { server: 'roomy' }, body: /^$/ },
    "it is the backend's turn to refuse",
  );
  t.equal(
    (await send('/', { headers: { connection: 'keep-alive' } })).headers['keep-alive'],
    'timeout=70',
  );

  await use('hasty', { request_headers_timeout: '0.2s' });
  t.match(await raw('GET / HTTP/1.1\r\n'), /^HTTP\/1.1 408/);
  await use('plain');
  t.same(limits(), own);
});

t.test("a Listener's TCP keepalive is set on callers' connections", async t => {
  const option = (level, name, int_value) => ({ level, name, int_value });
  const calls = t.capture(net.Socket.prototype, 'setKeepAlive', net.Socket.prototype.setKeepAlive);
  for (const [fields, delay] of [
    [{ tcp_keepalive: { keepalive_time: 41 } }, 41_000],
    [{ socket_options: [option(1, 9, 1), option(6, 4, 42)] }, 42_000],
  ]) {
    const { statusOf } = await startGateway(t, { ...socketListener(chainOf()), ...fields });
    t.equal(await statusOf('/'), 200);
    t.ok(calls().some(({ args }) => args[0] === true && args[1] === delay));
  }
});

t.test('the options of HTTP/1 decide which requests are served', async t => {
  const { raw, backend } = await startGateway(t, {
    common_http_protocol_options: { max_headers_count: 4 },
    http_protocol_options: {
      accept_http_10: true,
      default_host_for_http_10: 'shop',
      allow_absolute_url: false,
    },
  });
  const upload = `PUT /up HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n${LAST}\r\n1\r\na\r\n0\r\n`;
  for (const [bytes, answer] of [
    ['GET / HTTP/1.0\r\n\r\n', /^HTTP\/1.1 200.*"host":"shop"/s],
    [get('/', `a: 1\r\na: 2\r\n${LAST}`), /^HTTP\/1.1 200/],
    [get('/', `a: 1\r\na: 2\r\na: 3\r\n${LAST}`), /^HTTP\/1.1 431/],
    [get('http://a/', LAST), /^HTTP\/1.1 404/],
    [`${upload}x-sum: 1\r\n\r\n`, /^HTTP\/1.1 501/],
    [`${upload}\r\n`, /^HTTP\/1.1 200/],
  ]) {
    t.match(await raw(bytes), answer);
  }
  const whole = backend.requests.filter(({ url, body }) => url === '/up' && body !== undefined);
  t.equal(whole.length, 1, 'the upload that lost its trailers did not look complete');
});

t.test('a request is refused rather than sent without the headers that Node dropped', async t => {
  const { raw, backend } = await startGateway(t);
  const head = `PUT / HTTP/1.1\r\nhost: a\r\n${'a: 1\r\n'.repeat(1100)}content-length: 4\r\n\r\n`;
  t.match(await raw(`${head}data`), /^HTTP\/1.1 431/);
  t.same(backend.requests, []);
});

t.test('a setting that a gateway cannot apply is refused by name', async t => {
  const stateful_formatter = {
    name: 'case',
    typed_config: typed(
      'envoy.extensions.http.header_formatters.preserve_case.v3.PreserveCaseFormatterConfig',
    ),
  };
  const { send, errors, controlPlane } = await startGateway(t);
  for (const [refused, cause] of [
    [edge({ codec_type: 'HTTP2' }), 'codec_type is HTTP2'],
    [edge({ proxy_status_config: {} }), 'proxy_status_config'],
    [
      edge({ http_protocol_options: { header_key_format: { stateful_formatter } } }),
      'stateful_formatter',
    ],
    [edge({ set_current_client_cert_details: { format: 'JSON' } }), 'details.format'],
    [
      edge({ request_id_extension: { typed_config: typed('google.protobuf.Empty') } }),
      'request_id_extension',
    ],
    [edge({ common_http_protocol_options: { max_response_headers_kb: 1 } }), 'only in a cluster'],
    [
      { ...socketListener(chainOf()), socket_options: [{ level: 6, name: 18, int_value: 1 }] },
      'TCP_USER_TIMEOUT',
    ],
    [
      { ...socketListener(chainOf()), per_connection_buffer_high_watermark_timeout: '5s' },
      'high_watermark_timeout',
    ],
    [{ ...socketListener(chainOf()), filter_chain_matcher: {} }, 'chooses a filter chain'],
  ]) {
    await controlPlane.push(refused);
    await until(
      async () => (await send('/')).status === 503 && errors.at(-1).message.includes(cause),
      cause,
    );
    t.pass(cause);
  }
});

t.test("a connection manager's additions and limits hold for every adapter", async t => {
  const settings = {
    add_user_agent: true,
    via: '1.1 mesh',
    scheme_header_transformation: { scheme_to_overwrite: 'https' },
    common_http_protocol_options: {
      max_headers_count: 20,
      headers_with_underscores_action: 'DROP_HEADER',
    },
  };
  const { controlPlane } = await startMesh(t);
  const grpcBackend = await startBackend(t, 'blue');
  const [, ...web] = service('edge', [await startHttpBackend(t)]);
  const [, ...calls] = service('calls', [grpcBackend]);
  await controlPlane.push([
    edge(settings),
    listener('calls', { connectionManager: settings }),
    ...web,
    ...calls,
  ]);
  const node = { id: 'a', cluster: 'shop' };
  const client = new XdsClient({ bootstrap: controlPlane.bootstrap({ node }) });
  const proxy = createProxyHandler({ listener: 'edge', client });
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => Promise.all([proxy.close(), dispatcher.close(), client.close()]));
  const headers = { via: '1.1 cdn', x_user: 'a' };
  const added = {
    via: '1.1 cdn, 1.1 mesh',
    'x-envoy-downstream-service-cluster': 'shop',
    'x-envoy-downstream-service-node': 'a',
  };

  const proxied = await request(await listen(t, http.createServer(proxy)), '/', { headers });
  const fetched = await (await fetch('http://edge/', { dispatcher, headers })).json();
  for (const seen of [proxied.seen, fetched]) {
    t.has(seen.headers, { ...added, 'x-forwarded-proto': 'https' });
    t.equal(seen.headers.x_user, undefined);
  }
  t.same([proxied.seen.headers['user-agent'], fetched.headers['user-agent']], ['shop', 'node']);
  const many = Array.from({ length: 20 }, (_, i) => [`x-${i}`, '1']);
  await t.rejects(fetch('http://edge/', { dispatcher, headers: many }), {
    cause: { message: /max_headers_count/ },
  });

  register({ client });
  const caller = createCaller(t, 'xds:///calls');
  await caller.whoAnswers({ metadata: headers });
  t.has(grpcBackend.calls[0].metadata, added);
  t.equal(grpcBackend.calls[0].metadata.x_user, undefined);
  const crowded = { metadata: Object.fromEntries([...many, ['x-last', '1']]) };
  t.match((await caller.failure(crowded)).details, 'max_headers_count');
});

for (const [version, protocol, cluster] of [
  ['HTTP/1.1', http, {}],
  ['HTTP/2', http2, { http2_protocol_options: {} }],
]) {
  t.test(`under \`enable_trailers\`, a request's trailers go on in ${version}`, async t => {
    const settings = { http_protocol_options: { enable_trailers: true } };
    const { raw, controlPlane } = await startGateway(t, settings);
    const seen = [];
    const server = protocol.createServer((req, res) => {
      let body = '';
      req.on('error', () => {}).on('data', chunk => (body += chunk));
      req.on('end', () => {
        if (!req.aborted) seen.push([body, ...req.rawTrailers]);
        res.end();
      });
    });
    const address = `127.0.0.1:${await listen(t, server)}`;
    await controlPlane.push(service('edge', [address], { cluster }).slice(2));
    const head = `PUT / HTTP/1.1\r\nhost: a\r\nx-user: ann\r\ntransfer-encoding: chunked\r\n${LAST}\r\n`;
    for (const [chunks, trailers, status] of [
      ['1\r\na\r\n', 'x-sum: 1\r\n', 200],
      ['1\r\nb\r\n', '', 200],
      ['', 'x-sum: 0\r\n', 200],
      ['1\r\nc\r\n', 'x-user: root\r\n', 400],
      ['1\r\nd\r\n', 'X-Forwarded-For: 10.0.0.1\r\n', 400],
    ]) {
      t.match(await raw(`${head}${chunks}0\r\n${trailers}\r\n`), `HTTP/1.1 ${status}`);
    }
    t.same(seen, [['a', 'x-sum', '1'], ['b'], ['', 'x-sum', '0']]);
  });
}

t.test('an internal redirect sends the body again, unless it was too long to keep', async t => {
  const action = { internal_redirect_policy: { redirect_response_codes: [307] } };
  const { backend, send } = await startGateway(
    t,
    {},
    {
      routes: routes('edge', [route('edge', { action })]),
      handler: { maxRetryBodyBytes: 2 ** 17 },
    },
  );
  backend.handler = async (req, res) => {
    const body = await text(req);
    if (req.url === '/old') res.writeHead(307, { location: 'http://edge/new' }).end();
    else res.end(body);
  };
  for (const headers of [{}, { 'transfer-encoding': 'chunked' }]) {
    const post = body => send('/old', { method: 'POST', headers, body });
    const longest = 'x'.repeat(2 ** 17);
    t.ok((await post(longest)).body === longest);
    t.equal((await post(`${longest}x`)).status, 502);
  }
});
