'use strict';

// Tokens at a node:http server under `serve`.
const http = require('node:http');
const t = require('tap');
const { ClusterType, getJwtClaims, registerFilter, serve } = require('xds-mesh');
const { cluster, endpoints, route, routes, serverListener } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { request, typed } = require('../support/gateway');
const { startHttpBackend } = require('../support/http');
const { startMesh } = require('../support/mesh');
const { allOf, bearer, createIssuer, jwtFilter, keySet } = require('../support/tokens');

const [user, service] = ['user', 'service'].map(name => createIssuer(name));
const PROVIDERS = {
  user: user.provider({ claim_to_headers: [{ header_name: 'x-user', claim_name: 'sub' }] }),
  service: service.provider({ from_headers: [{ name: 'x-service' }] }),
};
const ROUTES = routes('inbound', [route('application')]);

/** `seen` has each request that reached the application. */
async function start(t, filters, table = ROUTES) {
  const { controlPlane, xds } = await startMesh(t);
  const seen = [];
  const server = http.createServer((req, res) => res.end(String(seen.push(req))));
  const served = await serve(xds, server, { host: '127.0.0.1', port: 0, listener: 'inbound' });
  t.teardown(() => served.close({ graceMs: 0 }));
  const settings = { name: 'inbound', filters, routes: table };
  await controlPlane.push(serverListener(`127.0.0.1:${served.port}`, settings));
  await served.ready();
  return {
    seen,
    controlPlane,
    send: (path, headers) => request(served.port, path, { headers }),
    explain: (options, port = served.port) =>
      xds.explain(String(port), { method: 'GET', listener: 'inbound', ...options }),
  };
}

t.test("a handler gets each provider's claims, and cannot change them for others", async t => {
  const { send, seen } = await start(t, [
    jwtFilter(PROVIDERS, { requires: allOf('user', 'service') }),
  ]);
  const headers = {
    ...bearer(user.sign({ roles: ['reader'] })),
    'x-service': service.sign({ sub: 'cart' }),
  };
  await send('/', headers);
  t.equal(getJwtClaims(seen[0], 'service').sub, 'cart');
  t.throws(() => getJwtClaims(seen[0], 'user').roles.push('admin'), TypeError);
  await send('/', headers);
  t.same(getJwtClaims(seen[1], 'user'), { iss: 'user', sub: 'ann', roles: ['reader'] });
});

t.test('no view of the request shows a forged header or a removed token', async t => {
  const { send, seen } = await start(t, [jwtFilter(PROVIDERS)]);
  const token = user.sign();
  await send(`/a?access_token=${token}&b=c`, { 'X-User': 'root', x_user: 'root' });
  await send('/', { ...bearer(token), 'x-user': ['root', 'root'] });
  for (const { url, headers, rawHeaders, headersDistinct } of seen) {
    t.equal(headers['x-user'], 'ann');
    t.notMatch(JSON.stringify([url, headers, rawHeaders, headersDistinct]), /root|eyJ/);
  }
  t.same(
    seen.map(({ url }) => url),
    ['/a?b=c', '/'],
  );
  const twice = { authorization: [`Bearer ${token}`, 'Bearer forged'] };
  t.equal((await send('/', twice)).status, 401);
});

t.test('a token that repeats is judged without waiting, until others crowd it out', async t => {
  const steps = [];
  registerFilter('test.tokens.Step', {
    sides: ['inbound'],
    parse: ({ step }) => step,
    onRequest(_, step) {
      steps.push(step);
      if (step === 'before') queueMicrotask(() => steps.push('microtask'));
    },
  });
  const step = name => ({
    name,
    typed_config: typed('xds.type.v3.TypedStruct', {
      type_url: 'type.googleapis.com/test.tokens.Step',
      value: { step: name },
    }),
  });
  const { send } = await start(t, [step('before'), jwtFilter(PROVIDERS), step('after')]);
  const headers = bearer(user.sign());
  await send('/', headers);
  t.same(steps.splice(0), ['before', 'microtask', 'after']);
  await send('/', headers);
  t.same(steps, ['before', 'after', 'microtask']);

  // Together these are more than the 8 MiB that are kept.
  const padding = 'x'.repeat(11_500);
  for (let n = 0; n < 560; n++) await send('/', bearer(user.sign({ n, padding })));
  await send('/', headers);
  t.same(steps.slice(-3), ['before', 'microtask', 'after']);
});

t.test('`explain` says what the filter makes of a caller, and fetches no keys', async t => {
  const http_uri = { uri: 'http://idp/keys', cluster: 'idp', timeout: '1s' };
  const provider = {
    issuer: 'user',
    audiences: ['api'],
    remote_jwks: { http_uri, async_fetch: {} },
  };
  const { explain, controlPlane } = await start(t, []);
  const settings = { name: 'other', filters: [jwtFilter({ user: provider })], routes: ROUTES };
  await controlPlane.push(serverListener('127.0.0.1:9', settings));
  const forecast = async options => {
    const [{ verdict, reason }] = (await explain({ ...options, listener: 'other' }, '9')).served
      .filters;
    return `${verdict}: ${reason}`;
  };
  const as = claims => forecast({ caller: { claims } });
  t.equal(await as({ iss: 'user', aud: 'api' }), 'allows: provider "user" accepts its token');
  t.match(await as({ iss: 'user' }), /^refuses: .*"Audiences in Jwt are not allowed"/);
  t.match(await as(undefined), /^refuses: it needs a token from provider "user".*"Jwt is missing"/);
  const headers = bearer(user.sign({ aud: 'api' }));
  t.match(await forecast({ caller: {}, headers }), /^undecided: .*if the signature is good/);
  t.notOk(controlPlane.subscriptions(ClusterType).includes('idp'));
});

t.test('`explain` keeps a token that was removed before the route changed', async t => {
  const headers = [{ name: 'x-user', present_match: true }];
  const table = routes('inbound', [route('a', { match: { prefix: '/', headers } }), route('b')]);
  const filter = jwtFilter({ user: { ...PROVIDERS.user, clear_route_cache: true } });
  const { explain, send } = await start(t, [filter], table);
  const sent = bearer(user.sign());
  t.equal((await send('/', sent)).status, 200);
  t.notOk((await explain({ caller: {}, headers: sent })).broken);
});

t.test('`async_fetch` gets the keys when the Listener arrives', async t => {
  const idp = await startHttpBackend(t, 'idp', (_, res) => res.end(keySet(user.jwk)));
  const http_uri = { uri: 'http://idp/keys', cluster: 'idp', timeout: '5s' };
  const provider = { remote_jwks: { http_uri, async_fetch: {} } };
  const { send, controlPlane } = await start(t, [jwtFilter({ user: provider })]);
  await controlPlane.push(cluster('idp'), endpoints('idp', [idp]));
  await until(() => idp.requests.length === 1);
  t.same([(await send('/', bearer(user.sign()))).status, idp.requests.length], [200, 1]);
});
