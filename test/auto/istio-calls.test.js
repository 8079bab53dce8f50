'use strict';

// This process is an Istio pod at 192.0.2.1 with no sidecar, and these are its calls out. The range
// 192.0.2.0/24 stands for the network, as fixtures/network.js says.

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { listen } = require('../health/support');
const { createAuthority } = require('../support/certificates');
const { staticCluster } = require('../support/envoy');
const { createPod, startIstiod } = require('../support/istiod');
const outbound = require('../support/outbound');
const { freePort } = require('../support/pod');
const { scratch } = require('../support/scratch');
const { manager, named, tcpProxy } = require('../support/sidecar');

const POD = '192.0.2.1';
const UUID = /^[\da-f-]{36}$/;
const NO_CONNECTION = /^upstream connect error .*reset reason: remote connection failure$/;
const typed = (type, fields) => ({ '@type': `type.googleapis.com/${type}`, ...fields });
const socketOf = (type, fields) => ({
  name: type,
  typed_config: typed(`envoy.extensions.transport_sockets.${type}`, fields),
});
const OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';
const withOptions = fields => ({
  typed_extension_protocol_options: { [OPTIONS]: typed(OPTIONS, fields) },
});
const HTTP2 = withOptions({ explicit_http_config: { http2_protocol_options: {} } });
const ALPN = {
  name: 'istio.alpn',
  typed_config: typed('istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig', {
    alpn_override: [
      { upstream_protocol: 'HTTP11', alpn_override: ['istio-http/1.1', 'istio', 'http/1.1'] },
      { upstream_protocol: 'HTTP2', alpn_override: ['istio-h2', 'istio', 'h2'] },
    ],
  }),
};
const AGENT = {
  api_config_source: {
    api_type: 'GRPC',
    grpc_services: [{ envoy_grpc: { cluster_name: 'sds-grpc' } }],
  },
};
const STATS = { name: 'istio.stats', typed_config: typed('stats.PluginConfig') };

outbound.stubDns(t, { cart: '192.0.2.30', dual: ['2001:db8::1', '192.0.2.30'] });
require('./fixtures/network');

let controlPlane;
let grpc;
const cleanups = [];
t.before(async () => {
  const suite = { teardown: cleanup => cleanups.push(cleanup) };
  const istiod = await startIstiod(suite);
  ({ controlPlane } = istiod);
  Object.assign(process.env, createPod(suite, istiod, { env: { INSTANCE_IP: POD } }).env);
  require('xds-mesh/auto');
  grpc = require('@grpc/grpc-js');
});
t.teardown(() => Promise.all(cleanups.map(cleanup => cleanup())));

let lastPort = 1000;

/** Sends a Service on a port of its own, whose endpoints are `ports` of loopback, and gives that port. */
async function serviceOf(ports, { cluster, action, rule, filters = [], tcp, ahead = [] } = {}) {
  const port = ++lastPort;
  const name = `outbound|${port}||cart`;
  const addresses = ports.map(each => `127.0.0.1:${each}`);
  const forward = { match: { prefix: '/' }, decorator: { operation: 'cart/*' } };
  const own = { ...forward, route: { cluster: name, timeout: '0s', ...action }, ...rule };
  const last = tcp
    ? tcpProxy({ cluster: name, ...tcp })
    : manager('out', {
        routes: [own],
        filters: [ALPN, ...filters],
        tracing: {},
        normalize_path: true,
      });
  await controlPlane.push(staticCluster(name, addresses, cluster));
  await controlPlane.push(
    outbound.outboundListener('0.0.0.0', port, { filter_chains: [{ filters: [...ahead, last] }] }),
  );
  return port;
}

const listening = async (t, server) => (await listen(t, server)).port;

/** Answers with the request's headers and path, in gRPC's framing if it is a call. */
function echo(request, response) {
  const body = Buffer.from(JSON.stringify({ ...request.headers, url: request.url }));
  response.setHeader('x-envoy-decorator-operation', 'inbound');
  if (request.headers['content-type'] !== 'application/grpc') return response.end(body);
  response.setHeader('content-type', 'application/grpc');
  response.addTrailers({ 'grpc-status': '0' });
  response.end(Buffer.concat([Buffer.from([0, 0, 0, body.length >> 8, body.length]), body]));
}

async function get(port, options) {
  const request = http.get({ host: 'cart', port, agent: false, ...options });
  const [response] = await once(request, 'response');
  return { status: response.statusCode, headers: response.headers, body: await text(response) };
}

async function getOverHttp2(port) {
  const session = http2.connect(`http://cart:${port}`);
  const stream = session.request({ ':path': '/' });
  const [headers] = await once(stream, 'response');
  const body = await text(stream);
  session.close();
  return { status: headers[':status'], headers, body };
}

async function call(port, options) {
  const client = new grpc.Client(`cart:${port}`, grpc.credentials.createInsecure());
  const same = bytes => bytes;
  const answer = {};
  const done = (_, reply) => (answer.seen = reply && JSON.parse(reply));
  const metadata = new grpc.Metadata(options);
  const sent = client.makeUnaryRequest(
    '/test.Service/Call',
    same,
    same,
    Buffer.alloc(0),
    metadata,
    done,
  );
  sent.on('metadata', headers => (answer.headers = headers.getMap()));
  const { code, details } = await new Promise(resolve => sent.on('status', resolve));
  // A channel that closed now would take its mirrors with it.
  cleanups.push(() => client.close());
  return { ...answer, code, details };
}

t.test("a request and a call have a sidecar's headers, in both directions", async t => {
  const web = await serviceOf([await listening(t, http.createServer(echo))]);
  const rpc = await serviceOf([await listening(t, http2.createServer(echo))], { cluster: HTTP2 });
  const forged = { 'x-forwarded-client-cert': 'URI=admin', 'x-envoy-retry-on': '5xx' };
  const answer = await get(web, { headers: forged, path: '//a/../b//c' });
  const seen = JSON.parse(answer.body);
  t.equal(seen.url, '//b//c', 'the path is normalized, and no more');
  for (const each of [{ seen, headers: answer.headers }, await call(rpc)]) {
    t.match(each.seen, {
      'x-request-id': UUID,
      'x-forwarded-proto': 'http',
      'x-envoy-decorator-operation': 'cart/*',
    });
    t.notOk([...Object.keys(forged), 'connection'].some(name => name in each.seen));
    t.match(each.headers, { server: 'envoy', 'x-envoy-upstream-service-time': /^\d+$/ });
    t.notOk('x-envoy-decorator-operation' in each.headers);
  }
});

t.test("each kind of client gets a sidecar's answer where there is no response", async t => {
  const silent = () =>
    listening(
      t,
      http2.createServer(() => {}),
    );
  const cases = [
    [
      await serviceOf([], { cluster: { load_assignment: undefined } }),
      503,
      14,
      /^no healthy upstream$/,
    ],
    [await serviceOf([await freePort()]), 503, 14, NO_CONNECTION],
    [
      await serviceOf([await silent()], { cluster: HTTP2, action: { timeout: '0.05s' } }),
      504,
      14,
      /^upstream request timeout$/,
    ],
    [await serviceOf([1], { rule: { match: { prefix: '/other' } } }), 404, 12, /^$/],
    [
      await serviceOf([1], { rule: { route: undefined, direct_response: { status: 502 } } }),
      502,
      14,
      /^$/,
    ],
    [
      await serviceOf([1], { rule: { route: undefined, redirect: { path_redirect: '/b' } } }),
      301,
      2,
      /^$/,
    ],
  ];
  for (const [port, status, code, body] of cases) {
    for (const answer of [await get(port), await getOverHttp2(port)]) {
      t.match(answer, { status, body, headers: { server: 'envoy' } });
    }
    t.match(await call(port, { waitForReady: true }), { code, details: body });
  }
});

t.test('a call whose connection is lost is not repeated for `unavailable`', async t => {
  let arrivals = 0;
  const server = http2.createServer().on('stream', stream => {
    arrivals++;
    stream.on('error', () => {});
    socket.destroy();
  });
  let socket;
  server.on('connection', accepted => (socket = accepted));
  const action = { retry_policy: { retry_on: 'connect-failure,unavailable', num_retries: 2 } };
  const port = await serviceOf([await listening(t, server)], { cluster: HTTP2, action });
  t.match(await call(port), { code: 14, details: /reset reason: connection termination$/ });
  t.equal(arrivals, 1);
});

t.test('a connection that leads nowhere is accepted, and then closed', async t => {
  const port = await serviceOf([await freePort()], { tcp: {} });
  const quiet = net.connect(port, 'cart');
  await once(quiet, 'connect');
  t.equal(await text(quiet), '');
  const [error] = await once(net.connect(port, 'cart').end('hello'), 'error');
  t.match(error, { code: 'ECONNRESET', cause: { code: 'ENDPOINTS_UNREACHABLE' } });
});

t.test("TLS offers Istio's ALPN values, unless its cluster is for a server outside", async t => {
  const offers = [];
  const ALPNCallback = ({ protocols }) => (offers.push(protocols.join()), protocols.at(-1));
  const options = { ...createAuthority().issue(), allowHTTP1: true, ALPNCallback };
  const backend = await listening(t, http2.createSecureServer(options, echo));
  // With no validation context, as for `insecureSkipVerify`, any server will do.
  const common_tls_context = { alpn_protocols: ['istio-peer-exchange', 'http/1.1'] };
  const cluster = {
    transport_socket: socketOf('tls.v3.UpstreamTlsContext', { common_tls_context }),
  };
  const metadata = { filter_metadata: { istio: { alpn_override: 'false' } } };
  await get(await serviceOf([backend], { cluster }));
  const overHttp2 = await serviceOf([backend], { cluster: { ...cluster, ...HTTP2 } });
  t.equal(JSON.parse((await get(overHttp2)).body)[':scheme'], 'http');
  await call(overHttp2);
  await get(await serviceOf([backend], { cluster: { ...cluster, metadata } }));
  const h2 = 'istio-h2,istio,h2';
  t.same(offers, ['istio-http/1.1,istio,http/1.1', h2, h2, 'http/1.1']);
});

t.test("an application's own TLS passes through, to the port that the cluster names", async t => {
  const backend = await listening(t, https.createServer(createAuthority().issue(), echo));
  const cluster = {
    type: 'ORIGINAL_DST',
    lb_policy: 'CLUSTER_PROVIDED',
    load_assignment: undefined,
    original_dst_lb_config: { upstream_port_override: backend },
  };
  const port = await serviceOf([], { cluster, tcp: {}, ahead: [STATS] });
  // The pod has no IPv6, and Node would have gone on to the second address of `dual`.
  for (const host of ['cart', 'dual']) {
    const request = https.get({ host, port, agent: false, rejectUnauthorized: false });
    const [response] = await once(request, 'response');
    t.match(response.socket.address(), { address: POD, family: 'IPv4' });
    t.match(JSON.parse(await text(response)), { host: `${host}:${port}` });
  }
});

t.test('a connection begins with the PROXY header that its cluster asks for', async t => {
  const backend = await listening(
    t,
    net.createServer(socket => socket.pipe(socket)),
  );
  const through = async version => {
    const transport_socket = socketOf('proxy_protocol.v3.ProxyProtocolUpstreamTransport', {
      config: { version },
      transport_socket: socketOf('raw_buffer.v3.RawBuffer'),
    });
    const port = await serviceOf([backend], { cluster: { transport_socket }, tcp: {} });
    return Buffer.concat(await net.connect(port, 'cart').end('hi').toArray());
  };
  t.match(
    String(await through('V1')),
    new RegExp(`^PROXY TCP4 127.0.0.1 127.0.0.1 \\d+ ${backend}\r\nhi$`),
  );
  const ends = `7f0000017f000001.{4}${backend.toString(16).padStart(4, '0')}`;
  t.match(
    (await through('V2')).toString('hex'),
    new RegExp(`^0d0a0d0a000d0a515549540a2111000c${ends}6869$`),
  );
});

t.test('a tunnel is opened by CONNECT, and carries nothing if that is refused', async t => {
  const proxy = http.createServer().on('connect', ({ url }, socket) => {
    if (url !== 'db.example:5432') return socket.end('HTTP/1.1 403 Forbidden\r\n\r\n');
    socket.write('HTTP/1.1 200 OK\r\n\r\nready:');
    socket.pipe(socket);
  });
  const backend = await listening(t, proxy);
  const to = async hostname =>
    net.connect(await serviceOf([backend], { tcp: { tunneling_config: { hostname } } }), 'cart');
  t.equal(await outbound.exchange(await to('db.example:5432')), 'ready:hi');
  await t.rejects(outbound.exchange(await to('other.example:1')), /403 Forbidden/);
});

t.test("only the statuses that a cluster's matcher names eject an endpoint", async t => {
  const asked = (request, response) => response.writeHead(Number(request.url.slice(1))).end();
  const headers = [{ name: ':status', string_match: { exact: '429' } }];
  const error_matcher = { or_match: { rules: [{ http_response_headers_match: { headers } }] } };
  const cluster = {
    outlier_detection: { consecutive_5xx: 1, max_ejection_percent: 100 },
    common_lb_config: { healthy_panic_threshold: { value: 0 } },
    ...withOptions({
      explicit_http_config: { http_protocol_options: {} },
      outlier_detection: { error_matcher },
    }),
  };
  const port = await serviceOf([await listening(t, http.createServer(asked))], { cluster });
  const statuses = [];
  for (const path of ['/500', '/429']) statuses.push((await get(port, { path })).status);
  t.same(statuses, [500, 429]);
  t.match(await get(port, { path: '/200' }), { status: 503, body: 'no healthy upstream' });
});

t.test('a retry budget with an interval counts the requests that have ended', async t => {
  let arrivals = 0;
  const flaky = (_, response) => response.writeHead(++arrivals % 3 === 2 ? 500 : 200).end();
  const backend = await listening(t, http.createServer(flaky));
  const secondStatus = async budget_interval => {
    arrivals = 0;
    const retry_budget = {
      budget_percent: { value: 50 },
      min_retry_concurrency: 0,
      budget_interval,
    };
    const cluster = { circuit_breakers: { thresholds: [{ retry_budget }] } };
    const port = await serviceOf([backend], {
      cluster,
      action: { retry_policy: { retry_on: '5xx' } },
    });
    await get(port);
    return (await get(port)).status;
  };
  t.same([await secondStatus('0s'), await secondStatus('60s')], [500, 200]);
});

t.test("a filter for one protocol leaves the port's other traffic alone", async t => {
  const greeter = await outbound.startTcpBackend(t, 'mongo');
  const ahead = [named('mongo', 'filters.network.mongo_proxy.v3.MongoProxy', { stat_prefix: 'a' })];
  const database = await serviceOf([greeter.port], { tcp: {}, ahead });
  t.equal(await outbound.exchange(net.connect(database, 'cart')), 'mongo:hi');
  const filters = [
    named('web', 'filters.http.grpc_web.v3.GrpcWeb'),
    named('dns', 'filters.http.dynamic_forward_proxy.v3.FilterConfig'),
  ];
  const port = await serviceOf([await listening(t, http.createServer(echo))], { filters });
  t.equal((await get(port)).status, 200);
  t.equal((await get(port, { headers: { 'content-type': 'application/grpc-web' } })).status, 500);
});

t.test('an upgrade keeps its spelling, and only one that is listed is allowed', async t => {
  const server = http.createServer().on('upgrade', ({ headers }, socket) => {
    socket.end(
      `HTTP/1.1 101 OK\r\nconnection: ${headers.connection}\r\nupgrade: websocket\r\n\r\n`,
    );
  });
  const action = { upgrade_configs: [{ upgrade_type: 'websocket' }] };
  const port = await serviceOf([await listening(t, server)], { action });
  const offering = upgrade => ({ host: 'cart', port, headers: { connection: 'Upgrade', upgrade } });
  const [{ headers }, socket] = await once(http.get(offering('websocket')), 'upgrade');
  socket.destroy();
  t.equal(headers.connection, 'Upgrade');
  t.equal((await get(port, offering('other'))).status, 403);
});

t.test('a server outside the mesh is not told the name of the route that led to it', async t => {
  const cluster = { ...HTTP2, metadata: { filter_metadata: { istio: { external: true } } } };
  const port = await serviceOf([await listening(t, http2.createServer(echo))], { cluster });
  for (const seen of [JSON.parse((await get(port)).body), (await call(port)).seen]) {
    t.match(seen, { 'x-request-id': UUID, 'x-envoy-decorator-operation': undefined });
  }
});

t.test('a mirror or a rewrite tells a server outside the mesh no inner name', async t => {
  const server = http2.createServer(echo);
  const cluster = { ...HTTP2, metadata: { filter_metadata: { istio: { external: true } } } };
  const action = { host_rewrite_literal: 'pay.example' };
  const outside = await serviceOf([await listening(t, server)], { cluster, action });
  const mirrored = await serviceOf([await listening(t, http2.createServer(echo))], {
    cluster: HTTP2,
    action: { request_mirror_policies: [{ cluster: `outbound|${outside}||cart` }] },
  });
  for (const send of [get, call]) {
    for (const port of [outside, mirrored]) {
      const [[{ headers }]] = await Promise.all([once(server, 'request'), send(port)]);
      const names = Object.keys(headers).filter(name => /operation|original-host/.test(name));
      t.same(names, [], `${send.name} ${headers[':authority']}`);
    }
  }
});

t.test('header names keep their case both ways, if the mesh says so', async t => {
  const server = http.createServer(({ rawHeaders }, response) => {
    response.setHeader('X-ReplyID', '1').end(JSON.stringify(rawHeaders));
  });
  const backend = await listening(t, server);
  const formatter = 'http.header_formatters.preserve_case.v3.PreserveCaseFormatterConfig';
  const header_key_format = { stateful_formatter: named('preserve_case', formatter) };
  const cluster = withOptions({
    explicit_http_config: { http_protocol_options: { header_key_format } },
  });
  const headers = { SOAPAction: 'a', 'x-plain': 'b' };
  const ours = names => names.filter(name => /^(soapaction|x-plain|x-replyid)$/i.test(name));
  const namesAt = async port => {
    const request = http.get({ host: 'cart', port, headers, agent: false });
    const [response] = await once(request, 'response');
    return ours([...JSON.parse(await text(response)), ...response.rawHeaders]);
  };
  const port = await serviceOf([backend], { cluster });
  t.same(await namesAt(port), ['SOAPAction', 'x-plain', 'X-ReplyID']);
  t.same(await namesAt(await serviceOf([backend])), ['soapaction', 'x-plain', 'x-replyid']);

  const dispatcher = new (require('xds-mesh/http').MeshDispatcher)();
  t.teardown(() => dispatcher.close());
  const origin = `http://cart:${port}`;
  const { body } = await dispatcher.request({ origin, path: '/', method: 'GET', headers });
  t.same(ours(await body.json()), ['SOAPAction', 'x-plain']);
});

t.test("a DestinationRule's `caCrl` refuses the servers on its list", async t => {
  const file = scratch(t);
  const authority = createAuthority();
  const [good, bad] = [authority.issue(), authority.issue()];
  const filename = file('crl.pem', authority.revoke(bad.cert));
  const statusOf = async (certificate, roots = file('ca.pem', authority.cert)) => {
    const combined_validation_context = {
      default_validation_context: { crl: { filename } },
      validation_context_sds_secret_config: { name: `file-root:${roots}`, sds_config: AGENT },
    };
    const transport_socket = socketOf('tls.v3.UpstreamTlsContext', {
      common_tls_context: { combined_validation_context },
    });
    const backend = await listening(t, https.createServer(certificate, echo));
    return (await get(await serviceOf([backend], { cluster: { transport_socket } }))).status;
  };
  t.same([await statusOf(good), await statusOf(bad)], [200, 503]);
  t.equal(await statusOf(good, 'system'), 503);
});

t.test("REGISTRY_ONLY lets nothing out, and does not concern the pod's own address", async t => {
  const { port, sockets } = await outbound.startTcpBackend(t, 'own');
  await controlPlane.push(outbound.blackHole(), outbound.virtualOutbound('blackhole'));
  for (const host of ['cart', '192.0.2.99']) {
    await t.rejects(outbound.exchange(net.connect(port, host)), { code: 'ECONNRESET' });
  }
  t.equal(sockets.size, 0);
  t.equal(await outbound.exchange(net.connect(port, POD)), 'own:hi');
});
