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
const { startGoControlPlane } = require('./support/control-plane');

const ROOT = path.join(__dirname, '../..');
const INSTALL_MS = 240_000;
/** Shorter than the client's idle timers, so a process that waits for one of those fails. */
const EXIT_MS = 14_000;

t.setTimeout(3 * INSTALL_MS);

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
async function run(cwd, [command, ...args], { env, timeout = INSTALL_MS } = {}) {
  try {
    return await promisify(execFile)(command, args, { cwd, env: { ...userEnv, ...env }, timeout });
  } catch (cause) {
    const problem = cause.killed ? `${command} ${args.join(' ')} did not exit` : cause.message;
    throw new Error(`${problem}\n${cause.stdout}`, { cause });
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

/** Each resolves with what to give `npm install`. */
const SOURCES = {
  async 'a tarball'() {
    const copy = await copyRepository('packed');
    fs.symlinkSync(path.join(ROOT, 'node_modules'), path.join(copy, 'node_modules'), 'junction');
    await run(copy, ['npm', 'pack']);
    return path.join(copy, `${manifest.name}-${manifest.version}.tgz`);
  },
  async 'a git URL'() {
    return `git+${pathToFileURL(await copyRepository('cloned'))}`;
  },
};

for (const [source, prepare] of Object.entries(SOURCES)) {
  t.test(`installed from ${source}`, { timeout: 2 * INSTALL_MS }, async t => {
    const app = fs.mkdtempSync(path.join(scratch, 'app-'));
    fs.cpSync(path.join(__dirname, 'fixtures/app'), app, { recursive: true });
    fs.writeFileSync(path.join(app, 'package.json'), '{ "private": true }\n');
    const flags = ['--prefer-offline', '--no-audit', '--no-fund'];
    await run(app, ['npm', 'install', ...flags, await prepare()]);

    const controlPlane = await startGoControlPlane(t);
    await controlPlane.setSnapshot(service('orders', [await startBackend(t, 'blue')]));
    const env = {
      GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()),
      // A proxy that npm needs must not be given loopback calls.
      grpc_proxy: '',
      https_proxy: '',
      http_proxy: '',
    };
    const node = (args, cwd = app) =>
      run(cwd, [process.execPath, ...args], { env, timeout: EXIT_MS });
    const routed = { stdout: 'blue\n', stderr: '' };

    t.test('it routes a call from CommonJS, and lets the process exit', async t => {
      t.strictSame(await node(['commonjs.cjs']), routed);
    });

    t.test('it routes a call from ESM, and lets the process exit', async t => {
      t.strictSame(await node(['esm.mjs']), routed);
    });

    t.test('xds-mesh/register routes a program that does not know of it', async t => {
      t.strictSame(await node(['-r', 'xds-mesh/register', 'unaware.cjs']), routed);
      t.strictSame(await node(['--import', 'xds-mesh/register', 'unaware.cjs']), routed);
    });

    t.test('it routes a call from a bundle, far from any node_modules', async t => {
      const elsewhere = fs.mkdtempSync(path.join(scratch, 'bundle-'));
      const { warnings } = await esbuild.build({
        entryPoints: [path.join(app, 'commonjs.cjs')],
        outfile: path.join(elsewhere, 'bundle.cjs'),
        bundle: true,
        minify: true,
        platform: 'node',
      });
      t.strictSame(warnings, []);
      t.strictSame(await node(['bundle.cjs'], elsewhere), routed);
    });

    t.test('ESM can import by name all that each entry exports', async t => {
      const entries = Object.keys(manifest.exports)
        .filter(entry => !entry.endsWith('.json'))
        .map(entry => path.posix.join(manifest.name, entry));
      t.strictSame(await node(['named-exports.mjs', ...entries]), { stdout: '', stderr: '' });
    });

    t.test('its types compile under strict settings, from CommonJS and ESM', async t => {
      fs.copyFileSync(path.join(app, 'types.mts'), path.join(app, 'types.cts'));
      const { stdout } = await run(app, [
        ...[process.execPath, require.resolve('typescript/bin/tsc'), '--noEmit', '--strict'],
        ...['--module', 'node16', '--target', 'es2022', '--lib', 'es2022', '--types', 'node'],
        ...['types.mts', 'types.cts'],
      ]);
      t.equal(stdout, '');
    });

    t.test('npx xds-mesh demo runs to its end', async t => {
      const { stdout, stderr } = await run(app, ['npx', '--no', 'xds-mesh', 'demo'], {
        env,
        timeout: 60_000,
      });
      t.match(stdout, /canary/i);
      t.match(stdout, /TTL/);
      t.equal(stderr, '');
    });
  });
}
