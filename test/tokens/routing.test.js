'use strict';

const t = require('tap');
const { route, routes } = require('xds-mesh/testing');
const { startGateway } = require('../support/gateway');
const { ALLOW_MISSING, anyOf, bearer, createIssuer, jwtFilter } = require('../support/tokens');

const login = createIssuer();

function claim(keys, exact, { filter = 'envoy.filters.http.jwt_authn', invert } = {}) {
  const path = ['payload', ...keys].map(key => ({ key }));
  return { filter, path, value: { list_match: { one_of: { string_match: { exact } } } }, invert };
}

const answering = (status, ...dynamic_metadata) => ({
  match: { prefix: '/', dynamic_metadata },
  direct_response: { status },
});

function start(t, list, options) {
  const provider = login.provider({ payload_in_metadata: 'payload', clear_route_cache: true });
  const filters = [jwtFilter({ login: provider }, { requires: anyOf('login', ALLOW_MISSING) })];
  const virtual_hosts = [{ name: 'all', domains: ['*'], routes: list }];
  const table = routes('edge', [], { virtual_hosts });
  return startGateway(t, { filters }, { routes: table, profile: 'envoy', ...options });
}

t.test("a gateway routes by a verified token's claims", async t => {
  const { statusOf, warnings } = await start(t, [
    answering(201, claim(['groups'], 'beta'), claim(['org', 'teams'], 'red')),
    answering(202, claim(['groups'], 'staff', { invert: true })),
    route('edge'),
  ]);
  const as = (claims, issuer = login) => statusOf('/', { headers: bearer(issuer.sign(claims)) });
  const beta = { groups: ['beta'], org: { teams: ['red'] } };
  t.equal(await as(beta), 201);
  t.equal(await as({ groups: ['beta'] }), 202);
  t.equal(await as({ groups: ['staff'] }), 200);
  t.equal(await statusOf('/'), 202);
  t.same(warnings, []);
  t.equal(await as(beta, createIssuer()), 401);
});

t.test("a route on another filter's metadata fails the requests that it might take", async t => {
  const other = answering(201, claim(['groups'], 'beta', { filter: 'envoy.lua' }));
  const { statusOf, errors } = await start(t, [other, route('edge')]);
  t.equal(await statusOf('/'), 500);
  t.match(errors[0].message, /dynamic_metadata\[0\]\.filter is "envoy.lua"/);
});
