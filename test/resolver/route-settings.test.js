'use strict';

// The settings of a route that gRPC's own clients ignore, on gRPC calls.
const { once } = require('node:events');
const http2 = require('node:http2');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { ca, upstreamTls } = require('../security/support');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');

const { status } = grpc;
const PATH = '/test.Service/Call';
const OK_HEAD = { ':status': 200, 'content-type': 'application/grpc' };
const same = bytes => bytes;
const add = (key, value, more) => ({ header: { key, value }, ...more });
const OVERWRITE = { append_action: 'OVERWRITE_IF_EXISTS_OR_ADD' };
const typed = (name, fields) => ({
  '@type': `type.googleapis.com/envoy.extensions.${name}`,
  ...fields,
});
const faulty = fields => ({
  http_filters: [
    { name: 'fault', typed_config: typed('filters.http.fault.v3.HTTPFault', fields) },
    { name: 'router', typed_config: typed('filters.http.router.v3.Router') },
  ],
});
const MUTATION = 'filters.http.header_mutation.v3.HeaderMutation';
const mutation = (type, request_mutations) => typed(type, { mutations: { request_mutations } });
const mutating = (...list) => ({
  http_filters: [{ name: 'm', typed_config: mutation(MUTATION, list) }, faulty().http_filters[1]],
});
const IDENTITY = ca.issue({ dns: Array.from({ length: 7 }, (_, i) => `orders-${i + 1}`) });
const ownTls = () => ({ dial: { credentials: grpc.credentials.createSsl(Buffer.from(ca.cert)) } });
const ALWAYS = { percentage: { numerator: 100 } };

/** Ways for a backend to answer, once a request has ended. */
const answer =
  (headers, body = 'ok') =>
  stream => {
    stream.respond({ ...OK_HEAD, ...headers }, { waitForTrailers: true });
    stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': 0, 'x-both': 'trailer' }));
    const prefix = Buffer.alloc(5);
    prefix.writeUInt32BE(body.length, 1);
    stream.end(Buffer.concat([prefix, Buffer.from(body)]));
  };
const fail = (code, headers) => stream =>
  stream.respond({ ...OK_HEAD, 'grpc-status': code, ...headers }, { endStream: true });
const reset = stream => stream.close(http2.constants.NGHTTP2_INTERNAL_ERROR);
const bare = code => stream => stream.respond({ ':status': code }, { endStream: true });
const hang = () => {};

/** A bare HTTP/2 server, which shows exactly what was sent. It follows `script`, and then answers. */
async function startBackend(t, tls) {
  const server = tls
    ? http2.createSecureServer({ cert: IDENTITY.cert, key: IDENTITY.key })
    : http2.createServer();
  const backend = { calls: [], script: [] };
  server.on('session', session => t.teardown(() => session.destroy()));
  server.on('stream', (stream, headers) => {
    const call = { headers, stream, body: '', ended: false };
    backend.calls.push(call);
    stream.on('error', () => {}).on('data', chunk => (call.body += chunk.subarray(5)));
    stream.on('end', () => {
      if (stream.closed || stream.aborted) return;
      call.ended = true;
      (backend.script.shift() ?? answer())(stream);
    });
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close());
  const { port } = server.address();
  return Object.assign(backend, { port, address: `127.0.0.1:${port}` });
}

/** `configure` gives a caller of a new target, whose one route has `fields`. */
async function start(t, { tls, ...options } = {}) {
  const mesh = await startMesh(t, { manualClock: true, ...options });
  const [backend, other] = await Promise.all([startBackend(t, tls), startBackend(t)]);
  await mesh.controlPlane.push([
    [cluster('main'), endpoints('main', [backend])],
    [cluster('other'), endpoints('other', [other])],
    [cluster('both'), endpoints('both', [backend, other])],
    [cluster('ring', { lb_policy: 'RING_HASH' }), endpoints('ring', [backend, other])],
  ]);
  let targets = 0;
  const configure = async (fields, { connectionManager, dial, ...table } = {}) => {
    const name = `orders-${++targets}`;
    const list = Array.isArray(fields) ? fields : [route('main', fields)];
    await mesh.controlPlane.push([
      listener(name, { connectionManager }),
      routes(name, list, table),
    ]);
    backend.calls.length = other.calls.length = 0;
    return Object.assign(mesh.dial(name, dial), { name });
  };
  return { ...mesh, backend, other, configure };
}

/** A call that streams both ways. `done` resolves with its status, and the response's `headers`. */
function open({ client }, metadata = {}, options = {}) {
  const sent = new grpc.Metadata();
  for (const [key, value] of Object.entries(metadata)) sent.set(key, value);
  const call = client.makeBidiStreamRequest(PATH, same, same, sent, options);
  let headers;
  call.on('error', () => {}).on('metadata', received => (headers = received.toJSON()));
  call.done = new Promise(resolve => call.on('status', end => resolve({ ...end, headers })));
  return call.resume();
}

for (const profile of ['grpc', 'envoy']) {
  t.test(`headers are edited at every level, in Envoy's order (${profile})`, async t => {
    const { backend, configure } = await start(t, { profile });
    const edits = level => ({
      request_headers_to_add: [add('x-order', level)],
      request_headers_to_remove: [`x-${level}`],
      response_headers_to_add: [add('x-order', level)],
      response_headers_to_remove: [`x-${level}`],
    });
    const clusters = [{ name: 'main', weight: 1, ...edits('cluster') }];
    const caller = await configure(
      { ...edits('route'), route: { weighted_clusters: { clusters } } },
      { ...edits('table'), virtualHost: edits('host') },
    );
    const secrets = { 'x-cluster': '1', 'x-route': '1', 'x-host': '1', 'x-table': '1' };
    const left = headers => Object.keys(secrets).filter(name => name in headers);
    backend.script.push(answer(secrets), fail(status.NOT_FOUND, secrets));

    const { headers, metadata } = await open(caller, secrets).end().done;
    t.equal(backend.calls[0].headers['x-order'], 'cluster,route,host,table');
    t.strictSame(left(backend.calls[0].headers), []);
    t.strictSame(headers['x-order'], ['cluster', 'route', 'host', 'table']);
    t.strictSame(left(headers), []);
    t.strictSame(metadata.getMap(), { 'x-both': 'trailer' }, 'trailers are left alone');

    const { trailers } = await caller.failure();
    t.equal(trailers['x-order'], 'cluster', 'a response of trailers alone is edited');
    t.strictSame(left(trailers), []);
  });
}

t.test('an edit reaches the headers that credentials and grpc-js add', async t => {
  const { backend, configure } = await start(t, { tls: true });
  const credentials = grpc.credentials.createFromMetadataGenerator((_, done) => {
    const metadata = new grpc.Metadata();
    metadata.set('authorization', 'Bearer secret');
    done(null, metadata);
  });
  const seen = async (fields, metadata, connectionManager) => {
    const caller = await configure(fields, { ...ownTls(), connectionManager });
    const { code } = await open(caller, metadata, { credentials }).end().done;
    t.equal(code, status.OK);
    return backend.calls[0].headers;
  };
  t.equal((await seen({})).authorization, 'Bearer secret');

  const names = ['authorization', 'user-agent', 'key-bin'];
  const removed = await seen({ request_headers_to_remove: names }, { 'key-bin': Buffer.from('a') });
  t.strictSame(
    names.filter(name => name in removed),
    [],
  );

  const added = await seen({
    request_headers_to_add: [
      add('authorization', 'Basic other', OVERWRITE),
      add('user-agent', 'mesh'),
      add('x-copy', '%REQ(:path)% %PROTOCOL% %UPSTREAM_CLUSTER%'),
      // Node throws on each of these, if they are passed on as they are.
      ...[add('etag', 'a'), add('etag', 'b'), add('te', 'gzip'), add('proxy-connection', 'x')],
    ],
  });
  t.equal(added.authorization, 'Basic other');
  t.match(added['user-agent'], /^grpc-node-js\/[\d.]+,mesh$/);
  t.equal(added['x-copy'], `${PATH} HTTP/2 main`);
  t.strictSame([added.etag, added.te], ['a,b', 'trailers']);

  const mutated = async edit => (await seen({}, {}, mutating(edit))).authorization;
  t.equal(await mutated({ remove: 'authorization' }), undefined);
  t.equal(await mutated({ append: add('authorization', 'Basic other', OVERWRITE) }), 'Basic other');
  const ours = append_action => ({ append: add('authorization', 'ours', { append_action }) });
  t.equal(await mutated(ours('OVERWRITE_IF_EXISTS')), 'ours');
  t.equal(await mutated(ours('ADD_IF_ABSENT')), 'Bearer secret');
});

t.test('the path and the host are rewritten, once for each attempt', async t => {
  const { backend, configure } = await start(t);
  const regex_rewrite = { pattern: { regex: '^/test' }, substitution: '/v2' };
  const retry_policy = { retry_on: 'unavailable' };
  const caller = await configure(
    {
      request_headers_to_add: [add('x-added', '1')],
      action: { regex_rewrite, host_rewrite_header: 'x-to', retry_policy },
    },
    { virtualHost: { include_request_attempt_count: true } },
  );
  backend.script.push(fail(status.UNAVAILABLE));
  t.equal(await caller.whoAnswers({ metadata: { 'x-to': 'inner' } }), 'ok');
  const expected = { ':path': '/v2.Service/Call', ':authority': 'inner', 'x-added': '1' };
  t.has(
    backend.calls.map(({ headers }) => headers),
    ['1', '2'].map(count => ({ ...expected, 'x-envoy-attempt-count': count })),
  );
  t.match(await caller.failure({ metadata: { 'x-to': 'a/b' } }), {
    code: status.INTERNAL,
    details: 'which is not valid',
  });
  t.equal(backend.calls.length, 2);
});

t.test('a call that cannot be rewritten is not held against its endpoint', async t => {
  const { controlPlane, configure } = await start(t, { profile: 'envoy' });
  const outlier_detection = { consecutive_5xx: 1, max_ejection_percent: 100 };
  const common_lb_config = { healthy_panic_threshold: { value: 0 } };
  await controlPlane.push(cluster('main', { outlier_detection, common_lb_config }));
  const caller = await configure({ action: { host_rewrite_header: 'x-to' } });
  t.same(await caller.tally(3, { metadata: { 'x-to': 'a/b' } }), { INTERNAL: 3 });
  t.equal(await caller.whoAnswers(), 'ok');
});

t.test("only a trusted server may rewrite a host that the caller's own TLS protects", async t => {
  const outcomeWith = async serverFeatures => {
    const { backend, configure } = await start(t, { serverFeatures, tls: true });
    const action = { host_rewrite_literal: 'tenant' };
    const { details } = await (await configure({ action }, ownTls())).call();
    return { details, hosts: backend.calls.map(({ headers }) => headers[':authority']) };
  };
  const refused = await outcomeWith([]);
  t.match(refused.details, /host_rewrite_literal.*trusted_xds_server/);
  t.strictSame(refused.hosts, []);
  t.strictSame((await outcomeWith(['trusted_xds_server'])).hosts, ['tenant']);
});

t.test('a fault hits only the calls in its scope, and can slow a response', async t => {
  const { backend, clock, configure } = await start(t);
  const abort = { ...ALWAYS, grpc_status: status.ABORTED };
  const NODE = 'x-envoy-downstream-service-node';
  const exact = (name, value) => ({ headers: [{ name, string_match: { exact: value } }] });
  for (const [scope, inside, outside] of [
    [exact('x-chaos', '1'), { metadata: { 'x-chaos': '1' } }, {}],
    [exact(':path', '/a/B'), { path: '/a/B' }, {}],
    [{ downstream_nodes: ['n'] }, { metadata: { [NODE]: 'n' } }, { metadata: { [NODE]: 'm' } }],
    [{ upstream_cluster: 'other' }, { path: '/other/B' }, {}],
  ]) {
    const table = [route('other', { match: { prefix: '/other' } }), route('main')];
    const caller = await configure(table, { connectionManager: faulty({ abort, ...scope }) });
    const codes = [(await caller.call(inside)).code, (await caller.call(outside)).code];
    t.strictSame(codes, [status.ABORTED, status.OK], JSON.stringify(scope));
  }

  const response_rate_limit = { ...ALWAYS, fixed_limit: { limit_kbps: 1 } };
  const caller = await configure({}, { connectionManager: faulty({ response_rate_limit }) });
  backend.script.push(answer({}, 'x'.repeat(2048)));
  const began = clock.now();
  const call = caller.call();
  await until(() => backend.calls[0]?.ended);
  await until(() => (clock.advance(100), call.settled));
  t.equal((await call).name.length, 2048);
  t.ok(clock.now() - began >= 2000);
});

t.test("under `envoy`, a call's timeouts take Envoy's precedence", async t => {
  const { backend, clock, configure } = await start(t, { profile: 'envoy' });
  const stream = max_stream_duration => ({ timeout: '1s', max_stream_duration });
  const MINUTE = 60_000;
  // Each row has the route, the caller's own timeout, and the seconds that the backend is told of.
  for (const [action, timeoutMs, told] of [
    [{}, Infinity, undefined],
    [stream({}), Infinity, undefined],
    [stream({ max_stream_duration: '40s' }), Infinity, 40],
    [stream({ max_stream_duration: '40s', grpc_timeout_header_max: '0s' }), MINUTE, 60],
    [stream({ max_stream_duration: '40s', grpc_timeout_header_max: '20s' }), Infinity, 40],
    [stream({ grpc_timeout_header_max: '30s', grpc_timeout_header_offset: '10s' }), MINUTE, 20],
    [{ timeout: '1s', max_grpc_timeout: '0s' }, Infinity, undefined],
    [{ timeout: '1s', max_grpc_timeout: '30s' }, Infinity, 30],
    [{ max_grpc_timeout: '0s', grpc_timeout_offset: '20s' }, MINUTE, 40],
  ]) {
    await (await configure({ action })).whoAnswers({ timeoutMs });
    const header = backend.calls[0].headers['grpc-timeout'];
    t.equal(header && Math.ceil(parseInt(header) / 10_000) * 10, told, JSON.stringify(action));
  }

  const call = open(await configure({ action: { timeout: '1s' } }));
  backend.script.push(hang);
  call.write(Buffer.from('a'));
  await until(() => backend.calls[0]?.body);
  clock.advance(5000);
  call.end();
  await until(() => backend.calls[0].ended, '`timeout` to wait for the end of the request');
  clock.advance(1000);
  t.match(await call.done, { code: status.DEADLINE_EXCEEDED, details: "route's timeout of 1s" });
});

t.test('a stream ends when it has been idle for too long, and not before', async t => {
  const { backend, clock, configure } = await start(t);
  const call = open(await configure({ action: { idle_timeout: '1s' } }));
  for (const body of ['a', 'aa', 'aaa']) {
    call.write(Buffer.from('a'));
    await until(() => backend.calls[0]?.body === body);
    clock.advance(900);
  }
  clock.advance(100);
  t.match(await call.done, { code: status.DEADLINE_EXCEEDED, details: 'idle timeout of 1s' });
});

t.test("a call is retried on the route's conditions, and on no other", async t => {
  const { backend, clock, configure } = await start(t);
  const retrying = (retry_on, more) =>
    configure({
      action: { retry_policy: { retry_on, retry_back_off: { base_interval: '0.001s' }, ...more } },
    });
  const marked = [{ name: 'x-again', present_match: true }];
  const PUSHBACK = 'grpc-retry-pushback-ms';
  const HEARSAY = { 'grpc-message': 'Received HTTP status code 502' };
  const UNTYPED = { 'content-type': undefined };
  for (const [title, policy, first, attempts, metadata] of [
    ['a reset', ['reset'], reset, 2],
    ['a reset, under 5xx', ['5xx'], reset, 2],
    ['a reset, not under connect-failure', ['connect-failure'], reset, 1],
    ["a proxy's 502", ['gateway-error'], bare(502), 2],
    ["a proxy's 403", ['gateway-error'], bare(403), 1],
    ['a status, not under 5xx', ['5xx'], fail(status.UNAVAILABLE), 1],
    ["nor a backend's word of a proxy's 502", ['5xx'], fail(status.UNAVAILABLE, HEARSAY), 1],
    ['a status with no content type is no reset', ['reset'], fail(5, UNTYPED), 1],
    [
      'a header',
      ['retriable-headers', { retriable_headers: marked }],
      fail(5, { 'x-again': 1 }),
      2,
    ],
    ['no header', ['retriable-headers', { retriable_headers: marked }], fail(5), 1],
    [
      'a request',
      ['internal', { retriable_request_headers: marked }],
      fail(13),
      2,
      { 'x-again': '' },
    ],
    ['another request', ['internal', { retriable_request_headers: marked }], fail(13), 1],
    ['a pushback that is no number', ['internal'], fail(13, { [PUSHBACK]: 'soon' }), 1],
  ]) {
    const caller = await retrying(...policy);
    backend.script.push(first);
    const { code, trailers } = await caller.call({ metadata });
    t.strictSame([backend.calls.length, code === status.OK], [attempts, attempts === 2], title);
    t.not(trailers[PUSHBACK], '-1', 'the caller sees no trailer of ours');
  }

  const caller = await retrying('reset', { per_try_timeout: '1s' });
  backend.script.push(hang, hang);
  const call = caller.call();
  for (const attempt of [0, 1]) {
    await until(() => backend.calls[attempt]?.ended);
    clock.advance(1000);
  }
  t.match(await call, { code: status.DEADLINE_EXCEEDED, details: 'per-try timeout of 1s' });
});

t.test(
  "Istio's default policy retries each kind of call elsewhere, until it is answered",
  async t => {
    const { backend, other, configure } = await start(t);
    const retry_policy = {
      retry_on: 'connect-failure,refused-stream,unavailable,cancelled,retriable-status-codes',
      num_retries: 2,
      retry_host_predicate: [{ name: 'envoy.retry_host_predicates.previous_hosts' }],
      host_selection_retry_max_attempts: 5,
      retry_back_off: { base_interval: '0.001s' },
    };
    const caller = await configure(
      [route('both', { action: { timeout: '0s', max_grpc_timeout: '0s', retry_policy } })],
      { virtualHost: { include_request_attempt_count: true } },
    );
    await until(async () => (await caller.call(), backend.calls.length && other.calls.length));
    const script = (other.script = backend.script);
    const lost = fail(status.UNAVAILABLE);
    const refuse = stream => stream.close(http2.constants.NGHTTP2_REFUSED_STREAM);
    const late = stream => {
      stream.respond(OK_HEAD, { waitForTrailers: true });
      stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': 14 })).end();
    };
    // A server that calls others may pass on the metadata of a call that was itself retried.
    const forwarded = { 'grpc-previous-rpc-attempts': '2' };
    for (const [title, answers, counts, code, metadata] of [
      ['one failure', [lost], '12', status.OK],
      ['three failures', [lost, fail(status.CANCELLED), lost], '123', status.UNAVAILABLE],
      ['another status', [fail(status.INTERNAL)], '1', status.INTERNAL],
      ['a reset', [reset], '1', status.INTERNAL],
      ["a proxy's 500", [bare(500)], '1', status.UNKNOWN],
      ['a failure after headers', [late], '1', status.UNAVAILABLE],
      ['a refused stream, whose first retry is free', [refuse, lost], '112', status.OK, forwarded],
    ]) {
      backend.calls.length = other.calls.length = 0;
      script.push(...answers);
      const call = open(caller, metadata);
      call.write(Buffer.from('a'));
      t.equal((await call.end().done).code, code, title);
      const countsAt = ({ calls }) => calls.map(({ headers }) => headers['x-envoy-attempt-count']);
      t.equal([backend, other].flatMap(countsAt).sort().join(''), counts);
      t.ok([...backend.calls, ...other.calls].every(({ body }) => body === 'a'));
      if (counts === '12') t.equal(backend.calls.length, 1, 'the retry avoids the failed endpoint');
    }
  },
);

t.test('a retry that follows new routes takes their policy, even if they have none', async t => {
  const { controlPlane, backend, other, configure } = await start(t);
  const retry_policy = { retry_on: 'internal', num_retries: 3 };
  const caller = await configure({ action: { retry_policy } });
  backend.script.push(hang);
  const call = caller.call();
  await until(() => backend.calls[0]?.ended);
  await controlPlane.push(routes(caller.name, 'other'));
  await until(async () => (await caller.call(), other.calls.length > 0));
  other.calls.length = 0;
  other.script.push(fail(status.INTERNAL));
  fail(status.INTERNAL)(backend.calls[0].stream);
  t.strictSame([(await call).code, other.calls.length], [status.INTERNAL, 1]);
});

t.test('a retry that follows new routes loses the mutations of its old one', async t => {
  const { controlPlane, backend, other, configure } = await start(t);
  const m = mutation(`${MUTATION}PerRoute`, [
    { append: add('x-key', 'old') },
    { remove: 'x-mine' },
  ]);
  const caller = await configure(
    { action: { retry_policy: { retry_on: 'internal' } }, typed_per_filter_config: { m } },
    { connectionManager: mutating({ append: add('x-seen', '%REQ(x-seen)%+') }) },
  );
  backend.script.push(hang);
  const call = caller.call({ metadata: { 'x-mine': '1' } });
  await until(() => backend.calls[0]?.ended);
  await controlPlane.push(routes(caller.name, 'other'));
  await until(async () => (await caller.call(), other.calls.length > 0));
  fail(status.INTERNAL)(backend.calls[0].stream);
  t.equal((await call).code, status.OK);
  const { 'x-key': key, 'x-mine': mine, 'x-seen': marks } = other.calls.at(-1).headers;
  t.strictSame([key, mine, marks], [undefined, '1', '+']);
});

t.test("each attempt and each mirror meets its own cluster's filters, as they are now", async t => {
  const { controlPlane, backend, other, clock, configure } = await start(t);
  const caller = await configure({
    action: {
      request_mirror_policies: [{ cluster: 'other' }],
      retry_policy: { retry_on: 'unavailable' },
    },
  });
  for (const key of ['first', 'second']) {
    const [filter] = mutating({ append: add('x-key', `${key} %UPSTREAM_CLUSTER%`) }).http_filters;
    const type = 'upstreams.http.v3.HttpProtocolOptions';
    const settings = {
      explicit_http_config: { http2_protocol_options: {} },
      http_filters: [filter],
    };
    const typed_extension_protocol_options = {
      [`envoy.extensions.${type}`]: typed(type, settings),
    };
    await controlPlane.push(
      ['main', 'other'].map(name => cluster(name, { typed_extension_protocol_options })),
    );
    backend.calls.length = other.calls.length = 0;
    backend.script.push(fail(status.UNAVAILABLE));
    await caller.whoAnswers();
    await until(() => (clock.advance(20), other.calls[0]?.ended));
    t.strictSame(
      [...backend.calls, ...other.calls].map(({ headers }) => headers['x-key']),
      [`${key} main`, `${key} main`, `${key} other`],
    );
  }
});

t.test('a cookie keeps calls on one endpoint, and a retry avoids the one that failed', async t => {
  const { backend, other, configure } = await start(t);
  const retry_policy = {
    retry_on: 'unavailable',
    retry_host_predicate: [{ name: 'envoy.retry_host_predicates.previous_hosts' }],
    host_selection_retry_max_attempts: 50,
  };
  const hash_policy = [{ cookie: { name: 'id', ttl: '60s' } }];
  const caller = await configure([route('ring', { action: { hash_policy, retry_policy } })]);
  const { headers } = await open(caller).end().done;
  const metadata = { cookie: headers['set-cookie'][0].split(';')[0] };
  await caller.tally(15, { metadata });
  const [owner, spare] = backend.calls.length > 0 ? [backend, other] : [other, backend];
  t.strictSame([owner.calls.length, spare.calls.length], [16, 0]);

  owner.script.push(fail(status.UNAVAILABLE));
  await caller.whoAnswers({ metadata });
  t.strictSame([owner.calls.length, spare.calls.length], [17, 1]);
});

t.test('a cookie policy does not move the keys of the policies beside it', async t => {
  const { backend, configure } = await start(t);
  const places = async (...hash_policy) => {
    const caller = await configure([route('ring', { action: { hash_policy } })]);
    for (let i = 0; i < 12; i++) await caller.whoAnswers({ metadata: { key: [`${i}`, 'eu'] } });
    return backend.calls.map(({ headers }) => headers.key);
  };
  const byKey = { header: { header_name: 'key' } };
  t.strictSame(await places({ cookie: { name: 'absent' } }, byKey), await places(byKey));
});

t.test('retries leave a priority as often as `previous_priorities` says', async t => {
  const { controlPlane, backend, other, configure } = await start(t);
  const [first] = endpoints('tiers', [backend]).endpoints;
  const [second] = endpoints('tiers', [other]).endpoints;
  const tiers = { ...endpoints('tiers', []), endpoints: [first, { ...second, priority: 1 }] };
  await controlPlane.push(cluster('tiers'), tiers);
  const typed_config = typed('retry.priority.previous_priorities.v3.PreviousPrioritiesConfig', {
    update_frequency: 2,
  });
  const retry_policy = { retry_on: 'internal', num_retries: 3, retry_priority: { typed_config } };
  const caller = await configure([route('tiers', { action: { retry_policy } })]);
  backend.script.push(fail(status.INTERNAL), fail(status.INTERNAL));
  await caller.whoAnswers();
  t.strictSame([backend.calls.length, other.calls.length], [2, 1]);
});

t.test('a mirror gets one edited copy of a call, and its answer is dropped', async t => {
  const { backend, other, clock, configure } = await start(t);
  const caller = await configure({
    request_headers_to_remove: ['x-secret'],
    action: {
      request_mirror_policies: [{ cluster: 'other' }],
      retry_policy: { retry_on: 'unavailable' },
    },
  });
  backend.script.push(fail(status.UNAVAILABLE));
  other.script.push(fail(status.INTERNAL));
  const sent = { request: Buffer.from('body'), metadata: { 'x-secret': '1' } };
  t.equal(await caller.whoAnswers(sent), 'ok');
  await until(() => (clock.advance(20), other.calls[0]?.ended));
  t.has(other.calls, [{ body: 'body', headers: { ':authority': `${caller.name}-shadow` } }]);
  t.strictSame([other.calls.length, other.calls[0].headers['x-secret']], [1, undefined]);

  const cut = open(caller);
  cut.write(Buffer.from('half'));
  await until(() => other.calls[1]?.body);
  cut.cancel();
  await until(() => other.calls[1].stream.closed);
  t.equal(other.calls[1].stream.rstCode, http2.constants.NGHTTP2_CANCEL, 'so is a cancellation');
});

t.test('a call over TLS is never mirrored in plaintext', async t => {
  const { controlPlane, other, clock, warnings, configure } = await start(t, { tls: true });
  const trust = { match_subject_alt_names: [{ exact: 'orders-1' }] };
  await controlPlane.push(cluster('main', { transport_socket: upstreamTls({ trust }) }));
  const caller = await configure({ action: { request_mirror_policies: [{ cluster: 'other' }] } });
  t.equal(await caller.whoAnswers(), 'ok');
  await until(() => (clock.advance(20), /not mirrored to cluster "other"/.test(warnings.join())));
  t.strictSame(other.calls, []);
});

t.test('a setting that we lack fails its own route under `envoy`, by name', async t => {
  const retry_policy = { retry_on: 'reset', per_try_timeout: '1s' };
  const omit = [{ name: 'envoy.retry_host_predicates.omit_canary_hosts' }];
  const rows = [
    ['priority', { priority: 'HIGH' }],
    ['hedge_policy', { retry_policy, hedge_policy: { hedge_on_per_try_timeout: true } }],
    [
      'retry_policy.retry_host_predicate[0]',
      { retry_policy: { ...retry_policy, retry_host_predicate: omit } },
    ],
  ];
  const [envoy, gRpc] = [await start(t, { profile: 'envoy' }), await start(t)];
  for (const [field, action] of rows) {
    const table = [route('main', { match: { path: '/a/B' }, action }), route('main')];
    const caller = await envoy.configure(table);
    t.match((await caller.failure({ path: '/a/B' })).details, field);
    t.equal(await caller.whoAnswers(), 'ok');
    const explained = await envoy.xds.explain(caller.name, { path: '/a/B', probe: false });
    t.match(
      JSON.stringify(explained),
      `cannot forward gRPC calls: route.${field}`,
      '`explain` agrees',
    );
    t.equal(await (await gRpc.configure(table)).whoAnswers({ path: '/a/B' }), 'ok');
  }
});

t.test('under `envoy`, a direct response gives a call its status', async t => {
  const { configure } = await start(t, { profile: 'envoy' });
  const direct_response = { status: 403, body: { inline_string: 'closed' } };
  const caller = await configure([{ match: { prefix: '/' }, direct_response }]);
  for (const waitForReady of [false, true]) {
    const refusal = { code: status.PERMISSION_DENIED, details: 'closed' };
    t.has(await caller.failure({ waitForReady }), refusal);
  }
});

t.test('an empty filter chain implies the router, and a domain has one wildcard', async t => {
  const { controlPlane, configure } = await start(t);
  const caller = await configure({}, { connectionManager: { http_filters: [] } });
  t.equal(await caller.whoAnswers(), 'ok');
  for (const domain of ['**', '*a*', '*.a.*', '**a']) {
    const table = routes(caller.name, 'main', { virtualHost: { domains: [domain] } });
    t.match((await controlPlane.push(table)).errorDetail?.message, 'only one wildcard', domain);
  }
});
