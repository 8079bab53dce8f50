'use strict';

// HTTP/2 clients on a socket from `connect()`, and a backend for them.
const { once } = require('node:events');
const http2 = require('node:http2');
const { text } = require('node:stream/consumers');
const { connect } = require('xds-mesh');
const { service } = require('xds-mesh/testing');
const { until } = require('./caller');
const { protocolOptions, serve } = require('./http-upstream');
const { startMesh } = require('./mesh');

const ORDERS = 'orders:7070';
const H2 = protocolOptions({ explicit_http_config: { http2_protocol_options: {} } });
const GRPC = { ':method': 'POST', 'content-type': 'application/grpc', te: 'trailers' };

/**
 * A session with `target` through the mesh. `open(headers, options)` gives a stream, and
 * `send(headers, body)` its whole response: `{ headers, flags, body, trailers }`.
 */
function openSession(t, client, target = ORDERS, options = {}) {
  const socket = connect(target, { client });
  const session = http2.connect(`http://${target}`, { createConnection: () => socket, ...options });
  session.on('error', () => {});
  t.teardown(() => session.destroy());
  const open = (headers, streamOptions) =>
    session.request({ ':path': '/', ...headers }, streamOptions).on('error', () => {});
  const send = (headers, body) => responseOf(open(headers).end(body));
  return { socket, session, open, send };
}

async function responseOf(stream) {
  let trailers;
  stream.on('trailers', given => (trailers = given));
  const [headers, flags] = await once(stream, 'response');
  return { headers, flags, body: await text(stream), trailers };
}

/** An h2c server. `next()` gives each stream, with its `headers`, `raw` and `trailers`, unless there is a `handler`. */
async function startHttp2Backend(t, options) {
  const streams = [];
  const server = http2.createServer(options);
  server.on('stream', (stream, headers, _flags, raw) => {
    Object.assign(stream, { headers, raw }).on('error', () => {});
    stream.on('trailers', trailers => (stream.trailers = trailers));
    if (backend.handler) backend.handler(stream);
    else streams.push(stream);
  });
  const backend = await serve(t, server);
  return Object.assign(backend, { streams, next: () => until(() => streams.shift()) });
}

function echo(stream) {
  stream.respond({ ':status': 200 });
  stream.pipe(stream);
}

/** A mesh whose `orders:7070` is an h2c server, and a session with it. */
async function startHttp2Mesh(t, { server, client, overrides, ...options } = {}) {
  const backend = await startHttp2Backend(t, server);
  const mesh = await startMesh(t, options);
  await mesh.controlPlane.push(service(ORDERS, [backend], { cluster: H2, ...overrides }));
  return { ...mesh, ...openSession(t, mesh.xds, ORDERS, client), backend };
}

module.exports = {
  GRPC,
  H2,
  ORDERS,
  echo,
  openSession,
  responseOf,
  startHttp2Backend,
  startHttp2Mesh,
};
