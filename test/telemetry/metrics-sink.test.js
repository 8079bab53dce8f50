'use strict';

const { execFile } = require('node:child_process');
const { once } = require('node:events');
const http2 = require('node:http2');
const { promisify } = require('node:util');
const t = require('tap');
const grpc = require('@grpc/grpc-js');
const protobuf = require('protobufjs');
const { ClusterType, XdsClient, register } = require('xds-mesh');
const { ControlPlane, ManualClock, cluster, service, withTtl } = require('xds-mesh/testing');
const { listener, route, routes } = require('xds-mesh/testing');
const { refusingAddress, startBackend, startSilentListener } = require('../support/backend');
const { createCaller, until } = require('../support/caller');

const METHOD = '/envoy.service.metrics.v3.MetricsService/StreamMetrics';
const INTERVAL_MS = 5000;
const REQUESTS = 'xds_mesh.cluster.requests';
const OK = `${REQUESTS}.cluster.orders.protocol.grpc.status.OK`;

const Message = protobuf
  .parse(
    `syntax = "proto2";
    message Message { optional Id identifier = 1; repeated Family families = 2; }
    message Id { optional Node node = 1; }
    message Node { optional string id = 1; }
    message Family { optional string name = 1; optional int32 type = 3; repeated Metric metric = 4; }
    message Metric {
      repeated Label label = 1; optional Value gauge = 2; optional Value counter = 3;
      optional Histogram histogram = 7;
    }
    message Label { optional string name = 1; optional string value = 2; }
    message Value { optional double value = 1; }
    message Histogram { optional uint64 count = 1; optional double sum = 2; repeated Bucket bucket = 3; }
    message Bucket { optional uint64 count = 1; optional double bound = 2; }`,
  )
  .root.lookupType('Message');

/** A Metrics Service. Each of its `streams` has the `call` and its `messages`. */
async function startSink(t) {
  const server = new grpc.Server();
  const streams = [];
  const handle = (call, reply) => {
    const messages = [];
    streams.push({ messages, reply });
    call.on('data', message => messages.push(message));
  };
  const decode = bytes => ({
    ...Message.toObject(Message.decode(bytes), { longs: Number, arrays: true }),
    bytes,
  });
  server.register(METHOD, handle, bytes => bytes, decode, 'clientStream');
  const credentials = grpc.ServerCredentials.createInsecure();
  const port = await promisify(server.bindAsync.bind(server))('127.0.0.1:0', credentials);
  t.teardown(() => server.forceShutdown());
  const messages = () => streams.flatMap(stream => stream.messages);
  const named = name => messages().flatMap(m => m.families.filter(each => each.name === name));
  const counts = name => named(name).map(({ metric }) => metric[0].counter.value);
  return { address: `127.0.0.1:${port}`, streams, messages, named, counts };
}

function bootstrapFor(controlPlane, address, config) {
  const typed_config = {
    '@type': 'type.googleapis.com/envoy.config.metrics.v3.MetricsServiceConfig',
    grpc_service: { google_grpc: { target_uri: address, stat_prefix: 'stats' } },
    ...config,
  };
  const stats_sinks = [{ name: 'envoy.stat_sinks.metrics_service', typed_config }];
  return { ...controlPlane.envoyBootstrap(), stats_sinks };
}

async function startClient(t, sink, config, overrides) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  const clock = new ManualClock();
  const warnings = [];
  const xds = new XdsClient({
    bootstrap: { ...bootstrapFor(controlPlane, sink.address, config), ...overrides },
    logger: { warn: message => warnings.push(message) },
    clock,
  });
  t.teardown(() => xds.close());
  register({ client: xds });
  const caller = createCaller(t, 'xds:///orders');
  await caller.whoAnswers();
  const flush = async () => {
    const before = sink.messages().length;
    clock.advance(INTERVAL_MS);
    await until(() => sink.messages().length > before);
    // A round trip, by which the client has seen its write finish.
    await controlPlane.push(cluster(`unused-${before}`));
  };
  return { controlPlane, xds, clock, caller, warnings, flush };
}

t.test('each interval sends running totals, and only the first message has the node', async t => {
  const sink = await startSink(t);
  const { controlPlane, caller, flush } = await startClient(t, sink);
  await flush();
  await caller.tally(2);
  await flush();
  t.same(sink.counts(OK), [1, 3]);
  t.same(
    sink.messages().map(({ identifier }) => identifier?.node.id),
    ['test-node', undefined],
  );
  t.equal(sink.named(OK)[0].type, 0);
  const gauge = sink.messages()[0].families.find(({ name }) => name.includes('.connected.'));
  t.match(gauge, { name: controlPlane.address, type: 1, metric: [{ gauge: { value: 1 } }] });
  const durations = sink.named('xds_mesh.cluster.request.duration.cluster.orders.protocol.grpc');
  t.match(durations, [
    { type: 4, metric: [{ histogram: { count: 1 } }] },
    { metric: [{ histogram: { count: 2, sum: 0, bucket: [{ count: 2 }, { count: 2 }] } }] },
  ]);
});

t.test('counters go as deltas and tags as labels when the sink asks', async t => {
  const sink = await startSink(t);
  const config = { report_counters_as_deltas: true, emit_tags_as_labels: true };
  const { xds, caller, flush } = await startClient(t, sink, config);
  await flush();
  await flush();
  await caller.tally(2);
  await xds.close();
  await until(() => sink.counts(REQUESTS).length === 3);
  t.same(sink.counts(REQUESTS), [1, 0, 2], 'closing sends the last of them');
  t.same(sink.named(REQUESTS)[0].metric[0].label, [
    { name: 'xds_mesh.cluster', value: 'orders' },
    { name: 'xds_mesh.protocol', value: 'grpc' },
    { name: 'xds_mesh.status', value: 'OK' },
  ]);
});

t.test('no key, token or header value reaches the sink', async t => {
  const sink = await startSink(t);
  const node = { id: 'test-node', cluster: 'test', metadata: { token: 'hunter2' } };
  const config = { emit_tags_as_labels: true };
  const { controlPlane, caller, flush } = await startClient(t, sink, config, { node });
  const request_headers_to_add = [{ header: { key: 'authorization', value: 'hunter2' } }];
  const typed_config = {
    '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext',
    common_tls_context: { tls_certificates: [{ private_key: { inline_string: 'hunter2' } }] },
  };
  await controlPlane.push(
    listener('orders'),
    routes('orders', [route('orders', { request_headers_to_add })]),
    cluster('secure', { transport_socket: { name: 'envoy.transport_sockets.tls', typed_config } }),
  );
  await caller.whoAnswers({ metadata: { authorization: 'hunter2' } });
  await flush();
  const sent = Buffer.concat(sink.messages().map(({ bytes }) => bytes)).toString('latin1');
  t.match(sent, /test-node.*resource_updates_invalid.*orders/s);
  t.notMatch(sent, 'hunter2');
});

t.test('batch_size limits the families in a message', async t => {
  const sink = await startSink(t);
  const { clock } = await startClient(t, sink, { batch_size: 2 });
  clock.advance(INTERVAL_MS);
  await until(() => sink.messages().length > 3);
  t.equal(Math.max(...sink.messages().map(({ families }) => families.length)), 2);
});

t.test('a stream that fails is reported and opened again, with the counts it missed', async t => {
  const sink = await startSink(t);
  const config = { report_counters_as_deltas: true };
  const { caller, warnings, flush } = await startClient(t, sink, config);
  await flush();
  sink.streams[0].reply({ code: grpc.status.RESOURCE_EXHAUSTED, details: 'full\x1b[2J' });
  await until(() => warnings.length > 0);
  t.match(warnings[0], /metrics service at .* ended with RESOURCE_EXHAUSTED: full\\u001b/);
  await caller.tally(4);
  await flush();
  t.same(sink.counts(OK), [1, 4]);
  t.equal(sink.streams[1].messages[0].identifier.node.id, 'test-node');
});

t.test('an unreachable sink is reported once, and calls go on', async t => {
  const { clock, caller, warnings } = await startClient(t, await refusingAddress(t));
  for (let i = 0; i < 20; i++) {
    clock.advance(INTERVAL_MS);
    await caller.whoAnswers();
  }
  await until(() => warnings.length > 0);
  t.match(warnings.join('\n'), /^xds-mesh: The stream to the metrics service .*ECONNREFUSED.*$/);
});

t.test('a sink that stops reading has nothing queued for it, and loses no count', async t => {
  const server = http2.createServer();
  server.on('session', session => t.teardown(() => session.destroy()));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close());
  const sink = { address: `127.0.0.1:${server.address().port}` };
  const { controlPlane, xds, clock, caller } = await startClient(t, sink, {
    report_counters_as_deltas: true,
  });
  // Enough series to fill the stream's window several times over.
  const many = Array.from({ length: 1500 }, (_, i) => cluster(`${i}${'x'.repeat(200)}`));
  xds.watch(ClusterType, '*');
  await controlPlane.push(withTtl(many, 1000));
  clock.advance(INTERVAL_MS);
  const [stream] = await once(server, 'stream');
  stream.on('error', () => {});
  for (let i = 0; i < 50; i++) {
    clock.advance(INTERVAL_MS);
    await caller.whoAnswers();
  }

  const counts = [];
  let unread = Buffer.alloc(0);
  stream.on('data', chunk => {
    unread = Buffer.concat([unread, chunk]);
    while (unread.length >= 5 && unread.length >= 5 + unread.readUInt32BE(1)) {
      const end = 5 + unread.readUInt32BE(1);
      for (const { name, metric } of Message.decode(unread.subarray(5, end)).families) {
        if (name === OK) counts.push(metric[0].counter.value);
      }
      unread = unread.subarray(end);
    }
  });
  await until(() => counts.length > 1 || void clock.advance(INTERVAL_MS));
  t.same(counts.slice(0, 2), [1, 50]);
});

t.test('neither a working sink nor a silent one keeps the process alive', async t => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const [working, silent] = [await startSink(t), await startSilentListener(t)];
  const script = `
    new (require('xds-mesh').XdsClient)({ bootstrap: JSON.parse(process.argv[1]) });
    process.stdin.resume();`;
  for (const [sink, reached] of [
    [working, () => working.messages().length],
    [silent, () => silent.connections],
  ]) {
    const bootstrap = { ...bootstrapFor(controlPlane, sink.address), stats_flush_interval: '0.1s' };
    const args = ['-e', script, JSON.stringify(bootstrap)];
    const run = promisify(execFile)(process.execPath, args, { cwd: __dirname, timeout: 15_000 });
    await until(reached);
    run.child.stdin.end();
    await t.resolves(run);
  }
});
