'use strict';

// The same configuration and connections go through real Envoy's TCP proxy and through `connect`.
// Envoy ends a connection where we give an error, so only what the application reads is compared.

const { once } = require('node:events');
const net = require('node:net');
const t = require('tap');
const { XdsClient, connect } = require('xds-mesh');
const { refusingAddress } = require('../support/backend');
const { inline, staticCluster } = require('../support/envoy');
const support = require('../support/tcp');
const { LOOPBACK, startEnvoy } = require('./envoy/process');

const { errorOf, mutualTls, serverTls, startGreeters, startTcpBackend, tcpListener } = support;
const skip = !process.env.ENVOY_BIN && 'set ENVOY_BIN to the path of an Envoy binary';
const thresholds = limits => ({ circuit_breakers: { thresholds: [limits] } });

t.setTimeout(120_000);

/** All that a socket reads until it closes. */
async function heard(socket) {
  let text = '';
  await errorOf(socket.on('data', chunk => (text += chunk)));
  return text;
}

/** What each of `count` connections in a row reads, sorted, since round robin may start anywhere. */
const inTurn = count => async open => {
  const answers = [];
  for (let i = 0; i < count; i++) answers.push(await heard(open().end('?')));
  return answers.sort();
};

/** What a second connection reads while a first is open. */
async function besideAnother(open) {
  const first = open();
  await once(first, 'data');
  const answer = await heard(open().end('?'));
  first.destroy();
  return answer;
}

const CASES = {
  'round robin': { to: ['blue', 'green'], use: inTurn(4) },
  'mutual TLS with half-close': { to: ['secure'], cluster: mutualTls(), use: inTurn(1) },
  'another identity': { to: ['secure'], cluster: mutualTls({ name: 'other' }), use: inTurn(1) },
  'an endpoint that is down keeps its share': { to: ['blue', 'down'], use: inTurn(6) },
  max_connect_attempts: {
    to: ['blue', 'down'],
    proxy: { max_connect_attempts: 2 },
    use: inTurn(6),
  },
  'a failed handshake is tried again': {
    to: ['secure', 'blue'],
    cluster: mutualTls(),
    proxy: { max_connect_attempts: 2 },
    use: inTurn(4),
  },
  'outlier detection': {
    to: ['blue', 'down'],
    cluster: { outlier_detection: { consecutive_5xx: 3, max_ejection_percent: 50 } },
    use: inTurn(12),
  },
  max_connections: {
    to: ['blue'],
    cluster: thresholds({ max_connections: 1 }),
    use: besideAnother,
  },
  max_requests: { to: ['blue'], cluster: thresholds({ max_requests: 1 }), use: besideAnother },
  max_pending_requests: {
    to: ['blue'],
    cluster: thresholds({ max_pending_requests: 0 }),
    use: inTurn(1),
  },
  idle_timeout: { to: ['blue'], proxy: { idle_timeout: '0.5s' }, use: open => heard(open()) },
  max_downstream_connection_duration: {
    to: ['blue'],
    proxy: { max_downstream_connection_duration: '0.5s' },
    use: open => heard(open()),
  },
};

t.test('connections fare as they do through Envoy', { skip }, async t => {
  const [blue, green] = await startGreeters(t, 'blue', 'green');
  const secure = await startTcpBackend(t, socket => socket.pipe(socket), serverTls());
  const backends = { blue, green, secure, down: await refusingAddress(t) };
  const cases = Object.entries(CASES).map(([title, each], i) => ({
    ...each,
    title,
    name: `c${i}`,
  }));
  const static_resources = {
    listeners: cases.map(({ name, proxy }) =>
      inline({ ...tcpListener(name, proxy), address: LOOPBACK }),
    ),
    clusters: cases.map(({ name, to, cluster }) =>
      inline(
        staticCluster(
          name,
          to.map(key => backends[key].address),
          cluster,
        ),
      ),
    ),
  };
  const envoy = await startEnvoy({ static_resources });
  t.teardown(envoy.stop);
  const client = new XdsClient({ bootstrap: { static_resources }, logger: { warn() {} } });
  t.teardown(() => client.close());

  for (const { title, name, use } of cases) {
    const expected = await use(() => net.connect(envoy.ports[name], '127.0.0.1'));
    t.strictSame(await use(() => connect(name, { client })), expected, `${title}: ${expected}`);
  }
});
