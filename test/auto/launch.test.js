'use strict';

const fs = require('node:fs');
const http2 = require('node:http2');
const path = require('node:path');
const esbuild = require('esbuild');
const t = require('tap');
const { ControlPlane } = require('xds-mesh/testing');
const pod = require('../support/pod');
const { scratch } = require('../support/scratch');
const { callerTls } = require('../support/sidecar');

const { APP, ROOT, ask, checkJoined, dial, launch } = pod;
const NODE = process.execPath;
const REQUIRE = ['-r', 'xds-mesh/auto'];
const IMPORT = ['--import', 'xds-mesh/auto'];
const PARENT = require.resolve('./fixtures/parent');
const TRACING = ['-r', require.resolve('./fixtures/tracing')];

let services;
let env;

t.jobs = 2;
t.before(async () => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  services = await pod.startServices(t);
  await controlPlane.push(pod.virtualInbound(), pod.outbound(services));
  env = pod.podEnv(controlPlane.envoyBootstrap());
});

for (const flag of [REQUIRE, IMPORT]) {
  t.test(`an application joins the mesh with ${flag[0]}`, async t => {
    await checkJoined(t, await launch(t, [NODE, ...flag, APP], { env }).line());
  });

  t.test(`it joins under npm start, with ${flag[0]} in NODE_OPTIONS`, async t => {
    const file = scratch(t);
    file('package.json', JSON.stringify({ scripts: { start: `node ${JSON.stringify(APP)}` } }));
    fs.mkdirSync(file('node_modules'));
    fs.symlinkSync(ROOT, file('node_modules/xds-mesh'));
    const run = launch(t, ['npm', 'start', '--silent', '--offline', '--no-update-notifier'], {
      env: { ...env, HOME: file(''), NODE_OPTIONS: flag.join(' ') },
      cwd: file(''),
    });
    await checkJoined(t, await run.line());
  });
}

t.test('the variables say which hosts and ports are in the mesh', async t => {
  // DNS knows neither service, so only the mesh can reach them.
  const cases = [
    [{ XDS_MESH_EXCLUDE_HOSTS: '10.0.0.0/8, CA*' }, '502 200'],
    [{ XDS_MESH_EXCLUDE_HOSTS: 'cart:1,orders' }, '200 502'],
    [{ XDS_MESH_EXCLUDE_OUTBOUND_PORTS: '8000-8099' }, '502 200'],
    [{ XDS_MESH_INCLUDE_HOSTS: 'orders:9090' }, '502 200'],
    [{ XDS_MESH_INCLUDE_HOSTS: '*', XDS_MESH_EXCLUDE_HOSTS: 'cart' }, '502 200'],
  ];
  for (const [variables, expected] of cases) {
    const run = launch(t, [NODE, ...REQUIRE, APP], { env: { ...env, ...variables } });
    const { http } = await run.line();
    const answers = await Promise.all([ask(http, '/fetch'), ask(http, '/grpc')]);
    t.equal(answers.map(answer => answer.slice(0, 3)).join(' '), expected, { variables, answers });
  }
});

const CHILDREN = {
  spawn: 'a spawned process',
  fork: 'a forked process',
  thread: 'a worker thread',
  sourceText: 'a thread that is given source text',
  ownFlagsAndEnv: 'a thread with its own flags and environment',
  sharedEnv: 'a thread that shares the environment',
  nested: 'a thread of a thread',
};
for (const [how, child] of Object.entries(CHILDREN)) {
  t.test(`${child} is in the mesh too`, async t => {
    // Children inherit less of `--import` than of `-r`, and no thread can be given V8's flags.
    const command = [NODE, ...IMPORT, '--max-old-space-size=512', PARENT, how];
    await checkJoined(t, await launch(t, command, { env }).line());
  });
}

for (const how of ['roundRobin', 'sharedHandle']) {
  t.test(`the workers of node:cluster share guarded ports (${how})`, async t => {
    const run = launch(t, [NODE, ...REQUIRE, PARENT, how], { env });
    const ports = await run.line();
    t.same(await run.line(), ports);
    await checkJoined(t, ports);
    const answers = await Promise.all(
      Array.from({ length: 6 }, () => pod.askInPlaintext(ports.http)),
    );
    t.same(new Set(answers), new Set(['closed']));
  });
}

const BUNDLES = {
  cjs: {},
  esm: {
    banner: {
      js: "import { createRequire } from 'node:module'; const require = createRequire(import.meta.url);",
    },
  },
};
for (const [format, options] of Object.entries(BUNDLES)) {
  async function bundle(t, contents) {
    const outfile = scratch(t)(format === 'esm' ? 'app.mjs' : 'app.cjs');
    const stdin = { contents, resolveDir: ROOT };
    const common = { bundle: true, minify: true, platform: 'node', logLevel: 'error' };
    await esbuild.build({ ...common, ...options, stdin, format, outfile });
    return outfile;
  }
  const app = `require(${JSON.stringify(path.resolve(APP))});`;

  t.test(`a bundle, with its own copy of every library, joins the mesh (${format})`, async t => {
    const command = [NODE, ...REQUIRE, await bundle(t, app)];
    await checkJoined(t, await launch(t, command, { env }).line());
  });

  t.test(`so does a bundle that has the entry in it (${format})`, async t => {
    const command = [NODE, await bundle(t, `require('xds-mesh/auto'); ${app}`)];
    await checkJoined(t, await launch(t, command, { env }).line());
  });
}

const ORDERS = { before: [...TRACING, ...REQUIRE], after: [...REQUIRE, ...TRACING] };
for (const [order, flags] of Object.entries(ORDERS)) {
  t.test(`OpenTelemetry loaded ${order} it has one span for each request`, async t => {
    const run = launch(t, [NODE, ...flags, APP], { env });
    const ports = await run.line();
    for (const [route, library] of Object.entries({
      fetch: 'undici',
      axios: 'http',
      grpc: 'grpc',
    })) {
      t.match(await ask(ports.http, `/${route}`), /^200 (cart|orders) for/);
      const spans = [await run.line(), await run.line()];
      const [client, server] = [`${library} client`, 'http server'].map(wanted =>
        spans.find(({ name }) => name === wanted),
      );
      t.ok(client && server, `${route} has its two spans`, { spans });
      t.equal(client.parent, server.id, 'one is the child of the other');
      const sent = services.requests.filter(({ traceparent }) => traceparent?.includes(client.id));
      t.match(sent, [{ traceparent: /^[\da-f-]{55}$/ }], 'the service is told of that span alone');
    }
    // An HTTP/2 request reaches Express as HTTP/1, by a client of ours that must leave no trace.
    const session = http2.connect(`https://127.0.0.1:${ports.http}`, callerTls('web'));
    const seen = JSON.parse(Buffer.concat(await session.request().toArray()));
    session.close();
    t.equal(seen.traceparent, undefined);
    t.same(Object.keys(await run.line()), ['name', 'id'], 'its one span has no parent');
    await dial(t, ports.grpc).whoAnswers();
    t.match(await run.line(), { name: 'grpc server' });
    process.kill(run.child.pid);
    await t.rejects(run.line(), /It ended/, 'there is no other span');
  });
}
