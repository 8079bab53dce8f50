'use strict';

// Which requests need which tokens. The expected answers are those that Envoy 1.40 gives, except
// where a comment says otherwise.
const t = require('tap');
const { route, routes } = require('xds-mesh/testing');
const { deny, metadata, policy, rbac } = require('../routing/rbac-configs');
const { startGateway } = require('../support/gateway');
const tokens = require('../support/tokens');

const { ALLOW_FAILED, ALLOW_MISSING, allOf, anyOf, bearer, createIssuer } = tokens;
const { jwtFilter, jwtOverride } = tokens;
const [a, b, c] = ['a', 'b', 'c'].map(name => createIssuer(name));
const PROVIDERS = {
  a: a.provider({ claim_to_headers: [{ header_name: 'x-a', claim_name: 'sub' }] }),
  b: b.provider({ from_headers: [{ name: 'x-token' }] }),
  c: c.provider({ audiences: ['own'] }),
};
const NAMESPACE = 'envoy.filters.http.jwt_authn';
const forgedA = createIssuer('a').sign();
const REQUESTS = {
  nothing: {},
  a: bearer(a.sign()),
  b: { 'x-token': b.sign() },
  both: { ...bearer(a.sign()), 'x-token': b.sign() },
  forged: bearer(forgedA),
  'forged and b': { ...bearer(forgedA), 'x-token': b.sign() },
  stranger: bearer(a.sign({ iss: 'stranger' })),
  'b misplaced': bearer(b.sign()),
};
const ANSWERS = {
  'Jwt is missing': 'missing',
  'Jwt verification fails': 'fails',
  'Jwt issuer is not configured': 'issuer',
};

/** Each row has a requirement, and its answers to `REQUESTS` in order. */
const REQUIREMENTS = {
  provider_name: [{ provider_name: 'a' }, 'missing ok missing ok fails fails issuer issuer'],
  requires_any: [anyOf('a', 'b'), 'missing ok ok ok fails ok issuer issuer'],
  requires_all: [allOf('a', 'b'), 'missing missing missing ok fails fails issuer issuer'],
  allow_missing: [ALLOW_MISSING, 'ok ok ok ok fails fails issuer issuer'],
  allow_missing_or_failed: [ALLOW_FAILED, 'ok ok ok ok ok ok ok ok'],
  'a provider or none': [anyOf('a', ALLOW_MISSING), 'ok ok ok ok fails fails issuer issuer'],
  'a provider or anything': [anyOf(ALLOW_FAILED, 'a'), 'ok ok ok ok ok ok ok ok'],
  'an own failure outranks a wrong issuer': [
    anyOf('a', 'c'),
    'missing ok missing ok fails fails issuer issuer',
  ],
  "Istio's form for two providers": [
    anyOf('a', 'b', allOf(anyOf('a', ALLOW_MISSING), anyOf('b', ALLOW_MISSING))),
    'ok ok ok ok fails ok issuer issuer',
  ],
  'a token that is removed serves once': [
    allOf('a', 'a'),
    'missing missing missing missing fails fails issuer issuer',
  ],
  'an empty requirement': [{}, 'ok ok ok ok ok ok ok ok'],
};

const start = (t, fields, list) =>
  startGateway(
    t,
    { filters: [jwtFilter(PROVIDERS, fields)] },
    { routes: list && routes('edge', [...list, route('edge')]) },
  );

t.test('each form of requirement judges as it does in Envoy', async t => {
  const rows = Object.entries(REQUIREMENTS);
  const rules = rows.map(([, [requires]], i) => ({ match: { path: `/${i}` }, requires }));
  const { send } = await start(t, { rules });
  for (const [i, [title, [, expected]]] of rows.entries()) {
    const answers = [];
    for (const headers of Object.values(REQUESTS)) {
      const { status, body } = await send(`/${i}`, { headers });
      answers.push(status === 200 ? 'ok' : ANSWERS[body]);
    }
    t.equal(answers.join(' '), expected, title);
  }
});

t.test("a requirement's audiences replace those of its provider", async t => {
  const requires = { provider_and_audiences: { provider_name: 'c', audiences: ['other'] } };
  const { statusOf } = await start(t, { requires });
  t.equal(await statusOf('/', { headers: bearer(c.sign({ aud: 'other' })) }), 200);
  t.equal(await statusOf('/', { headers: bearer(c.sign({ aud: 'own' })) }), 403);
});

t.test('a good token does not excuse a bad one beside it', async t => {
  // Envoy's `allow_missing` goes by the last token alone.
  for (const requires of [{ provider_name: 'a' }, ALLOW_MISSING]) {
    const { statusOf } = await start(t, { requires });
    t.equal(await statusOf(`/?access_token=${forgedA}`, { headers: bearer(a.sign()) }), 401);
    t.equal(await statusOf(`/?access_token=${a.sign()}`, { headers: bearer(forgedA) }), 401);
    t.equal(await statusOf(`/?access_token=${a.sign()}`, { headers: bearer(a.sign()) }), 200);
  }
  const { send } = await start(t, { requires: { provider_name: 'b' } });
  const answer = async lines => (await send('/', { headers: { 'x-token': lines } })).body;
  t.match(await answer(['bad', b.sign()]), 'not in the form');
  t.match(await answer(Array(16).fill(b.sign())), 'backend');
  t.equal(await answer(Array(17).fill(b.sign())), 'The request has more than 16 Jwts');
});

t.test('the first rule that matches decides, and no rule means no token', async t => {
  const rules = [
    { match: { path: '/api/health' } },
    {
      match: { prefix: '/api', headers: [{ name: 'x-b', present_match: true }] },
      requirement_name: 'b',
    },
    { match: { prefix: '/api', grpc: {} }, requires: { provider_name: 'a' } },
  ];
  const { statusOf } = await start(t, { rules, requirement_map: { b: { provider_name: 'b' } } });
  t.equal(await statusOf('/api/health?x=1'), 200);
  t.equal(await statusOf('/other'), 200);
  t.equal(await statusOf('/api'), 401, '`grpc` does not narrow a rule');
  t.equal(await statusOf('/api', { headers: REQUESTS.a }), 200);
  t.equal(await statusOf('/api', { headers: { ...REQUESTS.a, 'x-b': '1' } }), 401);
  t.equal(await statusOf('/api', { headers: { ...REQUESTS.b, 'x-b': '1' } }), 200);
});

const routeWith = (path, fields, headers) =>
  route('edge', { match: { path, headers }, ...jwtOverride(fields) });

t.test('a route turns the checks off, or names its own requirement', async t => {
  const { send, statusOf } = await start(t, { requirement_map: { b: { provider_name: 'b' } } }, [
    routeWith('/off', { disabled: true }),
    routeWith('/b', { requirement_name: 'b' }),
    routeWith('/wrong', { requirement_name: 'constructor' }),
  ]);
  t.equal(await statusOf('/off'), 200);
  t.equal(await statusOf('/b', { headers: REQUESTS.a }), 401);
  t.equal(await statusOf('/b', { headers: REQUESTS.b }), 200);
  t.match(await send('/wrong', { headers: REQUESTS.both }), {
    status: 403,
    body: 'Failed JWT authentication: Wrong requirement_name: constructor. It should be one of [b]',
  });
});

t.test('only a whole CORS preflight is let through, and only if that is asked for', async t => {
  const headers = { origin: 'https://shop', 'access-control-request-method': 'PUT' };
  const { statusOf } = await start(t, { bypass_cors_preflight: true });
  t.equal(await statusOf('/', { method: 'OPTIONS', headers }), 200);
  t.equal(await statusOf('/', { headers }), 401);
  t.equal(await statusOf('/', { method: 'OPTIONS', headers: { origin: 'https://shop' } }), 401);
  t.equal(await (await start(t)).statusOf('/', { method: 'OPTIONS', headers }), 401);
});

t.test('a claim may choose the route, whose own requirement then holds too', async t => {
  const of = sub => [{ name: 'x-a', string_match: { exact: sub } }];
  const body = inline_string => ({
    route: undefined,
    direct_response: { status: 200, body: { inline_string } },
  });
  const list = [
    { ...routeWith('/', { requirement_name: 'a' }, of('ann')), ...body('for ann') },
    { ...routeWith('/', { requirement_name: 'b' }, of('bob')), ...body('for bob') },
    routeWith('/', { requirement_name: 'a' }, of('eve')),
  ];
  const requirement_map = { a: { provider_name: 'a' }, b: { provider_name: 'b' } };
  const providers = { ...PROVIDERS, a: { ...PROVIDERS.a, clear_route_cache: true } };
  const filters = [jwtFilter(providers, { requirement_map })];
  const { send } = await startGateway(
    t,
    { filters },
    { routes: routes('edge', [...list, route('edge')]) },
  );
  const as = (sub, more) => send('/', { headers: { ...bearer(a.sign({ sub })), ...more } });
  t.equal((await as('ann')).body, 'for ann');
  t.equal((await as('eve')).seen.headers['x-a'], 'eve', 'the header is written once');
  // Envoy checks the first route's requirement alone, and believes a forged header's route.
  t.equal((await as('bob')).body, 'Jwt is missing');
  t.equal((await as('bob', { 'x-token': b.sign() })).body, 'for bob');
  t.equal((await as('bob', { 'x-token': createIssuer('b').sign() })).status, 401);

  const unmoved = await start(t, { requirement_map }, list);
  t.ok((await unmoved.send('/', { headers: REQUESTS.a })).seen, 'without clear_route_cache');
  const forged = { ...bearer(a.sign({ sub: 'mallory' })), 'x-a': 'ann' };
  t.equal((await unmoved.send('/', { headers: forged })).seen.headers['x-a'], 'mallory');
});

t.test("the new route's policy sees the claims that the new route's provider finds", async t => {
  const fields = {
    claim_to_headers: [{ header_name: 'x-a', claim_name: 'sub' }],
    forward: true,
    clear_route_cache: true,
  };
  const providers = {
    first: a.provider(fields),
    same: a.provider({ ...fields, payload_in_metadata: 'same' }),
    other: b.provider({ from_headers: [{ name: 'x-token' }], payload_in_metadata: 'other' }),
  };
  const requirement_map = { all: allOf('same', 'other') };
  const isBanned = key => metadata(NAMESPACE, [key, 'banned'], { bool_match: true });
  const rules = deny({ banned: policy(undefined, ['same', 'other'].map(isBanned)) });
  const moved = routeWith('/', { requirement_name: 'all' }, [{ name: 'x-a', present_match: true }]);
  // This filter has the request matched again only after the policy has first seen it.
  const last = { from_headers: [{ name: 'x-last' }], payload_in_metadata: 'last' };
  const late = jwtFilter({ c: c.provider({ ...last, clear_route_cache: true }) });
  for (const isLate of [false, true]) {
    providers.first.clear_route_cache = !isLate;
    const filters = [jwtFilter(providers, { requirement_map }), rbac({ rules })];
    if (isLate) filters.push({ ...late, name: 'late' });
    const table = routes('edge', [moved, route('edge')]);
    const { send } = await startGateway(t, { filters }, { routes: table });
    const as = (same, other) =>
      send('/', {
        headers: { ...bearer(a.sign(same)), 'x-token': b.sign(other), 'x-last': c.sign() },
      });
    t.equal((await as()).seen.headers['x-a'], 'ann');
    t.equal((await as({ banned: true })).status, 403);
    t.equal((await as({}, { banned: true })).status, 403);
  }
});

t.test('a long query or token is read once, however many providers look at it', async t => {
  const names = Array.from({ length: 500 }, (_, n) => `p${n}`);
  const providers = Object.fromEntries(names.map(issuer => [issuer, a.provider({ issuer })]));
  const filters = [jwtFilter(providers, { requires: anyOf(...names) })];
  const { statusOf } = await startGateway(t, { filters });
  await statusOf('/');
  const since = process.cpuUsage();
  t.equal(await statusOf(`/?${'%&'.repeat(7000)}`), 401);
  const headers = bearer(a.sign({ lists: Array(3500).fill([]), jti: 1 }));
  t.equal(await statusOf('/', { headers }), 401);
  t.ok(process.cpuUsage(since).user < 250_000);
});
