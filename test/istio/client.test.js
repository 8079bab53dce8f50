'use strict';

const fs = require('node:fs');
const t = require('tap');
const { ClusterType, XdsClient } = require('xds-mesh');
const { IstioClient } = require('xds-mesh/istio');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { secured, startPeer, startWorkload, visit } = require('../support/istio-workload');
const { createPod, spiffeId, startIstiod, tokenOf } = require('../support/istiod');

const AS_WEB = `200 URI:${spiffeId('web')}`;
const CONFIG = 'proxy.istio.io/config';

/** Gives the node that a pod's client sends, and what it warns of. */
async function join(t, istiod, pod, options) {
  const warnings = [];
  const logger = { warn: message => warnings.push(message) };
  const client = new IstioClient({ env: pod.env, logger, ...options });
  const first = istiod.controlPlane.nextRequest(request => request.node);
  client.watch(ClusterType, '*').on('error', () => {});
  const { node, apiType } = await first;
  await until(() => client.dump().istio.identity.state === 'ready');
  await client.close();
  return { node, apiType, warnings };
}

t.test('it tells istiod what the injector and the agent would', async t => {
  const istiod = await startIstiod(t);
  const pod = createPod(t, istiod, {
    labels: {
      'pod-template-hash': '6f7c9d',
      'topology.istio.io/network': 'west',
      'topology.istio.io/locality': 'eu.eu-a.rack',
    },
    annotations: {
      note: 'two\nlines, "quoted" \\ é',
      'kubectl.kubernetes.io/last-applied-configuration': '{"password":"hunter2"}',
      [CONFIG]: 'proxyMetadata:\n  ISTIO_META_IDLE_TIMEOUT: 5s\n  ISTIO_META_TEAM: old',
    },
    env: {
      POD_NAME: 'shop-web-6f7c9d-x2x4z',
      INSTANCE_IP: '2001:DB8:0::5',
      TRUST_DOMAIN: 'acme.test',
      ISTIO_META_TEAM: 'new',
      ISTIO_METAJSON_MORE: '{"EXTRA":{"a":1}}',
    },
  });
  pod.write('resolver', 'nameserver 127.0.0.1\nsearch shop.svc.k8s.test svc.k8s.test\n');
  pod.write(
    'labels',
    `\uFEFF${fs.readFileSync(pod.paths.labels, 'utf8').replace(/\n/g, '\r\n')}\r\n`,
  );
  const { node, apiType, warnings } = await join(t, istiod, pod);
  t.equal(apiType, 'DELTA_GRPC');
  t.equal(node.id, 'sidecar~2001:db8::5~shop-web-6f7c9d-x2x4z.shop~shop.svc.k8s.test');
  t.equal(node.cluster, 'web.shop');
  t.same(Object.values(node.locality), ['eu', 'eu-a', 'rack']);
  const { INSTANCE_IPS, ANNOTATIONS, ...metadata } = node.metadata;
  t.match(INSTANCE_IPS, /^2001:db8::5(,|$)/);
  t.same(Object.keys(ANNOTATIONS).sort(), ['note', CONFIG]);
  t.equal(ANNOTATIONS.note, 'two\nlines, "quoted" \\ é');
  t.strictSame(metadata, {
    CLUSTER_ID: 'Kubernetes',
    EXTRA: { a: 1 },
    IDLE_TIMEOUT: '5s',
    INTERCEPTION_MODE: 'REDIRECT',
    ISTIO_VERSION: '1.32.0',
    LABELS: {
      app: 'web',
      version: 'v1',
      'security.istio.io/tlsMode': 'istio',
      'service.istio.io/canonical-name': 'web',
      'service.istio.io/canonical-revision': 'v1',
      'topology.istio.io/locality': 'eu.eu-a.rack',
      'topology.istio.io/network': 'west',
    },
    MESH_ID: 'acme.test',
    NAME: 'shop-web-6f7c9d-x2x4z',
    NAMESPACE: 'shop',
    NETWORK: 'west',
    OWNER: 'kubernetes://apis/apps/v1/namespaces/shop/deployments/shop-web',
    SERVICE_ACCOUNT: 'web',
    TEAM: 'new',
    WORKLOAD_NAME: 'shop-web',
  });
  t.same(warnings, []);
});

t.test('the workload is named after whatever owns the pod', async t => {
  const istiod = await startIstiod(t);
  const cases = [
    ['db-2', { 'statefulset.kubernetes.io/pod-name': 'db-2' }, 'db'],
    ['sweep-28934560-abcde', { 'job-name': 'sweep-28934560' }, 'sweep'],
    ['agent-abcde', { 'pod-template-generation': '3' }, 'agent'],
    ['bare-pod', {}, 'bare-pod'],
    ['bare-pod', { 'service.istio.io/workload-name': 'chosen' }, 'chosen'],
  ];
  for (const [POD_NAME, labels, workload] of cases) {
    const unnamed = { app: undefined, version: undefined, ...labels };
    const pod = createPod(t, istiod, { labels: unnamed, env: { POD_NAME } });
    const { WORKLOAD_NAME, LABELS } = (await join(t, istiod, pod)).node.metadata;
    const canonical = ['name', 'revision'].map(key => LABELS[`service.istio.io/canonical-${key}`]);
    t.same([WORKLOAD_NAME, ...canonical], [workload, workload, 'latest']);
  }
});

t.test("a ProxyConfig is sent only if it is meant to replace the mesh's", async t => {
  const istiod = await startIstiod(t);
  const sent = async config => {
    const pod = createPod(t, istiod, { annotations: { [CONFIG]: JSON.stringify(config) } });
    return (await join(t, istiod, pod)).node.metadata.PROXY_CONFIG;
  };
  t.equal(await sent({ holdApplicationUntilProxyStarts: true }), undefined);
  const gatewayTopology = { numTrustedProxies: 2 };
  t.match(await sent({ gateway_topology: gatewayTopology }), { gatewayTopology });
});

t.test('a revision is reached by the variables that the agent takes', async t => {
  const [stable, canary, ca] = await Promise.all([1, 2, 3].map(() => startIstiod(t)));
  canary.clusterId = ca.clusterId = 'west';
  canary.present('istiod-canary.istio-system.svc', stable.authority);
  ca.server.setSecureContext(ca.authority.issue({ ip: ['127.0.0.1'] }));
  const pod = createPod(t, stable, {
    annotations: { [CONFIG]: `discoveryAddress: ${canary.address}` },
    env: {
      ISTIOD_SAN: 'istiod-canary.istio-system.svc',
      ISTIO_META_CLUSTER_ID: 'west',
      CA_ADDR: ca.address,
      CA_ROOT_CA: createPod(t, ca).paths.roots,
      CA_HEADER_Tenant: 'blue\n',
    },
  });
  t.equal((await join(t, canary, pod)).node.metadata.CLUSTER_ID, 'west');
  const kinds = [stable, canary, ca].map(({ calls }) => calls.map(({ kind }) => kind));
  t.same(kinds, [[], ['discovery'], ['certificate']]);
  t.equal(ca.calls[0].headers.tenant, 'blue');
});

t.test('a gateway is a router, and needs no tlsMode label', async t => {
  const istiod = await startIstiod(t);
  const pod = createPod(t, istiod, { labels: { 'security.istio.io/tlsMode': undefined } });
  t.match(await join(t, istiod, pod, { nodeType: 'router' }), {
    node: { id: /^router~/ },
    warnings: { length: 0 },
  });
  t.match((await join(t, istiod, pod)).warnings, [
    /lacks the label .* add the label security.istio.io\/tlsMode: istio/,
  ]);
  t.throws(() => new IstioClient({ env: pod.env, nodeType: 'waypoint' }), TypeError);
  const unused = new IstioClient({ env: pod.env, nodeType: 'router' });
  t.type(unused, XdsClient);
  await unused.close();
});

t.test('a variable that would make istiod leave policy out is not passed on', async t => {
  const istiod = await startIstiod(t);
  const pod = createPod(t, istiod, { env: { ISTIO_META_GENERATOR: 'grpc' } });
  const { node, warnings } = await join(t, istiod, pod);
  t.equal(node.metadata.GENERATOR, undefined);
  t.match(warnings, [/ISTIO_META_GENERATOR needs Istio's sidecar, and is ignored/]);
});

t.test('a revision or roots that the pod would go without are warned of', async t => {
  const istiod = await startIstiod(t);
  const cases = [
    [{ labels: { 'istio.io/rev': 'canary' }, env: { PROXY_CONFIG: '' } }, /set discoveryAddress/],
    [{ env: { PROXY_CONFIG_XDS_AGENT: 'true' } }, /caCertificates are not trusted/],
  ];
  for (const [pod, message] of cases) {
    const warnings = [];
    const logger = { warn: warning => warnings.push(warning) };
    // It is never used, and so dials nothing.
    await new IstioClient({ env: createPod(t, istiod, pod).env, logger }).close();
    t.match(warnings, [message]);
  }
});

t.test('a pod that cannot join is told the fix', async t => {
  const istiod = await startIstiod(t);
  const missing = [
    ['token', /istio-token does not exist: mount a projected serviceAccountToken .* istio-ca/],
    ['roots', /root-cert.pem does not exist: mount the ConfigMap istio-ca-root-cert/],
    ['labels', /labels does not exist: mount a downwardAPI volume/],
    ['annotations', /annotations does not exist: mount a downwardAPI volume/],
  ];
  for (const [name, message] of missing) {
    const { env, write } = createPod(t, istiod);
    write(name, undefined);
    t.throws(() => new IstioClient({ env }), { code: 'BOOTSTRAP_MISSING', message });
  }
  const cases = [
    [
      { env: { POD_NAME: undefined, INSTANCE_IP: '' } },
      /metadata.name\. INSTANCE_IP .*status.podIP/,
    ],
    [{ env: { POD_NAMESPACE: undefined } }, /POD_NAMESPACE is not set: .*metadata.namespace/],
    [{ env: { SERVICE_ACCOUNT: undefined } }, /not set: .*spec.serviceAccountName/],
    [{ env: { POD_NAME: 'a~b' } }, /POD_NAME is "a~b", which is no Kubernetes name/],
    [{ env: { INSTANCE_IP: '$(IP)' } }, /INSTANCE_IP is "\$\(IP\)"; set it from/],
    [{ env: { CA_ADDR: 'https://ca' } }, /CA_ADDR is "https:\/\/ca", not a host and port/],
    [{ env: { PROXY_CONFIG: '{"discoveryAddress":' } }, /PROXY_CONFIG has an error at line 1/],
    [{ env: { PROXY_CONFIG: '[]' } }, /PROXY_CONFIG must be a ProxyConfig/],
    [{ env: { CA_HEADER_KEY: 'a\nb' } }, /"CA_HEADER_KEY" has a name or a value that no header/],
    [{ env: { SECRET_TTL: '1d' } }, /SECRET_TTL is "1d", which is not a duration/],
    [{ env: { XDS_ROOT_CA: '/absent' } }, /XDS_ROOT_CA must be SYSTEM or the path of a file/],
    [{ env: { FILE_MOUNTED_CERTS: 'true' } }, /FILE_MOUNTED_CERTS is not supported/],
    [{ annotations: { [CONFIG]: 'discoveryAddress: 5' } }, /discoveryAddress in the annotation/],
    [
      { annotations: { 'sidecar.istio.io/status': '{}' } },
      /also given an Istio sidecar.* add the label sidecar.istio.io\/inject: "false"/,
    ],
    [
      { annotations: { 'ambient.istio.io/redirection': 'enabled' } },
      /add the label istio.io\/dataplane-mode: none/,
    ],
  ];
  for (const [pod, message] of cases) {
    t.throws(() => new IstioClient({ env: createPod(t, istiod, pod).env }), { message });
  }
  t.same(istiod.calls, []);
});

t.test('a refused token gets a message that names the fix, and a good one is taken up', async t => {
  const cases = [
    [tokenOf({ aud: ['api'] }), /is for the audience "api": mount .* the audience istio-ca/],
    [tokenOf({ exp: 1_700_000_000 }), /expired at 2023-11-14.* unless it is mounted with subPath/],
    ['not-a-token', /is not a JWT: mount a projected serviceAccountToken/],
    [tokenOf(), /check that ISTIO_META_CLUSTER_ID, which is "Kubernetes"/, 'east'],
  ];
  for (const [token, fix, clusterId = 'Kubernetes'] of cases) {
    const { istiod, pod, client, clock, warnings, call, identity } = await startWorkload(t, {
      manualClock: true,
    });
    istiod.clusterId = clusterId;
    pod.write('token', token);
    client.watch(ClusterType, '*').on('error', () => {});
    await until(() => warnings.length === 2);
    for (const warning of warnings) t.match(warning, fix);
    t.notOk(warnings.join().includes(token), 'the token is not shown');

    istiod.clusterId = 'Kubernetes';
    pod.write('token', tokenOf());
    clock.advance(2000);
    await until(() => identity().state === 'ready' && istiod.controlPlane.streamCount === 1);
    t.equal(await call(), AS_WEB);
  }
});

t.test('the token goes only to a server with the root and the name of istiod', async t => {
  const impostors = [['other.test'], ['istiod.istio-system.svc', createAuthority()]];
  for (const impostor of impostors) {
    const { istiod, client, warnings } = await startWorkload(t, { manualClock: true });
    istiod.present(...impostor);
    client.watch(ClusterType, '*').on('error', () => {});
    await until(() => warnings.length === 2);
    for (const warning of warnings) t.match(warning, /is unreachable: .*certificate/);
    t.same(istiod.calls, []);
  }
});

t.test('with istiod down it serves and enforces, and afterwards nothing is stale', async t => {
  const { istiod, client, clock, call, listen, tlsOf, cart, warnings } = await startWorkload(t, {
    manualClock: true,
  });
  const { controlPlane } = istiod;
  const unused = await startPeer(t, tlsOf('unused'));
  await controlPlane.push(secured('unused', unused), secured('gone', cart));
  const served = await listen();
  await served.ready();
  t.equal(await call(), AS_WEB);

  istiod.stop();
  await until(() => (clock.advance(500), /is unreachable/.test(warnings.at(-1))));
  t.match(warnings.at(-1), /Check that istiod is running, and its address \(discoveryAddress/);
  t.equal(await call('unused'), AS_WEB, 'even a service that was never called can be');
  t.equal(await visit(served.port, tlsOf('cart')), 200);
  t.equal(await visit(served.port, { ca: istiod.roots }), 'closed');

  const moved = await startPeer(t, tlsOf('cart'));
  await controlPlane.push(secured('cart', moved));
  await controlPlane.remove(secured('gone', cart));
  await istiod.start();
  await until(async () => (clock.advance(500), await call(), moved.callers.length > 0));
  const names = client.dump().servers[0].types.flatMap(({ resources }) => resources);
  t.notOk(names.some(({ name, state }) => name === 'gone' && state === 'ACKED'));
});

t.test("istiod's limit on a connection's age causes no warning and no event", async t => {
  const { istiod, client, clock, call, warnings } = await startWorkload(t, { manualClock: true });
  t.equal(await call(), AS_WEB);
  const events = [];
  client.on('connection', event => events.push(event));
  warnings.length = 0;
  for (const streams of [2, 3]) {
    clock.advance(30 * 60_000);
    await istiod.age();
    t.equal(await call(), AS_WEB);
    await until(() => istiod.callsOf('discovery').length === streams);
    await until(() => client.dump().servers[0].state === 'connected');
  }
  t.same([warnings, events], [[], []]);
});
