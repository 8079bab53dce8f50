'use strict';

const { once } = require('node:events');
const { startHttpBackend, startHttpMesh } = require('./http');

const ORDERS = 'http://orders/';
const typed = (type, fields) => ({ '@type': `type.googleapis.com/envoy.${type}`, ...fields });

/** A cluster's fields that give it these `HttpProtocolOptions`. */
function protocolOptions(fields) {
  const name = 'extensions.upstreams.http.v3.HttpProtocolOptions';
  return { typed_extension_protocol_options: { [`envoy.${name}`]: typed(name, fields) } };
}

/** Makes a backend of any kind of `server`. It has the `sockets` now open, and counts `connections`. */
async function serve(t, server, path) {
  const backend = { server, sockets: new Set(), connections: 0 };
  server.on('connection', socket => {
    backend.connections++;
    backend.sockets.add(socket);
    socket.on('close', () => backend.sockets.delete(socket));
  });
  t.teardown(() => {
    server.close();
    for (const socket of backend.sockets) socket.destroy();
  });
  await once(server.listen(path ? { path } : { port: 0, host: '127.0.0.1' }), 'listening');
  return Object.assign(backend, { address: path ?? `127.0.0.1:${server.address().port}` });
}

const startHttpBackends = (t, ...names) => Promise.all(names.map(n => startHttpBackend(t, n)));

/** Has `backend` keep its answers back. The result lists the functions that let each go. */
function hold(backend) {
  const held = [];
  backend.handler = (req, res, echo) => held.push(echo);
  return held;
}

/** `startHttpMesh`, with `push`, and `tally(n, init)`: who answers n requests, or why they fail. */
async function start(t, options) {
  const mesh = await startHttpMesh(t, options);
  const outcome = init => mesh.whoAnswers(ORDERS, init).catch(error => error.cause.code);
  const tally = async (count, init) => {
    const counts = {};
    for (let i = 0; i < count; i++) {
      const name = await outcome(init);
      counts[name] = (counts[name] ?? 0) + 1;
    }
    return counts;
  };
  return { ...mesh, outcome, tally, push: (...resources) => mesh.controlPlane.push(...resources) };
}

module.exports = { ORDERS, hold, protocolOptions, serve, start, startHttpBackends, typed };
