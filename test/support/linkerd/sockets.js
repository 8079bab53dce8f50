'use strict';

const { once } = require('node:events');
const tls = require('node:tls');
const { TRANSPORT_ALPN, transportHeader } = require('./wire');

/** Node's HTTP/2 server refuses a TLS socket that negotiated no `h2`, and sidecars never do. */
function asHttp2(socket) {
  if (socket.encrypted) socket.alpnProtocol = 'h2';
  return socket.on('error', () => {});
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
 * Connects as a sidecar does, and gives a socket for the `createConnection` of http or http2.
 * `header` is `{ port, name, protocol }`, or bytes; without it no ALPN is offered.
 */
async function dialAsSidecar({ host = '127.0.0.1', port, identity, ca, cert, key, header, from }) {
  const socket = tls.connect({
    ...{ host, port, ca, cert, key, servername: identity, minVersion: 'TLSv1.3' },
    localAddress: from,
    ALPNProtocols: header && [TRANSPORT_ALPN],
  });
  await once(socket, 'secureConnect');
  socket.on('error', () => {});
  if (header && socket.alpnProtocol) {
    const bytes = Buffer.isBuffer(header) ? header : transportHeader(header);
    await new Promise(resolve => socket.write(bytes, resolve));
  }
  return socket;
}

module.exports = { asHttp2, dialAsSidecar, peerName, readBytes };
