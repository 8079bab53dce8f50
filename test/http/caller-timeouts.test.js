'use strict';

const { once } = require('node:events');
const { PassThrough } = require('node:stream');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { startHttpBackend, startHttpMesh } = require('../support/http');

async function start(t) {
  const { controlPlane, dispatcher, clock } = await startHttpMesh(t, { manualClock: true });
  const backend = await startHttpBackend(t);
  await controlPlane.push(service('orders', [backend]));
  const request = options =>
    dispatcher.request({ origin: 'http://orders', path: '/', method: 'POST', ...options });
  const next = () => new Promise(resolve => (backend.handler = (_, res) => resolve(res)));
  return { clock, request, next };
}

t.test('`headersTimeout` ends the wait for a response, or for routes', async t => {
  const { clock, request, next } = await start(t);
  const failed = request({ headersTimeout: 200 }).catch(error => error);
  const response = await next();
  clock.advance(200);
  t.match(await failed, { code: 'UND_ERR_HEADERS_TIMEOUT' });
  await once(response, 'close');

  const unrouted = request({ origin: 'http://nowhere', headersTimeout: 200 }).catch(error => error);
  clock.advance(200);
  t.match(await unrouted, { code: 'UND_ERR_HEADERS_TIMEOUT' });
  await t.rejects(request({ headersTimeout: -1 }), { code: 'UND_ERR_INVALID_ARG' });
});

const UPLOADS = { stream: source => source, iterable: source => source.iterator() };
for (const [kind, toBody] of Object.entries(UPLOADS)) {
  t.test(`\`headersTimeout\` starts when a slow ${kind} has been uploaded`, async t => {
    const { clock, request, next } = await start(t);
    const source = new PassThrough();
    source.write('a');
    let outcome;
    request({ headersTimeout: 200, body: toBody(source) }).catch(error => (outcome = error));
    const { req } = await next();
    clock.advance(1000);
    source.end('b');
    t.equal((await req.toArray()).join(''), 'ab');
    t.equal(outcome, undefined);
    clock.advance(200);
    t.match(await until(() => outcome), { code: 'UND_ERR_HEADERS_TIMEOUT' });
  });
}

t.test('`bodyTimeout` limits each gap in a body, but not a slow reader', async t => {
  const { clock, request, next } = await start(t);
  const asked = request({ headersTimeout: 100, bodyTimeout: 200, highWaterMark: 4 });
  const response = await next();
  response.flushHeaders();
  const { body } = await asked;
  for (const chunk of ['a', 'b']) {
    clock.advance(150);
    response.write(chunk);
    t.equal(String(await until(() => body.read())), chunk);
  }
  response.write('too much to hold');
  await until(() => body.readableLength > 4);
  clock.advance(1000);
  t.equal(String(body.read()), 'too much to hold');

  const failed = once(body, 'error');
  clock.advance(200);
  t.match(await failed, [{ code: 'UND_ERR_BODY_TIMEOUT' }]);
});
