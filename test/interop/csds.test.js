'use strict';

const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, SecretType } = require('xds-mesh');
const { cluster, endpoints, routes, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const envoy = require('../support/envoy');
const { NODE_ID } = require('./support/control-plane');
const { GoTool } = require('./support/go');
const { startGoEnvoyMesh, startGoMesh } = require('./support/mesh');

const TLS = 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3';

/** Serves grpc-js's admin services, and returns a way to ask them from Go. */
async function startStatusClient(t) {
  const server = new grpc.Server();
  grpc.addAdminServicesToServer(server);
  t.teardown(() => server.forceShutdown());
  const bind = promisify(server.bindAsync.bind(server));
  const port = await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure());
  const go = new GoTool('status-client');
  t.teardown(() => go.close());
  return (command, request) => go.send(command, { port, request });
}

const entriesOf = ({ message }) => message.config.flatMap(each => each.generic_xds_configs ?? []);
const labelOf = ({ type_url: url, name }) => `${url.split('.').pop()} ${name}`;

t.test('a Go client reads back the resources that go-control-plane sent', async t => {
  const { controlPlane, dial } = await startGoMesh(t);
  const ask = await startStatusClient(t);
  const resources = service('orders', [await startBackend(t, 'blue')]);
  const version = await controlPlane.setSnapshot([resources]);
  await dial('orders').whoAnswers();

  const fetched = await ask('fetch');

  t.same(fetched.problems, []);
  t.has(fetched.message.config, [{ client_scope: 'xds:///orders', node: { id: NODE_ID } }]);
  const entries = entriesOf(fetched);
  t.equal(entries.length, 4);
  for (const sent of resources) {
    const entry = entries.find(each => each.type_url === sent['@type']);
    t.has(entry, { name: 'orders', version_info: version, client_status: 'ACKED' });
    t.ok(Math.abs(Date.parse(entry.last_updated) - Date.now()) < 600_000);
    const [theirs, ours] = await Promise.all(
      [sent, entry.xds_config].map(resource => controlPlane.encode({ resources: [resource] })),
    );
    t.same(ours, theirs, labelOf(entry));
  }
  const streamed = await ask('stream');
  t.same(
    streamed.map(each => entriesOf(each).map(labelOf)),
    Array(2).fill(entries.map(labelOf)),
  );
  await t.rejects(ask('fetch', { node_matchers: [{}] }), /InvalidArgument/);
});

t.test('a rejected update is shown beside the resource that stays in use', async t => {
  const { controlPlane, dial } = await startGoMesh(t);
  const ask = await startStatusClient(t);
  const blue = await startBackend(t, 'blue');
  const good = await controlPlane.setSnapshot([service('orders', [blue])]);
  await dial('orders').whoAnswers();
  const bad = await controlPlane.setSnapshot([service('orders', [blue, blue])]);
  await until(() => controlPlane.nacks.length > 0);

  const fetched = await ask('fetch');

  t.same(fetched.problems, []);
  const rejected = entriesOf(fetched).find(each => each.client_status === 'NACKED');
  t.match(rejected, {
    version_info: good,
    error_state: { version_info: bad, details: /lb_endpoints\[1\]/ },
  });
  t.equal(rejected.xds_config.endpoints[0].lb_endpoints.length, 1);
});

t.test('no inlined key or token comes out, and what is left is still valid', async t => {
  const authority = createAuthority();
  const identities = [1, 2, 3].map(() => authority.issue());
  const certificate = ({ cert, key }, asBytes) => ({
    certificate_chain: { inline_string: cert },
    private_key: asBytes
      ? { inline_bytes: Buffer.from(key).toString('base64') }
      : { inline_string: key },
  });
  const socket = (type, tls_certificate) => ({
    name: 'tls',
    typed_config: {
      '@type': `${TLS}.${type}`,
      common_tls_context: {
        tls_certificates: [tls_certificate],
        validation_context: { trusted_ca: { inline_string: authority.cert } },
      },
    },
  });
  const listener = envoy.socketListener('orders');
  const chain = {
    ...listener.filter_chains[0],
    transport_socket: socket('DownstreamTlsContext', certificate(identities[0])),
  };
  const initial_metadata = [{ key: 'authorization', value: 'token-of-a-source' }];
  const grpc_services = [{ envoy_grpc: { cluster_name: 'xds' }, initial_metadata }];
  const request_headers_to_add = [{ header: { key: 'x-key', value: 'token-of-a-route' } }];
  const { xds, dial } = await startGoEnvoyMesh(t, {
    resources: [
      listener,
      { ...listener, name: 'inbound', filter_chains: [chain] },
      routes('orders', 'orders', { virtualHost: { request_headers_to_add } }),
      cluster('orders', {
        eds_cluster_config: {
          eds_config: { api_config_source: { api_type: 'GRPC', grpc_services } },
        },
      }),
      endpoints('orders', [await startBackend(t, 'blue')]),
      envoy.staticCluster('secure', [], {
        transport_socket: socket('UpstreamTlsContext', certificate(identities[1], true)),
      }),
      { '@type': `${TLS}.Secret`, name: 'identity', tls_certificate: certificate(identities[2]) },
    ],
  });
  const ask = await startStatusClient(t);
  await dial('orders').whoAnswers();
  for (const [type, name] of [
    [ClusterType, 'secure'],
    [SecretType, 'identity'],
  ]) {
    await new Promise((resolve, reject) =>
      xds.watch(type, name).on('update', resolve).on('error', reject),
    );
  }

  const fetched = await ask('fetch');

  t.same(fetched.problems, []);
  const shown = new Map(
    entriesOf(fetched).map(each => [labelOf(each), JSON.stringify(each.xds_config)]),
  );
  t.match(shown.get('Listener inbound'), 'DownstreamTlsContext');
  t.match(shown.get('Cluster secure'), 'UpstreamTlsContext');
  t.match(shown.get('Cluster orders'), 'api_config_source');
  t.match(shown.get('RouteConfiguration orders'), 'x-key');
  t.ok(shown.has('Secret identity'));
  const bytes = Buffer.from(fetched.bytes, 'base64');
  // The second line of a PEM key is past the header that all keys of its kind share.
  const secrets = [
    ...identities.map(({ key }) => key.split('\n')[2]),
    'token-of-a-source',
    'token-of-a-route',
  ];
  t.same(
    secrets.filter(secret => bytes.includes(secret)),
    [],
  );
});
