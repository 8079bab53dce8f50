// Sockets to an echo server, from `connect` or from `net.connect`. Each method gives CPU time.
const assert = require('node:assert/strict');
const { once } = require('node:events');
const net = require('node:net');
const { Readable } = require('node:stream');
const { zeros } = require('../support/bodies');
const { cpu } = require('../support/meter');
const { serve } = require('../support/worker');

const MESSAGE = '*2\r\n$3\r\nGET\r\n$9\r\norders:42\r\n';
let mesh;
/** With no `port`, it goes through the mesh. */
const open = port =>
  port
    ? net.connect({ host: '127.0.0.1', port, noDelay: true })
    : (mesh ??= require('xds-mesh')).connect('db');
let kept;

/** Sends a message whenever the last has come back, `count` times. */
function converse(socket, count) {
  return new Promise(resolve => {
    socket.on('data', function heard(chunk) {
      assert.equal(chunk.length, MESSAGE.length);
      if (--count > 0) socket.write(MESSAGE);
      else resolve(socket.off('data', heard));
    });
    socket.write(MESSAGE);
  });
}

serve({
  /** In µs for each round trip, on a socket that stays open. */
  async messages(port, count) {
    kept ??= open(port);
    const start = cpu();
    await converse(kept, count);
    return (1000 * (cpu() - start)) / count;
  },
  /** In ms, to send `bytes` and get them back. */
  async echo(port, bytes) {
    const start = cpu();
    let received = 0;
    const socket = open(port).on('data', chunk => (received += chunk.length));
    await once(Readable.from(zeros(bytes)).pipe(socket), 'close');
    assert.equal(received, bytes);
    return cpu() - start;
  },
  /** In µs for each connection, which carries one message. */
  async connections(port, count) {
    const start = cpu();
    for (let i = 0; i < count; i++) await once((await converse(open(port), 1)).end(), 'close');
    return (1000 * (cpu() - start)) / count;
  },
});
