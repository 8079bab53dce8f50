'use strict';

// Which version of HTTP an HTTP/2 caller's requests use on their way to the endpoint.
const http = require('node:http');
const http2 = require('node:http2');
const net = require('node:net');
const { once } = require('node:events');
const t = require('tap');
const { XdsClient } = require('xds-mesh');
const { MeshDispatcher } = require('xds-mesh/http');
const { ControlPlane, service } = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const { staticCluster } = require('../../support/envoy');
const { startHttpBackend, startHttpMesh } = require('../../support/http');
const { protocolOptions, serve } = require('../../support/http-upstream');
const { GRPC, H2, ORDERS, openSession, responseOf } = require('../../support/http2-callers');
const linkerd = require('../../support/linkerd-routing');
const { httpListener, tcpListener } = require('../../support/outbound');

/** Speaks both versions on one port, and answers with the one that it heard. */
async function startBilingual(t) {
  const answer = (req, res) => {
    backend.headers = req.resume().headers;
    if (req.url !== '/hold') res.end(req.httpVersion);
  };
  const [one, two] = [http.createServer(answer), http2.createServer(answer)];
  const server = net.createServer(socket =>
    socket.once('readable', () => {
      const start = socket.read();
      if (!start) return;
      socket.unshift(start);
      (String(start).startsWith('PRI') ? two : one).emit('connection', socket);
    }),
  );
  const backend = await serve(t, server);
  return backend;
}

async function start(t, backend, cluster, options) {
  const mesh = await startHttpMesh(t, options);
  await mesh.controlPlane.push(service(ORDERS, [backend], { cluster }));
  const fetchText = async () => (await mesh.fetch(`http://${ORDERS}/`)).text();
  return { ...mesh, ...openSession(t, mesh.xds), fetchText };
}

const explicit1 = protocolOptions({ explicit_http_config: { http_protocol_options: {} } });
const downstream = protocolOptions({
  use_downstream_protocol_config: { http2_protocol_options: {} },
});
const oldDownstream = { protocol_selection: 'USE_DOWNSTREAM_PROTOCOL', http2_protocol_options: {} };

// The versions are those of a gRPC call, another HTTP/2 request, and an HTTP/1.1 request.
for (const [title, profile, cluster, expected] of [
  ['names no version', 'envoy', {}, ['2.0', '1.1', '1.1']],
  ['names no version', 'grpc', {}, ['2.0', '2.0', '1.1']],
  ['names HTTP/1.1', 'grpc', explicit1, ['2.0', '1.1', '1.1']],
  ['names HTTP/2', 'envoy', H2, ['2.0', '2.0', '2.0']],
  ['has use_downstream_protocol_config', 'envoy', downstream, ['2.0', '2.0', '1.1']],
  ['has USE_DOWNSTREAM_PROTOCOL', 'envoy', oldDownstream, ['2.0', '2.0', '1.1']],
]) {
  t.test(`under ${profile}, a cluster that ${title} gets ${expected.join(', ')}`, async t => {
    const backend = await startBilingual(t);
    const { send, fetchText } = await start(t, backend, cluster, { profile });
    for (let round = 0; round < 2; round++) {
      t.same([(await send(GRPC, 'x')).body, (await send()).body, await fetchText()], expected);
    }
    t.ok(backend.connections <= 3, 'each version keeps its connections');
  });
}

t.test(
  'an HTTP/1.1 endpoint gets cookies in one line, and its answer loses its framing',
  async t => {
    const backend = await startHttpBackend(t);
    const { open } = await start(t, backend, explicit1);
    backend.handler = (req, res) => {
      res.writeHead(200, { connection: 'x-hop', 'x-hop': '1', etag: ['"a"', '"b"'] });
      res.addTrailers({ 'x-cookies': String(req.headersDistinct.cookie) });
      req.pipe(res);
    };
    const stream = open({ ':method': 'POST', cookie: ['a=1', 'b=2'] });
    const { headers, body, trailers } = await responseOf(stream.end('body'));
    t.same([body, trailers['x-cookies'], headers['x-hop']], ['body', 'a=1; b=2', undefined]);
    t.equal(headers.etag, '"a", "b"');
  },
);

t.test('a gRPC call to an endpoint without HTTP/2 does not take it out for others', async t => {
  const backend = await startHttpBackend(t);
  const { send, echo } = await start(t, backend, {}, { manualClock: true });
  const { headers } = await send(GRPC, 'x');
  t.match(headers, { 'grpc-status': '14', 'grpc-message': /did not answer in HTTP\/2/ });
  t.match(await echo(`http://${ORDERS}/`), { backend: 'backend' });
  t.match(await send(GRPC, 'x'), { headers: { 'grpc-status': '14' } });
});

t.test('streams that keep HTTP/2 are not counted as connections', async t => {
  const backend = await startBilingual(t);
  const circuit_breakers = { thresholds: [{ max_connections: 1 }] };
  const { open, send } = await start(t, backend, { ...downstream, circuit_breakers });
  open({ ':path': '/hold' });
  await until(() => backend.connections === 1);
  t.match(await send(), { body: '2.0' });
});

t.test('a request that meets a TCP proxy keeps its version, and gains no header', async t => {
  const backend = await startBilingual(t);
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const client = new XdsClient({ bootstrap: controlPlane.envoyBootstrap() });
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => Promise.all([dispatcher.destroy(), client.close()]));
  const target = '233.252.0.1:7070';
  await controlPlane.replace(
    staticCluster('two', [backend.address], H2),
    staticCluster('one', [backend.address]),
    httpListener('233.252.0.1', 7070, {}, { otherwise: 'one' }),
  );
  const { send } = openSession(t, client, target);
  t.match(await send(), { body: '1.1' });
  t.ok(backend.headers['x-envoy-expected-rq-timeout-ms']);

  await controlPlane.push(tcpListener('233.252.0.1', 7070, 'one'));
  await until(async () => (await send()).body === '2.0');
  t.same(
    Object.keys(backend.headers).filter(name => !name.startsWith(':')),
    [],
  );
  await controlPlane.push(tcpListener('233.252.0.1', 7070, 'two'));
  t.equal(await (await fetch(`http://${target}/`, { dispatcher })).text(), '1.1');
});

t.test('under Linkerd, a caller stays on HTTP/2', async t => {
  const { client, backends, who } = await linkerd.startRouting(t, ['orders']);
  const { open } = openSession(t, client, linkerd.ORDERS);
  await once(open(), 'response');
  await who();
  t.same(
    backends.orders.calls.map(call => call.httpVersion),
    ['2.0', '1.1'],
  );
});
