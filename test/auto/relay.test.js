'use strict';

// A TLS socket's bytes reach the mesh by way of the process itself, which must not end before they have.

const { once } = require('node:events');
const tls = require('node:tls');
const t = require('tap');
const { ControlPlane } = require('xds-mesh/testing');
const { ca } = require('../security/support');
const { staticCluster } = require('../support/envoy');
const { outboundListener, tcpChain } = require('../support/outbound');
const { launch } = require('../support/pod');

function lastWords({ ca, length }) {
  const socket = require('node:tls').connect({ host: 'logs', port: 6514, ca });
  socket.once('data', () => setImmediate(() => socket.unref().write(Buffer.alloc(length))));
}

t.test('what an unreferenced TLS socket has written arrives though the process ends', async t => {
  const server = tls.createServer(ca.issue({ dns: ['logs'] }));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close());
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  await controlPlane.push(
    staticCluster('logs', [`127.0.0.1:${server.address().port}`]),
    outboundListener('0.0.0.0', 6514, { filter_chains: [tcpChain('logs')] }, 'logs:6514'),
  );
  const env = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.envoyBootstrap()) };
  for (const length of [10, 3_000_000]) {
    const source = `(${lastWords})(${JSON.stringify({ ca: ca.cert, length })})`;
    const program = launch(t, [process.execPath, '-r', 'xds-mesh/auto', '-e', source], { env });
    const [socket] = await once(server, 'secureConnection');
    let received = 0;
    socket.on('data', data => (received += data.length)).write('ready');
    await once(socket, 'close');
    t.equal(received, length);
    t.equal(await program.ended, 0);
  }
});
