'use strict';

// Internal redirects, gRPC timeouts, the router's header checks and response rate limits.
const t = require('tap');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { startGateway } = require('../support/gateway');
const { startHttpBackend, startHttpMesh } = require('../support/http');

const filter = (name, type, fields) => ({
  name,
  typed_config: {
    '@type': `type.googleapis.com/envoy.extensions.filters.http.${name}.v3.${type}`,
    ...fields,
  },
});

/** `/go/<status>?<location>` redirects. */
function redirecting(req, res, echo) {
  const [, status, location] = /^\/go\/(\d+)\?(.*)/.exec(req.url) ?? [];
  if (!status) return echo();
  req.resume();
  res.writeHead(Number(status), { location, 'x-grant': 'signed' }).end('moved');
}

async function start(t, options) {
  const mesh = await startHttpMesh(t, options);
  const backend = await startHttpBackend(t, 'backend', redirecting);
  await mesh.controlPlane.push(service('orders', [backend]));
  await mesh.echo('http://orders/');
  let hosts = 0;
  const configure = async (table, http_filters) => {
    const name = `host-${++hosts}`;
    const connectionManager = http_filters && { http_filters };
    await mesh.controlPlane.push([listener(name, { connectionManager }), routes(name, table)]);
    return `http://${name}`;
  };
  return {
    ...mesh,
    backend,
    configure,
    acting: action => configure([route('orders', { action })]),
  };
}

t.test('a redirect that the policy covers is followed, and any other is passed on', async t => {
  const { fetch, failure, acting } = await start(t);
  const policy = fields => ({ internal_redirect_policy: fields });
  const TO = 'http://orders/blob';
  for (const [action, path, expected] of [
    [policy({}), `/go/302?${TO}`, 200],
    [{ internal_redirect_action: 'HANDLE_INTERNAL_REDIRECT' }, `/go/302?${TO}`, 200],
    [{ max_internal_redirects: 3 }, `/go/302?${TO}`, 302],
    [policy({}), `/go/301?${TO}`, 301],
    [policy({}), '/go/302?/relative', 302],
    [policy({}), '/go/302?https://orders/blob', 302],
    [policy({}), '/go/302?SELF/go/302?SELF/blob', 302],
    [policy({ max_internal_redirects: 2 }), '/go/302?SELF/go/302?SELF/blob', 200],
  ]) {
    const origin = await acting(action);
    const response = await fetch(origin + path.replaceAll('SELF', origin), { redirect: 'manual' });
    await response.arrayBuffer();
    t.equal(response.status, expected, `${JSON.stringify(action)} ${path}`);
  }

  const origin = await acting(policy({ predicates: [{ name: 'previous_routes' }] }));
  t.match((await failure(origin)).message, 'internal_redirect_policy.predicates is not supported');
});

t.test("a gateway's caller never learns where a followed redirect led", async t => {
  const internal_redirect_policy = {
    redirect_response_codes: [303, 307],
    response_headers_to_copy: ['X-Grant'],
  };
  const mark = value => ({ response_headers_to_add: [{ header: { key: 'x-route', value } }] });
  const table = [
    route('edge', { match: { prefix: '/go' }, action: { internal_redirect_policy }, ...mark('1') }),
    route('edge', mark('2')),
  ];
  const { backend, send } = await startGateway(t, {}, { routes: routes('edge', table) });
  backend.handler = redirecting;
  const post = { method: 'POST', body: 'data', headers: { host: 'edge' } };

  const { seen, headers } = await send('/go/303?http://store/blob?key=1', post);
  t.has(seen, { method: 'GET', url: '/blob?key=1', body: '' });
  t.has(seen.headers, { host: 'store', 'x-grant': 'signed' });
  t.equal(seen.headers['x-envoy-original-url'], 'http://edge/go/303?http://store/blob?key=1');
  t.strictSame([headers.location, headers['x-route']], [undefined, '2']);

  const refused = await send('/go/307?http://store/a%2fb');
  t.strictSame([refused.status, refused.headers.location], [502, undefined]);
});

t.test(
  "a gRPC request's timeout comes from its `grpc-timeout`, where the route says so",
  async t => {
    const { echo, acting } = await start(t);
    const stream = max_stream_duration => ({ timeout: '1s', max_stream_duration });
    // Each row has the route, the caller's timeout, the endpoint's, and the route's own in force.
    for (const [action, asked, told, expected] of [
      [{ timeout: '1s' }, '9S', '9S', '1000'],
      [{ timeout: '1s', max_grpc_timeout: '0s' }, undefined, undefined, undefined],
      [{ timeout: '1s', max_grpc_timeout: '0s' }, '9S', '9S', '9000'],
      [{ max_grpc_timeout: '5s' }, 'soon', '5000m', '5000'],
      [{ max_grpc_timeout: '0s', grpc_timeout_offset: '2s' }, '9S', '7000m', '7000'],
      [stream({}), '9S', '9S', undefined],
      [stream({ grpc_timeout_header_max: '5s', grpc_timeout_header_offset: '1s' }), '9S', '4000m'],
      [stream({ grpc_timeout_header_max: '5s', max_stream_duration: '8s' }), undefined, '8000m'],
    ]) {
      const sent = { 'content-type': 'application/grpc', ...(asked && { 'grpc-timeout': asked }) };
      const { headers } = await echo(await acting(action), { headers: sent });
      const seen = [headers['grpc-timeout'], headers['x-envoy-expected-rq-timeout-ms']];
      t.strictSame(seen, [told, expected], `${JSON.stringify(action)} ${asked}`);
    }
  },
);

t.test(
  "the router checks the headers that it is told to, and keeps a caller's timeout",
  async t => {
    const { fetch, echo, configure } = await start(t);
    const strict_check_headers = ['x-envoy-max-retries', 'x-envoy-retry-on'];
    const origin = await configure('orders', [
      filter('router', 'Router', { strict_check_headers, respect_expected_rq_timeout: true }),
    ]);
    for (const [headers, status] of [
      [{ 'x-envoy-max-retries': '2', 'x-envoy-retry-on': '5xx, reset' }, 200],
      [{ 'x-envoy-max-retries': 'two' }, 400],
      [{ 'x-envoy-retry-on': '5xx,unavailable' }, 400],
      [{ 'x-envoy-retry-grpc-on': 'unchecked' }, 200],
    ]) {
      t.equal((await fetch(origin, { headers, method: 'HEAD' })).status, status);
    }
    const headers = { 'x-envoy-expected-rq-timeout-ms': '7000' };
    t.has((await echo(origin, { headers })).headers, headers);
  },
);

t.test('retries leave a priority as often as `previous_priorities` says', async t => {
  const { controlPlane, backend, whoAnswers, configure } = await start(t);
  const failing = await startHttpBackend(t, 'failing', (_, res) => res.writeHead(500).end());
  const [first, second] = [failing, backend].map(each => endpoints('', [each]).endpoints[0]);
  const tiers = { ...endpoints('tiers', []), endpoints: [first, { ...second, priority: 1 }] };
  await controlPlane.push(cluster('tiers'), tiers);
  const typed_config = {
    '@type':
      'type.googleapis.com/envoy.extensions.retry.priority.previous_priorities.v3.PreviousPrioritiesConfig',
    update_frequency: 2,
  };
  const retry_policy = { retry_on: '5xx', num_retries: 3, retry_priority: { typed_config } };
  const origin = await configure([route('tiers', { action: { retry_policy } })]);
  t.strictSame([await whoAnswers(origin), failing.requests.length], ['backend', 2]);
});

t.test('a fault can slow a body down, or abort with a body of its own', async t => {
  const { fetch, backend, clock, configure } = await start(t, { manualClock: true });
  const percentage = { numerator: 100 };
  const faulty = fields =>
    configure('orders', [filter('fault', 'HTTPFault', fields), filter('router', 'Router')]);
  const body = Buffer.from(Array.from({ length: 200 * 1024 }, (_, i) => i % 251));
  backend.handler = (_, res) => res.end(body);

  const response = await fetch(
    await faulty({ response_rate_limit: { percentage, fixed_limit: { limit_kbps: 100 } } }),
  );
  const began = clock.now();
  let received;
  response.arrayBuffer().then(bytes => (received = Buffer.from(bytes)));
  await until(() => (clock.advance(50), received));
  t.ok(received.equals(body));
  t.ok(clock.now() - began >= 2000);

  const abort = { percentage, http_status: 418, response_body: 'teapot' };
  t.equal(await (await fetch(await faulty({ abort }))).text(), 'teapot');
});

t.test(
  'a route whose cluster we cannot choose fails, and no later route takes its place',
  async t => {
    const { failure, configure } = await start(t);
    const inline_cluster_specifier_plugin = { extension: { name: 'lua' } };
    const chosen = { match: { prefix: '/' }, route: { inline_cluster_specifier_plugin } };
    const { message } = await failure(await configure([chosen, route('orders')]));
    t.match(message, 'inline_cluster_specifier_plugin');
  },
);
