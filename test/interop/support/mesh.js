'use strict';

const { XdsClient, register } = require('xds-mesh');
const { createCaller } = require('../../support/caller');
const envoy = require('../../support/envoy');
const { scratch } = require('../../support/scratch');
const { NODE_ID, startGoControlPlane } = require('./control-plane');

/**
 * Starts go-control-plane and registers an `XdsClient` of it. Everything closes with the test.
 * Options: `apiType`, `clock`, and the control plane's `ads` and `heartbeatMs`.
 */
async function startGoMesh(t, { apiType, clock, ...serverOptions } = {}) {
  const controlPlane = await startGoControlPlane(t, serverOptions);
  const warnings = [];
  const xds = new XdsClient({
    bootstrap: controlPlane.bootstrap(apiType),
    logger: { warn: message => warnings.push(message) },
    clock,
  });
  t.teardown(() => xds.close());
  register({ client: xds });

  const dial = name => createCaller(t, `xds:///${name}`);

  /** The resource's entry in `xds.dump()`, if it has one. */
  const dumped = ({ typeUrl }, name) =>
    xds
      .dump()
      .servers[0]?.types.find(type => type.typeUrl === typeUrl)
      ?.resources.find(entry => entry.name === name);

  /** Watches, and returns a list that grows with events such as `update orders`. */
  const record = (type, name) => {
    const events = [];
    xds
      .watch(type, name)
      .on('update', (_value, updated) => events.push(`update ${updated}`))
      .on('remove', removed => events.push(`remove ${removed}`))
      .on('error', error => events.push(`error ${error.code}`));
    return events;
  };

  return { controlPlane, xds, warnings, dial, dumped, record };
}

/**
 * The same for an Envoy bootstrap in YAML, once the control plane holds `resources`. Listeners and
 * Clusters come `via` ADS by default, and `runtime` is the bootstrap's `layered_runtime`.
 */
async function startGoEnvoyMesh(t, options) {
  const { resources, apiType = 'GRPC', via = 'ADS', runtime, clock, ...serverOptions } = options;
  const controlPlane = await startGoControlPlane(t, serverOptions);
  await controlPlane.setSnapshot(resources);
  const bootstrap = {
    node: { id: NODE_ID, cluster: 'test' },
    static_resources: { clusters: envoy.managementClusters(controlPlane).map(envoy.inline) },
    dynamic_resources: {
      ads_config: via === 'ADS' ? envoy.apiSource(apiType) : undefined,
      lds_config: envoy.configSource(via),
      cds_config: envoy.configSource(via),
    },
    layered_runtime: runtime,
  };
  return { controlPlane, ...envoy.startEnvoyClient(t, scratch(t), bootstrap, { clock }) };
}

module.exports = { startGoEnvoyMesh, startGoMesh };
