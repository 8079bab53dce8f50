'use strict';

// A program that runs under `xds-mesh/auto`, and the configuration that its pod's sidecar would get.

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const https = require('node:https');
const net = require('node:net');
const path = require('node:path');
const { createInterface } = require('node:readline');
const grpc = require('@grpc/grpc-js');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { ca, inline, typed } = require('../security/support');
const { createCaller } = require('./caller');
const { protocolOptions } = require('./http-upstream');
const { chain } = require('./proxy');
const sidecar = require('./sidecar');

const ROOT = path.join(__dirname, '../..');
const APP = require.resolve('./unchanged-app');
const NO_DNS = `--require ${JSON.stringify(require.resolve('./no-dns'))}`;
/** It is a multicast address, to which TCP cannot connect, so a socket that escapes sends nothing. */
const REDIS_IP = '233.252.0.1';
const APP_ID = 'spiffe://shop/app';

const everyAddress = port_value => ({ socket_address: { address: '0.0.0.0', port_value } });

/** It requires mutual TLS on every port, and lets only `spiffe://shop/web` in. SNI `tcp` is for TCP. */
function virtualInbound() {
  const web = { authenticated: { principal_name: { exact: 'spiffe://shop/web' } } };
  const rbac = sidecar.named('rbac', 'filters.http.rbac.v3.RBAC', sidecar.allowing(web));
  const transport_socket = sidecar.downstreamTls({ alpn: ['h2', 'http/1.1'] });
  const http = sidecar.manager('inbound', {
    filters: [rbac],
    forward_client_cert_details: 'SANITIZE_SET',
    set_current_client_cert_details: { uri: true },
    upgrade_configs: [{ upgrade_type: 'websocket' }],
  });
  return sidecar.inboundListener('virtualInbound', 15006, {
    listener_filters: [sidecar.originalDst(), sidecar.tlsInspector()],
    filter_chains: [
      { filter_chain_match: { transport_protocol: 'tls' }, transport_socket, filters: [http] },
      {
        filter_chain_match: { server_names: ['tcp'] },
        transport_socket,
        filters: [sidecar.networkRbac(sidecar.allowing(web)), sidecar.tcpProxy()],
      },
    ],
  });
}

/** A cluster that calls `backend` over mutual TLS, and expects it to be `spiffe://shop/NAME`. */
function securedCluster(name, backend, fields) {
  const own = ca.issue({ uri: [APP_ID] });
  const san = { san_type: 'URI', matcher: { exact: `spiffe://shop/${name}` } };
  const common_tls_context = {
    tls_certificates: [{ certificate_chain: inline(own.cert), private_key: inline(own.key) }],
    validation_context: { trusted_ca: inline(ca.cert), match_typed_subject_alt_names: [san] },
  };
  const type = 'transport_sockets.tls.v3.UpstreamTlsContext';
  const transport_socket = { name: 'tls', typed_config: typed(type, { common_tls_context }) };
  return [cluster(name, { transport_socket, ...fields }), endpoints(name, [backend.address])];
}

/** The way out to `cart` on port 8080 and `orders` on 9090, and to `redis` if there is one. */
function outbound({ cart, orders, redis }) {
  const proxy = name => ({ filters: [sidecar.tcpProxy({ stat_prefix: name, cluster: name })] });
  const redirected = (name, address, fields) =>
    listener(name, { api_listener: undefined, address, traffic_direction: 'OUTBOUND', ...fields });
  const httpPort = (port, name) => [
    redirected(`0.0.0.0_${port}`, everyAddress(port), {
      bind_to_port: false,
      listener_filters: [sidecar.tlsInspector(), sidecar.httpInspector()],
      continue_on_listener_filters_timeout: true,
      filter_chains: [
        chain(String(port), {
          connectionManager: { stat_prefix: name },
          filter_chain_match: {
            transport_protocol: 'raw_buffer',
            application_protocols: ['http/1.1', 'h2c'],
          },
        }),
      ],
      default_filter_chain: proxy('PassthroughCluster'),
    }),
    routes(String(port), [], {
      virtual_hosts: [
        { name, domains: [name, `${name}:${port}`], routes: [route(name)] },
        { name: 'allow_any', domains: ['*'], routes: [route('PassthroughCluster')] },
      ],
    }),
  ];
  const http2 = protocolOptions({ explicit_http_config: { http2_protocol_options: {} } });
  const redisAddress = { socket_address: { address: REDIS_IP, port_value: 6379 } };
  return [
    redirected('virtualOutbound', everyAddress(15001), {
      use_original_dst: true,
      filter_chains: [proxy('PassthroughCluster')],
    }),
    cluster('PassthroughCluster', {
      type: 'ORIGINAL_DST',
      lb_policy: 'CLUSTER_PROVIDED',
      eds_cluster_config: undefined,
    }),
    [httpPort(8080, 'cart'), securedCluster('cart', cart)],
    [httpPort(9090, 'orders'), securedCluster('orders', orders, http2)],
    redis
      ? [
          redirected(`${REDIS_IP}_6379`, redisAddress, {
            bind_to_port: false,
            filter_chains: [proxy('redis')],
          }),
          securedCluster('redis', redis),
        ]
      : [],
  ];
}

/** Node's TLS options for the server `spiffe://shop/NAME`, which takes only callers of the mesh. */
const serverTls = name => ({
  ...ca.issue({ uri: [`spiffe://shop/${name}`] }),
  ca: ca.cert,
  requestCert: true,
});

/** `cart` speaks HTTP and `orders` gRPC. Each answers with its name and its caller's. */
async function startServices(t) {
  const answer = (name, certificate) => `${name} for ${certificate.subjectaltname.slice(4)}`;
  const requests = [];
  const web = https.createServer(serverTls('cart'), (request, response) => {
    requests.push(request.headers);
    response.end(answer('cart', request.socket.getPeerCertificate()));
  });
  await once(web.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => web.close().closeAllConnections());

  const server = new grpc.Server();
  t.teardown(() => server.forceShutdown());
  const asIs = bytes => bytes;
  const handle = (call, reply) => {
    requests.push(call.metadata.getMap());
    reply(null, Buffer.from(answer('orders', call.getAuthContext().sslPeerCertificate)));
  };
  server.register('/test.Service/Call', handle, asIs, asIs, 'unary');
  const { cert, key } = serverTls('orders');
  const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) };
  const credentials = grpc.ServerCredentials.createSsl(Buffer.from(ca.cert), [pair], true);
  const port = await new Promise((resolve, reject) => {
    server.bindAsync('127.0.0.1:0', credentials, (error, bound) =>
      error ? reject(error) : resolve(bound),
    );
  });
  return {
    cart: { address: `127.0.0.1:${web.address().port}` },
    orders: { address: `127.0.0.1:${port}` },
    /** The headers of each request and call. */
    requests,
  };
}

/** For a program that must be told its port before it starts. */
async function freePort() {
  const probe = net.createServer();
  await once(probe.listen(0), 'listening');
  const { port } = probe.address();
  await once(probe.close(), 'close');
  return port;
}

/** The variables that give the application its mesh and its targets. */
const podEnv = bootstrap => ({
  GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(bootstrap),
  TEST_HOSTS: JSON.stringify({ redis: REDIS_IP }),
  FETCH_URL: 'http://cart:8080/',
  AXIOS_URL: 'http://cart:8080/',
  GRPC_TARGET: 'orders:9090',
  REDIS_ADDRESS: 'redis:6379',
});

/**
 * Runs a command with `env` alone and no DNS, until the test ends. `line()` gives the next line of its
 * output as JSON, and `ended` its exit status.
 */
function launch(t, [command, ...args], { env, cwd = ROOT } = {}) {
  const NODE_OPTIONS = `${NO_DNS} ${env?.NODE_OPTIONS ?? ''}`;
  const PATH = [path.dirname(process.execPath), process.env.PATH].join(path.delimiter);
  // It leads a group of its own, so that its children end with it.
  const child = spawn(command, args, { cwd, env: { PATH, ...env, NODE_OPTIONS }, detached: true });
  const run = { child, stderr: '', ended: once(child, 'close').then(([status]) => status) };
  let isOver = false;
  child.on('close', () => (isOver = true));
  t.teardown(() => isOver || (process.kill(-child.pid, 'SIGKILL'), run.ended));
  child.stderr.on('data', text => (run.stderr += text));
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  run.line = async () => {
    const { value, done } = await lines.next();
    if (done) throw new Error(`It ended with ${await run.ended}: ${run.stderr}`);
    return JSON.parse(value);
  };
  return run;
}

/** Asks a port of loopback, over mutual TLS as `caller`. Gives the status and the body, or "closed". */
function ask(port, urlPath = '/', caller = 'web') {
  const options = { host: '127.0.0.1', port, path: urlPath, agent: false };
  return new Promise(resolve => {
    https
      .get({ ...options, ...sidecar.callerTls(caller) }, async response => {
        resolve(`${response.statusCode} ${Buffer.concat(await response.toArray())}`);
      })
      .on('error', () => resolve('closed'));
  });
}

/** The same in plaintext. */
const askInPlaintext = port =>
  fetch(`http://127.0.0.1:${port}/`).then(
    async response => `${response.status} ${await response.text()}`,
    () => 'closed',
  );

/** A gRPC caller (see caller.js) of a port of loopback, over mutual TLS. */
function dial(t, port, caller = 'web') {
  const tls = sidecar.callerTls(caller);
  const [roots, key, cert] = [tls.ca, tls.key, tls.cert].map(text => Buffer.from(text));
  return createCaller(t, `127.0.0.1:${port}`, {
    credentials: grpc.credentials.createSsl(roots, key, cert, tls),
    channelOptions: { 'grpc.ssl_target_name_override': 'app' },
  });
}

/** Checks that unchanged-app.js is in the mesh both ways, given the line that it printed. */
async function checkJoined(t, ports) {
  t.match(await ask(ports.http), /^200 .*URI=spiffe:\/\/shop\/web/, 'Express knows its caller');
  t.match(await ask(ports.http, '/', 'stranger'), /^403 /, 'RBAC refuses a stranger');
  t.equal(await askInPlaintext(ports.http), 'closed', 'plaintext is refused');
  t.match(await dial(t, ports.grpc).whoAnswers(), 'URI=spiffe://shop/web', 'so does grpc-js');
  const { code } = await dial(t, ports.grpc, 'stranger').failure();
  t.equal(code, grpc.status.PERMISSION_DENIED, 'RBAC refuses a stranger’s call');
  t.equal(await ask(ports.http, '/fetch'), `200 cart for ${APP_ID}`, 'fetch');
  t.equal(await ask(ports.http, '/axios'), `200 cart for ${APP_ID}`, 'axios');
  t.equal(await ask(ports.http, '/grpc'), `200 orders for ${APP_ID}`, 'grpc-js');
}

module.exports = {
  APP,
  ROOT,
  ask,
  askInPlaintext,
  checkJoined,
  dial,
  freePort,
  launch,
  outbound,
  podEnv,
  serverTls,
  startServices,
  virtualInbound,
};
