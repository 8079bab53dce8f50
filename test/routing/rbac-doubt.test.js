'use strict';

// The same rules and requests on a server and on a gateway.
const { once } = require('node:events');
const http = require('node:http');
const t = require('tap');
const { route, routes, serverListener, serverRoutes } = require('xds-mesh/testing');
const { edge, request, startGateway } = require('../support/gateway');
const { scratch } = require('../support/scratch');
const { connect, createServer } = require('../support/xds-server');
const { accept } = require('./filter-configs');
const {
  allow,
  cidr,
  deny,
  header,
  path,
  perRoute,
  policy,
  rbac,
  template,
  ANY,
} = require('./rbac-configs');

const [YES, NO, DOUBT] = ['matches', 'does not match', 'is in doubt'];
const JWT = 'eyJhbGciOiJub25lIn0.eyJzdWIiOiJ4In0.';
const at = (filter, key) => ({ filter, path: [{ key }], value: { present_match: true } });
const CLAIM = at('envoy.filters.http.jwt_authn', 'sub');
const bearer = { authorization: 'bearer opaque' };
const twice = { 'x-role': ['a', 'b'] };
const is = (name, exact, more) => policy(header(name, exact, more));
const who = principal => policy(ANY, principal);

/** The answer, the policy, the request's headers and the end of its path. */
const ROWS = [
  [NO, who({ metadata: CLAIM })],
  [NO, who({ metadata: CLAIM }), { authorization: 'Basic YTpi' }],
  [YES, who({ metadata: { ...CLAIM, invert: true } })],
  [YES, who({ not_id: { sourced_metadata: { metadata_matcher: CLAIM } } })],
  [DOUBT, who({ metadata: CLAIM }), bearer],
  [DOUBT, who({ metadata: { ...CLAIM, invert: true } }), bearer],
  [DOUBT, who({ not_id: { metadata: CLAIM } }), bearer],
  [DOUBT, who({ metadata: CLAIM }), { cookie: `a=b; id=${JWT}` }],
  [DOUBT, who({ metadata: CLAIM }), { 'x-custom': JWT }],
  [DOUBT, who({ metadata: CLAIM }), {}, '?access%5Ftoken=opaque'],
  [NO, policy(path({ exact: '/other' }), { metadata: CLAIM }), bearer],
  [YES, who([{ metadata: CLAIM }, ANY]), bearer],
  [NO, who({ metadata: at('istio_authn', 'request.auth.claims') })],
  [DOUBT, who({ metadata: at('istio_authn', 'source.principal') })],
  [DOUBT, who({ sourced_metadata: { metadata_matcher: CLAIM, metadata_source: 'ROUTE' } })],
  [DOUBT, who({ not_id: { filter_state: { key: 'peer', string_match: { exact: 'x' } } } })],
  [DOUBT, who({ custom: { name: 'other' } })],
  [DOUBT, policy({ matcher: { name: 'other' } })],
  [YES, is('x-role', 'a,b'), twice],
  [DOUBT, is('x-role', 'b'), twice],
  [DOUBT, is('x-role', 'a, b'), twice],
  [DOUBT, is('x-role', 'b', { invert_match: true }), twice],
  [DOUBT, policy({ not_rule: header('x-role', 'b') }), twice],
  [NO, is('x-role', 'b'), { 'x-role': 'a,b' }],
  [YES, is('x-role', 'é'), { 'x-role': Buffer.from('é').toString('latin1') }],
  [DOUBT, is('host', 'admin.shop'), { host: 'ADMIN.shop' }],
  [DOUBT, is('te', 'trailers'), { te: 'trailers' }],
  [DOUBT, policy(path({ suffix: '/Get' })), {}, ';x=1'],
  [YES, policy(template('/*/{method}/Get'))],
  [YES, policy(template('/{all=**}'))],
  [NO, policy(template('/*/Get'))],
  [NO, policy(template('/**/G.t'))],
  [YES, who({ remote_ip: cidr('::ffff:127.0.0.0', 104) })],
];

/** Each row has a route for an ALLOW, and another for a DENY. */
const matchesFor = rows =>
  rows.flatMap(([, p], i) =>
    [allow, deny].map(action => ({
      match: { prefix: `/${action.name}/${i}/` },
      typed_per_filter_config: perRoute({ rules: action({ p }) }),
    })),
  );

async function check(t, rows, admits) {
  for (const [i, [expected, p, headers = {}, rest = '']] of rows.entries()) {
    const byAllow = await admits(`/allow/${i}/Get${rest}`, headers);
    const byDeny = await admits(`/deny/${i}/Get${rest}`, headers);
    const title = `${JSON.stringify([p, headers, rest])} ${expected}`;
    t.same([byAllow, byDeny], [expected === YES, expected === NO], title);
  }
}

const startEdge = (t, rows) =>
  startGateway(t, edge({ filters: [rbac({}, { is_optional: true })] }), {
    routes: routes(
      'edge',
      matchesFor(rows).map(fields => route('edge', fields)),
    ),
  });

t.test('a gateway lets nobody in by a condition in doubt', async t => {
  const rows = [...ROWS, [DOUBT, is('expect', '100-continue')]];
  const { statusOf, warnings } = await startEdge(t, rows);
  await check(t, rows, async (path, headers) => (await statusOf(path, { headers })) === 200);
  t.match(warnings.join(), /counts against the caller/);
});

t.test('nor does a server', async t => {
  const mesh = await startEdge(t, []);
  const port = await createServer(t, mesh).bind();
  const table = serverRoutes('inbound', matchesFor(ROWS));
  await accept(
    mesh.controlPlane,
    serverListener(port.address, { filters: [rbac({})], routes: table }),
  );
  await port.bound;
  const { call } = connect(t, port.address);
  await check(
    t,
    ROWS,
    async (path, headers) => (await call({ ':path': path, ...headers })) === 'UNIMPLEMENTED',
  );
});

t.test('on a Unix socket, addresses and ports are in doubt', async t => {
  const ranges = Array.from({ length: 9 }, (_, i) => ({ remote_ip: cidr(`10.0.0.${i}`, 32) }));
  const rows = [
    [DOUBT, who(ranges)],
    [DOUBT, who({ not_id: { direct_remote_ip: cidr('10.0.0.0', 8) } })],
    [DOUBT, policy({ destination_port: 80 })],
    [YES, policy()],
  ];
  const { handler } = await startEdge(t, rows);
  const socketPath = `${scratch(t)('gateway', '')}.sock`;
  const server = http.createServer(handler).listen(socketPath);
  t.teardown(() => server.close());
  await once(server, 'listening');
  await check(t, rows, async path => (await request(0, path, { socketPath })).status === 200);
});
