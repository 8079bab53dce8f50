'use strict';

const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const t = require('tap');
const { WebSocketServer } = require('ws');
const YAML = require('yaml');
const { route, routes, service } = require('xds-mesh/testing');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { blocksIn } = require('./manual');

const examples = (language, file) =>
  blocksIn(language).flatMap(({ page, text }) => (page === file ? [text] : []));
const programs = examples('js', 'docs/http.md');

t.test("the HTTP page's programs run, and exit by themselves", async t => {
  const { controlPlane } = await startHttpMesh(t);
  const blue = await startHttpBackend(t, 'blue');
  new WebSocketServer({ server: blue.server }).on('connection', socket => socket.send('news'));
  const paths = ['/items', '/feed'].map(path => route('orders', { match: { path } }));
  await controlPlane.push(service('orders', [blue]));
  await controlPlane.push(routes('orders', paths));
  const env = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()) };
  const outputs = [
    /^200 .*blue/,
    /^200\n$/,
    /^200 .*blue.*\n200\nnews\n$/,
    /^(200\n){5}$/,
    /^NO_ROUTE /,
    /^ECONNREFUSED NO_ROUTE\n$/,
  ];
  t.equal(programs.length, outputs.length);
  for (const [i, program] of programs.entries()) {
    const args = ['--input-type=module', '-e', program];
    const { stdout } = await promisify(execFile)(process.execPath, args, { env, cwd: __dirname });
    t.match(stdout, outputs[i]);
  }
});

t.test("the routing page's route does what it says", async t => {
  const { controlPlane, echo } = await startHttpMesh(t);
  const broken = await startHttpBackend(t, 'broken', (_, res) => res.writeHead(503).end());
  await controlPlane.push(service('orders', [broken, await startHttpBackend(t, 'blue')]));
  await controlPlane.push(
    routes(
      'orders',
      examples('yaml', 'docs/routing.md').map(text => YAML.parse(text)),
    ),
  );
  for (let i = 0; i < 2; i++) {
    const expected = { backend: 'blue', url: '/items', headers: { 'x-caller': 'web' } };
    t.match(await echo('http://orders/api/items'), expected);
  }
  t.not(broken.requests.length, 0);
});
