'use strict';

const fs = require('node:fs');
const path = require('node:path');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ControlPlane, serverListener, serverRoutes } = require('xds-mesh/testing');
const { Port } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { apiSource } = require('../support/envoy');
const { APP, ROOT, ask, askInPlaintext, dial, launch, virtualInbound } = require('../support/pod');
const { adsBootstrap } = require('../support/proxy');
const { scratch } = require('../support/scratch');
const { named } = require('../support/sidecar');

t.jobs = 2;

const node = (t, args, env) =>
  launch(t, [process.execPath, '-r', 'xds-mesh/auto', ...args], { env });
const joining = bootstrap => ({ GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(bootstrap) });

async function startControlPlane(t) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  return controlPlane;
}

t.test('it does not run the application without a mesh or with a bad setting', async t => {
  const xds = joining((await startControlPlane(t)).bootstrap());
  const linkerd = { LINKERD2_PROXY_POLICY_SVC_ADDR: '127.0.0.1:1' };
  const cases = [
    [{}, /names no mesh: none of GRPC_XDS_BOOTSTRAP, .*LINKERD2_PROXY_DESTINATION_SVC_ADDR/],
    [{ ...xds, ...linkerd }, /_CONFIG and LINKERD2_PROXY_POLICY_SVC_ADDR name two meshes/],
    [{ GRPC_XDS_BOOTSTRAP: 'absent.json' }, /bootstrap file "absent.json"/],
    [linkerd, /LINKERD2_PROXY_POLICY_WORKLOAD .*must be set/],
    [
      { ...xds, XDS_MESH_EXCLUDE_INBOUND_PORTS: '80,http' },
      /INBOUND_PORTS has "http", which is not/,
    ],
    [{ ...xds, XDS_MESH_EXCLUDE_OUTBOUND_PORTS: '9-1' }, /OUTBOUND_PORTS has "9-1", which is not/],
    [{ ...xds, XDS_MESH_EXCLUDE_HOSTS: '10.0.0.0/33' }, /HOSTS has "10.0.0.0\/33", which is not/],
    [{ ...xds, XDS_MESH_INCLUDE_HOSTS: 'a*b*c' }, /INCLUDE_HOSTS has "a\*b\*c", which is not/],
    [{ ...xds, XDS_MESH_WAIT_MS: '5s' }, /WAIT_MS is "5s", which is not a whole number/],
    [{ ...xds, XDS_MESH_INCLUDE_HOST: 'a' }, /did you mean XDS_MESH_INCLUDE_HOSTS\?/],
  ];
  for (const [env, message] of cases) {
    const run = node(t, ['-e', 'console.error("ran")'], env);
    t.equal(await run.ended, 1);
    t.match(run.stderr, /^xds-mesh\/auto cannot start: .*\n$/, 'it says one line');
    t.match(run.stderr, message);
  }
});

t.test('it refuses a runtime whose traffic it cannot capture', async t => {
  const env = joining((await startControlPlane(t)).bootstrap());
  const runtimes = {
    Bun: ['bun', '1.2.0'],
    Deno: ['deno', '2.0.0'],
    'Node 20.9.0': ['node', '20.9.0'],
  };
  for (const [runtime, [name, value]] of Object.entries(runtimes)) {
    const pretend = `Object.defineProperty(process.versions, '${name}', { value: '${value}' })`;
    const run = launch(t, [process.execPath, '-e', `${pretend}; require('xds-mesh/auto')`], {
      env,
    });
    t.equal(await run.ended, 1);
    t.match(run.stderr, `cannot be captured on ${runtime}: use Node 20.18.1 or later`);
  }
});

t.test('a program that needs no mesh opens no connection, and exits', async t => {
  const server = new Port();
  await server.start();
  t.teardown(() => server.stop());
  // Health discovery starts as soon as there is a client.
  const env = joining({ ...adsBootstrap(server, 'GRPC'), hds_config: apiSource('GRPC') });
  const program = `
    const server = require('node:http').createServer((_, response) => response.end('1'));
    server.listen(0, '127.0.0.1', async () => {
      console.log(await (await fetch('http://127.0.0.1:' + server.address().port)).text());
      server.close();
    });`;
  const run = node(t, ['-e', program], env);
  t.same([await run.line(), await run.ended, run.stderr, server.connections], [1, 0, '', 0]);
});

t.test('a server that is closed or unreferenced does not hold the process', async t => {
  const env = joining((await startControlPlane(t)).envoyBootstrap());
  for (const method of ['close', 'unref']) {
    const program = `require('node:http').createServer().listen(function () { this.${method}() })`;
    t.equal(await node(t, ['-e', program], env).ended, 0, method);
  }
});

t.test('a cluster’s primary is guarded, even if its `listening` listener throws', async t => {
  const controlPlane = await startControlPlane(t);
  await controlPlane.push(virtualInbound());
  const program = `
    const cluster = require('node:cluster');
    process.on('uncaughtException', () => {});
    cluster.setupPrimary({ exec: ${JSON.stringify(scratch(t)('worker.js', ''))}, execArgv: [] });
    cluster.fork();
    const servers = [
      require('node:http').createServer((_, response) => response.end()),
      require('node:net').createServer(socket => socket.end('HTTP/1.0 200 OK\\r\\n\\r\\n')),
    ];
    for (const server of servers) server.listen(() => {
      console.log(server.address().port);
      throw new Error('a fault of its own');
    });`;
  const run = node(t, ['-e', program], joining(controlPlane.envoyBootstrap()));
  for (const port of [await run.line(), await run.line()]) {
    t.equal(await askInPlaintext(port), 'closed');
  }
});

t.test('a second copy patches nothing, and sees what the first has verified', async t => {
  const controlPlane = await startControlPlane(t);
  await controlPlane.push(virtualInbound());
  const file = scratch(t);
  fs.cpSync(path.join(ROOT, 'dist'), file('dist'), {
    recursive: true,
    filter: name => !/\.(map|ts)$/.test(name),
  });
  fs.symlinkSync(path.join(ROOT, 'node_modules'), file('node_modules'));
  const program = `
    const { Server, Socket } = require('node:net');
    const patched = () => [Server.prototype.listen, Socket.prototype.connect];
    const before = patched();
    require(${JSON.stringify(file('dist/auto'))});
    const { getPeerIdentity } = require(${JSON.stringify(file('dist'))});
    const isSame = patched().every((method, i) => method === before[i]);
    const server = require('node:http')
      .createServer((request, response) => response.end(getPeerIdentity(request).principals[0]))
      .listen(() => console.log(JSON.stringify([isSame, server.address().port])));`;
  const [isSame, port] = await node(
    t,
    ['-e', program],
    joining(controlPlane.envoyBootstrap()),
  ).line();
  t.ok(isSame);
  t.equal(await ask(port), '200 spiffe://shop/web');
});

t.test('callers that come before the configuration wait for it, and are judged by it', async t => {
  const controlPlane = await startControlPlane(t);
  await controlPlane.push(virtualInbound());
  await controlPlane.stop();
  const ports = await node(t, [APP], joining(controlPlane.envoyBootstrap())).line();
  const answers = Promise.all([
    ask(ports.http),
    ask(ports.http, '/', 'stranger'),
    askInPlaintext(ports.http),
    dial(t, ports.grpc).whoAnswers(),
  ]);
  await controlPlane.restart();
  t.match(await answers, [/^200 /, /^403 /, /^closed$/, /shop\/web/]);
});

t.test('a caller is let go when its wait is over, or when the server closes', async t => {
  const silent = new Port();
  await silent.start();
  t.teardown(() => silent.stop());
  const env = joining(adsBootstrap(silent, 'GRPC'));
  const hasty = node(t, [APP], { ...env, XDS_MESH_WAIT_MS: '50' });
  t.equal(await askInPlaintext((await hasty.line()).http), 'closed');
  await until(() => /no configuration within 50 ms \(XDS_MESH_WAIT_MS\)/.test(hasty.stderr));

  const program = `
    const server = require('node:http').createServer((_, response) => response.end());
    server.listen(() => console.log(server.address().port));
    require('node:diagnostics_channel').subscribe('net.server.socket', () =>
      server.close(() => console.log('"closed"')));`;
  const closing = node(t, ['-e', program], { ...env, XDS_MESH_WAIT_MS: '600000' });
  t.equal(await askInPlaintext(await closing.line()), 'closed');
  t.equal(await closing.line(), 'closed');
});

t.test('a server that cannot be served gets an error that names the fix', async t => {
  const bootstrap = (await startControlPlane(t)).bootstrap();
  delete bootstrap.server_listener_resource_name_template;
  const program = `
    const server = require('node:http').createServer().listen(() => console.log('"listening"'));
    server.on('error', ({ code, message }) =>
      console.log(JSON.stringify({ code, message, listening: server.listening })));`;
  const run = node(t, ['-e', program], joining(bootstrap));
  t.match(await run.line(), {
    code: 'BOOTSTRAP_INVALID',
    message: /:(\d+) cannot be served.*name_template.*add \1 to XDS_MESH_EXCLUDE_INBOUND_PORTS/,
    listening: false,
  });
  t.equal(await run.ended, 0);
});

t.test('gRPC’s own Listeners serve by gRPC’s rules, and filters can be skipped', async t => {
  const controlPlane = await startControlPlane(t);
  const ports = await node(t, [APP], {
    ...joining(controlPlane.bootstrap()),
    XDS_MESH_SKIP_FILTERS: 'envoy.extensions.filters.http.lua.v3.Lua',
  }).line();
  const filters = [named('lua', 'filters.http.lua.v3.Lua')];
  const routes = serverRoutes('in', [{ match: { prefix: '/test.' } }]);
  await controlPlane.push(
    serverListener(`0.0.0.0:${ports.grpc}`, { filters, routes }),
    serverListener(`0.0.0.0:${ports.http}`),
  );
  const caller = createCaller(t, `127.0.0.1:${ports.grpc}`);
  t.match(await caller.whoAnswers(), 'grpc-node-js');
  // Envoy would answer 404, which a caller takes for UNIMPLEMENTED.
  t.equal((await caller.failure({ path: '/other.Service/Call' })).code, grpc.status.UNAVAILABLE);
  t.match(await askInPlaintext(ports.http), /^200 /);
});
