'use strict';

const { once } = require('node:events');
const http2 = require('node:http2');
const t = require('tap');
const { ClusterType, XdsClient } = require('xds-mesh');
const { ManualClock } = require('xds-mesh/testing');
const { until } = require('../support/caller');

/** A client of an HTTP/2 server that takes discovery streams and has no news for them. */
async function startQuietServer(t, apiType) {
  const streams = [];
  const sockets = [];
  const server = http2.createServer();
  server.on('connection', socket => sockets.push(socket));
  server.on('stream', stream =>
    stream.on('error', () => {}).once('data', () => streams.push(stream)),
  );
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const clock = new ManualClock();
  const warnings = [];
  const config = {
    server_uri: `127.0.0.1:${server.address().port}`,
    channel_creds: [{ type: 'insecure' }],
    api_type: apiType,
  };
  const xds = new XdsClient({
    bootstrap: { xds_servers: [config] },
    channelOptions: { 'grpc.enable_http_proxy': 0 },
    logger: { warn: message => warnings.push(message) },
    clock,
  });
  t.teardown(async () => {
    await xds.close();
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  xds.watch(ClusterType, '*');
  await until(() => streams[0]);
  return { streams, clock, warnings };
}

const endWith = code => stream =>
  stream.respond(
    { ':status': 200, 'content-type': 'application/grpc', 'grpc-status': code },
    { endStream: true },
  );

/** As a Go server does when a connection reaches its age, and then the end of its grace. */
function goAway({ session }) {
  session.goaway(http2.constants.NGHTTP2_NO_ERROR);
  setImmediate(() => session.destroy());
}

for (const [how, end] of [
  ['OK', endWith(0)],
  ['a GOAWAY', goAway],
]) {
  t.test(`a long, quiet Delta stream that ends with ${how} is replaced quietly`, async t => {
    const { streams, clock, warnings } = await startQuietServer(t, 'DELTA_GRPC');
    await clock.advance(30 * 60_000);
    end(streams[0]);
    await until(() => streams[1] ?? warnings[0]);
    t.strictSame(warnings, []);
  });
}

for (const [what, apiType, ageMs, code, text] of [
  ['a long, quiet Delta stream that ends with an error', 'DELTA_GRPC', 60_000, 7, 'PERMISSION'],
  ['a Delta stream that ends at once', 'DELTA_GRPC', 0, 0, 'OK'],
  ['a State-of-the-World stream that was never answered', 'GRPC', 60_000, 0, 'OK'],
]) {
  t.test(`${what} is reported`, async t => {
    const { streams, clock, warnings } = await startQuietServer(t, apiType);
    await clock.advance(ageMs);
    endWith(code)(streams[0]);
    t.match(await until(() => warnings[0]), `ended with ${text}`);
  });
}
