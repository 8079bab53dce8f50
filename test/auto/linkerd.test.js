'use strict';

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { DEFAULT_PATH } = require('../support/backend');
const { until } = require('../support/caller');
const L = require('../support/linkerd');
const { APP, launch } = require('../support/pod');
const { answerAsRedis } = require('../support/redis');

const NETWORK = require.resolve('./fixtures/network');
const [CART, ORDERS, REDIS] = ['cart', 'orders', 'redis'].map(
  name => `${name}.shop.svc.cluster.local:8080`,
);
const [WEB, CALLER] = [L.identityOf('web'), L.identityOf('caller')];
const POD_IP = '192.0.2.9';

/** Prints how a connection to each target of its input ends: its first bytes, or its error. */
const DIALLER = `
  const net = require('node:net');
  require('node:readline').createInterface(process.stdin).on('line', line => {
    const [host, port] = line.split(':');
    const socket = net.connect({ host, port });
    const report = outcome => {
      console.log(JSON.stringify({ isNative: socket.constructor === net.Socket, ...outcome }));
      socket.destroy();
    };
    socket.on('data', bytes => report({ heard: String(bytes) }));
    socket.on('error', ({ code, cause }) => report({ code, cause: cause?.code }));
  });`;

/** Runs a program in a pod whose controllers are off loopback, and share an address as real ones do. */
function startPod(t, linkerd, program, { hosts, env: more, ...variables } = {}) {
  const names = {};
  for (const [kind, { port }] of Object.entries(linkerd.ports)) {
    const name = `linkerd-${kind}.linkerd.svc.cluster.local.`;
    names[name] = '192.0.2.1';
    variables[`${kind.toUpperCase()}_SVC_ADDR`] = `${name}:${port}`;
  }
  const env = { ...linkerd.env(variables), TEST_HOSTS: JSON.stringify({ ...names, ...hosts }) };
  const command = [process.execPath, '-r', NETWORK, '-r', 'xds-mesh/auto', ...program];
  return launch(t, command, { env: { ...env, ...more } });
}

/** What discovery says of a backend, at an address that `auto` would capture. */
const inCluster = ({ endpoint, port }) => ({
  ...endpoint,
  addr: L.tcpAddress({ host: POD_IP, port }),
});

t.test('an application that imports nothing of ours has mutual TLS both ways', async t => {
  const linkerd = await L.startLinkerd(t);
  const pods = {
    [CART]: await linkerd.startBackend('cart'),
    [ORDERS]: await linkerd.startBackend('orders'),
    [REDIS]: await linkerd.startBackend('redis', { mode: 'opaque', tcp: answerAsRedis }),
  };
  for (const [path, pod] of Object.entries(pods)) linkerd.setEndpoints(path, [inCluster(pod)]);
  linkerd.outbound.set(REDIS, L.opaquePolicy({ backends: L.backends(REDIS) }));
  linkerd.setClusterIp('192.0.2.30:8080', CART);
  const run = startPod(t, linkerd, [APP], {
    hosts: { cart: '192.0.2.30' },
    env: {
      FETCH_URL: `http://${CART}/`,
      AXIOS_URL: 'http://cart:8080/',
      GRPC_TARGET: ORDERS,
      REDIS_ADDRESS: REDIS,
    },
  });
  const ports = await run.line();
  const authorizations = [L.authz({ identities: [CALLER] })];
  for (const port of Object.values(ports)) linkerd.inbound.set(port, L.server({ authorizations }));
  // A policy always allows 127.0.0.1.
  const dial = (port, as) => linkerd.dial({ port, identity: WEB, as, from: '127.0.0.2' });
  async function ask(path, as = CALLER) {
    const socket = await dial(ports.http, as);
    const [response] = await once(http.get({ path, createConnection: () => socket }), 'response');
    return response.statusCode === 200 ? text(response) : response.resume().statusCode;
  }
  async function call(as) {
    const socket = await dial(ports.grpc, as);
    const session = http2.connect('http://web', { createConnection: () => socket });
    t.teardown(() => session.destroy());
    const headers = {
      ':method': 'POST',
      ':path': DEFAULT_PATH,
      'content-type': 'application/grpc',
    };
    const stream = session.request({ ...headers, te: 'trailers' }).end(L.frame(Buffer.alloc(0)));
    const [response] = await once(stream, 'response');
    return response['grpc-status'] ?? text(stream);
  }

  t.equal(JSON.parse(await ask('/'))['l5d-client-id'], CALLER, 'Express knows its caller');
  t.match(await call(CALLER), `"l5d-client-id":"${CALLER}"`, 'so does grpc-js');
  for (const stranger of [L.identityOf('stranger'), null]) {
    t.same([await ask('/', stranger), await call(stranger)], [403, '7'], `${stranger} is refused`);
  }
  const answers = await Promise.all(['/fetch', '/axios', '/grpc', '/redis'].map(path => ask(path)));
  t.same(answers, ['cart', 'cart', 'orders', 'hello']);
  t.same(
    Object.values(pods).map(({ calls }) => calls.map(c => `${c.clientId} ${c.header.protocol}`)),
    [[`${WEB} http1`, `${WEB} http1`], [`${WEB} http2`], [`${WEB} undefined`]],
  );
  t.same(
    [...new Set(linkerd.profiles.requests.map(({ path }) => path))].sort(),
    ['192.0.2.30:8080', CART, ORDERS, REDIS].sort(),
    "the client's own connections are not discovered",
  );
  t.equal(run.stderr.replace(/^xds-mesh: Linkerd policy refused .*\n/gm, ''), '');
});

t.test('only what a sidecar would forward untouched is left to Node', async t => {
  const linkerd = await L.startLinkerd(t);
  const tcp = socket => socket.write('hello');
  const { port } = await linkerd.startBackend('host', { mode: 'unmeshed', tcp });
  const meshed = await linkerd.startBackend('pod', { mode: 'opaque', tcp });
  const [allowed, denied, unmeshed] = [101, 102, 10].map(n => ({ host: `192.0.2.${n}`, port }));
  const addressOf = ({ host, port }) => `${host}:${port}`;
  linkerd.outbound.set(addressOf(allowed), L.egressPolicy(allowed));
  const forbidden = { backends: { empty: {} }, filters: [{ forbidden: {} }] };
  linkerd.outbound.set(addressOf(denied), L.opaquePolicy(forbidden));
  linkerd.profiles.set(addressOf(unmeshed), L.profile({ endpoint: L.endpoint(unmeshed) }));
  const pod = `${POD_IP}:${meshed.port}`;
  linkerd.profiles.set(pod, L.profile({ endpoint: inCluster(meshed), opaqueProtocol: true }));
  const run = startPod(t, linkerd, ['-e', DIALLER], {
    DESTINATION_PROFILE_NETWORKS: '192.0.2.0/26',
    hosts: { 'allowed.test': allowed.host, 'denied.test': denied.host, 'own.test': '192.0.2.200' },
    env: { XDS_MESH_EXCLUDE_HOSTS: '192.0.2.200', XDS_MESH_WAIT_MS: '2000' },
  });
  const dial = target => (run.child.stdin.write(`${target}\n`), run.line());
  const native = { isNative: true, heard: 'hello' };

  t.same(await dial(`allowed.test:${port}`), native, 'an outside host');
  t.same(await dial(addressOf(unmeshed)), native, 'an unmeshed pod');
  t.same(await dial(pod), { isNative: false, heard: 'hello' }, 'a meshed pod');
  t.match(meshed.calls, [{ clientId: WEB }]);
  t.match(await dial(`denied.test:${port}`), { code: 'ECONNREFUSED', cause: 'FILTER_FAILED' });
  t.match(await dial('gone.shop.svc.cluster.local:80'), { code: 'ENOTFOUND' });

  await Promise.all([linkerd.ports.destination.stop(), linkerd.ports.policy.stop()]);
  await until(() => /unreachable/.test(run.stderr));
  t.same(await dial(`own.test:${port}`), native, 'an excluded address needs no controller');
  t.match(await dial(`192.0.2.11:${port}`), { code: 'ECONNREFUSED', cause: 'SERVER_UNREACHABLE' });
});

t.test('a lookup that DNS fails is answered only for a Service that exists', async t => {
  const linkerd = await L.startLinkerd(t);
  linkerd.setEndpoints(CART, [await linkerd.startBackend('cart')]);
  const names = ['cart', 'cart.shop.svc.cluster.local', 'gone.shop.svc.cluster.local', 'a.test'];
  const program = `
    const { lookup } = require('node:dns/promises');
    const outcome = name => lookup(name).then(() => 'found', ({ code }) => code);
    Promise.all(${JSON.stringify(names)}.map(outcome)).then(all => console.log(JSON.stringify(all)));`;
  const run = startPod(t, linkerd, ['-e', program]);
  t.same(await run.line(), ['found', 'found', 'ENOTFOUND', 'ENOTFOUND']);
  t.equal(await run.ended, 0, 'and the watches do not hold the process');
});

t.test('the address that such a lookup gives leads to the Service', async t => {
  const linkerd = await L.startLinkerd(t);
  const pod = await linkerd.startBackend('redis', { mode: 'opaque', tcp: it => it.write('hello') });
  linkerd.setEndpoints(REDIS, [inCluster(pod)]);
  linkerd.outbound.set(REDIS, L.opaquePolicy({ backends: L.backends(REDIS) }));
  for (const name of ['redis', 'redis.shop.svc.cluster.local']) {
    const program = `
      require('node:dns').lookup('${name}', (_, host) =>
        require('node:net')
          .connect({ host, port: 8080 })
          .on('data', bytes => console.log(JSON.stringify(String(bytes))))
          .on('error', ({ message }) => console.log(JSON.stringify(message))));`;
    const run = startPod(t, linkerd, ['-e', program], { env: { XDS_MESH_WAIT_MS: '5000' } });
    t.equal(await run.line(), 'hello', name);
  }
});
