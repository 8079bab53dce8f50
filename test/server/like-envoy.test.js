'use strict';

// Answers of a sidecar that are easy to miss. test/interop/inbound-envoy.test.js checks each of them
// against a real Envoy.

const { once } = require('node:events');
const http = require('node:http');
const t = require('tap');
const { extAuthz } = require('../support/authorizer');
const { allowing, callerTls, downstreamTls, echoRequest } = require('../support/sidecar');
const { manager, named, startSidecar, tlsInspector } = require('../support/sidecar');

const chain = (...given) => ({ filters: [manager(...given)] });
const many = count => Object.fromEntries(Array.from({ length: count }, (_, i) => [`x-${i}`, '1']));

async function startWith(t, fields, options) {
  const sidecar = await startSidecar(t, options);
  await sidecar.push({ filter_chains: [chain('http', fields)] });
  await sidecar.served.ready();
  return sidecar;
}

const LINUX = { skip: process.platform !== 'linux' && 'it needs a second loopback address' };

t.test("to a sidecar's Listener, only 127.0.0.1 is loopback", LINUX, async t => {
  const { push, get } = await startSidecar(t);
  await push({
    filter_chains: ['SAME_IP_OR_LOOPBACK', 'EXTERNAL'].map(source_type => ({
      filter_chain_match: { source_type },
      ...chain(source_type),
    })),
  });
  t.equal((await get({ localAddress: '127.0.0.1' })).chain, 'SAME_IP_OR_LOOPBACK');
  t.equal((await get({ localAddress: '127.0.0.6' })).chain, 'EXTERNAL');
});

t.test("a Listener that sets no limit on headers has Envoy's", async t => {
  const server = () => http.createServer({ maxHeaderSize: 2 ** 17 }, echoRequest);
  const large = kb => ({ 'x-large': 'x'.repeat(kb * 1024) });
  const { get } = await startWith(t, {}, { server: server() });
  // `host` and `connection` are the other two.
  t.equal((await get({}, '/', many(98))).status, 200);
  t.match(await get({}, '/', many(99)), { status: 431, body: 'Request Header Fields Too Large' });
  t.equal((await get({}, '/', large(59))).status, 200);
  t.equal((await get({}, '/', large(60))).status, 431);

  const limits = {
    max_request_headers_kb: 70,
    common_http_protocol_options: { max_headers_count: 200 },
  };
  const raised = await startWith(t, limits, { server: server() });
  t.equal((await raised.get({}, '/', { ...many(150), ...large(62) })).status, 200);
});

t.test("a request that Envoy's codec would refuse gets the status's text", async t => {
  const { get, open } = await startWith(t, {
    common_http_protocol_options: { headers_with_underscores_action: 'REJECT_REQUEST' },
  });
  for (const headers of [{ host: 'a b' }, { x_a: '1' }, { connection: 'x-forwarded-for' }]) {
    t.match(await get({}, '/', headers), { status: 400, body: 'Bad Request' });
  }
  const answer = await (await open()).say('GET / HTTP/1.0\r\n\r\n');
  t.match(answer, /^HTTP\/1.1 426 .*\r\n\r\nUpgrade Required$/s);
});

t.test("`local_reply_config` applies to a route's own answers, and to timeouts", async t => {
  const server = http.createServer(() => {});
  const route = (prefix, action) => ({ match: { prefix }, ...action });
  const fields = {
    local_reply_config: {
      body_format: { text_format_source: { inline_string: '%RESPONSE_CODE% %LOCAL_REPLY_BODY%' } },
      mappers: [{ filter: { response_flag_filter: { flags: ['UT'] } }, status_code: 503 }],
    },
    routes: [
      route('/direct', { direct_response: { status: 200, body: { inline_string: 'fine' } } }),
      route('/old', { redirect: { path_redirect: '/new' } }),
      route('/slow', { route: { cluster: 'app', timeout: '1s' } }),
      route('/idle', { route: { cluster: 'app', idle_timeout: '1s' } }),
    ],
  };
  const { get, clock } = await startWith(t, fields, { server, manualClock: true });
  t.equal((await get({}, '/direct')).body, '200 fine');
  t.equal((await get({}, '/old')).body, '301 ');
  for (const [path, body] of [
    ['/slow', '503 upstream request timeout'],
    ['/idle', '504 stream timeout'],
  ]) {
    const answer = get({}, path);
    await once(server, 'request');
    await clock.advance(1000);
    t.equal((await answer).body, body);
  }
});

t.test('`request_timeout` holds while a filter waits for the body', async t => {
  const { open } = await startWith(t, {
    request_timeout: '0.05s',
    filters: [extAuthz({ with_request_body: { max_request_bytes: 10 } })],
  });
  const answer = await (
    await open()
  ).say('POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 5\r\n\r\n');
  t.match(answer, /^HTTP\/1.1 408 /);
});

t.test("only an internal caller's x-envoy-* orders are obeyed", async t => {
  const { get } = await startWith(t, {
    internal_address_config: { cidr_ranges: [{ address_prefix: '127.0.0.1', prefix_len: 32 }] },
  });
  const ordersFrom = async address => {
    const { seen, headers } = await get({}, '/', {
      'x-forwarded-for': address,
      'x-request-id': 'given',
      'x-envoy-upstream-rq-timeout-ms': '60000',
      'x-envoy-max-retries': '1',
      'x-envoy-force-trace': 'true',
    });
    const own = Object.entries(seen.headers).filter(([name]) => name.startsWith('x-envoy-'));
    return { ...Object.fromEntries(own), echoed: headers['x-request-id'] };
  };
  t.strictSame(await ordersFrom('127.0.0.1'), {
    'x-envoy-internal': 'true',
    'x-envoy-force-trace': 'true',
    'x-envoy-expected-rq-timeout-ms': '60000',
    echoed: 'given',
  });
  t.strictSame(await ordersFrom('192.0.2.1'), {
    'x-envoy-expected-rq-timeout-ms': '15000',
    echoed: undefined,
  });
});

const rbac = fields => named('rbac', 'filters.http.rbac.v3.RBAC', fields);
const within = (address_prefix, prefix_len) =>
  allowing({ remote_ip: { address_prefix, prefix_len } });

t.test("a plaintext caller's x-forwarded-for can only count against it", async t => {
  const statusesUnder = async config => {
    const { get } = await startWith(t, { filters: [rbac(config)] });
    const claims = [{}, { 'x-forwarded-for': '192.0.2.1' }, { 'x-forwarded-for': '198.51.100.1' }];
    return Promise.all(claims.map(async headers => (await get({}, '/', headers)).status));
  };
  const denying = ({ rules }) => ({ rules: { ...rules, action: 'DENY' } });
  t.same(await statusesUnder(within('192.0.2.0', 24)), [403, 403, 403], 'a claim opens nothing');
  t.same(
    await statusesUnder(within('127.0.0.0', 8)),
    [200, 403, 403],
    "nor does a proxy's address",
  );
  t.same(await statusesUnder(denying(within('192.0.2.0', 24))), [200, 403, 200]);
  t.same(await statusesUnder(denying(within('127.0.0.0', 8))), [403, 403, 403]);
});

t.test("a matcher that denies by a certificate's names denies a plaintext caller", async t => {
  const act = action => ({
    action: {
      name: action,
      typed_config: {
        '@type': 'type.googleapis.com/envoy.config.rbac.v3.Action',
        name: action,
        action,
      },
    },
  });
  for (const name of ['UriSan', 'DnsSan', 'Subject']) {
    const input = named('input', `matching.common_inputs.ssl.v3.${name}Input`);
    const predicate = { single_predicate: { input, value_match: { contains: 'banned' } } };
    const matcher = {
      matcher_list: { matchers: [{ predicate, on_match: act('DENY') }] },
      on_no_match: act('ALLOW'),
    };
    const plain = chain('http', { filters: [rbac({ matcher })] });
    const { push, get } = await startSidecar(t);
    await push({
      listener_filters: [tlsInspector()],
      filter_chains: [
        {
          ...plain,
          filter_chain_match: { transport_protocol: 'tls' },
          transport_socket: downstreamTls(),
        },
        plain,
      ],
    });
    t.equal((await get({ tls: callerTls('web') })).status, 200, name);
    t.equal((await get()).status, 403, name);
  }
});
