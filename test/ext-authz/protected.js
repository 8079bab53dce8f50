'use strict';

const http = require('node:http');
const { buffer } = require('node:stream/consumers');
const t = require('tap');
const { serve } = require('xds-mesh');
const { createProxyHandler } = require('xds-mesh/http');
const { cluster, endpoints, route, routes, serverListener } = require('xds-mesh/testing');
const { extAuthz, startAuthorizer } = require('../support/authorizer');
const { edge, listen, request } = require('../support/gateway');
const { startHttpBackend } = require('../support/http');
const { startMesh } = require('../support/mesh');

/**
 * An application behind `ext_authz` with these settings, either served or behind a gateway. The
 * gRPC service is `authorizer` and the HTTP one is `service`, and `app.requests` are those let in.
 *
 * Options: `before` and `after` (other filters), `routes` (the fields of each), `host` (those of
 * their virtual host), and any of `startMesh`'s. `fields` may be a function of the gRPC service.
 */
async function protect(t, place, fields, options = {}) {
  const { before = [], after = [], routes: list = [{}], host, ...meshOptions } = options;
  const mesh = await startMesh(t, meshOptions);
  const authorizer = await startAuthorizer(t);
  const service = await startHttpBackend(t, 'service', (req, res) => res.end());
  const app = { requests: [] };
  const server = http.createServer(async (req, res) => {
    const seen = { url: req.url, headers: req.headers };
    app.requests.push(seen);
    const body = await buffer(req).catch(() => '');
    res.writeHead(200, { 'content-type': 'application/json', 'x-app': 'app' });
    res.end(JSON.stringify({ ...seen, body: body.toString('latin1') }));
  });
  const filter = extAuthz(typeof fields === 'function' ? fields(authorizer) : fields);
  const filters = [...before, filter, ...after];
  const table = routes(
    'edge',
    list.map(each => route('app', each)),
    { virtualHost: host },
  );
  const resources = [
    table,
    ...[cluster('authz'), endpoints('authz', [authorizer])],
    ...[cluster('authz-http'), endpoints('authz-http', [service])],
  ];
  let port;
  if (place === 'gateway') {
    const address = `127.0.0.1:${await listen(t, server)}`;
    await mesh.controlPlane.push([
      edge({ filters }),
      ...resources,
      cluster('app'),
      endpoints('app', [address]),
    ]);
    const handler = createProxyHandler({ listener: 'edge', client: mesh.xds, onError() {} });
    t.teardown(() => handler.close());
    port = await listen(t, http.createServer(handler));
  } else {
    const served = await serve(mesh.xds, server, { host: '127.0.0.1', port: 0, listener: 'edge' });
    t.teardown(() => served.close({ graceMs: 0 }));
    ({ port } = served);
    const listener = serverListener(`127.0.0.1:${port}`, { name: 'edge', filters, routes: 'edge' });
    await mesh.controlPlane.push([listener, ...resources]);
    await served.ready();
  }
  const send = (path = '/', init = undefined) => request(port, path, init);
  const statusOf = async (path, init) => (await send(path, init)).status;
  return { ...mesh, authorizer, service, app, port, send, statusOf };
}

/** Runs `body(t, start)` for a server and for a gateway. `start` is `protect` for that place. */
function testBoth(title, body) {
  for (const place of ['server', 'gateway']) {
    t.test(`${title} (${place})`, t => body(t, (...given) => protect(t, place, ...given)));
  }
}

module.exports = { protect, testBoth };
