const { execFile } = require('node:child_process');
const fs = require('node:fs');
const net = require('node:net');
const path = require('node:path');
const t = require('tap');
const { bin } = require('xds-mesh/package.json');
const {
  cluster,
  endpoints,
  listener,
  route,
  routes,
  serverListener,
  serverRoutes,
  service,
} = require('xds-mesh/testing');
const YAML = require('yaml');
const { encodeJson } = require('../../dist/wire/json');
const { scratch } = require('../support/scratch');
const sidecar = require('../support/sidecar');

const root = path.join(__dirname, '../..');

function validate(cwd, ...args) {
  const options = { cwd, env: { ...process.env, NODE_OPTIONS: '' }, timeout: 25_000 };
  return new Promise(resolve => {
    execFile(
      process.execPath,
      [path.join(root, bin['xds-mesh']), 'validate', ...args],
      options,
      (error, stdout, stderr) =>
        resolve({
          code: error ? (error.signal ?? error.code) : 0,
          lines: stdout.split('\n').slice(0, -1),
          stdout,
          stderr,
        }),
    );
  });
}

/** Writes each document under its name, and validates them all. */
function check(t, files, ...options) {
  const at = scratch(t);
  for (const [name, content] of Object.entries(files)) {
    const isRaw = typeof content === 'string' || content instanceof Uint8Array;
    at(name, isRaw ? content : YAML.stringify(content));
  }
  return validate(at('.'), ...options, ...Object.keys(files));
}

const bare = ({ '@type': _type, ...fields }) => fields;
const LUA = 'type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua';
const ROUTER = 'type.googleapis.com/envoy.extensions.filters.http.router.v3.Router';
const withLua = listener('a', {
  connectionManager: {
    http_filters: [
      { name: 'lua', typed_config: { '@type': LUA, inline_code: '' } },
      { name: 'router', typed_config: { '@type': ROUTER } },
    ],
  },
});

t.test('good files pass, in every format', async t => {
  const resources = service('orders', ['127.0.0.1:1']);
  const binary = encodeJson('envoy.service.discovery.v3.DiscoveryResponse', { resources });
  t.match(
    await check(t, {
      'a.yaml': { resources },
      'a.json': JSON.stringify({ resources }),
      'a.pb': binary,
    }),
    {
      code: 0,
      stdout:
        /^a\.yaml: ok \(4 resources\)\na\.json: ok \(4 resources\)\na\.pb: ok \(4 resources\)\n$/,
    },
  );
});

t.test('every error is listed with its path, and the nearest name', async t => {
  const regex = { match: { safe_regex: { regex: '(' } } };
  const { code, lines } = await check(t, {
    'f.yaml': {
      resources: [
        cluster('a', {
          lb_policy: 'round_robbin',
          conect_timeout: '1s',
          dns_refresh_rate: '500ms',
        }),
        routes('r', [route('a', regex), route('a'), route('a', regex)]),
        endpoints('a', []),
        endpoints('a', []),
        { '@type': 'type.googleapis.com/envoy.api.v2.Cluster', name: 'old' },
        routes('s', [route('a', { match: { prefix: '/', only_on_tuesdays: true } })]),
        'text',
      ],
    },
  });
  t.equal(code, 1);
  t.match(lines, [
    /^f\.yaml: error: Cluster "a": resources\[0]\.lb_policy is "round_robbin".*did you mean ROUND_ROBIN\?$/,
    /resources\[0]\.conect_timeout is not a known field.*did you mean connect_timeout\?$/,
    /resources\[0]\.dns_refresh_rate must be a duration in seconds/,
    /resources\[1]\.virtual_hosts\[0]\.routes\[0]\.match\.safe_regex/,
    /resources\[1]\.virtual_hosts\[0]\.routes\[2]\.match\.safe_regex/,
    /resources\[3] has the same name as resources\[2]$/,
    /resources\[4] has type .* v2 API/,
    /resources\[5].*match\.only_on_tuesdays is not a known field/,
    /resources\[6] must be an object/,
    /^f\.yaml: 9 errors \(7 resources\)$/,
  ]);
});

t.test('skipped settings are listed once for each kind, and do not fail the file', async t => {
  const fields = { track_timeout_budgets: true, protocol_selection: 'use_configured_protocol' };
  const resources = [cluster('a', { ...fields, 'colour\x1b[2m': 1 }), cluster('b', fields)];
  const { code, lines } = await check(t, { 'f.yaml': { resources } });
  t.equal(code, 0);
  t.same(lines, [
    'f.yaml: skipped: resources[0].colour\\u001b[2m is not a known field',
    'f.yaml: skipped: resources[0].track_timeout_budgets (and 1 more like it)',
    'f.yaml: ok (2 resources, 2 settings skipped)',
  ]);
});

t.test('a setting that fails requests is named, at whatever level it is', async t => {
  const lacking = key => ({ request_headers_to_add: [{ header: { key, value: `%${key}%` } }] });
  const clusters = [{ name: 'a', weight: 1, ...lacking('CLUSTER') }];
  const resources = [
    routes('table', 'a', lacking('TABLE')),
    routes('host', 'a', { virtualHost: lacking('VHOST') }),
    routes('route', [route('a', lacking('ROUTE'))]),
    routes('cluster', [route('a', { route: { weighted_clusters: { clusters } } })]),
  ];
  const { lines } = await check(t, { 'f.yaml': { resources } }, '--profile', 'grpc');
  t.same(
    lines.flatMap(line => /warning: .*fail requests.*operator "(\w+)"/.exec(line)?.[1] ?? []),
    ['TABLE', 'VHOST', 'ROUTE', 'CLUSTER'],
  );
});

t.test("under Envoy's rules, each route that would be contained is an error", async t => {
  const list = [
    route('a', { action: { priority: 'HIGH' } }),
    route('a', { route: undefined, filter_action: {} }),
    route('a', { action: { metadata_match: {} } }),
  ];
  const files = { 'f.yaml': { resources: [routes('r', list)] } };
  const { code, lines } = await check(t, files, '--profile', 'envoy');
  t.equal(code, 1);
  t.same(
    lines.flatMap(line => /error: .*routes\[\d]\.(\S+) is not supported$/.exec(line)?.[1] ?? []),
    ['route.priority', 'filter_action', 'route.metadata_match'],
  );
});

t.test("a slip in an Envoy bootstrap's own fields gets the nearest name", async t => {
  const { stdout } = await check(t, {
    'inner.yaml': { dynamic_resources: { lds_confg: { path: 'lds.yaml' } } },
    'outer.yaml': { static_resourcs: {} },
  });
  t.match(stdout, /lds_confg.*did you mean lds_config[^]*static_resourcs.*mean static_resources/);
});

t.test('--skip-filter waives a filter, as skipFilters does', async t => {
  const files = { 'f.yaml': { resources: [withLua] } };
  t.match(await check(t, files), { code: 1, stdout: /http_filters\[0].*Lua.*\n.*: 1 error/ });
  t.match(await check(t, files, '--skip-filter', LUA), { code: 0 });
});

t.test('a file that cannot be read is named, and the rest are still checked', async t => {
  const at = scratch(t);
  at('cut.json', '{"resources": [');
  at('good.json', '{"resources": []}');
  const { code, stdout } = await validate(at('.'), 'none.yaml', '.', 'cut.json', 'good.json');
  t.equal(code, 1);
  t.match(
    stdout,
    /none\.yaml: error: the file does not exist[^]*is a directory[^]*line 1[^]*good\.json: ok/,
  );
});

t.test('bootstraps are checked whole, without a connection to their servers', async t => {
  let connections = 0;
  const server = net.createServer(socket => socket.destroy(void connections++));
  await new Promise(resolve => server.listen(0, '127.0.0.1', resolve));
  t.teardown(() => server.close());
  const address = `127.0.0.1:${server.address().port}`;
  const fixed = name => ({
    name,
    type: 'static',
    load_assignment: bare(endpoints(name, [address])),
  });
  const tls = {
    name: 'tls',
    typed_config: {
      '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext',
      common_tls_context: { validation_context: { trusted_ca: { filename: 'ca.pem' } } },
    },
  };
  const xdsServer = { server_uri: address, channel_creds: [{ type: 'insecure' }] };
  const { lines } = await check(t, {
    'grpc.yaml': { xds_servers: [{ ...xdsServer, server_featurs: [] }] },
    'slip.yaml': { xds_server: [xdsServer] },
    'ads.yaml': {
      admin: {},
      dynamic_resources: {
        ads_config: { api_type: 'grpc', grpc_services: [{ envoy_grpc: { cluster_name: 'xds' } }] },
        cds_config: { ads: {} },
      },
      static_resources: { clusters: [{ ...fixed('xds'), transport_socket: tls }] },
    },
    'static.yaml': {
      static_resources: {
        listeners: [bare(listener('a', { routes: routes('a', 'ordrs') }))],
        clusters: [fixed('orders'), { ...fixed('b'), type: 'statik' }],
      },
    },
  });
  t.match(
    lines.filter(line => !/^ads.*(skipped|warning):/.test(line)),
    [
      /^grpc.yaml: skipped: xds_servers\[0]\.server_featurs .*did you mean server_features\?$/,
      /^grpc.yaml: ok \(gRPC bootstrap/,
      /^slip.yaml: skipped: xds_server .*did you mean xds_servers\?$/,
      /^slip.yaml: error: xds_servers must list/,
      /^slip.yaml: 1 error/,
      /^ads.yaml: ok \(Envoy bootstrap/,
      /^static.yaml: error: Cluster "b": static_resources\.clusters\[1]\.type .*did you mean STATIC\?$/,
      /^static.yaml: error: static_resources\.listeners\[0] routes to "ordrs".*did you mean "orders"\?$/,
      /^static.yaml: 2 errors/,
    ],
  );
  t.equal(connections, 0);
});

t.test("the manual's examples print what it says", async t => {
  const manual = fs
    .readFileSync(path.join(root, 'docs/troubleshooting.md'), 'utf8')
    .replaceAll('\r', '');
  const [, yaml] = /```yaml\n(.*?)```/s.exec(manual);
  const [, output] = /```text\n(clusters.yaml.*?)```/s.exec(manual);
  t.equal((await check(t, { 'clusters.yaml': yaml })).stdout, output);
  t.match(await validate(path.join(root, 'examples/no-server'), 'bootstrap.yaml', 'mesh.yaml'), {
    code: 0,
  });
  t.match(await validate(root, '--help'), { code: 0, stdout: '$ xds-mesh validate envoy.yaml' });
  t.match(await validate(root), { code: 2, stderr: 'missing required argument' });
});

t.test('--json gives the findings of all files as one document', async t => {
  const files = {
    'good.yaml': { resources: [cluster('a', { track_timeout_budgets: true })] },
    'bad.yaml': { resources: [cluster('b', { conect_timeout: '1s' })] },
  };
  const { code, stdout } = await check(t, files, '--json');
  t.equal(code, 1);
  t.match(JSON.parse(stdout), {
    ok: false,
    files: [
      { file: 'good.yaml', ok: true, skipped: ['resources[0].track_timeout_budgets'] },
      { file: 'bad.yaml', ok: false, errors: [/did you mean connect_timeout/] },
    ],
  });
});

/** Validates each Listener as a file of its own, and gives what was said of each. */
async function findings(t, listeners, ...options) {
  const files = listeners.map((each, i) => [`${i}.yaml`, { resources: [each] }]);
  const { stdout } = await check(t, Object.fromEntries(files), '--json', ...options);
  return JSON.parse(stdout).files.map(({ errors, warnings, skipped }) =>
    [
      ...errors.map(text => `error: ${text}`),
      ...warnings.map(text => `warning: ${text}`),
      ...skipped.map(text => `skipped: ${text}`),
    ].join('\n'),
  );
}

t.test("a gRPC server's Listener is read as that server would, with no bootstrap", async t => {
  const provider = { instance_name: 'default' };
  const withTls = (more, fields) =>
    serverListener('0.0.0.0:80', {
      tls: {
        require_client_certificate: true,
        common_tls_context: { tls_certificate_provider_instance: provider, ...more },
      },
      ...fields,
    });
  const trust = { validation_context: { ca_certificate_provider_instance: provider } };
  const inspects = withTls(trust, { listener_filters: [sidecar.tlsInspector()] });
  const forwards = serverListener('0.0.0.0:80', { routes: routes('a', [route('a')]) });
  t.match(
    await findings(t, [
      withTls(trust),
      serverRoutes('in'),
      withTls({}),
      withTls({}, { name: 'any name' }),
      inspects,
      withTls({ ...trust, alpn_protocols: ['http/1.1'] }),
      forwards,
    ]),
    [
      /^$/,
      /^$/,
      /^error: .*require_client_certificate needs a validation context$/,
      /^error: .*require_client_certificate/,
      /^error: .*listener_filters is not allowed/,
      /^warning: .*a gRPC server closes, since filter_chains\[0\] lacks "h2"/,
      /^warning: .*a route of filter_chains\[0\] lacks non_forwarding_action$/,
    ],
  );
  t.same(await findings(t, [inspects], '--profile', 'envoy'), ['']);
  const unusual = withTls({}, { name: 'in/0.0.0.0:80', routes: 'in' });
  t.match(await findings(t, [unusual], '--server-template', 'in/%s'), [/^error: .*require_client/]);
});

t.test(
  "a sidecar's Listener is not taken for a target, and each chain's fault is named",
  async t => {
    const { allowing, downstreamTls, inboundListener, manager, named, networkRbac } = sidecar;
    const guard = networkRbac(allowing({ any: true }));
    const chains = last => [
      {
        filter_chain_match: { transport_protocol: 'tls' },
        transport_socket: downstreamTls(),
        filters: [guard, manager()],
      },
      { filters: [guard, last] },
    ];
    const inbound = (last, fields) =>
      inboundListener('in', 80, {
        listener_filters: [sidecar.tlsInspector()],
        filter_chains: chains(last),
        ...fields,
      });
    const redis = named('redis', 'filters.network.redis_proxy.v3.RedisProxy');
    t.match(
      await findings(t, [
        inbound(sidecar.tcpProxy()),
        inbound(redis),
        inbound(redis, { traffic_direction: undefined }),
      ]),
      [
        /^$/,
        /^error: .*filter_chains\[1\].filters\[1\].*RedisProxy.*not supported/,
        /filter_chains\[1\].filters\[1\].*RedisProxy.*not supported/,
      ],
    );
  },
);
