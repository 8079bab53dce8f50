'use strict';

// What happens over time: istiod goes and comes back, and certificates and tokens are replaced.

const { X509Certificate } = require('node:crypto');
const fs = require('node:fs');
const { WEB, object, podLike } = require('../objects');
const { AS_CART, AS_WEB, everyProtocol } = require('../requests');
const { until } = require('../rig');

const STRICT = object('PeerAuthentication', 'strict', { selector: WEB, mtls: { mode: 'STRICT' } });
const deny = path =>
  object('AuthorizationPolicy', 'deny', {
    selector: WEB,
    action: 'DENY',
    rules: [{ to: [{ operation: { ports: ['8080'], paths: [path] } }] }],
  });
const routeTo = version => [
  object('DestinationRule', 'cart', {
    host: 'cart',
    subsets: [{ name: version, labels: { version } }],
  }),
  object('VirtualService', 'cart', {
    hosts: ['cart'],
    http: [{ route: [{ destination: { host: 'cart', subset: version } }] }],
  }),
];

/** The requests that show which path is denied, and which version of cart is called. */
const policyIs = (denied, allowed, version) => [
  { from: 'cart-v1', url: `http://{pod}:8080${denied}`, expect: { status: 403, seen: [] } },
  { from: 'cart-v1', url: `http://{pod}:8080${allowed}`, expect: { status: 200 } },
  { from: 'legacy', url: 'http://{ip}:8080/', expect: { ending: 'closed', seen: [] } },
  { url: 'http://cart/', times: 4, expect: { status: 200, seen: [{ pod: `cart-${version}` }] } },
];
const IN_AND_OUT = [
  ...everyProtocol('cart-v1', '{pod}', AS_CART),
  ...everyProtocol('{pod}', 'cart', AS_WEB, { http: 80 }),
];
const OUTAGE = /istiod\.istio-system\.svc:15012/;
const REFUSALS = [/RBAC denied/, /no filter chain for a plaintext connection/];
const NO_CERTIFICATE = /the caller sent no certificate/;

async function readinessOf(shop, pod) {
  const request = { from: 'legacy', url: 'http://{ip}:15021/healthz/ready' };
  return (await shop.call(request, pod)).status;
}

/** The certificate that a pod shows to a new caller, who has none to show in return. */
async function certificateOf(shop, pod) {
  const request = { from: 'legacy', url: 'tls://{ip}:8080', tls: { ALPNProtocols: ['istio'] } };
  const { certificate } = await shop.call({ ...request, showsCertificate: true }, pod);
  return new X509Certificate(certificate);
}

const NEW_POD = podLike('web-mesh', 'web-new');

module.exports = [
  {
    name: 'while istiod is down, policy holds and a new process lets nobody in',
    objects: [NEW_POD, STRICT, deny('/old'), routeTo('v1')],
    requests: policyIs('/old', '/new', 'v1'),
    warnings: [OUTAGE, ...REFUSALS],
    async run(t, shop) {
      const { rig } = shop;
      t.teardown(() => rig.startIstiod());
      await rig.stopIstiod();
      await shop.replace([NEW_POD, STRICT, deny('/new'), routeTo('v2')]);
      await shop.compareAll(t, [...policyIs('/old', '/new', 'v1'), ...IN_AND_OUT]);
      for (const pod of ['web-sidecar', 'web-mesh']) {
        t.equal(await readinessOf(shop, pod), 200, `${pod} stays ready`);
      }

      await rig.pod('web-new').stop();
      await shop.startApp('web-new', { listens: false });
      t.equal(
        await until('an answer', () => readinessOf(shop, 'web-new'), 10),
        503,
        'web-new is not',
      );
      for (const [from, host] of [
        ['cart-v1', '{pod}'],
        ['legacy', '{ip}'],
      ]) {
        for (const url of [`http://${host}:8080/`, `grpc://${host}:7070`, `tcp://${host}:6379`]) {
          const { seen } = await shop.call({ from, url, timeoutMs: 500 }, 'web-new');
          t.strictSame(seen, [], `web-new lets in nothing from ${from} at ${url}`);
        }
      }
      const { seen } = await shop.call(
        { url: 'http://{ip:legacy}:8080/', timeoutMs: 500 },
        'web-new',
      );
      t.strictSame(seen, [], 'and nothing out');

      await rig.startIstiod();
      await shop.settle();
      await until(
        'web-new to be ready',
        async () => (await readinessOf(shop, 'web-new')) === 200,
        30,
      );
      await shop.compareAll(t, [...policyIs('/new', '/old', 'v2'), ...IN_AND_OUT]);
      await shop.compareAll(t, policyIs('/new', '/old', 'v2'), ['web-sidecar', 'web-new']);
    },
  },
  {
    name: 'a certificate is renewed well before it expires, and no request fails',
    objects: [podLike('web-mesh', 'web-brief', { env: { SECRET_TTL: '8s' } }), STRICT],
    warnings: [NO_CERTIFICATE],
    async run(t, shop) {
      const certificates = [await certificateOf(shop, 'web-brief')];
      const arrivals = new Set();
      const margins = [];
      await until(
        'three renewals',
        async () => {
          // Each of these is a new connection, and so a new handshake.
          for (const request of [
            { from: 'cart-v1', url: 'tcp://{pod}:6379' },
            { url: 'tcp://cart:6379' },
          ]) {
            arrivals.add((await shop.call(request, 'web-brief')).seen.length);
          }
          const [last, next] = [certificates.at(-1), await certificateOf(shop, 'web-brief')];
          if (next.serialNumber === last.serialNumber) return false;
          margins.push(Date.parse(last.validTo) - Date.now());
          return certificates.push(next) > 3;
        },
        40,
      );
      t.strictSame([...arrivals], [1], 'every connection arrived');
      t.ok(Math.min(...margins) > 2000, `they had ${margins.join(', ')} ms left`);
      t.ok(Date.parse(certificates[0].validTo) < Date.now(), 'the first has expired');
      await shop.compareAll(t, IN_AND_OUT, ['web-sidecar', 'web-brief']);
    },
  },
  {
    name: 'a rotated token is used once the old one is no longer valid',
    objects: [
      { apiVersion: 'v1', kind: 'ServiceAccount', metadata: { name: 'brief' } },
      podLike('web-mesh', 'web-token', { serviceAccount: 'brief', env: { SECRET_TTL: '8s' } }),
    ],
    warnings: [OUTAGE, NO_CERTIFICATE, /token/],
    async run(t, shop) {
      const { rig } = shop;
      const pod = rig.pod('web-token');
      const token = () => fs.readFileSync(pod.path('/var/run/secrets/tokens/istio-token'), 'utf8');
      const old = token();
      // A token is tied to one incarnation of its ServiceAccount.
      const account = { apiVersion: 'v1', kind: 'ServiceAccount', metadata: { name: 'brief' } };
      await rig.delete(account);
      await rig.apply(account);
      await pod.refreshVolumes();
      await until('Kubernetes to refuse the old token', async () => {
        const spec = { token: old, audiences: ['istio-ca'] };
        const reviews = '/apis/authentication.k8s.io/v1/tokenreviews';
        return !(await rig.kubernetes.call('POST', reviews, { spec })).status.authenticated;
      });

      const before = await certificateOf(shop, pod.name);
      await rig.stopIstiod();
      await rig.startIstiod();
      await shop.settle();
      const isNew = async () =>
        (await certificateOf(shop, pod.name)).serialNumber !== before.serialNumber;
      await until('a renewal', isNew, 30);
      const { status, seen } = await shop.call({ url: 'http://cart/' }, pod.name);
      t.equal(status, 200);
      t.match(seen[0].headers['x-forwarded-client-cert'], /\/sa\/brief$/);
    },
  },
  {
    name: 'every worker of node:cluster joins the mesh',
    objects: [
      podLike('web-mesh', 'web-workers', { env: { WORKERS: '2' } }),
      STRICT,
      deny('/old'),
      routeTo('v1'),
    ],
    warnings: REFUSALS,
    async run(t, shop) {
      const pods = ['web-sidecar', 'web-workers'];
      const open = new Set();
      await until('both workers to listen', async () => {
        const { pid, waiting } = await shop.appState('web-workers');
        return waiting === 0 && open.add(pid).size === 2;
      });
      await shop.settle();
      const streams = (await shop.rig.debug('syncz')).filter(
        each => each.proxy === 'web-workers.shop',
      );
      t.ok(streams.length >= 2, `the pod has ${streams.length} streams`);
      t.equal(await readinessOf(shop, 'web-workers'), 200, 'the pod is ready');
      // The primary deals out connections in turn, so each worker gets some of a repeated request.
      const repeated = [...IN_AND_OUT, ...policyIs('/old', '/new', 'v1')].map(each => ({
        times: 4,
        ...each,
      }));
      await shop.compareAll(t, repeated, pods);
    },
  },
];
