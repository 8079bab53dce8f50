'use strict';

const { execFile } = require('node:child_process');
const { readFileSync } = require('node:fs');
const path = require('node:path');
const { promisify } = require('node:util');
const t = require('tap');
const { createAdminHandler } = require('xds-mesh/admin');
const { LinkerdClient } = require('xds-mesh/linkerd');
const yaml = require('yaml');
const { run, start } = require('../cli/command');
const { serve } = require('../support/admin');
const { until } = require('../support/caller');
const L = require('../support/linkerd');
const { ORDERS, follow, startClient } = require('./client-fixture');

const XDS_WORDS = /Listener|node id|ClusterLoadAssignment|RouteConfiguration|xds:\/|ACKED/;
const node = (code, env) =>
  promisify(execFile)(process.execPath, ['-e', code], { cwd: __dirname, env });

t.test('an unusable setting is refused by name', async t => {
  const cases = [
    [{ DESTINATION_SVC_ADDR: '' }, /set LINKERD2_PROXY_DESTINATION_SVC_ADDR/],
    [{ DESTINATION_SVC_ADDR: 'dst' }, /DESTINATION_SVC_ADDR is "dst", which is not host:port/],
    [{ DESTINATION_SVC_ADDR: 'dst.invalid:8086' }, /DESTINATION_SVC_NAME .* not on loopback/],
    [{ DESTINATION_SVC_NAME: 'dst' }, /IDENTITY_TRUST_ANCHORS .* must be set/],
    [{ IDENTITY_TRUST_ANCHORS: '/ca.pem' }, /IDENTITY_TRUST_ANCHORS must be PEM text, not a path/],
    [{ POLICY_SVC_ADDR: '127.0.0.1:1' }, /POLICY_WORKLOAD .* must be set/],
    [{ IDENTITY_SVC_ADDR: '127.0.0.1:1' }, /IDENTITY_LOCAL_NAME .* must be set/],
    [{ DESTINATION_CONTEXT: '{"ns":"$(NS)"}' }, /DESTINATION_CONTEXT holds "\$\(NS\)"/],
    [{ CONTROL_STREAM_LIFETIME: '10' }, /CONTROL_STREAM_LIFETIME is "10", not a whole number/],
    [{ INBOUND_DEFAULT_POLICY: 'allow' }, /INBOUND_DEFAULT_POLICY is "allow", not one of/],
    [{ POLICY_CLUSTER_NETWORKS: '10.0.0.0/33' }, /POLICY_CLUSTER_NETWORKS has "10.0.0.0\/33"/],
  ];
  for (const [variables, message] of cases) {
    const entries = Object.entries({ DESTINATION_SVC_ADDR: '127.0.0.1:1', ...variables });
    const env = Object.fromEntries(entries.map(([k, v]) => [`LINKERD2_PROXY_${k}`, v]));
    t.throws(() => new LinkerdClient({ env }), { stage: 'bootstrap', message });
  }
  const env = { LINKERD2_PROXY_DESTINATION_SVC_ADDR: 'unused' };
  const client = new LinkerdClient({ env, destinationAddress: '[::1]:1', streamLifetime: '0' });
  t.match(client.dump().servers, [{ uri: '[::1]:1', state: 'idle' }], 'an option wins');
  await client.close();
});

t.test('nothing of Linkerd loads unless it is imported', async t => {
  const { stdout } = await node(`
    for (const entry of ['', '/register', '/http', '/admin', '/testing']) require('xds-mesh' + entry);
    const count = () => Object.keys(require.cache).filter(f => /dist.(wire.generated.)?linkerd|peculiar/.test(f)).length;
    const core = require('fs').readFileSync(require.resolve('xds-mesh').replace(/index.js$/, 'core.js'));
    const before = count();
    require('xds-mesh/linkerd');
    console.log(JSON.stringify([before, core.includes('LINKERD2_PROXY'), count() > 0]));`);
  t.same(JSON.parse(stdout), [0, false, true]);
});

t.test('open streams do not keep the process alive', async t => {
  const linkerd = await L.startLinkerd(t);
  linkerd.setEndpoints(ORDERS, [{ port: 1 }]);
  const { stdout } = await node(
    `const { LinkerdClient } = require('xds-mesh/linkerd');
    new LinkerdClient().ready('${ORDERS}').then(({ clusters }) => console.log(clusters.size));`,
    linkerd.env(),
  );
  t.equal(stdout, '1\n');
});

t.test('explain tells discovery, identity and policy failures apart', async t => {
  const denied = { code: 9, details: 'token is stale' };
  const cases = [
    [undefined, /^/, () => undefined],
    ['references', /no such Service/, l => l.destination.refuse(ORDERS, 5, 'not found')],
    ['connection', /destination controller .* unreachable/, l => l.ports.destination.stop()],
    ['policy', /policy controller .* unreachable/, l => l.ports.policy.stop()],
    ['policy', /Cannot use the outbound policy/, l => l.outbound.set(ORDERS, Buffer.from([10, 9]))],
    ['identity', /token is stale/, l => (l.issuer.failure = denied)],
    ['identity', /TLS handshake failed/, () => ({ DESTINATION_SVC_NAME: L.identityOf('other') })],
    [
      'identity',
      /TLS handshake failed/,
      (l, { endpoint }) => {
        const tlsIdentity = { dnsLikeIdentity: { name: L.identityOf('other') } };
        l.setEndpoints(ORDERS, [{ ...endpoint, tlsIdentity }]);
      },
    ],
  ];
  for (const [link, message, spoil] of cases) {
    const linkerd = await L.startLinkerd(t);
    const blue = await linkerd.startBackend('blue');
    linkerd.setEndpoints(ORDERS, [blue]);
    const variables = await spoil(linkerd, blue);
    const env = linkerd.env(variables?.DESTINATION_SVC_NAME && variables);
    const client = new LinkerdClient({ env, logger: { warn() {} } });
    const explanation = await client.explain(`linkerd:///${ORDERS}`);
    await client.close();
    t.equal(explanation.broken?.link, link, explanation.broken?.message);
    if (link) t.match(explanation.broken.message, message);
    t.notMatch(JSON.stringify(explanation), XDS_WORDS);
  }
});

t.test('the commands take Linkerd targets', async t => {
  const linkerd = await L.startLinkerd(t);
  linkerd.setEndpoints(ORDERS, [await linkerd.startBackend('blue')]);
  const [target, env] = [`linkerd:///${ORDERS}`, linkerd.env()];
  const explained = await run(t, ['explain', '--linkerd', `http://${ORDERS}/cart`], { env });
  t.match(explained, { code: 0, stdout: /a handshake proved[^]*No link is broken/ });
  const dumped = await run(t, ['dump', target], { env });
  t.match(dumped, { code: 0, stdout: /Identity web\.shop.* ready until[^]*Backend orders/ });
  t.notMatch(dumped.stdout, XDS_WORDS);
  const unset = await run(t, ['explain', target]);
  t.match(unset, { code: 1, stdout: /Broken at bootstrap: .*DESTINATION_SVC_ADDR/ });
  const watching = start(t, ['watch', target], { env });
  await watching.sees(/target orders.*: ready/);
  linkerd.setEndpoints(ORDERS, [{ port: 7 }]);
  await watching.sees(/\+ endpoint .* 127\.0\.0\.1:7/);
  t.notMatch((await watching.interrupt()).stdout, XDS_WORDS);
});

t.test('the admin handler shows a LinkerdClient, and each kind of fault', async t => {
  const { linkerd, client } = await startClient(t);
  linkerd.issuer.failure = { code: 9, details: 'token is stale' };
  linkerd.setEndpoints(ORDERS, [{ port: 1 }]);
  const seen = follow(t, client);
  await until(() => seen.addresses);
  linkerd.outbound.push(ORDERS, Buffer.from([10, 9]));
  await until(() => JSON.stringify(client.dump()).includes('NACKED'));
  const { url } = await serve(t, createAdminHandler({ client, targets: [`linkerd:///${ORDERS}`] }));
  const get = async page => (await fetch(url + page)).json();
  t.match(await get('/config_dump'), { linkerd: { identity: { state: 'failed' } } });
  const view = await get('/?view');
  t.match(view, { linkerd: true, ready: true, cards: [{ title: ORDERS }] });
  t.match(view.problems, [
    { subject: /^Identity web/, message: /token is stale/ },
    { subject: `OutboundPolicy ${ORDERS}`, message: /last good value is still in use/ },
  ]);
  const dumped = await run(t, ['dump', '--from', url, `linkerd:///${ORDERS}`]);
  t.match(dumped, { code: 1, stdout: /OutboundPolicy orders.* rejected/ });
});

t.test("the manual's pod has usable settings", async t => {
  const page = readFileSync(path.join(__dirname, '../../docs/linkerd.md'), 'utf8');
  const [container] = yaml.parse(/```yaml\n([^]*?)```/.exec(page)[1]).spec.containers;
  const linkerd = await L.startLinkerd(t);
  const values = container.env.map(({ name, value = linkerd.trustAnchors }) => [
    name,
    value.replace(/\$\((POD|NS|NODE_NAME)\)/g, 'shop'),
  ]);
  const client = new LinkerdClient({
    env: Object.fromEntries(values),
    destinationAddress: linkerd.ports.destination.address,
    policyAddress: linkerd.ports.policy.address,
    identityAddress: linkerd.ports.identity.address,
    tokenFile: linkerd.tokenFile,
  });
  t.teardown(() => client.close());
  linkerd.setEndpoints(ORDERS, [await linkerd.startBackend('blue')]);
  t.equal((await client.explain(ORDERS)).broken, undefined);
});
