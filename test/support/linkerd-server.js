'use strict';

// A server of ours in a Linkerd mesh, and the sidecars that call it.
const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const net = require('node:net');
const grpc = require('@grpc/grpc-js');
const { LinkerdClient, getCallerIdentity, serve } = require('xds-mesh/linkerd');
const L = require('./linkerd');
const { until } = require('./caller');

const ORDERS = L.identityOf('orders');
const same = bytes => bytes;

async function text(stream) {
  let all = '';
  for await (const chunk of stream) all += chunk;
  return all;
}

/** Answers with what it saw. */
const reporter = () =>
  http.createServer(async (request, response) => {
    const { url, headers, rawHeaders, headersDistinct } = request;
    const body = await text(request).catch(() => undefined);
    const identity = getCallerIdentity(request);
    response.end(JSON.stringify({ url, headers, rawHeaders, headersDistinct, body, identity }));
  });

function grpcReporter() {
  const server = new grpc.Server();
  const handle = (call, reply) => {
    const seen = { identity: getCallerIdentity(call), headers: call.metadata.getMap() };
    reply(null, Buffer.from(JSON.stringify(seen)));
  };
  for (const name of ['Get', 'Delete'])
    server.register(`/shop.Orders/${name}`, handle, same, same, 'unary');
  return server;
}

/** Sends one HTTP/2 request, and reads all of the answer. */
async function send(session, path = '/', headers = {}, body) {
  const method = body === undefined ? 'GET' : 'POST';
  const stream = session.request({ ':path': path, ':method': method, ...headers });
  if (body !== undefined) stream.end(body);
  let trailers;
  stream.on('trailers', received => (trailers = received));
  const head = await new Promise((resolve, reject) => {
    stream.on('response', resolve).on('error', reject);
    stream.on('close', () => reject(new Error('the stream closed')));
  });
  const answer = await text(stream);
  const seen = () => JSON.parse(answer.slice(answer.indexOf('{"')));
  return { status: head[':status'], headers: head, trailers, body: answer, seen };
}

async function call(session, method = 'Get', headers = {}) {
  const all = { 'content-type': 'application/grpc', te: 'trailers', ...headers };
  const answer = await send(session, `/shop.Orders/${method}`, all, Buffer.alloc(5));
  return { ...answer, code: Number((answer.trailers ?? answer.headers)['grpc-status']) };
}

/** `policy` is what `L.server` takes, or null for a silent controller. */
async function startPod(
  t,
  {
    server = reporter(),
    policy = { authorizations: [L.authz()] },
    env,
    clock,
    before,
    ...options
  } = {},
) {
  const linkerd = await L.startLinkerd(t);
  before?.(linkerd);
  const warnings = [];
  const client = new LinkerdClient({
    env: linkerd.env({ account: 'orders', INBOUND_LISTEN_ADDR: '127.0.0.1:0', ...env }),
    logger: { warn: line => warnings.push(line) },
    clock,
  });
  const served = await serve(client, server, {
    port: 0,
    host: '127.0.0.1',
    allowLoopback: false,
    ...options,
  });
  t.teardown(() => served.close({ graceMs: 0 }).then(() => client.close()));
  const { port, inboundPort } = served;
  let version = 0;
  const pod = {
    ...{ linkerd, client, served, server, port, warnings },
    state: () => client.dump().linkerd.inbound[0],
    logged: pattern => until(() => warnings.some(line => pattern.test(line)), `${pattern}`),
    async setPolicy(fields) {
      const name = `v${++version}`;
      linkerd.inbound.set(port, L.server({ ...fields, name }));
      await until(() => pod.state().policy.includes(`"${name}"`), 'the policy');
    },
    /** `via` is 'header', 'tls' or 'plain'. `as` is an account, an identity, or null. */
    async dial({ via = 'header', as = 'web', header = { port }, ...more } = {}) {
      const from = {
        identity: ORDERS,
        as: as && (as.includes('.') ? as : L.identityOf(as)),
        ...more,
      };
      let socket;
      if (via === 'plain') await once((socket = net.connect(port, '127.0.0.1')), 'connect');
      else
        socket = await linkerd.dial(
          via === 'tls' ? { ...from, port } : { ...from, port: inboundPort, header },
        );
      t.teardown(() => socket.destroy());
      return socket.on('error', () => {});
    },
    async connect(how) {
      const socket = await pod.dial(how);
      return http2
        .connect('http://orders', { createConnection: () => socket })
        .on('error', () => {});
    },
    /** Sends text, and gives all that comes back before the connection closes. */
    async exchange(request, how) {
      const socket = await pod.dial(how);
      socket.write(request);
      return received(socket);
    },
  };
  if (policy) {
    await pod.setPolicy(policy);
    await served.ready();
  }
  return pod;
}

function received(socket) {
  let all = '';
  socket.on('data', chunk => (all += chunk));
  return new Promise(resolve =>
    socket.destroyed ? resolve(all) : socket.on('close', () => resolve(all)),
  );
}

const get = (target, lines = '') =>
  `GET ${target} HTTP/1.1\r\nHost: orders\r\nConnection: close\r\n${lines}\r\n`;

module.exports = {
  ORDERS,
  call,
  get,
  grpcReporter,
  received,
  reporter,
  send,
  startPod,
  text,
  until,
};
