'use strict';

const { execFile } = require('node:child_process');
const { once } = require('node:events');
const https = require('node:https');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { XdsClient } = require('xds-mesh');
const { ManualClock } = require('xds-mesh/testing');
const { refusingAddress, startBackend, startSilentListener } = require('../support/backend');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { assigned, endpoint, hdsBootstrap, specifier, startHdsServer } = require('../support/hds');
const { startHttpBackend } = require('../support/http');

const TCP = { tcp_health_check: {} };
/** The first probe is the only one. */
const ONCE = { interval: '100000s', timeout: '100000s' };
const answering = code => (_, res) => res.writeHead(code).end();
const statusesIn = report => report?.endpointsHealth.map(each => each.healthStatus ?? 'UNKNOWN');

async function start(t, ...earlierServers) {
  const hds = await startHdsServer(t);
  const clock = new ManualClock();
  const warnings = [];
  const xds = new XdsClient({
    bootstrap: hdsBootstrap(...earlierServers, hds),
    logger: { warn: message => warnings.push(message) },
    clock,
  });
  t.teardown(() => xds.close());
  /** Waits, while the clock runs. */
  const run = (condition, stepMs = 20) =>
    until(() => clock.advance(stepMs) ?? condition(), condition.toString());
  /** Resolves with a new report that has just these statuses. */
  const reports = (...statuses) => {
    const seen = hds.reports.length;
    return run(() => hds.reports.slice(seen).find(each => `${statusesIn(each)}` === `${statuses}`));
  };
  await run(() => hds.requests.length > 0, 0);
  return { hds, xds, clock, warnings, run, reports };
}

t.test('a stream opens with the node and the protocols that it can check', async t => {
  const { hds } = await start(t);
  t.has(hds.requests[0].node, { id: 'checker', cluster: 'test' });
  t.same(hds.requests[0].capability.healthCheckProtocols, ['HTTP', 'TCP']);
});

t.test('health is reported by cluster and locality, and in the flat list', async t => {
  const { hds, reports, warnings } = await start(t);
  const up = await startHttpBackend(t);
  const down = await startHttpBackend(t, 'down', answering(503));
  const locality_endpoints = [
    { locality: { region: 'eu', zone: 'a' }, endpoints: [endpoint(up)] },
    { locality: { region: 'eu', sub_zone: 'b' }, endpoints: [endpoint(down)] },
  ];
  hds.assign(
    specifier(assigned('web', [], {}, { locality_endpoints }), assigned('db', [down], TCP)),
  );

  const report = await reports('HEALTHY', 'UNHEALTHY', 'HEALTHY');

  const shape = report.clusterEndpointsHealth.map(({ clusterName, localityEndpointsHealth }) => [
    clusterName,
    ...localityEndpointsHealth.map(({ locality, endpointsHealth: [only] }) => [
      locality,
      only.endpoint.address.socketAddress,
      only.healthStatus,
    ]),
  ]);
  const at = ({ port }) => ({ address: '127.0.0.1', portValue: port });
  t.same(shape, [
    [
      'web',
      [{ region: 'eu', zone: 'a' }, at(up), 'HEALTHY'],
      [{ region: 'eu', subZone: 'b' }, at(down), 'UNHEALTHY'],
    ],
    ['db', [{}, at(down), 'HEALTHY']],
  ]);
  t.has(up.requests[0], { url: '/healthz', headers: { host: 'web' } });
  t.same(warnings, []);

  up.handler = answering(500);
  down.handler = undefined;
  await reports('UNHEALTHY', 'HEALTHY', 'HEALTHY');
});

t.test('a check that gets no answer is reported as TIMEOUT', async t => {
  const { hds, reports } = await start(t);
  const silent = await startSilentListener(t);
  hds.assign(specifier(assigned('web', [silent], { timeout: '1s' })));
  t.ok(await reports('UNHEALTHY'), 'until it has passed a check');
  t.ok(await reports('TIMEOUT'));
});

t.test('gRPC checks are run, and a cluster with no checks is UNKNOWN', async t => {
  const { hds, reports } = await start(t);
  const server = new grpc.Server();
  t.teardown(() => server.forceShutdown());
  const serving = (_, reply) => reply(null, Buffer.from([0x08, 1]));
  server.register('/grpc.health.v1.Health/Check', serving, Buffer.from, Buffer.from, 'unary');
  const bind = promisify(server.bindAsync.bind(server));
  const port = await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure());
  const failing = await startBackend(t, 'failing');
  failing.failWith(grpc.status.UNAVAILABLE);
  hds.assign(
    specifier(
      assigned('rpc', [{ port }, failing], { grpc_health_check: {} }),
      assigned('unchecked', [failing], {}, { health_checks: [] }),
    ),
  );
  t.ok(await reports('HEALTHY', 'UNHEALTHY', 'UNKNOWN'));
});

t.test('transport_socket_matches secure the probes, and the certificate is checked', async t => {
  const { hds, reports, run } = await start(t);
  const [authority, stranger] = [createAuthority(), createAuthority()];
  const server = https.createServer(authority.issue({ dns: ['web'] }), answering(200));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close().closeAllConnections());
  const secured = (name, { cert }) => {
    const typed_config = {
      '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext',
      common_tls_context: { validation_context: { trusted_ca: { inline_string: cert } } },
    };
    const match = {
      name: 'tls',
      match: { tls: true },
      transport_socket: { name: 'tls', typed_config },
    };
    return assigned(
      name,
      [server.address()],
      { transport_socket_match_criteria: { tls: true } },
      { transport_socket_matches: [match] },
    );
  };
  const refused = once(server, 'tlsClientError');
  let wasRefused = false;
  void refused.then(() => (wasRefused = true));
  hds.assign(specifier(secured('trusting', authority), secured('wary', stranger)));
  await run(() => wasRefused);
  t.ok(await reports('HEALTHY', 'UNHEALTHY'));
});

t.test('an endpoint that stays keeps its state, and one that goes is left alone', async t => {
  const { hds, reports, run } = await start(t);
  const [stays, goes, comes] = await Promise.all([1, 2, 3].map(() => startHttpBackend(t)));
  hds.assign(specifier(assigned('web', [stays, goes], ONCE)));
  await reports('HEALTHY', 'HEALTHY');

  hds.assign(specifier(assigned('new', [comes], ONCE), assigned('web', [comes, stays], ONCE)));
  await reports('HEALTHY', 'HEALTHY', 'HEALTHY');
  t.equal(stays.requests.length, 1);
  await run(() => goes.sockets.size === 0, 0);

  hds.assign(specifier(assigned('web', [stays], { http_health_check: { path: '/new' } })));
  await run(() => stays.requests.at(-1).url === '/new');
});

t.test('a bad specifier leaves the last good one in use, and the log says why', async t => {
  const { hds, reports, run, warnings } = await start(t);
  const up = await startHttpBackend(t);
  hds.assign(specifier(assigned('web', [up], ONCE)));
  await reports('HEALTHY');
  const many = Array.from({ length: 10_001 }, (_, i) => ({
    port: up.port,
    host: `127.0.${i >> 8}.${i & 255}`,
  }));
  const web = (...rest) => assigned('web', ...rest);
  const unknownSocket = { name: 'a', transport_socket: { name: 'alts' } };

  for (const [bad, why] of [
    [Buffer.from([0xff]), /not a valid protobuf message/],
    [
      specifier(web([{ ...up, host: '\x1b[2J' }])),
      /endpoints\[0\].address.socket_address.address is "[^\p{Cc}]*", not an IP/u,
    ],
    [
      specifier(web([up], { timeout: undefined })),
      /cluster_health_checks\[0\].health_checks\[0\].timeout/,
    ],
    [specifier(web([up]), web([up])), /cluster_health_checks\[1\].cluster_name repeats "web"/],
    [specifier(assigned('', [up])), /cluster_name is required/],
    [
      specifier(web([up], {}, { transport_socket_matches: [unknownSocket] })),
      /transport_socket_matches\[0\]/,
    ],
    [{ interval: '-1s' }, /interval is negative/],
    [specifier(web(many)), /over the limit of 10000/],
  ]) {
    warnings.length = 0;
    hds.assign(bad);
    await run(() => warnings.length > 0);
    t.match(warnings, [/HDS server at 127.* the last good one stays in use/]);
    t.match(warnings[0], why);
    await reports('HEALTHY');
  }
  t.equal(up.requests.length, 1);
});

t.test('a cluster with a setting that we lack is not probed, and the others are', async t => {
  const { hds, reports, run, warnings } = await start(t);
  const [up, other] = [await startHttpBackend(t), await startHttpBackend(t)];
  const typed_config = {
    '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.alts.v3.Alts',
  };
  const alts = { transport_socket_matches: [{ transport_socket: { name: 'alts', typed_config } }] };
  const redis = { http_health_check: undefined, custom_health_check: { name: 'redis' } };
  for (const [lacking, why] of [
    [assigned('web', [up], ONCE, alts), /transport_socket_matches\[0\]/],
    [assigned('web', [up], redis), /custom_health_check/],
  ]) {
    hds.assign(specifier(assigned('web', [up], ONCE)));
    await reports('HEALTHY');
    hds.assign(specifier(lacking, assigned('db', [other], TCP)));
    await run(() => hds.reports.at(-1).clusterEndpointsHealth[0].clusterName === 'db');
    t.equal(hds.reports.at(-1).clusterEndpointsHealth.length, 1);
    t.match(warnings.pop(), why);
    await run(() => up.sockets.size === 0, 0);
  }
});

t.test('a specifier over 4 MiB ends its stream, and the log says why', async t => {
  const { hds, reports, run, warnings } = await start(t);
  hds.assign(specifier());
  await reports();
  hds.assign(Buffer.alloc(4 * 1024 * 1024 + 1));
  await run(() => hds.requests.length === 2);
  t.match(warnings, [/RESOURCE_EXHAUSTED.*4194304/]);
});

t.test("an endpoint's health_check_config redirects its probes, or turns them off", async t => {
  const { hds, reports } = await start(t);
  const degraded = (_, res) => res.writeHead(200, { 'x-envoy-degraded': '1' }).end();
  const [main, side] = [await startHttpBackend(t), await startHttpBackend(t, 'side', degraded)];
  const endpoints = [{ port_value: side.port }, { disable_active_health_check: true }].map(
    health_check_config => ({ ...endpoint(main), health_check_config }),
  );
  hds.assign(specifier(assigned('web', [], {}, { locality_endpoints: [{ endpoints }] })));
  const report = await reports('DEGRADED', 'UNKNOWN');
  t.equal(report.endpointsHealth[0].endpoint.address.socketAddress.portValue, main.port);
  t.equal(main.connections, 0);
});

t.test('a setting that has no effect is reported as skipped', async t => {
  const { hds, run, warnings } = await start(t);
  hds.assign(specifier(assigned('web', [], { event_log_path: '/dev/null' })));
  await run(() => warnings.length > 0);
  t.match(warnings, [/skipped: cluster_health_checks\[0\].health_checks\[0\].event_log_path/]);
});

t.test('probes come from upstream_bind_config', { skip: process.platform !== 'linux' }, async t => {
  const { hds, reports } = await start(t);
  const backend = await startHttpBackend(t);
  const upstream_bind_config = { source_address: { address: '127.0.0.6', port_value: 0 } };
  hds.assign(specifier(assigned('web', [backend], {}, { upstream_bind_config })));
  await reports('HEALTHY');
  t.same(
    [...backend.sockets].map(socket => socket.remoteAddress),
    ['127.0.0.6'],
  );
});

for (const [interval, count] of [
  [undefined, 2],
  ['0s', 2],
  ['0.000000001s', 20],
  ['0.5s', 4],
]) {
  t.test(`an interval of ${interval} gives ${count} reports in two seconds`, async t => {
    const { hds, clock, warnings } = await start(t);
    // The warning shows that it has been read, with the clock still at zero.
    const cluster = assigned('web', [], { event_log_path: '/dev/null' });
    hds.assign({ ...specifier(cluster), interval });
    await until(() => warnings.length > 0);
    for (let sent = 1; sent <= count; sent++) {
      clock.advance(2000 / count - 1);
      t.equal(hds.reports.length, sent - 1);
      clock.advance(1);
      await until(() => hds.reports.length === sent);
    }
  });
}

t.test('many endpoints with a tiny interval are probed at a bounded rate', async t => {
  const { hds, run, warnings, clock } = await start(t);
  const up = await startHttpBackend(t);
  const tiny = { interval: '0.000001s' };
  hds.assign(specifier(...Array.from({ length: 200 }, (_, i) => assigned(`c${i}`, [up], tiny))));
  await run(() => up.requests.length >= 600, 2);
  t.ok(up.requests.length <= 100 + clock.now(), 'one probe a millisecond, after a first burst');
  t.match(warnings, [/asks for over 1000 probes a second/]);
});

t.test('reports do not queue for a server that has stopped reading', async t => {
  const { hds, reports, run, clock } = await start(t);
  const up = await startHttpBackend(t);
  const locality_endpoints = [
    { locality: { zone: 'x'.repeat(100_000) }, endpoints: [endpoint(up)] },
  ];
  hds.assign(specifier(assigned('web', [], {}, { health_checks: [], locality_endpoints })));
  await reports('UNKNOWN');
  hds.calls[0].pause();
  const end = clock.now() + 40_000;
  await run(() => clock.now() >= end, 100);

  hds.calls[0].resume();
  hds.assign(specifier());
  await reports();
  t.ok(hds.reports.length < 200, `${hds.reports.length} of the 400 that were due`);
});

t.test('state outlasts a stream, and streams are retried with backoff', async t => {
  const { hds, reports, run, clock } = await start(t);
  const up = await startHttpBackend(t);
  const wanted = specifier(assigned('web', [up], ONCE));
  hds.assign(wanted);
  await reports('HEALTHY');

  const gaps = [];
  for (let streams = 2; streams <= 5; streams++) {
    const endedAt = clock.now();
    hds.calls.at(-1).end();
    await run(() => hds.requests.length === streams);
    gaps.push(clock.now() - endedAt);
  }
  t.ok(
    gaps.every((gap, i) => gap >= 400 * 2 ** i),
    `${gaps}`,
  );

  const seen = hds.reports.length;
  hds.assign(wanted);
  await reports('HEALTHY');
  t.same(statusesIn(hds.reports[seen]), ['HEALTHY']);
  t.equal(up.requests.length, 1);
});

t.test('probing stops once the server has been gone for five minutes', async t => {
  const { hds, reports, run, clock } = await start(t);
  const up = await startHttpBackend(t);
  hds.assign(specifier(assigned('web', [up], ONCE)));
  await reports('HEALTHY');
  hds.calls[0].end();
  await run(() => hds.requests.length === 2);
  t.equal(up.sockets.size, 1);
  clock.advance(300_000);
  await until(() => up.sockets.size === 0);
});

t.test('a server that cannot be reached is named, and the next is tried', async t => {
  const gone = await refusingAddress(t);
  const { warnings } = await start(t, gone);
  t.match(warnings, [`HDS server at ${gone.address} cannot be reached`]);
});

t.test('close() ends the stream, the probes and every timer', async t => {
  const { hds, xds, reports, clock } = await start(t);
  const up = await startHttpBackend(t);
  hds.assign(specifier(assigned('web', [up])));
  await reports('HEALTHY');
  await xds.close();
  await until(() => hds.calls[0].cancelled && up.sockets.size === 0);
  t.equal(clock.pending, 0);
});

t.test('neither the stream nor its probes keep a process alive', async t => {
  /** It lives until its stdin closes. */
  const spawn = server => {
    const bootstrap = JSON.stringify(hdsBootstrap(server));
    const script = `new (require('xds-mesh').XdsClient)({ bootstrap: ${bootstrap} }); process.stdin.resume()`;
    const options = { cwd: __dirname, env: { ...process.env, NODE_OPTIONS: '' }, timeout: 25_000 };
    return promisify(execFile)(process.execPath, ['-e', script], options);
  };
  const hds = await startHdsServer(t);
  const silent = await startSilentListener(t);
  const working = spawn(hds);
  await until(() => hds.requests.length > 0);
  const kinds = [
    {},
    { grpc_health_check: {} },
    { tcp_health_check: { receive: [{ text: '00' }] } },
  ];
  hds.assign(
    specifier(...kinds.map((kind, i) => assigned(`c${i}`, [silent], { ...kind, ...ONCE }))),
  );
  await until(() => silent.connections === 3 && hds.reports.length > 0);
  working.child.stdin.end();
  await t.resolves(working);

  const stalled = spawn(silent);
  await until(() => silent.connections === 4);
  stalled.child.stdin.end();
  await t.resolves(stalled);
});
