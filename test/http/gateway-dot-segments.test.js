'use strict';

const http = require('node:http');
const express = require('express');
const t = require('tap');
const { startGateway } = require('../support/gateway');

const DOTS = ['.', '..', '%2e', '.%2E', '%2e%2e'];
const PARAMETERS = [';', ';a=b', '%3b', '%3Ba=b'];

t.test('a dot segment with parameters is refused, however it is spelt', async t => {
  const paths = DOTS.flatMap(dots => PARAMETERS.map(parameters => `/a/${dots}${parameters}/b`));
  for (const normalize_path of [false, true]) {
    const { backend, statusOf } = await startGateway(t, { normalize_path });
    for (const path of paths) t.equal(await statusOf(path), 400, path);
    t.equal(await statusOf('/a/b..%3bc/d;e'), 200, 'other segments may have parameters');
    t.same(
      backend.requests.map(({ url }) => url),
      ['/a/b..%3bc/d;e'],
    );
  }
});

t.test("a path that the Listener normalises does not get past middleware's guard", async t => {
  const serve = handler =>
    http.createServer(
      express()
        .use('/admin', (req, res) => res.sendStatus(401))
        .use(handler),
    );
  const settings = {
    normalize_path: true,
    merge_slashes: true,
    path_with_escaped_slashes_action: 'UNESCAPE_AND_FORWARD',
  };
  const { send, backend } = await startGateway(t, settings, { serve });
  for (const path of ['/a/../admin/x', '//admin/x', '/%61dmin/x', '/admin%2Fx']) {
    t.has(await send(`${path}?q`), { status: 307, headers: { location: '/admin/x?q' } }, path);
  }
  t.same(backend.requests, []);
  t.equal((await send('/%7Eme')).seen.url, '/~me');
});
