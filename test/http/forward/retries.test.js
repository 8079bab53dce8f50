'use strict';

const { once } = require('node:events');
const http2 = require('node:http2');
const t = require('tap');
const { until } = require('../../support/caller');
const { URL, script, startOrders, track } = require('../../support/forwarding');
const { startHttpBackend } = require('../../support/http');

const QUICK = { retry_back_off: { base_interval: '0.001s' } };
const retrying = (retry_on, more) => ({ retry_policy: { retry_on, ...QUICK, ...more } });
const reset = req => req.socket.destroy();
const grpc = status => [200, { 'grpc-status': status }];

/** Counts its attempts in a header, so that those which reach no backend are seen too. */
async function withDeadEndpoint(t, action) {
  const dead = await startHttpBackend(t, 'dead');
  dead.close();
  const mesh = await startOrders(t, {
    action,
    dispatcher: { maxRetryBodyBytes: 0 },
    virtualHost: { include_request_attempt_count: true },
    backends: live => [{ backends: [dead] }, { backends: [live], priority: 1 }],
  });
  script(mesh.backend);
  return mesh;
}

t.test('each condition retries what it names, and nothing else', async t => {
  const { backend, send } = await startOrders(t, {
    action: retrying('', {
      retriable_status_codes: [418],
      retriable_headers: [{ name: 'x-again', string_match: { exact: 'yes' } }],
    }),
  });
  const limited = [503, { 'x-envoy-ratelimited': 'true' }];
  const cases = [
    ['5xx', [500, 503, reset], [404, 429, limited]],
    ['gateway-error', [502, 503, 504, reset], [500, 505]],
    ['reset', [reset], [503]],
    ['reset-before-request', [], [reset, 503]],
    ['connect-failure', [], [reset, 503]],
    ['refused-stream', [], [reset, 503]],
    ['envoy-ratelimited', [limited], [429, 503]],
    ['retriable-4xx', [409], [400, 429]],
    ['retriable-status-codes', [418], [409, 503, reset]],
    [
      'retriable-headers',
      [
        [200, { 'x-again': 'yes' }],
        [200, { 'x-again': ['no', 'yes'] }],
      ],
      [[200, { 'x-again': 'no' }], 418],
    ],
    ['cancelled', [grpc(1)], [grpc(0), grpc(14)], 'grpc-'],
    ['deadline-exceeded', [grpc(4)], [grpc(1)], 'grpc-'],
    ['resource-exhausted', [grpc(8)], [grpc(4)], 'grpc-'],
    ['internal', [grpc(13)], [grpc(8)], 'grpc-'],
    ['unavailable', [grpc(14)], [grpc(13), 503, reset], 'grpc-'],
  ];
  for (const [condition, retried, left, kind = ''] of cases) {
    for (const answer of [...retried, ...left]) {
      script(backend, answer);
      const headers = { [`x-envoy-retry-${kind}on`]: condition };
      await track(send({ headers }).then(response => response.text())).done;
      const what = `${condition} after ${answer.name ?? JSON.stringify(answer)}`;
      t.equal(backend.requests.length, retried.includes(answer) ? 2 : 1, what);
    }
  }
});

t.test('the last response is the caller’s once the retries are used up', async t => {
  const { backend, send } = await startOrders(t, {
    action: retrying('5xx', { num_retries: 2 }),
    virtualHost: { include_request_attempt_count: true, include_attempt_count_in_response: true },
  });
  script(backend, 500, 501, 502, 503);
  const response = await send();
  t.equal(response.status, 502);
  t.equal(response.headers.get('x-envoy-attempt-count'), '3');
  t.same(
    backend.requests.map(({ headers }) => headers['x-envoy-attempt-count']),
    ['1', '2', '3'],
  );
});

t.test('a caller’s headers change the policy, and do not reach the endpoint', async t => {
  const { backend, echo, send } = await startOrders(t);
  script(backend, 418, [200, { 'x-stale': '1' }], 418);
  const headers = {
    'x-envoy-retry-on': 'retriable-status-codes, nonsense,retriable-headers',
    'x-envoy-retriable-status-codes': '417, 418,x',
    'x-envoy-retriable-header-names': 'X-Stale',
    'x-envoy-max-retries': '3',
  };
  const seen = await echo(URL, { headers });
  t.equal(backend.requests.length, 4);
  t.same(
    Object.keys(seen.headers).filter(name => name in headers),
    [],
  );

  script(backend, 418);
  t.equal((await send({ headers: { ...headers, 'x-envoy-max-retries': '0' } })).status, 418);
});

t.test('retriable_request_headers keeps other requests from being retried', async t => {
  const { backend, send } = await startOrders(t, {
    action: retrying('5xx', {
      retriable_request_headers: [{ name: ':method', string_match: { exact: 'GET' } }],
    }),
  });
  script(backend, 503);
  t.equal((await send()).status, 200);
  script(backend, 503);
  t.equal((await send({ method: 'POST' })).status, 503);
});

t.test('a refused connection fails a request that has no retry policy', async t => {
  const { failure, untilAnswers } = await withDeadEndpoint(t);
  t.match(await failure(URL), { code: 'ENDPOINTS_UNREACHABLE', message: /ECONNREFUSED/ });
  await untilAnswers(URL, 'blue');
});

for (const condition of ['connect-failure', 'reset-before-request']) {
  t.test(`${condition} sends an untouched body elsewhere, whatever its size`, async t => {
    const { echo } = await withDeadEndpoint(t, retrying(condition));
    const body = 'x'.repeat(300_000);
    const seen = await echo(URL, { method: 'POST', body });
    t.equal(seen.headers['x-envoy-attempt-count'], '2');
    t.ok(seen.body === body);
  });
}

t.test('refused-stream retries a stream that an HTTP/2 server refuses', async t => {
  let streams = 0;
  const server = http2.createServer().on('stream', stream => {
    stream.on('error', () => {});
    if (++streams === 1) stream.close(http2.constants.NGHTTP2_REFUSED_STREAM);
    else {
      stream.respond();
      stream.pipe(stream);
    }
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => void server.close());
  const { send } = await startOrders(t, {
    action: retrying('refused-stream'),
    cluster: { http2_protocol_options: {} },
    backends: () => [`127.0.0.1:${server.address().port}`],
  });
  t.equal(await (await send({ method: 'POST', body: 'again' })).text(), 'again');
  t.equal(streams, 2);
});

t.test('previous_hosts sends a retry to another endpoint', async t => {
  const broken = await startHttpBackend(t, 'broken', (_, res) => res.writeHead(503).end());
  const { backend, whoAnswers } = await startOrders(t, {
    action: retrying('5xx', {
      host_selection_retry_max_attempts: 30,
      retry_host_predicate: [
        {
          name: 'envoy.retry_host_predicates.previous_hosts',
          typed_config: {
            '@type':
              'type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate',
          },
        },
      ],
    }),
    cluster: { lb_policy: 'RANDOM' },
    backends: live => [live, broken],
  });
  script(backend);
  for (let i = 0; i < 30; i++) t.equal(await whoAnswers(URL), 'blue');
  t.ok(broken.requests.length > 5);
});

t.test('nothing is retried once the caller has headers', async t => {
  const { backend, held, send } = await startOrders(t, { action: retrying('reset') });
  const sent = send();
  const { req, res } = await held();
  res.write('part');
  const text = track((await sent).text());
  reset(req);
  t.match(await text.done, { code: 'UPSTREAM_FAILED', message: backend.address });
  t.equal(backend.requests.length, 1);
});

t.test('max_retries bounds the retries in flight, and an abort gives its place back', async t => {
  const { held, send } = await startOrders(t, {
    action: retrying('5xx'),
    cluster: { circuit_breakers: { thresholds: [{ max_retries: 1 }] } },
  });
  const refuse = async count => (await held(count)).res.writeHead(503).end();
  const abort = new AbortController();
  const first = track(send({ signal: abort.signal }));
  await refuse(1);
  await held(2);

  const second = send();
  await refuse(3);
  t.equal((await second).status, 503, 'the only place is taken');

  abort.abort();
  await first.done;
  const third = send();
  await refuse(4);
  (await held(5)).res.end();
  t.equal((await third).status, 200);
});

/** Fails an attempt, lets `ms` pass, and gives the time that the next was told it had when it left. */
async function timeLeftAfterBackoff({ held, clock }, count, ms, headers) {
  const { req, res } = await held(count);
  res.writeHead(503, headers).write('unfinished');
  await until(() => req.socket.destroyed, 'the attempt to be given up');
  clock.advance(ms);
  return Number((await held(count + 1)).req.headers['x-envoy-expected-rq-timeout-ms']);
}

t.test('the wait is a random share of a ceiling that doubles up to its maximum', async t => {
  const mesh = await startOrders(t, {
    manualClock: true,
    random: () => 0.5,
    action: retrying('5xx', {
      num_retries: 4,
      retry_back_off: { base_interval: '0.1s', max_interval: '0.3s' },
    }),
  });
  track(mesh.send());
  t.equal(await timeLeftAfterBackoff(mesh, 1, 50), 14_950);
  t.equal(await timeLeftAfterBackoff(mesh, 2, 100), 14_850);
  t.equal(await timeLeftAfterBackoff(mesh, 3, 150), 14_700);
  t.equal(await timeLeftAfterBackoff(mesh, 4, 150), 14_550);
});

t.test('a response may say how long to wait, up to a maximum', async t => {
  const mesh = await startOrders(t, {
    manualClock: true,
    random: () => 0.5,
    action: retrying('5xx', {
      num_retries: 3,
      retry_back_off: { base_interval: '0.1s', max_interval: '0.1s' },
      rate_limited_retry_back_off: {
        reset_headers: [{ name: 'Retry-After', format: 'SECONDS' }],
        max_interval: '2s',
      },
    }),
  });
  track(mesh.send());
  t.equal(await timeLeftAfterBackoff(mesh, 1, 2500, { 'retry-after': '2' }), 12_500);
  t.equal(await timeLeftAfterBackoff(mesh, 2, 50, { 'retry-after': '3' }), 12_450);
  t.equal(await timeLeftAfterBackoff(mesh, 3, 50, { 'retry-after': 'soon' }), 12_400);
});
