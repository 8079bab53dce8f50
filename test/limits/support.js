'use strict';

const { ClusterType, XdsClient } = require('xds-mesh');
const { ManualClock } = require('xds-mesh/testing');
const { startMesh } = require('../support/mesh');

const MIB = 2 ** 20;
const times = (length, make) => Array.from({ length }, (_, i) => make(i));
const nest = (depth, wrap, core) => times(depth, () => wrap).reduce(inner => wrap(inner), core);

/** `attempt(n, t)` tries an input of size `n`, and gives the text of its refusal, if any. */
function testLimit(t, what, limit, refusal, attempt) {
  t.test(`${what}: ${limit} is accepted, and one more is refused`, async t => {
    t.equal(await attempt(limit, t), undefined);
    t.match(await attempt(limit + 1, t), refusal);
  });
}

/** Gives the first error of a watch, or nothing if a value comes first. */
const firstError = watch =>
  new Promise(resolve =>
    watch
      .on('update', value => resolve(value.unsupported))
      .on('error', error => resolve(error.message)),
  ).finally(() => watch.close());

/** Sends a new client one resource. Nothing is routed, so nothing that it names is dialled. */
async function refusalOfResource(t, type, resource, options) {
  const { controlPlane, xds } = await startMesh(t, { manualClock: true, ...options });
  await controlPlane.push(resource);
  return firstError(xds.watch(type, resource.name)).finally(() => xds.close());
}

/** Has a new client read the Cluster `a` from a config source. */
async function refusalOfSource(cds_config, clusters = []) {
  const xds = new XdsClient({
    bootstrap: { dynamic_resources: { cds_config }, static_resources: { clusters } },
    clock: new ManualClock(),
    logger: { warn() {} },
  });
  return firstError(xds.watch(ClusterType, 'a')).finally(() => xds.close());
}
const refusalOfFile = path => refusalOfSource({ path_config_source: { path } });

const CLUSTER = `{"@type":"${ClusterType.typeUrl}","name":"a","load_assignment":{}}`;

module.exports = {
  CLUSTER,
  MIB,
  firstError,
  nest,
  refusalOfFile,
  refusalOfResource,
  refusalOfSource,
  testLimit,
  times,
};
