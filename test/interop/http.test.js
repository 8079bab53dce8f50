'use strict';

// HTTP against go-control-plane, whose official bindings also encode every setting used here.

const http = require('node:http');
const t = require('tap');
const { request } = require('undici');
const { RouteConfigurationType, XdsError } = require('xds-mesh');
const { MeshDispatcher, createProxyHandler } = require('xds-mesh/http');
const { cluster, endpoints, listener, routes, service } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { socketListener } = require('../support/envoy');
const { testBothVariants } = require('../support/mesh');
const { listen } = require('./envoy/backends');
const { add, direct, filter, on, percent, redirect, substitute } = require('./envoy/shapes');
const { startGoEnvoyMesh, startGoMesh } = require('./support/mesh');

t.setTimeout(300_000);

/** Answers with what it was sent. It fails the first attempt at a path that has `flaky` in it. */
async function startBackend(t, name) {
  const paths = [];
  const server = http.createServer(({ url, headers }, response) => {
    if (url.includes('flaky') && !paths.includes(url)) response.statusCode = 503;
    paths.push(url);
    response.end(JSON.stringify({ name, url, headers }));
  });
  return { name, paths, address: `127.0.0.1:${await listen(t, server)}` };
}

const clusterOf = backend => [cluster(backend.name), endpoints(backend.name, [backend])];

async function startFetching(t, apiType) {
  const mesh = await startGoMesh(t, { apiType });
  const dispatcher = new MeshDispatcher({ client: mesh.xds });
  t.teardown(() => dispatcher.destroy());
  const get = (path, init) => fetch(`http://orders${path}`, { dispatcher, ...init });
  return { ...mesh, get, echo: async (path, init) => (await get(path, init)).json() };
}

testBothVariants(t, 'fetch gets rewrites, edits, retries and mirrors', async (t, apiType) => {
  const { controlPlane, get, echo, warnings } = await startFetching(t, apiType);
  const [blue, shadow] = [await startBackend(t, 'blue'), await startBackend(t, 'shadow')];
  const rewrite = { regex_rewrite: substitute('^/v1/(.*)', '/\\1'), host_rewrite_literal: 'inner' };
  const table = routes('orders', [
    on('/v1', { cluster: 'blue', ...rewrite }, { request_headers_to_add: [add('x-via', 'mesh')] }),
    on('/flaky', { cluster: 'blue', retry_policy: { retry_on: '5xx' } }),
    on('/copied', { cluster: 'blue', request_mirror_policies: [{ cluster: 'shadow' }] }),
    redirect('/old', { path_redirect: '/v1/new' }),
    direct('/health', 200, 'fine'),
  ]);
  await controlPlane.setSnapshot([listener('orders'), table, [blue, shadow].map(clusterOf)]);

  t.hasStrict(await echo('/v1/items?x=1'), {
    url: '/items?x=1',
    headers: { host: 'inner', 'x-via': 'mesh' },
  });
  t.equal((await echo('/old')).url, '/new');
  t.equal(await (await get('/health')).text(), 'fine');
  t.equal((await get('/flaky')).status, 200);
  t.equal((await echo('/copied')).name, 'blue');
  await until(() => shadow.paths.includes('/copied'));
  const { cause } = await get('/other').catch(error => error);
  t.ok(cause instanceof XdsError);
  t.equal(cause.stage, 'route');
  t.strictSame(controlPlane.nacks, []);
  const skipped = warnings.flatMap(warning => warning.split(', '));
  t.strictSame(
    skipped.filter(field => !field.endsWith('(for gRPC calls)')),
    [],
  );
});

testBothVariants(
  t,
  'fetch moves between clusters under load, and none fails',
  async (t, apiType) => {
    const { controlPlane, echo } = await startFetching(t, apiType);
    for (const name of ['a', 'b', 'c', 'd']) {
      const backend = await startBackend(t, name);
      await controlPlane.setSnapshot([
        listener('orders'),
        routes('orders', name),
        clusterOf(backend),
      ]);
      const moved = () => until(async () => (await echo('/')).name === name);
      await t.resolves(Promise.all([moved(), moved(), moved(), moved()]), name);
    }
  },
);

testBothVariants(
  t,
  'fetch outlives the control plane, and follows its return',
  async (t, apiType) => {
    const { controlPlane, echo } = await startFetching(t, apiType);
    await controlPlane.setSnapshot(service('orders', [await startBackend(t, 'blue')]));
    t.equal((await echo('/')).name, 'blue');
    await controlPlane.kill();
    t.equal((await echo('/')).name, 'blue');
    await controlPlane.start();
    await controlPlane.setSnapshot(service('orders', [await startBackend(t, 'green')]));
    await until(async () => (await echo('/')).name === 'green');
  },
);

testBothVariants(
  t,
  "a gateway follows an Envoy's Listener, and keeps it after a NACK",
  async (t, apiType) => {
    const [blue, green] = [await startBackend(t, 'blue'), await startBackend(t, 'green')];
    const always = { default_value: percent(100) };
    const limit = filter('limit', 'local_ratelimit.v3.LocalRateLimit', {
      stat_prefix: 'edge',
      token_bucket: { max_tokens: 1, fill_interval: '3600s' },
      filter_enabled: always,
      filter_enforced: always,
    });
    const snapshot = (to, { filters = [], edits } = {}) => {
      const http_filters = [...filters, filter('router', 'router.v3.Router')];
      const connectionManager = { use_remote_address: true, normalize_path: true, http_filters };
      return [
        socketListener('edge', { connectionManager }),
        routes('edge', [on('/api', to, { request_headers_to_add: edits })]),
        [blue, green].map(clusterOf),
      ];
    };
    const { controlPlane, xds } = await startGoEnvoyMesh(t, {
      apiType,
      resources: snapshot('blue'),
    });
    const proxy = createProxyHandler({ client: xds, listener: 'edge' });
    t.teardown(() => proxy.close());
    const origin = `http://127.0.0.1:${await listen(t, http.createServer(proxy))}`;
    const get = async path => {
      const { statusCode, body } = await request(origin, { path, reset: true });
      return {
        status: statusCode,
        ...(statusCode === 200 ? await body.json() : await body.dump()),
      };
    };

    t.hasStrict(await get('/x/../api'), {
      name: 'blue',
      url: '/api',
      headers: { 'x-forwarded-for': '127.0.0.1' },
    });
    t.equal((await get('/api/../x')).status, 404);

    const bad = await controlPlane.setSnapshot(
      snapshot('green', { edits: [add('x-a', '1\r\nx-b: 2')] }),
    );
    t.match(
      (await controlPlane.replyTo(RouteConfigurationType, bad)).error,
      /request_headers_to_add/,
    );
    t.equal((await get('/api')).name, 'blue');

    await controlPlane.setSnapshot(snapshot('green'));
    await until(async () => (await get('/api')).name === 'green');
    await controlPlane.setSnapshot(snapshot('green', { filters: [limit] }));
    await until(async () => (await get('/api')).status === 429);
  },
);
