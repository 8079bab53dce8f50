const fs = require('node:fs');
const path = require('node:path');
const t = require('tap');
const { ClusterType, XdsClient } = require('xds-mesh');
const { cluster, endpoints, service, withTtl } = require('xds-mesh/testing');
const YAML = require('yaml');
const { scratch } = require('../support/scratch');
const { jsonLines, run, serving, start } = require('./command');

t.jobs = 2;

const A = '127.0.0.1:1';
const B = '127.0.0.1:2';
const yaml = (...resources) => YAML.stringify({ resources: resources.flat() });
const next = (watch, event) => new Promise(resolve => watch.once(event, resolve));
const addressesOf = ({ clusters }) =>
  [...clusters.values()].flatMap(({ endpoints }) =>
    endpoints.priorities.flat().flatMap(locality => locality.endpoints.map(e => e.address)),
  );

/** Serves a file, and connects a client with the bootstrap that is printed. */
async function serve(t, file, args = [], node) {
  const server = start(t, ['serve', file, '--port', '0', ...args]);
  const [, text] = await server.sees(/(?:_CONFIG='|"bootstrap":)(.*)['}]\n/);
  const bootstrap = { ...JSON.parse(text), ...(node && { node }) };
  const xds = new XdsClient({ bootstrap, logger: { warn() {} } });
  t.teardown(() => xds.close());
  return { server, xds };
}

for (const [variant, args] of [
  ['State of the World', []],
  ['Delta', ['--delta']],
]) {
  t.test(`each save reaches a client over ${variant}, and a bad one does not`, async t => {
    const at = scratch(t);
    const file = at('mesh.yaml', yaml(service('orders', [A]), cluster('spare')));
    const { server, xds } = await serve(t, file, args);
    const orders = xds.watchTarget('orders');
    t.same(addressesOf(await next(orders, 'update')), [A]);
    await server.sees(new RegExp(`"dev" #1 connected over ${variant}`));
    await server.sees(/ACK Listener version 1 "orders"/);

    fs.renameSync(at('.swap', yaml(service('orders', [B]), cluster('spare'))), file);
    t.same(addressesOf(await next(orders, 'update')), [B], 'an atomic save');
    await server.sees(/reloaded: changed ClusterLoadAssignment "orders"\n/);

    for (const [save, reason] of [
      [() => at('mesh.yaml', 'resources: [\n'), /line \d/],
      [() => at('mesh.yaml', yaml(cluster('a', { conect_timeout: '1s' }))), /did you mean connect/],
      [() => at('mesh.yaml', yaml(cluster('a'), cluster('a'))), /\[1\] is a second Cluster "a"/],
      [() => fs.rmSync(file), /does not exist/],
    ]) {
      server.mark();
      save();
      await server.sees(new RegExp(`not reloaded.*${reason.source}`));
    }
    const spare = xds.watch(ClusterType, 'spare');
    t.match(await next(spare, 'update'), { name: 'spare' }, 'the last good resources are served');

    at('mesh.yaml', yaml(service('orders', [A, A])));
    t.equal(await next(spare, 'remove'), 'spare');
    await server.sees(/removed Cluster "spare"/);
    await server.sees(/NACK ClusterLoadAssignment version 3 "orders": .*lb_endpoints\[1\]/);

    await xds.close();
    await server.sees(/"dev" #1 disconnected/);
    t.match(await server.interrupt(), { code: 0, stderr: /^$/ });
  });
}

t.test('the example is served, even as Windows saves it', async t => {
  const text = fs.readFileSync(path.join(__dirname, '../../examples/no-server/mesh.yaml'), 'utf8');
  const bytes = Buffer.from(`\ufeff${text.replaceAll('\n', '\r\n')}`);
  const { xds } = await serve(t, scratch(t)('mesh.yaml', bytes));
  t.same(addressesOf(await xds.ready('orders')), ['127.0.0.1:50052', '127.0.0.1:50051']);
});

t.test("an Envoy bootstrap's static resources are served", async t => {
  const bare = ({ '@type': _type, ...fields }) => fields;
  const clusters = [{ name: 'v1', type: 'STATIC', load_assignment: bare(endpoints('v1', [A])) }];
  const file = scratch(t)('envoy.json', JSON.stringify({ static_resources: { clusters } }));
  const { xds } = await serve(t, file);
  t.match(await next(xds.watch(ClusterType, '*'), 'update'), { discovery: { kind: 'static' } });
});

t.test('TTLs are renewed unannounced, and --json holds no escape code or token', async t => {
  const id = 'n\x1b[2J\u202e';
  const file = scratch(t)('mesh.yaml', yaml(withTtl(cluster('a', { zzz_key: 'hunter2' }), 1500)));
  const { server, xds } = await serve(t, file, ['--json'], { id, metadata: { token: 'hunter2' } });
  await next(xds.watch(ClusterType, 'a'), 'update');
  const left = () => xds.dump().servers[0].types[0].resources[0].expiresInMs;
  for (let renewals = 0, last = left(); renewals < 2;) {
    await new Promise(resolve => setTimeout(resolve, 20));
    const now = left();
    if (now === undefined) throw new Error('it expired');
    if (now > last) renewals++;
    last = now;
  }
  const { stdout } = await server.interrupt();
  const events = jsonLines(stdout);
  t.same(
    events.map(({ event }) => event),
    ['listening', 'unknown', 'connected', 'ack', 'disconnected'],
  );
  t.same(events[1].fields, ['resources[0].zzz_key']);
  t.match(events[3], { node: id, typeUrl: ClusterType.typeUrl, version: '1', names: ['a'] });
  t.match(stdout, /^[\n -~]+$/);
  t.notMatch(stdout, 'hunter2');
});

t.test('it exits with 1 and says why if it cannot start', async t => {
  const at = scratch(t);
  const { controlPlane } = await serving(t, []);
  for (const [file, reason] of [
    [at('absent.yaml'), /absent.yaml: does not exist/],
    [at('list.yaml', '- a'), /has no `resources` list/],
    [at('nameless.yaml', yaml(cluster(''))), /resources\[0\] has no name/],
    [at('grpc.json', JSON.stringify(controlPlane.bootstrap())), /bootstrap with no static/],
    [at('good.yaml', yaml()), /^xds-mesh: port \d+ is in use; choose another with --port\n$/],
  ]) {
    const result = await run(t, ['serve', file, '--port', String(controlPlane.port)]);
    t.match(result, { code: 1, stdout: /^$/, stderr: reason });
  }
});
