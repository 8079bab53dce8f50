'use strict';

// Run with --expose-gc. Each peer closes a session's last stream with a malformed header block, and a
// collection follows before Node has freed that stream. It prints the scenes that it survived.
const { once } = require('node:events');
const { writeSync } = require('node:fs');
const net = require('node:net');
const { setImmediate: turn } = require('node:timers/promises');
const { ServerCredentials } = require('@grpc/grpc-js');
const { ListenerType, XdsClient } = require('xds-mesh');
const { serverListener, service } = require('xds-mesh/testing');
const { accept } = require('../routing/filter-configs');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');
const { startRawHttp1, startRawHttp2 } = require('../support/raw-backends');
const { createServer } = require('../support/xds-server');

const t = { teardown() {} };
const hex = text => Buffer.from(text.replaceAll(' ', ''), 'hex');
const PREFACE = Buffer.from('PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n');
const SETTINGS = hex('000000 04 00 00000000');
const GOAWAY = hex('000008 07 00 00000000 00000000 00000000');
/** A POST of `/a/b` with the content type of gRPC. */
const REQUEST = Buffer.concat([
  hex('00001e 01 04 00000001 8386 010161 04042f612f62 0f1010'),
  Buffer.from('application/grpc'),
]);
/** `x: y`, as trailers that do not end their stream. */
const TRAILERS = hex('000005 01 04 00000001 0001780179');

async function main() {
  let collections = 0;
  const collector = await startRawHttp1(t, () => (globalThis.gc(), collections++));
  const side = net.connect(collector.server.address().port, '127.0.0.1').setNoDelay();
  await once(collector.server, 'connection');
  const breakWith = (socket, bytes) => (socket.write(bytes), side.write('GET / HTTP/1.1'));
  let scenes = 0;
  const survived = async name => {
    await until(() => collections > scenes);
    scenes++;
    await turn();
    writeSync(1, `${name} `);
  };
  const mesh = await startMesh(t);

  const { server, bind } = createServer(t, mesh);
  server.register('/a/b', () => {}, Buffer.from, Buffer.from, 'bidi');
  const { address, bound } = await bind(ServerCredentials.createInsecure());
  await accept(mesh.controlPlane, serverListener(address));
  const caller = net.connect(await bound, '127.0.0.1').on('error', () => {});
  caller.setNoDelay().write(Buffer.concat([PREFACE, SETTINGS, REQUEST, GOAWAY]));
  // The server answers a GOAWAY with its own.
  caller.on('data', function read(bytes) {
    if (!bytes.includes(GOAWAY.subarray(0, 9))) return;
    breakWith(caller.off('data', read), TRAILERS);
  });
  await survived('server');

  const backend = await startRawHttp2(t, (f, socket) => {
    backend.onGoaway = () => {
      backend.onGoaway = undefined;
      breakWith(socket, f.head(204, ['content-length', 4]));
    };
    return [f.goaway(0)];
  });
  await mesh.controlPlane.push(service('orders', [backend]));
  await mesh.dial('orders').failure();
  await survived('channel');

  const bootstrap = mesh.controlPlane.bootstrap();
  bootstrap.xds_servers[0].server_uri = `127.0.0.1:${backend.server.address().port}`;
  new XdsClient({ bootstrap, logger: { warn() {} } }).watch(ListenerType, 'orders', () => {});
  await survived('link');
  process.exit();
}

main();
