const { execFile } = require('node:child_process');
const path = require('node:path');
const { promisify } = require('node:util');
const t = require('tap');
const { BLOCKS, read } = require('../docs/manual');

async function run(name, options) {
  const file = path.join(__dirname, '../../examples', name);
  return (await promisify(execFile)(process.execPath, [file], options)).stdout;
}

t.test('the first example follows the control plane, and exits by itself', async t => {
  t.match(await run('orders.js'), /^blue\ngreen\nxds:\/\/\/orders: .* has no endpoints/);
});

t.test('a service is routed from a YAML file with no server, and follows an edit', async t => {
  t.equal(
    await run('no-server/main.js'),
    'plain call: blue\ncanary call: green\nplain call, after the edit: green\n',
  );
});

t.test('the mutual TLS example lets one workload in, and logs why it denies another', async t => {
  t.match((await run('mtls.js')).trim().split('\n'), [
    '[web] hello, spiffe://shop/web',
    /^\[orders\] .*RBAC denied .* "spiffe:\/\/shop\/ads".*no ALLOW policy/,
    '[ads] 7 PERMISSION_DENIED: Access denied',
  ]);
});

t.test('an application that imports nothing of ours is guarded and routed', async t => {
  const NODE_OPTIONS = `--require ${JSON.stringify(require.resolve('../support/no-dns'))}`;
  t.match((await run('auto/main.js', { env: { NODE_OPTIONS } })).trim().split('\n'), [
    'web, HTTP: 200 {"fetch":"cart v1","axios":"cart v1","grpc":"orders v1"}',
    'web, gRPC: hello',
    'ads, HTTP: 403 RBAC: access denied',
    'ads, gRPC: 7 PERMISSION_DENIED',
    'web, HTTP: 200 {"fetch":"cart v2","axios":"cart v2","grpc":"orders v2"}',
    'web, gRPC: hello',
  ]);
  t.notMatch(read('examples/auto/app.js') + read('examples/auto/shop.js'), "require('xds-mesh");
});

t.test('the gateway example rewrites, redirects and limits', async t => {
  t.strictSame((await run('gateway.js')).trim().split('\n'), [
    '/api/items: 200 orders got /items from 127.0.0.1',
    '/old: 200 orders got /items from 127.0.0.1',
    '/report: 200 orders got /report from 127.0.0.1',
    '/report: 429 local_rate_limited',
    '/other: 404',
  ]);
});

t.test('the Express service lets in one workload with a token, as its page shows', async t => {
  t.strictSame((await run('express/main.js')).trim().split('\n'), [
    'web: 200 orders of ann, for spiffe://shop/web',
    'web, with no token: 401 Jwt is missing',
    'web, deleting: 403 RBAC: access denied',
    'ads: 403 RBAC: access denied',
    'no certificate: refused',
    'plaintext: refused',
  ]);
  t.strictSame(
    BLOCKS.filter(({ page }) => page === 'docs/server.md')
      .slice(0, 2)
      .map(({ text }) => text),
    ['app.js', 'listener.yaml'].map(name => read(`examples/express/${name}`)),
  );
});
