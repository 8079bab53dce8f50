'use strict';

const t = require('tap');
const { parseHeader } = require('../../dist/linkerd/transport-header');
const { delimited, join } = require('../fuzz/mutate-wire');
const { ORDERS, startClient } = require('../linkerd/client-fixture');
const { URL, script, startOrders } = require('../support/forwarding');
const L = require('../support/linkerd');
const { HEADER_PREFACE, frame } = require('../support/linkerd/wire');
const { MIB, firstError, testLimit, times } = require('./support');

testLimit(t, 'a body kept for a retry', MIB, 'not retried', async (n, t) => {
  const retry_policy = { retry_on: '5xx', retry_back_off: { base_interval: '0.001s' } };
  const { backend, dispatcher } = await startOrders(t, { action: { retry_policy } });
  script(backend, 503);
  const request = { origin: URL, path: '/', method: 'POST', body: 'a'.repeat(n) };
  const { statusCode, body } = await dispatcher.request(request);
  await body.text();
  return statusCode === 200 ? undefined : `not retried: ${statusCode}`;
});

testLimit(t, "a request's host", 261, /longer than 261 characters/, async (n, t) => {
  const { backend, dispatcher } = await startOrders(t, { dispatcher: { listener: 'orders' } });
  script(backend);
  return dispatcher.request({ origin: `http://${'a'.repeat(n)}`, path: '/', method: 'GET' }).then(
    async ({ body }) => void (await body.text()),
    error => error.message,
  );
});

testLimit(t, 'a Linkerd transport header', 16 * 1024, /limit of 16 KiB/, n => {
  const message = Buffer.concat([Buffer.from([8, 80]), join([delimited(15, Buffer.alloc(n - 5))])]);
  try {
    const { size } = parseHeader(
      Buffer.concat([Buffer.from(HEADER_PREFACE), frame(message).subarray(1)]),
    );
    return size === HEADER_PREFACE.length + 4 + n ? undefined : `it took ${size} bytes`;
  } catch (error) {
    return error.message;
  }
});

function linkerdRules(what, limit, refusal, make) {
  testLimit(t, what, limit, refusal, async (n, t) => {
    const variables = { controllers: ['destination', 'policy'] };
    const { linkerd, client } = await startClient(t, { tls: false, variables });
    linkerd.setEndpoints(ORDERS, []);
    const routes = [{ metadata: L.resource('HTTPRoute', 'orders'), rules: make(n) }];
    linkerd.outbound.set(ORDERS, L.outboundPolicy(ORDERS, { routes }));
    return firstError(client.watchTarget(ORDERS));
  });
}
linkerdRules('Linkerd filters in a list', 100, /limit of 100/, n => {
  const filters = times(n, () => ({ requestHeaderModifier: { remove: ['a'] } }));
  return [{ backends: L.backends(ORDERS), filters }];
});
linkerdRules('settings for one Linkerd backend', 100, /over 100 different settings/, n =>
  times(n, i => {
    const load = { peakEwma: { defaultRtt: L.duration(i + 1), decay: L.duration(10_000) } };
    return { backends: { firstAvailable: { backends: [L.balanced(ORDERS, load)] } } };
  }),
);
