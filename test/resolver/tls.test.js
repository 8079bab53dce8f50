'use strict';

const fs = require('node:fs');
const net = require('node:net');
const path = require('node:path');
const tls = require('node:tls');
const { once } = require('node:events');
const { inspect } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, XdsChannelCredentials, XdsClient } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { SESSION, listenerWith, sessionState, typed: filter } = require('../routing/filter-configs');
const { refusingAddress, startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { createAuthority, DAY_MS } = require('../support/certificates');
const { startMesh, testBothVariants } = require('../support/mesh');

const ORDERS = 'spiffe://shop/orders';
const ca = createAuthority();
const stranger = createAuthority();
const ours = ca.issue({ uri: ['spiffe://shop/web'] });

const typed = (type, fields) => ({ '@type': `type.googleapis.com/envoy.${type}`, ...fields });
const inline = text => ({ inline_string: text });
const pair = ({ cert, key }) => ({ certificate_chain: inline(cert), private_key: inline(key) });
const exact = name => ({ match_subject_alt_names: [{ exact: name }] });
const labels = values => ({ filter_metadata: { 'envoy.transport_socket_match': values } });
const xdsCredentials = () => new XdsChannelCredentials(grpc.credentials.createInsecure());
const PLAINTEXT = {
  name: 'raw',
  typed_config: typed('extensions.transport_sockets.raw_buffer.v3.RawBuffer'),
};

/** A transport socket: by default, mutual TLS to `ORDERS`. */
function socket({ roots = ca, identity = ours, trust = exact(ORDERS), common, ...fields } = {}) {
  const common_tls_context = {
    tls_certificates: identity ? [pair(identity)] : [],
    validation_context: { ...(roots && { trusted_ca: inline(roots.cert) }), ...trust },
    ...common,
  };
  const type = 'extensions.transport_sockets.tls.v3.UpstreamTlsContext';
  return { name: 'tls', typed_config: typed(type, { common_tls_context, ...fields }) };
}

const secured = (name, backends, options) =>
  service(name, backends, { cluster: { transport_socket: socket(options) } });

/** A backend that requires a client certificate from `ca`. */
function startSecure(t, name, leaf = { uri: [ORDERS] }, issuer = ca) {
  const { cert, key } = issuer.issue(leaf);
  const pairs = [{ cert_chain: Buffer.from(cert), private_key: Buffer.from(key) }];
  const credentials = grpc.ServerCredentials.createSsl(Buffer.from(ca.cert), pairs, true);
  return startBackend(t, name, { credentials });
}

async function start(t, options) {
  const mesh = await startMesh(t, options);
  const dial = (name, credentials = xdsCredentials()) => mesh.dial(name, { credentials });
  return { ...mesh, dial, push: (...resources) => mesh.controlPlane.push(...resources) };
}

/** grpc-js does this every 10 s. */
const sweepPool = ({ channel }) => channel.internalChannel.subchannelPool.unrefUnusedSubchannels();

testBothVariants(
  t,
  'a server with an accepted name is called over mutual TLS',
  async (t, apiType) => {
    const { push, dial, xds, warnings } = await start(t, { apiType });
    const odd = 'spiffe://shop/a, URI:"b"';
    const leaf = { uri: [ORDERS, odd], dns: ['*.shop.test'], ip: ['127.0.0.1'] };
    const backend = await startSecure(t, 'blue', leaf);
    const ofType = (san_type, matcher) => ({
      match_typed_subject_alt_names: [{ san_type, matcher }],
    });
    const cases = {
      plain: {},
      anyone: { trust: {} },
      odd: { trust: exact(odd) },
      wildcard: { trust: exact('orders.shop.test') },
      prefix: { trust: ofType('URI', { prefix: 'spiffe://shop/' }) },
      regex: { trust: ofType('URI', { safe_regex: { regex: '.*/orders' } }) },
      address: { trust: ofType('IP_ADDRESS', { exact: '127.0.0.1' }) },
      older: { common: { tls_params: { tls_maximum_protocol_version: 'TLSv1_2' } } },
    };
    for (const [name, options] of Object.entries(cases)) {
      await push(secured(name, [backend], options));
      t.equal(await dial(name).whoAnswers(), 'blue', name);
    }
    t.strictSame(warnings, []);
    const shown = JSON.stringify(xds.dump()) + inspect(xds.dump(), { depth: null });
    t.notMatch(shown, ours.key.split('\n')[1], 'the key is not in a dump');
  },
);

testBothVariants(t, 'a failed handshake says why, and never falls back', async (t, apiType) => {
  const { push, dial } = await start(t, { apiType });
  const good = await startSecure(t, 'good');
  const having = (leaf, issuer) => startSecure(t, 'bad', leaf, issuer);
  const past = { notBefore: Date.now() - 2 * DAY_MS, notAfter: Date.now() - DAY_MS };
  const asDns = {
    match_typed_subject_alt_names: [{ san_type: 'DNS', matcher: { exact: ORDERS } }],
  };
  const older = { tls_params: { tls_maximum_protocol_version: 'TLSv1_2' } };
  const cases = [
    [await having({ uri: [ORDERS] }, stranger), {}, /not from a trusted CA/],
    [
      good,
      { roots: null, trust: { system_root_certs: {}, ...exact(ORDERS) } },
      /not from a trusted CA/,
    ],
    [
      await having({ uri: ['spiffe://shop/x'] }),
      {},
      /has URI "spiffe:..shop.x"; expected "spiffe:..shop.orders"/,
    ],
    [await having({ uri: [`spiffe://x, URI:${ORDERS}`] }), {}, /no accepted subject alt/],
    [await having({ uri: [`x", URI:"${ORDERS}`] }), {}, /no accepted subject alt/],
    [await having({ commonName: ORDERS }), {}, /it has none/],
    [good, { trust: asDns }, /expected DNS "spiffe/],
    [await having({ uri: [ORDERS], ...past }), {}, /server's certificate.* has expired/],
    [good, { identity: null }, /requires? a client certificate, and the cluster configures none/],
    [good, { identity: null, common: older }, /requires? a client certificate/],
    [good, { identity: stranger.issue() }, /refused our client certificate/],
    [good, { identity: ca.issue(past) }, /certificates are unavailable: .*expired/],
    [await startBackend(t, 'plain'), {}, /may be serving plaintext/],
  ];
  for (const [index, [backend, options, pattern]] of cases.entries()) {
    await push(secured(`case${index}`, [backend], options));
    const caller = dial(`case${index}`);
    const { code, details } = await caller.failure();
    caller.close();
    t.equal(code, grpc.status.UNAVAILABLE);
    t.match(details, /cannot connect securely to its endpoint/);
    t.match(details, pattern);
    t.equal(backend.calls.length, 0);
  }
  await push(secured('down', [await refusingAddress(t)]));
  t.match((await dial('down').failure()).details, /cannot connect to its endpoint.*ECONNREFUSED/);
});

testBothVariants(
  t,
  'clusters on one address share a connection only if their TLS is equal',
  async (t, apiType) => {
    const { push, dial } = await start(t, { apiType });
    const backend = await startSecure(t, 'blue');
    const regex = text => ({ match_subject_alt_names: [{ safe_regex: { regex: text } }] });
    const sockets = {
      first: socket({ trust: regex('.*orders') }),
      same: socket({ trust: regex('.*orders') }),
      name: socket({ trust: regex('.*billing') }),
      roots: socket({ trust: regex('.*orders'), roots: stranger }),
      identity: socket({ trust: regex('.*orders'), identity: stranger.issue() }),
      none: PLAINTEXT,
    };
    const names = Object.keys(sockets);
    await push(
      listener('orders'),
      routes(
        'orders',
        names.map(name => route(name, { match: { prefix: `/${name}/` } })),
      ),
      names.map(name => cluster(name, { transport_socket: sockets[name] })),
      names.map(name => endpoints(name, [backend])),
    );
    const caller = dial('orders');
    for (const name of names.slice(0, 2)) await caller.whoAnswers({ path: `/${name}/Call` });
    t.equal(backend.connections, 1);
    for (const name of names.slice(2)) {
      t.match(
        (await caller.failure({ path: `/${name}/Call` })).details,
        `Cluster "${name}" cannot connect`,
      );
    }
    t.equal(backend.calls.length, 2);
  },
);

testBothVariants(
  t,
  'a connection lasts exactly as long as its TLS settings',
  async (t, apiType) => {
    const { push, dial } = await start(t, { apiType });
    const [backend, plain] = [await startSecure(t, 'blue'), await startBackend(t, 'plain')];
    await push(service('orders', [plain]));
    const caller = dial('orders');
    t.equal(await caller.whoAnswers(), 'plain', 'the fallback applies with no TLS');
    await push(cluster('orders', { transport_socket: socket() }));
    await caller.untilFails(/may be serving plaintext/);
    await push(endpoints('orders', [backend]));
    await caller.untilAnswers('blue');

    await push(cluster('orders', { transport_socket: socket(), lb_policy: 'LEAST_REQUEST' }));
    sweepPool(caller);
    t.strictSame(await caller.tally(5), { blue: 5 });
    t.equal(backend.connections, 1, 'another change keeps it');

    await push(cluster('orders', { transport_socket: socket({ trust: exact('other') }) }));
    await caller.untilFails(/expected "other"/);
    await push(cluster('orders', { transport_socket: socket() }));
    await caller.untilAnswers('blue');
  },
);

testBothVariants(
  t,
  'secrets by SDS rotate under open connections, and are let go',
  async (t, apiType) => {
    const { push, dial, resource } = await start(t, { apiType });
    const backend = await startSecure(t, 'blue');
    const type = 'extensions.transport_sockets.tls.v3.Secret';
    const secret = leaf => typed(type, { name: 'me', tls_certificate: pair(leaf) });
    const common = {
      tls_certificate_sds_secret_configs: [{ name: 'me', sds_config: { ads: {} } }],
    };
    await push(secured('orders', [backend], { identity: null, common }), secret(ours));
    const caller = dial('orders');
    t.equal(await caller.whoAnswers(), 'blue');
    const held = () => resource({ typeUrl: typed(type)['@type'] }, 'me');
    t.ok(held());

    await push(secret(stranger.issue()));
    t.equal(await caller.whoAnswers(), 'blue');
    t.equal(backend.connections, 1);
    backend.dropConnections();
    await caller.untilFails(/refused our client certificate/);
    await push(secret(ca.issue()));
    await caller.untilAnswers('blue');

    await push(cluster('orders', { transport_socket: socket() }));
    await until(() => (sweepPool(caller), !held()), 'the secret to be unsubscribed');
    t.equal(await caller.whoAnswers(), 'blue');
  },
);

testBothVariants(
  t,
  'new trust applies to a session at once, and a call in flight finishes',
  async (t, apiType) => {
    const { push, dial } = await start(t, { apiType });
    const backend = await startSecure(t, 'blue');
    const sessions = {
      name: 'session',
      typed_config: filter(SESSION, sessionState({ name: 's' })),
    };
    await push(listenerWith(sessions), secured('orders', [backend]).slice(1));
    const metadata = { cookie: `s=${Buffer.from(`${backend.address};orders`).toString('base64')}` };
    const caller = dial('orders');
    backend.hold();
    const inFlight = caller.whoAnswers({ metadata });
    await until(() => backend.heldCalls === 1);
    await push(cluster('orders', { transport_socket: socket({ roots: stranger }) }));
    t.match((await caller.failure({ metadata })).details, 'not from a trusted CA');
    backend.release();
    t.equal(await inFlight, 'blue');
    t.equal(backend.calls.length, 1);
  },
);

t.test('a call that times out waiting for a secret blames the certificates', async t => {
  const { push, dial } = await start(t, { profile: 'envoy' });
  const backend = await startSecure(t, 'blue');
  const common = { tls_certificate_sds_secret_configs: [{ name: 'me', sds_config: { ads: {} } }] };
  const transport_socket = socket({ identity: null, common });
  await push(
    service('orders', [backend], { cluster: { transport_socket, connect_timeout: '0.05s' } }),
  );
  t.match((await dial('orders').failure()).details, /securely.*certificates/);
  t.equal(backend.connections, 0);
});

testBothVariants(t, 'SNI is the host name, or else sni, or else not sent', async (t, apiType) => {
  const { push, dial } = await start(t, { apiType });
  const leaf = { uri: [ORDERS], dns: ['a.test'] };
  const seen = [];
  const server = tls.createServer(
    ca.issue(leaf),
    peer => (seen.push(peer.servername), peer.destroy()),
  );
  await new Promise(resolve => server.listen(0, '127.0.0.1', resolve));
  t.teardown(() => server.close());
  let count = 0;
  const call = async (backend, hostname, options) => {
    const resources = secured(`sni${++count}`, [backend], options);
    resources[3].endpoints[0].lb_endpoints[0].endpoint.hostname = hostname;
    await push(resources);
    const credentials = xdsCredentials();
    const caller = dial(`sni${count}`, credentials);
    return caller.call().finally(() => caller.close());
  };
  for (const [hostname, options, sent] of [
    ['host.test', {}, false],
    ['host.test', { sni: 'a.test' }, 'a.test'],
    ['host.test:443', { sni: 'a.test', auto_host_sni: true }, 'host.test'],
    ['', { sni: 'b.test', auto_host_sni: true }, 'b.test'],
    ['127.0.0.1:443', { sni: 'c.test', auto_host_sni: true }, 'c.test'],
  ]) {
    await call(`127.0.0.1:${server.address().port}`, hostname, options);
    t.ok(seen.includes(sent), `${sent} for ${hostname} and ${JSON.stringify(options)}`);
  }

  const backend = await startSecure(t, 'blue', leaf);
  const verified = { auto_host_sni: true, auto_sni_san_validation: true };
  t.match(await call(backend, 'a.test', { ...verified, trust: exact('x') }), { name: 'blue' });
  t.match(await call(backend, 'b.test', verified), { details: /expected DNS "b.test"/ });
  t.match(await call(backend, '', { ...verified, trust: exact('x') }), { details: /expected "x"/ });
});

testBothVariants(
  t,
  'transport_socket_matches go by endpoint, then locality, then the cluster',
  async (t, apiType) => {
    const { push, dial } = await start(t, { apiType });
    const named = name => startSecure(t, name, { uri: [name] });
    const [a, b, c, plain] = [
      await named('a'),
      await named('b'),
      await named('c'),
      await startBackend(t, 'plain'),
    ];
    const transport_socket_matches = [
      {
        name: 'a',
        match: { id: 'a', v: { x: 1, y: [true] } },
        transport_socket: socket({ trust: exact('a') }),
      },
      { name: 'b', match: { id: 'b' }, transport_socket: socket({ trust: exact('b') }) },
      { name: 'plain', match: { tls: false }, transport_socket: PLAINTEXT },
    ];
    const assignment = plainLabels => {
      const resource = endpoints('orders', [{ backends: [a, b] }, { backends: [c, plain] }]);
      const [first, second] = resource.endpoints;
      first.metadata = labels({ id: 'b' });
      first.lb_endpoints[0].metadata = labels({ v: { y: [true], x: 1 }, id: 'a', extra: 1 });
      second.lb_endpoints[0].metadata = labels({ id: 'a', tls: 'false' });
      second.lb_endpoints[1].metadata = labels(plainLabels);
      return resource;
    };
    const transport_socket = socket({ trust: exact('c') });
    await push(
      listener('orders'),
      routes('orders'),
      cluster('orders', { transport_socket, transport_socket_matches }),
      assignment({ tls: false }),
    );
    const caller = dial('orders');
    await caller.untilAnswers(['a', 'b', 'c', 'plain']);

    await push(assignment({}));
    await until(() => plain.connections > 1, 'a handshake with the relabelled endpoint');
    t.notOk((await caller.tally(20)).plain);
    t.strictSame(
      [a, b, c].map(each => each.connections),
      [1, 1, 1],
    );
  },
);

testBothVariants(
  t,
  "an aggregate's members, and every address of an endpoint, are verified",
  async (t, apiType) => {
    const { push, dial } = await start(t, { apiType });
    const [good, impostor] = [
      await startSecure(t, 'good'),
      await startSecure(t, 'bad', { uri: ['x'] }),
    ];
    const racing = other => {
      const resource = endpoints('second', [impostor]);
      const socket_address = { address: other.host, port_value: other.port };
      resource.endpoints[0].lb_endpoints[0].endpoint.additional_addresses = [
        { address: { socket_address } },
      ];
      return resource;
    };
    const typed_config = typed('extensions.clusters.aggregate.v3.ClusterConfig', {
      clusters: ['first', 'second'],
    });
    const aggregate = {
      type: undefined,
      eds_cluster_config: undefined,
      cluster_type: { name: 'aggregate', typed_config },
    };
    await push(
      listener('orders'),
      routes('orders'),
      cluster('orders', aggregate),
      cluster('first', { transport_socket: socket({ roots: stranger }) }),
      cluster('second', { transport_socket: socket() }),
      endpoints('first', [good]),
      racing(await startSecure(t, 'worse', { uri: ['x'] })),
    );
    const caller = dial('orders');
    await caller.untilFails(
      /"first" cannot connect securely.*trusted CA.*"second" cannot connect securely.*has URI "x"/,
    );
    await push(racing(good));
    await caller.untilAnswers('good');
    t.equal(impostor.calls.length, 0);
    await push(cluster('orders', { ...aggregate, transport_socket: socket() }));
    await caller.untilFails(/an aggregate must leave to its members/);
  },
);

testBothVariants(
  t,
  'call credentials go out over TLS, and never in plaintext',
  async (t, apiType) => {
    const { push, dial } = await start(t, { apiType });
    const [backend, plain] = [await startSecure(t, 'blue'), await startBackend(t, 'plain')];
    await push(secured('orders', [backend]), service('open', [plain]), service('own', [backend]));
    const token = grpc.credentials.createFromMetadataGenerator((_, done) =>
      done(null, grpc.Metadata.fromHttp2Headers({ authorization: 'Bearer 1' })),
    );
    const credentials = grpc.credentials.combineChannelCredentials(xdsCredentials(), token);
    await dial('orders', credentials).whoAnswers();
    t.equal(backend.lastCall.metadata.authorization, 'Bearer 1');
    t.match(await dial('open', credentials).failure(), {
      code: grpc.status.UNAUTHENTICATED,
      details: /never sent in plaintext/,
    });
    t.equal(plain.calls.length, 0);

    const files = [ca.cert, ours.key, ours.cert].map(text => Buffer.from(text));
    const fallback = grpc.credentials.createSsl(...files, { checkServerIdentity: () => undefined });
    await dial('own', new XdsChannelCredentials(fallback).compose(token)).whoAnswers();
    t.equal(backend.lastCall.metadata.authorization, 'Bearer 1', 'a secure fallback carries them');
    t.throws(() => new XdsChannelCredentials(), /needs fallback credentials/);
  },
);

t.test('TLS that must be rejected leaves a plaintext cluster serving as it was', async t => {
  const { push, dial, warnings } = await start(t);
  await push(service('orders', [await startBackend(t, 'plain')]));
  const caller = dial('orders');
  await caller.whoAnswers();
  const noRoots = socket({ roots: null });
  for (const [fields, text] of [
    [{ transport_socket: noRoots }, /transport_socket.*no trusted_ca/],
    [{ transport_socket_matches: [{ transport_socket: noRoots }] }, /matches\[0\].*no trusted_ca/],
  ]) {
    t.match((await push(cluster('orders', fields))).errorDetail.message, text);
    t.equal(await caller.whoAnswers(), 'plain');
  }
  t.match(warnings[0], 'the last good version is still in use');
  const tooMany = Array(257).fill({ transport_socket: PLAINTEXT });
  await push(cluster('orders', { transport_socket_matches: tooMany }));
  await caller.untilFails(/limit of 256/);
});

t.test('a file that asks for a check we cannot make is refused, and shows no key', async t => {
  const file = path.join(t.testdir(), 'clusters.json');
  const bareKey = ours.key.split('\n').slice(1, -2).join('');
  const keyIn = private_key => ({
    transport_socket: socket({ common: { tls_certificates: [{ ...pair(ours), private_key }] } }),
  });
  for (const [fields, text] of [
    [{ tls_context: { sni: 'a.test' } }, 'tls_context is not a known field'],
    [{ transport_socket: socket({ trust: { max_verify_depth: 0 } }) }, 'max_verify_depth is not'],
    [keyIn({ filename: bareKey }), 'filename holds PEM text'],
    [keyIn({ environment_variable: bareKey }), 'environment_variable holds PEM text'],
  ]) {
    const resources = [{ '@type': ClusterType.typeUrl, name: 'orders', ...fields }];
    fs.writeFileSync(file, JSON.stringify({ resources }));
    const cds_config = { path_config_source: { path: file } };
    const xds = new XdsClient({
      bootstrap: { node: { id: 'a', cluster: 'b' }, dynamic_resources: { cds_config } },
      logger: { warn() {} },
    });
    const outcome = await once(xds.watch(ClusterType, 'orders'), 'update').then(
      ([value]) => value.unsupported ?? 'accepted',
      error => error.message,
    );
    await xds.close();
    t.match(outcome, text);
    t.notMatch(outcome, bareKey.slice(40, 60));
  }
});

t.test('a handshake that gets no answer ends when its channel has closed', async t => {
  const { push, dial } = await start(t);
  const server = net.createServer().listen(0, '127.0.0.1');
  t.teardown(() => server.close());
  await once(server, 'listening');
  await push(secured('orders', [`127.0.0.1:${server.address().port}`]));
  const caller = dial('orders');
  caller.channel.getConnectivityState(true);
  const [peer] = await once(server, 'connection');
  t.teardown(() => peer.destroy());
  await once(peer, 'data');
  caller.close();
  await until(() => (sweepPool(caller), peer.closed), 'the socket to close');
  t.ok(peer.closed);
});
