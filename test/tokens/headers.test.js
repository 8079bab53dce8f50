'use strict';

// Where tokens are found, and what the filters and the application that follow are shown.
const t = require('tap');
const { route, routes, serverListener } = require('xds-mesh/testing');
const { deny, startGateway, typed } = require('../support/gateway');
const { startMesh } = require('../support/mesh');
const tokens = require('../support/tokens');
const { connect, createServer } = require('../support/xds-server');

const { ALLOW_FAILED, bearer, createIssuer, inSeconds, jwtFilter, jwtOverride } = tokens;
const shop = createIssuer();
const token = shop.sign();
const claimHeader = (header_name, claim_name) => ({ header_name, claim_name });
const start = (t, fields) =>
  startGateway(t, { filters: [jwtFilter({ shop: shop.provider(fields) })] });

t.test('a token is a bearer token or a parameter, and is removed once verified', async t => {
  const { send, statusOf, headersSeen } = await start(t);
  t.equal((await headersSeen(bearer(token))).authorization, undefined);
  const urlSeen = async path => (await send(path)).seen.url;
  t.equal(await urlSeen(`/a?access_token=${token}`), '/a');
  t.equal(await urlSeen(`/a?z=%20&access%5ftoken=${token}&b&access_token=x`), '/a?z=%20&b');
  t.equal(await statusOf('/', { headers: { authorization: `Basic ${token}` } }), 401);
  t.equal(await statusOf('/', { headers: { cookie: `access_token=${token}` } }), 401);
});

t.test('`forward` keeps the token, but not an unverified repeat of its parameter', async t => {
  const { send, headersSeen } = await start(t, { forward: true });
  t.equal((await headersSeen(bearer(token))).authorization, `Bearer ${token}`);
  const { seen } = await send(`/?access_token=${token}&access_token=forged&a=b`);
  t.equal(seen.url, `/?access_token=${token}&a=b`);
});

t.test("a provider's own locations replace the usual ones", async t => {
  const { statusOf, headersSeen } = await start(t, {
    from_headers: [{ name: 'X-Token' }, { name: 'x-tagged', value_prefix: 'tag=' }],
    from_params: ['jwt'],
    from_cookies: ['session'],
  });
  t.equal((await headersSeen({ 'x-token': token }))['x-token'], undefined);
  t.equal(await statusOf('/', { headers: { 'x-tagged': `a=b,tag=${token}` } }), 200);
  t.equal(await statusOf('/', { headers: { 'x-tagged': token } }), 401);
  t.equal(await statusOf(`/?jwt=${token}`), 200);
  const cookie = `a=b; session="${token}"`;
  t.equal((await headersSeen({ cookie })).cookie, cookie);
  t.equal(await statusOf('/', { headers: { cookie: `my_session=${token}` } }), 401);
  t.equal(await statusOf(`/?access_token=${token}`, { headers: bearer(token) }), 401);
});

t.test('claims and the payload become headers, spelt as Envoy spells them', async t => {
  const expected = [
    ['é', Buffer.from('é').toString('latin1')],
    [42, '42'],
    [1.5, '1.500000'],
    [-3, '-3.000000'],
    [false, 'false'],
    [[1, 2], btoa('[1,2]')],
    [{ a: 'b' }, btoa('{"a":"b"}')],
    [null, undefined],
    ['', undefined],
  ];
  const { headersSeen, send } = await start(t, {
    forward_payload_header: 'x-payload',
    pad_forward_payload_header: true,
    claim_to_headers: [
      claimHeader('X-Claim', 'nested.claim'),
      claimHeader('x-inherited', 'nested.constructor.name'),
      { header_name: 'x-dotted', claim_path: [{ key: 'https://shop.example/role' }] },
    ],
  });
  for (const [claim, value] of expected) {
    const signed = shop.sign({ nested: { claim }, 'https://shop.example/role': 'admin' });
    const seen = await headersSeen(bearer(signed));
    t.same([seen['x-claim'], seen['x-dotted'], seen['x-inherited']], [value, 'admin', undefined]);
    t.equal(seen['x-payload'].replace(/=+$/, ''), signed.split('.')[1]);
    t.equal(seen['x-payload'].length % 4, 0);
  }
  const headers = bearer(shop.sign({ nested: { claim: 'a\r\nx-admin: 1' } }));
  t.match(await send('/', { headers }), { status: 401, body: 'a claim that a header cannot hold' });
});

t.test('a caller cannot forge a header that any provider writes, on any path', async t => {
  const providers = {
    shop: shop.provider({
      forward_payload_header: 'x_payload',
      claim_to_headers: [claimHeader('x-user', 'sub'), claimHeader('x-role', 'role')],
    }),
    unused: createIssuer('other').provider({ claim_to_headers: [claimHeader('x-other', 'sub')] }),
  };
  const rules = [
    { match: { path: '/exempt' } },
    { match: { prefix: '/a' }, requires: ALLOW_FAILED },
  ];
  const off = route('edge', { match: { path: '/off' }, ...jwtOverride({ disabled: true }) });
  const { send } = await startGateway(
    t,
    { filters: [jwtFilter(providers, { rules, bypass_cors_preflight: true })] },
    { routes: routes('edge', [off, route('edge')]) },
  );
  const names = ['X-User', 'x_user', 'x-role', 'x-payload', 'x_payload', 'x-other'];
  const forged = Object.fromEntries(names.map(name => [name, ['root', 'root']]));
  const preflight = { origin: 'https://shop', 'access-control-request-method': 'PUT' };
  for (const [path, headers, method] of [
    ['/a'],
    ['/a', bearer('bad')],
    ['/a', bearer(token)],
    ['/a', preflight, 'OPTIONS'],
    ['/exempt'],
    ['/no-rule'],
    ['/off'],
  ]) {
    const { seen } = await send(path, { method, headers: { ...forged, ...headers } });
    t.notMatch(JSON.stringify(seen.headers), 'root', path);
  }
  const headers = { ...bearer(token), connection: 'x-user' };
  t.equal((await send('/a', { headers })).seen.headers['x-user'], 'ann', 'nor have one dropped');
});

t.test('nor where the filter is disabled, though another may write the header', async t => {
  const filter = jwtFilter({
    shop: shop.provider({ claim_to_headers: [claimHeader('x-user', 'sub')] }),
  });
  const jwt = typed('envoy.config.route.v3.FilterConfig', { disabled: true });
  const off = route('edge', { match: { path: '/off' }, typed_per_filter_config: { jwt } });
  const { send } = await startGateway(
    t,
    { filters: [filter, { ...filter, name: 'second', disabled: true }] },
    { routes: routes('edge', [off, route('edge')]) },
  );
  const headers = { ...bearer(token), 'x-user': 'root' };
  t.equal((await send('/off', { headers })).seen.headers['x-user'], undefined);
  t.equal((await send('/', { headers })).seen.headers['x-user'], 'ann');
});

t.test('RBAC sees the payload, the header and the failure in metadata', async t => {
  const provider = shop.provider({
    payload_in_metadata: 'payload',
    header_in_metadata: 'header',
    failed_status_in_metadata: 'failure',
    normalize_payload_in_metadata: { space_delimited_claims: ['scope'] },
  });
  const is = (path, value) => ({
    metadata: { filter: 'envoy.filters.http.jwt_authn', path: path.map(key => ({ key })), value },
  });
  const ids = [
    is(['payload', 'scope'], { list_match: { one_of: { string_match: { exact: 'banned' } } } }),
    is(['header', 'typ'], { string_match: { exact: 'old' } }),
    is(['failure', 'code'], { double_match: { exact: 3 } }),
  ];
  const { statusOf } = await startGateway(t, {
    filters: [
      jwtFilter({ shop: provider }, { requires: ALLOW_FAILED }),
      deny({ principal: { or_ids: { ids } } }),
    ],
  });
  const status = (claims, header) => statusOf('/', { headers: bearer(shop.sign(claims, header)) });
  t.equal(await statusOf('/'), 200);
  t.equal(await status({ scope: 'read unbanned' }), 200);
  t.equal(await status({ scope: 'read  banned' }), 403);
  t.equal(await status({}, { typ: 'old' }), 403);
  t.equal(await status({ exp: inSeconds(-100) }), 403);
  t.equal(
    await status({ scope: 'banned', nbf: inSeconds(100) }),
    200,
    'a failed token has no claims',
  );
});

t.test('a gRPC server answers with gRPC statuses, and gives its handler the headers', async t => {
  const mesh = await startMesh(t);
  const { bind, calls } = createServer(t, mesh, { client: mesh.xds });
  const { address, bound } = await bind();
  const provider = shop.provider({
    audiences: ['api'],
    claim_to_headers: [claimHeader('x-user', 'sub')],
  });
  await mesh.controlPlane.push(
    serverListener(address, { filters: [jwtFilter({ shop: provider })] }),
  );
  await bound;
  const { call } = connect(t, address);
  t.equal(await call(), 'UNAUTHENTICATED');
  t.equal(await call(bearer(token)), 'PERMISSION_DENIED');
  t.equal(await call({ ...bearer(shop.sign({ aud: 'api' })), 'x-user': 'root' }), 'anonymous');
  const { metadata } = calls[0].call;
  t.same([metadata.get('x-user'), metadata.get('authorization')], [['ann'], []]);
});
