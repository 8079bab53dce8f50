'use strict';

// The resources of a response share what they repeat, and one that nothing uses is kept as bytes.
// Neither may change what any resource means, or what is reported of it.
const t = require('tap');
const { ClusterType, ListenerType, XdsClient } = require('xds-mesh');
const { ControlPlane, cluster, listener } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { apiSource, inline, managementClusters } = require('../support/envoy');
const { allowing, named } = require('../support/sidecar');

const ROUTER = named('router', 'filters.http.router.v3.Router');
const CORS = named('cors', 'filters.http.cors.v3.Cors');

async function start(t) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const all = { ads: {} };
  const client = new XdsClient({
    bootstrap: {
      node: { id: 'app', cluster: 'app' },
      dynamic_resources: { ads_config: apiSource('GRPC'), lds_config: all, cds_config: all },
      static_resources: { clusters: managementClusters(controlPlane).map(inline) },
    },
    logger: { warn() {} },
  });
  t.teardown(() => client.close());
  const listeners = {};
  client
    .watch(ListenerType, '*')
    .on('update', (value, name) => (listeners[name] = value))
    .on('error', () => {});
  await until(() => controlPlane.requests.some(({ typeUrl }) => typeUrl === ClusterType.typeUrl));
  await until(() => controlPlane.requests.some(({ typeUrl }) => typeUrl === ListenerType.typeUrl));
  const dumped = name =>
    client
      .dump()
      .servers[0].types.flatMap(type => type.resources)
      .find(each => each.name === name);
  return { controlPlane, listeners, dumped };
}

const withFilters = (name, filters, fields) =>
  listener(name, { connectionManager: { http_filters: [...filters, ROUTER], ...fields } });
const twins = (...rest) => ['a', 'b'].map(name => withFilters(name, ...rest));

t.test('Listeners that differ only in their routes share their filters and settings', async t => {
  const { controlPlane, listeners } = await start(t);
  await controlPlane.push(
    twins([CORS], { via: 'one' }),
    withFilters('c', [CORS], { via: 'two' }),
    withFilters('d', [], { via: 'one' }),
  );
  const [a, b, c, d] = ['a', 'b', 'c', 'd'].map(name => listeners[name].http);
  t.same([a.routes, b.routes], ['a', 'b']);
  t.equal(a.filters, b.filters);
  t.equal(a.settings, b.settings);
  t.same([b.settings.gateway.via, c.settings.gateway.via], ['one', 'two']);
  t.same([b.filters.length, d.filters.length], [1, 0]);
});

t.test('a fault that several Listeners repeat is NACKed in each', async t => {
  const { controlPlane } = await start(t);
  const { errorDetail } = await controlPlane.push(twins([CORS], { request_timeout: '-1s' }));
  t.match(errorDetail?.message, /"a": \S+request_timeout is negative.*"b": \S+request_timeout is/);
});

t.test(
  'a filter that we lack fails each Listener that repeats it, and is listed for each',
  async t => {
    const { controlPlane, listeners, dumped } = await start(t);
    await controlPlane.push(twins([named('buffer', 'filters.http.buffer.v3.Buffer')]));
    for (const name of ['a', 'b']) {
      t.match(listeners[name].http.filters, [{ unsupported: /not supported/ }]);
      t.match(dumped(name).skipped, [
        /http_filters\[0\].typed_config \(requests that reach it fail/,
      ]);
    }
  },
);

t.test('a repeated authorization filter counts as a security setting of each Listener', async t => {
  const { controlPlane, listeners } = await start(t);
  const rbac = named('rbac', 'filters.http.rbac.v3.RBAC', allowing({ any: true }));
  await controlPlane.push(twins([rbac]));
  t.type(listeners.a.securityId, 'string');
  t.equal(listeners.b.securityId, listeners.a.securityId);
});

t.test('each Listener that repeats a local rate limit has a bucket of its own', async t => {
  const { controlPlane, listeners } = await start(t);
  const limit = named('limit', 'filters.http.local_ratelimit.v3.LocalRateLimit', {
    stat_prefix: 'limit',
    token_bucket: { max_tokens: 1, fill_interval: '60s' },
  });
  await controlPlane.push(twins([limit]));
  const [a, b] = ['a', 'b'].map(name => listeners[name].http.filters[0].config.id);
  t.not(a, b);
});

t.test(
  'an unused Cluster does not stay in plaintext once it asks for TLS that we lack',
  async t => {
    const { controlPlane, dumped } = await start(t);
    await controlPlane.push(cluster('unused'));
    const transport_socket = named('alts', 'transport_sockets.alts.v3.Alts');
    const { errorDetail } = await controlPlane.push(cluster('unused', { transport_socket }));
    t.notOk(errorDetail);
    t.match(dumped('unused'), { state: 'ACKED', value: { unsupported: /^transport_socket/ } });
  },
);
