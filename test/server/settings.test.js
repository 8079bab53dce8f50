'use strict';

const { fork } = require('node:child_process');
const { once } = require('node:events');
const net = require('node:net');
const v8 = require('node:v8');
const vm = require('node:vm');
const t = require('tap');
const { ListenerType, XdsClient } = require('xds-mesh');
const { serverListener, serverRoutes, service } = require('xds-mesh/testing');
const { accept } = require('../routing/filter-configs');
const { deny, header, path, policy, rbac } = require('../routing/rbac-configs');
const { DEFAULT_PATH } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');
const { startRawHttp1, startRawHttp2 } = require('../support/raw-backends');
const { HELD_PATH, connect, createServer } = require('../support/xds-server');

const PREFACE = Buffer.from('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n');
const common = options => ({ common_http_protocol_options: options });
const adding = (key, value) => ({ header: { key, value } });

function frame(type, flags, id, hex = '') {
  const head = Buffer.alloc(9);
  head.writeUIntBE(hex.length / 2, 0, 3);
  head.set([type, flags], 3);
  head.writeUInt32BE(id, 5);
  return Buffer.concat([head, Buffer.from(hex, 'hex')]);
}

async function start(t, connectionManager, options) {
  const mesh = await startMesh(t, { manualClock: true });
  const app = createServer(t, mesh);
  const { address, bound } = await app.bind();
  await accept(mesh.controlPlane, serverListener(address, { connectionManager, ...options }));
  const port = await bound;
  const open = connect(t, address);
  /** What the handler sees of a call. */
  const seen = async headers => {
    t.equal(await open.call(headers), 'anonymous');
    const { call, host } = app.calls.at(-1);
    return { ...call.metadata.getMap(), host };
  };
  /** Starts a call and leaves its request open. */
  const begin = (method = HELD_PATH) => {
    const headers = { ':method': 'POST', ':path': method, 'content-type': 'application/grpc' };
    return open.session.request(headers).on('error', () => {});
  };
  /** Resolves once the server has read all that was sent, and its answers have been read. */
  const settle = () => open.call();
  return { ...mesh, ...app, ...open, port, seen, begin, settle };
}

t.test('metadata is held to its limits', async t => {
  const { call } = await start(t, {
    max_request_headers_kb: 1,
    ...common({ max_headers_count: 8, headers_with_underscores_action: 'REJECT_REQUEST' }),
  });
  t.equal(await call({ a: 'x'.repeat(800), b: '1' }), 'anonymous');
  t.equal(await call({ a: 'x'.repeat(1000) }), 'RESOURCE_EXHAUSTED');
  t.equal(await call({ a: ['1', '2', '3'] }), 'RESOURCE_EXHAUSTED');
  t.equal(await call({ x_role: 'admin' }), 'INTERNAL');
});

t.test("a limit above Node's fails only the calls that are above Node's too", async t => {
  const { port } = await start(t, {
    max_request_headers_kb: 96,
    ...common({ max_headers_count: 200 }),
  });
  const call = (count, size) => {
    const headers = Array.from({ length: count }, (_, i) => [`h${i}`, 'X'.repeat(size)]);
    return connect(t, `127.0.0.1:${port}`).call(Object.fromEntries(headers));
  };
  t.same(
    [await call(9, 10_000), await call(10, 10_000), await call(120, 1), await call(130, 1)],
    ['anonymous', 'RESOURCE_EXHAUSTED', 'anonymous', 'closed'],
  );
});

t.test('rules and handlers see the same cleaned path and host', async t => {
  const rules = deny({
    path: policy(path({ exact: HELD_PATH })),
    host: policy(header('host', 'admin')),
  });
  const cleaning = { normalize_path: true, merge_slashes: true, strip_any_host_port: true };
  const { call, seen } = await start(
    t,
    { ...cleaning, strip_trailing_host_dot: true },
    { filters: [rbac({ rules })] },
  );
  t.equal(await call({ ':path': `/x/..//${HELD_PATH}` }), 'PERMISSION_DENIED');
  t.equal(await call({ ':authority': 'admin.:80' }), 'PERMISSION_DENIED');
  t.equal(await call({ ':path': '/a%2Fb' }), 'INTERNAL');
  t.has(await seen({ ':path': `/.${DEFAULT_PATH}`, ':authority': 'orders:80' }), {
    host: 'orders',
  });
});

t.test('the connection manager and the routes edit metadata each way', async t => {
  const edits = {
    request_headers_to_remove: ['x-user'],
    request_headers_to_add: [adding('x-from', '%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%')],
    response_headers_to_remove: ['grpc-accept-encoding'],
    response_headers_to_add: [adding('x-served', 'yes')],
  };
  const routes = { ...serverRoutes('in', [edits]), internal_only_headers: ['x-inside'] };
  const manager = { use_remote_address: true, via: 'mesh', server_name: 'orders' };
  const dropping = common({ headers_with_underscores_action: 'DROP_HEADER' });
  const { seen, begin, held } = await start(t, { ...manager, ...dropping }, { routes });
  const sent = { 'x-user': ['a', 'b'], 'x-inside': '1', x_y: '1', 'x-forwarded-for': '10.0.0.1' };
  t.match(await seen(sent), {
    ...{ 'x-user': undefined, 'x-inside': undefined, x_y: undefined },
    ...{ 'x-from': '127.0.0.1', 'x-forwarded-for': /^10.0.0.1,127.0.0.1$/, via: 'mesh' },
  });
  const stream = begin().end(Buffer.alloc(5));
  (await until(() => held[0]))();
  const [response] = await once(stream.resume(), 'response');
  t.match(response, {
    'x-served': 'yes',
    server: 'orders',
    via: 'mesh',
    'grpc-accept-encoding': undefined,
  });
});

t.test('a header edit that cannot be made fails the calls of its route', async t => {
  const routes = serverRoutes('in', [{ request_headers_to_add: [adding('x-a', '%UNHEARD_OF%')] }]);
  const { call, warnings } = await start(t, {}, { routes });
  t.equal(await call(), 'UNAVAILABLE');
  t.match(warnings.join(), /A call was refused: .*request_headers_to_add/);
});

t.test('max_stream_duration shortens a deadline, and never lengthens one', async t => {
  const { call, calls } = await start(t, common({ max_stream_duration: '100s' }));
  for (const [headers, seconds] of [
    [{}, 100],
    [{ 'grpc-timeout': '1H' }, 100],
    [{ 'grpc-timeout': '50S' }, 50],
  ]) {
    await call(headers);
    const left = (calls.at(-1).call.getDeadline() - Date.now()) / 1000;
    t.ok(left <= seconds && left > seconds - 20, `${left} s`);
  }
});

t.test('a call that goes quiet, or whose request never ends, is cancelled', async t => {
  for (const [field, lastsMs] of [
    ['stream_idle_timeout', 1600],
    ['request_timeout', 1000],
  ]) {
    const { begin, settle, clock } = await start(t, { [field]: '1s' });
    const stream = begin();
    await settle();
    clock.advance(600);
    await new Promise(resolve => stream.write(Buffer.alloc(1), resolve));
    await settle();
    clock.advance(lastsMs - 601);
    await settle();
    t.notOk(stream.closed, field);
    clock.advance(1);
    await until(() => stream.closed);
  }
});

t.test('an upload that is cut never looks complete to its handler', async t => {
  for (const [how, cut] of Object.entries({
    timeout: ({ clock }) => clock.advance(1000),
    drain: ({ server, port, clock }) => (server.drain(`127.0.0.1:${port}`, 1), clock.advance(1)),
    'lost connection': ({ session }) => session.destroy(),
  })) {
    const app = await start(t, { request_timeout: '1s' });
    const events = [];
    const handle = call => {
      for (const name of ['data', 'end', 'cancelled']) call.on(name, () => events.push(name));
    };
    app.server.register('/test/Upload', handle, Buffer.from, Buffer.from, 'clientStream');
    app.begin('/test/Upload').write(Buffer.alloc(5));
    await until(() => events.length > 0);
    cut(app);
    await until(() => events.includes('cancelled'));
    t.same(events, ['data', 'cancelled'], how);
  }
});

t.test('a connection ends at its limits', async t => {
  const counted = await start(t, common({ max_requests_per_connection: 2 }));
  t.same(
    [await counted.call(), await counted.call(), await counted.call()],
    ['anonymous', 'anonymous', 'closed'],
  );
  for (const field of ['idle_timeout', 'max_connection_duration']) {
    const { call, clock, begin, held, session } = await start(t, common({ [field]: '1s' }));
    const stream = begin().end(Buffer.alloc(5)).resume();
    await until(() => held[0]);
    clock.advance(1000);
    t.equal(await call(), field === 'idle_timeout' ? 'anonymous' : 'closed', field);
    held[0]();
    t.match(await once(stream, 'trailers'), [{ 'grpc-status': '0' }]);
    await until(() => (clock.advance(1000), session.closed));
  }
  const { session, call } = await start(t, {
    http2_protocol_options: { max_concurrent_streams: 3 },
  });
  await call();
  t.equal(session.remoteSettings.maxConcurrentStreams, 3);
});

t.test('a silent or broken caller is dropped, and others are served', async t => {
  const connection_keepalive = { interval: '1s', timeout: '1s', interval_jitter: { value: 0 } };
  const opening = [PREFACE, frame(4, 0, 0), frame(1, 4, 1, '838684010161')];
  const faults = [
    Buffer.alloc(0),
    frame(0, 0, 0, '00'),
    frame(1, 4, 2, '82'),
    frame(1, 5, 3, 'ffffffffff'),
    frame(1, 0, 3, '83'),
    frame(3, 0, 1, '00000002'),
    frame(7, 0, 0, '0000000000000002'),
    frame(8, 0, 0, '7fffffff'),
  ];
  for (const [manager, intervalMs] of [
    [{}, 60_000],
    [{ http2_protocol_options: { connection_keepalive } }, 1000],
  ]) {
    const { port, clock, server, session } = await start(t, manager);
    session.destroy();
    const sockets = await Promise.all(
      faults.map(async fault => {
        const socket = net.connect(port, '127.0.0.1').on('error', () => {});
        socket.write(Buffer.concat(opening));
        await once(socket, 'data');
        await new Promise(resolve => socket.resume().write(fault, resolve));
        return socket;
      }),
    );
    const other = connect(t, `127.0.0.1:${port}`);
    t.equal(await other.call(), 'anonymous');
    other.session.destroy();
    clock.advance(2 * intervalMs);
    await until(() => sockets.every(socket => socket.closed));
    await new Promise(resolve => server.tryShutdown(resolve));
  }
});

t.test('a caller that says goodbye and keeps its socket open is dropped', async t => {
  const { port, clock, server } = await start(t, {});
  const socket = net.connect({ port, host: '127.0.0.1', allowHalfOpen: true });
  t.teardown(() => socket.destroy());
  socket.write(Buffer.concat([PREFACE, frame(4, 0, 0), frame(7, 0, 0, '00'.repeat(8))]));
  await once(socket.resume(), 'end');
  let isShutDown = false;
  server.tryShutdown(() => (isShutDown = true));
  t.ok(await until(() => (clock.advance(20_000), isShutDown)));
});

t.test('no caller, backend or control plane aborts Node 20 with a malformed block', async t => {
  // Each block closes a session's last stream, and a collection follows before Node frees that.
  v8.setFlagsFromString('--expose-gc');
  const gc = vm.runInNewContext('gc');
  let collections = 0;
  const collector = await startRawHttp1(t, () => (gc(), collections++));
  const side = net.connect(collector.server.address().port, '127.0.0.1').on('error', () => {});
  await once(collector.server, 'connection');
  const breakWith = (socket, bytes) => (socket.write(bytes), side.write('GET / HTTP/1.1'));
  const { port, controlPlane, dial } = await start(t, {});

  const hex = text => Buffer.from([text.length, ...Buffer.from(text)]).toString('hex');
  const request = `838601${hex('a')}04${hex(HELD_PATH)}0f10${hex('application/grpc')}`;
  const goaway = frame(7, 0, 0, '00'.repeat(8));
  const caller = net.connect({ port, host: '127.0.0.1', noDelay: true }).on('error', () => {});
  caller.write(Buffer.concat([PREFACE, frame(4, 0, 0), frame(1, 4, 1, request), goaway]));
  caller.on('data', function read(bytes) {
    if (!bytes.includes(goaway.subarray(0, 9))) return;
    // These trailers do not end their stream.
    breakWith(caller.off('data', read), frame(1, 4, 1, `00${hex('x')}${hex('y')}`));
  });
  await until(() => collections === 1);
  caller.destroy();

  const backend = await startRawHttp2(t, (f, socket) => {
    backend.onGoaway = () => {
      backend.onGoaway = undefined;
      breakWith(socket, f.head(204, ['content-length', 4]));
    };
    return [f.goaway(0)];
  });
  await controlPlane.push(service('orders', [backend]));
  const { client: channel } = dial('orders');
  const call = channel.makeUnaryRequest(HELD_PATH, Buffer.from, Buffer.from, '', () => {});
  await until(() => collections === 2);
  // Later versions of Node leave it open.
  call.cancel();

  const bootstrap = controlPlane.bootstrap();
  bootstrap.xds_servers[0].server_uri = `127.0.0.1:${backend.server.address().port}`;
  const warnings = [];
  const client = new XdsClient({ bootstrap, logger: { warn: text => warnings.push(text) } });
  t.teardown(() => client.close());
  client.watch(ListenerType, 'orders', () => {});
  t.match(
    await until(() => collections >= 3 && warnings[0]),
    /The stream to the xDS server .* ended/,
  );
});

t.test('a server that has run out of descriptors takes updates, and serves again', async t => {
  const { controlPlane } = await startMesh(t);
  const child = fork(
    require.resolve('./starved-server'),
    [JSON.stringify(controlPlane.bootstrap())],
    {
      execPath: 'sh',
      execArgv: ['-c', 'ulimit -n 128 && exec "$0" "$@"', process.execPath],
    },
  );
  t.teardown(() => child.kill());
  const ask = async message => (child.send(message), once(child, 'message'));
  const name = await until(() => controlPlane.subscriptions(ListenerType)[0]);
  const [address] = /127.*/.exec(name);
  await accept(controlPlane, serverListener(address));
  const open = connect(t, address);
  t.equal(await open.call(), 'ok');
  await ask('starve');
  t.equal(await connect(t, address).call(), 'closed');
  const filters = [rbac({ rules: deny({ p: policy(path({ safe_regex: { regex: '/no.*' } })) }) })];
  await accept(controlPlane, serverListener(address, { filters, connectionManager: { via: 'x' } }));
  await ask('release');
  const { call } = connect(t, address);
  t.same([await call(), await call({ ':path': '/nobody' })], ['ok', 'PERMISSION_DENIED']);
});
