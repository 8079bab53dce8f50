'use strict';

const { once } = require('node:events');
const { Duplex } = require('node:stream');
const tls = require('node:tls');
const { TRANSPORT_ALPN, transportHeader } = require('./wire');

/** Hides that a socket is TLS: Node's HTTP/2 refuses one that negotiated no `h2`. */
function plain(socket) {
  const stream = new Duplex({
    read: () => socket.resume(),
    write: (chunk, _, done) => socket.write(chunk, done),
    final: done => socket.end(done),
    destroy: (error, done) => done((socket.destroy(), error)),
  });
  socket.on('data', chunk => stream.push(chunk) || socket.pause());
  socket.on('end', () => stream.push(null));
  socket.on('close', () => stream.destroy());
  for (const each of [socket, stream]) each.on('error', () => {});
  return stream;
}

/** The name in a peer's certificate, if it sent one that is trusted. */
const peerName = socket =>
  socket.authorized
    ? /(?:DNS|URI):([^,]+)/.exec(socket.getPeerCertificate().subjectaltname)?.[1]
    : undefined;

/** Takes `count` bytes from a paused socket. */
async function readBytes(socket, count) {
  if (count === 0) return Buffer.alloc(0);
  for (;;) {
    const bytes = socket.read(count);
    if (bytes?.length === count) return bytes;
    if (bytes || socket.readableEnded) throw new Error('the connection ended early');
    await once(socket, 'readable');
  }
}

/**
 * Connects as a sidecar does, and gives a stream for the `createConnection` of http or http2.
 * `header` is `{ port, name, protocol }`, or bytes; without it no ALPN is offered.
 */
async function dialAsSidecar({ host = '127.0.0.1', port, identity, ca, cert, key, header }) {
  const socket = tls.connect({
    ...{ host, port, ca, cert, key, servername: identity, minVersion: 'TLSv1.3' },
    ALPNProtocols: header && [TRANSPORT_ALPN],
  });
  await once(socket, 'secureConnect');
  const stream = Object.assign(plain(socket), { alpn: socket.alpnProtocol });
  if (header && stream.alpn) {
    const bytes = Buffer.isBuffer(header) ? header : transportHeader(header);
    await new Promise(resolve => socket.write(bytes, resolve));
  }
  return stream;
}

module.exports = { dialAsSidecar, peerName, plain, readBytes };
