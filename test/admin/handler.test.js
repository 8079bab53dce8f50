'use strict';

const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const express = require('express');
const fastify = require('fastify');
const t = require('tap');
const { createAdminHandler } = require('xds-mesh/admin');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { manyClusters, serve } = require('../support/admin');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');

const BACKENDS = ['127.0.0.1:1'];

async function get(url, options) {
  const response = await fetch(url, options);
  return { status: response.status, headers: response.headers, body: await response.text() };
}

const untilReady = (url, status, pattern = /./) =>
  until(async () => {
    const answer = await get(`${url}/ready`);
    return answer.status === status && pattern.test(answer.body) && answer;
  }, `/ready to give ${status} and ${pattern}`);

const viewOf = async (url, query) =>
  JSON.parse((await get(`${url}/?view&${new URLSearchParams(query)}`)).body);
const flatten = (cards = []) => cards.flatMap(card => [card, ...flatten(card.children)]);
const titles = (view, kind) =>
  flatten(view.cards).flatMap(card => (card.kind === kind ? card.title : []));

async function startAdmin(t, target, ...resources) {
  const mesh = await startMesh(t);
  await mesh.controlPlane.push(...resources);
  const { url } = await serve(t, createAdminHandler({ client: mesh.xds, targets: [target] }));
  await untilReady(url, 200);
  return { ...mesh, url };
}

// First, since the others leave a client registered.
t.test('with no options, /ready follows what the registered client is using', async t => {
  const { url } = await serve(t, createAdminHandler());
  t.match(await get(`${url}/ready`), { status: 503, body: /GRPC_XDS_BOOTSTRAP/ });
  const { controlPlane, xds } = await startMesh(t);
  t.match(await get(`${url}/ready`), { status: 200 }, 'nothing is waited for');
  xds.watchTarget('orders');
  t.match(await get(`${url}/ready`), { status: 503, body: /"orders" is waiting/ });
  await controlPlane.push(service('orders', BACKENDS));
  await untilReady(url, 200);
});

t.test('/ready follows the named targets, and outlasts the control plane', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const { url } = await serve(
    t,
    createAdminHandler({ client: xds, targets: ['orders', 'xds:///users'] }),
  );
  await controlPlane.push(service('orders', BACKENDS));
  const waiting = await untilReady(url, 503, /^"xds:\/\/\/users" is waiting/);
  t.notMatch(waiting.body, 'orders');

  await controlPlane.push(service('users', BACKENDS));
  await untilReady(url, 200);
  await controlPlane.remove(listener('users'));
  await untilReady(url, 503, /Listener "users"/);
  await controlPlane.push(listener('users'));
  await untilReady(url, 200);

  await controlPlane.push(endpoints('users', [...BACKENDS, ...BACKENDS]));
  await controlPlane.stop();
  await until(() => xds.dump().servers[0].error);
  t.match(await get(`${url}/ready`), { status: 200, body: 'ready\n' });
  await xds.close();
  t.match(await get(`${url}/ready`), { status: 503, body: /closed/ });
});

t.test('/ready names a control plane that was never reached, and a misspelt target', async t => {
  const { controlPlane, xds } = await startMesh(t);
  await controlPlane.stop();
  const { url } = await serve(
    t,
    createAdminHandler({ client: xds, targets: ['orders', 'xds://users'] }),
  );
  const { body } = await untilReady(url, 503, new RegExp(controlPlane.address));
  t.match(body, 'three slashes');
});

const MOUNTS = {
  'node:http': async (t, handler) => (await serve(t, handler)).url,
  Express: async (t, handler) => (await serve(t, express().use('/ops/mesh', handler))).url,
  Fastify(t, handler) {
    const app = fastify({ forceCloseConnections: true });
    t.teardown(() => app.close());
    const admin = (request, reply) => handler(request.raw, reply.hijack().raw);
    app.register(async scope => scope.get('/', admin).get('/*', admin), { prefix: '/ops/mesh' });
    return app.listen({ host: '127.0.0.1', port: 0 });
  },
};

for (const [name, mount] of Object.entries(MOUNTS)) {
  t.test(`it works under a prefix in ${name}, with or without a final slash`, async t => {
    const { controlPlane, xds } = await startMesh(t);
    await controlPlane.push(service('orders', BACKENDS));
    await xds.ready('orders');
    const url = `${await mount(t, createAdminHandler({ client: xds, targets: ['orders'] }))}/ops/mesh`;
    for (const end of ['', '/']) {
      t.match(await get(`${url}/ready${end}?x=1`), { status: 200, body: 'ready\n' });
      t.strictSame(JSON.parse((await get(`${url}/config_dump${end}`)).body), xds.dump());
      const page = await get(url + end, { headers: { accept: 'text/html' } });
      t.match(page, { status: 200, body: /^<!doctype html>/ });
      t.match(
        page.headers.get('content-security-policy'),
        /^default-src 'none'; script-src 'sha256-/,
      );
      t.match(JSON.parse((await get(`${url}${end}?view`)).body), { ready: true });
    }
    t.match(await get(`${url}/readyz`), { status: 404 }, 'a misspelt probe fails');
  });
}

t.test('it is read-only, and refuses wrong options', async t => {
  const { url } = await startAdmin(t, 'orders', service('orders', BACKENDS));
  t.match(await get(`${url}/ready`, { method: 'POST' }), { status: 405 });
  t.match(await get(`${url}/config_dump`, { method: 'HEAD' }), { status: 200, body: /^$/ });
  t.match(await viewOf(url, { page: 'Infinity', search: '"(' }), { page: 0, paths: 0 });
  t.throws(() => createAdminHandler({ targets: 'orders' }), /`targets` must be an array/);
  t.throws(() => createAdminHandler({ client: {} }), /`client` must be an XdsClient/);
});

t.test('neither its targets nor its page keep the process alive', async t => {
  const { controlPlane } = await startMesh(t);
  await controlPlane.push(service('orders', BACKENDS));
  const script = `
    const handler = require('xds-mesh/admin').createAdminHandler({ targets: ['orders'] });
    const server = require('node:http').createServer(handler).listen(0, '127.0.0.1', async () => {
      const url = 'http://127.0.0.1:' + server.address().port;
      while (!(await (await fetch(url + '/?view')).json()).ready);
      server.close().closeAllConnections();
      console.log('ready');
    });`;
  const env = {
    ...process.env,
    GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()),
  };
  const options = { env, cwd: __dirname, timeout: 25_000 };
  t.match(await promisify(execFile)(process.execPath, ['-e', script], options), {
    stdout: 'ready\n',
  });
});

t.test('no answer holds a token that a route adds or matches', async t => {
  const guarded = route('orders', {
    match: {
      prefix: '',
      headers: [{ name: 'authorization', string_match: { exact: 'Bearer hunter2' } }],
    },
    request_headers_to_add: [{ header: { key: 'x-upstream', value: 'hunter2' } }],
  });
  const { url } = await startAdmin(
    t,
    'orders',
    listener('orders'),
    routes('orders', [guarded]),
    cluster('orders'),
    endpoints('orders', BACKENDS),
  );
  const cards = flatten((await viewOf(url)).cards);
  t.match(cards[1].title, 'authorization');
  for (const path of [
    '',
    'ready',
    'config_dump',
    ...cards.map(({ key }) => `?view&selected=${key}`),
  ]) {
    t.notMatch((await get(`${url}/${path}`)).body, 'hunter2');
  }
  t.equal((await viewOf(url, { search: 'hunter' })).paths, 0, 'nor can a search guess it');
});

t.test('a view of a large mesh is one page, with its problems first', async t => {
  const { controlPlane, xds, url } = await startAdmin(t, 'big', manyClusters(300));
  const crowd = Array.from({ length: 300 }, (_, i) => `127.0.0.2:${1000 + i}`);
  await controlPlane.push(
    endpoints('c299', [...crowd, { address: '127.0.0.3:1', health: 'UNHEALTHY' }]),
  );
  await until(async () => (await viewOf(url)).problemCount === 1);

  const view = await viewOf(url);
  t.match(view, { paths: 300, pages: 12, totals: { endpoints: 600, usableEndpoints: 599 } });
  t.same(titles(view, 'Cluster').slice(0, 2), ['c299', 'c0']);
  t.equal(titles(view, 'Endpoint')[0], '127.0.0.3:1');
  const crowded = flatten(view.cards).find(({ title }) => title === 'c299');
  t.equal(crowded.more, 296);
  t.equal(
    titles(await viewOf(url, { onlyProblems: true, expanded: crowded.key }), 'Endpoint').length,
    200,
  );
  t.equal(titles(await viewOf(url, { search: '127.0.0.2:1299' }), 'Endpoint')[0], '127.0.0.2:1299');
  t.equal((await viewOf(url, { search: 'C29' })).paths, 11);
  t.same(titles(await viewOf(url, { search: '"c29"' }), 'Cluster'), ['c29']);
  t.equal(titles(await viewOf(url, { page: 11 }), 'Cluster').at(-1), 'c298');
  t.strictSame(
    JSON.parse((await get(`${url}/config_dump`)).body),
    xds.dump(),
    'a dump in many chunks',
  );
});

t.test("an aggregate's members are drawn after it, each with its own endpoints", async t => {
  const aggregate = cluster('both', {
    type: undefined,
    eds_cluster_config: undefined,
    cluster_type: {
      name: 'envoy.clusters.aggregate',
      typed_config: {
        '@type': 'type.googleapis.com/envoy.extensions.clusters.aggregate.v3.ClusterConfig',
        clusters: ['near', 'far'],
      },
    },
  });
  const members = ['near', 'far'].map((name, i) => [
    cluster(name),
    endpoints(name, [`127.0.0.1:${i + 1}`]),
  ]);
  const { url } = await startAdmin(t, 'both', listener('both'), routes('both'), aggregate, members);
  const view = await viewOf(url);
  t.same(
    flatten(view.cards)
      .slice(2)
      .map(({ title }) => title),
    ['both', 'near', '127.0.0.1:1', 'far', '127.0.0.1:2'],
  );
  t.equal(view.totals.endpoints, 2);
});
