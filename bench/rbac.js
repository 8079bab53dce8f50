'use strict';

// The CPU time that the RBAC filter alone takes for a request, in microseconds, by the shape and the
// number of its rules. Run it with `node bench/rbac.js` after a build.

const { rbac } = require('../dist/filters/rbac/filter');
const { RULES } = require('../dist/resources/profile');
const { Validation } = require('../dist/resources/validation');
const { HeaderList } = require('../dist/routing/http-headers');
const { HttpRequest } = require('../dist/routing/http-request');
const { encodeJson } = require('../dist/wire/json');
const { REQUEST, SHAPES } = require('../test/routing/rbac-shapes');

const COUNTS = [10, 100, 10_000];
const ROUNDS = 7;
const REQUESTS = 20_000;

function microseconds(run) {
  const before = process.cpuUsage();
  run();
  const { user, system } = process.cpuUsage(before);
  return user + system;
}

function measure(json) {
  const bytes = encodeJson(rbac.type, json);
  const { path, headers, peer } = REQUEST;
  const request = new HttpRequest('GET', 'a', path, new HeaderList([...headers]), null);
  request.peer = peer;
  let filter;
  const judge = () => {
    const refusal = filter.onRequest({ request, metadata: new Map(REQUEST.metadata) });
    if (refusal) throw new Error(refusal.message);
  };
  const setUp = microseconds(() => {
    const config = rbac.parse(bytes, new Validation({ rules: RULES.envoy }));
    filter = rbac.create(config, { inChain: config, isInbound: true, role: 'sidecar' });
    judge();
  });
  const rounds = Array.from({ length: ROUNDS }, () =>
    microseconds(() => {
      for (let i = 0; i < REQUESTS; i++) judge();
    }),
  );
  return { setUp, each: rounds.sort((a, b) => a - b)[ROUNDS >> 1] / REQUESTS };
}

const rows = Object.entries(SHAPES).map(([name, make]) => {
  const results = COUNTS.map(count => measure(make(count)));
  const costs = results.map(({ each }, i) => [COUNTS[i], Number(each.toFixed(2))]);
  const setUpMs = Math.round(results.at(-1).setUp / 1000);
  return [name, { ...Object.fromEntries(costs), 'ms to load the most': setUpMs }];
});
console.table(Object.fromEntries(rows));
