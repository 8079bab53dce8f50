'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { route, routes } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { startGateway } = require('../support/gateway');

t.test('a caller cannot remove what middleware set by naming it in Connection', async t => {
  const serve = handler =>
    http.createServer((req, res) => {
      req.headers['x-role'] = 'guest';
      handler(req, res);
    });
  const { headersSeen } = await startGateway(t, {}, { serve });
  for (const forged of [{}, { 'x-role': 'admin' }]) {
    const seen = await headersSeen({ connection: 'X-Role, x-hop', 'x-hop': ['a', 'b'], ...forged });
    t.same([seen['x-role'], seen['x-hop']], ['guest', undefined]);
  }
});

t.test('a route matches each line of a repeated header by itself', async t => {
  const headers = [{ name: 'x-v', string_match: { exact: 'two' } }];
  const table = routes('edge', [route('edge', { match: { prefix: '/', headers } })]);
  const { statusOf } = await startGateway(t, {}, { routes: table });
  t.equal(await statusOf('/', { headers: { 'x-v': ['one', 'two'] } }), 200);
  t.equal(await statusOf('/', { headers: { 'x-v': 'one, two' } }), 404);
});

t.test('a caller that sends early bytes and leaves frees its pending upgrade', async t => {
  const table = routes('edge', [route('edge', { action: { timeout: '0s' } })]);
  const settings = { upgrade_configs: [{ upgrade_type: 'websocket' }] };
  const { backend, connect, server } = await startGateway(t, settings, { routes: table });
  const ask = async () => {
    const arrived = Promise.all([once(backend.server, 'upgrade'), once(server, 'upgrade')]);
    const caller = connect(
      'GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\none,',
    );
    const [[, far], [, near]] = await arrived;
    const before = near.bytesRead;
    caller.write('two,');
    await until(() => near.bytesRead > before);
    return { caller, far };
  };
  const leaving = await ask();
  leaving.caller.end();
  await until(() => leaving.far.resume().readableEnded, 'the backend to be let go');

  const { caller, far } = await ask();
  far.write('HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n');
  await once(caller, 'data');
  caller.end('three');
  t.equal(await text(far), 'one,two,three', 'one that stays loses none of them');
});

t.test('header edits that a gateway applies are not warned of as skipped', async t => {
  const { controlPlane, headersSeen, warnings } = await startGateway(t);
  await headersSeen();
  const request_headers_to_add = [{ header: { key: 'x-added', value: 'yes' } }];
  await controlPlane.push([routes('edge', [route('edge', { request_headers_to_add })])]);
  await until(async () => (await headersSeen())['x-added']);
  t.notMatch(warnings.join('\n'), /request_headers_to_add/);
});
