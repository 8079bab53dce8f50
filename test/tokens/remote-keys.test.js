'use strict';

// Key sets that are fetched through a cluster.
const { gzipSync } = require('node:zlib');
const t = require('tap');
const { cluster, endpoints } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { edge, startGateway } = require('../support/gateway');
const { startHttpBackend } = require('../support/http');
const { bearer, createIssuer, jwtFilter, keySet } = require('../support/tokens');

const [first, second] = ['k1', 'k2'].map(kid => createIssuer('shop', { kid }));
const serving =
  (...issuers) =>
  (_, res) =>
    res.end(keySet(...issuers.map(({ jwk }) => jwk)));
const failing = status => (_, res) => res.writeHead(status).end();
const zipping = text => (_, res) => res.setHeader('content-encoding', 'gzip').end(gzipSync(text));
const FETCH_FAILED = 'Jwks remote fetch is failed';

/** A gateway whose keys come from the server `idp`, and are kept for 60 s of a manual clock. */
async function start(t, fields) {
  const http_uri = { uri: 'https://idp.example/keys?v=1', cluster: 'idp', timeout: '5s' };
  const remote_jwks = { http_uri, cache_duration: '60s', ...fields };
  const rules = [{ match: { path: '/' }, requires: { provider_name: 'shop' } }];
  const settings = more => ({
    filters: [jwtFilter({ shop: { issuer: 'shop', remote_jwks, ...more } }, { rules })],
  });
  const gateway = await startGateway(t, settings(), { manualClock: true });
  const idp = await startHttpBackend(t, 'idp', serving(first));
  await gateway.controlPlane.push(cluster('idp'), endpoints('idp', [idp]));
  async function answerTo(token) {
    const { status, body } = await gateway.send('/', { headers: bearer(token) });
    return status === 200 ? 'ok' : body;
  }
  const update = more => gateway.controlPlane.push(edge(settings(more)));
  return { ...gateway, idp, answerTo, update };
}

t.test('requests share one fetch, whose keys outlast an update of the Listener', async t => {
  const { idp, answerTo, update, statusOf, server } = await start(t);
  t.equal(await statusOf('/'), 401);
  t.equal(await answerTo(first.sign({ iss: 'other' })), 'Jwt issuer is not configured');
  t.same(idp.requests, [], 'nothing is fetched until a token needs it');

  let answer;
  let arrived = 0;
  idp.handler = (req, res) => (answer = () => serving(first)(req, res));
  server.on('request', () => arrived++);
  const answers = Promise.all([1, 2, 3].map(n => answerTo(first.sign({ n }))));
  await until(() => answer && arrived === 3);
  answer();
  t.same(await answers, ['ok', 'ok', 'ok']);
  await update({ forward: true });
  t.equal(await answerTo(first.sign()), 'ok');
  t.equal(idp.requests.length, 1);
  t.match(idp.requests[0], { method: 'GET', url: '/keys?v=1', headers: { host: 'idp.example' } });
});

t.test('a set may come compressed, and with a byte order mark', async t => {
  const { idp, answerTo } = await start(t);
  idp.handler = zipping(`\uFEFF${keySet(first.jwk)}\r\n`);
  t.equal(await answerTo(first.sign()), 'ok');
});

t.test('a key that is withdrawn stops vouching for its tokens once the set expires', async t => {
  const { idp, answerTo, clock } = await start(t);
  const token = first.sign();
  t.equal(await answerTo(token), 'ok');
  idp.handler = serving(second);
  clock.advance(59_000);
  t.equal(await answerTo(token), 'ok');
  clock.advance(1000);
  t.match(await answerTo(token), "Jwks doesn't have key");
  t.equal(await answerTo(second.sign()), 'ok');
  t.equal(idp.requests.length, 2);
});

t.test('an unknown key id causes a fetch, but only once in ten seconds', async t => {
  const { idp, answerTo, clock } = await start(t);
  t.equal(await answerTo(first.sign()), 'ok');
  idp.handler = serving(first, second);
  t.equal(await answerTo(second.sign()), 'ok');
  for (const kid of 'abcde') t.match(await answerTo(first.sign({}, { kid })), "doesn't have key");
  t.equal(idp.requests.length, 2);
  clock.advance(10_000);
  for (const kid of 'abcde') await answerTo(first.sign({}, { kid }));
  t.equal(idp.requests.length, 3);
});

t.test('a fetch that fails says why, and leaves the last keys in use', async t => {
  const tooMany = Array(101).fill(second);
  for (const [handler, cause] of [
    [failing(503), 'has status 503'],
    [req => req.socket.destroy(), ''],
    [(_, res) => res.end('{"keys": secret'), 'is not JSON'],
    [(_, res) => res.writeHead(301, { location: '/new' }).end(), 'redirects are not followed'],
    [(_, res) => res.end('{"jwks_uri": "secret"}'), 'is an OpenID configuration'],
    [(_, res) => res.end(first.publicKey.export({ type: 'spki', format: 'pem' })), 'is PEM'],
    [zipping(keySet(second.jwk).padEnd(2 ** 20 + 1)), 'unpacks to at most 1048576'],
    [serving(), 'has no key that can verify'],
    [serving(...tooMany), 'has 101 keys, above the limit of 100'],
    [(_, res) => res.end(keySet(second.jwk).padEnd(2 ** 20 + 1)), 'over the limit of 1048576'],
  ]) {
    const { idp, answerTo, clock, warnings } = await start(t);
    t.equal(await answerTo(first.sign()), 'ok');
    idp.handler = handler;
    clock.advance(60_000);
    for (const n of [1, 2, 3]) t.equal(await answerTo(first.sign({ n })), 'ok', cause);
    t.equal(idp.requests.length, 2, 'it is not asked again at once');
    t.match(warnings.join(), new RegExp(`"idp" could not be fetched.*stay in use.*${cause}`));
    t.notMatch(warnings.join(), 'secret');

    idp.handler = serving(second);
    clock.advance(1000);
    await until(async () => (await answerTo(first.sign())) !== 'ok');
    t.equal(await answerTo(second.sign()), 'ok');
  }
});

t.test('a failure long ago does not excuse old keys from being refreshed first', async t => {
  const { idp, answerTo, clock, warnings } = await start(t);
  const token = first.sign();
  t.equal(await answerTo(token), 'ok');
  idp.handler = failing(503);
  clock.advance(60_000);
  t.equal(await answerTo(token), 'ok');
  t.match(warnings.join(), 'status 503');
  idp.handler = serving(second);
  clock.advance(60_000);
  t.match(await answerTo(token), "Jwks doesn't have key");
});

t.test('a silent server holds requests for a second if there are old keys', async t => {
  const { idp, answerTo, clock } = await start(t);
  t.equal(await answerTo(first.sign()), 'ok');
  idp.handler = () => {};
  clock.advance(60_000);
  const held = answerTo(first.sign());
  await until(() => idp.requests.length === 2);
  clock.advance(1000);
  t.equal(await held, 'ok');
  t.equal(await answerTo(first.sign()), 'ok', 'and later ones not at all');
});

t.test('with no keys yet, tokens fail until the server answers', async t => {
  const { idp, answerTo, clock } = await start(t);
  idp.handler = () => {};
  const held = answerTo(first.sign());
  await until(() => idp.requests.length === 1);
  clock.advance(5000);
  t.equal(await held, FETCH_FAILED);
  idp.handler = serving(first);
  t.equal(await answerTo(first.sign()), FETCH_FAILED);
  clock.advance(1000);
  t.equal(await answerTo(first.sign()), 'ok');
});

t.test('`retry_policy` tries a failing server again, but not one that refuses', async t => {
  for (const [status, fetches] of [
    [503, 3],
    [404, 1],
  ]) {
    const retry_policy = { num_retries: 2, retry_back_off: { base_interval: '0.01s' } };
    const { idp, answerTo, clock } = await start(t, { retry_policy });
    idp.handler = failing(status);
    let answer;
    void answerTo(first.sign()).then(text => (answer = text));
    t.equal(await until(() => (idp.requests.length > 0 && clock.advance(5), answer)), FETCH_FAILED);
    t.equal(idp.requests.length, fetches);
  }
});

t.test('`async_fetch` gets keys ahead of tokens, for as long as tokens come', async t => {
  const { idp, answerTo, statusOf, clock } = await start(t, { async_fetch: {} });
  t.equal(await statusOf('/open'), 200);
  await until(() => idp.requests.length === 1);
  t.equal(await answerTo(first.sign()), 'ok');
  idp.handler = serving(first, second);
  clock.advance(55_000);
  await until(() => idp.requests.length === 2);
  t.equal(await answerTo(second.sign()), 'ok');
  t.equal(idp.requests.length, 2);
});
