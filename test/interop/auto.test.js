'use strict';

const { execFileSync } = require('node:child_process');
const path = require('node:path');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { startHttpBackend } = require('../support/http');
const { testBothVariants } = require('../support/mesh');
const pod = require('../support/pod');
const { adsBootstrap } = require('../support/proxy');
const { startGoControlPlane } = require('./support/control-plane');
const { startRedis } = require('./support/databases');

const NODES = process.env.TEST_NODES?.split(path.delimiter) ?? [process.execPath];

testBothVariants(
  t,
  'under a gRPC bootstrap, its list of Listeners tells the mesh from outside',
  async (t, apiType) => {
    const controlPlane = await startGoControlPlane(t);
    const [cart, outside] = await Promise.all(
      ['cart', 'outside'].map(name => startHttpBackend(t, name)),
    );
    await controlPlane.setSnapshot([
      service('cart', [cart.address]),
      service('other', [cart.address]),
    ]);
    const urls = ['http://cart/', `http://outside.test:${outside.port}/`, 'http://other/'];
    const main = async urls => {
      const backends = [];
      for (const url of urls) backends.push((await (await fetch(url)).json()).backend);
      console.log(JSON.stringify(backends));
    };
    const env = {
      GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap(apiType)),
      TEST_HOSTS: JSON.stringify({ 'outside.test': '127.0.0.1' }),
    };
    const source = `(${main})(${JSON.stringify(urls)})`;
    const program = pod.launch(t, [process.execPath, '-r', 'xds-mesh/auto', '-e', source], { env });
    t.same(await program.line(), ['cart', 'outside', 'cart']);
  },
);

for (const node of NODES) {
  const version = String(execFileSync(node, ['--version'])).trim();
  for (const apiType of ['GRPC', 'DELTA_GRPC']) {
    t.test(
      `an unchanged application has mutual TLS both ways (${version}, ${apiType})`,
      async t => {
        const controlPlane = await startGoControlPlane(t, { ads: true });
        const { tls: redis } = await startRedis(t, pod.serverTls('redis'));
        const services = { ...(await pod.startServices(t)), redis };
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
