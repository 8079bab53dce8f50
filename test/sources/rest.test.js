'use strict';

const { execFile } = require('node:child_process');
const { once } = require('node:events');
const { createServer } = require('node:http');
const https = require('node:https');
const { promisify } = require('node:util');
const { HttpResponse, http } = require('msw');
const { setupServer } = require('msw/node');
const t = require('tap');
const { ClusterType, EndpointsType, XdsClient } = require('xds-mesh');
const { ManualClock, cluster, endpoints } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');

/** With `random` at a half, the wait between polls. */
const PERIOD_MS = 1500;

function bootstrapFor(ports) {
  const names = ports.map(port => `rest-${port}`);
  const clusters = ports.map((port, i) => ({
    name: names[i],
    load_assignment: { ...endpoints(names[i], [`127.0.0.1:${port}`]), '@type': undefined },
  }));
  const api_config_source = {
    api_type: 'REST',
    cluster_names: names,
    refresh_delay: '1s',
    request_timeout: '5s',
  };
  return JSON.parse(
    JSON.stringify({
      node: { id: 'poller', locality: { sub_zone: 'rack' }, metadata: { team: 'shop' } },
      static_resources: { clusters },
      dynamic_resources: { cds_config: { api_config_source } },
    }),
  );
}

const orders = (seconds = 1) =>
  cluster('orders', {
    connect_timeout: `${seconds}s`,
    eds_cluster_config: { eds_config: { self: {} } },
  });
const sending =
  (version_info, ...resources) =>
  () =>
    HttpResponse.json({ version_info, resources });
const unchanged = () => new HttpResponse(null, { status: 304 });

async function listen(t, handler) {
  const server = createServer(handler);
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close().closeAllConnections());
  return server.address().port;
}

/** msw answers every request, so nothing is sent to these ports. `answers` is keyed by path. */
function startPolling(t, { ports = [18001], ...options } = {}) {
  const answers = { clusters: sending('1', orders()), endpoints: unchanged };
  const polls = { clusters: [], endpoints: [], other: [] };
  const mock = setupServer(
    http.all(/.*/, async ({ request }) => {
      const { pathname, port } = new URL(request.url);
      const kind = /^\/v3\/discovery:(clusters|endpoints)$/.exec(pathname)?.[1] ?? 'other';
      const poll = { port: Number(port), method: request.method, ...(await request.json()) };
      polls[kind].push(poll);
      return (answers[kind] ?? HttpResponse.error)(poll);
    }),
  );
  mock.listen({ onUnhandledRequest: 'error' });
  t.teardown(() => mock.close());
  const clock = new ManualClock();
  const warnings = [];
  const logger = { warn: text => warnings.push(text) };
  const xds = new XdsClient({
    bootstrap: bootstrapFor(ports),
    clock,
    logger,
    random: () => 0.5,
    ...options,
  });
  t.teardown(() => xds.close());
  const watch = xds.watch(ClusterType, 'orders');
  const events = [];
  for (const name of ['update', 'remove', 'error']) watch.on(name, () => events.push(name));
  const rest = () => xds.dump().sources.find(({ kind }) => kind === 'REST');
  const pollers = () => XdsClient.meshOf(xds).provider.sources.open.get(rest().id).source.pollers;
  const resting = () => until(() => pollers().every(({ state }) => state === 'resting'));
  /** Lets one more round of polls begin. */
  const tick = async () => {
    await resting();
    clock.advance(PERIOD_MS);
  };
  return { answers, polls, xds, clock, watch, events, warnings, rest, resting, tick };
}

t.test('polls carry the node and the version, and come a jittered delay apart', async t => {
  const { answers, polls, clock, watch, events, resting, tick } = startPolling(t);
  await once(watch, 'update');
  t.match(polls.clusters, [
    {
      method: 'POST',
      type_url: ClusterType.typeUrl,
      node: {
        id: 'poller',
        locality: { sub_zone: 'rack' },
        metadata: { team: 'shop' },
        user_agent_name: 'xds-mesh',
      },
    },
  ]);
  t.same(polls.clusters[0].resource_names, []);

  answers.clusters = unchanged;
  await resting();
  clock.advance(PERIOD_MS - 1);
  await resting();
  t.equal(polls.clusters.length, 1);
  clock.advance(1);
  await resting();
  t.same(
    polls.clusters.map(poll => poll.version_info),
    [undefined, '1'],
  );
  t.same(events, ['update'], '304 changes nothing');

  const body = { versionInfo: '2', resources: [orders(2)] };
  answers.clusters = () => new HttpResponse(`\ufeff${JSON.stringify(body)}`);
  await tick();
  t.match(await once(watch, 'update'), [{ connectTimeoutMs: 2000 }]);

  answers.clusters = sending('3');
  await tick();
  t.same(await once(watch, 'remove'), ['orders']);
});

const FAILURES = {
  500: [() => new HttpResponse('hush', { status: 500 }), /HTTP status 500/],
  'a redirect': [() => HttpResponse.redirect('http://127.0.0.1:18001/moved', 307), /not followed/],
  'a network error': [() => HttpResponse.error(), /Network error/],
  'bad JSON': [() => new HttpResponse('{"resources": hush'), /not valid JSON/],
  'Latin-1': [
    () => new HttpResponse(Buffer.from('{"version_info": "é"}', 'latin1')),
    /not valid for encoding utf-8/,
  ],
  'an empty body': [() => new HttpResponse(''), /is empty/],
  'an empty object': [() => HttpResponse.json({}), /not a DiscoveryResponse/],
  'a list': [() => HttpResponse.json([]), /must be an object/],
  'the wrong type': [
    () => HttpResponse.json({ version_info: '2', type_url: EndpointsType.typeUrl }),
    /ClusterLoadAssignment/,
  ],
  'too much': [() => new HttpResponse(' '.repeat(5001)), /maxResponseBytes limit of 5000/],
  silence: [() => new Promise(() => {}), /request_timeout of 5 s/, 5000],
};
for (const [title, [answer, problem, waitMs]] of Object.entries(FAILURES)) {
  t.test(`after ${title}, the last good value stays and polling goes on`, async t => {
    const { answers, polls, clock, watch, events, warnings, rest, resting, tick } = startPolling(
      t,
      { maxResponseBytes: 5000 },
    );
    await once(watch, 'update');
    answers.clusters = answer;
    await tick();
    await until(() => polls.clusters.length === 2);
    if (waitMs) {
      clock.advance(waitMs - 1);
      t.same(events, ['update']);
      clock.advance(1);
    }
    t.match(await until(() => rest().error), problem);
    t.equal(polls.clusters.length, 2, 'one request at a time');
    t.same(events, ['update', 'error']);
    t.notMatch(warnings.join(), 'hush', 'a body may hold secrets');
    t.same(polls.other, []);

    answers.clusters = sending('2', orders(2));
    await tick();
    await until(() => events.at(-1) === 'update');
    await resting();
    t.equal(rest().error, undefined);
  });
}

t.test(
  'a resource of the wrong type is rejected in the next poll, and deletes nothing',
  async t => {
    const { answers, polls, watch, events, resting, tick } = startPolling(t);
    await once(watch, 'update');
    answers.clusters = sending('2', endpoints('stray', []));
    await tick();
    await tick();
    await resting();
    t.match(polls.clusters[2], {
      version_info: '1',
      error_detail: { code: 3, message: /ClusterLoadAssignment/ },
    });
    t.notOk(events.includes('remove'));
  },
);

t.test('a new name is asked for at once, with no version that could earn a 304', async t => {
  const { answers, polls, xds, resting, tick } = startPolling(t);
  answers.endpoints = ({ version_info, resource_names }) =>
    version_info === '1'
      ? unchanged()
      : sending('1', ...resource_names.map(name => endpoints(name, [])))();
  await until(() => polls.endpoints.length === 1);
  answers.clusters = sending('2', orders(), { ...orders(), name: 'users' });
  await tick();
  await until(() => polls.endpoints.at(-1).resource_names.includes('users'));
  t.match(await once(xds.watch(EndpointsType, 'users'), 'update'), [{ name: 'users' }]);
  await tick();
  await resting();
  t.equal(polls.endpoints.at(-1).version_info, '1');
});

t.test('polls renew a TTL, which ends once they fail', async t => {
  const { answers, watch, events, tick } = startPolling(t);
  const wrapped = {
    '@type': 'type.googleapis.com/envoy.service.discovery.v3.Resource',
    ttl: '4s',
    resource: orders(),
  };
  answers.clusters = poll => (poll.version_info ? unchanged() : sending('1', wrapped)());
  await once(watch, 'update');
  for (let i = 0; i < 6; i++) await tick();
  t.same(events, ['update']);
  answers.clusters = () => new HttpResponse(null, { status: 503 });
  for (let i = 0; i < 4; i++) await tick();
  t.ok(events.includes('remove'));
});

for (const isUp of [true, false]) {
  t.test(`after a stall, a TTL waits for the poll that is overdue (up: ${isUp})`, async t => {
    const { answers, clock, watch, events, resting, tick } = startPolling(t);
    const type = 'type.googleapis.com/envoy.service.discovery.v3.Resource';
    answers.clusters = sending('1', { '@type': type, ttl: '4s', resource: orders() });
    await once(watch, 'update');
    await resting();
    if (!isUp) answers.clusters = () => new HttpResponse(null, { status: 503 });
    // Time passes, and no timer runs meanwhile.
    clock.now = () => ManualClock.prototype.now.call(clock) + 10_000;
    await tick();
    await resting();
    t.equal(events.includes('remove'), !isUp);
  });
}

t.test('cluster_names take turns, and watchers hear only when all have failed', async t => {
  const { answers, polls, watch, events, resting, tick } = startPolling(t, {
    ports: [18001, 18002],
  });
  const down = new Set([18001]);
  answers.clusters = ({ port }) =>
    down.has(port) ? new HttpResponse(null, { status: 503 }) : sending('1', orders())();
  await once(watch, 'update');
  await tick();
  await resting();
  t.same(events, ['update']);
  down.add(18002);
  await tick();
  await resting();
  t.same(
    polls.clusters.map(({ port }) => port),
    [18001, 18002, 18002, 18002, 18001],
  );
  t.same(events, ['update', 'error']);
});

t.test('a response that is cut short is not applied', async t => {
  const port = await listen(t, (_request, response) => {
    response.write(JSON.stringify({ resources: [orders()] }), () => response.destroy());
  });
  const xds = new XdsClient({ bootstrap: bootstrapFor([port]), logger: { warn() {} } });
  t.teardown(() => xds.close());
  const [error] = await once(xds.watch(ClusterType, 'orders'), 'error');
  t.equal(error.stage, 'connection');
});

t.test('a client that its logger closes polls no more', async t => {
  const logger = { warn: () => void xds.close() };
  const { answers, polls, xds, clock, watch, rest, tick } = startPolling(t, { logger });
  await once(watch, 'update');
  const [poller] = XdsClient.meshOf(xds).provider.sources.open.get(rest().id).source.pollers;
  answers.clusters = () => new HttpResponse(null, { status: 503 });
  await tick();
  await until(() => polls.clusters.length === 2 && poller.state !== 'polling');
  clock.advance(PERIOD_MS);
  t.equal(poller.state, 'closed');
});

t.test('over TLS, the server is verified and is shown the client certificate', async t => {
  const authority = createAuthority();
  const own = authority.issue({ commonName: 'poller' });
  const pollOnce = async (t, identity) => {
    const seen = [];
    const server = https.createServer(
      { ...identity, ca: authority.cert, requestCert: true },
      ({ socket }, response) => {
        seen.push([socket.servername, socket.getPeerCertificate().subject.CN]);
        response.end(JSON.stringify({ resources: [cluster('orders')] }));
      },
    );
    await once(server.listen(0, '127.0.0.1'), 'listening');
    t.teardown(() => server.close().closeAllConnections());
    const bootstrap = bootstrapFor([server.address().port]);
    bootstrap.static_resources.clusters[0].transport_socket = {
      name: 'envoy.transport_sockets.tls',
      typed_config: {
        '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext',
        sni: 'xds.test',
        common_tls_context: {
          tls_certificates: [
            {
              certificate_chain: { inline_string: own.cert },
              private_key: { inline_string: own.key },
            },
          ],
          validation_context: {
            trusted_ca: { inline_string: authority.cert },
            match_typed_subject_alt_names: [{ san_type: 'DNS', matcher: { exact: 'xds.test' } }],
          },
        },
      },
    };
    const xds = new XdsClient({ bootstrap, logger: { warn() {} } });
    t.teardown(() => xds.close());
    const error = await once(xds.watch(ClusterType, 'orders'), 'update').then(
      () => undefined,
      fault => fault,
    );
    return { seen, error };
  };

  t.test('the right server', async t => {
    const { seen, error } = await pollOnce(t, authority.issue({ dns: ['xds.test'] }));
    t.equal(error, undefined);
    t.same(seen[0], ['xds.test', 'poller']);
  });
  const impostors = {
    'another name': authority.issue({ dns: ['other.test'] }),
    'another authority': createAuthority().issue({ dns: ['xds.test'] }),
  };
  for (const [title, identity] of Object.entries(impostors)) {
    t.test(title, async t => {
      const { seen, error } = await pollOnce(t, identity);
      t.match(error, { code: 'SERVER_UNREACHABLE', message: /certificate/ });
      t.same(seen, []);
    });
  }
});

t.test('neither a poll in flight nor the wait for the next keeps the process alive', async t => {
  // Endpoints are never answered, and their timeout is far beyond the test's.
  const port = await listen(t, ({ url }, response) => {
    if (url.endsWith('clusters')) response.end(JSON.stringify({ resources: [orders()] }));
  });
  const bootstrap = bootstrapFor([port]);
  bootstrap.dynamic_resources.cds_config.api_config_source.request_timeout = '3600s';
  const script = `
    const { ClusterType, XdsClient } = require('xds-mesh');
    const watch = new XdsClient().watch(ClusterType, 'orders');
    watch.on('update', ({ name }) => { console.log(name); watch.close(); });`;
  const env = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(bootstrap) };
  const { stdout } = await promisify(execFile)(process.execPath, ['-e', script], {
    env,
    cwd: __dirname,
    timeout: 20_000,
  });
  t.equal(stdout, 'orders\n');
});
