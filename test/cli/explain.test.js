'use strict';

const { execFile } = require('node:child_process');
const fs = require('node:fs');
const path = require('node:path');
const t = require('tap');
const { bin } = require('xds-mesh/package.json');
const { listener, route, routes, service } = require('xds-mesh/testing');
const { refusingAddress, startBackend } = require('../support/backend');
const { edsCluster } = require('../support/clusters');
const { startMesh } = require('../support/mesh');
const { scratch } = require('../support/scratch');

const root = path.join(__dirname, '../..');

function node(args, bootstrap) {
  const env = bootstrap ? { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(bootstrap) } : {};
  return new Promise(resolve => {
    execFile(process.execPath, args, { env, cwd: root, timeout: 60_000 }, (error, stdout) =>
      resolve({ code: error ? (error.signal ?? error.code) : 0, stdout }),
    );
  });
}

const explain = (args, bootstrap) => node([bin['xds-mesh'], 'explain', ...args], bootstrap);

t.test('it prints the route and the shares, with names as text, and exits with 0', async t => {
  const { controlPlane } = await startMesh(t);
  const blue = await startBackend(t, 'blue');
  const canary = { prefix: '', headers: [{ name: 'x-canary', string_match: { exact: 'yes' } }] };
  const hostile = 'v2\x1b[2J\u202e';
  await controlPlane.push(
    listener('orders'),
    routes('orders', [
      route('v1', { name: hostile, match: { prefix: '/admin' } }),
      route({ v1: 9, [hostile]: 1 }, { name: 'canary', match: canary }),
    ]),
    edsCluster('v1', [blue, await refusingAddress(t)]),
    edsCluster(hostile, [blue]),
  );
  const args = ['orders', '--path', '/shop.Orders/Get', '--header', 'X-Canary:yes'];
  const { code, stdout } = await explain(args, controlPlane.bootstrap());
  t.equal(code, 0);
  t.match(stdout, /no {2}#0 .*prefix "\/admin" \(the path does not match\)/);
  t.match(stdout, /100% {2}#1 canary: .* -> to "v1" 90%/);
  t.match(stdout, new RegExp(`90% {2}${blue.address} +up`));
  t.match(stdout, /0% .* down: connect ECONNREFUSED/);
  t.match(stdout, /No link is broken\. See the warnings at: endpoints\.\n$/);
  t.notOk(stdout.includes('\x1b') || stdout.includes('\u202e'));
});

t.test('it ends with the broken link and what to check, and exits with 1', async t => {
  const { controlPlane } = await startMesh(t);
  await controlPlane.push(service('orders', [await refusingAddress(t)]));
  const { code, stdout } = await explain(['orders'], controlPlane.bootstrap());
  t.equal(code, 1);
  t.match(stdout, /BROKEN +endpoints +ENDPOINTS_UNREACHABLE/);
  t.match(stdout, /\nBroken at endpoints: Cluster "orders" .*ECONNREFUSED.*\nNext: Check .*\n$/);
  t.equal((await explain(['orders', '--no-probe'], controlPlane.bootstrap())).code, 0);
});

t.test('a bad bootstrap is the first broken link', async t => {
  const file = scratch(t);
  for (const [path, code, message] of [
    [undefined, 'BOOTSTRAP_MISSING', 'GRPC_XDS_BOOTSTRAP'],
    [file('absent.json'), 'BOOTSTRAP_MISSING', 'absent.json'],
    [file('torn.json', '{\n"xds_servers": [\n}'), 'BOOTSTRAP_INVALID', /line 3/],
    [file('empty.json', '{"xds_servers": []}'), 'BOOTSTRAP_INVALID', 'xds_servers'],
  ]) {
    const result = await explain(['orders', '--json', ...(path ? ['--bootstrap', path] : [])]);
    t.equal(result.code, 1);
    t.match(JSON.parse(result.stdout).broken, { link: 'bootstrap', code, message });
  }
});

t.test("the troubleshooting page's program runs, and exits by itself", async t => {
  const { controlPlane } = await startMesh(t);
  await controlPlane.push(service('orders', []));
  const page = fs.readFileSync(path.join(root, 'docs/troubleshooting.md'), 'utf8');
  const [, program] = /```js\r?\n(.*?)```/s.exec(page);
  const result = await node(['--input-type=module', '-e', program], controlPlane.bootstrap());
  t.match(result, { code: 0, stdout: /^endpoints NO_ENDPOINTS Cluster "orders"/ });
});
