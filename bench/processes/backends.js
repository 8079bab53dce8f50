// Any number of gRPC backends, each of which answers with its own address. They speak HTTP/2
// directly, to leave as much of the machine as possible to the client.
const { once } = require('node:events');
const http2 = require('node:http2');
const net = require('node:net');
const { setTimeout: pause } = require('node:timers/promises');
const { until } = require('../support/meter');
const { now, serve } = require('../support/worker');

let connections = 0;
const firstCalls = new Map();
const server = http2.createServer().on('sessionError', () => {});

server.on('stream', stream => {
  const address = `127.0.0.1:${stream.session.socket.localPort}`;
  if (!firstCalls.has(address)) firstCalls.set(address, now());
  stream.on('error', () => {}).resume();
  stream.respond({ ':status': 200, 'content-type': 'application/grpc' }, { waitForTrailers: true });
  stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': 0 }));
  stream.end(`\0\0\0\0${String.fromCharCode(address.length)}${address}`);
});

async function listen() {
  const listener = net.createServer({ noDelay: true }, socket => {
    connections++;
    server.emit('connection', socket);
  });
  await once(listener.listen(0, '127.0.0.1'), 'listening');
  return `127.0.0.1:${listener.address().port}`;
}

serve({
  open: count => Promise.all(Array.from({ length: count }, listen)),
  connections: () => connections,
  connected: count =>
    until(() => pause(5).then(() => connections >= count), `${count} connections`),
  firstCallAt: address => firstCalls.get(address),
});
