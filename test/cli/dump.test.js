const { once } = require('node:events');
const http = require('node:http');
const t = require('tap');
const { XdsClient } = require('xds-mesh');
const { createAdminHandler } = require('xds-mesh/admin');
const {
  cluster,
  endpoints,
  listener,
  route,
  routes,
  service,
  withTtl,
} = require('xds-mesh/testing');
const { scratch } = require('../support/scratch');
const { run, serving } = require('./command');

t.jobs = 2;

const A = '127.0.0.1:1';
const B = '127.0.0.1:2';
const canary = [
  listener('orders'),
  routes('orders', [route('v2', { match: { path: '/new' } }), route({ v1: 9, v2: 1 })]),
  cluster('v1', { track_timeout_budgets: true }),
  cluster('v2'),
  endpoints('v1', [A, { address: B, health: 'DRAINING' }]),
  withTtl(endpoints('v2', [B]), 600_000),
];

async function listen(t, handler) {
  const server = http.createServer(handler).listen(0, '127.0.0.1');
  await once(server, 'listening');
  t.teardown(() => server.close().closeAllConnections());
  return `127.0.0.1:${server.address().port}`;
}

t.test('a target is drawn with versions, shares, TTLs and skipped settings', async t => {
  const { controlPlane, at } = await serving(t, canary);
  const { code, stdout, stderr } = await run(t, ['dump', 'xds:///orders', ...at]);
  t.same([code, stderr], [0, '']);
  t.equal(
    stdout.replace(/\([\d.]+s left\)/, '(left)'),
    `Node "test-node"
└─ Server ${controlPlane.address}  State of the World  connected

Target orders  ready
└─ Listener orders  ACKED version 1
   └─ RouteConfiguration orders  ACKED version 1
      └─ VirtualHost orders
         ├─ Route path "/new"
         │  └─ 100% Cluster v2  ACKED version 1  eds, round_robin
         │     └─ ClusterLoadAssignment v2  ACKED version 1, TTL 600s (left)
         │        └─ 100% 127.0.0.1:2  /zone-0
         └─ Route any path
            ├─ 90% Cluster v1  ACKED version 1  eds, round_robin
            │  ├─ skipped: track_timeout_budgets
            │  └─ ClusterLoadAssignment v1  ACKED version 1
            │     ├─ 100% 127.0.0.1:1  /zone-0
            │     └─ 0% 127.0.0.1:2  /zone-0  DRAINING
            └─ 10% Cluster v2  as above
`,
  );
});

for (const apiType of ['GRPC', 'DELTA_GRPC']) {
  t.test(`with no target, every Listener and virtual host is dumped over ${apiType}`, async t => {
    const gateway = routes('gateway', 'v1', { virtualHost: { domains: ['*.shop.test'] } });
    gateway.virtual_hosts.push({ name: 'api', domains: ['api.test'], routes: [route('v2')] });
    const { at } = await serving(t, [canary, listener('gateway'), gateway], { apiType });
    const { code, stdout } = await run(t, ['dump', '--json', ...at]);
    t.equal(code, 0);
    t.same(
      JSON.parse(stdout)
        .targets.map(({ name, host, state }) => `${name} ${host} ${state}`)
        .sort(),
      ['gateway *.shop.test ready', 'gateway api.test ready', 'orders orders ready'],
    );
  });

  t.test(`a control plane with no Listeners is not waited for over ${apiType}`, async t => {
    const { at } = await serving(t, [], { apiType });
    t.match(await run(t, ['dump', ...at]), { code: 0, stdout: /No resources/, stderr: /^$/ });
  });
}

t.test('whatever is broken is named, and exits with 1', async t => {
  const { controlPlane, at } = await serving(t, [
    service('rejected', [A, A]),
    service('drained', [{ address: A, health: 'DRAINING' }]),
  ]);
  t.match(await run(t, ['dump', 'rejected', ...at]), {
    code: 1,
    stdout:
      /has faults[^]*ClusterLoadAssignment rejected {2}NACKED version 1\n.*error: .*lb_endpoints\[1\]/,
  });
  t.match(await run(t, ['dump', 'drained', ...at]), { code: 1, stdout: /error: no endpoint can/ });
  t.match(await run(t, ['dump', 'absent', '--timeout', '1.5s', ...at]), {
    code: 1,
    stdout: /Listener absent {2}REQUESTED/,
    stderr: /not everything arrived within 1.5s/,
  });
  await controlPlane.stop();
  t.match(await run(t, ['dump', ...at]), { code: 1, stdout: /ECONNREFUSED/, stderr: /^$/ });
});

t.test('a missing bootstrap is an error in JSON too', async t => {
  const { code, stdout, stderr } = await run(t, ['dump', '--json']);
  t.equal(code, 1);
  t.match(JSON.parse(stdout), { error: { code: 'BOOTSTRAP_MISSING', stage: 'bootstrap' } });
  t.match(stderr, 'pass --bootstrap FILE');
});

t.test('no name steers the terminal, and no token is printed', async t => {
  const name = 'a\x1b[2J\x9b\u202e\nb';
  const header = { key: 'authorization', value: 'Bearer hunter2' };
  const { at } = await serving(t, [
    listener('orders'),
    routes('orders', [route(name, { name, request_headers_to_add: [{ header }] })]),
    cluster(name),
    endpoints(name, [{ zone: name, backends: [A] }]),
  ]);
  const text = await run(t, ['dump', ...at]);
  const json = await run(t, ['dump', '--json', ...at]);
  t.match(text.stdout, 'Cluster a\\u001b[2J\\u009b\\u202e\\u000ab');
  t.equal(JSON.parse(json.stdout).clusters[0].name, name);
  for (const unwanted of ['\x1b', '\x9b', '\u202e', 'hunter2'])
    t.notOk((text.stdout + json.stdout).includes(unwanted), JSON.stringify(unwanted));
});

t.test("an Envoy bootstrap's static resources are dumped with no server", async t => {
  const bare = ({ '@type': _type, ...fields }) => fields;
  const fixed = { name: 'v1', type: 'STATIC', load_assignment: bare(endpoints('v1', [A])) };
  const listeners = [bare(listener('orders', { routes: routes('orders', 'v1') }))];
  const bootstrap = JSON.stringify({ static_resources: { listeners, clusters: [fixed] } });
  t.match(await run(t, ['dump', '--bootstrap', scratch(t)('envoy.json', bootstrap)]), {
    code: 0,
    stdout: /Target orders {2}ready[^]*100% 127.0.0.1:1/,
  });
});

t.test("--from reads a process's admin handler, and sends the URL's password", async t => {
  const { controlPlane } = await serving(t, [canary, service('users', [A])]);
  const client = new XdsClient({ bootstrap: controlPlane.bootstrap(), logger: { warn() {} } });
  t.teardown(() => client.close());
  await Promise.all([client.ready('orders'), client.ready('users')]);
  const admin = createAdminHandler({ client });
  const logins = [];
  const host = await listen(t, (request, response) => {
    logins.push(request.headers.authorization);
    admin(request, response);
  });

  const whole = await run(t, ['dump', '--from', `http://me:p%40ss@${host}/`]);
  t.match(whole, { code: 0, stdout: /Target orders[^]*90% Cluster v1[^]*Target users/ });
  t.same(logins, [`Basic ${btoa('me:p@ss')}`]);
  const one = await run(t, ['dump', 'users', '--from', `${host}/config_dump`]);
  t.same(one.stdout.match(/^Target \w+/gm), ['Target users']);
  t.match(await run(t, ['dump', 'carts', '--from', host]), {
    code: 1,
    stderr: 'not using the target "carts"; it uses "orders", "users"',
  });
});

t.test('--from says why a reply is no dump, and never prints a password', async t => {
  const replies = {
    page: [response => response.end('<html>'), 'the reply is not JSON'],
    envoy: [response => response.end('{"configs":[]}'), 'not an xds-mesh dump (node is missing)'],
    odd: [
      response => response.end('{"node":{"id":""},"servers":[null]}'),
      'servers[0] is not an object',
    ],
    locked: [response => response.writeHead(401).end(), 'HTTP 401; check'],
    moved: [response => response.writeHead(302, { location: '/page' }).end(), 'HTTP 302'],
    huge: [
      response => response.writeHead(200, { 'content-length': 2 ** 30 }).write('{'),
      'above the limit of 256 MiB',
    ],
    stalled: [response => response.write('{'), 'no whole reply came within 0.3s', '300ms'],
  };
  const host = await listen(t, ({ url }, response) => replies[url.split('/')[1]][0](response));
  for (const [name, [, reason, timeout = '20']] of Object.entries(replies)) {
    const from = `http://me:hunter2@${host}/${name}?token=hunter2`;
    const args = ['dump', '--json', '--timeout', timeout, '--from', from];
    const { code, stdout, stderr } = await run(t, args);
    t.equal(code, 1, name);
    t.match(stderr, reason);
    t.notMatch(stdout + stderr, 'hunter2');
  }
  for (const args of [
    [`http://me:hunter2@${host}`],
    [`--form=http://me:hunter2@${host}`],
    ['--from', `ftp://me:hunter2@${host}`],
    ['--from', `http://${host}/hunter2@${host}`],
  ]) {
    const { code, stderr } = await run(t, ['dump', ...args]);
    t.equal(code, 2);
    t.notMatch(stderr, 'hunter2');
  }
});
