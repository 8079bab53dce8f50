'use strict';

const { spawn } = require('node:child_process');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { request } = require('undici');
const { until } = require('../../support/caller');

/** Any free port, on loopback alone. */
const LOOPBACK = { socket_address: { address: '127.0.0.1', port_value: 0 } };

/** Runs the Envoy that ENVOY_BIN names. Resolves once it serves, with its ports by Listener name. */
async function startEnvoy(bootstrap) {
  const directory = fs.mkdtempSync(path.join(os.tmpdir(), 'envoy-'));
  const [config, adminFile] = ['envoy.json', 'admin'].map(name => path.join(directory, name));
  fs.writeFileSync(config, JSON.stringify({ ...bootstrap, admin: { address: LOOPBACK } }));
  const flags = ['--concurrency', '1', '--disable-hot-restart', '--log-level', 'error'];
  const child = spawn(
    process.env.ENVOY_BIN,
    ['-c', config, '--admin-address-path', adminFile, ...flags],
    { stdio: ['ignore', 'ignore', 'pipe'] },
  );
  const kill = () => child.kill('SIGKILL');
  process.once('exit', kill);
  let log = '';
  let ended = false;
  child.stderr.on('data', text => (log = (log + text).slice(-1500)));
  child.on('error', error => (log += error.message));
  const closed = new Promise(resolve => child.on('close', resolve)).then(() => {
    ended = true;
    process.off('exit', kill);
    fs.rmSync(directory, { recursive: true, force: true });
  });
  const stop = () => (kill(), closed);

  try {
    const admin = await until(() => {
      if (ended) throw new Error(`Envoy did not start: ${log}`);
      return fs.existsSync(adminFile) && fs.readFileSync(adminFile, 'utf8');
    }, "Envoy's admin address");
    const get = async page =>
      (await request(`http://${admin}${page}`, { reset: true })).body.json();
    await until(async () => (await get('/server_info')).state === 'LIVE', 'Envoy to be live');
    const { listener_statuses: listeners } = await get('/listeners?format=json');
    const ports = Object.fromEntries(
      listeners.map(each => [each.name, each.local_address.socket_address.port_value]),
    );
    const version = (await get('/server_info')).version.split('/')[1];
    return { pid: child.pid, ports, version, stop };
  } catch (error) {
    await stop();
    throw error;
  }
}

module.exports = { LOOPBACK, startEnvoy };
