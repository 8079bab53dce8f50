'use strict';

// Servers that misbehave in ways that ControlPlane does not, against the reporter alone.
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { RULES } = require('../../dist/resources/profile');
const { ServerChannel } = require('../../dist/rpc/server-channel');
const { LoadReporter } = require('../../dist/telemetry/load-reporter');
const { Log } = require('../../dist/util/log');
const { until } = require('../support/caller');

const METHOD = '/envoy.service.load_stats.v3.LoadReportingService/StreamLoadStats';
/** send_all_clusters, with no interval. */
const ASK_FOR_ALL = Buffer.from([0x20, 1]);
const identity = bytes => bytes;

async function startReporter(t, onCall) {
  const server = new grpc.Server();
  if (onCall) server.register(METHOD, onCall, identity, identity, 'bidi');
  const bind = promisify(server.bindAsync.bind(server));
  const port = await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure());
  t.teardown(() => server.forceShutdown());

  const clock = new ManualClock();
  const warnings = [];
  const env = { clock, random: () => 0.5, log: new Log({ warn: text => warnings.push(text) }) };
  const config = { uri: `127.0.0.1:${port}`, credentials: { type: 'insecure' } };
  const reporter = new LoadReporter(new ServerChannel(config, {}, env), {}, RULES.grpc, env);
  t.teardown(() => reporter.close());
  const load = reporter.store.join('orders', { serviceName: '', metrics: [] });
  const unsentDrops = () => reporter.store.take(() => true)[0]?.totalDroppedRequests ?? 0;
  return { clock, warnings, reporter, load, unsentDrops };
}

t.test('a server with no load reporting service is named in a warning', async t => {
  const { warnings } = await startReporter(t);
  await until(() => warnings.length > 0);
  t.match(warnings[0], /load-report stream .* UNIMPLEMENTED.*lrs_server/);
});

t.test('unreadable responses cause one warning, and lose no count', async t => {
  let streams = 0;
  const { clock, warnings, load, unsentDrops } = await startReporter(t, call => {
    streams++;
    call.write(Buffer.from([0xff]));
  });
  load.dropped('shed');
  await until(() => clock.advance(500) ?? streams >= 3);
  t.match(warnings, [/unreadable response/]);
  t.equal(warnings.length, 1);
  t.equal(unsentDrops(), 1);
});

t.test(
  'counts do not queue in a stream that the server is not reading, and close() gives up on it',
  async t => {
    let asked = false;
    const { clock, reporter, load, unsentDrops } = await startReporter(t, call => {
      call.write(ASK_FOR_ALL, () => (asked = true));
    });
    await until(() => asked);
    const category = 'x'.repeat(1_000_000);
    for (let i = 0; i < 40; i++) {
      load.dropped(category);
      clock.advance(1000);
      await new Promise(setImmediate);
    }
    t.ok(unsentDrops() > 30);

    load.dropped('shed');
    await reporter.close();
    t.equal(clock.pending, 0);
  },
);

t.test('counts that nobody collects are bounded', async t => {
  const { warnings, load, unsentDrops } = await startReporter(t, () => {});
  for (let i = 0; i < 100_010; i++) load.dropped(`category-${i}`);
  t.equal(unsentDrops(), 9);
  t.match(warnings, [/discarded.*100000/]);
});
