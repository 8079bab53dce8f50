'use strict';

// Runs alone, because it needs the process's default client to be unmade.

const http = require('node:http');
const { MeterProvider, MetricReader } = require('@opentelemetry/sdk-metrics');
const t = require('tap');
const { register } = require('xds-mesh');
const { createAdminHandler } = require('xds-mesh/admin');
const { createProxyHandler, MeshDispatcher } = require('xds-mesh/http');
const { ControlPlane, service } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { listen, request } = require('../support/gateway');
const { startHttpBackend } = require('../support/http');
const { startMesh } = require('../support/mesh');

class Reader extends MetricReader {
  async onShutdown() {}
  async onForceFlush() {}
}

/** Serves the Listener `edge`. `status()` sends it a request. */
async function gateway(t, options) {
  const handler = createProxyHandler({ listener: 'edge', ...options });
  t.teardown(() => handler.close());
  const port = await listen(t, http.createServer(handler));
  return { close: handler.close, status: async () => (await request(port, '/')).status };
}

const targetsOf = dump => dump.targets.map(({ name }) => name);

t.test('a gateway uses the registered client, and leaves it open', async t => {
  const { controlPlane, xds } = await startMesh(t);
  await controlPlane.push(service('edge', [await startHttpBackend(t)]));
  const edge = await gateway(t);
  t.equal(await edge.status(), 200);
  t.same(targetsOf(xds.dump()), ['edge']);

  await edge.close();
  t.same(targetsOf(xds.dump()), [], 'it lets go of its Listener');
  t.ok(await xds.ready('edge'));
});

t.test("a gateway shares the environment's client, unless it has settings of its own", async t => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  await controlPlane.push(service('edge', [await startHttpBackend(t)]));
  delete process.env.GRPC_XDS_BOOTSTRAP;
  process.env.GRPC_XDS_BOOTSTRAP_CONFIG = JSON.stringify(controlPlane.bootstrap());
  register();
  const edge = await gateway(t);
  const reader = new Reader();
  register({ meterProvider: new MeterProvider({ readers: [reader] }) });
  t.equal(await edge.status(), 200);
  const metrics = async () => JSON.stringify((await reader.collect()).resourceMetrics.scopeMetrics);
  t.match(await metrics(), 'xds_mesh.cluster.requests', 'a later meterProvider counts it');

  const admin = await listen(t, http.createServer(createAdminHandler()));
  t.same(targetsOf(JSON.parse((await request(admin, '/config_dump')).body)), ['edge']);
  const dispatcher = new MeshDispatcher();
  t.teardown(() => dispatcher.close());
  const { body } = await dispatcher.request({ origin: 'http://edge', path: '/', method: 'GET' });
  await body.dump();
  t.equal(controlPlane.streamCount, 1);

  for (const options of [{ bootstrap: controlPlane.bootstrap() }, { skipFilters: ['acme.Auth'] }]) {
    const own = await gateway(t, options);
    t.equal(await own.status(), 200);
    t.equal(controlPlane.streamCount, 2, `with ${Object.keys(options)} it has a stream of its own`);
    await own.close();
    await until(() => controlPlane.streamCount === 1, 'its own client to close');
  }
});
