'use strict';

// Load and health reports are left out while their stream has unsent bytes, so that must be true.
const { once } = require('node:events');
const http2 = require('node:http2');
const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { ServerChannel } = require('../../dist/rpc/server-channel');
const { until } = require('../support/caller');

t.test('a report that a stalled server has not taken counts as unsent', async t => {
  let stalled;
  const server = http2.createServer().on('stream', stream => {
    stalled = stream.on('error', () => {});
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const config = { uri: `127.0.0.1:${server.address().port}`, credentials: { type: 'insecure' } };
  const channel = new ServerChannel(config, {}, { clock: new ManualClock() });
  // Above the server's window of 64 KiB, and below grpc-js's retry buffer of 1 MiB.
  const report = Buffer.alloc(500_000);
  const stream = channel.open('/test.Reports/Stream', {
    opened: () => stream.write(report),
    received() {},
    ended() {},
  });
  t.teardown(() => {
    stream.cancel();
    channel.disconnect();
    stalled?.session?.destroy();
    server.close();
  });

  await until(() => stalled?.readableLength > 0);
  t.equal(stream.unsentBytes, report.length);
  stalled.resume();
  await until(() => stream.unsentBytes === 0);
});
