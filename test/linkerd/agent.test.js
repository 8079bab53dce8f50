'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { MeshAgent } = require('xds-mesh/http');
const L = require('../support/linkerd');
const { inTurn, route, rule } = require('../support/linkerd-routing');
const { ORDERS, startClient } = require('./client-fixture');

async function start(t, fields) {
  const { linkerd, client } = await startClient(t);
  const pod = await linkerd.startBackend('orders');
  linkerd.setEndpoints(ORDERS, [pod]);
  const routes = [route([rule('orders', fields)])];
  linkerd.outbound.set(ORDERS, L.outboundPolicy(ORDERS, { routes }));
  const agent = new MeshAgent({ client });
  t.teardown(() => agent.destroy());
  async function post(host = ORDERS) {
    const request = http.request(`http://${host}/items?all`, { agent, method: 'POST' });
    const [response] = await once(request.end('body'), 'response');
    return `${response.statusCode} ${await text(response)}`;
  }
  return { linkerd, pod, post };
}

t.test('a MeshAgent calls a meshed endpoint by HTTP/1.1, over mutual TLS', async t => {
  const { pod, post } = await start(t);
  for (let i = 0; i < 5; i++) t.equal(await post(), '200 orders');
  t.match(pod.lastCall, {
    ...{ via: 'inbound', clientId: L.identityOf('web'), header: { protocol: 'http1' } },
    ...{ httpVersion: '1.1', authority: ORDERS, path: '/items?all' },
  });
  t.ok(pod.connections <= 2, 'connections are used again');
});

t.test("a MeshAgent's request is retried with its body, as the policy says", async t => {
  const backoff = { minBackoff: L.duration(1), maxBackoff: L.duration(5), jitterRatio: 1 };
  const conditions = { statusRanges: [{ start: 503, end: 503 }] };
  const retry = { maxRetries: 1, maxRequestBytes: 10, conditions, backoff };
  const { pod, post } = await start(t, { retry });
  pod.handler = inTurn(503, 200, 503);
  t.same([await post(), await post()], ['200 200', '503 503']);
  t.same(
    pod.calls.map(({ body }) => String(body)),
    Array(4).fill('body'),
  );
});

t.test("a MeshAgent's request fails as Node's do, with the mesh's error as its cause", async t => {
  const { linkerd, pod, post } = await start(t);
  linkerd.setEndpoints(ORDERS, [
    { ...pod.endpoint, tlsIdentity: { dnsLikeIdentity: { name: L.identityOf('cart') } } },
  ]);
  const error = await post().catch(error => error);
  t.match(error, {
    code: /^E[A-Z]+$/,
    cause: { name: 'XdsError', message: /expected the identity "cart\./ },
  });
  t.same(pod.calls, []);
});
