const t = require('tap');
const { cluster, endpoints, route, routes, service, withTtl } = require('xds-mesh/testing');
const { jsonLines, run, serving, start } = require('./command');

t.jobs = 2;

const A = '127.0.0.1:1';
const B = '127.0.0.1:2';

for (const apiType of ['GRPC', 'DELTA_GRPC']) {
  t.test(`each kind of change is printed as it comes over ${apiType}`, async t => {
    const { controlPlane, at } = await serving(t, service('orders', [A]), { apiType });
    const watch = start(t, ['watch', 'orders', ...at]);
    const after = async (change, ...patterns) => {
      watch.mark();
      await change();
      for (const pattern of patterns) t.ok(await watch.sees(pattern), String(pattern));
    };
    const push =
      (...resources) =>
      () =>
        controlPlane.push(resources);
    await watch.sees(/\+ target orders: ready/);

    await after(
      push(endpoints('orders', [{ address: A, health: 'DRAINING' }, B])),
      /~ endpoint orders 127.0.0.1:1: health DRAINING.*\(was health UNKNOWN/,
      /\+ endpoint orders 127.0.0.1:2/,
    );
    await after(push(endpoints('orders', [B])), /- endpoint orders 127.0.0.1:1\n/);
    await after(
      push(cluster('v2'), endpoints('v2', [A]), routes('orders', { orders: 3, v2: 1 })),
      /~ route .*: orders 75%, v2 25% \(was orders 100%\)/,
    );
    await after(
      push(endpoints('orders', [B, B])),
      /! ClusterLoadAssignment orders: NACKED version \w+: .*lb_endpoints\[1\]/,
    );
    await after(push(endpoints('orders', [B])), /~ ClusterLoadAssignment orders: ACKED/);
    await after(push(withTtl(endpoints('v2', [A]), 100)), /! ClusterLoadAssignment v2: .*expired/);
    await after(() => controlPlane.stop(), /! connection .*: down/);
    await after(() => controlPlane.restart(), /~ connection .*: connected/);
    t.match(await watch.interrupt(), { code: 0, stderr: /^$/ });
  });
}

t.test('--json prints a line for each change, and none for what is sent again', async t => {
  const name = 'v\x1b[2J\u202e';
  const header = { key: 'authorization', value: 'hunter2' };
  const resources = [
    service('orders', [A]),
    routes('orders', [route(name, { request_headers_to_add: [{ header }] })]),
    cluster(name),
    endpoints(name, [A]),
  ];
  const { controlPlane, at } = await serving(t, resources);
  const watch = start(t, ['watch', 'orders', '--json', ...at]);
  await watch.sees(/"now":"ready".*\n/);
  await controlPlane.push(resources);
  await controlPlane.push(endpoints(name, [A, B]));
  await watch.sees(/127.0.0.1:2/);
  const { stdout } = await watch.interrupt();
  const events = jsonLines(stdout);
  const later = events.slice(events.findIndex(({ kind }) => kind === 'target') + 1);
  t.same(
    later.map(event => [event.kind, event.name, event.change, event.fault]),
    [
      ['resource', `ClusterLoadAssignment ${name}`, 'changed', false],
      ['endpoint', `${name} ${B}`, 'added', false],
    ],
  );
  t.match(stdout, /^[\n -~]+$/);
  t.notMatch(stdout, 'hunter2');
});

t.test('a missing target is watched until it comes, and a closed pipe ends quietly', async t => {
  const options = { apiType: 'DELTA_GRPC', reportMissing: true };
  const { controlPlane, at } = await serving(t, [], options);
  const watch = start(t, ['watch', 'orders', ...at]);
  await watch.sees(/! target orders: broken/);
  await controlPlane.push(service('orders', [A]));
  await watch.sees(/target orders: ready/);
  watch.child.stdout.destroy();
  await controlPlane.push(endpoints('orders', [B]));
  t.match(await watch.ended, { code: 0, stderr: /^$/ });
});

t.test('it exits with 1 if no control plane answers in time', async t => {
  const { controlPlane, at } = await serving(t, []);
  await controlPlane.stop();
  t.match(await run(t, ['watch', 'orders', '--timeout', '1', ...at]), {
    code: 1,
    stderr: 'no control plane answered within 1s',
  });
});
