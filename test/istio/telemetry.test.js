'use strict';

// Runs alone, because a process has one set of Istio's metrics, and a test here fills it. Each test's
// client is a workload with a name of its own, by which the test finds its series.

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const tls = require('node:tls');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { connect, register, serve, XdsClient } = require('xds-mesh');
const { createAdminHandler } = require('xds-mesh/admin');
const { createProxyHandler, MeshDispatcher } = require('xds-mesh/http');
const { cluster, ControlPlane, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { listen } = require('../health/support');
const { ca, inline, typed } = require('../security/support');
const { createCaller, until } = require('../support/caller');
const { apiSource, managementClusters, inline: bare } = require('../support/envoy');
const istio = require('../support/istio-telemetry');
const { freePort } = require('../support/pod');
const { Page } = require('../support/prometheus');
const sidecar = require('../support/sidecar');

const { decodePeer, encodePeer, inboundExchange, nodeMetadata, outboundExchange, stats } = istio;
const { callerTls, manager, named, tcpProxy } = sidecar;
const METADATA = 'x-envoy-peer-metadata';
const ID = 'x-envoy-peer-metadata-id';
const REQUESTS = 'istio_requests_total';
const ROUTER = named('router', 'filters.http.router.v3.Router');
const asIs = bytes => bytes;
const serviceOf = (name, more) => ({
  filter_metadata: {
    istio: { services: [{ host: `${name}.shop.svc`, name, namespace: 'shop' }], ...more },
  },
});
const peerHeaders = name => ({ [ID]: name, [METADATA]: encodePeer(nodeMetadata(name)) });

const listening = async (t, server) => (await listen(t, server)).port;

let workloads = 0;

/** A client of its own, and `page(ready)`, which scrapes its series until `ready` holds of them. */
async function startWorkload(t, metadata) {
  const name = `web${++workloads}`;
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const warnings = [];
  const ads = { ads: {} };
  const client = new XdsClient({
    bootstrap: {
      node: {
        id: `id-of-${name}`,
        cluster: name,
        metadata: { ...nodeMetadata(name), ...metadata },
      },
      dynamic_resources: { ads_config: apiSource('GRPC'), lds_config: ads, cds_config: ads },
      static_resources: { clusters: managementClusters(controlPlane).slice(0, 1).map(bare) },
    },
    logger: { warn: message => warnings.push(message) },
  });
  t.teardown(() => client.close());
  const admin = await listening(t, http.createServer(createAdminHandler({ client })));
  const scrape = async () =>
    new Page(await (await fetch(`http://127.0.0.1:${admin}/stats/prometheus`)).text());
  const isOwn = ({ labels }) =>
    labels[labels.reporter === 'source' ? 'source_workload' : 'destination_workload'] === name;
  const page = ready =>
    until(async () => {
      const own = await scrape();
      own.samples = own.samples.filter(isOwn);
      return ready(own) && own;
    }, String(ready));
  const counted = (count, metric = REQUESTS) => page(own => own.sum(metric) >= count);
  return { name, client, controlPlane, warnings, scrape, page, counted };
}

/** Serves `server` behind a chain with these network filters, over mutual TLS if it `isSecure`. */
async function startInbound(t, server, filters, { isSecure, metadata } = {}) {
  const workload = await startWorkload(t, metadata);
  const served = await serve(workload.client, server, { host: '127.0.0.1', port: 0 });
  t.teardown(() => served.close({ graceMs: 0 }));
  const { port } = served;
  const transport_socket = isSecure
    ? sidecar.downstreamTls({ alpn: ['h2', 'http/1.1'] })
    : undefined;
  const push = chain =>
    workload.controlPlane.push(
      sidecar.inboundListener('in', port, {
        filter_chains: [{ transport_socket, filters: [istio.tcpExchange, ...chain] }],
      }),
    );
  const app = {
    type: 'ORIGINAL_DST',
    lb_policy: 'CLUSTER_PROVIDED',
    eds_cluster_config: undefined,
  };
  await workload.controlPlane.push(cluster('app', { ...app, metadata: serviceOf('web') }));
  await push(filters);
  await served.ready();
  async function ask(path = '/', { body, ...options } = {}) {
    const transport = isSecure ? https : http;
    const request = transport.request({
      host: '127.0.0.1',
      port,
      path,
      ...callerTls('cart'),
      ...options,
    });
    const [response] = await once(request.end(body), 'response');
    return { status: response.statusCode, headers: response.headers, body: await text(response) };
  }
  return { ...workload, port, ask, push };
}

const echo = () =>
  http.createServer((request, response) => response.end(JSON.stringify(request.headers)));
const inboundHttp = (config, ahead = [], exchange = inboundExchange()) => [
  manager('in', { filters: [exchange, ...ahead, istio.grpcStats, stats(config)] }),
];

/** The Listener `cart`, whose routes lead to the cluster `cart` at `port` unless `list` has others. */
async function startOutbound(t, port, { list, filters, fields } = {}) {
  const workload = await startWorkload(t);
  const http_filters = [outboundExchange(), istio.grpcStats, ...(filters ?? []), stats(), ROUTER];
  const metadata = { filter_metadata: { istio: { workload: 'cart-v1;stock;cart;v1;west' } } };
  const address = { socket_address: { address: '127.0.0.1', port_value: port } };
  await workload.controlPlane.push(
    cluster('cart', { metadata: serviceOf('cart'), ...fields }),
    cluster('empty'),
    endpoints('empty', []),
    endpoints('cart', [], { endpoints: [{ lb_endpoints: [{ endpoint: { address }, metadata }] }] }),
    listener('cart', { connectionManager: { http_filters } }),
    routes('cart', list ?? 'cart'),
  );
  const dispatcher = new MeshDispatcher({ client: workload.client });
  t.teardown(() => dispatcher.destroy());
  const ask = (path = '/', init) => fetch(`http://cart${path}`, { dispatcher, ...init });
  return { ...workload, ask };
}

function upstreamTls() {
  const own = ca.issue({ uri: ['spiffe://td/ns/shop/sa/web'] });
  const common_tls_context = {
    tls_certificates: [{ certificate_chain: inline(own.cert), private_key: inline(own.key) }],
    validation_context: {
      trusted_ca: inline(ca.cert),
      match_typed_subject_alt_names: [{ san_type: 'URI', matcher: { prefix: 'spiffe://td/' } }],
    },
  };
  const type = 'transport_sockets.tls.v3.UpstreamTlsContext';
  return { transport_socket: { name: 'tls', typed_config: typed(type, { common_tls_context }) } };
}
const CART_ID = 'spiffe://td/ns/proven/sa/cart';

/** It has a unary method that echoes, `Fail`, and a stream that echoes each message twice. */
function grpcServer(seen = []) {
  const server = new grpc.Server();
  const call = ({ request, metadata }, reply) => {
    seen.push(metadata.getMap());
    reply(null, request);
  };
  server.register('/test.Service/Call', call, asIs, asIs, 'unary');
  server.register('/test.Service/Fail', (_, reply) => reply({ code: 5 }), asIs, asIs, 'unary');
  const chat = stream =>
    stream
      .on('data', data => (stream.write(data), stream.write(data)))
      .on('end', () => stream.end());
  server.register('/test.Service/Chat', chat, asIs, asIs, 'bidi');
  return server;
}

function openChat(t, target) {
  const client = new grpc.Client(target, grpc.credentials.createInsecure());
  t.teardown(() => client.close());
  return client
    .makeBidiStreamRequest('/test.Service/Chat', asIs, asIs)
    .on('error', () => {})
    .resume();
}

t.test(
  'a server takes out its caller’s metadata, and answers with the headers that were sent',
  async t => {
    const { name, ask, port, warnings } = await startInbound(t, echo(), inboundHttp(), {
      metadata: { SERVICE_ACCOUNT: 'private' },
    });
    const both = await ask('/', { headers: peerHeaders('cart') });
    t.notMatch(both.body, METADATA, 'the application sees neither');
    t.equal(both.headers[ID], `id-of-${name}`);
    t.strictSame(decodePeer(both.headers[METADATA]), nodeMetadata(name));
    const { headers } = await ask('/', { headers: { [ID]: 'cart' } });
    t.same([headers[ID], headers[METADATA]], [`id-of-${name}`, undefined]);
    t.notMatch(Object.keys((await ask()).headers).join(), METADATA, 'a stranger learns nothing');

    const session = http2.connect(`http://127.0.0.1:${port}`);
    t.teardown(() => session.destroy());
    const stream = session.request(peerHeaders('cart'));
    t.equal((await once(stream, 'response'))[0][METADATA], both.headers[METADATA]);
    t.notMatch(await text(stream), METADATA);
    t.same(warnings, []);
  },
);

t.test(
  'a request in has every standard label, its size on the wire, and Envoy’s buckets',
  async t => {
    const { name, port, counted } = await startInbound(t, echo(), inboundHttp(), {
      isSecure: true,
    });
    const socket = tls.connect(port, '127.0.0.1', callerTls('cart'));
    const head = `host: web\r\nconnection: close\r\n${METADATA}: ${encodePeer(nodeMetadata('cart'))}`;
    const sent = `GET / HTTP/1.1\r\n${head}\r\n\r\n`;
    socket.write(sent);
    const received = await text(socket);
    const page = await counted(1);
    t.strictSame(page.find(REQUESTS)[0].labels, {
      reporter: 'destination',
      source_workload: 'cart',
      source_canonical_service: 'cart-service',
      source_canonical_revision: 'r2',
      source_workload_namespace: 'shop',
      source_principal: 'spiffe://shop/cart',
      source_app: 'cart-app',
      source_version: 'v2',
      source_cluster: 'east',
      destination_workload: name,
      destination_workload_namespace: 'shop',
      destination_principal: 'spiffe://shop/app',
      destination_app: `${name}-app`,
      destination_version: 'v2',
      destination_service: 'web.shop.svc',
      destination_canonical_service: `${name}-service`,
      destination_canonical_revision: 'r2',
      destination_service_name: 'web',
      destination_service_namespace: 'shop',
      destination_cluster: 'east',
      request_protocol: 'http',
      response_code: '200',
      grpc_response_status: '',
      response_flags: '-',
      connection_security_policy: 'mutual_tls',
    });
    t.equal(page.sum('istio_request_bytes_sum'), sent.length);
    t.equal(page.sum('istio_response_bytes_sum'), received.length);
    t.equal(page.sum('istio_request_duration_milliseconds_count'), 1);
    t.equal(
      page
        .find('istio_request_bytes_bucket')
        .map(({ labels, value }) => `${labels.le}:${value}`)
        .join(' '),
      '0.5:0 1:0 5:0 10:0 25:0 50:0 100:0 250:0 500:1 1000:1 2500:1 5000:1 10000:1 30000:1 ' +
        '60000:1 300000:1 600000:1 1800000:1 3600000:1 +Inf:1',
    );
  },
);

t.test(
  'a peer’s metadata cannot fail a request, break the page or stand for another’s',
  async t => {
    const { ask, counted } = await startInbound(t, echo(), inboundHttp());
    const odd = 'a"} 1\\\nfake{x="';
    const values = ['!!!', 'CgUKA2F', encodePeer({ LABELS: 'text', WORKLOAD_NAME: {} })];
    values.push(
      encodePeer({ WORKLOAD_NAME: odd }),
      encodePeer({ WORKLOAD_NAME: 'x'.repeat(9000) }),
    );
    values.push(encodePeer({ WORKLOAD_NAME: '\0'.repeat(256) }));
    values.push(encodePeer({ WORKLOAD_NAME: 'cart' }).replace(/=+$/, ''));
    for (const value of values) {
      t.equal((await ask('/', { headers: { [ID]: 'cart', [METADATA]: value } })).status, 200);
    }
    const page = await counted(7);
    t.same(
      page.find(REQUESTS).map(({ labels, value }) => [labels.source_workload, value]),
      [
        ['unknown', 3],
        [odd.replace('\n', '\\u000a'), 1],
        [`${'x'.repeat(256)}...`, 1],
        [`${'\\u0000'.repeat(256).slice(0, 256)}...`, 1],
        ['cart', 1],
      ],
    );
  },
);

t.test('baggage and additional labels are exchanged where the filter asks for them', async t => {
  const exchange = inboundExchange({
    downstream_discovery: [{ baggage: {} }, { istio_headers: {} }],
    downstream_propagation: [{ baggage: {} }, { istio_headers: {} }],
    additional_labels: ['team'],
  });
  const metadata = { LABELS: { app: 'web', team: 'blue', secret: 'x' }, OWNER: '' };
  const { name, ask, counted } = await startInbound(t, echo(), inboundHttp({}, [], exchange), {
    metadata,
  });
  const baggage = 'k8s.deployment.name=cart-v1,service.name=cart,k8s.namespace.name=stock';
  const { headers } = await ask('/', { headers: { baggage, ...peerHeaders('other') } });
  t.equal(
    headers.baggage,
    `k8s.pod.name=${name},app.name=web,k8s.namespace.name=shop,k8s.cluster.name=east,k8s.instance.name=${name}-0`,
  );
  t.strictSame(decodePeer(headers[METADATA]).LABELS, { app: 'web', team: 'blue' });
  const labels = {
    source_workload: 'cart-v1',
    source_app: 'cart',
    source_workload_namespace: 'stock',
  };
  t.equal((await counted(1)).sum(REQUESTS, labels), 1);
});

t.test(
  'what is refused ahead of the stats filter, or given up by its caller, is counted',
  async t => {
    const path = exact => ({
      permissions: [{ url_path: { path: { exact } } }],
      principals: [{ any: true }],
    });
    const rbac = named('rbac', 'filters.http.rbac.v3.RBAC', {
      rules: { action: 'DENY', policies: { admin: path('/admin') } },
      shadow_rules: { action: 'DENY', policies: { trial: path('/admin') } },
      shadow_rules_stat_prefix: 'istio_dry_run_deny_',
    });
    const server = http.createServer(() => {});
    const { ask, port, counted, scrape } = await startInbound(t, server, inboundHttp({}, [rbac]));
    t.equal((await ask('/admin', { headers: peerHeaders('cart') })).status, 403);
    t.equal((await ask('/', { headers: { connection: 'upgrade', upgrade: 'other' } })).status, 403);
    const request = http.get({ host: '127.0.0.1', port }).on('error', () => {});
    await once(server, 'request');
    request.destroy();
    const outcomes = (await counted(3))
      .find(REQUESTS)
      .map(({ labels }) =>
        [
          labels.source_workload,
          labels.response_code,
          labels.response_flags,
          labels.connection_security_policy,
        ].join(),
      );
    t.same(outcomes.sort(), ['cart,403,-,none', 'unknown,0,DC,none', 'unknown,403,-,none']);
    const dryRun = {
      http_conn_manager_prefix: `inbound_0.0.0.0_${port}`,
      authz_dry_run_action: 'deny',
    };
    const results = (await scrape()).find('envoy_http_rbac', dryRun);
    t.same(
      results.map(({ labels, value }) => [labels.authz_dry_run_result, value]),
      [
        ['denied', 1],
        ['allowed', 1],
      ],
    );
  },
);

t.test('an application that hangs up is told from a caller that does', async t => {
  const server = http2.createServer(({ url, stream }, response) => {
    if (url.endsWith('midway')) response.write('half');
    if (url.startsWith('/destroy')) setImmediate(() => response.destroy());
    if (url.startsWith('/close')) stream.close(http2.constants.NGHTTP2_CANCEL);
  });
  const metrics = [{ dimensions: { path: 'request.path' } }];
  const upgrade_configs = [{ upgrade_type: 'websocket' }];
  const filters = [manager('in', { filters: [stats({ metrics })], upgrade_configs })];
  const outcomes = page =>
    page
      .find(REQUESTS)
      .map(({ labels: { path, response_code, grpc_response_status, response_flags } }) =>
        [path, response_code, grpc_response_status, response_flags].filter(Boolean).join(' '),
      )
      .sort();

  for (const isSecure of [false, true]) {
    const server1 = http.createServer(({ url }, response) => {
      if (url.endsWith('midway')) response.write('half');
      if (url.startsWith('/destroy')) setImmediate(() => response.destroy(new Error('crash')));
    });
    server1.on('upgrade', (_, socket) => socket.destroy());
    const { port, counted } = await startInbound(t, server1, filters, { isSecure });
    const send = async (path, more = '') => {
      const tcp = net.connect(port, '127.0.0.1').on('error', () => {});
      const socket = isSecure ? tls.connect({ socket: tcp, ...callerTls('cart') }) : tcp;
      socket.on('error', () => {}).resume();
      socket.write(`GET ${path} HTTP/1.1\r\nhost: web\r\n${more}\r\n`);
      await once(server1, more ? 'upgrade' : 'request');
      return { tcp, socket };
    };
    await send('/destroy');
    await send('/destroy-midway');
    await send('/upgrade', 'connection: upgrade\r\nupgrade: websocket\r\n');
    (await send('/end')).socket.end();
    (await send('/reset')).tcp.resetAndDestroy();
    t.same(outcomes(await counted(5)), [
      '/destroy 503 UC',
      '/destroy-midway 200 UC',
      '/end 0 DC',
      '/reset 0 DC',
      '/upgrade 503 UC',
    ]);
  }

  const { port, counted } = await startInbound(t, server, filters);
  const session = http2.connect(`http://127.0.0.1:${port}`);
  t.teardown(() => session.destroy());
  const open = async (path, headers) => {
    const stream = session.request({ ':path': path, ...headers }).on('error', () => {});
    await once(server, 'request');
    return stream.resume();
  };
  await open('/destroy');
  await open('/destroy-call', { 'content-type': 'application/grpc' });
  await open('/close');
  await open('/destroy-midway');
  (await open('/reset')).close(http2.constants.NGHTTP2_INTERNAL_ERROR);
  await counted(5);
  await open('/lost');
  session.destroy();
  t.same(outcomes(await counted(6)), [
    '/close 503 UC',
    '/destroy 503 UC',
    '/destroy-call 200 14 UC',
    '/destroy-midway 200 UC',
    '/lost 0 DC',
    '/reset 0 DC',
  ]);
});

t.test(
  'a caller that is refused, and whose connection closes, is still known to be secure',
  async t => {
    const rbac = named('rbac', 'filters.http.rbac.v3.RBAC', { rules: {} });
    const secure = {
      connection_security_policy: 'mutual_tls',
      destination_principal: 'spiffe://shop/app',
    };
    const upgrade_configs = [{ upgrade_type: 'websocket' }];
    const filters = [manager('in', { filters: [rbac, stats()], upgrade_configs })];
    const web = await startInbound(
      t,
      echo().on('upgrade', () => {}),
      filters,
      { isSecure: true },
    );
    await web.ask('/', { headers: { connection: 'upgrade', upgrade: 'websocket' } });
    t.equal((await web.counted(1)).sum(REQUESTS, secure), 1);

    const denying = [sidecar.networkRbac({ rules: {} }), stats(), tcpProxy()];
    const { port, counted } = await startInbound(t, net.createServer(), denying, {
      isSecure: true,
    });
    tls
      .connect(port, '127.0.0.1', callerTls('cart'))
      .on('error', () => {})
      .resume();
    const closed = 'istio_tcp_connections_closed_total';
    t.equal((await counted(1, closed)).sum(closed, secure), 1);
  },
);

t.test(
  'a gRPC server’s calls have their status, and a stream’s messages count while it is open',
  async t => {
    const seen = [];
    const { port, page, counted } = await startInbound(t, grpcServer(seen), inboundHttp());
    const chat = openChat(t, `127.0.0.1:${port}`);
    // The second spans several frames, and the last has nothing but its prefix.
    for (const size of [10, 100_000, 0]) chat.write(Buffer.alloc(size));
    const open = await page(own => own.sum('istio_response_messages_total') === 6);
    t.same([open.sum('istio_request_messages_total'), open.sum(REQUESTS)], [3, 0]);
    chat.end();
    const ended = await counted(1);
    t.same(
      [ended.sum('istio_request_messages_total'), ended.sum('istio_request_bytes_sum')],
      [3, 100_025],
    );
    t.equal(ended.sum('istio_response_bytes_sum'), 200_050);

    const caller = createCaller(t, `127.0.0.1:${port}`);
    await caller.whoAnswers({ metadata: peerHeaders('cart') });
    t.notMatch(JSON.stringify(seen), METADATA);
    await caller.failure({ path: '/test.Service/Fail' });
    const labels = { request_protocol: 'grpc', response_code: '200', response_flags: '-' };
    const all = await counted(3);
    t.equal(
      all.sum(REQUESTS, { ...labels, grpc_response_status: '0', source_workload: 'cart' }),
      1,
    );
    t.equal(all.sum(REQUESTS, { ...labels, grpc_response_status: '5' }), 1);
  },
);

t.test(
  'a request out carries our metadata, and the endpoint’s names it in place of discovery’s',
  async t => {
    const server = https.createServer(ca.issue({ uri: [CART_ID] }), async (request, response) => {
      await text(request);
      response.writeHead(200, request.url === '/told' ? peerHeaders('cart') : {});
      response.end(JSON.stringify(request.headers).padEnd(5000));
    });
    const { name, ask, counted } = await startOutbound(t, await listening(t, server), {
      fields: upstreamTls(),
    });
    const body = 'x'.repeat(20_000);
    const response = await ask('/told', { method: 'POST', body, headers: { [ID]: 'forged' } });
    t.notMatch([...response.headers.keys()].join(), METADATA, 'the application sees neither');
    const seen = await response.json();
    t.equal(seen[ID], `id-of-${name}`);
    t.strictSame(decodePeer(seen[METADATA]), nodeMetadata(name));
    await (await ask()).text();
    const page = await counted(2);
    const common = {
      reporter: 'source',
      source_principal: 'spiffe://td/ns/shop/sa/web',
      destination_principal: CART_ID,
      destination_workload_namespace: 'proven',
      destination_service: 'cart.shop.svc',
      connection_security_policy: 'unknown',
    };
    const told = { ...common, destination_workload: 'cart', destination_app: 'cart-app' };
    const listed = { ...common, destination_workload: 'cart-v1', destination_cluster: 'west' };
    t.same([page.sum(REQUESTS, told), page.sum(REQUESTS, listed)], [1, 1]);
    const [sent, received] = ['request', 'response'].map(way =>
      page.sum(`istio_${way}_bytes_sum`, told),
    );
    t.ok(sent > 20_000 && sent < 20_400, `${sent} bytes are the body and a head`);
    t.ok(received > 5000 && received < 5200, `${received} bytes are the body and a head`);
  },
);

t.test('a cluster outside the mesh is never told of the pod', async t => {
  const port = await listening(t, echo());
  const external = { metadata: serviceOf('cart', { external: true }) };
  const isSent = async options =>
    METADATA in (await (await (await startOutbound(t, port, options)).ask()).json());
  t.equal(await isSent({}), true);
  t.equal(await isSent({ fields: external }), false);
  t.equal(await isSent({ fields: { metadata: serviceOf('cart', { disable_mx: true }) } }), false);
});

t.test('the mesh’s own answers have Envoy’s response flags and names', async t => {
  const server = http.createServer(({ url, socket }, response) => {
    if (url === '/reset') socket.destroy();
    else if (url === '/retry') response.writeHead(503).end();
  });
  const at = (path, to, fields) => route(to, { match: { prefix: undefined, path }, ...fields });
  const fault = typed('filters.http.fault.v3.HTTPFault', {
    abort: { http_status: 418, percentage: { numerator: 100 } },
  });
  const list = [
    at('/reset', 'cart'),
    at('/slow', 'cart', { action: { timeout: '0.01s' } }),
    at('/retry', 'cart', { action: { retry_policy: { retry_on: '5xx', num_retries: 1 } } }),
    at('/fault', 'cart', { typed_per_filter_config: { fault } }),
    at('/empty', 'empty'),
    { name: 'block_all', match: { path: '/blocked' }, direct_response: { status: 502 } },
  ];
  const filters = [named('fault', 'filters.http.fault.v3.HTTPFault')];
  const { ask, counted } = await startOutbound(t, await listening(t, server), { list, filters });
  const paths = ['/reset', '/slow', '/retry', '/fault', '/empty', '/blocked', '/nowhere'];
  for (const path of paths)
    await ask(path).then(
      response => response.text(),
      () => {},
    );
  const outcomes = page =>
    page
      .find(REQUESTS)
      .map(({ labels }) =>
        [
          labels.response_code,
          labels.response_flags,
          labels.destination_service_name,
          labels.destination_workload,
        ].join(' '),
      );
  t.same(outcomes(await counted(paths.length)), [
    '503 UC cart cart-v1',
    '504 UT cart cart-v1',
    '503 URX cart cart-v1',
    '418 FI cart unknown',
    '503 UH cart unknown',
    '502 - BlackHoleCluster unknown',
    '404 NR cart unknown',
  ]);
  const down = await startOutbound(t, await freePort());
  await t.rejects(down.ask());
  t.same(outcomes(await down.counted(1)), ['503 UF cart cart-v1']);
});

t.test('a gRPC channel exchanges metadata, and counts calls, messages and failures', async t => {
  const seen = [];
  const server = grpcServer(seen);
  t.teardown(() => server.forceShutdown());
  const { cert, key } = ca.issue({ uri: [CART_ID] });
  const credentials = grpc.ServerCredentials.createSsl(null, [
    { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) },
  ]);
  const port = await new Promise(resolve =>
    server.bindAsync('127.0.0.1:0', credentials, (_, bound) => resolve(bound)),
  );
  const list = [route('empty', { match: { prefix: '/test.Service/Empty' } }), route('cart')];
  const { name, client, page, counted } = await startOutbound(t, port, {
    list,
    fields: upstreamTls(),
  });
  register({ client });
  const caller = createCaller(t, 'xds:///cart');
  await caller.whoAnswers({ request: Buffer.alloc(7) });
  t.strictSame(decodePeer(seen[0][METADATA]), nodeMetadata(name));
  await caller.failure({ path: '/test.Service/Fail' });
  await caller.failure({ path: '/test.Service/Empty' });
  const chat = openChat(t, 'xds:///cart');
  chat.write(Buffer.alloc(1));
  await page(own => own.sum('istio_response_messages_total') === 3);
  chat.cancel();
  const all = await counted(4);
  t.same(
    all
      .find(REQUESTS)
      .map(({ labels }) =>
        [
          labels.response_code,
          labels.grpc_response_status,
          labels.response_flags,
          labels.destination_principal,
        ].join(' '),
      ),
    [`200 0 - ${CART_ID}`, `200 5 - ${CART_ID}`, '200 14 UH unknown', `200 1 DC ${CART_ID}`],
  );
  t.equal(all.sum('istio_request_bytes_sum', { grpc_response_status: '0' }), 12);
});

t.test(
  'a gateway reports as the source, and passes on its own metadata in place of a caller’s',
  async t => {
    const { name, client, counted } = await startOutbound(t, await listening(t, echo()));
    const port = await listening(
      t,
      http.createServer(createProxyHandler({ client, listener: 'cart' })),
    );
    const seen = await (
      await fetch(`http://127.0.0.1:${port}/`, { headers: peerHeaders('forged') })
    ).json();
    t.equal(decodePeer(seen[METADATA]).WORKLOAD_NAME, name);
    t.equal(
      (await counted(1)).sum(REQUESTS, { reporter: 'source', destination_workload: 'cart-v1' }),
      1,
    );
  },
);

const TCP = ['connections_opened', 'received_bytes', 'sent_bytes', 'connections_closed'];
const tcpCounts = page => TCP.map(name => page.sum(`istio_tcp_${name}_total`));
const doubling = () =>
  net.createServer(socket =>
    socket.on('error', () => {}).on('data', data => socket.write(`${data}${data}`)),
  );

t.test(
  'a connection in is reported while it is open, and once across a change of its chain',
  async t => {
    const { port, page, counted, push } = await startInbound(t, doubling(), [stats(), tcpProxy()]);
    const socket = net.connect(port, '127.0.0.1');
    t.teardown(() => socket.destroy());
    socket.write('hello');
    await once(socket, 'data');
    t.same(tcpCounts(await page(Boolean)), [1, 5, 10, 0]);
    await push([stats(), tcpProxy({ idle_timeout: '100s' })]);
    await text(socket.end('!'));
    const ended = await counted(1, 'istio_tcp_connections_closed_total');
    t.same(tcpCounts(ended), [1, 6, 12, 1]);
    t.match(ended.samples[0].labels, {
      request_protocol: 'tcp',
      destination_service: 'web.shop.svc',
      response_flags: '-',
    });

    await push([sidecar.networkRbac({ rules: {} }), stats(), tcpProxy()]);
    await once(
      net
        .connect(port, '127.0.0.1')
        .on('error', () => {})
        .resume(),
      'close',
    );
    t.same(
      tcpCounts(await counted(2, 'istio_tcp_connections_closed_total')),
      [2, 6, 12, 2],
      'a denied one counts',
    );
  },
);

t.test(
  'a connection out is reported while it is open, and flagged if it cannot be made',
  async t => {
    const { client, controlPlane, page, counted } = await startOutbound(
      t,
      await listening(t, doubling()),
    );
    const proxy = (name, port_value) =>
      listener(`${name}:${port_value}`, {
        api_listener: undefined,
        traffic_direction: 'OUTBOUND',
        address: { socket_address: { address: '127.0.0.1', port_value } },
        filter_chains: [{ filters: [stats(), tcpProxy({ cluster: name })] }],
      });
    await controlPlane.push(proxy('cart', 6379), proxy('empty', 6380));
    const socket = connect('cart:6379', { client });
    socket.write('hello');
    await once(socket, 'data');
    const open = await page(Boolean);
    t.same(tcpCounts(open), [1, 5, 10, 0]);
    t.match(open.samples[0].labels, {
      destination_workload: 'cart-v1',
      destination_service_name: 'cart',
    });
    socket.destroy();
    await once(connect('empty:6380', { client }), 'error');
    const closed = 'istio_tcp_connections_closed_total';
    t.same(
      (await counted(2, closed)).find(closed).map(({ labels }) => labels.response_flags),
      ['-', 'UH'],
    );
  },
);

t.test(
  'overrides drop metrics and change labels, and an expression that we lack is named once',
  async t => {
    const metrics = [
      { name: 'request_bytes', drop: true },
      { tags_to_remove: ['source_principal'] },
      {
        name: 'requests_total',
        dimensions: {
          source_app: "'hidden'",
          port: 'string(destination.port)',
          tenant: "request.headers['X-Tenant']",
          peer: 'filter_state.downstream_peer.workload',
          kind: "request.size > 9 ? 'big' : 'small'",
        },
      },
    ];
    const { ask, port, counted, warnings } = await startInbound(
      t,
      echo(),
      inboundHttp({ metrics }),
    );
    await ask('/', { headers: { 'x-tenant': 'acme', ...peerHeaders('cart') } });
    await ask('/', { headers: peerHeaders('cart') });
    const page = await counted(2);
    const labels = { source_app: 'hidden', port: String(port), peer: 'cart', kind: 'unknown' };
    t.same(
      page.find(REQUESTS, labels).map(each => each.labels.tenant),
      ['acme', 'unknown'],
    );
    t.equal(
      page.sum('istio_response_bytes_count', { source_app: 'cart-app', tenant: undefined }),
      2,
    );
    t.same(
      page.samples.filter(
        each => each.name.startsWith('istio_request_bytes') || each.labels.source_principal,
      ),
      [],
    );
    t.match(warnings, [/dimensions\["kind"\]/]);
    t.equal(warnings.length, 1);
  },
);

t.test('series stop growing at their limit, and no request goes uncounted', async t => {
  const metrics = ['request_duration_milliseconds', 'request_bytes', 'response_bytes'].map(
    name => ({ name, drop: true }),
  );
  const { port, scrape } = await startInbound(t, echo(), inboundHttp({ metrics }));
  const before = (await scrape()).sum(REQUESTS);
  const requests = Array.from(
    { length: 2100 },
    (_, i) =>
      `GET / HTTP/1.1\r\nhost: web\r\n${METADATA}: ${encodePeer({ WORKLOAD_NAME: `w${i}` })}\r\n`,
  );
  const socket = net.connect(port, '127.0.0.1');
  socket.write(`${requests.join('\r\n')}connection: close\r\n\r\n`);
  await text(socket);
  const page = await scrape();
  t.equal(page.sum(REQUESTS) - before, 2100);
  t.equal(page.find(REQUESTS).length, 2001);
  t.match(page.find(REQUESTS).at(-1).labels, {
    reporter: 'destination',
    response_code: '200',
    source_workload: '#other',
  });
});
