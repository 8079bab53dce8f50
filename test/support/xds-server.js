'use strict';

const { once } = require('node:events');
const http2 = require('node:http2');
const grpc = require('@grpc/grpc-js');
const { ListenerType, XdsServer, XdsServerCredentials, getPeerIdentity } = require('xds-mesh');
const { DEFAULT_PATH } = require('./backend');
const { createCaller, until } = require('./caller');

const HELD_PATH = '/test.Service/Hold';
const identity = bytes => bytes;

/**
 * An `XdsServer` of a mesh from `startMesh`. It answers with its caller's principals, or "anonymous".
 * Calls to `HELD_PATH` wait until their entry in `held` is called.
 */
function createServer(t, { controlPlane }, options) {
  const server = new XdsServer(options);
  t.teardown(() => server.forceShutdown());
  const [calls, held, events] = [[], [], []];
  const answer = (call, reply) => {
    calls.push({ call, host: call.getHost(), identity: getPeerIdentity(call) });
    reply(null, Buffer.from(getPeerIdentity(call)?.principals.join(' ') ?? 'anonymous'));
  };
  const hold = (call, reply) => held.push(() => answer(call, reply));
  server.register(DEFAULT_PATH, answer, identity, identity, 'unary');
  server.register(HELD_PATH, hold, identity, identity, 'unary');
  server.on('serving', address => events.push(`${address} serving`));
  server.on('notServing', (address, error) => events.push(`${address} ${error.code}`));

  const wanted = () =>
    controlPlane.subscriptions(ListenerType).flatMap(name => /127\.0\.0\.1:\d+$/.exec(name) ?? []);

  /** Binds a free port, and resolves once its Listener has been asked for. */
  async function bind(
    credentials = new XdsServerCredentials(grpc.ServerCredentials.createInsecure()),
  ) {
    const before = wanted();
    const port = { result: undefined };
    port.bound = new Promise(resolve => {
      server.bindAsync('127.0.0.1:0', credentials, (error, number) =>
        resolve((port.result = error ?? number)),
      );
    });
    port.address = await until(() => wanted().find(address => !before.includes(address)));
    port.dial = callerOptions => createCaller(t, port.address, callerOptions);
    return port;
  }
  return { server, bind, calls, held, events };
}

/** One HTTP/2 connection, with `tls` as Node's options if it is to be secure. */
function connect(t, address, tls) {
  const session = http2.connect(`${tls ? 'https' : 'http'}://${address}`, {
    maxSendHeaderBlockLength: 1 << 20,
    ...tls,
  });
  session.on('error', () => {});
  t.teardown(() => session.destroy());
  /** Resolves with the answer, or the name of the status, or "closed". */
  const call = headers =>
    new Promise(resolve => {
      if (session.closed || session.destroyed) return resolve('closed');
      const stream = session.request({
        ':method': 'POST',
        ':path': DEFAULT_PATH,
        'content-type': 'application/grpc',
        te: 'trailers',
        ...headers,
      });
      stream.on('response', ({ 'grpc-status': code }) => code && resolve(grpc.status[code]));
      stream.on('data', frame => resolve(frame.subarray(5).toString()));
      stream.on('error', () => {}).on('close', () => resolve('closed'));
      stream.end(Buffer.alloc(5));
    });
  return { session, call, goaway: () => once(session, 'goaway') };
}

module.exports = { HELD_PATH, connect, createServer };
