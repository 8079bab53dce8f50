'use strict';

// Real Envoy gives the answers that test/routing/rbac-sidecar.test.js expects of us.

const t = require('tap');
const { LISTENER, runCases } = require('../routing/rbac-cases');
const { inline, staticCluster } = require('../support/envoy');
const { startHttpBackend } = require('../support/http');
const { LOOPBACK, startEnvoy } = require('./envoy/process');

const skip = !process.env.ENVOY_BIN && 'set ENVOY_BIN to the path of an Envoy binary';

t.test('Envoy decides as we do, except where we are known to be stricter', { skip }, async t => {
  const envoy = await startEnvoy({
    static_resources: {
      clusters: [inline(staticCluster('app', [await startHttpBackend(t, 'app')]))],
      listeners: [{ name: 'in', address: LOOPBACK, ...LISTENER }],
    },
  });
  t.teardown(envoy.stop);
  await runCases(t, envoy.ports.in, 200);
});
