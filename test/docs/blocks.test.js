'use strict';

// Checks every code block of the manual, by its language. A new block needs no new test:
//
// - js: a whole program. It runs against the meshes of `startWorld`, must write no error or
//   warning, and must exit by itself, unless it serves on port 9901. It must print whatever a
//   comment after `console.log(…);` says, up to any ", and then".
// - json, yaml: a bootstrap, a resource file or a part of one, which `xds-mesh validate` must
//   accept with nothing skipped.
// - sh: `xds-mesh` commands are run. Others must name a script, file or package of the project's.
// - text: output or a diagram, which is not checked.

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const fs = require('node:fs');
const http = require('node:http');
const net = require('node:net');
const path = require('node:path');
const t = require('tap');
const { createAdminHandler } = require('xds-mesh/admin');
const { cluster, listener, route, routes, serverListener, service } = require('xds-mesh/testing');
const YAML = require('yaml');
const manifest = require('../../package.json');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { startHttpBackend } = require('../support/http');
const { startWorkload, visit } = require('../support/istio-workload');
const { startLinkerd } = require('../support/linkerd');
const { startMesh } = require('../support/mesh');
const { scratch } = require('../support/scratch');
const { BLOCKS, ROOT, blocksIn, read } = require('./manual');

const CLI = path.join(ROOT, manifest.bin['xds-mesh']);
const SERVING_PORT = '9901';
/** Each of these pages has a test that counts its programs, and runs them all. */
const RUN_ELSEWHERE = [
  'README.md',
  'docs/http.md',
  'docs/tcp.md',
  'docs/gateway.md',
  'docs/linkerd-server.md',
  'docs/frameworks.md',
];
/** test/examples runs it under its own Listener. */
const needsPod = text => text.includes('new IstioClient()');
const EXAMPLE = 'examples/express/app.js';
/** A file that is wrong on purpose. test/cli/validate.test.js compares what is said of it. */
const FAULTY = 'clusters.yaml';
/** Programs whose comments do not say all that they must print. */
const PRINTS = {
  'docs/linkerd.md': ['connected'],
};
/** The warning of an example that sends a bad update on purpose. */
const WARNS = { 'docs/testing.md': /^xds-mesh: .*lb_endpoints\[1\].*\n/ };

/** An xDS mesh and a Linkerd one, with the services that the manual calls. */
async function startWorld(t) {
  const { controlPlane, xds } = await startMesh(t);
  const name = 'new-checkout';
  await controlPlane.push(
    service('orders', [await startBackend(t, 'orders')]),
    service('cart', [await startHttpBackend(t, 'cart')]),
    serverListener('0.0.0.0:7070'),
    {
      typeUrl: 'type.googleapis.com/acme.flags.v1.Flag',
      name,
      bytes: Buffer.from([0x0a, name.length, ...Buffer.from(name), 0x10, 1]),
    },
  );
  await xds.ready('orders');
  const linkerd = await startLinkerd(t);
  for (const name of ['orders', 'cart']) {
    const pod = await linkerd.startBackend(name);
    linkerd.setEndpoints(`${name}.shop.svc.cluster.local:8080`, [pod]);
  }
  const redis = 'redis.shop.svc.cluster.local:6379';
  const tcp = socket => socket.on('data', () => socket.write('+PONG\r\n'));
  linkerd.setEndpoints(redis, [await linkerd.startBackend('redis', { mode: 'opaque', tcp })]);
  const bootstrap = JSON.stringify(controlPlane.bootstrap());
  return { xds, env: { GRPC_XDS_BOOTSTRAP_CONFIG: bootstrap, ...linkerd.env() } };
}

function startNode(t, args, options) {
  const child = spawn(process.execPath, args, { cwd: __dirname, env: {}, ...options });
  t.teardown(() => child.kill('SIGKILL'));
  const run = { child, stdout: '', stderr: '' };
  for (const name of ['stdout', 'stderr']) child[name].on('data', text => (run[name] += text));
  run.ended = once(child, 'close').then(([code]) => code);
  return run;
}

async function freePort() {
  const probe = net.createServer().listen(0, '127.0.0.1');
  await once(probe, 'listening');
  const { port } = probe.address();
  await once(probe.close(), 'close');
  return port;
}

function accepts(port) {
  const socket = net.connect(port, '127.0.0.1');
  return once(socket, 'connect').then(
    () => socket.destroy(),
    () => false,
  );
}

t.test('every block is in a language that is checked', async t => {
  const known = blocksIn('js', 'diff', 'json', 'yaml', 'sh', 'text');
  t.ok(known.length > 50);
  t.same(
    BLOCKS.filter(block => !known.includes(block)).map(({ where }) => where),
    [],
  );
});

t.test('every program runs, and prints what its comments say', async t => {
  const { env } = await startWorld(t);
  for (const { page, where, language, text } of blocksIn('js', 'diff')) {
    if (RUN_ELSEWHERE.includes(page) || text === read(EXAMPLE) || needsPod(text)) continue;
    const port = await freePort();
    const source = language === 'diff' ? text.replace(/^-.*\n|^[+ ]/gm, '') : text;
    const program = source.replaceAll(SERVING_PORT, port).replaceAll(':50051', `:${port}`);
    const type = /^import /m.test(program) ? 'module' : 'commonjs';
    const run = startNode(t, [`--input-type=${type}`, '-e', program], { env });
    if (text.includes(SERVING_PORT)) {
      await until(async () => run.stderr || (await accepts(port)), `${where} to listen`);
      run.child.kill();
    } else {
      t.equal(await run.ended, 0, `${where} exits`);
    }
    t.equal(run.stderr.replace(WARNS[page] ?? '', ''), '', `${where} has no complaint`);
    const comments = [...text.matchAll(/console\.log\(.*\); \/\/ (.*?)(?:, and then.*)?$/gm)];
    const promised = PRINTS[page]?.filter(line => text.includes(line)) ?? [];
    for (const line of [...comments.map(([, line]) => line), ...promised]) {
      t.match(run.stdout, line, `${where} prints ${line}`);
    }
  }
});

t.test('the program for an Istio pod takes mutual TLS, and calls out as the pod', async t => {
  const { pod, tlsOf, cart } = await startWorkload(t);
  const { text } = blocksIn('js').find(block => needsPod(block.text));
  const port = await freePort();
  const env = { ...pod.env, PORT: port };
  const run = startNode(t, ['--input-type=module', '-e', text], { env });
  await until(async () => run.stderr || (await visit(port, tlsOf('checkout'))) === 200);
  t.equal(run.stderr, '');
  t.match(cart.callers, [{ subjectaltname: /sa\/web$/ }]);
});

const ROUTER = {
  name: 'router',
  typed_config: { '@type': 'type.googleapis.com/envoy.extensions.filters.http.router.v3.Router' },
};
const ROUND_ROBIN = {
  typed_extension_config: {
    name: 'fallback',
    typed_config: {
      '@type':
        'type.googleapis.com/envoy.extensions.load_balancing_policies.round_robin.v3.RoundRobin',
    },
  },
};
const ENVOY = {
  node: { id: 'a', cluster: 'a' },
  dynamic_resources: {
    ads_config: { api_type: 'GRPC', grpc_services: [{ envoy_grpc: { cluster_name: 'stats' } }] },
  },
  static_resources: {
    clusters: [
      {
        name: 'stats',
        load_assignment: {
          cluster_name: 'stats',
          endpoints: [{ lb_endpoints: [{ endpoint: { address: { pipe: { path: '/stats' } } } }] }],
        },
      },
    ],
  },
};

/** The whole file that a block is a part of. Kubernetes objects have none, and are only parsed. */
function fileOf(part) {
  const has = (...keys) => keys.some(key => key in part);
  const inListener = connectionManager => ({ resources: [listener('a', { connectionManager })] });
  if (has('apiVersion', 'metadata')) return undefined;
  if (has('hds_config', 'stats_sinks', 'layered_runtime')) return { ...ENVOY, ...part };
  if (has('http_filters')) return inListener(part);
  if (has('typed_config')) return inListener({ http_filters: [part, ROUTER] });
  if (has('match')) return { resources: [routes('a', [route('a', part)])] };
  // The command knows no policy of a user's own, so there must be another to fall back on.
  part.load_balancing_policy?.policies.push(ROUND_ROBIN);
  if (has('health_checks', 'load_balancing_policy')) return { resources: [cluster('a', part)] };
  return part;
}

t.test('every configuration is valid, and has no setting that is skipped', async t => {
  const write = scratch(t);
  const files = blocksIn('json', 'yaml').flatMap(({ where, language, text }) => {
    const file = fileOf(language === 'json' ? JSON.parse(text) : YAML.parse(text));
    if (!file || text.includes(FAULTY)) return [];
    return write(where.replace(/[/:]/g, '-'), JSON.stringify(file));
  });
  // The command knows a user's filter only if that is loaded first.
  const { text } = blocksIn('js').find(block => block.text.includes('registerFilter('));
  const filters = write('filters.js', text.replace("'xds-mesh'", JSON.stringify(ROOT)));
  const run = startNode(t, ['--require', filters, CLI, 'validate', '--json', ...files]);
  await run.ended;
  const reports = JSON.parse(run.stdout).files;
  t.equal(reports.length, files.length);
  for (const { file, errors, warnings, skipped } of reports) {
    const forHttp = path => path.endsWith('(for gRPC calls)');
    const faults = [...errors, ...warnings, ...skipped.filter(path => !forHttp(path))];
    t.same(faults, [], path.basename(file));
  }
});

t.test('every command works', async t => {
  const { xds, env } = await startWorld(t);
  const admin = http.createServer(createAdminHandler({ client: xds, targets: ['orders'] }));
  await once(admin.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => admin.close());
  const cwd = path.dirname(scratch(t)('mesh.yaml', read('examples/no-server/mesh.yaml')));

  async function runCommand(args) {
    const [name] = args;
    const anyPort = name === 'serve' ? ['--port', '0'] : [];
    const run = startNode(t, [CLI, ...args, ...anyPort], { env, cwd });
    if (!['serve', 'watch', 'demo'].includes(name)) return (await run.ended) === 0;
    // These go on for long, and have tests of their own.
    await Promise.race([once(run.child.stdout, 'data'), run.ended]);
    run.child.kill();
    return run.stdout !== '' && run.stderr === '';
  }

  const installed = word => word.replace('node_modules/xds-mesh', ROOT);

  function works([program, first, ...rest]) {
    const isPeer = name => name.replace(/(?<=.)@.*/, '') in manifest.peerDependencies;
    if (program === 'npx' && first === 'xds-mesh') return runCommand(rest.map(installed));
    // readme.test.js runs the one program that is started in this way.
    if (program === 'node' && first === '-r') return rest.join(' ') === 'xds-mesh/auto app.mjs';
    if (program === 'node') return fs.existsSync(path.join(ROOT, first));
    if (program !== 'npm') return false;
    if (first === 'install') return rest.every(name => isPeer(name) || name.startsWith('git+'));
    return first === 'ci' || (first === 'run' ? rest[0] : first) in manifest.scripts;
  }

  for (const { where, text } of blocksIn('sh')) {
    for (const line of text.replace(/#.*/g, '').trim().split(/\n|&&/)) {
      if (line.includes(FAULTY)) continue;
      const words = line.replace(SERVING_PORT, admin.address().port).trim().split(/ +/);
      t.ok(await works(words.filter(word => !/^[A-Z_]+=/.test(word))), `${where}: ${line}`);
    }
  }
});
