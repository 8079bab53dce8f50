'use strict';

// What requests are sent to. Each notes its requests in one list, and answers with the same headers.
const http = require('node:http');
const http2 = require('node:http2');
const grpc = require('@grpc/grpc-js');
const { listen } = require('../../support/gateway');
const { startRateLimiter } = require('../../support/rate-limiter');

const NAMES = ['a', 'b', 'c'];
const REPLY = { 'x-reply': 'app', 'x-secret': 'app' };
/** A server has no backends, so its routes name themselves to the handler in this header. */
const ROUTE_HEADER = 'x-route';
const same = bytes => bytes;

async function startBackends(t) {
  const limiter = await startRateLimiter(t);
  const arrivals = [];
  const ports = { grpc: {}, http: {} };

  /** A request listener, for the backend `name` or else for a server. */
  const answerHttp = name => (request, response) => {
    const headers = {
      ...request.headers,
      ':path': request.url,
      ':authority': request.headers.host,
    };
    arrivals.push({ name: name ?? headers[ROUTE_HEADER], headers });
    response.writeHead(200, REPLY).end();
  };

  const answerGrpc = name => (stream, headers) => {
    arrivals.push({ name, headers });
    stream.on('error', () => {}).resume();
    stream.respond({ ...REPLY, 'content-type': 'application/grpc' }, { waitForTrailers: true });
    stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': 0 }));
    stream.end(Buffer.alloc(5));
  };

  function handleCall(call, reply) {
    const headers = {
      ...call.metadata.toJSON(),
      ':path': call.getPath(),
      ':authority': call.getHost(),
    };
    arrivals.push({ name: String(headers[ROUTE_HEADER]), headers });
    call.sendMetadata(grpc.Metadata.fromHttp2Headers(REPLY));
    reply(null, Buffer.alloc(0));
  }

  for (const name of NAMES) {
    ports.http[name] = await listen(t, http.createServer(answerHttp(name)));
    ports.grpc[name] = await listen(t, http2.createServer().on('stream', answerGrpc(name)));
  }
  return {
    arrivals,
    limiter,
    ports,
    addressOf: (name, { protocol }) => `127.0.0.1:${ports[protocol][name]}`,
    httpServer: () => http.createServer(answerHttp()),
    /** grpc-js has no catch-all handler, so each path is registered when it is first looked up. */
    serveEveryMethod(server) {
      server.handlers.get = path => {
        server.register(path, handleCall, same, same, 'unary');
        return Map.prototype.get.call(server.handlers, path);
      };
      return server;
    },
    reset(answer = { overallCode: 'OK' }) {
      arrivals.length = limiter.requests.length = 0;
      limiter.answer = answer;
    },
  };
}

module.exports = { NAMES, ROUTE_HEADER, startBackends };
