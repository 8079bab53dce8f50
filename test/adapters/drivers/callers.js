'use strict';

// The ways to send a request. Each resolves with `{ status, headers, body }`, where a gRPC call's
// headers include its trailers, and its body is the details of its status.
const { once } = require('node:events');
const http2 = require('node:http2');
const grpc = require('@grpc/grpc-js');
const { PATIENCE_MS } = require('../../support/caller');
const { request } = require('../../support/gateway');

const same = bytes => bytes;

function openChannel(target, authority) {
  return new grpc.Client(target, grpc.credentials.createInsecure(), {
    'grpc.enable_http_proxy': 0,
    'grpc.enable_channelz': 0,
    ...(authority && { 'grpc.default_authority': authority }),
  });
}

function callChannel(channel, { path, headers }) {
  const metadata = grpc.Metadata.fromHttp2Headers(headers);
  const options = { deadline: Date.now() + PATIENCE_MS };
  const call = channel.makeUnaryRequest(path, same, same, Buffer.alloc(0), metadata, options, same);
  let head;
  call.on('metadata', received => (head = received.toJSON()));
  return new Promise(resolve => {
    call.on('status', ({ code, details, metadata: trailers }) =>
      resolve({
        status: grpc.status[code],
        headers: { ...trailers.toJSON(), ...head },
        body: details,
      }),
    );
  });
}

/** Sends gRPC calls to a port over one plain HTTP/2 connection, which can name any authority. */
function grpcCaller(t, port) {
  let session;
  t.teardown(() => session?.destroy());
  return async ({ authority = 'orders', path, headers }) => {
    session ??= http2.connect(`http://127.0.0.1:${port}`).on('error', () => {});
    const stream = session.request({
      ...{ ':method': 'POST', ':authority': authority, ':path': path },
      ...{ 'content-type': 'application/grpc', te: 'trailers', ...headers },
    });
    const got = {};
    for (const event of ['response', 'trailers'])
      stream.on(event, more => Object.assign(got, more));
    await once(stream.end(Buffer.alloc(5)).resume(), 'close');
    const body = decodeURIComponent(got['grpc-message'] ?? '');
    return { status: grpc.status[got['grpc-status']], headers: got, body };
  };
}

const httpCaller =
  (port, agent) =>
  ({ authority = 'orders', path, method, headers }) =>
    request(port, path, { agent, method, headers: { ...headers, host: authority } });

/** The status of a request that the dispatcher fails is the code of its error. */
async function dispatch(dispatcher, host, { authority = host, path, method = 'GET', ...request }) {
  const headers = { ...request.headers, host: authority };
  try {
    const response = await dispatcher.request({ origin: `http://${host}`, path, method, headers });
    const body = await response.body.text();
    return { status: response.statusCode, headers: response.headers, body };
  } catch (error) {
    return { status: error.code ?? error.message };
  }
}

/** As `dispatch`, through an `http.Agent`. */
function callAgent(agent, host, { authority = host, path, method, headers }) {
  return request(80, path, { agent, host, method, headers: { ...headers, host: authority } }).catch(
    error => ({ status: error.cause?.code ?? error.message }),
  );
}

module.exports = { callAgent, callChannel, dispatch, grpcCaller, httpCaller, openChannel };
