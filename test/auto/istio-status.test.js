'use strict';

// The ports of Istio's agent, in a pod whose mesh allows no caller in plaintext. Each pod has two free
// ports in place of 15020 and 15021. The mesh's callers dial 127.0.0.2, since 127.0.0.1 is not judged.

const { once } = require('node:events');
const http = require('node:http');
const https = require('node:https');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { cluster } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { request } = require('../support/gateway');
const { loadRecording } = require('../support/istio-recording');
const { inboundExchange, stats } = require('../support/istio-telemetry');
const { createPod, startIstiod } = require('../support/istiod');
const { freePort, launch, serverTls } = require('../support/pod');
const { Page } = require('../support/prometheus');
const { scratch } = require('../support/scratch');
const sidecar = require('../support/sidecar');

const APP = require.resolve('./fixtures/status-app');
const host = '127.0.0.2';
const closed = () => ({ status: 'closed' });

function configure({ controlPlane }) {
  const transport_socket = sidecar.downstreamTls({ alpn: ['http/1.1'] });
  const filters = [sidecar.manager('in', { filters: [inboundExchange(), stats()] })];
  return controlPlane.push(
    cluster('app', {
      type: 'ORIGINAL_DST',
      lb_policy: 'CLUSTER_PROVIDED',
      eds_cluster_config: undefined,
    }),
    sidecar.inboundListener('virtualInbound', 15006, {
      listener_filters: [sidecar.originalDst(), sidecar.tlsInspector()],
      filter_chains: [{ transport_socket, filters }],
    }),
  );
}

/** `variables(port)` gives more of the pod's, for an application on `port`. */
async function startPod(t, { isConfigured = true, variables, annotations } = {}) {
  const istiod = await startIstiod(t);
  if (isConfigured) await configure(istiod);
  const ports = new Set();
  while (ports.size < 3) ports.add(await freePort());
  const [port, statsPort, readyPort] = ports;
  const { env } = createPod(t, istiod, {
    annotations,
    env: {
      PORT: port,
      XDS_MESH_STATUS_PORTS: `${statsPort},${readyPort}`,
      NODE_OPTIONS: `--require ${JSON.stringify(require.resolve('xds-mesh/auto'))}`,
      ...variables?.(port),
    },
  });
  const get = (to, path, init) => request(to, path, { host, agent: false, ...init }).catch(closed);
  const readiness = () => get(readyPort, '/healthz/ready', { host: '127.0.0.1' });
  const scrape = async () => new Page((await get(statsPort, '/stats/prometheus')).body ?? '');
  return {
    istiod,
    port,
    statsPort,
    readyPort,
    get,
    readiness,
    scrape,
    run: (...args) => launch(t, [process.execPath, APP, ...args], { env }),
    ready: () => until(async () => (await readiness()).status === 200),
    requests: async () => (await scrape()).sum('istio_requests_total'),
    async call(path = '/') {
      const { body } = await get(port, path, { transport: https, ...sidecar.callerTls('cart') });
      return JSON.parse(body);
    },
  };
}

t.test(
  'a pod is not ready, and says why, until it has its configuration, and then stays so',
  async t => {
    const pod = await startPod(t, { isConfigured: false });
    pod.istiod.stop();
    await pod.run().line();
    t.match(await pod.readiness(), { status: 503, body: /certificate/ });
    t.match(
      await pod.get(pod.readyPort, '/healthz/ready', { localAddress: host }),
      { status: 503, body: /^[^\n]*on loopback[^\n]*\n$/ },
      'another pod is not told why',
    );
    await configure(pod.istiod);
    await pod.istiod.start();
    await pod.ready();
    t.equal((await pod.get(pod.statsPort, '/healthz/ready')).status, 200);
    t.equal((await pod.get(pod.port, '/')).status, 'closed', 'the application takes no plaintext');
    pod.istiod.stop();
    await pod.call();
    t.equal((await pod.readiness()).status, 200);
    t.equal((await pod.scrape()).sum('istio_build', { component: 'proxy' }), 1);
    t.equal((await pod.get(pod.readyPort, '/stats/prometheus')).status, 404);
    t.equal((await pod.get(pod.statsPort, '/quitquitquit', { method: 'POST' })).status, 405);
  },
);

t.test("under the agent's bootstrap the ports open too, and wait for the agent", async t => {
  const { bootstrap } = loadRecording('sidecar');
  const file = scratch(t);
  // The agent's sockets are then looked for in this directory, where there are none.
  bootstrap.node.metadata.PROXY_CONFIG.configPath = './';
  const GRPC_XDS_BOOTSTRAP = file('envoy-rev.json', JSON.stringify(bootstrap));
  const pod = await startPod(t, { variables: () => ({ GRPC_XDS_BOOTSTRAP }) });
  await pod.run().line();
  await until(async () => (await pod.readiness()).body?.includes(file('etc/istio/proxy/XDS')));
  t.equal((await pod.readiness()).status, 503);
  t.equal((await pod.get(pod.statsPort, '/stats/prometheus')).status, 200);
});

for (const launcher of ['spawn', 'spawnSync', 'thread']) {
  t.test(`the ports cover an application that is started by ${launcher}`, async t => {
    const pod = await startPod(t);
    const run = pod.run(launcher);
    await run.line();
    await pod.ready();
    await pod.call();
    await until(async () => (await pod.requests()) === 1);
    t.equal(pod.istiod.callsOf('certificate').length, 1, 'the launcher has made no client');
    t.equal(run.stderr, '');
  });
}

t.test(
  'a launcher that has used the mesh leaves the ports to the child that it waits for',
  async t => {
    const pod = await startPod(t);
    await pod.run('spawnSync from the mesh').line();
    await pod.call();
    t.equal(
      (await pod.get(pod.statsPort, '/metrics', { signal: AbortSignal.timeout(9000) })).status,
      200,
    );
    await pod.ready();
  },
);

t.test('a cluster’s workers are summed, and what they counted outlives them', async t => {
  const pod = await startPod(t);
  const run = pod.run('cluster');
  const [first, second] = [await run.line(), await run.line()];
  await pod.ready();
  const answers = [];
  await until(
    async () => answers.push(await pod.call()) && new Set(answers.map(({ pid }) => pid)).size === 2,
  );
  await until(async () => (await pod.requests()) === answers.length);
  t.equal((await pod.scrape()).find('istio_requests_total').length, 1, 'they share a series');
  t.same(
    answers.flatMap(({ messages }) => messages),
    [],
    'no worker has had a message',
  );

  process.kill(first.pid, 'SIGSTOP');
  t.equal(await pod.requests(), answers.length, 'a worker that hangs does not hold up a scrape');
  process.kill(first.pid, 'SIGKILL');
  const isAlive = pid => {
    try {
      return process.kill(pid, 0);
    } catch {
      return false;
    }
  };
  await until(() => !isAlive(first.pid));
  t.equal(await pod.requests(), answers.length);
  t.equal((await pod.readiness()).status, 200);
  t.equal(run.stderr, '', 'nor has the primary');
  process.kill(second.pid, 'SIGKILL');
  await until(async () => (await pod.readiness()).status === 503);
  t.equal(await pod.requests(), answers.length);
});

t.test(
  'a process reports what it has counted as it exits, and the ports keep none alive',
  async t => {
    const pod = await startPod(t);
    const holder = pod.run('idle');
    await holder.line();
    t.match(await pod.readiness(), { status: 503, body: /has not listened or connected/ });
    const app = pod.run();
    await app.line();
    await pod.ready();
    await pod.call('/exit');
    await app.ended;
    t.equal(await pod.requests(), 1);

    const idle = net.connect(pod.statsPort, host).on('error', () => {});
    t.teardown(() => idle.destroy());
    const next = pod.run();
    await next.line();
    await pod.ready();
    holder.child.stdin.end();
    t.equal(await holder.ended, 0, 'it ends with a caller and another process connected');
    await pod.call();
    await until(async () => (await pod.requests()) === 1);
    await pod.ready();
    t.equal(next.stderr, '', 'the one that is left has taken the ports');
  },
);

t.test('an application that neither listens nor connects becomes ready all the same', async t => {
  const pod = await startPod(t);
  const run = pod.run('idle');
  await run.line();
  await t.resolves(pod.ready());
  run.child.stdin.end();
  t.equal(await run.ended, 0, 'the client that the probe has made does not keep it alive');
});

t.test('a port that another program has is named, and is taken once it is free', async t => {
  const pod = await startPod(t);
  const other = http.createServer((_, response) => response.end());
  await once(other.listen(pod.statsPort), 'listening');
  t.teardown(() => void other.close());
  const run = pod.run();
  await until(() => run.stderr);
  t.match(run.stderr, `port ${pod.statsPort} cannot be opened: another program has it`);
  t.ok(await pod.call(), 'the application serves meanwhile');
  other.close().closeAllConnections();
  await pod.ready();
  t.equal(await pod.requests(), 1);
});

t.test('a program that has the port and never answers is named too', async t => {
  const pod = await startPod(t);
  const silent = net.createServer(socket => socket.on('error', () => {}).resume());
  await once(silent.listen(pod.statsPort), 'listening');
  t.teardown(() => void silent.close());
  const run = pod.run();
  t.match(await until(() => run.stderr), 'another program has it, and does not answer');
});

t.test('an application that wants a status port for itself is told how to move them', async t => {
  const variables = port => ({
    XDS_MESH_STATUS_PORTS: `${port},${port === 65535 ? port - 1 : port + 1}`,
  });
  const run = (await startPod(t, { variables })).run();
  t.equal(await run.ended, 1);
  t.match(run.stderr, /one of Istio's status ports.*XDS_MESH_STATUS_PORTS[^]*EADDRINUSE/);
});

t.test(
  'only a process of the same pod can report to the port, and only what makes sense',
  async t => {
    const pod = await startPod(t, { isConfigured: false });
    await pod.run().line();
    async function report(name, localAddress, line = '') {
      const socket = net.connect({ port: pod.statsPort, host: '127.0.0.1', localAddress });
      const head = `CONNECT xds-mesh-status:1 HTTP/1.1\r\nhost: x\r\nxds-mesh-pod: ${name}`;
      socket.on('error', () => {}).write(`${head}\r\n\r\n${line}\n`);
      return (await text(socket)).slice(9, 12);
    }
    t.equal(await report('shop/web-0', host), '');
    t.equal(await report('shop/web-1', '127.0.0.1'), '');
    const counter = { name: 'istio_requests_total', type: 'counter' };
    const nonsense = [
      { increases: 7 },
      { state: {} },
      { state: { rank: 3 } },
      { state: { rank: 2, problem: 7 } },
      { increases: [[counter, [['a="b"', ['1']]]]] },
      { increases: [[counter, [['a="b"', [-1]]]]] },
      { increases: [[counter, [['} 1\nforged{', [1]]]]] },
      { increases: [[{ ...counter, name: 'two words' }, [['a="b"', [1]]]]] },
    ];
    for (const message of nonsense) {
      const line = JSON.stringify(message);
      t.equal(await report('shop/web-0', '127.0.0.1', line), '200', `${line} ends its link`);
    }
    t.equal((await pod.readiness()).status, 503);
    t.same(
      (await pod.scrape()).samples.map(({ name }) => name),
      ['istio_build'],
    );
  },
);

t.test('a caller that offers an upgrade is answered as if it had not', async t => {
  const pod = await startPod(t);
  await pod.run().line();
  const headers = { connection: 'upgrade', upgrade: 'h2c' };
  t.equal((await pod.get(pod.statsPort, '/metrics', { headers })).status, 200);
});

t.test('callers cannot pile up requests, pages or connections', async t => {
  const variables = port => ({
    ISTIO_KUBE_APP_PROBERS: `{"/app-health/app/livez":{"httpGet":{"path":"/hang","port":${port}},"timeoutSeconds":60}}`,
    ISTIO_PROMETHEUS_ANNOTATIONS: JSON.stringify({ port, path: '/large' }),
  });
  const pod = await startPod(t, { variables });
  await pod.run().line();
  function send(requests) {
    const socket = net.connect(pod.statsPort, host).on('error', () => {});
    t.teardown(() => socket.destroy());
    socket.write(
      requests
        .map(
          path =>
            `GET ${path} HTTP/1.1\r\nhost: x\r\nconnection: ${requests.length > 1 ? 'keep-alive' : 'close'}\r\n\r\n`,
        )
        .join(''),
    );
    return socket;
  }
  const pipelined = send(Array(100).fill('/app-health/app/livez')).resume();
  await until(() => pipelined.destroyed);

  const unread = [];
  while (unread.length < 9) {
    unread.push(send(['/metrics']));
    await once(unread.at(-1), 'readable');
  }
  t.ok((await text(unread[0]).catch(() => '')).length < 9_000_000, 'the oldest page is cut off');
  t.ok((await text(unread[8])).length > 9_000_000, 'the newest is whole');

  const idle = Array.from({ length: 200 }, () => send([]).resume());
  await until(() => idle.filter(socket => !socket.destroyed).length <= 128);
  await t.resolves(pod.ready(), 'the kubelet still gets in');
});

t.test('a hasty scrape does not cost another the application’s metrics', async t => {
  const variables = port => ({
    ISTIO_PROMETHEUS_ANNOTATIONS: JSON.stringify({ port, path: '/late' }),
  });
  const pod = await startPod(t, { variables });
  await pod.run().line();
  const headers = { 'x-prometheus-scrape-timeout-seconds': '0.1' };
  const [, page] = await Promise.all([
    pod.get(pod.statsPort, '/metrics', { headers }),
    pod.scrape(),
  ]);
  t.equal(page.sum('late_total'), 1);
});

t.test('the application’s readiness probe passes only once the mesh is ready too', async t => {
  const variables = port => ({
    ISTIO_KUBE_APP_PROBERS: JSON.stringify({ '/app-health/app/readyz': { tcpSocket: { port } } }),
  });
  const pod = await startPod(t, { variables, isConfigured: false });
  await pod.run().line();
  const probe = async () => (await pod.get(pod.statsPort, '/app-health/app/readyz')).status;
  t.equal(await probe(), 503);
  await configure(pod.istiod);
  await pod.ready();
  t.equal(await probe(), 200);
});

async function startOthers(t) {
  const secure = https.createServer({ ...serverTls('app'), requestCert: false }, (_, response) =>
    response.end('tls'),
  );
  await once(secure.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => void secure.close());
  const server = new grpc.Server();
  t.teardown(() => server.forceShutdown());
  const asIs = bytes => bytes;
  const check = (call, reply) =>
    reply(null, Buffer.from([8, call.request.includes('down') ? 2 : 1]));
  server.register('/grpc.health.v1.Health/Check', check, asIs, asIs, 'unary');
  const credentials = grpc.ServerCredentials.createInsecure();
  const rpc = await new Promise(resolve =>
    server.bindAsync('127.0.0.1:0', credentials, (_, port) => resolve(port)),
  );
  return { secure: secure.address().port, rpc, unused: await freePort() };
}

t.test(
  'the kubelet’s probes reach the application past the mesh, and only as they are configured',
  async t => {
    const { secure, rpc, unused } = await startOthers(t);
    const probers = port => ({
      ok: { httpGet: { path: 'up?x=1', port, httpHeaders: [{ name: 'X-Probe', value: 'yes' }] } },
      failing: { httpGet: { path: '/503', port } },
      moved: { httpGet: { path: '/302', port } },
      slow: { httpGet: { path: '/hang', port }, timeoutSeconds: 1 },
      tls: { httpGet: { port: secure, scheme: 'HTTPS' } },
      open: { tcpSocket: { port } },
      shut: { tcpSocket: { port: unused } },
      serving: { grpc: { port: rpc } },
      down: { grpc: { port: rpc, service: 'down' } },
    });
    const pathOf = name => `/app-health/${name}/livez`;
    const variables = port => ({
      ISTIO_KUBE_APP_PROBERS: JSON.stringify(
        Object.fromEntries(
          Object.entries(probers(port)).map(([name, probe]) => [pathOf(name), probe]),
        ),
      ),
    });
    // With no configuration, as in an outage, a liveness probe must still pass.
    const pod = await startPod(t, { variables, isConfigured: false });
    await pod.run().line();
    const names = [...Object.keys(probers()), 'other'];
    const answers = await Promise.all(names.map(name => pod.get(pod.statsPort, pathOf(name))));
    t.same(
      answers.map(({ status }) => status),
      [200, 503, 200, 500, 200, 200, 500, 200, 500, 400],
    );

    const headers = { 'user-agent': 'kube-probe/1.34', 'x-forwarded-client-cert': 'forged' };
    const seen = JSON.parse(
      (await pod.get(pod.statsPort, `${pathOf('ok')}?admin`, { headers })).body,
    );
    t.match(seen, {
      url: /^\/up\?x=1$/,
      headers: { 'x-probe': 'yes', 'user-agent': 'kube-probe/1.34' },
    });
    t.equal(seen.headers['x-forwarded-client-cert'], undefined);
    t.equal(await pod.requests(), 0, 'no probe is counted');
  },
);

t.test(
  'the application’s own metrics follow the mesh’s, which come even if they do not',
  async t => {
    const variables = port => ({
      ISTIO_PROMETHEUS_ANNOTATIONS: JSON.stringify({
        scrape: 'true',
        targets: [{ port: String(port) }, { port: String(port), path: '/500' }],
      }),
    });
    const pod = await startPod(t, { variables });
    const run = pod.run();
    await run.line();
    await pod.call();
    await until(async () => (await pod.requests()) === 1);
    t.equal((await pod.scrape()).sum('orders_total'), 7);
    t.match(
      await until(() => run.stderr),
      /^[^\n]*are left out: it answered with HTTP status 500\n$/,
    );
  },
);

t.test('the pod’s annotation gives histograms their buckets', async t => {
  const buckets = JSON.stringify({ 'istiocustom.istio_request_bytes': [9000, 1] });
  const pod = await startPod(t, {
    annotations: { 'sidecar.istio.io/statsHistogramBuckets': buckets },
  });
  await pod.run().line();
  await pod.call();
  await until(async () => (await pod.requests()) === 1);
  const page = await pod.scrape();
  t.same(
    page.find('istio_request_bytes_bucket').map(({ labels, value }) => `${labels.le}:${value}`),
    ['1:0', '9000:1', '+Inf:1'],
  );
  t.equal(page.find('istio_response_bytes_bucket').length, 20);
});

t.test('an unusable setting stops the process, with a line that names it', async t => {
  const cases = [
    [{ XDS_MESH_STATUS_PORTS: '15020' }, 'XDS_MESH_STATUS_PORTS is "15020"'],
    [
      { ISTIO_KUBE_APP_PROBERS: '{' },
      'ISTIO_KUBE_APP_PROBERS is unusable: it must be a JSON object',
    ],
    [
      { ISTIO_KUBE_APP_PROBERS: '{"/app-health/app/livez":{"httpGet":{"port":"http"}}}' },
      'and not a name',
    ],
    [
      { ISTIO_PROMETHEUS_ANNOTATIONS: '{"port":"2"}', XDS_MESH_STATUS_PORTS: '2,3' },
      'would call itself',
    ],
  ];
  for (const [given, message] of cases) {
    const run = (await startPod(t, { variables: () => given })).run();
    t.equal(await run.ended, 1);
    t.match(run.stderr, message);
  }
});
