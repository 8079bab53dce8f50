'use strict';

const { execFileSync, spawn } = require('node:child_process');
const path = require('node:path');
const t = require('tap');
const { until } = require('../support/caller');
const pod = require('../support/pod');
const { adsBootstrap } = require('../support/proxy');
const { scratch } = require('../support/scratch');
const { startGoControlPlane } = require('./support/control-plane');

const NODES = process.env.TEST_NODES?.split(path.delimiter) ?? [process.execPath];

/** A Redis server that has no plaintext port, and requires a certificate of the mesh. */
async function startRedis(t) {
  const file = scratch(t);
  const { cert, key, ca } = pod.serverTls('redis');
  const port = await pod.freePort();
  const flags = {
    bind: '127.0.0.1',
    port: 0,
    'tls-port': port,
    'tls-cert-file': file('cert.pem', cert),
    'tls-key-file': file('key.pem', key),
    'tls-ca-cert-file': file('ca.pem', ca),
    'tls-auth-clients': 'yes',
    dir: file(''),
  };
  const server = spawn(
    'redis-server',
    Object.entries(flags).flatMap(([name, value]) => [`--${name}`, value]),
  );
  t.teardown(() => server.kill('SIGKILL'));
  let log = '';
  server.stdout.on('data', text => (log += text));
  await until(() => log.includes('Ready to accept connections'), 'Redis to listen');
  return { address: `127.0.0.1:${port}` };
}

for (const node of NODES) {
  const version = String(execFileSync(node, ['--version'])).trim();
  for (const apiType of ['GRPC', 'DELTA_GRPC']) {
    t.test(
      `an unchanged application has mutual TLS both ways (${version}, ${apiType})`,
      async t => {
        const controlPlane = await startGoControlPlane(t, { ads: true });
        const services = { ...(await pod.startServices(t)), redis: await startRedis(t) };
        await controlPlane.setSnapshot([pod.virtualInbound(), pod.outbound(services)]);
        const bootstrap = adsBootstrap({ address: `127.0.0.1:${controlPlane.port}` }, apiType);
        bootstrap.node.id = controlPlane.bootstrap().node.id;
        const env = pod.podEnv(bootstrap);
        const ports = await pod.launch(t, [node, '-r', 'xds-mesh/auto', pod.APP], { env }).line();

        await pod.checkJoined(t, ports);
        t.equal(await pod.ask(ports.http, '/redis'), '200 hello', 'ioredis');
        t.same(controlPlane.nacks, []);
      },
    );
  }
}
