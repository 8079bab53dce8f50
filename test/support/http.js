'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { MeshDispatcher } = require('xds-mesh/http');
const { until } = require('./caller');
const { startMesh } = require('./mesh');

/**
 * An HTTP/1.1 server on loopback, which the resource builders take as a backend. It answers with
 * the JSON `{ backend, method, url, headers, body }` and the header `x-backend`.
 *
 * - `handler(req, res, echo)` answers in its place, and may be set at any time. `echo()` gives the
 *   usual answer.
 * - `requests` has `{ method, url, headers, body }` for each request; `echo` fills in `body`.
 * - `sockets` are those now open, and `connections` counts all that there have been.
 */
async function startHttpBackend(t, name = 'backend', handler = undefined) {
  const server = http.createServer((req, res) => {
    const seen = { method: req.method, url: req.url, headers: req.headers, body: undefined };
    backend.requests.push(seen);
    const echo = () => {
      const chunks = [];
      req.on('data', chunk => chunks.push(chunk));
      req.on('end', () => {
        seen.body = Buffer.concat(chunks).toString();
        res.setHeader('content-type', 'application/json');
        res.end(JSON.stringify({ backend: name, ...seen }));
      });
    };
    res.setHeader('x-backend', name);
    if (backend.handler) backend.handler(req, res, echo);
    else echo();
  });
  const close = () => {
    server.close();
    for (const socket of backend.sockets) socket.destroy();
  };
  const backend = {
    name,
    server,
    handler,
    close,
    requests: [],
    sockets: new Set(),
    connections: 0,
  };
  server.on('connection', socket => {
    backend.connections++;
    backend.sockets.add(socket);
    socket.on('close', () => backend.sockets.delete(socket));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(close);
  const { port } = server.address();
  return Object.assign(backend, { port, address: `127.0.0.1:${port}` });
}

/**
 * `startMesh` (see mesh.js, whose options it takes) with a `MeshDispatcher`, whose own options go
 * in `dispatcher`. The result also has:
 * - `dispatcher`, and `fetch(url, init)` through it.
 * - `echo(url, init)`: what the backend saw.
 * - `whoAnswers(url, init)`: the backend's name, and `untilAnswers(url, name, init)`.
 * - `failure(url, init)`: the cause with which `fetch` rejects.
 */
async function startHttpMesh(t, { dispatcher: dispatcherOptions, ...options } = {}) {
  const mesh = await startMesh(t, options);
  const dispatcher = new MeshDispatcher({ client: mesh.xds, ...dispatcherOptions });
  t.teardown(() => dispatcher.destroy());

  const send = (url, init) => fetch(url, { dispatcher, ...init });
  const echo = async (url, init) => (await send(url, init)).json();
  const whoAnswers = async (url, init) => {
    const response = await send(url, init);
    await response.arrayBuffer();
    return response.headers.get('x-backend');
  };
  const untilAnswers = (url, name, init) =>
    until(async () => (await whoAnswers(url, init).catch(() => {})) === name, `${name} to answer`);
  const failure = (url, init) =>
    send(url, init).then(
      ({ status }) => Promise.reject(new Error(`${url} was answered with ${status}`)),
      error => error.cause ?? error,
    );
  return { ...mesh, dispatcher, fetch: send, echo, whoAnswers, untilAnswers, failure };
}

module.exports = { startHttpBackend, startHttpMesh };
