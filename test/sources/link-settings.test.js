// What a bootstrap says about its connection to a management server is applied, or refused.
const { once } = require('node:events');
const fs = require('node:fs');
const http2 = require('node:http2');
const net = require('node:net');
const t = require('tap');
const { ClusterType, XdsClient } = require('xds-mesh');
const { ControlPlane, ManualClock, cluster } = require('xds-mesh/testing');
const { createAuthority } = require('../support/certificates');
const { testBothVariants } = require('../support/mesh');
const { adsBootstrap } = require('../support/proxy');
const { scratch } = require('../support/scratch');
const { Recorder, until } = require('../support/scripted-client');

const typed = (name, fields) => ({ '@type': `type.googleapis.com/envoy.${name}`, ...fields });
const filter = (name, fields) => ({
  name: 'filter',
  typed_config: typed(`extensions.filters.http.${name}`, fields),
});
const httpOptions = fields => ({
  typed_extension_protocol_options: {
    'envoy.extensions.upstreams.http.v3.HttpProtocolOptions': typed(
      'extensions.upstreams.http.v3.HttpProtocolOptions',
      { explicit_http_config: { http2_protocol_options: {} }, ...fields },
    ),
  },
});
const fileToken = filename => ({
  credentials_factory_name: 'envoy.grpc_credentials.file_based_metadata',
  call_credentials: [
    {
      from_plugin: {
        typed_config: typed('config.grpc_credential.v3.FileBasedMetadataConfig', {
          secret_data: { filename },
          header_prefix: 'Bearer ',
        }),
      },
    },
  ],
});

function bootstrapFor(address, { root, ads, service, cluster } = {}) {
  const bootstrap = { ...adsBootstrap({ address }, ads?.api_type ?? 'GRPC'), ...root };
  Object.assign(
    bootstrap.dynamic_resources.ads_config,
    ads,
    service && { grpc_services: [service] },
  );
  Object.assign(bootstrap.static_resources.clusters[0], cluster);
  return bootstrap;
}

function connect(t, address, settings) {
  const clock = new ManualClock();
  const bootstrap = bootstrapFor(address, settings);
  const xds = new XdsClient({ bootstrap, clock, logger: { warn() {} } });
  t.teardown(() => xds.close());
  return { clock, xds, watcher: new Recorder(xds.watch(ClusterType, 'a')) };
}

/** An HTTP/2 server that records what reaches it, and answers nothing. */
async function listen(t, identity) {
  const server = identity ? http2.createSecureServer(identity) : http2.createServer();
  const seen = { pings: 0, streams: [] };
  server
    .on('session', session => {
      session.on('ping', () => seen.pings++).on('error', () => {});
      t.teardown(() => session.destroy());
    })
    .on('stream', (stream, headers) =>
      seen.streams.push({ stream: stream.on('error', () => {}), headers }),
    );
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close());
  return Object.assign(seen, { address: `127.0.0.1:${server.address().port}` });
}

testBothVariants(t, 'the node is left out only if the bootstrap says so', async (t, api_type) => {
  for (const firstOnly of [false, true]) {
    const controlPlane = await ControlPlane.start();
    t.teardown(() => controlPlane.close());
    await controlPlane.push(cluster('a'));
    const ads = { api_type, set_node_on_first_message_only: firstOnly };
    connect(t, controlPlane.address, { ads });
    await until(() => controlPlane.requests.length >= 3);
    const named = controlPlane.requests.filter(({ node }) => node?.id);
    t.equal(named.length, firstOnly ? 1 : controlPlane.requests.length);
  }
});

t.test("a cluster's keepalives, and a target's, are sent", async t => {
  const { setKeepAlive } = net.Socket.prototype;
  const delays = [];
  net.Socket.prototype.setKeepAlive = function (enable, delayMs, ...rest) {
    delays.push(delayMs);
    return setKeepAlive.call(this, enable, delayMs, ...rest);
  };
  t.teardown(() => (net.Socket.prototype.setKeepAlive = setKeepAlive));
  const [first, second] = [await listen(t), await listen(t)];
  connect(t, first.address, {
    cluster: {
      http2_protocol_options: { connection_keepalive: { interval: '0.01s', timeout: '10s' } },
      upstream_connection_options: { tcp_keepalive: { keepalive_time: 7 } },
    },
  });
  const args = { 'grpc.keepalive_time_ms': { int_value: 10 } };
  connect(t, second.address, {
    service: { google_grpc: { target_uri: second.address, channel_args: { args } } },
  });
  await until(() => first.pings > 1 && second.pings > 1);
  t.ok(delays.includes(7000));
});

t.test('a management server may be a DnsCluster', async t => {
  const server = await listen(t);
  const typed_config = typed('extensions.clusters.dns.v3.DnsCluster');
  connect(t, server.address, {
    cluster: { type: undefined, cluster_type: { name: 'dns', typed_config } },
  });
  t.ok(await until(() => server.streams[0]));
});

t.test('max_receive_message_length limits a response', async t => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  await controlPlane.push(cluster('a'));
  const service = { envoy_grpc: { cluster_name: 'xds', max_receive_message_length: 50 } };
  const { watcher } = connect(t, controlPlane.address, { service });
  t.strictSame(await watcher.next(), ['STREAM_FAILED']);
  t.match(watcher.errors[0].message, /vs 50.*max_receive_message_length/);
});

const ca = createAuthority();
for (const [title, identity, settingsFor] of [
  [
    'file-based call credentials',
    ca.issue({ dns: ['localhost'] }),
    (token, address) => ({
      service: {
        google_grpc: {
          target_uri: address.replace('127.0.0.1', 'localhost'),
          channel_credentials: { ssl_credentials: { root_certs: { inline_string: ca.cert } } },
          ...fileToken(token),
        },
      },
    }),
  ],
  [
    'a credential_injector',
    undefined,
    token => {
      const secret = { name: 'token', generic_secret: { secret: { filename: token } } };
      const path = `${token}.json`;
      fs.writeFileSync(path, JSON.stringify({ resources: [secret] }));
      const typed_config = typed('extensions.http.injected_credentials.generic.v3.Generic', {
        credential: { name: 'token', sds_config: { path_config_source: { path } } },
        header_value_prefix: 'Bearer ',
      });
      const http_filters = [
        filter('credential_injector.v3.CredentialInjector', { credential: { typed_config } }),
        filter('upstream_codec.v3.UpstreamCodec'),
      ];
      return { cluster: httpOptions({ http_filters }) };
    },
  ],
]) {
  t.test(`the token of ${title} is read for each stream, and never shown`, async t => {
    const server = await listen(t, identity);
    const token = scratch(t)('token', 'first-token\n');
    const { clock, xds, watcher } = connect(t, server.address, settingsFor(token, server.address));
    const refuse = async index => {
      const { stream, headers } = await until(() => server.streams[index]);
      const message = `no ${headers.authorization}`;
      stream.respond({ 'grpc-status': 16, 'grpc-message': message }, { endStream: true });
      await until(() => xds.dump().servers[0].state === 'waiting');
      return headers.authorization;
    };
    t.equal(await refuse(0), 'Bearer first-token');
    fs.writeFileSync(token, 'second-token');
    clock.advance(1000);
    t.equal(await refuse(1), 'Bearer second-token');
    fs.rmSync(token);
    clock.advance(2000);
    await until(() => watcher.errors.some(({ message }) => /does not exist/.test(message)));
    fs.writeFileSync(token, 'third-token', 'utf16le');
    await until(
      () => clock.advance(1000) ?? /UTF-16, save it as UTF-8/.test(watcher.errors.at(-1)),
    );
    t.equal(server.streams.length, 2, 'no stream goes without it');
    t.notMatch(watcher.errors.join(), /-token/);
  });
}

t.test('a setting that matters and cannot be applied is refused by name', async t => {
  const target = fields => ({ service: { google_grpc: { target_uri: 'localhost:1', ...fields } } });
  const source_address = { address: '127.0.0.2', port_value: 0 };
  const resolvers = [{ socket_address: { address: '127.0.0.1', port_value: 53 } }];
  const override = { 'grpc.ssl_target_name_override': { string_value: 'a' } };
  for (const [name, settings] of Object.entries({
    config_validators: { ads: { config_validators: [{ name: 'a' }] } },
    ssl_target_name_override: target({ channel_args: { args: override } }),
    'call_credentials would be sent in plaintext': target(fileToken('token')),
    'http_filters[0]': { cluster: httpOptions({ http_filters: [filter('lua.v3.Lua')] }) },
    upstream_bind_config: { cluster: { upstream_bind_config: { source_address } } },
    'cluster_manager.upstream_bind_config': {
      root: { cluster_manager: { upstream_bind_config: { source_address } } },
    },
    'typed_config.resolvers': {
      root: { typed_dns_resolver_config: { typed_config: { resolvers } } },
    },
    'DNS resolvers': { cluster: { type: 'STRICT_DNS', dns_resolvers: resolvers } },
    header_prefix: { root: { header_prefix: 'x-acme' } },
    disk_layer: { root: { layered_runtime: { layers: [{ name: 'a', disk_layer: {} }] } } },
    default_config_source: { root: { default_config_source: { ads: {} } } },
  })) {
    const bootstrap = bootstrapFor('127.0.0.1:1', settings);
    t.throws(
      () => new XdsClient({ bootstrap }),
      { code: 'BOOTSTRAP_INVALID', message: name },
      name,
    );
  }
});

t.test('a server that is not trusted cannot have a file sent to an allowed target', async t => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const allowed_grpc_services = { 'localhost:1': { channel_creds: [{ type: 'tls' }] } };
  const bootstrap = { ...controlPlane.bootstrap(), allowed_grpc_services };
  const xds = new XdsClient({ bootstrap, logger: { warn() {} } });
  t.teardown(() => xds.close());
  const google_grpc = {
    target_uri: 'localhost:1',
    channel_credentials: { ssl_credentials: {} },
    ...fileToken(scratch(t)('token', 'ours')),
  };
  const api_config_source = { api_type: 'GRPC', grpc_services: [{ google_grpc }] };
  await controlPlane.push(
    cluster('a', { eds_cluster_config: { eds_config: { api_config_source } } }),
  );
  const watcher = new Recorder(xds.watch(ClusterType, 'a'));
  await watcher.next();
  t.match(watcher.errors[0]?.message, /call_credentials names a file/);
});
