'use strict';

const grpc = require('@grpc/grpc-js');
const t = require('tap');
const {
  ExtensionConfigType,
  ListenerType,
  XdsClient,
  XdsServer,
  XdsServerCredentials,
} = require('xds-mesh');
const { ControlPlane, service } = require('xds-mesh/testing');
const { ROUTER, SESSION, accept, listenerWith, typed, wrapped } = require('./filter-configs');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { startMesh } = require('../support/mesh');
const { scratch } = require('../support/scratch');
const configs = require('./rbac-configs');

const { ANY, TYPE, allow, cidr, deny, header, named, path, perRoute, policy, rbac } = configs;
const { OK, PERMISSION_DENIED } = grpc.status;
const [GET, DELETE] = ['/shop.Orders/Get', '/shop.Orders/Delete'];
/** A rule in doubt lets nobody in, whether it is in an ALLOW or a DENY. */
const DOUBT = Symbol('doubt');
const DENY_ALL = { rules: deny({ all: policy() }) };

const ca = createAuthority();
const own = ca.issue({ dns: ['orders'] });
const CERTIFICATES = {
  web: ca.issue({ uri: ['spiffe://shop/web', 'spiffe://shop/alias'], dns: ['web.shop'] }),
  host: ca.issue({ commonName: 'host', dns: ['db.shop'] }),
  subject: ca.issue({ commonName: 'Smith, J', organization: 'Shop' }),
  anonymous: {},
};
const TLS = {
  name: 'envoy.transport_sockets.tls',
  typed_config: typed('envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext', {
    common_tls_context: {
      tls_certificate_provider_instance: { instance_name: 'files' },
      validation_context: { ca_certificate_provider_instance: { instance_name: 'files' } },
    },
  }),
};

/** `routes` and `host` are the overrides: by path, and for the virtual host. */
function listenerAt(port, filters, { tls = true, routes = {}, host } = {}) {
  const route = (match, typed_per_filter_config) => ({
    match,
    non_forwarding_action: {},
    typed_per_filter_config,
  });
  const all = [
    ...Object.entries(routes).map(([path, overrides]) => route({ path }, overrides)),
    route({ prefix: '' }),
  ];
  const manager = typed(
    'envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager',
    {
      route_config: {
        virtual_hosts: [
          { name: 'all', domains: ['*'], routes: all, typed_per_filter_config: host },
        ],
      },
      http_filters: [...filters, { name: 'router', typed_config: typed(ROUTER) }],
    },
  );
  return typed('envoy.config.listener.v3.Listener', {
    name: `server/127.0.0.1:${port}`,
    address: { socket_address: { address: '127.0.0.1', port_value: port } },
    filter_chains: [
      {
        filters: [{ name: 'http', typed_config: manager }],
        transport_socket: tls ? TLS : undefined,
      },
    ],
  });
}

async function start(t, options) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const write = scratch(t);
  const config = {
    certificate_file: write('cert.pem', own.cert),
    private_key_file: write('key.pem', own.key),
    ca_certificate_file: write('ca.pem', ca.cert),
  };
  const bootstrap = {
    ...controlPlane.bootstrap(),
    server_listener_resource_name_template: 'server/%s',
    certificate_providers: { files: { plugin_name: 'file_watcher', config } },
  };
  const warnings = [];
  const client = new XdsClient({
    bootstrap,
    logger: { warn: line => warnings.push(line) },
    ...options,
  });
  t.teardown(() => client.close());

  const server = new XdsServer({ client });
  t.teardown(() => server.forceShutdown());
  const handled = [];
  for (const path of [GET, DELETE]) {
    const handle = (_call, reply) => reply(null, String(handled.push(path)));
    server.register(path, handle, Buffer.from, Buffer.from, 'unary');
  }
  const credentials = new XdsServerCredentials(grpc.ServerCredentials.createInsecure());
  const bound = new Promise(resolve => server.bindAsync('127.0.0.1:0', credentials, resolve));
  const name = await until(() => controlPlane.subscriptions(ListenerType)[0], 'a subscription');
  const port = Number(name.split(':')[1]);
  const push = (...args) => controlPlane.push(listenerAt(port, ...args));
  const serve = (...args) => accept(controlPlane, listenerAt(port, ...args));
  await serve([]);
  await bound;

  /** On a connection of its own, which is sure to have the latest Listener. */
  async function call({ as = 'web', path = GET, metadata } = {}) {
    const { key, cert } = CERTIFICATES[as] ?? {};
    const pems = [ca.cert, key, cert].map(pem => pem && Buffer.from(pem));
    const caller = createCaller(t, `127.0.0.1:${port}`, {
      credentials: as === 'plaintext' ? undefined : grpc.credentials.createSsl(...pems),
      channelOptions: {
        'grpc.default_authority': 'orders',
        'grpc.ssl_target_name_override': 'orders',
      },
    });
    return caller.call({ path, metadata }).finally(() => caller.close());
  }
  const code = async options => (await call(options)).code;
  const logged = () => warnings.filter(line => line.startsWith('xds-mesh: RBAC'));
  return { controlPlane, port, push, serve, call, code, handled, logged };
}

t.test(
  'each kind of rule matches as gRFC A41 says, or is in doubt where Envoy differs',
  async t => {
    const { port, serve, code } = await start(t);
    const who = principal => policy(ANY, principal);
    const role = value => ({ metadata: { 'x-role': value } });
    const present = (name, more) => ({ header: { name, present_match: true, ...more } });
    const claims = {
      filter: 'envoy.filters.http.jwt_authn',
      path: [{ key: 'sub' }],
      value: { present_match: true },
    };
    const regex = regex => ({ safe_regex: { regex } });
    const cases = [
      [true, policy()],
      [true, policy(path({ exact: GET }))],
      [false, policy(path({ exact: GET })), { path: DELETE }],
      [true, policy([path({ exact: DELETE }), path({ suffix: '/GET', ignore_case: true })])],
      [false, policy({ and_rules: { rules: [ANY, path({ exact: DELETE })] } })],
      [true, policy({ or_rules: { rules: [{ not_rule: ANY }, path({ prefix: '/shop.' })] } })],
      [true, policy(header('X-Role', 'guest')), role('guest')],
      [false, policy(header('x-role', 'guest')), role('Guest')],
      [true, policy(header('x-role', 'a,b')), role(['a', 'b'])],
      [true, policy(header('x-role', 'a', { invert_match: true })), role('b')],
      [false, policy(header('x-role', 'a', { invert_match: true }))],
      [true, policy(header('x-role', '', { treat_missing_header_as_empty: true }))],
      [true, policy(present('x-role', { invert_match: true }))],
      [true, policy({ header: { name: 'x-role', range_match: { start: 1, end: 3 } } }), role('2')],
      [
        true,
        policy(header('x-key-bin', 'YWJj')),
        { metadata: { 'x-key-bin': Buffer.from('abc') } },
      ],
      [true, policy(header(':method', 'POST'))],
      [true, policy(header(':path', GET))],
      [true, policy(header(':authority', 'orders'))],
      [true, policy(header('Host', 'orders'))],
      [true, policy(header('content-type', 'application/grpc'))],
      [DOUBT, policy(present('te'))],
      [true, policy({ destination_ip: cidr('127.0.0.0', 8) })],
      [false, policy({ destination_ip: cidr('::', 0) })],
      [true, policy({ destination_port: port })],
      [false, policy({ destination_port: 0 })],
      [true, policy({ destination_port_range: { start: port, end: port + 1 } })],
      [false, policy({ destination_port_range: { start: 1, end: port } })],
      [false, policy({ metadata: claims })],
      [true, who({ metadata: { ...claims, invert: true } })],
      [DOUBT, policy({ requested_server_name: { exact: '' } })],
      [DOUBT, policy({ requested_server_name: { exact: 'orders' } })],
      [false, policy({ requested_server_name: { exact: 'other' } })],
      [true, who(named({ exact: 'spiffe://shop/alias' }))],
      [DOUBT, who(named({ exact: 'web.shop' }))],
      [DOUBT, who({ not_id: named({ exact: 'web.shop' }) })],
      [true, who(named(regex('spiffe://shop/w.*')))],
      [false, who(named(regex('shop/web')))],
      [true, who(named({ exact: 'db.shop' })), { as: 'host' }],
      [DOUBT, who(named({ exact: 'CN=host' })), { as: 'host' }],
      [true, who(named({ exact: 'CN=Smith\\, J,O=Shop' })), { as: 'subject' }],
      [true, who(named()), { as: 'anonymous' }],
      [true, who(named({ exact: '' })), { as: 'anonymous' }],
      [false, who(named({ exact: '' }))],
      [false, who(named()), { as: 'plaintext' }],
      [false, who(named({ exact: '' })), { as: 'plaintext' }],
      [true, who({ source_ip: cidr('127.0.0.1', 32) })],
      [true, who({ direct_remote_ip: cidr('127.9.9.9', 8) })],
      [
        false,
        who({ remote_ip: cidr('10.0.0.0', 8) }),
        { metadata: { 'x-forwarded-for': '10.0.0.1' } },
      ],
      [true, who({ and_ids: { ids: [named(), header('x-role', 'a')] } }), role('a')],
      [false, who({ not_id: { or_ids: { ids: [path({ exact: DELETE }), named()] } } })],
    ];
    for (const [matches, p, options] of cases) {
      const codes = [];
      for (const action of [allow, deny]) {
        await serve([rbac({ rules: action({ p }) })], { tls: options?.as !== 'plaintext' });
        codes.push(await code(options));
      }
      const expected = [true, false].map(passes => (matches === passes ? OK : PERMISSION_DENIED));
      t.same(codes, expected, JSON.stringify([p, options]));
    }
  },
);

t.test('a call must pass every filter, and only the log says why it did not', async t => {
  const { serve, call, code, handled, logged } = await start(t);
  const noDeletes = policy(path({ exact: DELETE }));
  await serve([
    rbac({ rules: deny({ second: noDeletes, first: noDeletes }) }, { name: 'deny' }),
    rbac({ rules: allow({ web: policy(ANY, named({ suffix: '/web' })) }) }, { is_optional: true }),
  ]);
  t.equal(await code(), OK);
  for (const options of [{ path: DELETE }, { as: 'host' }, { as: 'anonymous' }]) {
    t.has(await call(options), { code: PERMISSION_DENIED, details: 'Access denied' });
  }
  t.same(handled, [GET]);
  t.same(logged(), [
    `xds-mesh: RBAC denied "${DELETE}" from "spiffe://shop/web", "spiffe://shop/alias" at 127.0.0.1: it matches the DENY policy "first"`,
    `xds-mesh: RBAC denied "${GET}" from "db.shop" at 127.0.0.1: no ALLOW policy matches it`,
    `xds-mesh: RBAC denied "${GET}" from a caller with no certificate at 127.0.0.1: no ALLOW policy matches it`,
  ]);
});

t.test('empty ALLOW rules deny, while LOG and shadow rules do not', async t => {
  const { serve, code, logged } = await start(t);
  const audit_logging_options = {
    audit_condition: 'ON_DENY',
    logger_configs: [{ is_optional: true }],
  };
  for (const config of [
    {},
    { rules: { ...deny({}), audit_logging_options } },
    { rules: { action: 'LOG' } },
    { shadow_rules: DENY_ALL.rules },
  ]) {
    await serve([rbac(config)]);
    t.equal(await code(), OK, JSON.stringify(config));
  }
  t.match(logged().join('\n'), /^xds-mesh: RBAC shadow rules would have denied .* policy "all"$/);
  await serve([rbac({ rules: {}, shadow_rules: allow({ all: policy() }) })]);
  t.equal(await code(), PERMISSION_DENIED);
});

t.test('the most specific override replaces the rules', async t => {
  const { serve, code } = await start(t);
  const both = async () => [await code(), await code({ path: DELETE })];
  await serve([rbac(DENY_ALL)], { routes: { [GET]: perRoute() } });
  t.same(await both(), [OK, PERMISSION_DENIED]);
  await serve([rbac({})], {
    host: perRoute(DENY_ALL),
    routes: { [DELETE]: perRoute({ rules: deny({}) }) },
  });
  t.same(await both(), [PERMISSION_DENIED, OK]);
  await serve([rbac({})], {
    routes: { [GET]: { rbac: wrapped({ is_optional: true, config: perRoute(DENY_ALL).rbac }) } },
  });
  t.same(await both(), [PERMISSION_DENIED, OK]);
});

t.test('rules that cannot be honoured are rejected, and the last good ones stay', async t => {
  const { serve, push, code } = await start(t);
  const only = p => ({ rules: allow({ p }) });
  const nested = depth => (depth ? { not_rule: nested(depth - 1) } : ANY);
  const struct = value => ({
    name: 'rbac',
    typed_config: typed('xds.type.v3.TypedStruct', { type_url: TYPE, value }),
  });
  await serve([rbac(only(policy(nested(31))))]);
  await serve([struct(DENY_ALL)]);
  t.equal(await code(), PERMISSION_DENIED);

  const rejects = async (pattern, ...args) =>
    t.match((await push(...args)).errorDetail?.message, pattern);
  for (const [pattern, config] of [
    [/policies\["p"\].condition is not supported/, only({ ...policy(), condition: {} })],
    [/checked_condition is not supported/, only({ ...policy(), checked_condition: {} })],
    [/\.matcher.matcher_list.matchers needs at least one/, { matcher: { matcher_list: {} } }],
    [/shadow_matcher.on_no_match needs an `action`/, { shadow_matcher: { on_no_match: {} } }],
    [/uri_template.typed_config is required/, only(policy({ not_rule: { uri_template: {} } }))],
    [/is not a valid template/, only(policy(configs.template('/a/{b')))],
    [/rules.action is unknown \(3\)/, { rules: { action: 3 } }],
    [
      /logger_configs\[0\] is not supported/,
      { rules: { audit_logging_options: { logger_configs: [{}] } } },
    ],
    [/header.name is "GRPC-Timeout"/, only(policy({ not_rule: header('GRPC-Timeout', '1S') }))],
    [
      /shadow_rules.*header.name is ":scheme"/,
      { shadow_rules: deny({ p: policy(ANY, header(':scheme', 'http')) }) },
    ],
    [/permissions\[0\] has no rule/, only(policy({}))],
    [/principals needs at least one/, only(policy(ANY, []))],
    [/and_rules.rules needs at least one/, only(policy({ and_rules: {} }))],
    [/any must be true/, only(policy({ any: false }))],
    [/url_path.path is required/, only(policy({ url_path: {} }))],
    [/principal_name needs one of/, only(policy(ANY, named({})))],
    [/"10.0.0.0\/33", not an IP range/, only(policy({ destination_ip: cidr('10.0.0.0', 33) }))],
    [/"shop\/0", not an IP range/, only(policy(ANY, { remote_ip: cidr('shop') }))],
    [/above 65535/, only(policy({ destination_port: 65536 }))],
    [/not a range of ports/, only(policy({ destination_port_range: { start: 80, end: 80 } }))],
    [/nested over 32 rules deep/, only(policy(nested(32)))],
  ]) {
    await rejects(pattern, [rbac(config, { is_optional: true })]);
  }
  await rejects(/rulez is not a known field/, [struct({ rulez: {} })]);
  await rejects(/action is not valid/, [struct({ rules: { action: 'DENIED' } })]);
  await rejects(/condition is not supported/, [
    struct(only({ ...policy(), condition: { id: 1 } })),
  ]);
  await rejects(/name is not a known field/, [
    struct(only(policy(ANY, { authenticated: { name: 'a' } }))),
  ]);
  await rejects(/rbac.matcher.matcher_tree.input is required/, [rbac({})], {
    host: perRoute({ matcher: { matcher_tree: {} } }),
  });
  await rejects(/needs .*RBACPerRoute/, [rbac({})], { host: { rbac: rbac({}).typed_config } });
  await rejects(/StatefulSession.*not supported on a server/, [
    { name: 'session', typed_config: typed(SESSION) },
  ]);
  t.equal(await code(), PERMISSION_DENIED);
});

t.test('an optional filter that would come by ECDS is waited for, not skipped', async t => {
  const { push, code, controlPlane } = await start(t);
  const config_discovery = { config_source: { ads: {} }, type_urls: [TYPE] };
  await push([{ name: 'rbac', config_discovery, is_optional: true }]);
  await until(() => controlPlane.subscriptions(ExtensionConfigType).includes('rbac'));
  await controlPlane.push({ '@type': ExtensionConfigType.typeUrl, ...rbac(DENY_ALL) });
  t.equal(await code(), PERMISSION_DENIED);
});

t.test('`skipFilters` does not open a server', async t => {
  for (const type of [TYPE, `${TYPE}PerRoute`]) {
    const { push } = await start(t, { skipFilters: [type] });
    t.match((await push([rbac(DENY_ALL)])).errorDetail?.message, /cannot waive on a server/);
  }
});

t.test('a client goes without RBAC only where that was asked for', async t => {
  const optional = rbac(DENY_ALL, { is_optional: true });
  const answer = async (filter, options) => {
    const { controlPlane, dial } = await startMesh(t, options);
    dial('orders').channel.getConnectivityState(true);
    await controlPlane.waitForSubscription(ListenerType, 'orders');
    return (await controlPlane.push(listenerWith(filter))).errorDetail?.message ?? 'accepted';
  };
  t.equal(await answer(optional), 'accepted');
  t.equal(await answer(optional, { profile: 'envoy', skipFilters: [TYPE] }), 'accepted');

  for (const [profile, filter] of [
    ['envoy', optional],
    ['grpc', rbac(DENY_ALL)],
  ]) {
    const { controlPlane, client } = await startMesh(t, { profile });
    const [, ...rest] = service('orders', [await startBackend(t, 'blue')]);
    await controlPlane.push([listenerWith(filter), ...rest]);
    t.match(
      (await client.failure('orders')).details,
      /only a server or a gateway runs.*skipFilters/,
    );
  }
});
