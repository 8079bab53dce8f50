'use strict';

const { once } = require('node:events');
const { PassThrough } = require('node:stream');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { URL, startOrders, track } = require('../../support/forwarding');

const RETRY = { retry_policy: { retry_on: '5xx', retry_back_off: { base_interval: '0.001s' } } };

/** Starts an upload, and waits until the endpoint has its first part. */
async function startUpload(t, signal) {
  const { dispatcher, held } = await startOrders(t, { action: RETRY });
  const body = new PassThrough().on('error', () => {});
  body.write('first ');
  const sent = track(dispatcher.request({ origin: URL, path: '/', method: 'POST', body, signal }));
  const { req, res } = await held();
  await once(req.resume(), 'data');
  const over = new Promise(resolve => {
    req.once('end', resolve);
    req.socket.once('close', resolve);
  });
  return { body, sent, held, res, looksWhole: () => over.then(() => req.complete) };
}

t.test('the attempt that a retry replaces never looks whole to its endpoint', async t => {
  const { body, held, res, looksWhole } = await startUpload(t);
  res.writeHead(503).flushHeaders();
  t.equal(await looksWhole(), false);

  const retry = await held(2);
  body.end('second');
  t.equal(await text(retry.req), 'first second');
  retry.res.end();
});

t.test('an upload that is answered early never looks whole to its endpoint', async t => {
  const { sent, res, looksWhole } = await startUpload(t);
  res.end('enough');
  t.equal(await (await sent.done).body.text(), 'enough');
  t.equal(await looksWhole(), false);
});

t.test('an upload that its caller aborts never looks whole to its endpoint', async t => {
  const abort = new AbortController();
  const { looksWhole } = await startUpload(t, abort.signal);
  abort.abort();
  t.equal(await looksWhole(), false);
});
