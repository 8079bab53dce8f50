'use strict';

const { once } = require('node:events');
const http = require('node:http');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const { createProxyHandler } = require('xds-mesh/http');
const { listener, service } = require('xds-mesh/testing');
const { startHttpBackend } = require('./http');
const { startMesh } = require('./mesh');

const typed = (name, fields) => ({ '@type': `type.googleapis.com/${name}`, ...fields });
const ROUTER = {
  name: 'router',
  typed_config: typed('envoy.extensions.filters.http.router.v3.Router'),
};
const RBAC = 'envoy.extensions.filters.http.rbac.v3.RBAC';

/** The Listener `edge`, with these settings and with `filters` ahead of its router. */
function edge({ filters = [], ...settings } = {}) {
  return listener('edge', {
    connectionManager: { http_filters: [...filters, ROUTER], ...settings },
  });
}

/** A filter chain whose connection manager has these settings of `edge()`. */
const chainOf = (settings, fields) => ({
  filters: [{ name: 'http', typed_config: edge(settings).api_listener.api_listener }],
  ...fields,
});

/** `edge` as a socket Listener. */
const socketListener = (...filter_chains) => ({
  ...edge(),
  api_listener: undefined,
  filter_chains,
});

/** An RBAC filter that denies whatever matches. */
function deny({ permission = { any: true }, principal = { any: true }, ...fields } = {}) {
  const policies = { rule: { permissions: [permission], principals: [principal] } };
  return {
    name: 'rbac',
    typed_config: typed(RBAC, { rules: { action: 'DENY', policies } }),
    ...fields,
  };
}

async function listen(t, server) {
  const sockets = new Set();
  server.on('connection', socket => sockets.add(socket));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  return server.address().port;
}

/** Sends a request with its path as given. `seen` is what an echoing backend saw. */
async function request(port, path, { body, transport = http, ...options } = {}) {
  const req = transport.request({ host: '127.0.0.1', port, path, agent: false, ...options });
  const [res] = await once(req.end(body), 'response');
  const answer = await text(res);
  const { statusCode: status, headers, trailers } = res;
  const isEcho = answer && headers['content-type'] === 'application/json';
  return { status, headers, trailers, body: answer, seen: isEcho ? JSON.parse(answer) : undefined };
}

/**
 * A gateway for the Listener `edge`, in front of one backend. `settings` are those of `edge()`, or
 * a whole Listener. Options: `serve(handler)` makes the server, `routes` replaces the route
 * configuration, `handler` adds to the handler's options, and the rest are `startMesh`'s.
 */
async function startGateway(t, settings = {}, options = {}) {
  const { serve = http.createServer, routes, handler: handlerOptions, ...meshOptions } = options;
  const mesh = await startMesh(t, meshOptions);
  const backend = await startHttpBackend(t);
  const [, everything, ...rest] = service('edge', [backend]);
  const first = settings['@type'] ? settings : edge(settings);
  await mesh.controlPlane.push([first, routes ?? everything, ...rest]);
  const errors = [];
  const handler = createProxyHandler({
    listener: 'edge',
    client: mesh.xds,
    onError: error => errors.push(error),
    ...handlerOptions,
  });
  t.teardown(() => handler.close());
  const server = await serve(handler);
  const port = await listen(t, server.on('upgrade', handler.upgrade));
  const send = (path = '/', init = undefined) => request(port, path, init);
  const connect = bytes => {
    const socket = net.connect(port, '127.0.0.1').on('error', () => {});
    socket.write(bytes);
    return socket;
  };
  return {
    ...mesh,
    ...{ backend, handler, server, port, errors, send, connect },
    statusOf: async (path, init) => (await send(path, init)).status,
    headersSeen: async headers => (await send('/', { headers })).seen.headers,
    raw: bytes => text(connect(bytes)),
  };
}

module.exports = {
  chainOf,
  deny,
  edge,
  listen,
  RBAC,
  request,
  socketListener,
  startGateway,
  typed,
};
