'use strict';

// The same configuration and requests go through real Envoy and through our gateway.

const fs = require('node:fs');
const http = require('node:http');
const t = require('tap');
const { XdsClient } = require('xds-mesh');
const { createProxyHandler } = require('xds-mesh/http');
const { listen, startBackends } = require('./envoy/backends');
const { ALLOWED, differences } = require('./envoy/differences');
const { exchange } = require('./envoy/exchange');
const { startEnvoy } = require('./envoy/process');
const { gatewayListener } = require('./envoy/shapes');

t.setTimeout(300_000);

const GROUPS = Object.entries({
  ...require('./envoy/cases/routing'),
  ...require('./envoy/cases/headers'),
  ...require('./envoy/cases/attempts'),
  ...require('./envoy/cases/filters'),
  ...require('./envoy/cases/manager'),
});
const skip = !process.env.ENVOY_BIN && 'set ENVOY_BIN to the path of an Envoy binary';

async function startGateway(t, bootstrap, listener) {
  const client = new XdsClient({ bootstrap, logger: { warn() {} } });
  t.teardown(() => client.close());
  const handler = createProxyHandler({ client, listener });
  t.teardown(() => handler.close());
  return listen(t, http.createServer(handler).on('upgrade', handler.upgrade));
}

t.test('the docs list every difference from Envoy that is allowed', async t => {
  const page = fs.readFileSync(require.resolve('../../docs/compatibility.md'), 'utf8');
  for (const name of Object.keys(ALLOWED)) t.ok(page.includes(`| ${name} `), name);
});

t.test('a gateway treats requests as Envoy does', { skip }, async t => {
  const backends = await startBackends(t);
  const bootstrapOf = groups => ({
    node: { id: 'gateway', cluster: 'test' },
    static_resources: {
      listeners: groups.map(([name, group]) => gatewayListener(name, group)),
      clusters: backends.clusters,
    },
  });
  const envoy = await startEnvoy(bootstrapOf(GROUPS));
  t.teardown(envoy.stop);
  const ports = {};
  for (const group of GROUPS)
    ports[group[0]] = await startGateway(t, bootstrapOf([group]), group[0]);
  await backends.closeDead();

  const counts = new Map();
  let total = 0;
  for (const [name, { requests, manager }] of GROUPS) {
    await t.test(name, async t => {
      for (const request of requests) {
        const [theirs, ours] = await Promise.all(
          [envoy.ports[name], ports[name]].map(port => exchange(port, backends, request)),
        );
        const found = differences(theirs, ours, request, manager);
        const { method, path, headers, steps = [] } = request;
        // The status shows that the case still tests what it was written for.
        t.strictSame(
          { status: theirs['response status'], differences: found.filter(each => !each.allowed) },
          { status: request.status, differences: [] },
          `${method} ${path} ${JSON.stringify([headers, ...steps])}`,
        );
        total++;
        for (const kind of new Set(found.map(each => each.allowed ?? 'not allowed'))) {
          counts.set(kind, (counts.get(kind) ?? 0) + 1);
        }
      }
    });
  }
  t.comment(`Envoy ${envoy.version}: ${total} requests to ${GROUPS.length} Listeners`);
  for (const [kind, count] of counts) t.comment(`${count} differ in: ${kind}`);
});
