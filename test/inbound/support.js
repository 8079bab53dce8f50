'use strict';

// Each kind of HTTP application behind a sidecar's Listener, with callers of each version.
const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const { registerFilter } = require('xds-mesh');
const { manager, startSidecar } = require('../support/sidecar');

const hooks = [];
registerFilter('test.Hook', {
  sides: ['inbound'],
  timeoutMs: 3_600_000,
  onRequest: (request, { id }) => hooks[id](request),
});

/** A filter that runs `onRequest`. */
const hook = onRequest => ({
  name: 'hook',
  typed_config: {
    '@type': 'type.googleapis.com/xds.type.v3.TypedStruct',
    type_url: 'type.googleapis.com/test.Hook',
    value: { id: hooks.push(onRequest) - 1 },
  },
});

const SERVERS = {
  'node:http': handler => http.createServer(handler),
  'node:http2': handler => http2.createServer({ allowHTTP1: true }, handler),
};

/** Reads a response to its end. `isCut` says whether the caller could tell that it was not whole. */
function collect(body, head, isCut, trailers) {
  const chunks = [];
  body.on('data', chunk => chunks.push(chunk)).on('error', () => {});
  return new Promise(resolve => body.once('close', resolve)).then(() => ({
    ...head(),
    body: Buffer.concat(chunks).toString(),
    isCut: isCut(),
    trailers: { ...trailers() },
  }));
}

/**
 * Each gives `begin(path, headers, method)` for a socket. That gives the `request` to write to, a
 * promise of its `answer`, and `end(body, trailers)`, which returns the same promise.
 */
const CALLERS = {
  'HTTP/1.1'(socket) {
    const agent = new http.Agent({ keepAlive: true, maxSockets: 1 });
    agent.createConnection = () => socket;
    return (path = '/', given = {}, method = 'GET') => {
      const request = http.request({ agent, path, method, headers: { host: 'app', ...given } });
      if (method !== 'GET') request.flushHeaders();
      const answer = new Promise(resolve => {
        let response;
        request.on('error', () => response ?? resolve({ isCut: true }));
        request.on('response', got => {
          response = got;
          const head = () => ({ status: got.statusCode, headers: got.headers });
          const trailers = () => got.trailers;
          resolve(collect(got, head, () => !got.complete, trailers));
        });
      });
      const end = (body, trailers = {}) => {
        request.addTrailers(trailers);
        request.end(body);
        return answer;
      };
      return { request, answer, end };
    };
  },
  'HTTP/2'(socket) {
    const session = http2.connect('http://app', { createConnection: () => socket });
    session.on('error', () => {});
    const begin = (path = '/', given = {}, method = 'GET') => {
      const fields = { ':path': path, ':method': method, ...given };
      const request = session.request(fields, { waitForTrailers: method === 'POST' });
      let headers, received, sent;
      request.on('response', got => (headers = got)).on('trailers', got => (received = got));
      request.on('wantTrailers', () => request.sendTrailers(sent));
      const head = () => ({ status: headers?.[':status'], headers });
      const trailers = () => Object.fromEntries(Object.entries(received ?? {}));
      const answer = collect(request, head, () => request.rstCode !== 0, trailers);
      const end = (body, given = {}) => {
        sent = given;
        request.end(body);
        return answer;
      };
      return { request, answer, end };
    };
    return Object.assign(begin, { session });
  },
};

/**
 * Serves `handler`, or `server`, on a clock that stands still. `route` has fields of the route's
 * action, `chain` those of the filter chain, and the rest are the connection manager's.
 */
async function startApp(t, { handler, kind = 'node:http', version = 'HTTP/1.1', ...options }) {
  const { server = SERVERS[kind](handler), route, chain, ...fields } = options;
  const app = await startSidecar(t, { server, manualClock: true });
  const routes = [{ match: { prefix: '/' }, route: { cluster: 'app', ...route } }];
  const configure = mark =>
    app.push({ filter_chains: [{ filters: [manager(mark, { routes, ...fields })], ...chain }] });
  const { errorDetail } = await configure('first');
  if (errorDetail) throw new Error(errorDetail.message);
  await app.served.ready();
  async function connect(how) {
    const { socket, closed } = await app.open(how);
    const begin = CALLERS[version](socket);
    if (begin.session) await once(begin.session, 'remoteSettings');
    return { socket, closed, begin, get: (...request) => begin(...request).end() };
  }
  return { ...app, configure, connect };
}

/** Runs `body(t, start, version)` for each kind of application and each version of HTTP. */
function testEachWay(t, title, body) {
  for (const kind of Object.keys(SERVERS)) {
    for (const version of Object.keys(CALLERS)) {
      t.test(`${title} (${version} to ${kind})`, t =>
        body(t, options => startApp(t, { kind, version, ...options }), version),
      );
    }
  }
}

module.exports = { CALLERS, hook, startApp, testEachWay };
