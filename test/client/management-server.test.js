'use strict';

const { once } = require('node:events');
const https = require('node:https');
const { inspect } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, XdsClient } = require('xds-mesh');
const { service } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { startMesh } = require('../support/mesh');
const { scratch, setEnv } = require('../support/scratch');

const TLS = 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext';
const METHODS = [
  '/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources',
  '/envoy.service.endpoint.v3.EndpointDiscoveryService/StreamEndpoints',
];
const SPIFFE = 'spiffe://example.org/xds';
const ca = createAuthority();
const serverIdentity = ca.issue({ dns: ['*.xds.test', 'localhost'], uri: [SPIFFE] });
const clientIdentity = ca.issue({ commonName: 'our-node' });
const inline = text => ({ inline_string: text });
const trusting = more => ({ validation_context: { trusted_ca: inline(ca.cert), ...more } });
const san = (type, exact) => ({
  match_typed_subject_alt_names: [{ san_type: type, matcher: { exact } }],
});

/** A server that only records its streams, and hands each to `onStream`. */
async function listen(t, { identity, mutual = false, path, onStream } = {}) {
  const server = new grpc.Server();
  const calls = [];
  const same = bytes => bytes;
  const open = call => {
    calls.push(call.on('error', () => {}));
    onStream?.(call);
  };
  for (const method of METHODS) server.register(method, open, same, same, 'bidi');
  const pair = identity && {
    cert_chain: Buffer.from(identity.cert),
    private_key: Buffer.from(identity.key),
  };
  const credentials = pair
    ? grpc.ServerCredentials.createSsl(Buffer.from(ca.cert), [pair], mutual)
    : grpc.ServerCredentials.createInsecure();
  const port = await new Promise((resolve, reject) =>
    server.bindAsync(path ? `unix:${path}` : '127.0.0.1:0', credentials, (error, bound) =>
      error ? reject(error) : resolve(bound),
    ),
  );
  t.teardown(() => server.forceShutdown());
  const address = path ? { pipe: { path } } : socket(port);
  return { port, address, calls, stream: (index = 0) => until(() => calls[index]) };
}

const socket = (port, address = '127.0.0.1') => ({ socket_address: { address, port_value: port } });

function bootstrapFor(addresses, { cluster, tls, service, secrets, cds = { ads: {} } } = {}) {
  const grpcService = {
    ...(!service?.google_grpc && { envoy_grpc: { cluster_name: 'xds' } }),
    ...service,
  };
  const endpoints = [{ lb_endpoints: addresses.map(address => ({ endpoint: { address } })) }];
  return {
    node: { id: 'test' },
    dynamic_resources: {
      ...(cds.ads && { ads_config: { api_type: 'GRPC', grpc_services: [grpcService] } }),
      cds_config: cds,
    },
    static_resources: {
      secrets,
      clusters: [
        {
          name: 'xds',
          load_assignment: { cluster_name: 'xds', endpoints },
          ...(tls && { transport_socket: { name: 'tls', typed_config: { '@type': TLS, ...tls } } }),
          ...cluster,
        },
      ],
    },
  };
}

function connect(t, addresses, options) {
  const warnings = [];
  const errors = [];
  const xds = new XdsClient({
    bootstrap: bootstrapFor(addresses, options),
    logger: { warn: message => warnings.push(message) },
  });
  t.teardown(() => xds.close());
  xds.watch(ClusterType, 'orders').on('error', error => errors.push(error));
  return {
    failure: async () => (await until(() => errors[0])).message,
    everythingShown: () => inspect([xds, xds.dump(), warnings, errors], { depth: 30 }),
  };
}

t.test('the management server is reached by address, by name or through a pipe', async t => {
  const tcp = await listen(t);
  connect(t, [tcp.address]);
  t.equal((await tcp.stream()).getHost(), 'xds', "the authority is the cluster's name");

  for (const type of ['STRICT_DNS', 'logical_dns']) {
    const named = await listen(t);
    connect(t, [socket(named.port, 'localhost')], {
      cluster: { type, dns_lookup_family: 'V4_ONLY' },
      service: { envoy_grpc: { cluster_name: 'xds', authority: 'control.test:15010' } },
    });
    t.equal((await named.stream()).getHost(), 'control.test:15010', type);
  }

  const pipe = await listen(t, { path: scratch(t)('xds.sock') });
  connect(t, [pipe.address]);
  t.ok(await pipe.stream());
});

t.test('an endpoint that is down, or that fails its stream, gives way to the next', async t => {
  const failing = await listen(t, {
    onStream: call => call.emit('error', { code: grpc.status.UNAVAILABLE, details: 'draining' }),
  });
  const good = await listen(t);
  connect(t, [failing.address, { pipe: { path: scratch(t)('absent.sock') } }, good.address]);
  await good.stream();
  t.equal(failing.calls.length, 1, 'the failing endpoint is tried once');
});

t.test('initial_metadata goes on every stream, and is never shown', async t => {
  const server = await listen(t, {
    onStream: call => {
      const details = `no entry for ${call.metadata.get('x-api-key')}`;
      call.emit('error', { code: grpc.status.UNAUTHENTICATED, details });
    },
  });
  const metadata = [
    { key: 'X-Api-Key', value: 'open-sesame ' },
    { key: 'x-zone', value: 'a' },
    { key: 'x-zone', value: 'b' },
    { key: 'x-tag-bin', value: 'tag' },
  ];
  const client = connect(t, [server.address], { service: { initial_metadata: metadata } });
  t.match(await client.failure(), 'no entry for [token]');
  for (const call of [await server.stream(0), await server.stream(1)]) {
    const sent = call.metadata.getMap();
    t.strictSame(
      [sent['x-api-key'], sent['x-zone'], `${sent['x-tag-bin']}`],
      ['open-sesame', 'a,b', 'tag'],
    );
  }
  t.notMatch(client.everythingShown(), 'open-sesame');
});

t.test('mutual TLS takes its material from files, inline text or static secrets', async t => {
  const file = scratch(t);
  const asSaved = text => `\ufeff${text.replaceAll('\n', '\r\n')}`;
  setEnv(t, { TEST_XDS_KEY: clientIdentity.key });
  const certificate = {
    certificate_chain: inline(clientIdentity.cert),
    private_key: inline(clientIdentity.key),
  };
  const cases = {
    inline: { tls_certificates: [certificate], ...trusting(san('URI', SPIFFE)) },
    files: {
      tls_certificates: [
        {
          certificate_chain: { filename: file('chain.pem', asSaved(clientIdentity.cert)) },
          private_key: { environment_variable: 'TEST_XDS_KEY' },
        },
      ],
      ...trusting({
        trusted_ca: { filename: file('ca.pem', asSaved(ca.cert)) },
        match_subject_alt_names: [{ exact: 'other' }, { exact: 'east.xds.test' }],
      }),
    },
    secrets: {
      tls_certificate_sds_secret_configs: [{ name: 'own' }],
      combined_validation_context: {
        default_validation_context: san('DNS', 'localhost'),
        validation_context_sds_secret_config: { name: 'roots' },
      },
    },
  };
  const secrets = [
    { name: 'own', tls_certificate: certificate },
    { name: 'roots', validation_context: { trusted_ca: { inline_bytes: btoa(ca.cert) } } },
  ];
  for (const [name, common] of Object.entries(cases)) {
    const server = await listen(t, { identity: serverIdentity, mutual: true });
    const client = connect(t, [server.address], { tls: { common_tls_context: common }, secrets });
    const { sslPeerCertificate } = (await server.stream()).getAuthContext();
    t.equal(sslPeerCertificate.subject.CN, 'our-node', name);
    t.notMatch(client.everythingShown(), clientIdentity.key.split('\n')[1]);
  }
});

t.test('a new connection uses renewed files, or the last good ones', async t => {
  const file = scratch(t);
  const write = ({ cert, key }) => ({
    certificate_chain: { filename: file('chain.pem', cert) },
    private_key: { filename: file('key.pem', key) },
  });
  const server = await listen(t, { identity: serverIdentity, mutual: true });
  const common = { tls_certificates: [write(clientIdentity)], ...trusting() };
  connect(t, [server.address], { tls: { sni: 'a.xds.test', common_tls_context: common } });
  const nameAfter = async (index, files) => {
    const call = await server.stream(index);
    write(files);
    call.end();
    return (await server.stream(index + 1)).getAuthContext().sslPeerCertificate.subject.CN;
  };
  const renewed = ca.issue({ commonName: 'renewed' });
  t.equal(await nameAfter(0, renewed), 'renewed');
  t.equal(await nameAfter(1, { cert: clientIdentity.cert, key: renewed.key }), 'renewed');
});

t.test('a server that fails verification is sent nothing, and the error says why', async t => {
  const server = await listen(t, { identity: serverIdentity });
  const cases = [
    [trusting({ trusted_ca: inline(createAuthority().cert) }), /certificate/],
    [trusting(san('URI', `${SPIFFE}2`)), `URI "${SPIFFE}"`],
    [trusting(san('DNS', SPIFFE)), 'no accepted subject alternative name'],
    [trusting({ trusted_ca: { filename: scratch(t)('none.pem') } }), 'none.pem" does not exist'],
    [trusting({ trusted_ca: inline('text') }), 'trusted CA (inline) holds no PEM certificate'],
    [trusting(), 'no accepted subject', { sni: 'other.test', auto_sni_san_validation: true }],
  ];
  for (const [common, expected, more] of cases) {
    const client = connect(t, [server.address], { tls: { common_tls_context: common, ...more } });
    t.match(await client.failure(), expected);
  }
  t.equal(server.calls.length, 0);
});

t.test('a server whose cluster asks for TLS that we lack is never dialled', async t => {
  const server = await listen(t);
  const alts = { '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.alts.v3.Alts' };
  for (const [options, field] of [
    [{ tls: { common_tls_context: trusting({ crl: inline('list') }) } }, 'crl'],
    [{ cluster: { transport_socket: { name: 'alts', typed_config: alts } } }, 'transport_socket'],
    [{ cluster: { transport_socket_matcher: {} } }, 'transport_socket_matcher'],
    [{ cluster: { tls_context: {} } }, 'tls_context'],
  ]) {
    t.throws(() => connect(t, [server.address], options), { message: field });
  }
});

t.test('REST polls use the TLS settings of their cluster', async t => {
  const requests = [];
  const server = https.createServer(serverIdentity, (request, response) => {
    requests.push([request.socket.servername, request.socket.getProtocol()]);
    response.writeHead(304).end();
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close().closeAllConnections());
  const poll = common =>
    connect(t, [socket(server.address().port)], {
      tls: { sni: 'east.xds.test', common_tls_context: common },
      cds: {
        api_config_source: { api_type: 'REST', cluster_names: ['xds'], refresh_delay: '60s' },
      },
    });

  t.match(await poll(trusting(san('URI', 'spiffe://other'))).failure(), 'no accepted subject');
  poll({
    ...trusting(san('URI', SPIFFE)),
    tls_params: { tls_maximum_protocol_version: 'TLSv1_2' },
  });
  await until(() => requests.length > 0);
  t.strictSame(requests[0], ['east.xds.test', 'TLSv1.2']);
});

t.test("google_grpc checks the certificate against the target's host", async t => {
  const target = port => ({
    google_grpc: {
      target_uri: `localhost:${port}`,
      channel_credentials: {
        ssl_credentials: {
          root_certs: inline(ca.cert),
          cert_chain: inline(clientIdentity.cert),
          private_key: inline(clientIdentity.key),
        },
      },
    },
  });
  const right = await listen(t, { identity: serverIdentity, mutual: true });
  connect(t, [], { service: target(right.port) });
  t.ok(await right.stream());

  const wrong = await listen(t, { identity: ca.issue({ dns: ['other.test'] }) });
  const client = connect(t, [], { service: target(wrong.port) });
  t.match(await client.failure(), 'localhost');
  t.equal(wrong.calls.length, 0);
});

t.test('a setting that cannot be honoured is refused by name, and no secret is quoted', async t => {
  const common = context => ({ tls: { common_tls_context: context } });
  const header = (key, value) => ({ service: { initial_metadata: [{ key, value }] } });
  const google = more => ({ service: { google_grpc: { target_uri: '127.0.0.1:1', ...more } } });
  const cases = [
    [{ tls: {} }, 'trusted_ca is required'],
    [common({ validation_context: san('DNS', 'a') }), 'has no trusted_ca'],
    [common(trusting({ verify_certificate_spki: ['abc'] })), 'verify_certificate_spki'],
    [common(trusting({ verify_certificate_hash: ['abc'] })), 'verify_certificate_hash'],
    [common(trusting({ crl: { filename: 'crl.pem' } })), 'crl'],
    [common(trusting({ match_names: ['a'] })), 'match_names'],
    [
      common(trusting({ trust_chain_verification: 'ACCEPT_UNTRUSTED' })),
      'trust_chain_verification',
    ],
    [common(trusting({ allow_expired_certificate: true })), 'allow_expired_certificate'],
    [
      common(trusting({ ca_certificate_provider_instance: { instance_name: 'a' } })),
      'provider_instance',
    ],
    [common(trusting({ trusted_ca: { filename: '-----BEGIN hunter2' } })), 'filename holds PEM'],
    [common({ ...trusting(), tls_params: { cipher_suites: ['UNHEARD-OF'] } }), 'cipher_suites'],
    [
      common({ ...trusting(), tls_params: { tls_maximum_protocol_version: 'TLSv1_1' } }),
      'tls_maximum',
    ],
    [
      common({ ...trusting(), tls_certificates: [{ private_key: inline('hunter2') }] }),
      'certificate_chain is required',
    ],
    [
      common({ validation_context_sds_secret_config: { name: 'a', sds_config: { ads: {} } } }),
      'sds_config',
    ],
    [
      common({ validation_context_sds_secret_config: { name: 'a' } }),
      'not in static_resources.secrets',
    ],
    [{ cluster: { transport_socket_matches: [{ name: 'a' }] } }, 'transport_socket_matches'],
    [{ cluster: { type: 'EDS' } }, 'type must be STATIC'],
    [{ cluster: { load_assignment: {} } }, 'no healthy endpoint'],
    [
      { cluster: { name: 'other' } },
      '"xds" is not a static cluster of the bootstrap, which has "other"',
    ],
    [{ service: { envoy_grpc: { cluster_name: 'xds', authority: 'a\r\nb' } } }, 'authority'],
    [header('x-key', 'hunter2\r\nx-admin: 1'), 'initial_metadata[0].value'],
    [header(':path', 'hunter2'), 'initial_metadata[0].key'],
    [header('Connection', 'hunter2'), 'reserved'],
    [header('x-key', '%ENVIRONMENT(hunter2)%'), '%COMMAND%'],
    [header('x-key', 'hunter2'.repeat(10_000)), 'over the limit'],
    [google({ call_credentials: [{ access_token: 'hunter2' }] }), 'call_credentials'],
    [google({ target_uri: 'me:hunter2@127.0.0.1:1' }), 'target_uri cannot hold'],
    [
      google({ channel_credentials: { ssl_credentials: { private_key: inline('hunter2') } } }),
      'both cert_chain',
    ],
  ];
  for (const [options, expected] of cases) {
    const bootstrap = bootstrapFor([socket(1)], options);
    const error = t.throws(
      () => new XdsClient({ bootstrap, logger: { warn() {} } }).close(),
      expected,
    );
    t.match(error, { code: 'BOOTSTRAP_INVALID', message: expected });
    t.notMatch(inspect(error), 'hunter2');
  }
});

t.test('under a gRPC bootstrap, a control plane can name only the allowed services', async t => {
  const [allowed, other] = [await listen(t, { identity: serverIdentity }), await listen(t)];
  const target = `localhost:${allowed.port}`;
  const { controlPlane } = await startMesh(t);
  const tls = { type: 'tls', config: { ca_certificate_file: scratch(t)('ca.pem', ca.cert) } };
  const xds = new XdsClient({
    bootstrap: {
      ...controlPlane.bootstrap(),
      allowed_grpc_services: { [target]: { channel_creds: [tls] } },
    },
    logger: { warn() {} },
  });
  t.teardown(() => xds.close());
  const push = targetUri => {
    const services = [{ google_grpc: { target_uri: targetUri } }];
    const source = { api_config_source: { api_type: 'GRPC', grpc_services: services } };
    const type = 'type.googleapis.com/envoy.config.cluster.v3.Cluster';
    return controlPlane.push({
      '@type': type,
      name: 'orders',
      type: 'EDS',
      eds_cluster_config: { eds_config: source },
    });
  };
  xds.watchTarget('orders').on('error', () => {});
  await controlPlane.push(service('orders', ['127.0.0.1:1']));
  await xds.ready('orders');

  const refused = await push(`127.0.0.1:${other.port}`);
  t.match(refused.errorDetail?.message, "is not in the bootstrap's allowed_grpc_services");
  await push(target);
  t.ok(await allowed.stream(), "it is reached with the bootstrap's TLS settings");
  t.equal(other.calls.length, 0);
});
