'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');

/** Serves a request listener on loopback until the test ends. */
async function serve(t, handler) {
  const server = http.createServer(handler);
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const { port } = server.address();
  const stop = () => server.close().closeAllConnections();
  t.teardown(stop);
  const restart = () => once(server.listen(port, '127.0.0.1'), 'listening');
  return { url: `http://127.0.0.1:${port}`, stop, restart };
}

/** The target `big`, with a route to each of the clusters `c0`, `c1`... Nothing dials them. */
function manyClusters(count) {
  const names = Array.from({ length: count }, (_, i) => `c${i}`);
  return [
    listener('big'),
    routes(
      'big',
      names.map(name => route(name, { match: { prefix: `/${name}/` } })),
    ),
    names.map((name, i) => [cluster(name), endpoints(name, [`127.0.0.1:${20_000 + i}`])]),
  ];
}

module.exports = { manyClusters, serve };
