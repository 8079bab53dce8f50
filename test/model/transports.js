// Two ways to join a client to the model's server. Each has a `uri`, counts its open `connections`,
// and can wait until the client has done all that it will without more time or another response.
const { once } = require('node:events');
const net = require('node:net');
const { setImmediate: turn } = require('node:timers/promises');
const grpc = require('@grpc/grpc-js');
const { RpcChannel } = require('../../dist/rpc/channel');
const { until } = require('../support/caller');

const { READY, TRANSIENT_FAILURE } = grpc.connectivityState;
const { UNAVAILABLE } = grpc.status;
const ADS = '/envoy.service.discovery.v3.AggregatedDiscoveryService';

/** The part of a grpc-js call that the client uses. Messages cross it encoded. */
class MemoryCall {
  #unread = [];
  #reading = false;

  constructor(transport) {
    this.transport = transport;
  }

  start(metadata, listener) {
    this.listener = listener;
    this.stream = this.transport.server.accept(this);
    if (!this.stream) this.end(UNAVAILABLE);
  }

  sendMessageWithContext({ callback }, bytes) {
    this.stream.receive(bytes);
    this.#soon(callback);
  }

  startRead() {
    this.#reading = true;
    this.#deliver();
  }

  cancelWithStatus() {
    this.transport.server.closed(this.stream);
  }

  write(bytes) {
    this.#unread.push(bytes);
    this.#deliver();
  }

  end(code) {
    this.#soon(() => this.listener.onReceiveStatus({ code, details: '' }));
  }

  #deliver() {
    if (!this.#reading || this.#unread.length === 0) return;
    this.#reading = false;
    const bytes = this.#unread.shift();
    this.#soon(() => this.listener.onReceiveMessage(bytes));
  }

  #soon(callback) {
    Promise.resolve().then(callback);
  }
}

/** A call to a service that the server does not have, as the client's probe is. */
class UnknownCall {
  start(metadata, listener) {
    listener.onReceiveStatus({ code: grpc.status.UNIMPLEMENTED, details: '' });
  }

  sendMessageWithContext() {}
  halfClose() {}
  startRead() {}
}

/** Stands in for grpc-js's `Channel` beneath our own, in the whole process. */
class InMemory {
  uri = '127.0.0.1:1';
  connections = 0;
  server;

  constructor() {
    const transport = this;
    class MemoryChannel {
      internalChannel = { subchannelPool: { getOrCreateSubchannel() {} } };
      constructor(uri) {
        this.getTarget = () => uri;
        transport.connections++;
      }
      getConnectivityState() {
        return transport.server.isUp ? READY : TRANSIENT_FAILURE;
      }
      watchConnectivityState() {}
      createCall(method) {
        if (!method.startsWith(ADS)) return new UnknownCall();
        return new MemoryCall(transport);
      }
      close() {
        transport.connections--;
      }
    }
    Object.setPrototypeOf(RpcChannel, MemoryChannel);
    Object.setPrototypeOf(RpcChannel.prototype, MemoryChannel.prototype);
  }

  async quiet() {
    const { stream } = this.server;
    // The client's own immediate may be set after our first, by a microtask.
    await turn();
    await turn();
    if (this.server.stream === stream || !this.server.stream) return;
    // A stream that has had a response may end without that being a failure.
    this.server.stream.send();
    await this.quiet();
  }

  async drained() {
    await turn();
  }
}

class OnSockets {
  connections = 0;
  server;
  #grpc = new grpc.Server();
  #listener = net.createServer({ noDelay: true });

  async start() {
    const same = bytes => bytes;
    for (const method of ['StreamAggregatedResources', 'DeltaAggregatedResources']) {
      this.#grpc.register(`${ADS}/${method}`, call => this.#accept(call), same, same, 'bidi');
    }
    const injector = this.#grpc.createConnectionInjector(grpc.ServerCredentials.createInsecure());
    this.#listener.on('connection', socket => {
      this.connections++;
      injector.injectConnection(socket.on('close', () => this.connections--));
    });
    await once(this.#listener.listen(0, '127.0.0.1'), 'listening');
    this.uri = `127.0.0.1:${this.#listener.address().port}`;
    return this;
  }

  async quiet(xds) {
    const { server } = this;
    const isWaiting = () => !server.stream && xds.dump().servers[0].state === 'waiting';
    for (let answered = 0; answered < 2;) {
      await turn();
      await until(() => server.stream?.canPing || isWaiting());
      const { stream } = server;
      if (!stream) return;
      const nonce = stream.send();
      await until(() => stream.replies.has(nonce) || server.stream !== stream);
      answered = server.stream === stream ? answered + 1 : 0;
    }
  }

  drained() {
    return until(() => this.connections === 0 && !this.server.stream);
  }

  stop() {
    this.#grpc.forceShutdown();
    this.#listener.close();
  }

  #accept(call) {
    const { server } = this;
    const end = code => (code ? call.emit('error', { code, details: '' }) : call.end());
    call.on('error', () => {});
    const stream = server.accept({ write: bytes => call.write(Buffer.from(bytes)), end });
    if (!stream) return end(UNAVAILABLE);
    call.on('data', bytes => stream.receive(bytes)).on('cancelled', () => server.closed(stream));
  }
}

module.exports = { InMemory, OnSockets };
