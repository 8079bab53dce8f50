'use strict';

// Pods that are set up wrongly or unusually, and changes that a pod must not miss.

const fs = require('node:fs');
const { WEB, object, podLike } = require('../objects');
const { until } = require('../rig');

const STRICT = object('PeerAuthentication', 'strict', { selector: WEB, mtls: { mode: 'STRICT' } });
const TRAFFIC = 'traffic.sidecar.istio.io';
const ROOT = '/var/run/secrets/istio/root-cert.pem';

/** A copy of web-mesh, changed by `edit`, whose application the phase itself starts. */
function broken(name, edit, options) {
  const [pod] = podLike('web-mesh', name, { annotations: { 'rig/app': 'none' }, ...options });
  edit?.(pod.spec, pod.metadata);
  return pod;
}

function without(volume) {
  return ({ containers: [app] }) => {
    app.volumeMounts = app.volumeMounts.filter(({ name }) => name !== volume);
  };
}

/** Runs a server under `auto` until it has printed each of `messages`. */
async function expectMessages(t, shop, name, ...messages) {
  const pod = shop.rig.pod(name);
  const source = 'http.createServer((_, response) => response.end()).listen(8080)';
  pod.start([process.execPath, '-r', 'xds-mesh/auto', '-e', source]);
  t.teardown(() => pod.stop());
  const hasAll = () => messages.every(message => message.test(pod.log()));
  await until(`the messages of ${name}`, hasAll, 20).catch(() => {});
  for (const message of messages) t.match(pod.log(), message, name);
}

const temporary = object('Service', 'temporary', {
  selector: { app: 'legacy' },
  ports: [{ name: 'http', port: 80, targetPort: 8080 }],
});
const registryOnly = object('Sidecar', 'known', {
  workloadSelector: { labels: { app: 'web' } },
  outboundTrafficPolicy: { mode: 'REGISTRY_ONLY' },
});

module.exports = [
  {
    name: 'a pod that is set up wrongly is told the fix',
    objects: [
      broken('no-token', without('istio-token')),
      broken('no-root', without('istiod-ca-cert')),
      broken('no-info', without('istio-podinfo')),
      broken('no-name', ({ containers: [app] }) => {
        app.env = app.env.filter(({ name }) => name !== 'POD_NAME');
      }),
      broken('no-label', (_, { labels }) => delete labels['security.istio.io/tlsMode']),
      broken('injected', (_, { labels }) => delete labels['sidecar.istio.io/inject']),
      broken('audience', ({ volumes }) => {
        const [source] = volumes.find(({ name }) => name === 'istio-token').projected.sources;
        source.serviceAccountToken.audience = 'billing';
      }),
      broken('cluster', undefined, { env: { ISTIO_META_CLUSTER_ID: 'west' } }),
      broken('account', ({ containers: [app] }) => {
        app.env = app.env.filter(({ name }) => name !== 'SERVICE_ACCOUNT');
        app.env.push({ name: 'SERVICE_ACCOUNT', value: 'cart' });
      }),
    ],
    async run(t, shop) {
      const both = fix =>
        [`certificate authority.*${fix}`, `xDS server.*${fix}`].map(text => new RegExp(text));
      const cases = {
        'no-token': [/cannot start: .*istio-token does not exist: mount a projected/],
        'no-root': [/cannot start: .*mount the ConfigMap istio-ca-root-cert/],
        'no-info': [/cannot start: .*mount a downwardAPI volume/],
        'no-name': [/cannot start: .*POD_NAME is not set/],
        'no-label': [/add the label security.istio.io\/tlsMode: istio/],
        injected: [/cannot start: .*add the label sidecar.istio.io\/inject: "false"/],
        audience: both('is for the audience "billing": mount'),
        cluster: both('ISTIO_META_CLUSTER_ID, which is "west"'),
        account: [/is for ".*\/sa\/web". Check that/, /xDS server.* SERVICE_ACCOUNT are/],
      };
      for (const [name, messages] of Object.entries(cases)) {
        await expectMessages(t, shop, name, ...messages);
      }
    },
  },
  {
    name: "the pod's traffic annotations leave ports and ranges outside",
    objects: [
      podLike('web-mesh', 'web-skips', {
        annotations: {
          [`${TRAFFIC}/excludeInboundPorts`]: '8080',
          [`${TRAFFIC}/excludeOutboundIPRanges`]: '10.244.0.0/24',
        },
      }),
      STRICT,
      registryOnly,
    ],
    async run(t, shop) {
      const arrives = async (request, pod) => (await shop.call(request, pod)).seen.length === 1;
      const inbound = { from: 'legacy', url: 'http://{ip}:8080/' };
      const outbound = { url: 'http://{ip:legacy}:9092/' };
      for (const request of [inbound, outbound]) {
        t.notOk(await arrives(request, 'web-mesh'), `${request.url} is refused without them`);
        t.ok(await arrives(request, 'web-skips'), 'and goes round the mesh with them');
      }
      t.notOk(await arrives({ from: 'legacy', url: 'tcp://{ip}:6379' }, 'web-skips'));
      const { seen } = await shop.call({ url: 'http://cart/' }, 'web-skips');
      t.match(seen[0].headers['x-forwarded-client-cert'], /\/sa\/web$/, 'a Service stays inside');
    },
    warnings: [/has no filter chain for a plaintext connection/],
  },
  {
    name: 'a Service that is deleted while istiod is down is gone once it is back',
    objects: [temporary, registryOnly],
    warnings: [/istiod\.istio-system\.svc:15012/, /temporary/],
    async run(t, shop) {
      const { rig } = shop;
      const request = { url: 'http://cart/', headers: { host: 'temporary' } };
      await shop.compare(t, { ...request, expect: { seen: [{ pod: 'legacy' }] } });
      t.teardown(() => rig.startIstiod());
      await rig.stopIstiod();
      await shop.replace([registryOnly]);
      await rig.startIstiod();
      await shop.settle();
      await shop.compare(t, { ...request, expect: { status: 502, seen: [] } });
    },
  },
  {
    name: 'a changed root in its mount brings a new certificate',
    async run(t, shop) {
      const shown = async () => {
        const request = { from: 'legacy', url: 'tls://{ip}:8080', showsCertificate: true };
        return (await shop.call({ ...request, tls: { ALPNProtocols: ['istio'] } })).certificate;
      };
      const before = await shown();
      const pod = shop.rig.pod('web-mesh');
      fs.appendFileSync(pod.path(ROOT), '\n');
      await until('a new certificate', async () => (await shown()) !== before, 10);
      await shop.compare(t, { url: 'http://cart/', expect: { status: 200 } });
    },
    warnings: [/refused a TLS handshake/],
  },
];
