'use strict';

const net = require('node:net');
const { setImmediate: turn } = require('node:timers/promises');
const fc = require('fast-check');
const t = require('tap');
const { until } = require('../support/caller');
const { addressBytes } = require('../support/certificates');
const sidecar = require('../support/sidecar');

const { allowing, callerTls, downstreamTls, httpInspector, manager, networkRbac } = sidecar;
const { originalDst, proxyProtocol, startSidecar, tcpProxy, tlsInspector } = sidecar;

const plain = (mark, filter_chain_match) => ({ filter_chain_match, filters: [manager(mark)] });
const secure = (mark, match, tls) => ({
  ...plain(mark, match),
  transport_socket: downstreamTls(tls),
});
const range = (address_prefix, prefix_len = 32) => [{ address_prefix, prefix_len }];
const u16 = number => [number >> 8, number & 0xff];
const V2 = Buffer.from('\r\n\r\n\0\r\nQUIT\n');

function proxyV2(source, destination, tlvs = [], command = 0x21) {
  const addresses = [source, destination].flatMap(address => [...addressBytes(address)]);
  const body = [...addresses, ...u16(1234), ...u16(443), ...tlvs];
  const family = net.isIPv4(source) ? 0x11 : 0x21;
  return Buffer.from([...V2, command, family, ...u16(body.length), ...body]);
}

/** The first bytes that Node's own TLS client sends. */
async function clientHello(t, options) {
  const server = net.createServer().listen(0, '127.0.0.1');
  t.teardown(() => server.close());
  await until(() => server.listening);
  const client = require('node:tls').connect({
    ...server.address(),
    host: '127.0.0.1',
    ...options,
  });
  client.on('error', () => {});
  return new Promise(resolve =>
    server.once('connection', socket =>
      socket.once('data', data => (socket.destroy(), resolve(data))),
    ),
  );
}

t.test('one port takes both plaintext and mutual TLS', async t => {
  const { push, get, warnings } = await startSidecar(t);
  const istio = ['istio-http/1.1', 'istio-h2'];
  const mesh = secure(
    'mesh',
    { transport_protocol: 'tls', application_protocols: istio },
    { alpn: ['h2', 'http/1.1'] },
  );
  const open = plain('open', { transport_protocol: 'raw_buffer' });
  await push({ listener_filters: [tlsInspector()], filter_chains: [mesh, open] });
  t.notMatch(warnings.join(), 'skipped');
  t.equal((await get()).chain, 'open');
  for (const ALPNProtocols of [['istio-http/1.1'], ['istio-http/1.1', 'http/1.1']]) {
    t.equal(
      (await get({ tls: callerTls('web', { ALPNProtocols }) })).chain,
      'mesh',
      ALPNProtocols.join(),
    );
  }
  t.equal((await get({ tls: callerTls(undefined, { ALPNProtocols: istio }) })).status, 'closed');
  t.equal((await get({ tls: callerTls('web', { ALPNProtocols: ['x\n'] }) })).status, 'closed');
  t.match(
    warnings.at(-1),
    'no filter chain for a TLS connection from 127.0.0.1 that speaks "x\\u000a"',
  );

  await push({ listener_filters: [tlsInspector()], filter_chains: [mesh] });
  t.equal((await get()).status, 'closed', 'and then only mutual TLS');
});

t.test('a connection gets the most specific chain for its name and protocols', async t => {
  const { push, get, port } = await startSidecar(t);
  const hello = { servername: 'A.b.example', ALPNProtocols: ['first', 'second'] };
  const cases = [
    [{ server_names: ['a.B.example'] }, { server_names: ['*.b.example'] }, 'a'],
    [{ server_names: ['*.example'] }, { server_names: ['*.b.example'] }, 'b'],
    [{ server_names: ['*.a.b.example'] }, {}, 'b'],
    [{ server_names: ['*.example'] }, { transport_protocol: 'tls' }, 'a'],
    [{ application_protocols: ['second'] }, { application_protocols: ['x', 'first'] }, 'b'],
    [{ application_protocols: ['first'] }, { transport_protocol: 'tls' }, 'b'],
    [{ application_protocols: ['x'] }, { transport_protocol: 'raw_buffer' }, 'default'],
    [{ destination_port: port, server_names: ['x'] }, {}, 'default'],
    [{ direct_source_prefix_ranges: range('127.0.0.1') }, { source_type: 1 }, 'a'],
  ];
  for (const [a, b, winner] of cases) {
    await push({
      listener_filters: [tlsInspector()],
      filter_chains: [secure('a', a), secure('b', b)],
      default_filter_chain: secure('default'),
    });
    t.equal((await get({ tls: callerTls('web', hello) })).chain, winner, JSON.stringify([a, b]));
  }
  const reply = await push({ filter_chains: [secure('a', { server_names: ['*b.example'] })] });
  t.match(reply.errorDetail.message, 'a wildcard must be a whole first label');
});

t.test("`filter_chain_matcher` names the chain in place of each one's match", async t => {
  const { push, get, port, served } = await startSidecar(t);
  const input = name => sidecar.named(name, `matching.common_inputs.network.v3.${name}Input`);
  const to = value => ({
    action: {
      name: value,
      typed_config: { '@type': 'type.googleapis.com/google.protobuf.StringValue', value },
    },
  });
  const by = (name, map, on_no_match, kind = 'exact_match_map') => ({
    matcher: { matcher_tree: { input: input(name), [kind]: { map } }, on_no_match },
  });
  const overTls = by(
    'ServerName',
    { 'app.example': to('named') },
    by('ApplicationProtocol', { "'first'": to('alpn') }, to('gone'), 'prefix_match_map'),
  );
  const inPlain = by('SourceType', { local: to('local') });
  const pushMatcher = ({ matcher }) =>
    push({
      listener_filters: [tlsInspector()],
      filter_chain_matcher: matcher,
      filter_chains: [
        { name: 'named', ...secure('named', { destination_port: 1 }) },
        { name: 'alpn', ...secure('alpn') },
        { name: 'local', ...plain('local') },
      ],
      default_filter_chain: secure('default'),
    });
  await pushMatcher(by('Acme', { a: to('local') }));
  await t.rejects(served.ready(), { message: /filter_chain_matcher has a condition that cannot/ });
  await pushMatcher(
    by('DestinationPort', {
      [port]: by('TransportProtocol', { tls: overTls, raw_buffer: inPlain }),
    }),
  );
  const chainOf = async hello => (await get({ tls: callerTls('web', hello) })).chain;
  t.equal(await chainOf({ servername: 'App.example' }), 'named');
  t.equal(await chainOf({ ALPNProtocols: ['first', 'second'] }), 'alpn');
  t.equal(await chainOf({ ALPNProtocols: ['second', 'first'] }), 'default');
  t.equal((await get()).chain, 'local');
});

t.test('a chain offers only the cipher suites, curves and signatures that it lists', async t => {
  const { push, get, served } = await startSidecar(t);
  const pushParams = tls_params => {
    const chain = secure('a');
    chain.transport_socket.typed_config.common_tls_context.tls_params = tls_params;
    return push({ filter_chains: [chain] });
  };
  const statusWith = async options => (await get({ tls: callerTls('web', options) })).status;
  const old = name => ({ maxVersion: 'TLSv1.2', ciphers: `ECDHE-ECDSA-${name}` });
  const cases = [
    [
      { cipher_suites: ['[ECDHE-ECDSA-AES256-GCM-SHA384|UNHEARD-OF]'] },
      old('AES256-GCM-SHA384'),
      old('AES128-GCM-SHA256'),
    ],
    [{ cipher_suites: ['AES128-GCM-SHA256'] }, { minVersion: 'TLSv1.3' }, old('AES128-GCM-SHA256')],
    [{ ecdh_curves: ['P-384', 'unheard-of'] }, { ecdhCurve: 'P-384' }, { ecdhCurve: 'X25519' }],
    [
      { signature_algorithms: ['ecdsa_secp256r1_sha256'] },
      old('AES256-GCM-SHA384'),
      { ...old('AES256-GCM-SHA384'), sigalgs: 'ECDSA+SHA384' },
    ],
  ];
  for (const [params, fitting, other] of cases) {
    await pushParams(params);
    t.same(
      [await statusWith(fitting), await statusWith(other)],
      [200, 'closed'],
      JSON.stringify(params),
    );
  }
  for (const [cipher_suites, message] of [
    [['ALL'], /has no name that Node/],
    [['AES128-SHA', '-RSA'], /has "-RSA"/],
  ]) {
    await pushParams({ cipher_suites });
    await t.rejects(served.ready(), { message });
  }
});

t.test('the HTTP inspector tells HTTP from other protocols, however the bytes come', async t => {
  const server = net.createServer(socket => socket.on('error', () => {}).write('tcp'));
  const { push, open } = await startSidecar(t, { server });
  const deny = [networkRbac({ rules: {} }), tcpProxy()];
  const cases = [
    ['GET / HTTP/1.1\r\n', 'http/1.1'],
    ['M-SEARCH /a?b HTTP/1.0\r\n', 'http/1.0'],
    ['PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n', 'h2c'],
    ['*1\r\n', undefined],
    ['GET key\r\n', undefined],
    ['\0\0\0\x08', undefined],
  ];
  for (const [text, protocol] of cases) {
    const known = ['http/1.0', 'http/1.1', 'h2c'];
    await push({
      listener_filters: [tlsInspector(), httpInspector()],
      filter_chains: [...known, undefined].map(each => ({
        filter_chain_match: { application_protocols: each && [each] },
        filters: each === protocol ? [tcpProxy()] : deny,
      })),
    });
    t.equal(await (await open()).say(text), 'tcp', JSON.stringify(text));
    const slow = await open();
    const answer = slow.say();
    for (const byte of text)
      await new Promise(resolve => slow.socket.write(byte, () => turn().then(resolve)));
    t.equal(await answer, 'tcp', 'a byte at a time');
  }
});

t.test('a server that speaks first is not kept waiting by an inspector', async t => {
  const server = net.createServer(socket => socket.on('error', () => {}).write('hello'));
  const { push, open, port, clock, warnings } = await startSidecar(t, {
    server,
    manualClock: true,
  });
  const filter_chains = [{ filters: [tcpProxy()] }];
  const here = { destination_port_range: { start: port, end: port + 1 } };
  const predicates = [here, { or_match: { rules: [{ not_match: here }, { any_match: true }] } }];
  for (const disabled of predicates) {
    await push({ listener_filters: [tlsInspector({}, disabled)], filter_chains });
    t.equal(await (await open()).say(), 'hello');
  }
  const listener_filters = [
    tlsInspector({}, { and_match: { rules: [here, { not_match: here }] } }),
  ];
  for (const continues of [true, false]) {
    const timeout = {
      listener_filters_timeout: '2s',
      continue_on_listener_filters_timeout: continues,
    };
    await push({ listener_filters, filter_chains, ...timeout });
    const silent = await open();
    t.equal(await (await open()).say('x'), 'hello');
    const answer = silent.say();
    await clock.advance(2000);
    t.equal(await answer, continues ? 'hello' : 'closed');
  }
  t.match(warnings.at(-1), 'did not send its first bytes within 2000 ms');
});

t.test('with no timeout, a caller may stay silent but must finish what it begins', async t => {
  const { push, open, get, clock } = await startSidecar(t, { manualClock: true });
  await push({
    listener_filters: [tlsInspector()],
    listener_filters_timeout: '0s',
    continue_on_listener_filters_timeout: true,
    filter_chains: [plain('open')],
  });
  const [silent, slow] = [await open(), await open({ prefix: '\x16\x03\x01\x01' })];
  await get();
  await clock.advance(15_000);
  await slow.closed;
  t.equal((await silent.get()).chain, 'open');
});

t.test(
  'a ClientHello may come in pieces, and one that stalls or is too large is closed',
  async t => {
    const { push, open, get, clock, warnings } = await startSidecar(t, { manualClock: true });
    const hello = await clientHello(t, { servername: 'app.example' });
    const record = bytes => Buffer.from([0x16, 3, 1, ...u16(bytes.length), ...bytes]);
    const filter_chains = [secure('named', { server_names: ['app.example'] })];
    await push({ listener_filters: [tlsInspector()], filter_chains });
    const split = Buffer.concat([record(hello.subarray(5, 9)), record(hello.subarray(9))]);
    const stalled = await open({ prefix: split.subarray(0, 40) });
    await get();
    t.match(await stalled.say(split.subarray(40)), /^\x16\x03\x03/, 'the handshake begins'); // eslint-disable-line no-control-regex
    await clock.advance(10_000);
    await stalled.closed;
    t.match(warnings.at(-1), 'refused a TLS handshake: it took over 10000 ms');

    t.equal(await (await open()).say(Buffer.from([0x16, 3, 1, 0xff, 0xff])), 'closed');
    t.match(warnings.at(-1), 'its ClientHello is over 16384 bytes');
    await push({ filter_chains: [secure('any')] });
    t.equal((await get()).status, 'closed');
    t.match(warnings.at(-1), 'the caller does not speak TLS');
  },
);

t.test('the PROXY protocol gives chains, policies and the application the real caller', async t => {
  const { push, get } = await startSidecar(t);
  const chain = (mark, match) => ({
    filter_chain_match: match,
    filters: [manager(mark, { use_remote_address: true })],
    transport_socket: downstreamTls(),
  });
  await push({
    listener_filters: [proxyProtocol(), tlsInspector()],
    filter_chains: [
      chain('v4', { source_prefix_ranges: range('203.0.113.0', 24), destination_port: 443 }),
      chain('v6', { source_prefix_ranges: range('2001:db8::', 32), destination_port: 443 }),
      chain('direct', { direct_source_prefix_ranges: range('127.0.0.1') }),
    ],
  });
  const cases = [
    ['PROXY TCP4 203.0.113.9 10.0.0.1 1234 443\r\n', 'v4', '203.0.113.9'],
    ['PROXY TCP6 2001:db8:0::9 ::1 1234 443\r\n', 'v6', '2001:db8::9'],
    ['PROXY TCP4 203.0.113.9 10.0.0.1 1234 80\r\n', 'direct', '203.0.113.9'],
    ['PROXY UNKNOWN anything\r\n', 'direct', '127.0.0.1'],
    [proxyV2('203.0.113.9', '10.0.0.1', [4, 0, 2, 0, 0]), 'v4', '203.0.113.9'],
    [proxyV2('2001:db8::9', '::1'), 'v6', '2001:db8::9'],
    [proxyV2('::ffff:203.0.113.9', '::1'), 'v4', '203.0.113.9'],
    [proxyV2('203.0.113.9', '10.0.0.1', [], 0x20), 'direct', '127.0.0.1'],
  ];
  for (const [prefix, mark, address] of cases) {
    const { chain, seen } = await get({ prefix, tls: callerTls('web') });
    t.same([chain, seen.headers['x-forwarded-for']], [mark, address]);
  }
});

t.test('a missing or malformed PROXY header costs that connection alone', async t => {
  const { push, get, open, warnings, clock } = await startSidecar(t, { manualClock: true });
  const filter_chains = [plain('open')];
  const good = 'PROXY TCP4 203.0.113.9 10.0.0.1 1234 443\r\n';
  await push({
    listener_filters: [proxyProtocol()],
    filter_chains,
    continue_on_listener_filters_timeout: true,
  });
  const cases = [
    ['', 'sent no PROXY header of version 1 or 2'],
    [good.replace('TCP4', 'TCP6'), 'has a malformed address'],
    [good.replace('443', '65536'), 'has a port above 65535'],
    [good.replace('443', '0443'), 'is malformed'],
    [`PROXY ${'x'.repeat(101)}`, 'is over 107 bytes'],
    [proxyV2('10.0.0.1', '10.0.0.2', [], 0x11), 'unknown version or command'],
    [proxyV2('10.0.0.1', '10.0.0.2', [1, 0, 9, 0]), 'an extension that runs past its end'],
    [Buffer.from([...V2, 0x21, 0x11, 0, 1, 0]), 'too short for its addresses'],
    [Buffer.from([...V2, 0x21, 0x31, 0, 0]), 'neither IPv4 nor IPv6'],
  ];
  for (const [prefix, reason] of cases) {
    t.equal((await get({ prefix })).status, 'closed');
    t.match(warnings.at(-1), reason);
  }
  const silent = await open();
  t.equal((await get({ prefix: good })).status, 200);
  await clock.advance(15_000);
  t.equal((await silent.get()).status, 'closed', 'waiting out the timeout is no way round it');

  const optional = { allow_requests_without_proxy_protocol: true };
  await push({ listener_filters: [proxyProtocol(optional)], filter_chains });
  t.same([(await get()).status, (await get({ prefix: good })).status], [200, 200]);
  await push({ listener_filters: [proxyProtocol({ disallowed_versions: ['V1'] })], filter_chains });
  t.equal((await get({ prefix: good })).status, 'closed');
  await push({ filter_chains: [{ ...plain('open'), use_proxy_proto: true }] });
  t.same([(await get()).status, (await get({ prefix: good })).status], ['closed', 200]);
});

t.test("a PROXY header can't choose another port's chain, and RBAC sees its TLVs", async t => {
  const { push, get, port } = await startSidecar(t);
  const rules = [{ tlv_type: 0xea, on_tlv_present: { key: 'link' } }];
  const value = { string_match: { exact: 'ok' } };
  const filter = 'envoy.filters.listener.proxy_protocol';
  const rbac = networkRbac(allowing({ metadata: { filter, path: [{ key: 'link' }], value } }));
  await push({
    listener_filters: [originalDst(), proxyProtocol({ rules })],
    filter_chains: [
      { filter_chain_match: { destination_port: port }, filters: [rbac, manager('own')] },
      plain('other', { destination_port: 443 }),
    ],
  });
  const saying = text => ({
    prefix: proxyV2('10.0.0.1', '10.0.0.2', [0xea, 0, 2, ...Buffer.from(text)]),
  });
  t.equal((await get(saying('ok'))).chain, 'own');
  t.equal((await get(saying('no'))).status, 'closed');
});

t.test('no damage to its first bytes lets a caller in or harms the next', async t => {
  let reached = 0;
  const server = net.createServer(socket => (reached++, socket.on('error', () => {}).write('in')));
  const { push, open } = await startSidecar(t, { server });
  await push({
    listener_filters: [
      proxyProtocol({ allow_requests_without_proxy_protocol: true }),
      tlsInspector(),
      httpInspector(),
    ],
    filter_chains: [{ filters: [tcpProxy()], transport_socket: downstreamTls() }],
  });
  const hello = await clientHello(t, { servername: 'app', ALPNProtocols: ['h2'] });
  const starts = [
    hello,
    proxyV2('::1', '::1', [1, 0, 1, 0]),
    'PROXY TCP4 1.1.1.1 1.1.1.1 1 1\r\n',
    'GET / HTTP/1.1\r\n',
  ];
  const edits = fc.array(fc.tuple(fc.nat(), fc.nat(255)), { maxLength: 4 });
  const property = fc.asyncProperty(
    fc.constantFrom(...starts),
    edits,
    fc.nat(400),
    async (start, changes, length) => {
      const bytes = Buffer.from(start);
      for (const [at, byte] of changes) bytes[at % bytes.length] = byte;
      const { socket, closed } = await open();
      socket.resume().end(length % 2 ? bytes : bytes.subarray(0, length));
      await closed;
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 300 });
  t.equal(reached, 0);
  t.equal(await (await open({ tls: callerTls('web') })).say(), 'in');
});

t.test('a change of listener filters reaches the connections that are open', async t => {
  const { push, open, clock } = await startSidecar(t, { manualClock: true });
  const filter_chains = [
    plain('trusted', { source_prefix_ranges: range('10.0.0.1') }),
    plain('any'),
  ];
  const prefix = 'PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n';
  await push({ filter_chains, listener_filters: [proxyProtocol()] });
  const [silent, proxied] = [await open(), await open({ prefix })];
  t.equal((await proxied.get()).chain, 'trusted');
  await push({ filter_chains });
  t.equal(await silent.say(`${prefix}GET / HTTP/1.1\r\nhost: app\r\n\r\n`), 'closed');
  t.equal((await proxied.get()).status, 'closed', 'its header is no longer believed');

  const direct = await open();
  await direct.get();
  const everyPort = { any_match: true };
  await push({ filter_chains, listener_filters: [proxyProtocol({}, everyPort)] });
  await clock.advance(5000);
  t.equal((await direct.get()).headers.connection, 'keep-alive', 'that filter is not for its port');
  await push({ filter_chains, listener_filters: [httpInspector()] });
  t.has(await direct.get(), { status: 200, headers: { connection: 'close' } });
});
