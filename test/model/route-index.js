// Asks the route index, built from encoded routes, what the adapters would ask it.
const assert = require('node:assert/strict');
const { Metadata } = require('@grpc/grpc-js');
const { RouteConfigurationType } = require('xds-mesh');
const { route, routes } = require('xds-mesh/testing');
const { HeaderList } = require('../../dist/routing/http-headers');
const { HttpRequest } = require('../../dist/routing/http-request');
const { RoutedCall } = require('../../dist/resolver/call');
const { RULES } = require('../../dist/resources/profile');
const { Validation } = require('../../dist/resources/validation');
const { createRouteFinder } = require('../../dist/routing/route-index');
const { encodeAny } = require('../../dist/wire/json');
const { firstMatch } = require('./route-model');

const random = () => 0.5;
const flatten = headers =>
  Object.entries(headers).flatMap(([name, lines]) => lines.flatMap(line => [name, line]));

const REQUESTS = {
  grpc({ path, headers: { role, tier } }) {
    const metadata = new Metadata();
    for (const line of role) metadata.add('role', line);
    for (const line of tier) metadata.add('tier', line);
    return new RoutedCall(path, metadata, 0);
  },
  http: ({ method, path, search, headers }) =>
    new HttpRequest(method, 'orders', path + search, new HeaderList(flatten(headers)), null),
};

function expectFirstMatch(found, matches, protocol, request) {
  const expected = firstMatch(matches, protocol, request);
  if (found === expected) return;
  assert.fail(`${protocol} ${JSON.stringify(request)} took route ${found}, not ${expected}`);
}

function checkRoutes({ matches, requests }, counts) {
  const list = matches.map(match => route('any', { match }));
  const { bytes } = encodeAny(routes('orders', list));
  const validation = new Validation({ rules: RULES.grpc, features: {} }, 'orders');
  const [host] = RouteConfigurationType.decode(bytes, validation).virtualHosts;
  const finder = createRouteFinder(host.routes);
  for (const request of requests) {
    for (const [protocol, make] of Object.entries(REQUESTS)) {
      const found = host.routes.indexOf(finder.find(make(request), { random }));
      expectFirstMatch(found, matches, protocol, request);
      counts.add('lookups');
      if (found >= 0) counts.add('matched');
    }
  }
}

module.exports = { checkRoutes, expectFirstMatch, flatten, random };
