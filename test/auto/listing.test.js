'use strict';

// Under a gRPC bootstrap, `auto` learns which hosts are in the mesh by asking for every Listener.

const { once } = require('node:events');
const http2 = require('node:http2');
const t = require('tap');
const { ControlPlane, service, withTtl } = require('xds-mesh/testing');
const { startTlsServer, ca } = require('../security/support');
const { startHttpBackend } = require('../support/http');
const { launch } = require('../support/pod');

/** Runs `main(given)` under `auto`, and gives its result. */
async function run(t, controlPlane, main, given, env) {
  const source = `(${main})(${JSON.stringify(given)}).then(result => console.error('=' + JSON.stringify(result)))`;
  const bootstrap = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()) };
  const program = launch(t, [process.execPath, '-r', 'xds-mesh/auto', '-e', source], {
    env: { ...bootstrap, ...env },
  });
  t.equal(await program.ended, 0, 'it exits by itself');
  return JSON.parse(/^=(.*)$/m.exec(program.stderr)[1]);
}

const fetchEach = urls =>
  Promise.all(
    urls.map(url =>
      fetch(url).then(
        async response => (await response.json()).backend,
        ({ cause }) => `${cause.code}: ${cause.cause?.message}`,
      ),
    ),
  );

async function start(t) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const [cart, outside] = await Promise.all(
    ['cart', 'outside'].map(name => startHttpBackend(t, name)),
  );
  const env = { TEST_HOSTS: JSON.stringify({ 'outside.test': '127.0.0.1' }) };
  return { controlPlane, cart, outsideUrl: `http://outside.test:${outside.port}/`, env };
}

t.test('a host is in the mesh if a Listener is named for it', async t => {
  const { controlPlane, cart, outsideUrl, env } = await start(t);
  await controlPlane.push(service('cart', [cart.address]), service('shop:8080', [cart.address]));
  const urls = ['http://cart/', 'http://shop:8080/', outsideUrl, 'http://shop:8081/'];
  t.same(await run(t, controlPlane, fetchEach, urls, env), [
    'cart',
    'cart',
    'outside',
    'ENOTFOUND: undefined',
  ]);
});

t.test('a bootstrap with a fallback server learns the list from whichever answers', async t => {
  const { controlPlane, cart, outsideUrl, env } = await start(t);
  const gone = await ControlPlane.start();
  const [down] = gone.bootstrap().xds_servers;
  await gone.close();
  await controlPlane.push(service('cart', [cart.address]));
  const bootstrap = controlPlane.bootstrap();
  const [up] = bootstrap.xds_servers;
  for (const xds_servers of [
    [up, down],
    [down, up],
  ]) {
    const GRPC_XDS_BOOTSTRAP_CONFIG = JSON.stringify({ ...bootstrap, xds_servers });
    const variables = { ...env, GRPC_XDS_BOOTSTRAP_CONFIG, XDS_MESH_WAIT_MS: '5000' };
    const outcomes = await run(t, controlPlane, fetchEach, ['http://cart/', outsideUrl], variables);
    t.same(outcomes, ['cart', 'outside']);
  }
});

t.test("a list of plain names says nothing of an authority's Listeners", async t => {
  const { controlPlane, cart, outsideUrl, env } = await start(t);
  await controlPlane.push(service('cart', [cart.address]));
  const GRPC_XDS_BOOTSTRAP_CONFIG = JSON.stringify({
    ...controlPlane.bootstrap(),
    client_default_listener_resource_name_template:
      'xdstp://a/envoy.config.listener.v3.Listener/%s',
    authorities: { a: {} },
  });
  const variables = { ...env, GRPC_XDS_BOOTSTRAP_CONFIG, XDS_MESH_WAIT_MS: '1500' };
  const [outcome] = await run(t, controlPlane, fetchEach, [outsideUrl], variables);
  t.match(outcome, /^ECONNREFUSED: .*XDS_MESH_INCLUDE_HOSTS/);
});

t.test('a host whose Listener has expired fails, and is not taken to be outside', async t => {
  const { controlPlane, cart, outsideUrl, env } = await start(t);
  const name = new URL(outsideUrl).host;
  const [own, ...rest] = service(name, [cart.address]);
  await controlPlane.push(withTtl(own, 300), rest);
  const firstFailure = async ({ host, port }) => {
    const { once } = require('node:events');
    for (;;) {
      const socket = require('node:net').connect(port, host);
      const [error] = await once(socket, 'connect').catch(error => [error]);
      if (error) return error.cause.code;
      if (socket.remoteAddress === '127.0.0.1') return socket.destroy() && 'outside';
      await once(socket.destroy(), 'close');
    }
  };
  const { hostname: host, port } = new URL(outsideUrl);
  t.equal(await run(t, controlPlane, firstFailure, { host, port }, env), 'RESOURCE_EXPIRED');
});

t.test('with no list, no host is taken to be outside, and the error names the fix', async t => {
  const { controlPlane, outsideUrl, env } = await start(t);
  const [outcome] = await run(t, controlPlane, fetchEach, [outsideUrl], {
    ...env,
    XDS_MESH_WAIT_MS: '500',
  });
  t.match(outcome, /^ECONNREFUSED: .*has not listed its Listeners.*XDS_MESH_INCLUDE_HOSTS/);
});

t.test('with the control plane down, a connection fails in bounded time and says so', async t => {
  const { controlPlane, env } = await start(t);
  await controlPlane.stop();
  const [outcome] = await run(t, controlPlane, fetchEach, ['http://cart/'], {
    ...env,
    XDS_MESH_WAIT_MS: '2000',
  });
  t.match(outcome, /^ECONNREFUSED: .*is unreachable/);
});

t.test(
  'a host outside the mesh still goes through the proxy that the environment names',
  async t => {
    const { controlPlane, cart } = await start(t);
    const proxy = await startHttpBackend(t, 'proxy');
    await controlPlane.push(service('cart', [cart.address]));
    const getEach = urls =>
      Promise.all(urls.map(async url => (await require('axios').get(url)).data.backend));
    const env = {
      TEST_HOSTS: JSON.stringify({ 'proxy.test': '127.0.0.1' }),
      http_proxy: `http://proxy.test:${proxy.port}`,
      no_proxy: 'cart',
    };
    t.same(await run(t, controlPlane, getEach, ['http://api.example/', 'http://cart/'], env), [
      'proxy',
      'cart',
    ]);
  },
);

t.test("a library's own connect timeout names the wait for configuration as its cause", async t => {
  const { controlPlane } = await start(t);
  await controlPlane.stop();
  const timeOut = async () => {
    const { Agent, request } = require('undici');
    const dispatcher = new Agent({ connectTimeout: 1 });
    return request('http://cart/', { dispatcher }).catch(({ code, cause }) => [code, cause.code]);
  };
  t.same(await run(t, controlPlane, timeOut), ['UND_ERR_CONNECT_TIMEOUT', 'WAIT_ABORTED']);
});

t.test(
  'what is layered over a waiting socket to an outside host can release the process',
  async t => {
    const { controlPlane, cart, env } = await start(t);
    const secure = await startTlsServer(t, { dns: ['outside.test'] });
    const plain = http2.createServer();
    await once(plain.listen(0, '127.0.0.1'), 'listening');
    t.teardown(() => plain.close());
    await controlPlane.push(service('cart', [cart.address]));
    const idle = async ({ ports, ca }) => {
      const { once } = require('node:events');
      const session = require('node:http2').connect(`http://outside.test:${ports[0]}`);
      const beneath = require('node:net').connect(ports[1], 'outside.test');
      const socket = require('node:tls').connect({
        socket: beneath,
        ca,
        servername: 'outside.test',
      });
      await Promise.all([once(session, 'remoteSettings'), once(socket, 'secureConnect')]);
      session.unref();
      return socket.resume().unref().authorized;
    };
    const given = { ports: [plain.address().port, secure.port], ca: ca.cert };
    t.equal(await run(t, controlPlane, idle, given, env), true);
  },
);

t.test("the application's own TLS passes an API listener by, however late it begins", async t => {
  const { controlPlane, cart } = await start(t);
  const { port } = await startTlsServer(t, { dns: ['cart'] });
  await controlPlane.push(service(`cart:${port}`, [cart.address]));
  const handshakes = async ({ port, ca }) => {
    const { once } = require('node:events');
    const [net, tls] = [require('node:net'), require('node:tls')];
    const plain = net.connect(port, 'cart');
    await once(plain, 'connect');
    const sockets = [tls.connect({ socket: plain, ca }), tls.connect({ host: 'cart', port, ca })];
    await Promise.all(sockets.map(socket => once(socket, 'secureConnect')));
    return sockets.map(socket => socket.destroy().authorized);
  };
  const env = { TEST_HOSTS: JSON.stringify({ cart: '127.0.0.1' }) };
  t.same(await run(t, controlPlane, handshakes, { port, ca: ca.cert }, env), [true, true]);
  t.equal(cart.connections, 0);
});
