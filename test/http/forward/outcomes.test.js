'use strict';

const { once } = require('node:events');
const http = require('node:http');
const t = require('tap');
const { createProxyHandler } = require('xds-mesh/http');
const { until } = require('../../support/caller');
const { URL, script, startOrders, track } = require('../../support/forwarding');
const { startHttpBackend } = require('../../support/http');

async function startGateway(t, options) {
  const mesh = await startOrders(t, { manualClock: true, ...options });
  const handler = createProxyHandler({ client: mesh.xds, listener: 'orders', onError() {} });
  const { port } = await startHttpBackend(t, 'gateway', handler);
  const open = init => http.request({ host: '127.0.0.1', port, agent: false, ...init });
  return { ...mesh, open };
}

const responseTo = async request => (await once(request, 'response'))[0].resume();

t.test('a gateway answers each failure with Envoy’s status', async t => {
  const { backend, clock, held, open } = await startGateway(t, {
    action: { timeout: '2s', idle_timeout: '5s' },
    cluster: { circuit_breakers: { thresholds: [{ max_requests: 1 }] } },
  });
  const slow = responseTo(open().end());
  await held(1);
  t.has(await responseTo(open().end()), {
    statusCode: 503,
    headers: { 'x-envoy-overloaded': 'true' },
  });
  clock.advance(2000);
  t.equal((await slow).statusCode, 504, 'a slow endpoint');

  const upload = open({ method: 'POST' });
  upload.write('part');
  const stalled = responseTo(upload);
  await held(2);
  clock.advance(5000);
  t.equal((await stalled).statusCode, 408, 'a slow caller');
  upload.destroy();

  script(backend, req => req.socket.destroy());
  t.equal((await responseTo(open().end())).statusCode, 503, 'a reset');
  script(backend, req => req.socket.end('this is not HTTP\r\n\r\n'));
  t.equal((await responseTo(open().end())).statusCode, 502, 'a malformed response');
});

t.test('an outside caller cannot ask for retries or timeouts', async t => {
  const { backend, open } = await startGateway(t, { manager: { use_remote_address: true } });
  script(backend, 500);
  const headers = {
    'x-forwarded-for': '203.0.113.9',
    'x-envoy-retry-on': '5xx',
    'x-envoy-upstream-rq-timeout-ms': '99000',
  };
  t.equal((await responseTo(open({ headers }).end())).statusCode, 500);
  t.equal(backend.requests[0].headers['x-envoy-expected-rq-timeout-ms'], '15000');
});

t.test('suppress_envoy_headers leaves out the router’s own headers', async t => {
  const typed_config = {
    '@type': 'type.googleapis.com/envoy.extensions.filters.http.router.v3.Router',
    suppress_envoy_headers: true,
  };
  const { backend, send } = await startOrders(t, {
    manager: { http_filters: [{ name: 'router', typed_config }] },
  });
  script(backend);
  const response = await send();
  const names = [...response.headers.keys(), ...Object.keys((await response.json()).headers)];
  t.same(
    names.filter(name => name.startsWith('x-envoy-')),
    [],
  );
});

t.test('a timeout counts against an endpoint, and a caller’s abort counts for nothing', async t => {
  const spare = await startHttpBackend(t, 'spare');
  const { clock, held, send, untilAnswers } = await startOrders(t, {
    manualClock: true,
    action: { timeout: '1s' },
    cluster: { outlier_detection: { consecutive_5xx: 2, max_ejection_percent: 100 } },
    backends: live => [{ backends: [live] }, { backends: [spare], priority: 1 }],
  });
  let count = 0;
  for (const ending of ['timeout', 'abort', 'abort', 'timeout']) {
    const abort = new AbortController();
    const sent = track(send({ signal: abort.signal }));
    const { req } = await held(++count);
    if (ending === 'abort') abort.abort();
    else clock.advance(1000);
    await sent.done;
    await until(() => req.socket.destroyed);
  }
  t.equal(spare.requests.length, 0);
  await untilAnswers(URL, 'spare');
});
