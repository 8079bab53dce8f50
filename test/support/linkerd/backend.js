'use strict';

const http = require('node:http');
const http2 = require('node:http2');
const tls = require('node:tls');
const { Port } = require('../backend');
const { endpoint } = require('./messages');
const { asHttp2, peerName, readBytes } = require('./sockets');
const { HEADER_PREFACE, TRANSPORT_ALPN, decode, frame } = require('./wire');

const TLS_HANDSHAKE = 0x16;

async function peek(socket, count) {
  const bytes = await readBytes(socket, count);
  socket.unshift(bytes);
  return bytes;
}

async function readHeader(socket) {
  const start = await readBytes(socket, HEADER_PREFACE.length + 4);
  if (!start.toString().startsWith(HEADER_PREFACE)) throw new Error('no transport header');
  const bytes = await readBytes(socket, start.readUInt32BE(HEADER_PREFACE.length));
  const { port, name, sessionProtocol } = decode('TransportHeader', bytes);
  return { port, name, protocol: Object.keys(sessionProtocol ?? {})[0] };
}

/** A pod behind a sidecar. It answers HTTP/1, HTTP/2 and unary gRPC with its name. */
class MeshedBackend {
  /**
   * `{ method, path, authority, headers, httpVersion, body }` of each request, with its connection's
   * `{ via: 'inbound' | 'application', secure, clientId, servername, alpn, header }`.
   */
  calls = [];
  /** Why each connection that broke a sidecar's rules was closed. */
  refusals = [];
  /** `(request, response, call) => void` replaces the usual answer. The body is read already. */
  handler;
  /** `socket => void` makes it a TCP server. `calls` then has an entry for each connection. */
  tcp;
  application;
  inbound;
  #mode;

  constructor(name, { identity, credentials, host, mode = 'transport-header', handler, tcp }) {
    Object.assign(this, { name, identity, handler, tcp });
    this.#mode = mode;
    for (const via of ['application', 'inbound']) {
      const options = {
        ...credentials,
        ...{ minVersion: 'TLSv1.3', requestCert: true, rejectUnauthorized: false },
        ALPNProtocols: via === 'inbound' ? [TRANSPORT_ALPN] : undefined,
      };
      const secure = tls.createServer(options, socket =>
        this.#guard(socket, this.#secured(socket, via)),
      );
      this[via] = new Port(host);
      this[via].accept = socket => this.#guard(socket, this.#accept(socket, via, secure));
    }
  }

  get host() {
    return this.application.host;
  }

  get port() {
    return this.application.port;
  }

  get connections() {
    return this.application.connections + this.inbound.connections;
  }

  get lastCall() {
    return this.calls.at(-1);
  }

  /** What the destination controller says of it. */
  get endpoint() {
    const { host, port, identity } = this;
    if (this.#mode === 'unmeshed') return endpoint({ host, port });
    const inboundPort = this.#mode === 'transparent' ? undefined : this.inbound.port;
    return endpoint({
      host,
      port,
      identity,
      inboundPort,
      hint: this.#mode === 'opaque' ? 'opaque' : 'h2',
    });
  }

  async start() {
    await Promise.all([this.application.start(), this.inbound.start()]);
  }

  async stop() {
    await Promise.all([this.application.stop(), this.inbound.stop()]);
  }

  #guard(socket, work) {
    socket.on('error', () => {});
    work.catch(error => {
      this.refusals.push(error.message);
      socket.destroy();
    });
  }

  async #accept(socket, via, secure) {
    if (this.#mode === 'unmeshed' && this.tcp) return this.#serve(socket, { via, secure: false });
    const [first] = await peek(socket, 1);
    if (first === TLS_HANDSHAKE) secure.emit('connection', socket);
    else if (via === 'inbound') throw new Error('plaintext on the inbound port');
    else await this.#serve(socket, { via, secure: false });
  }

  async #secured(socket, via) {
    const { servername, alpnProtocol: alpn } = socket;
    const peer = { via, secure: true, clientId: peerName(socket), servername, alpn };
    if (via === 'inbound') {
      if (!peer.clientId) throw new Error('no client certificate on the inbound port');
      if (!alpn) throw new Error('no ALPN on the inbound port');
      peer.header = await readHeader(socket);
      const { port, name } = peer.header;
      if (!name && port !== this.port) throw new Error(`nothing listens on port ${port}`);
    }
    await this.#serve(socket, peer);
  }

  async #serve(socket, peer) {
    if (this.tcp) {
      this.calls.push(peer);
      return this.tcp(socket);
    }
    const protocol =
      peer.header?.protocol ?? (String(await peek(socket, 3)) === 'PRI' ? 'http2' : 'http1');
    const server = (protocol === 'http2' ? http2 : http).createServer((request, response) => {
      const chunks = [];
      request.on('error', () => {}).on('data', chunk => chunks.push(chunk));
      request.on('end', () =>
        this.#answer(request, response, { ...peer, body: Buffer.concat(chunks) }),
      );
    });
    server.emit('connection', protocol === 'http2' ? asHttp2(socket) : socket);
  }

  #answer(request, response, known) {
    const { method, url: path, headers, httpVersion } = request;
    const authority = headers[':authority'] ?? headers.host;
    const call = { method, path, authority, headers, httpVersion, ...known };
    this.calls.push(call);
    if (this.handler) return this.handler(request, response, call);
    if (!headers['content-type']?.startsWith('application/grpc')) return response.end(this.name);
    response.setHeader('content-type', 'application/grpc');
    response.addTrailers({ 'grpc-status': '0' });
    response.end(frame(Buffer.from(this.name)));
  }
}

module.exports = { MeshedBackend };
