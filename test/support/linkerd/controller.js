'use strict';

const http2 = require('node:http2');
const tls = require('node:tls');
const { Port } = require('../backend');
const { until } = require('../caller');
const { asHttp2, peerName } = require('./sockets');
const { decode, encode, frame, onFrames } = require('./wire');

const UNIMPLEMENTED = 12;

/** The server's end of one gRPC call. */
class Call {
  #stream;
  #trailers;

  constructor(stream) {
    this.#stream = stream;
    stream.on('error', () => {});
    stream.on('wantTrailers', () => stream.sendTrailers(this.#trailers));
  }

  get isOpen() {
    return !this.#trailers && !this.#stream.closed && !this.#stream.destroyed;
  }

  #respond(headers, options) {
    this.#stream.respond(
      { ':status': 200, 'content-type': 'application/grpc', ...headers },
      options,
    );
  }

  send(bytes) {
    if (!this.isOpen) return;
    if (!this.#stream.headersSent) this.#respond({}, { waitForTrailers: true });
    this.#stream.write(frame(bytes));
  }

  end(code = 0, details = '') {
    if (!this.isOpen) return;
    this.#trailers = { 'grpc-status': code, 'grpc-message': encodeURIComponent(details) };
    if (this.#stream.headersSent) this.#stream.end();
    else this.#respond(this.#trailers, { endStream: true });
  }
}

/** One streaming method. A key is what a request asks about: a path, an authority or a port. */
class Topic {
  /** Every request so far, decoded, with the caller's `clientId`. */
  requests = [];
  #calls = new Map();
  #scripts = new Map();
  #method;

  /** `otherwise(key)` gives the script of a key that has none. */
  constructor(method) {
    this.#method = method;
  }

  #open(key) {
    return (this.#calls.get(String(key)) ?? []).filter(call => call.isOpen);
  }

  serve(bytes, call, peer) {
    const request = { ...decode(this.#method.request, bytes), ...peer };
    const key = String(this.#method.keyOf(request));
    this.requests.push(request);
    this.#calls.set(key, [...(this.#calls.get(key) ?? []), call]);
    const { messages = [], code, details } = this.#scripts.get(key) ?? this.#method.otherwise(key);
    for (const message of messages) call.send(encode(this.#method.response, message));
    if (code !== undefined) call.end(code, details);
  }

  /** What later streams get first. With no messages, they are silent. */
  prepare(key, ...messages) {
    this.#scripts.set(String(key), { messages });
  }

  /** Sends to the open streams alone. */
  push(key, ...messages) {
    for (const message of messages) {
      const bytes = encode(this.#method.response, message);
      for (const call of this.#open(key)) call.send(bytes);
    }
  }

  /** Sends to open streams and to later ones. */
  set(key, ...messages) {
    this.prepare(key, ...messages);
    this.push(key, ...messages);
  }

  /** Ends the open streams, with OK unless given a gRPC status. */
  end(key, code, details) {
    for (const call of this.#open(key)) call.end(code, details);
  }

  /** Ends open streams and later ones, until the next `set`. */
  refuse(key, code, details) {
    this.#scripts.set(String(key), { code, details });
    this.end(key, code, details);
  }

  openCount(key) {
    return this.#open(key).length;
  }

  /** How many streams there have ever been. */
  count(key) {
    return this.#calls.get(String(key))?.length ?? 0;
  }

  /** Waits until one stream is open, and there have been `count` in all. */
  watched(key, count = 1) {
    return until(() => this.openCount(key) > 0 && this.count(key) >= count, `a watch of ${key}`);
  }
}

/** A gRPC port. Given `secure`, it is behind TLS without ALPN, as if behind its own sidecar. */
class ControllerPort extends Port {
  #server = http2.createServer();
  #tls;

  constructor(methods, secure) {
    super();
    this.methods = methods;
    if (!secure) return;
    const options = { ...secure, requestCert: true, rejectUnauthorized: false };
    this.#tls = tls.createServer(options, socket => {
      this.#serve(asHttp2(socket), { clientId: peerName(socket), servername: socket.servername });
    });
  }

  accept(socket) {
    if (this.#tls) this.#tls.emit('connection', socket);
    else this.#serve(socket, {});
  }

  #serve(connection, peer) {
    this.#server.once('session', session => {
      session.on('stream', (stream, headers) => {
        const call = new Call(stream);
        const method = this.methods[headers[':path']];
        if (method) onFrames(stream, bytes => method.serve(bytes, call, peer));
        else call.end(UNIMPLEMENTED);
      });
    });
    this.#server.emit('connection', connection);
  }
}

module.exports = { ControllerPort, Topic };
