'use strict';

const { inspect } = require('node:util');
const t = require('tap');
const { cluster } = require('xds-mesh/testing');
const {
  allow,
  grpcService,
  httpService,
  option,
  perRoute,
  refuse,
} = require('../support/authorizer');
const { until } = require('../support/caller');
const { startCsds } = require('../support/csds');
const { protect, testBoth } = require('./protected');

const MARK = 'x-envoy-auth-failure-mode-allowed';
const failing = (code, details = 'broken') => Object.assign(new Error(details), { code });
const FAILURES = {
  'a status': failing(13),
  'bytes that are no message': Buffer.from([0xff, 0xff]),
  'an empty message': Buffer.alloc(0),
  'an error_response': { status: { code: 13 }, errorResponse: {} },
};

testBoth('a service that fails or is down refuses, with status_on_error', async (t, start) => {
  for (const [status_on_error, expected] of [
    [undefined, 403],
    [{ code: 503 }, 503],
  ]) {
    const { authorizer, statusOf, app, warnings } = await start({ status_on_error });
    for (const [name, answer] of Object.entries(FAILURES)) {
      authorizer.answer = answer;
      t.equal(await statusOf(), expected, name);
    }
    authorizer.stop();
    t.equal(await statusOf(), expected);
    t.equal(app.requests.length, 0);
    t.match(
      warnings[0],
      /cluster "authz" failed: the call ended with INTERNAL. Requests are refused/,
    );
  }
});

testBoth(
  'failure_mode_allow lets a failure through and marks it, but never a denial',
  async (t, start) => {
    const { authorizer, send, statusOf } = await start({
      failure_mode_allow: true,
      failure_mode_allow_header_add: true,
    });
    t.equal((await send('/', { headers: { [MARK]: 'true' } })).seen.headers[MARK], undefined);
    for (const [name, answer] of Object.entries(FAILURES)) {
      authorizer.answer = answer;
      t.equal((await send()).seen.headers[MARK], 'true', name);
    }
    for (const answer of [
      refuse(),
      { deniedResponse: {} },
      refuse({ body: 'x'.repeat(300_000) }),
    ]) {
      authorizer.answer = answer;
      t.equal(await statusOf(), 403);
    }
  },
);

t.test('a caller cannot get in by making its check too large for the service', async t => {
  const fields = { failure_mode_allow: true, with_request_body: { max_request_bytes: 2 ** 23 } };
  const { statusOf, authorizer } = await protect(t, 'server', fields);
  t.equal(await statusOf('/', { method: 'POST', body: Buffer.alloc(2 ** 22 + 1) }), 403);
  for (const [code, details, status] of [
    [8, 'gRPC message exceeds maximum size 4194304: 4194305', 403],
    [11, 'Error, decoded message length too large: found 4194305 bytes', 403],
    [8, 'out of quota', 200],
  ]) {
    authorizer.answer = failing(code, details);
    t.equal(await statusOf(), status, details);
  }
});

t.test('nor by making such a check just before it floods the service', async t => {
  const { statusOf, authorizer, controlPlane } = await protect(t, 'server', {
    failure_mode_allow: true,
  });
  const circuit_breakers = { thresholds: [{ max_requests: 1 }] };
  await controlPlane.push(cluster('authz', { circuit_breakers }));
  authorizer.answer = failing(8, 'Received message larger than max');
  t.equal(await statusOf(), 403);
  authorizer.answer = undefined;
  statusOf().catch(() => {});
  await until(() => authorizer.checks.length === 2);
  t.equal(await statusOf(), 403);
});

t.test('nor by spoiling a denial that repeats its request', async t => {
  const fields = { failure_mode_allow: true, http_service: httpService() };
  const { statusOf, service } = await protect(t, 'server', fields);
  for (const [rest, status] of [
    [`location: /login?to=${'%25'.repeat(25_000)}\r\n\r\n`, 403],
    ['location: /login?to=\x01\r\n\r\n', 403],
    ['content-length: 9\r\n\r\ncut', 302],
  ]) {
    service.handler = req => req.socket.end(`HTTP/1.1 302 Found\r\n${rest}`);
    t.equal(await statusOf(), status);
  }
  service.handler = req => req.socket.destroy();
  t.equal(await statusOf(), 200, 'a service that says nothing has failed');
});

t.test('a service has 200 ms to answer by default', async t => {
  const fields = { grpc_service: grpcService({ timeout: undefined }) };
  const { authorizer, statusOf, clock, warnings } = await protect(t, 'server', fields, {
    manualClock: true,
  });
  t.equal(await statusOf(), 200);
  authorizer.answer = undefined;
  const status = statusOf();
  await until(() => authorizer.checks.length === 2);
  clock.advance(200);
  t.equal(await status, 403);
  t.match(warnings.join(), /no answer in 200 ms/);
  await until(() => authorizer.last.cancelled);
});

t.test('a cluster that does not exist refuses, and is named', async t => {
  const grpc_service = { envoy_grpc: { cluster_name: 'missing' }, timeout: '0.01s' };
  const { statusOf, warnings } = await protect(t, 'server', { grpc_service });
  t.equal(await statusOf(), 403);
  t.match(warnings.join(), /cluster "missing" failed/);
});

const retry_policy = { num_retries: 2, retry_back_off: { base_interval: '0.001s' } };

t.test('a gRPC check is retried for the statuses of its retry_policy alone', async t => {
  const grpc_service = grpcService({ retry_policy: { ...retry_policy, retry_on: 'internal' } });
  const { authorizer, statusOf } = await protect(t, 'server', { grpc_service });
  for (const [answers, expected, count] of [
    [[failing(13), failing(13), allow()], 200, 3],
    [[failing(13), failing(13), failing(13), allow()], 403, 3],
    [[failing(14), allow()], 403, 1],
    [[refuse(), allow()], 403, 1],
  ]) {
    authorizer.answer = () => answers.shift();
    t.same([await statusOf(), authorizer.checks.splice(0).length], [expected, count]);
  }
});

t.test('an HTTP check is retried after a 5xx or a reset, with its body', async t => {
  const fields = {
    http_service: httpService({ retry_policy }),
    with_request_body: { max_request_bytes: 9 },
  };
  const { service, statusOf } = await protect(t, 'server', fields);
  const steps = [
    (_, res) => res.writeHead(503).end(),
    req => req.socket.destroy(),
    (_, __, echo) => echo(),
  ];
  service.handler = (...given) => steps.shift()(...given);
  t.equal(await statusOf('/', { method: 'POST', body: 'whole' }), 200);
  t.equal(service.requests[2].body, 'whole');
});

t.test('no token reaches a log, a dump or CSDS', async t => {
  const secret = [{ key: 'x-key', value: 'hunter2' }];
  const http_service = httpService({ authorization_request: { headers_to_add: secret } });
  const routes = [
    { match: { prefix: '/http' }, ...perRoute({ check_settings: { http_service } }) },
    perRoute({ check_settings: { context_extensions: { key: 'hunter2' } } }),
  ];
  const fields = { grpc_service: grpcService({ initial_metadata: secret }) };
  const { authorizer, service, statusOf, warnings, xds } = await protect(t, 'server', fields, {
    routes,
  });
  const init = { headers: { authorization: 'Bearer hunter2' } };
  authorizer.answer = failing(16, 'bad token hunter2');
  t.equal(await statusOf('/?token=hunter2', init), 403);
  service.handler = req => req.socket.destroy();
  t.equal(await statusOf('/http/hunter2?token=hunter2', init), 403);
  t.equal(service.requests[0].headers['x-key'], 'hunter2');
  authorizer.answer = allow({ headers: [option('x-token', 'hunter2\n')] });
  t.equal(await statusOf(), 500);

  t.equal(warnings.length, 3);
  const { bytes } = await (await startCsds(t)).fetch();
  t.match(bytes.toString(), /authz-http/);
  t.notMatch([warnings, inspect(xds.dump(), { depth: null }), bytes].join(), /hunter2/);
});
