'use strict';

const { once } = require('node:events');
const net = require('node:net');
const t = require('tap');
const { ClusterType, XdsClient } = require('xds-mesh');
const { until } = require('../support/caller');

// grpc-js makes one more attempt, after its backoff, for a channel that was closed when it failed.
t.test('a control plane that comes back is not left with an abandoned connection', async t => {
  let isBack = false;
  const outcomes = [];
  const server = net.createServer(socket => {
    if (!isBack) return socket.destroy();
    socket.on('error', () => {});
    socket.once('data', () => outcomes.push('used') && socket.destroy());
    socket.once('close', () => outcomes.push('closed'));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => void server.close());
  const server_uri = `127.0.0.1:${server.address().port}`;
  const xds = new XdsClient({
    bootstrap: { xds_servers: [{ server_uri, channel_creds: [{ type: 'insecure' }] }] },
    logger: { warn() {} },
  });
  await new Promise(resolve => xds.watch(ClusterType, 'orders').once('error', resolve));
  isBack = true;
  await xds.close();

  await until(() => outcomes.length > 0, "grpc-js's last attempt");
  t.equal(outcomes[0], 'closed');
});
