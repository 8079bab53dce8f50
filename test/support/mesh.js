'use strict';

const { createHash } = require('node:crypto');
const { XdsClient, register } = require('xds-mesh');
const { ControlPlane, ManualClock } = require('xds-mesh/testing');
const { createCaller, until } = require('./caller');

const API_TYPES = ['GRPC', 'DELTA_GRPC'];

/** A stand-in for `Math.random` that gives the same numbers on every run. */
function seededRandom(seed = 1) {
  let draws = 0;
  return () => createHash('sha256').update(`${seed}:${draws++}`).digest().readUInt32BE() / 2 ** 32;
}

/**
 * Starts a control plane and registers an `XdsClient` of it. Everything closes with the test.
 *
 * Options: `apiType`, `serverFeatures`, `controlPlane` (its options), `manualClock` (true to get a
 * `clock` that moves only when told to), and any of `XdsClient`'s.
 *
 * Besides `controlPlane`, `xds`, `clock` and the logged `warnings`, the result has:
 * - `dial(name, options)`: a new caller (see caller.js) for `xds:///name`.
 * - `client`: the caller's methods with a target name in front, over one channel for each name, as
 *   in `client.whoAnswers('orders')`.
 * - `resource(type, name)`: that resource's entry in `xds.dump()`, if it has one.
 * - `received(type, name)`: resolves once the client holds that resource.
 */
async function startMesh(t, options = {}) {
  const { apiType, serverFeatures, controlPlane: serverOptions, manualClock, ...rest } = options;
  const controlPlane = await ControlPlane.start(serverOptions);
  t.teardown(() => controlPlane.close());

  const clock = manualClock ? new ManualClock() : rest.clock;
  const warnings = [];
  const xds = new XdsClient({
    bootstrap: controlPlane.bootstrap({ apiType, serverFeatures }),
    logger: { warn: message => warnings.push(message) },
    random: seededRandom(),
    ...rest,
    clock,
  });
  t.teardown(() => xds.close());

  const dial = (name, callerOptions) => {
    register({ client: xds });
    return createCaller(t, `xds:///${name}`, callerOptions);
  };
  register({ client: xds });

  const callers = new Map();
  const client = name => callers.get(name) ?? callers.set(name, dial(name)).get(name);
  for (const method of ['call', 'whoAnswers', 'failure', 'tally', 'untilAnswers', 'untilFails']) {
    client[method] = (name, ...args) => client(name)[method](...args);
  }
  client.startLoad = (name, ...args) => client(name).startLoad(...args);

  const resource = ({ typeUrl }, name) =>
    xds
      .dump()
      .servers.flatMap(server => server.types)
      .filter(type => type.typeUrl === typeUrl)
      .flatMap(type => type.resources)
      .find(entry => entry.name === name);
  const received = (type, name) =>
    until(() => resource(type, name)?.value, `${type.typeUrl} ${name}`);

  return { controlPlane, xds, clock, warnings, dial, client, resource, received };
}

/** Runs `body(t, apiType)` as two tests: over State-of-the-World, and over Delta. */
function testBothVariants(t, title, body) {
  for (const apiType of API_TYPES) t.test(`${title} (${apiType})`, t => body(t, apiType));
}

module.exports = { API_TYPES, seededRandom, startMesh, testBothVariants };
