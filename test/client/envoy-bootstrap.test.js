'use strict';

const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const YAML = require('yaml');
const xdsMesh = require('xds-mesh');
const testing = require('xds-mesh/testing');
const { refusingAddress, startBackend, startBackends } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const {
  adsBootstrap,
  chain,
  proxyListener,
  staticCluster,
  TCP_PROXY,
} = require('../support/proxy');
const { createAuthority } = require('../support/certificates');
const { startMesh, testBothVariants } = require('../support/mesh');
const { scratch, setEnv } = require('../support/scratch');

const { ClusterType, EndpointsType, ListenerType, RouteConfigurationType } = xdsMesh;
const { ExtensionConfigType, ScopedRouteConfigurationType, XdsClient, register } = xdsMesh;
const { ControlPlane, ManualClock, cluster, endpoints, routes } = testing;

const RBAC = 'envoy.extensions.filters.network.rbac.v3.RBAC';
const filter = (type, fields) => ({
  name: 'f',
  typed_config: { '@type': `type.googleapis.com/${type}`, ...fields },
});
const TLS = filter('envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext');
const bare = ({ '@type': _, ...fields }) => fields;
const inline = to => routes('inline', to);

/** A client of the file in GRPC_XDS_BOOTSTRAP. Its clock stands still, so no timer fails a call. */
function start(t, bootstrap, options) {
  setEnv(t, { GRPC_XDS_BOOTSTRAP: scratch(t)('envoy.yaml', YAML.stringify(bootstrap)) });
  const warnings = [];
  const logger = { warn: message => warnings.push(message) };
  const xds = new XdsClient({ logger, clock: new ManualClock(), ...options });
  t.teardown(() => xds.close());
  register({ client: xds });
  return { xds, warnings, dial: (name, options) => createCaller(t, `xds:///${name}`, options) };
}

async function startAds(t, apiType, statics, options) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  return { controlPlane, ...start(t, adsBootstrap(controlPlane, apiType, statics), options) };
}

const subscribed = (controlPlane, type, names) =>
  until(() => `${controlPlane.subscriptions(type)}` === `${names}`, `subscriptions to ${names}`);

testBothVariants(t, "a process needs only Envoy's own file", async (t, apiType) => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(
    proxyListener('ingress', [chain('web')]),
    routes('web', 'blue'),
    cluster('blue'),
    endpoints('blue', [blue]),
  );
  const text = `\ufeff# No node.
admin:
  address: { socket_address: { address: 127.0.0.1, port_value: 9901 } }
dynamic_resources:
  ads_config:
    api_type: ${apiType.toLowerCase()}
    transport_api_version: V3
    grpc_services:
      - envoy_grpc: { cluster_name: xds }
  cds_config: &ads { resource_api_version: V3, ads: {} }
  lds_config: *ads
static_resources:
  clusters:
    - name: xds
      type: strict_dns
      lb_policy: round_robin
      connect_timeout: 1s
      http2_protocol_options: {}
      load_assignment:
        cluster_name: xds
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: "${controlPlane.port}" }
`;
  const script = `
    const caller = require('../support/caller').createCaller({ teardown() {} }, 'xds:///ingress');
    caller.whoAnswers().then(console.log).finally(() => caller.close());`;
  const GRPC_XDS_BOOTSTRAP = scratch(t)('envoy.yaml', text.replaceAll('\n', '\r\n'));
  const { stdout, stderr } = await promisify(execFile)(
    process.execPath,
    ['-e', `require('xds-mesh/register');${script}`],
    { cwd: __dirname, env: { ...process.env, NODE_OPTIONS: '', GRPC_XDS_BOOTSTRAP } },
  );
  t.equal(stdout, 'blue\n');
  t.match(stderr, /skipped: admin/);
  t.equal(controlPlane.requests[0].apiType, apiType);
});

testBothVariants(t, 'everything is asked for, even by what is rejected', async (t, apiType) => {
  const clusters = [bare(cluster('fixed'))];
  const { controlPlane, dial } = await startAds(t, apiType, { clusters });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const guarded = proxyListener('guarded', [chain('secret', { ahead: [filter(RBAC)] })]);
  const tls = cluster('tls', { transport_socket: TLS });
  const sni = { filter_chain_match: { server_names: ['a.test'] } };
  await controlPlane.push(
    proxyListener('ingress', [chain('unused', sni), chain('web')]),
    guarded,
    [routes('web', 'blue'), cluster('blue'), endpoints('blue', [blue])],
    [cluster('green'), endpoints('green', [green]), tls],
  );
  t.equal(controlPlane.streamCount, 0, 'nothing is dialled before the first use');

  t.equal(await dial('ingress').whoAnswers(), 'blue');
  t.match((await dial('guarded').failure()).details, /filters\[0].typed_config has type .*RBAC/);
  await subscribed(controlPlane, RouteConfigurationType, ['secret', 'unused', 'web']);
  await subscribed(controlPlane, EndpointsType, ['blue', 'fixed', 'green', 'tls']);
  t.ok(controlPlane.subscriptions(ListenerType).includes('*'));
  t.ok(controlPlane.subscriptions(ClusterType).includes('*'));

  await controlPlane.push(proxyListener('guarded', [chain('other', { ahead: [filter(RBAC)] })]));
  await subscribed(controlPlane, RouteConfigurationType, ['other', 'unused', 'web']);
  await controlPlane.remove(guarded, tls);
  await subscribed(controlPlane, RouteConfigurationType, ['unused', 'web']);
  await subscribed(controlPlane, EndpointsType, ['blue', 'fixed', 'green']);
  t.equal(green.connections, 0, 'what no call uses is not connected to');
  t.equal(blue.connections, 1);
});

testBothVariants(t, 'a target that the listing lacks fails at once', async (t, apiType) => {
  const blue = await startBackend(t, 'blue');
  const { controlPlane, dial } = await startAds(t, apiType, {
    listeners: [bare(proxyListener('fixed', [chain(inline('blue'))]))],
    clusters: [staticCluster('blue', blue)],
  });
  await controlPlane.push(proxyListener('ingress', [chain(inline('blue'))]));
  const early = dial('orders');
  const listing = /"orders" does not exist. The Listeners are "fixed", "ingress"/;
  t.match((await early.failure()).details, listing);
  t.match((await dial('late').failure()).details, /"late" does not exist. The Listeners are/);
  await controlPlane.push(proxyListener('orders', [chain(inline('blue'))]));
  await early.untilAnswers('blue');
});

testBothVariants(t, 'static resources hide dynamic ones', async (t, apiType) => {
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const { controlPlane, xds, dial } = await startAds(t, apiType, {
    listeners: [bare(proxyListener('ingress', [chain(inline('pool'))]))],
    clusters: [staticCluster('pool', blue)],
  });
  await controlPlane.push(
    proxyListener('ingress', [chain(inline('green'))]),
    proxyListener('other', [chain(inline('pool'))]),
    ['pool', 'green'].flatMap(name => [cluster(name), endpoints(name, [green])]),
  );
  const seen = [];
  xds.watch(ClusterType, '*').on('update', c => seen.push(`${c.name} ${c.discovery.kind}`));
  t.equal(await dial('other').whoAnswers(), 'blue');
  t.equal(await dial('ingress').whoAnswers(), 'blue');
  await until(() => seen.includes('green eds'));
  t.same(seen.sort(), ['green eds', 'pool static', 'xds static']);
});

testBothVariants(
  t,
  'scopes and discovered managers have their routes asked for',
  async (t, api) => {
    const { controlPlane, dial } = await startAds(t, api);
    const blue = await startBackend(t, 'blue');
    const scope = (name, on_demand) => ({
      '@type': ScopedRouteConfigurationType.typeUrl,
      name,
      on_demand,
      route_configuration_name: name,
      key: { fragments: [{ string_key: name }] },
    });
    const scoped = (name, scopes) => {
      const scoped_routes = {
        name,
        scope_key_builder: { fragments: [{ header_value_extractor: { name: 'x', index: 0 } }] },
        rds_config_source: { ads: {} },
        ...scopes,
      };
      return proxyListener(name, [
        chain('', { connectionManager: { rds: undefined, scoped_routes } }),
      ]);
    };
    const managers = ['used', 'idle'].flatMap(name => {
      const { typed_config } = chain(name).filters[0];
      const config_discovery = { config_source: { ads: {} }, type_urls: [typed_config['@type']] };
      return [
        proxyListener(name, [{ filters: [{ name, config_discovery }] }]),
        { '@type': ExtensionConfigType.typeUrl, name, typed_config },
      ];
    });
    const srds = scoped('srds', { scoped_rds: { scoped_rds_config_source: { ads: {} } } });
    const scoped_route_configurations = [scope('listed'), scope('later', true)].map(bare);
    await controlPlane.push(
      managers,
      [routes('used', 'blue'), cluster('blue'), endpoints('blue', [blue])],
      [srds, scope('eager'), scope('lazy', true)],
      scoped('list', { scoped_route_configurations_list: { scoped_route_configurations } }),
    );
    t.equal(await dial('used').whoAnswers(), 'blue');
    await subscribed(controlPlane, RouteConfigurationType, ['eager', 'idle', 'listed', 'used']);
    await controlPlane.remove(srds);
    await subscribed(controlPlane, RouteConfigurationType, ['idle', 'listed', 'used']);
  },
);

t.test(
  "the management server's cluster may use TLS, which a target that routes to it gets too",
  async t => {
    const authority = createAuthority();
    const { key, cert } = authority.issue({ dns: ['xds.test'] });
    const pair = { private_key: Buffer.from(key), cert_chain: Buffer.from(cert) };
    const credentials = grpc.ServerCredentials.createSsl(null, [pair]);
    const controlPlane = await ControlPlane.start({ credentials });
    t.teardown(() => controlPlane.close());
    await controlPlane.push(
      testing.service('orders', [await startBackend(t, 'blue')]),
      proxyListener('direct', [chain(inline('xds'))]),
    );
    const bootstrap = adsBootstrap(controlPlane, 'GRPC');
    const common_tls_context = {
      validation_context: { trusted_ca: { inline_string: authority.cert } },
    };
    bootstrap.static_resources.clusters[0].transport_socket = {
      name: 'tls',
      typed_config: { ...TLS.typed_config, sni: 'xds.test', common_tls_context },
    };
    const { dial, warnings } = start(t, bootstrap);
    t.equal(await dial('orders').whoAnswers(), 'blue');
    t.notMatch(warnings.join(), /rejected/);
    t.equal((await dial('direct').failure()).code, grpc.status.UNIMPLEMENTED);
  },
);

t.test('each kind of static Listener serves, or fails alone and says why', async t => {
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const [toBlue, toGreen] = [chain(inline('blue')), chain(inline('green'))];
  const only = (base, name) => ({ ...base, filter_chain_match: { server_names: [name] } });
  const tcp = { filters: [filter(TCP_PROXY, { cluster: 'blue' })] };
  const inspector = filter('envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector');
  const limiter = filter('envoy.extensions.filters.listener.local_ratelimit.v3.LocalRateLimit');
  const cases = {
    one: ['blue', [only(toBlue, 'a'), tcp]],
    open: ['green', [only(toBlue, 'a'), { ...toGreen, filter_chain_match: {} }]],
    fallback: ['green', [only(toBlue, 'a')], { default_filter_chain: toGreen }],
    tls: ['blue', [{ ...toBlue, transport_socket: TLS }], { listener_filters: [inspector] }],
    sni: [/2 filter chains/, [only(toBlue, 'a'), only(toGreen, 'b')]],
    tcp: ['blue', [tcp]],
    rbac: [/RBAC.*skipFilters/, [chain(inline('blue'), { ahead: [filter(RBAC)] })]],
    after: [/must be last/, [{ filters: [...toBlue.filters, filter(RBAC)] }]],
    limited: [/listener_filters\[0].*LocalRateLimit/, [toBlue], { listener_filters: [limiter] }],
    typo: [/listeners\[9].filter_chain .*did you mean filter_chains/, [], { filter_chain: [] }],
    lost: [/"nowhere" is not in the bootstrap.*cds_config/, [chain(inline('nowhere'))]],
    odd: [/clusters\[2].lb_policy is "round_robbin"/, [chain(inline('odd'))]],
    remote: [/ads_config|ADS/, [chain('web')]],
  };
  const listeners = Object.entries(cases).map(([name, [, ...rest]]) =>
    bare(proxyListener(name, ...rest)),
  );
  listeners.push(bare(proxyListener('', [toBlue])), { filter_chains: [toGreen] });
  const clusters = [
    staticCluster('blue', blue),
    staticCluster('green', green),
    { ...staticCluster('odd', blue), lb_policy: 'round_robbin' },
  ];
  const bootstrap = { static_resources: { listeners, clusters } };
  const { dial, warnings } = start(t, bootstrap);
  for (const [name, [expected]] of Object.entries(cases)) {
    if (typeof expected === 'string') t.equal(await dial(name).whoAnswers(), expected, name);
    else t.match((await dial(name).failure()).details, expected, name);
  }
  t.equal(await dial('0.0.0.0:10000').whoAnswers(), 'blue');
  t.equal(await dial(`listener_${listeners.length - 1}`).whoAnswers(), 'green');
  t.match((await dial('none').failure()).details, /no lds_config. The Listeners are "one"/);
  t.match(warnings.join('\n'), /"tls" has settings that are skipped: .*transport_socket/);

  const waived = start(t, bootstrap, { skipFilters: [RBAC] });
  t.equal(await waived.dial('rbac').whoAnswers(), 'blue');
});

t.test('under the grpc profile a socket Listener is a target, or is NACKed if invalid', async t => {
  const { controlPlane, client } = await startMesh(t);
  const [, ...rest] = testing.service('web', [await startBackend(t, 'blue')]);
  await controlPlane.push(proxyListener('web', [chain('web')]), ...rest);
  t.equal(await client.whoAnswers('web'), 'blue');

  const invalid = proxyListener('web', [chain('web', { ahead: [{ name: 'g' }] })]);
  const { errorDetail } = await controlPlane.push(invalid);
  t.match(errorDetail?.message, 'filter_chains[0].filters[0] ("g") needs a typed_config');
  t.equal(await client.whoAnswers('web'), 'blue');
});

t.test('a second ADS server takes over when the first is down', async t => {
  const first = await refusingAddress(t);
  const second = await ControlPlane.start();
  t.teardown(() => second.close());
  const bootstrap = adsBootstrap(first, 'GRPC', { clusters: [staticCluster('spare', second)] });
  bootstrap.dynamic_resources.ads_config.grpc_services.push({
    envoy_grpc: { cluster_name: 'spare' },
  });
  await second.push(testing.service('orders', [await startBackend(t, 'blue')]), cluster('idle'));
  const { dial } = start(t, bootstrap);
  await dial('orders').untilAnswers('blue');
  await subscribed(second, EndpointsType, ['idle', 'orders']);
  t.match((await dial('none').failure()).details, /The Listeners are "orders"/);
});

t.test('a bootstrap that cannot work is refused, with the field at fault', t => {
  const statics = resources => ({ static_resources: resources });
  const withFilter = f => statics({ listeners: [{ filter_chains: [{ filters: [f] }] }] });
  const V2 = 'envoy.config.filter.network.http_connection_manager.v2.HttpConnectionManager';
  const ads = (change, cluster) => {
    const bootstrap = adsBootstrap({ address: '127.0.0.1:1' }, 'GRPC');
    Object.assign(bootstrap.dynamic_resources.ads_config, change);
    Object.assign(bootstrap.static_resources.clusters[0], cluster);
    return bootstrap;
  };
  const layers = (...layers) => ({ layered_runtime: { layers } });
  for (const [bootstrap, message] of [
    [withFilter(filter(V2)), /filters\[0].typed_config .*v3 is needed/],
    [withFilter({ name: 'envoy.http_connection_manager', config: {} }), /v3 is needed/],
    [statics({ clusters: [{ name: 'a', hosts: [] }] }), /hosts .*v3 is needed/],
    [statics({ clusters: [{ name: 'a', tls_context: {} }] }), /tls_context .*v3 is needed/],
    [ads({ transport_api_version: 'V2' }), /v3 is needed/],
    [
      { dynamic_resources: { lds_config: { path: 'a', resource_api_version: 'V2' } } },
      /lds_config\.resource_api_version is V2/,
    ],
    [statics({ clusters: [{ name: 'a' }, { name: 'a' }] }), /clusters\[1].name repeats "a"/],
    [statics({ clusters: [{}] }), /clusters\[0].name is required/],
    [statics({ listeners: 'a' }), /listeners must be a list/],
    [{ dynamic_resources: { cds_config: { ads: {} } } }, /cds_config uses ADS.*ads_config/],
    [ads({}, { name: 'other' }), /ads_config .*"xds"/],
    [ads({}, { type: 'strict_dsn' }), /clusters\[0].type is "strict_dsn"/],
    [layers({ static_layer: {} }), /layers\[0].name is required/],
    [layers({ name: 'a', rtds_layer: { name: 'a' } }), /rtds_config is required/],
  ]) {
    t.throws(() => new XdsClient({ bootstrap }), { code: 'BOOTSTRAP_INVALID', message });
  }
  t.end();
});
