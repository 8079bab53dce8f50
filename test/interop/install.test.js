'use strict';

const { execFile } = require('node:child_process');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { pathToFileURL } = require('node:url');
const { promisify } = require('node:util');
const esbuild = require('esbuild');
const t = require('tap');
const manifest = require('xds-mesh/package.json');
const { service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { startHttpBackend } = require('../support/http');
const { secured, startPeer } = require('../support/istio-workload');
const { createPod, spiffeId, startIstiod } = require('../support/istiod');
const { startLinkerd } = require('../support/linkerd');
const { startGoControlPlane } = require('./support/control-plane');

const ROOT = path.join(__dirname, '../..');
const INSTALL_MS = 240_000;
/** From a program's last output. Shorter than the client's idle timers, so a wait for one fails. */
const EXIT_MS = 14_000;

/** The Node executables that run what is installed, oldest first. `.ci/run` names four. */
const NODES = process.env.TEST_NODES?.split(path.delimiter) ?? [process.execPath];
const [OLDEST_GRPC_JS] = manifest.peerDependencies['@grpc/grpc-js'].match(/\d+\.\d+\.\d+/);

/** Each program in fixtures/app that is also bundled: what it does, and what it prints. */
const PROGRAMS = {
  'commonjs.cjs': ['routes a gRPC call', 'blue\n'],
  'http.cjs': [
    'serves fetch, a gateway and the admin page',
    'fetch red\ngateway red\nadmin connected\npage true\n',
  ],
  'istio.cjs': ['calls an Istio pod over mutual TLS', `URI:${spiffeId('web')} ready\n`],
  'linkerd.cjs': ['calls a Linkerd pod over mutual TLS', 'pod pod ready\n'],
  'testing.cjs': ['runs a control plane and an XdsServer', 'green\n'],
};

t.setTimeout(5 * INSTALL_MS);

// Outside the repository, where its node_modules cannot stand in for a missing dependency.
const scratch = fs.mkdtempSync(path.join(os.tmpdir(), 'xds-mesh-install-'));
t.teardown(() => fs.rmSync(scratch, { recursive: true, force: true }));

/** A user's environment: without tap's loaders, git's hook variables, or our node_modules/.bin. */
const userEnv = {
  ...Object.fromEntries(
    Object.entries(process.env).filter(
      ([name]) => !/^(NODE_OPTIONS$|NODE_PATH$|_?TAP|GIT_(DIR|INDEX|WORK)|GRPC_|XDS_)/.test(name),
    ),
  ),
  PATH: process.env.PATH.split(path.delimiter)
    .filter(folder => !folder.includes(path.join('node_modules', '.bin')))
    .join(path.delimiter),
};

/** Resolves with `{ stdout, stderr }` once the command has exited by itself, with status 0. */
async function run(cwd, [command, ...args], { env, exitMs } = {}) {
  const options = { cwd, env: { ...userEnv, ...env }, timeout: INSTALL_MS };
  const running = promisify(execFile)(command, args, options);
  let lingering;
  running.child.stdout.on('data', () => {
    clearTimeout(lingering);
    if (exitMs) lingering = setTimeout(() => running.child.kill(), exitMs);
  });
  try {
    return await running;
  } catch (cause) {
    const problem = cause.killed ? `${command} ${args.join(' ')} did not exit` : cause.message;
    throw new Error(`${problem}\n${cause.stdout}`, { cause });
  } finally {
    clearTimeout(lingering);
  }
}

/** A repository of the working tree as it is now. Building there leaves our own dist/ alone. */
async function copyRepository(name) {
  const copy = path.join(scratch, name);
  const { stdout } = await run(ROOT, ['git', 'ls-files', '-z', '-co', '--exclude-standard']);
  for (const file of stdout.split('\0')) {
    const from = path.join(ROOT, file);
    if (file && fs.existsSync(from)) fs.cpSync(from, path.join(copy, file));
  }
  const identity = ['-c', 'user.name=test', '-c', 'user.email=test@example.invalid'];
  await run(copy, ['git', 'init', '--quiet']);
  await run(copy, ['git', 'add', '--all']);
  await run(copy, ['git', ...identity, 'commit', '--quiet', '--no-gpg-sign', '--message=Copy']);
  return copy;
}

/** Makes `node` the one that npm and the installed command run on. */
const pathWith = node => ({ PATH: `${path.dirname(node)}${path.delimiter}${userEnv.PATH}` });

/** Resolves with the folder of a new app. */
async function install(args, env) {
  const app = fs.mkdtempSync(path.join(scratch, 'app-'));
  fs.cpSync(path.join(__dirname, 'fixtures/app'), app, { recursive: true });
  fs.writeFileSync(path.join(app, 'package.json'), '{ "private": true }\n');
  const quiet = ['--prefer-offline', '--no-audit', '--no-fund'];
  await run(app, ['npm', 'install', ...quiet, ...args], { env });
  return app;
}

/** Starts all that the programs call, and resolves with the variables that lead them to it. */
async function startMeshes(t) {
  const controlPlane = await startGoControlPlane(t);
  await controlPlane.setSnapshot([
    service('orders', [await startBackend(t, 'blue')]),
    service('shop', [await startHttpBackend(t, 'red')]),
  ]);
  const linkerd = await startLinkerd(t);
  const pod = await linkerd.startBackend('pod');
  linkerd.setEndpoints('orders.shop.svc.cluster.local:8080', [pod.endpoint]);
  const istiod = await startIstiod(t);
  const tls = { ...istiod.authority.issue({ uri: [spiffeId('cart')] }), ca: istiod.roots };
  await istiod.controlPlane.push(secured('cart', await startPeer(t, tls)));
  return {
    ...createPod(t, istiod).env,
    GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()),
    ...linkerd.env(),
    // A proxy that npm needs must not be given loopback calls.
    grpc_proxy: '',
    https_proxy: '',
    http_proxy: '',
  };
}

async function compileTypes(app) {
  fs.copyFileSync(path.join(app, 'types.mts'), path.join(app, 'types.cts'));
  const { stdout } = await run(app, [
    ...[process.execPath, require.resolve('typescript/bin/tsc'), '--noEmit', '--strict'],
    ...['--exactOptionalPropertyTypes', '--skipLibCheck', 'false'],
    ...['--module', 'node16', '--target', 'es2022', '--lib', 'es2022', '--types', 'node'],
    ...['types.mts', 'types.cts'],
  ]);
  return stdout;
}

const printed = stdout => ({ stdout, stderr: '' });

t.test('installed from a tarball', { timeout: 3 * INSTALL_MS }, async t => {
  const copy = await copyRepository('packed');
  fs.symlinkSync(path.join(ROOT, 'node_modules'), path.join(copy, 'node_modules'), 'junction');
  await run(copy, ['npm', 'pack']);
  const tarball = path.join(copy, `${manifest.name}-${manifest.version}.tgz`);
  // npm then refuses any dependency that does not support the oldest Node.
  const app = await install(
    ['--engine-strict', tarball, `@grpc/grpc-js@${OLDEST_GRPC_JS}`],
    pathWith(NODES[0]),
  );
  const variables = await startMeshes(t);
  const bundles = fs.mkdtempSync(path.join(scratch, 'bundles-'));

  await t.test(
    'its types compile strictly from CommonJS and ESM, with no optional peer',
    async t => {
      const isInstalled = name => fs.existsSync(path.join(app, 'node_modules', name));
      t.strictSame(Object.keys(manifest.peerDependenciesMeta).filter(isInstalled), []);
      t.equal(await compileTypes(app), '');
    },
  );

  await t.test('esbuild bundles every entry without a warning', async t => {
    const { warnings } = await esbuild.build({
      entryPoints: Object.keys(PROGRAMS).map(program => path.join(app, program)),
      outdir: bundles,
      outExtension: { '.js': '.cjs' },
      bundle: true,
      minify: true,
      platform: 'node',
    });
    t.strictSame(warnings, []);
  });

  await t.test("it has the mesh that the README's first steps serve", async t => {
    const readme = fs.readFileSync(path.join(ROOT, 'README.md'), 'utf8');
    const [, file] = /xds-mesh serve (\S+\.yaml)/.exec(readme);
    t.match((await run(app, ['npx', '--no', '--', 'xds-mesh', 'validate', file])).stdout, file);
  });

  for (const executable of NODES) {
    const env = { ...variables, ...pathWith(executable) };
    const node = (args, cwd = app) => run(cwd, [executable, ...args], { env, exitMs: EXIT_MS });
    const command = (...args) =>
      run(app, [path.join(app, 'node_modules/.bin/xds-mesh'), ...args], { env });
    const on = `on Node ${(await node(['--version'])).stdout.trim()}`;

    for (const [program, [promise, output]] of Object.entries(PROGRAMS)) {
      await t.test(`${on}, it ${promise}, and lets the process exit`, async t => {
        t.strictSame(await node([program]), printed(output));
        t.strictSame(
          await node([program], bundles),
          printed(output),
          'bundled, with no node_modules',
        );
      });
    }

    await t.test(`${on}, it routes a call from ESM`, async t => {
      t.strictSame(await node(['esm.mjs']), printed('blue\n'));
    });

    await t.test(`${on}, xds-mesh/register routes a program that does not know of it`, async t => {
      for (const flag of ['-r', '--import']) {
        t.strictSame(await node([flag, 'xds-mesh/register', 'unaware.cjs']), printed('blue\n'));
      }
    });

    await t.test(`${on}, ESM can import by name all that each entry exports`, async t => {
      const entries = Object.keys(manifest.exports)
        // `auto` exports nothing, and would refuse to start with both of these meshes named.
        .filter(entry => !entry.endsWith('.json') && entry !== './auto')
        .map(entry => path.posix.join(manifest.name, entry));
      t.strictSame(await node(['named-exports.mjs', ...entries]), printed(''));
    });

    await t.test(`${on}, the command explains a target and runs its demo`, async t => {
      const explained = JSON.parse((await command('explain', 'orders', '--json')).stdout);
      t.match(explained.clusters, [{ name: 'orders', endpoints: [{ state: 'up' }] }]);
      const { stdout, stderr } = await command('demo');
      t.match(stdout, /net\.connect .* v2 +\d+ \(100%\)/, 'its application runs under auto');
      t.match(stdout, /canary/i);
      t.match(stdout, /TTL/);
      t.equal(stderr, '');
    });
  }
});

t.test('installed from a git URL, it builds itself', { timeout: 2 * INSTALL_MS }, async t => {
  const app = await install([`git+${pathToFileURL(await copyRepository('cloned'))}`]);
  const options = { env: await startMeshes(t), exitMs: EXIT_MS };
  for (const [program, [promise, output]] of Object.entries(PROGRAMS)) {
    t.strictSame(await run(app, [process.execPath, program], options), printed(output), promise);
  }
  t.equal(await compileTypes(app), '');
  const { stdout } = await run(app, ['npx', '--no', '--', 'xds-mesh', '--version']);
  t.equal(stdout, `${manifest.version}\n`);
});
