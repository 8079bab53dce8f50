'use strict';

const { EventEmitter, once } = require('node:events');
const net = require('node:net');
const grpc = require('@grpc/grpc-js');

/** The method that callers use unless a test names another. */
const DEFAULT_PATH = '/test.Service/Call';

const identity = bytes => bytes;

/** A loopback TCP port that counts its connections, and can be closed and opened again. */
class Port extends EventEmitter {
  /** Connections accepted so far, over every start. */
  connections = 0;
  port = 0;
  #sockets = new Set();
  #listener;

  constructor(host = '127.0.0.1') {
    super();
    this.host = host;
  }

  get address() {
    return `${net.isIPv6(this.host) ? `[${this.host}]` : this.host}:${this.port}`;
  }

  get openConnections() {
    return this.#sockets.size;
  }

  /** Listens, on the same port as before if it has listened already. */
  async start() {
    this.#listener = net.createServer(socket => {
      this.connections++;
      this.#sockets.add(socket);
      socket.on('error', () => {});
      socket.on('close', () => this.#sockets.delete(socket));
      this.accept(socket);
      this.emit('connection');
    });
    await once(this.#listener.listen(this.port, this.host), 'listening');
    this.port = this.#listener.address().port;
  }

  /** Stops as a crash would: connections are cut, and new ones are refused. */
  async stop() {
    const listener = this.#listener;
    if (!listener) return;
    this.#listener = undefined;
    const closed = new Promise(resolve => listener.close(resolve));
    this.dropConnections();
    await closed;
  }

  dropConnections() {
    for (const socket of this.#sockets) socket.destroy();
  }

  accept(socket) {
    // Reading is what lets the socket notice that its peer has gone.
    socket.resume();
  }
}

/** A grpc-js server that answers every unary method with its own name. Emits 'call'. */
class Backend extends Port {
  /** What each call looked like on arrival: `{ path, authority, metadata, deadline, request }`. */
  calls = [];
  #server;
  #injector;
  #held;
  #failure;
  #trailers = {};

  constructor(name, { host, port = 0, credentials, serverOptions } = {}) {
    super(host);
    this.port = port;
    this.name = name;
    this.#server = new grpc.Server({ 'grpc.enable_channelz': 0, ...serverOptions });
    this.#injector = this.#server.createConnectionInjector(
      credentials ?? grpc.ServerCredentials.createInsecure(),
    );
    // grpc-js has no catch-all handler, so each path is registered when it is first looked up.
    const handlers = this.#server.handlers;
    handlers.get = path => {
      const handle = (call, reply) => this.#handle(call, reply);
      this.#server.register(path, handle, identity, identity, 'unary');
      return Map.prototype.get.call(handlers, path);
    };
  }

  get lastCall() {
    return this.calls.at(-1);
  }

  /** How many calls are waiting for `release()`. */
  get heldCalls() {
    return this.#held?.size ?? 0;
  }

  /** Leaves calls unanswered until `release()`. */
  hold() {
    this.#held ??= new Set();
  }

  /** Answers the held calls, and stops holding. */
  release() {
    const held = this.#held ?? [];
    this.#held = undefined;
    for (const answer of held) answer();
  }

  /** Fails the next `times` calls, or all of them until `succeed()`. */
  failWith(code, { details = `${this.name} failed`, times = Infinity } = {}) {
    this.#failure = { code, details, times };
  }

  succeed() {
    this.#failure = undefined;
  }

  /** Sends these trailers with every answer and failure. */
  setTrailers(trailers) {
    this.#trailers = trailers;
  }

  accept(socket) {
    this.#injector.injectConnection(socket);
  }

  async close() {
    await this.stop();
    this.#server.forceShutdown();
  }

  #handle(call, reply) {
    const seen = {
      path: call.getPath(),
      authority: call.getHost(),
      metadata: call.metadata.getMap(),
      deadline: Number(call.getDeadline()),
      request: call.request,
    };
    this.calls.push(seen);
    const answer = () => this.#answer(reply);
    if (this.#held) {
      this.#held.add(answer);
      call.on('cancelled', () => this.#held?.delete(answer));
    } else {
      answer();
    }
    this.emit('call', seen);
  }

  #answer(reply) {
    const metadata = new grpc.Metadata();
    for (const [key, value] of Object.entries(this.#trailers)) metadata.set(key, value);
    const failure = this.#failure;
    if (failure && failure.times-- > 0) {
      reply({ code: failure.code, details: failure.details, metadata });
    } else {
      reply(null, Buffer.from(this.name), metadata);
    }
  }
}

/** Options: `host`, `port`, `credentials` and `serverOptions`. */
async function startBackend(t, name, options) {
  const backend = new Backend(name, options);
  t.teardown(() => backend.close());
  await backend.start();
  return backend;
}

function startBackends(t, ...names) {
  return Promise.all(names.map(name => startBackend(t, name)));
}

/** A port that accepts connections and never sends a byte. */
async function startSilentListener(t) {
  const listener = new Port();
  t.teardown(() => listener.stop());
  await listener.start();
  return listener;
}

/**
 * A loopback port that refuses connections until the test ends. It is the client end of a
 * connection of our own, so that no test running alongside is given the same port to listen on.
 */
async function refusingAddress(t) {
  const anchor = await startSilentListener(t);
  const socket = net.connect({ host: anchor.host, port: anchor.port, localAddress: anchor.host });
  t.teardown(() => socket.destroy());
  await once(socket, 'connect');
  socket.on('error', () => {});
  return {
    host: anchor.host,
    port: socket.localPort,
    address: `${anchor.host}:${socket.localPort}`,
  };
}

module.exports = {
  DEFAULT_PATH,
  Port,
  refusingAddress,
  startBackend,
  startBackends,
  startSilentListener,
};
