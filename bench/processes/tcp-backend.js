// A TCP server that sends back what it is sent.
const { once } = require('node:events');
const net = require('node:net');
const { serve } = require('../support/worker');

serve({
  async open() {
    const server = net.createServer({ noDelay: true }, socket => socket.pipe(socket));
    await once(server.listen(0, '127.0.0.1'), 'listening');
    return server.address().port;
  },
});
