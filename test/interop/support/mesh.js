'use strict';

const { XdsClient, register } = require('xds-mesh');
const { createCaller } = require('../../support/caller');
const { startGoControlPlane } = require('./control-plane');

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

module.exports = { startGoMesh };
