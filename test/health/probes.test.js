'use strict';

const { mkdtempSync, rmSync } = require('node:fs');
const http = require('node:http');
const http2 = require('node:http2');
const net = require('node:net');
const { tmpdir } = require('node:os');
const { join } = require('node:path');
const tls = require('node:tls');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { refusingAddress } = require('../support/backend');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { socketOf } = require('../support/clusters');
const { HTTP, URL, check, listen, settle, start, startChecked } = require('./support');

const hex = text => ({ text: Buffer.from(text).toString('hex') });
const only = endpoint => ({ endpoints: [{ lb_endpoints: [{ endpoint }] }] });

/** Starts a cluster whose one endpoint is checked on `port`. `verdict()` is "passes", or why not. */
async function checking(t, { port }, fields) {
  const backend = await startChecked(t, 'passes');
  const address = socketOf({ host: '127.0.0.1', port: backend.port });
  const endpoints = only({ address, health_check_config: { port_value: port } });
  const mesh = await start(t, [], [check(fields)], { endpoints });
  return { ...mesh, verdict: () => mesh.whoAnswers(URL).catch(error => error.cause.message) };
}

const verdictOf = async (t, server, fields) => (await checking(t, server, fields)).verdict();

function flood(stream) {
  const chunk = Buffer.alloc(65_536);
  let left = 256;
  const write = () => {
    while (left-- > 0 && stream.write(chunk));
  };
  stream.on('drain', write).on('error', () => {});
  write();
}

for (const [codec_client_type, { createServer }] of Object.entries({ HTTP1: http, HTTP2: http2 })) {
  const settings = (fields, more) => ({
    http_health_check: { path: '/healthz', codec_client_type, ...fields },
    ...more,
  });

  t.test(`an HTTP check sends what it is told to (${codec_client_type})`, async t => {
    const seen = [];
    const server = await listen(
      t,
      createServer(async (req, res) => {
        const body = Buffer.concat(await req.toArray()).toString();
        const { method, url, headers } = req;
        seen.push({ method, url, headers, body, host: headers.host ?? headers[':authority'] });
        res.end();
      }),
    );
    t.equal(await verdictOf(t, server, settings()), 'passes');
    t.match(seen[0], {
      method: 'GET',
      url: '/healthz',
      host: 'orders',
      headers: { 'user-agent': 'Envoy/HC' },
    });
    const custom = settings({
      host: 'orders.test',
      method: 'POST',
      send: hex('ping'),
      request_headers_to_add: [{ header: { key: 'X-For', value: 'to %UPSTREAM_CLUSTER%' } }],
      request_headers_to_remove: ['user-agent'],
    });
    t.equal(await verdictOf(t, server, custom), 'passes');
    t.match(seen[1], {
      method: 'POST',
      host: 'orders.test',
      body: 'ping',
      headers: { 'x-for': 'to orders' },
    });
    t.notOk(seen[1].headers['user-agent']);
  });

  t.test(`an HTTP check judges status, body and name (${codec_client_type})`, async t => {
    const server = await listen(
      t,
      createServer((req, res) => {
        res.setHeader('x-envoy-upstream-healthchecked-cluster', 'orders-v2');
        if (req.url === '/reset') return req.socket.destroy();
        if (req.url === '/endless') return flood(res);
        res
          .writeHead(req.url === '/empty' ? 204 : 200)
          .end(req.url === '/empty' ? undefined : 'db up, cache up');
      }),
    );
    const cases = [
      [{ path: '/empty' }, 'HTTP status 204'],
      [{ path: '/empty', expected_statuses: [{ start: 200, end: 205 }] }, 'passes'],
      [{ path: '/empty', expected_statuses: [{ start: 200, end: 204 }] }, 'HTTP status 204'],
      [{ receive: [hex('db'), hex('cache')] }, 'passes'],
      [{ receive: [hex('cache'), hex('db')] }, 'lack what `receive` expects'],
      [{ receive: [hex('cache')], response_buffer_size: 8 }, 'the first 8 bytes'],
      [{ path: '/endless' }, 'passes'],
      [
        { path: '/endless', receive: [hex('up')], response_buffer_size: 0 },
        'the first 1048576 bytes',
      ],
      [{ service_name_matcher: { prefix: 'orders' } }, 'passes'],
      [{ service_name_matcher: { exact: 'orders' } }, 'does not match service_name_matcher'],
      [{ path: '/reset' }, /health checks failed.*(hang up|hung up)/],
    ];
    for (const [fields, expected] of cases)
      t.match(await verdictOf(t, server, settings(fields)), expected);
  });

  for (const reuse_connection of [true, false]) {
    t.test(
      `reuse_connection: ${reuse_connection}, and a lost connection is no failure (${codec_client_type})`,
      async t => {
        const probes = [];
        const server = await listen(
          t,
          createServer((_, res) => probes.push(res.end())),
        );
        const mesh = await checking(
          t,
          server,
          settings({}, { reuse_connection, unhealthy_threshold: 1 }),
        );
        await mesh.verdict();
        await mesh.nextProbe({ probes }, 10_000);
        t.equal(server.sockets.size, reuse_connection ? 1 : 2);
        for (const socket of server.sockets) socket.destroy();
        mesh.clock.advance(10_000);
        await until(() => probes.length === 3);
        await settle();
        t.equal(await mesh.verdict(), 'passes');
      },
    );
  }
}

t.test('it takes unhealthy_threshold timeouts to fail an endpoint', async t => {
  const server = await startChecked(t, 'health');
  const mesh = await checking(t, server, HTTP);
  await mesh.verdict();
  server.healthz = () => {};
  for (const expected of ['passes', 'no answer in 1 s']) {
    await mesh.nextProbe(server, 10_000);
    mesh.clock.advance(1000);
    await until(() => server.sockets.size === 0);
    t.match(await mesh.verdict(), expected);
  }
});

t.test('a gRPC check asks grpc.health.v1 about its service', async t => {
  const calls = [];
  const answers = {
    '': [8, 1],
    newer: [18, 1, 0, 8, 1],
    down: [8, 2],
    blank: [],
    broken: [8],
    huge: Buffer.alloc(20_000),
  };
  const server = new grpc.Server();
  const same = bytes => bytes;
  const handle = (call, reply) => {
    calls.push({ host: call.getHost(), metadata: call.metadata.getMap() });
    const answer = answers[call.request.subarray(2).toString()];
    reply(answer ? null : { code: grpc.status.NOT_FOUND }, answer && Buffer.from(answer));
  };
  server.register('/grpc.health.v1.Health/Check', handle, same, same, 'unary');
  const insecure = grpc.ServerCredentials.createInsecure();
  const port = await new Promise(resolve =>
    server.bindAsync('127.0.0.1:0', insecure, (_, at) => resolve(at)),
  );
  t.teardown(() => server.forceShutdown());
  const ask = grpc_health_check => verdictOf(t, { port }, { grpc_health_check });

  const initial_metadata = [{ header: { key: 'x-team', value: 'shop' } }];
  t.equal(await ask({ authority: 'orders.test', initial_metadata }), 'passes');
  t.match(calls[0], { host: 'orders.test', metadata: { 'x-team': 'shop' } });
  const expected = {
    newer: 'passes',
    down: 'it answered NOT_SERVING',
    blank: 'it answered UNKNOWN',
    missing: 'gRPC status NOT_FOUND',
    broken: 'not a HealthCheckResponse',
    huge: 'over the limit',
  };
  for (const [service_name, text] of Object.entries(expected))
    t.match(await ask({ service_name }), text);
  t.match(
    await verdictOf(t, await startChecked(t, 'http1'), { grpc_health_check: {} }),
    'health checks failed',
  );
});

t.test('a TCP check connects, and may send and expect bytes', async t => {
  const server = await listen(
    t,
    net.createServer({ noDelay: true }, socket =>
      socket.on('data', async data => {
        if (String(data) === 'FLOOD') return flood(socket);
        socket.write('+PO');
        await settle();
        socket.end('NG and more');
      }),
    ),
  );
  const ask = (tcp_health_check, to = server) => verdictOf(t, to, { tcp_health_check });
  t.equal(await ask({}), 'passes');
  t.match(await ask({}, await refusingAddress(t)), 'ECONNREFUSED');
  t.equal(await ask({ send: hex('PING'), receive: [hex('PONG'), hex('more')] }), 'passes');
  t.match(
    await ask({ send: hex('PING'), receive: [hex('OK')] }),
    'hung up without the expected answer',
  );
  t.match(
    await ask({ send: hex('FLOOD'), receive: [hex('OK')] }),
    'not in the first 1048576 bytes',
  );
});

t.test('an endpoint on a Unix socket is checked there', async t => {
  const directory = mkdtempSync(join(tmpdir(), 'health-'));
  t.teardown(() => rmSync(directory, { recursive: true }));
  const path = join(directory, 's');
  const urls = [];
  await listen(
    t,
    http.createServer((req, res) => res.end(String(urls.push(req.url)))),
    path,
  );
  const mesh = await start(t, [], [check()], { endpoints: only({ address: { pipe: { path } } }) });
  await mesh.whoAnswers(URL);
  t.same(urls, ['/healthz', '/']);
});

t.test("checks use the cluster's TLS, and never plaintext in its place", async t => {
  const ca = createAuthority();
  const inline = inline_string => ({ inline_string });
  const ours = ca.issue({ uri: ['spiffe://shop/web'] });
  const socket = name => ({
    name: 'tls',
    typed_config: {
      '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext',
      common_tls_context: {
        tls_certificates: [{ certificate_chain: inline(ours.cert), private_key: inline(ours.key) }],
        validation_context: {
          trusted_ca: inline(ca.cert),
          match_subject_alt_names: [{ exact: name }],
        },
      },
    },
  });
  const NAME = 'spiffe://shop/orders';
  const { cert, key } = ca.issue({ uri: [NAME] });
  const seen = [];
  const options = { cert, key, ca: ca.cert, requestCert: true, allowHTTP1: true };
  const secure = await listen(
    t,
    http2.createSecureServer(options, (req, res) => {
      if (req.url === '/healthz')
        seen.push([req.socket.alpnProtocol, req.socket.getPeerCertificate().subjectaltname]);
      res.writeHead(200, { 'x-backend': 'passes' }).end();
    }),
  );
  const verdict = async (backend, checks, cluster) => {
    const mesh = await start(t, [backend.address], checks, { cluster });
    return mesh.whoAnswers(URL).catch(error => error.cause.message);
  };
  const h2 = check({ http_health_check: { path: '/healthz', codec_client_type: 'HTTP2' } });
  const all = [check(), h2, check({ tcp_health_check: {} })];
  t.equal(await verdict(secure, all, { transport_socket: socket(NAME) }), 'passes');
  t.same(
    seen.sort(),
    ['h2', 'http/1.1'].map(alpn => [alpn, 'URI:spiffe://shop/web']),
  );

  const plain = await startChecked(t, 'passes');
  const REFUSED = /health checks failed.*TLS handshake failed/;
  for (const each of all) {
    t.match(await verdict(plain, [each], { transport_socket: socket(NAME) }), REFUSED);
    t.match(
      await verdict(secure, [each], { transport_socket: socket('spiffe://shop/other') }),
      REFUSED,
    );
  }
  const transport_socket_matches = [
    { name: 'checks', match: { probe: true }, transport_socket: socket(NAME) },
  ];
  const matched = check({ ...HTTP, transport_socket_match_criteria: { probe: true } });
  t.match(await verdict(plain, [matched], { transport_socket_matches }), REFUSED);
  t.same(plain.requests, []);

  await t.test('closing the client just as a handshake ends does not crash Node', async t => {
    const cluster = { transport_socket: socket(NAME) };
    const mesh = await start(t, [secure.address], [h2], { cluster });
    const { connect } = tls;
    t.capture(tls, 'connect', options =>
      connect(options).once('secureConnect', () => mesh.xds.close()),
    );
    t.match(await mesh.failure(URL), { code: 'CLIENT_CLOSED' });
  });
});
