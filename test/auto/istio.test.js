'use strict';

const { once } = require('node:events');
const http = require('node:http');
const t = require('tap');
const { ControlPlane, service } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { strictInbound, visit } = require('../support/istio-workload');
const { createPod, spiffeId, startIstiod } = require('../support/istiod');
const { freePort, launch, outbound, startServices } = require('../support/pod');

t.jobs = 2;

const TRAFFIC = 'traffic.sidecar.istio.io';
const NETWORK = require.resolve('./fixtures/network');
const node = (t, source, env) =>
  launch(t, [process.execPath, '-r', NETWORK, '-r', 'xds-mesh/auto', '-e', source], { env });
/** It prints a line once each of the ports is open. */
const listening = ports => `
  const open = port => new Promise(done => http.createServer((_, r) => r.end()).listen(port, done));
  Promise.all([${ports}].map(open)).then(() => console.log(true));`;
/** The mesh does not judge a call from 127.0.0.1 to itself, which a sidecar would not see. */
const HOST = '127.0.0.2';
const inPlaintext = port =>
  fetch(`http://${HOST}:${port}/`).then(
    ({ status }) => status,
    () => 'closed',
  );

t.test('a pod with only some of its mounts, or with a sidecar too, does not run', async t => {
  const istiod = await startIstiod(t);
  const lacking = createPod(t, istiod);
  lacking.write('token', undefined);
  const annotated = annotations => createPod(t, istiod, { annotations });
  const cases = [
    [lacking, /istio-token does not exist: mount/],
    [annotated({ 'sidecar.istio.io/status': '{}' }), /sidecar.istio.io\/inject: "false"/],
    [annotated({ [`${TRAFFIC}/excludeInboundPorts`]: 'http' }), /excludeInboundPorts has "http"/],
    [annotated({ [`${TRAFFIC}/excludeOutboundIPRanges`]: '*' }), /Ranges has "\*", which is not/],
  ];
  for (const [{ env }, message] of cases) {
    const run = node(t, 'console.error("ran")', env);
    t.equal(await run.ended, 1);
    t.match(run.stderr, /^xds-mesh\/auto cannot start: .*\n$/);
    t.match(run.stderr, message);
  }
});

t.test('a bootstrap wins over the mounts, as it must behind the agent', async t => {
  const istiod = await startIstiod(t);
  const agent = await ControlPlane.start();
  t.teardown(() => agent.close());
  const { env } = createPod(t, istiod, { annotations: { 'sidecar.istio.io/status': '{}' } });
  const GRPC_XDS_BOOTSTRAP_CONFIG = JSON.stringify(agent.bootstrap());
  node(t, listening([0]), { ...env, GRPC_XDS_BOOTSTRAP_CONFIG });
  await agent.waitForRequest(() => true);
  t.same(istiod.calls, []);
});

t.test('the command asks istiod in a pod that has no bootstrap', async t => {
  const istiod = await startIstiod(t);
  await istiod.controlPlane.push(service('cart', ['127.0.0.1:1']));
  const command = [process.execPath, require.resolve('../../dist/cli/main'), 'dump', 'cart'];
  const run = launch(t, command, { env: createPod(t, istiod).env });
  let stdout = '';
  run.child.stdout.on('data', text => (stdout += text));
  t.equal(await run.ended, 0);
  t.match(stdout, /sidecar~127.0.0.1~web-0.shop[^]*127.0.0.1:1\b/);
});

t.test('the client neither connects unasked nor keeps a process alive', async t => {
  const istiod = await startIstiod(t);
  const { env } = createPod(t, istiod);
  t.equal(await node(t, '0', env).ended, 0);
  t.same(istiod.calls, []);
  await istiod.controlPlane.push(strictInbound());
  const source = `
    const server = http.createServer((_, r) => (r.end(), server.close())).listen(0, () =>
      console.log(server.address().port));`;
  const run = node(t, source, env);
  const caller = { ...istiod.authority.issue({ uri: [spiffeId('cart')] }), ca: istiod.roots };
  t.equal(await visit(await run.line(), { ...caller, host: HOST }), 200);
  t.equal(await run.ended, 0);
});

t.test('a new pod is not ready and lets nobody in until istiod has answered', async t => {
  const istiod = await startIstiod(t);
  await istiod.controlPlane.push(strictInbound(), service('cart', ['127.0.0.1:1']));
  istiod.stop();
  const [port, stats, ready] = [await freePort(), await freePort(), await freePort()];
  const variables = { XDS_MESH_STATUS_PORTS: `${stats},${ready}`, XDS_MESH_WAIT_MS: '100' };
  const run = node(t, listening([port]), createPod(t, istiod, { env: variables }).env);
  await run.line();
  const readiness = () =>
    fetch(`http://127.0.0.1:${ready}/healthz/ready`).then(
      async response => `${response.status} ${await response.text()}`,
      () => 'closed',
    );
  await until(async () => /^503 .*no certificate .* is unreachable/.test(await readiness()));
  t.equal(await inPlaintext(port), 'closed');

  await istiod.start();
  await until(async () => /^200/.test(await readiness()));
  t.equal(await inPlaintext(port), 'closed');
  const caller = { ...istiod.authority.issue({ uri: [spiffeId('cart')] }), ca: istiod.roots };
  t.equal(await visit(port, { ...caller, host: HOST }), 200);

  run.stderr = '';
  istiod.stop();
  await until(() => run.stderr.includes('is unreachable'));
  t.match(await readiness(), /^200/, 'it stays ready once it has been');
});

t.test('the annotations for inbound ports leave a server outside', async t => {
  const istiod = await startIstiod(t);
  await istiod.controlPlane.push(strictInbound());
  for (const name of ['excludeInboundPorts', 'includeInboundPorts']) {
    const ports = [await freePort(), await freePort()];
    const annotations = { [`${TRAFFIC}/${name}`]: `1, ${ports[0]}` };
    await node(t, listening(ports), createPod(t, istiod, { annotations }).env).line();
    const expected = name.startsWith('exclude') ? [200, 'closed'] : ['closed', 200];
    t.same(await Promise.all(ports.map(inPlaintext)), expected, name);
  }
});

t.test('the annotations for outbound ports and ranges go by the address of a name', async t => {
  const istiod = await startIstiod(t);
  const direct = http.createServer((_, response) => response.end('direct'));
  await once(direct.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => direct.close().closeAllConnections());
  const { port } = direct.address();
  // The mesh's `cart` is moved to the port of that server, which a call reaches if it goes round.
  const resources = JSON.stringify(outbound(await startServices(t)));
  await istiod.controlPlane.push(JSON.parse(resources.replace(/(?<=[":_])8080\b/g, port)));
  const cases = [
    [{}, 'cart'],
    [{ excludeOutboundPorts: `${port}` }, 'direct'],
    [{ excludeOutboundIPRanges: '192.0.2.0/28' }, 'direct'],
    [{ excludeOutboundIPRanges: '192.0.2.16/28, 2001:db8::/32' }, 'cart'],
    [{ includeOutboundIPRanges: '192.0.2.0/28' }, 'cart'],
    [{ includeOutboundIPRanges: '192.0.2.16/28' }, 'direct'],
    [{ includeOutboundIPRanges: '', includeOutboundPorts: `${port}` }, 'cart'],
    [{ excludeOutboundIPRanges: '192.0.2.7/32', includeOutboundPorts: `${port}` }, 'direct'],
  ];
  const source = `
    const ask = host => new Promise(done => http.get({ host, port: ${port}, headers: { host: 'cart' } },
      async response => done(String(await response.toArray()).split(' ')[0])));
    Promise.all(['cart', '192.0.2.7'].map(ask)).then(found => console.log(JSON.stringify(found)));`;
  for (const [given, expected] of cases) {
    const entries = Object.entries(given).map(([name, value]) => [`${TRAFFIC}/${name}`, value]);
    const { env } = createPod(t, istiod, { annotations: Object.fromEntries(entries) });
    const run = node(t, source, { ...env, TEST_HOSTS: '{"cart":"192.0.2.7"}' });
    t.same(await run.line(), [expected, expected], JSON.stringify(given));
  }
});

t.test(
  "a call is from loopback only if the pod's own address is all that it can reach",
  async t => {
    const istiod = await startIstiod(t);
    await istiod.controlPlane.push(outbound(await startServices(t)));
    const server = http.createServer(({ socket }, response) => response.end(socket.remoteAddress));
    await once(server.listen(0, '127.0.0.1'), 'listening');
    t.teardown(() => server.close().closeAllConnections());
    const source = `
    const ask = addresses => new Promise(done => http.get({
      host: 'peers', port: ${server.address().port}, localAddress: '127.0.0.9', agent: false,
      lookup: (_, __, found) => found(null, addresses.map(address => ({ address, family: 4 }))),
    }, async response => done(String(await response.toArray()))));
    Promise.all([['192.0.2.1'], ['192.0.2.7', '192.0.2.1']].map(ask))
      .then(sources => console.log(JSON.stringify(sources)));`;
    const annotations = { [`${TRAFFIC}/excludeOutboundIPRanges`]: '192.0.2.0/24' };
    const { env } = createPod(t, istiod, { annotations, env: { INSTANCE_IP: '192.0.2.1' } });
    t.same(await node(t, source, env).line(), ['127.0.0.1', '127.0.0.9']);
  },
);
