'use strict';

// The manifests of docs/istio.md, as they are written there.

const fs = require('node:fs');
const YAML = require('yaml');
const { blocksIn } = require('../../../docs/manual');
const { object, podLike } = require('../objects');
const { until } = require('../rig');
const { AS_CART, AS_WEB, everyProtocol } = require('../requests');

const manifestOf = kind =>
  blocksIn('yaml')
    .filter(({ page }) => page === 'docs/istio.md')
    .map(({ text }) => YAML.parse(text))
    .find(each => each.kind === kind);

/** The rig has no controller for Deployments, and no scheduler. */
function podOf({ metadata: { name }, spec: { template } }) {
  const metadata = { ...template.metadata, name };
  const pod = { apiVersion: 'v1', kind: 'Pod', metadata, spec: template.spec };
  pod.spec.nodeName = 'node-a';
  const [, service] = podLike('web-mesh', name);
  service.spec.selector = { app: name };
  return [pod, service];
}

const DEPLOYMENT = manifestOf('Deployment');
const MUTUAL_TLS = manifestOf('List');

const SERVER = `
  const grpc = require('@grpc/grpc-js');
  const { XdsServer, getPeerIdentity } = require('xds-mesh');
  const server = new XdsServer();
  const answer = (call, done) => done(null, JSON.stringify(getPeerIdentity(call)));
  server.register('/test.Service/Call', answer, Buffer.from, String, 'unary');
  server.bindAsync('0.0.0.0:7070', grpc.ServerCredentials.createInsecure(), () => {});`;

/** It calls its target until that answers, prints the answer, and stays if it is told to. */
const CLIENT = `
  const grpc = require('@grpc/grpc-js');
  require('xds-mesh').register();
  const client = new grpc.Client(process.argv[1], grpc.credentials.createInsecure());
  const metadata = new grpc.Metadata({ waitForReady: true });
  const options = { deadline: Date.now() + 30_000 };
  client.makeUnaryRequest('/test.Service/Call', Buffer.from, String, 'hi', metadata, options, (error, answer) => {
    console.log(error?.message ?? answer);
    if (process.argv[2]) setInterval(() => {}, 1000);
    else client.close();
  });`;

const client = (service, ...more) => [
  ...[process.execPath, '-e', CLIENT],
  ...[`xds:///${service}.shop.svc.cluster.local:7070`, ...more],
];

module.exports = [
  {
    name: "the manual's pod joins a STRICT mesh, and passes its probes",
    objects: [podOf(DEPLOYMENT), object('PeerAuthentication', 'all', { mtls: { mode: 'STRICT' } })],
    pods: ['web-sidecar', 'shopfront'],
    requests: [
      ...everyProtocol('cart-v1', '{pod}', AS_CART),
      ...everyProtocol('{pod}', 'cart', AS_WEB, { http: 80 }),
    ],
    async run(t, shop) {
      const { metadata, spec } = DEPLOYMENT.spec.template;
      const [{ readinessProbe, livenessProbe }] = spec.containers;
      const get = ({ port, path }) =>
        shop.call({ from: 'legacy', url: `http://{ip}:${port}${path}` }, 'shopfront');
      for (const { httpGet } of [readinessProbe, livenessProbe]) {
        t.equal((await get(httpGet)).status, 200, httpGet.path);
      }
      const { 'prometheus.io/port': port, 'prometheus.io/path': path } = metadata.annotations;
      t.match((await get({ port, path })).body, /^istio_requests_total\{.*="shopfront"/m);
    },
  },
  {
    name: "proxyless gRPC has mutual TLS by the manual's rules",
    objects: [
      podLike('ads', 'orders', { labels: { app: 'orders' } }),
      podLike('checkout', 'buyer'),
      MUTUAL_TLS,
      object('DestinationRule', 'cart', { ...MUTUAL_TLS.items[0].spec, host: 'cart' }),
    ],
    async run(t, { rig }) {
      const [orders, buyer] = ['orders', 'buyer'].map(name => rig.pod(name));
      for (const pod of [orders, buyer]) {
        const chain = pod.path('/var/lib/istio/data/cert-chain.pem');
        await pod.waitFor('agent', () => fs.existsSync(chain));
      }
      orders.start([process.execPath, '-e', SERVER]);
      t.match(await buyer.exec(client('orders')), '/sa/checkout', 'to a proxyless server');
      t.equal(await buyer.exec(client('cart')), 'ok\n', 'to a PERMISSIVE sidecar');

      const rivals = ['first', 'second'];
      for (const name of rivals) buyer.start(client('cart', 'stay'), { name });
      const isDone = log => log.includes('ok\n') && log.includes('keeps one xDS stream');
      await until('both to answer and warn', () => rivals.every(name => isDone(buyer.log(name))));
      const evictions = buyer.log('agent').match(/overlapping stream/g).length;
      t.ok(evictions < 10, `two clients behind one agent back off (${evictions} evictions)`);
    },
  },
];
