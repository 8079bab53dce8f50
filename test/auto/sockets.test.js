'use strict';

// The way out under `auto`, in this process. 192.0.2.0/24 stands for the network: Node's own `connect`
// is wrapped before `auto` loads, takes those addresses to loopback, and refuses any other.

const dns = require('node:dns');
const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const { pipeline } = require('node:stream');
const tls = require('node:tls');
const { promisify } = require('node:util');
const t = require('tap');
const undici = require('undici');
const { XdsError } = require('xds-mesh');
const { ControlPlane } = require('xds-mesh/testing');
const { ca, startTlsServer, upstreamTls } = require('../security/support');
const { until } = require('../support/caller');
const { staticCluster } = require('../support/envoy');
const { startHttpBackend } = require('../support/http');
const outbound = require('../support/outbound');
const { named, tlsInspector } = require('../support/sidecar');

const { blackHole, exchange, httpListener, originalDstCluster, outboundListener } = outbound;
const { startTcpBackend, stubDns, tcpChain, tcpListener, virtualOutbound } = outbound;

const records = {
  redis: '192.0.2.70',
  cart: '192.0.2.30',
  'outside.example': '192.0.2.99',
  'skipped.example': '192.0.2.98',
  'near.example': '192.0.2.200',
  'self.example': '127.0.0.1',
};
const asked = stubDns(t, records);
/** The sockets that reached the network, whoever opened them. */
const native = new Set();

const { connect } = net.Socket.prototype;
net.Socket.prototype.connect = function (...given) {
  const [options, ...rest] = Array.isArray(given[0]) ? given[0] : given;
  const { host = '', lookup = dns.lookup } = options;
  if (!host || host === '127.0.0.1' || host === 'localhost') return connect.apply(this, given);
  const translate = (_, hints, done) =>
    (net.isIP(host) ? dns.lookup : lookup)(host, { ...hints, all: true }, (error, found) => {
      if (error) return done(error);
      if (!/^(192\.0\.2|127\.0\.0)\./.test(found[0].address)) return done(new Error('escaped'));
      native.add(this);
      if (hints.all) done(null, [{ address: '127.0.0.1', family: 4 }]);
      else done(null, '127.0.0.1', 4);
    });
  const name = net.isIP(host) ? 'network.test' : host;
  return connect.call(this, { ...options, host: name, lookup: translate }, ...rest.filter(Boolean));
};

let controlPlane;

t.before(async () => {
  controlPlane = await ControlPlane.start();
  Object.assign(process.env, {
    GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.envoyBootstrap()),
    XDS_MESH_EXCLUDE_HOSTS: 'skipped.example,192.0.2.200/30',
  });
  require('xds-mesh/auto');
});
t.teardown(() => controlPlane.close());

/** Replaces the whole configuration. */
const configure = (...resources) =>
  controlPlane.replace(originalDstCluster('passthrough'), blackHole(), resources);

const get = (url, options) =>
  new Promise((resolve, reject) => {
    const client = url.startsWith('https:') ? https : http;
    client
      .get(url, { agent: false, ...options }, response => {
        resolve({ backend: response.resume().headers['x-backend'], socket: response.socket });
      })
      .on('error', reject);
  });

const failureOf = socket => once(socket, 'error').then(([error]) => error);

t.test(
  'connections that come before the configuration wait for it, and keep what was written',
  async t => {
    const [redis, outside] = await Promise.all(
      ['redis', 'outside'].map(name => startTcpBackend(t, name)),
    );
    const early = [
      exchange(net.connect(6379, 'redis')),
      exchange(net.connect(outside.port, 'outside.example')),
    ];
    const abandoned = net.connect(6379, 'redis').destroy();
    await once(abandoned, 'close');
    await configure(
      staticCluster('redis', [redis.address]),
      tcpListener('192.0.2.70', 6379, 'redis'),
      virtualOutbound(),
    );
    t.same(await Promise.all(early), ['redis:hi', 'outside:hi']);
  },
);

t.test('every way of calling connect reaches the mesh', async t => {
  const redis = await startTcpBackend(t, 'redis');
  await configure(
    staticCluster('redis', [redis.address]),
    tcpListener('192.0.2.70', 6379, 'redis'),
    virtualOutbound('blackhole'),
  );
  class Driver extends net.Socket {}
  const ways = {
    'port and host': () => net.connect(6379, 'redis'),
    options: () =>
      net.createConnection({
        host: 'Redis.',
        port: '6379',
        lookup: (_, ...rest) => dns.lookup('redis', ...rest),
      }),
    address: () => net.connect({ host: '192.0.2.70', port: 6379 }),
    'a socket made first': () => new net.Socket().connect(6379, 'redis'),
    'a subclass': () => new Driver().connect(6379, 'redis'),
    'an old lookup': () =>
      net.connect({ host: 'db', port: 6379, lookup: (_, __, done) => done(null, '192.0.2.70', 4) }),
  };
  for (const [name, open] of Object.entries(ways))
    t.equal(await exchange(open()), 'redis:hi', name);

  let text = '';
  const onread = {
    buffer: Buffer.alloc(64),
    callback: (length, buffer) => void (text += buffer.toString('latin1', 0, length)),
  };
  await once(new net.Socket({ onread }).connect(6379, 'redis').end('hi'), 'close');
  t.equal(text, 'redis:hi', 'onread');

  const socket = new net.Socket();
  for (const round of ['first', 'second']) {
    await new Promise(resolve => socket.connect(6379, 'redis', resolve));
    let reply = '';
    socket.removeAllListeners('data').on('data', data => (reply += data));
    await once(socket.end(round), 'close');
    t.equal(reply, `redis:${round}`, `a socket's ${round} connection`);
  }
  await until(() => redis.sockets.size === 0);
});

t.test('HTTP clients reach a name that only the routes know, for each request', async t => {
  const [blue, green] = await Promise.all(['blue', 'green'].map(name => startHttpBackend(t, name)));
  const clusters = [blue, green].map(({ name, address }) => staticCluster(name, [address]));
  await configure(clusters, httpListener('0.0.0.0', 80, { blue: ['orders'] }), virtualOutbound());
  const agent = new http.Agent({ keepAlive: true, maxSockets: 1 });
  t.teardown(() => agent.destroy());
  const clients = [
    async () => (await get('http://orders/', { agent })).backend,
    async () => (await (await fetch('http://orders/')).json()).backend,
    async () => (await (await undici.request('http://orders/')).body.json()).backend,
  ];
  asked.length = 0;
  for (const client of clients) t.equal(await client(), 'blue');
  const session = http2.connect('http://orders');
  t.teardown(() => session.destroy());
  const [headers] = await once(session.request({ ':path': '/' }).resume(), 'response');
  t.equal(headers['x-backend'], 'blue');
  t.same(asked, []);

  await configure(clusters, httpListener('0.0.0.0', 80, { green: ['orders'] }), virtualOutbound());
  for (const client of clients) await until(async () => (await client()) === 'green');
});

t.test('a client that looks a name up for itself still reaches the mesh', async t => {
  const cart = await startHttpBackend(t, 'cart');
  await configure(
    staticCluster('cart', [cart.address]),
    httpListener('0.0.0.0', 8080, { cart: ['cart', 'undns'] }),
    virtualOutbound(),
  );
  for (const host of ['cart', 'undns']) {
    for (const lookup of [promisify(dns.lookup), dns.promises.lookup]) {
      const { address } = await lookup(host);
      t.equal((await get(`http://${address}:8080/`, { headers: { host } })).backend, 'cart');
    }
  }
  t.equal(
    (await get('http://192.0.2.5:8080/', { headers: { host: 'cart' } })).backend,
    'cart',
    'as does any address, by its Host header',
  );
  await t.rejects(dns.promises.lookup('nowhere'), { code: 'ENOTFOUND' });
  const { address } = await dns.promises.lookup('undns');
  t.match(
    await failureOf(net.connect(9, address)),
    { code: 'ENOTFOUND' },
    'a stand-in address is never dialled',
  );
});

t.test('an address that two names have led to is judged by its Host header', async t => {
  const [origin, outside] = await Promise.all(
    ['origin', 'outside'].map(name => startHttpBackend(t, name)),
  );
  await configure(
    staticCluster('origin', [origin.address]),
    httpListener('0.0.0.0', outside.port, { origin: ['in.cdn.example'] }),
    virtualOutbound(),
  );
  const hosts = { 'in.cdn.example': 'origin', 'out.cdn.example': 'outside' };
  for (const host of Object.keys(hosts)) {
    records[host] = '192.0.2.60';
    await dns.promises.lookup(host);
  }
  for (const [host, backend] of Object.entries(hosts)) {
    const answer = await get(`http://192.0.2.60:${outside.port}/`, { headers: { host } });
    t.equal(answer.backend, backend);
  }
});

t.test('a long run of spaces in a Host header does not stall the process', async t => {
  const cart = await startHttpBackend(t, 'cart');
  await configure(
    staticCluster('cart', [cart.address]),
    httpListener('0.0.0.0', 8080, { cart: ['cart'] }),
    virtualOutbound(),
  );
  const socket = net.connect(8080, '192.0.2.5');
  await promisify(socket.write).call(socket, `GET / HTTP/1.1\r\nHost:${' '.repeat(10_000)}`);
  socket.write('cart\r\nConnection: close\r\n\r\n');
  t.match((await socket.toArray()).join(''), /x-backend: cart/);
});

t.test("the application's own guards keep it from a host of the mesh", async t => {
  const cart = await startHttpBackend(t, 'cart');
  await configure(
    staticCluster('cart', [cart.address]),
    httpListener('0.0.0.0', 8080, { cart: ['cart', 'undns'] }),
    virtualOutbound(),
  );
  const refusal = new Error('That address is not public');
  const lookup = (host, options, done) =>
    dns.lookup(host, options, error => done(error ?? refusal));
  const agent = new http.Agent();
  agent.createConnection = options =>
    net.connect(options).on('lookup', function (_, address) {
      if (net.isIP(address)) this.destroy(refusal);
    });
  for (const url of ['http://cart:8080/', 'http://undns:8080/']) {
    await t.rejects(get(url, { lookup }), refusal, 'a lookup');
    await t.rejects(get(url, { agent }), refusal, 'a listener for the lookup');
  }
  if ('blockList' in new net.Socket({ blockList: new net.BlockList() })) {
    const blockList = new net.BlockList();
    blockList.addSubnet('192.0.2.0', 24);
    for (const host of ['cart', '192.0.2.5']) {
      await t.rejects(get(`http://${host}:8080/`, { blockList }), { code: 'ERR_IP_BLOCKED' });
    }
  }
  t.equal(cart.requests.length, 0);

  const noAnswer = Object.assign(new Error('No answer'), { code: 'ENOTFOUND' });
  const { backend } = await get('http://undns:8080/', { lookup: (_, __, done) => done(noAnswer) });
  t.equal(backend, 'cart', 'a lookup that only fails refuses nothing');
});

t.test("a host outside the mesh gets Node's own socket, and its errors", async t => {
  const outside = await startHttpBackend(t, 'outside');
  const raw = await startTcpBackend(t, 'raw');
  await configure(
    httpListener('0.0.0.0', outside.port, { blackhole: ['cart'] }),
    httpListener('0.0.0.0', raw.port, {}),
    tcpListener('192.0.2.70', outside.port, 'blackhole'),
    virtualOutbound(),
  );
  asked.length = 0;
  const { backend, socket } = await get(`http://outside.example:${outside.port}/`);
  t.equal(backend, 'outside');
  t.ok(native.has(socket));
  t.same(asked, ['outside.example'], 'it is looked up once');
  t.equal((await get(`http://192.0.2.99:${outside.port}/`)).backend, 'outside');
  t.notMatch(JSON.stringify(outside.requests), 'x-envoy');

  const speaksFirst = net.connect(raw.port, 'outside.example');
  t.equal(String(await once(speaksFirst, 'data')), 'raw:');
  speaksFirst.destroy();
  const missing = await failureOf(net.connect(outside.port, 'nowhere.example'));
  t.match(missing, { code: 'ENOTFOUND', cause: undefined });
  t.match(await failureOf(net.connect(1, 'outside.example')), {
    code: 'ECONNREFUSED',
    cause: undefined,
  });
  t.throws(() => net.connect(70_000, 'outside.example'), { code: 'ERR_SOCKET_BAD_PORT' });
});

t.test('an egress proxy is used as before', async t => {
  const outside = await startTlsServer(t, { dns: ['api.example'] });
  const proxy = await startHttpBackend(t, 'proxy');
  proxy.server.on('connect', (_, socket) => {
    socket.write('HTTP/1.1 200 OK\r\n\r\n');
    pipeline(socket, net.connect(outside.port, '127.0.0.1'), socket, () => socket.destroy());
  });
  await configure(httpListener('0.0.0.0', proxy.port, { blackhole: ['cart'] }), virtualOutbound());
  for (const host of ['outside.example', '192.0.2.99']) {
    const dispatcher = new undici.ProxyAgent({
      uri: `http://${host}:${proxy.port}`,
      requestTls: { ca: ca.cert },
    });
    t.equal((await undici.request('https://api.example/', { dispatcher })).statusCode, 200, host);
    await dispatcher.destroy();
  }
});

t.test('a passthrough route that guards or edits is not left out', async t => {
  const outside = await startHttpBackend(t, 'outside');
  const url = `http://outside.example:${outside.port}/`;
  const [listener, routes] = httpListener('0.0.0.0', outside.port, {});
  await configure(
    listener,
    { ...routes, request_headers_to_remove: ['x-secret'] },
    virtualOutbound(),
  );
  t.equal((await get(url, { headers: { 'x-secret': 's' } })).backend, 'outside');
  t.equal(outside.requests[0].headers['x-secret'], undefined);

  const filters = [named('wasm', 'filters.http.wasm.v3.Wasm')];
  await configure(virtualOutbound());
  await configure(httpListener('0.0.0.0', outside.port, {}, { filters }), virtualOutbound());
  await until(() =>
    get(url).then(
      () => false,
      error => /Wasm/.test(error.cause?.message),
    ),
  );
});

t.test('the blackhole spares only loopback and what is excluded', async t => {
  const outside = await startTcpBackend(t, 'outside');
  await configure(virtualOutbound('blackhole'));
  const error = await failureOf(net.connect(outside.port, 'outside.example'));
  t.match(error, { code: 'ECONNREFUSED', cause: { code: 'NO_ENDPOINTS' } });
  const { cause } = await fetch(`http://outside.example:${outside.port}/`).catch(error => error);
  t.type(cause.cause, XdsError);
  await t.rejects(get(`https://outside.example:${outside.port}/`), {
    cause: { code: 'NO_ENDPOINTS' },
  });
  for (const host of [
    '127.0.0.1',
    'self.example',
    'skipped.example',
    'near.example',
    '192.0.2.201',
  ]) {
    t.equal(await exchange(net.connect(outside.port, host)), 'outside:hi', host);
  }
});

t.test("the application's own TLS passes through, inside the mesh's if it has any", async t => {
  const payments = await startTlsServer(t, {
    dns: ['payments.example', 'vault', 'outside.example'],
  });
  const sidecar = tls.createServer(ca.issue({ uri: ['spiffe://shop/vault'] }), socket => {
    pipeline(socket, net.connect(payments.port, '127.0.0.1'), socket, () => socket.destroy());
  });
  await once(sidecar.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => sidecar.close());
  Object.assign(records, { 'payments.example': '192.0.2.80', vault: '192.0.2.81' });
  const { port } = payments;
  await configure(
    staticCluster('payments', [`127.0.0.1:${port}`]),
    staticCluster('vault', [`127.0.0.1:${sidecar.address().port}`], {
      transport_socket: upstreamTls(),
    }),
    outboundListener('0.0.0.0', port, {
      listener_filters: [tlsInspector()],
      filter_chains: [tcpChain('payments', { server_names: ['payments.example'] })],
      default_filter_chain: tcpChain('passthrough'),
    }),
    tcpListener('192.0.2.81', port, 'vault'),
    httpListener(
      '0.0.0.0',
      8443,
      { payments: ['web'] },
      { listener_filters: undefined, filter_chains: undefined },
    ),
    virtualOutbound(),
  );
  for (const [host, isNative] of [
    ['payments.example', false],
    ['vault', false],
    ['outside.example', true],
  ]) {
    const { socket } = await get(`https://${host}:${port}/`, { ca: ca.cert });
    t.equal(native.has(socket), isNative, host);
    t.equal(payments.seen.at(-1).sni, host);
  }
  const session = http2.connect(`https://vault:${port}`, { ca: ca.cert });
  t.match(await once(session.request({ ':path': '/' }).resume(), 'response'), [{ ':status': 200 }]);
  session.close();

  const timed = tls.connect({ host: 'vault', port, ca: ca.cert });
  t.same(await once(timed, 'lookup'), [null, '192.0.2.81', 4, 'vault'], 'got times the lookup');
  timed.destroy();

  const plain = net.connect(port, 'vault');
  await once(plain, 'connect');
  const late = tls.connect({ socket: plain, ca: ca.cert });
  await once(late, 'secureConnect');
  t.ok(late.authorized, 'TLS that begins later checks the name that was dialled');
  late.destroy();
  await t.rejects(get(`https://192.0.2.81:${port}/`, { ca: ca.cert }), {
    code: 'ERR_TLS_CERT_ALTNAME_INVALID',
  });
  await until(async () => (await promisify(sidecar.getConnections).call(sidecar)) === 0);
});
