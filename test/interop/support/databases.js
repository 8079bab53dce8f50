'use strict';

// Real Redis and PostgreSQL servers, each on loopback with a scratch folder.

const { execFile, execFileSync, spawn } = require('node:child_process');
const { once } = require('node:events');
const fs = require('node:fs');
const net = require('node:net');
const os = require('node:os');
const path = require('node:path');
const { promisify } = require('node:util');
const { until } = require('../../support/caller');

/** Debian keeps PostgreSQL's programs off the PATH. */
const DEBIAN_POSTGRES = '/usr/lib/postgresql';

async function freePorts(count) {
  const probes = Array.from({ length: count }, () => net.createServer().listen(0, '127.0.0.1'));
  await Promise.all(probes.map(probe => once(probe, 'listening')));
  const ports = probes.map(probe => probe.address().port);
  await Promise.all(probes.map(probe => once(probe.close(), 'close')));
  return ports.map(port => ({ port, address: `127.0.0.1:${port}` }));
}

/** The options for spawning in a new folder that has `files`. PostgreSQL refuses to run as root. */
function workplace(files) {
  const idOf = flag => Number(execFileSync('id', [flag, 'nobody']));
  const user = process.getuid() === 0 ? { uid: idOf('-u'), gid: idOf('-g') } : undefined;
  const cwd = fs.mkdtempSync(path.join(os.tmpdir(), 'database-'));
  for (const [name, text] of Object.entries(files)) {
    fs.writeFileSync(path.join(cwd, name), text, { mode: 0o600 });
  }
  for (const name of user ? ['.', ...Object.keys(files)] : []) {
    fs.chownSync(path.join(cwd, name), user.uid, user.gid);
  }
  return { cwd, ...user, env: { PATH: process.env.PATH, LC_ALL: 'C' } };
}

/** Resolves once the server says that it is ready, with a function that stops it. */
async function startServer(t, program, args, options) {
  const child = spawn(program, args, options);
  let log = '';
  let hasEnded = false;
  for (const output of [child.stdout, child.stderr]) output.on('data', text => (log += text));
  child.on('error', error => (log += error.message));
  const kill = () => child.kill('SIGINT');
  process.once('exit', kill);
  const closed = new Promise(resolve => child.on('close', resolve)).then(() => {
    hasEnded = true;
    process.off('exit', kill);
    fs.rmSync(options.cwd, { recursive: true, force: true });
  });
  const stop = () => (kill(), closed);
  t.teardown(stop);
  await until(() => {
    if (hasEnded) throw new Error(`${program} did not start: ${log}`);
    return /ready to accept connections/i.test(log);
  }, program);
  return stop;
}

/** With `cert`, `key` and `ca`, it also takes mutual TLS, on the port that `tls` gives. */
async function startRedis(t, { cert, key, ca } = {}) {
  const [plain, tls] = await freePorts(2);
  const args = ['--bind', '127.0.0.1', '--port', plain.port, '--save', ''];
  if (cert) args.push('--tls-port', tls.port, '--tls-ca-cert-file', 'ca');
  if (cert) args.push('--tls-cert-file', 'cert', '--tls-key-file', 'key');
  const stop = await startServer(t, 'redis-server', args, workplace(cert ? { cert, key, ca } : {}));
  return { ...plain, tls, stop };
}

/** It trusts the user `postgres`. With `cert` and `key`, it takes its own kind of TLS too. */
async function startPostgres(t, { cert, key } = {}) {
  const version = fs.existsSync(DEBIAN_POSTGRES) && fs.readdirSync(DEBIAN_POSTGRES).at(-1);
  const program = name => (version ? path.join(DEBIAN_POSTGRES, version, 'bin', name) : name);
  const options = workplace(cert ? { cert, key } : {});
  const setUp = ['-D', 'data', '-U', 'postgres', '-A', 'trust', '--no-sync'];
  await promisify(execFile)(program('initdb'), setUp, options);
  const [place] = await freePorts(1);
  const args = ['-D', 'data', '-F', '-h', '127.0.0.1', '-p', place.port, '-k', ''];
  if (cert) args.push('-l', '--ssl_cert_file=../cert', '--ssl_key_file=../key');
  await startServer(t, program('postgres'), args, options);
  return place;
}

module.exports = { startPostgres, startRedis };
