'use strict';

const { once } = require('node:events');
const http = require('node:http');
const t = require('tap');
const { Pool } = require('undici');
const { MeshDispatcher } = require('xds-mesh/http');
const { service } = require('xds-mesh/testing');
const { startMesh } = require('../support/mesh');

t.test("undici's `request` reads the headers that it would read from a Pool", async t => {
  const sent = ['x-twice', 'one', 'x-twice', 'two', 'x-latin', 'caf\xe9', 'content-length', '0'];
  const server = http.createServer((_, response) => response.writeHead(200, sent).end());
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close());
  const address = `127.0.0.1:${server.address().port}`;
  const { controlPlane, xds } = await startMesh(t);
  await controlPlane.push(service('orders', [address]));

  const dispatchers = [new MeshDispatcher({ client: xds }), new Pool(`http://${address}`)];
  t.teardown(() => Promise.all(dispatchers.map(dispatcher => dispatcher.destroy())));
  const ask = options =>
    Promise.all(
      dispatchers.map(async dispatcher => {
        const request = { origin: 'http://orders', path: '/', method: 'GET', ...options };
        return (await dispatcher.request(request)).headers;
      }),
    );

  const [ours, plain] = await ask();
  t.same(ours['x-twice'], ['one', 'two']);
  t.equal(ours['x-latin'], plain['x-latin']);
  const [oursRaw, plainRaw] = await ask({ responseHeaders: 'raw' });
  t.same(oursRaw.slice(0, sent.length), plainRaw.slice(0, sent.length));
});
