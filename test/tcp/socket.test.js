'use strict';

// What `connect` gives is compared with Node's own socket to the same server.

const { AsyncLocalStorage } = require('node:async_hooks');
const { execFile } = require('node:child_process');
const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const tls = require('node:tls');
const { promisify } = require('node:util');
const t = require('tap');
const { refusingAddress } = require('../support/backend');
const { until } = require('../support/caller');
const { serve } = require('../support/http-upstream');
const support = require('../support/tcp');

const { ca, errorOf, startGreeters, startTcpBackend, startTcpMesh, tcpService } = support;
const EVENTS = ['connect', 'ready', 'timeout', 'end', 'finish', 'error', 'close'];
const echo = socket => socket.pipe(socket);
const silent = socket => socket.resume();
const portOf = ({ address }) => Number(address.split(':')[1]);

async function startWith(t, backend) {
  const mesh = await startTcpMesh(t);
  await mesh.push(tcpService('db', [backend]));
  return mesh;
}

/** All that a socket tells an application which uses it as `use` does. */
async function storyOf(socket, use) {
  const story = [];
  const note = (what, detail) => {
    const { readyState, pending, connecting, destroyed } = socket;
    story.push([what, detail?.code ?? detail, readyState, pending, connecting, destroyed].join());
  };
  note('made');
  for (const event of EVENTS) socket.on(event, detail => note(event, detail));
  socket.on('data', chunk => note('data', String(chunk)));
  use(socket, note);
  await new Promise(resolve => socket.once('close', () => setImmediate(resolve)));
  return [...story, `read ${socket.bytesRead}`];
}

/** By title: what the server does, what the application does, and its options. */
const STORIES = {
  'writes and an end before it connects': [
    socket => text(socket.iterator({ destroyOnReturn: false })).then(all => socket.end(all)),
    (socket, note) => {
      socket.write('é');
      socket.write('6869', 'hex');
      socket.end(Buffer.from('!'), () => note('written', socket.bytesWritten));
      note('queued', socket.bytesWritten);
    },
  ],
  'a server that ends first': [socket => socket.end('bye'), () => {}],
  'a write after the server has ended': [
    socket => socket.end(),
    (socket, note) => socket.on('finish', () => socket.write('x', error => note('wrote', error))),
  ],
  allowHalfOpen: [
    socket => socket.end('bye'),
    socket => socket.on('end', () => setImmediate(() => socket.end('more'))),
    { allowHalfOpen: true },
  ],
  'a reset': [
    socket => socket.once('data', () => socket.resetAndDestroy()),
    socket => socket.write('x'),
  ],
  'destroy before it connects': [silent, socket => socket.destroy()],
  'destroy with an error': [
    silent,
    socket => socket.on('ready', () => socket.destroy(Object.assign(new Error(), { code: 'X' }))),
  ],
  destroySoon: [
    silent,
    socket => socket.on('connect', () => socket.write('x') && socket.destroySoon()),
  ],
  setTimeout: [silent, socket => socket.on('connect', () => socket.setTimeout(5, socket.destroy))],
};

for (const [title, [onSocket, use, options]] of Object.entries(STORIES)) {
  t.test(`events and states are Node's own: ${title}`, async t => {
    const backend = await startTcpBackend(t, onSocket);
    const { open } = await startWith(t, backend);
    const native = net.connect({ host: '127.0.0.1', port: portOf(backend), ...options });
    const expected = await storyOf(native, use);
    t.strictSame(await storyOf(open(options), use), expected);
  });
}

t.test("a refused connection tells Node's story, with the mesh's error as its cause", async t => {
  const nobody = await refusingAddress(t);
  const { open } = await startWith(t, nobody);
  const expected = await storyOf(net.connect(nobody.port, nobody.host), () => {});
  const socket = open();
  t.strictSame(await storyOf(socket, () => {}), expected);
  t.match(socket.errored, { syscall: 'connect', cause: { code: 'ENDPOINTS_UNREACHABLE' } });
});

t.test('every write that a destroyed socket has not sent hears of it', async t => {
  const { open } = await startTcpMesh(t);
  const socket = open();
  const writes = ['a', 'b'].map(chunk => new Promise(resolve => socket.write(chunk, resolve)));
  socket.destroy();
  t.match(await Promise.all(writes), [{ code: 'ERR_SOCKET_CLOSED_BEFORE_CONNECTION' }, Error]);
});

t.test('it is a net.Socket, with the addresses of its connection to the endpoint', async t => {
  const [blue] = await startGreeters(t, 'blue');
  const socket = await (await startWith(t, blue)).greeted();
  const [far] = blue.sockets;
  t.type(socket, net.Socket);
  t.same(socket.address(), { address: '127.0.0.1', family: 'IPv4', port: far.remotePort });
  const { remoteAddress, remotePort, remoteFamily } = socket;
  t.same([remoteAddress, remotePort, remoteFamily], ['127.0.0.1', portOf(blue), 'IPv4']);
});

t.test('the timeout option fires, and a signal destroys the socket', async t => {
  const { open } = await startWith(t, await startTcpBackend(t, silent));
  const abort = new AbortController();
  const socket = open({ timeout: 5, signal: abort.signal });
  await once(socket, 'timeout');
  t.notOk(socket.destroyed);
  abort.abort();
  t.match(await errorOf(socket), { code: 'ABORT_ERR' });
  t.match(await errorOf(open({ signal: abort.signal })), { code: 'ABORT_ERR' });
});

t.test('a bad target or option throws', async t => {
  const { open } = await startTcpMesh(t);
  t.throws(() => open({ target: '' }), /`target` must be/);
  t.throws(() => open({ signal: {} }), /`signal` must be/);
  t.throws(() => open({ timeout: -1 }), { code: 'ERR_OUT_OF_RANGE' });
});

t.test('resetAndDestroy reaches the endpoint as a reset', async t => {
  const [blue] = await startGreeters(t, 'blue');
  const socket = await (await startWith(t, blue)).greeted();
  const [far] = blue.sockets;
  socket.resetAndDestroy();
  t.match(await errorOf(far), { code: 'ECONNRESET' });
});

t.test(
  "its `connect` method goes nowhere but through the mesh, as pg's `stream` needs",
  async t => {
    const [blue, outside] = await startGreeters(t, 'blue', 'outside');
    const { open } = await startWith(t, blue);
    const socket = open();
    const dial = () =>
      new Promise(resolve => socket.connect(portOf(outside), '127.0.0.1', resolve));
    await dial();
    await dial();
    t.equal(await text(socket.end()), 'blue');
    await until(() => socket.closed);
    await new Promise(setImmediate);

    await dial();
    t.equal(await text(socket.end('!')), 'blue!', 'a socket that has closed is dialled again');
    t.same([blue.connections, outside.connections], [2, 0]);
  },
);

t.test('an application may connect it again from its error listener', async t => {
  const [blue] = await startGreeters(t, 'blue');
  const { open, push } = await startTcpMesh(t);
  await push(tcpService('db', [await refusingAddress(t), blue]));
  const answers = [1, 2].map(() => {
    const socket = open().on('error', () => socket.connect());
    return new Promise(resolve => socket.once('data', resolve));
  });
  t.equal((await Promise.all(answers)).join(), 'blue,blue');
});

t.test("its events come in its caller's async context, though it has waited", async t => {
  const storage = new AsyncLocalStorage();
  t.teardown(() => storage.disable());
  const { open } = await startWith(t, ...(await startGreeters(t, 'blue')));
  const contextOf = socket =>
    new Promise(resolve => socket.once('data', () => resolve(storage.getStore())));
  t.same(await Promise.all(['a', 'b'].map(id => contextOf(storage.run(id, open)))), ['a', 'b']);
});

t.test(
  "keepalive and no-delay reach the endpoint's socket, unless the cluster has a say",
  async t => {
    const [blue] = await startGreeters(t, 'blue');
    const { greeted, push } = await startWith(t, blue);
    const tcp_keepalive = { keepalive_time: 9 };
    const cluster = { upstream_connection_options: { tcp_keepalive } };
    await push(tcpService('probed', [blue], { cluster }));
    const { prototype } = net.Socket;
    const [free, probed] = [await greeted('db'), await greeted('probed')];
    const keepAlive = t.capture(prototype, 'setKeepAlive', prototype.setKeepAlive);
    const noDelay = t.capture(prototype, 'setNoDelay', prototype.setNoDelay);
    free.setKeepAlive(true, 7000).setNoDelay(false);
    probed.setKeepAlive(true, 8000);
    t.same(new Set(keepAlive().map(({ args }) => args[1])), new Set([7000]));
    t.same(
      noDelay().map(({ args }) => args),
      [[false]],
    );
  },
);

for (const when of ['at once', 'after plaintext']) {
  t.test(`TLS runs on top of it ${when}`, async t => {
    const secure = tls.createServer(ca.issue({ dns: ['db'] }), echo);
    const backend = await startTcpBackend(t, socket => {
      if (when === 'at once') return secure.emit('connection', socket);
      socket.once('data', () => socket.write('S', () => secure.emit('connection', socket)));
    });
    const socket = (await startWith(t, backend)).open();
    if (when !== 'at once') await (socket.write('TLS?'), once(socket, 'data'));
    const secured = tls.connect({ socket, ca: ca.cert, servername: 'db' });
    const body = 'x'.repeat(300_000);
    await once(secured, 'secureConnect');
    t.equal(await text(secured.end(body)), body);
    await until(() => socket.destroyed);
  });
}

t.test("a failure beneath the application's TLS reaches its TLS socket", async t => {
  const { open } = await startWith(t, await refusingAddress(t));
  const [error] = await once(tls.connect({ socket: open() }), 'error');
  t.match(error, { code: 'ECONNREFUSED', cause: { code: 'ENDPOINTS_UNREACHABLE' } });
});

t.test('HTTP/2 runs on top of it', async t => {
  const backend = await serve(
    t,
    http2.createServer((request, response) => request.pipe(response)),
  );
  const { open } = await startWith(t, backend);
  const session = http2.connect('http://db', { createConnection: () => open() });
  const body = 'x'.repeat(300_000);
  const ask = () => text(session.request({ ':method': 'POST' }).end(body));
  t.same(await Promise.all([ask(), ask()]), [body, body]);
  session.close();
  await until(() => backend.sockets.size === 0);
});

t.test('an http.Agent keeps it alive between requests, and it connects only once', async t => {
  const backend = await serve(
    t,
    http.createServer((_, response) => response.end('ok')),
  );
  const { open } = await startWith(t, backend);
  const agent = Object.assign(new http.Agent({ keepAlive: true }), {
    createConnection: () => open(),
  });
  let connects = 0;
  for (let i = 0; i < 3; i++) {
    const request = http.get('http://db/', { agent });
    request.on('socket', socket => socket.once('connect', () => connects++));
    t.equal(await text((await once(request, 'response'))[0]), 'ok');
  }
  t.same([backend.connections, connects], [1, 1]);
});

t.test('an application that dials again at every failure lets the event loop turn', async t => {
  const { open, push, whoAnswers } = await startTcpMesh(t);
  await push(tcpService('db', []));
  t.equal(await whoAnswers(), 'NO_ENDPOINTS');
  let hasTurned = false;
  setImmediate(() => (hasTurned = true));
  await new Promise(resolve => open().on('error', resolve));
  t.ok(hasTurned);
});

t.test("it keeps the process alive exactly when Node's own would", async t => {
  const [blue] = await startGreeters(t, 'blue');
  const ender = await startTcpBackend(t, socket => socket.end('unread'));
  const { controlPlane, push } = await startWith(t, blue);
  await push(tcpService('ender', [ender]));
  const program = `
    const { connect } = require('xds-mesh');
    connect('ender');
    connect('db').unref().on('connect', () => console.log('unreferenced'));
    const held = connect('db').once('data', () => setTimeout(release, 50).unref());
    const release = () => { console.log('held'); held.unref(); };`;
  const env = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()) };
  const options = { env, cwd: __dirname, timeout: 20_000 };
  const { stdout } = await promisify(execFile)(process.execPath, ['-e', program], options);
  t.same(stdout.split('\n').sort(), ['', 'held', 'unreferenced']);
});
