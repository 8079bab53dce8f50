'use strict';

// A stock Envoy has none of Istio's metrics, so these are checked against what each request must
// give. The counters of dry runs are Envoy's own, and are compared with the sidecar's.

const { Page } = require('../../../support/prometheus');
const { WEB, object } = require('../objects');
const { until } = require('../rig');

const principal = account => `spiffe://cluster.local/ns/shop/sa/${account}`;
const OUT = {
  reporter: 'source',
  source_canonical_service: 'web',
  source_principal: principal('web'),
};
const IN = {
  reporter: 'destination',
  destination_canonical_service: 'web',
  source_principal: principal('cart'),
  source_workload_namespace: 'shop',
};
const CART = {
  ...OUT,
  destination_service: 'cart.shop.svc.cluster.local',
  destination_canonical_service: 'cart',
  destination_principal: principal('cart'),
};

async function scrape(shop) {
  const url = 'http://{ip}:15020/stats/prometheus';
  return new Page((await shop.call({ from: 'legacy', url })).body);
}

/** Asserts that a request adds `amount` to the series of a metric that have `labels`. */
async function counts(t, shop, request, metric, labels, amount = 1) {
  const before = (await scrape(shop)).sum(metric, labels);
  await shop.call(request);
  let gained;
  const isCounted = async () =>
    (gained = (await scrape(shop)).sum(metric, labels) - before) >= amount;
  await until(metric, isCounted, 2).catch(() => {});
  t.equal(gained, amount, `${request.url} counts in ${metric} ${Object.values(labels).slice(-3)}`);
}

const REQUESTS = 'istio_requests_total';
const CLOSED = 'istio_tcp_connections_closed_total';
const from = 'cart-v1';

module.exports = [
  {
    name: 'under STRICT, the status ports answer in plaintext, and every protocol is counted',
    objects: [object('PeerAuthentication', 'strict', { selector: WEB, mtls: { mode: 'STRICT' } })],
    async run(t, shop) {
      for (const pod of ['web-sidecar', 'web-mesh']) {
        const ready = await shop.call(
          { from: 'legacy', url: 'http://{ip}:15021/healthz/ready' },
          pod,
        );
        t.equal(ready.status, 200, `${pod} is ready`);
      }
      const secured = { ...IN, connection_security_policy: 'mutual_tls' };
      const ok = { response_code: '200', response_flags: '-' };
      const grpc = { request_protocol: 'grpc', grpc_response_status: '5', ...ok };
      const [reply, messages] = [{ code: 5 }, ['a', 'b', 'c']];
      const own = { source_canonical_service: 'web', destination_workload: 'web-mesh' };
      const cases = [
        [{ url: 'http://cart/' }, REQUESTS, { ...CART, ...ok }],
        [{ url: 'http://cart:8081/', via: 'http2' }, REQUESTS, { ...CART, ...ok }],
        [{ url: 'grpc://cart:7070', reply }, REQUESTS, { ...CART, ...grpc }],
        [{ url: 'grpc://cart:7070', messages }, 'istio_request_messages_total', CART, 3],
        [{ url: 'tcp://cart:6379' }, CLOSED, CART],
        [
          { url: 'http://{ip:legacy}:9092/' },
          CLOSED,
          { destination_service_name: 'PassthroughCluster' },
        ],
        [{ from, url: 'http://{pod}:8080/' }, REQUESTS, { ...secured, ...ok }],
        [{ from, url: 'http://{pod}:8081/', via: 'http2' }, REQUESTS, { ...IN, ...ok }],
        [{ from, url: 'grpc://{pod}:7070', reply }, REQUESTS, { ...IN, ...grpc }],
        [{ from, url: 'grpc://{pod}:7070', messages }, 'istio_request_messages_total', IN, 3],
        [{ from, url: 'tcp://{pod}:6379' }, CLOSED, secured],
        [{ url: 'http://{pod}:8080/' }, REQUESTS, { ...own, source_workload: 'web-mesh' }, 2],
      ];
      for (const each of cases) await counts(t, shop, ...each);
    },
  },
  {
    name: 'denials, dry runs and the Telemetry API show in the metrics',
    objects: [
      object('AuthorizationPolicy', 'deny', {
        selector: WEB,
        action: 'DENY',
        rules: [{ to: [{ operation: { ports: ['8080'], paths: ['/admin'] } }] }],
      }),
      object(
        'AuthorizationPolicy',
        'trial',
        { selector: WEB, action: 'DENY', rules: [{ to: [{ operation: { paths: ['/trial'] } }] }] },
        { annotations: { 'istio.io/dry-run': 'true' } },
      ),
      object('Telemetry', 'web', {
        selector: WEB,
        metrics: [
          {
            providers: [{ name: 'prometheus' }],
            overrides: [
              { match: { metric: 'REQUEST_SIZE' }, disabled: true },
              {
                match: { metric: 'REQUEST_COUNT' },
                tagOverrides: {
                  source_cluster: { operation: 'REMOVE' },
                  method: { value: 'request.method' },
                },
              },
            ],
          },
        ],
      }),
    ],
    warnings: [/RBAC (denied|shadow rules would have denied)/],
    async run(t, shop) {
      const sizes = (await scrape(shop)).sum('istio_request_bytes_count');
      const denied = { ...IN, source_cluster: undefined, method: 'GET', response_code: '403' };
      await counts(t, shop, { from, url: 'http://{pod}:8080/admin' }, REQUESTS, denied);
      t.equal((await scrape(shop)).sum('istio_request_bytes_count'), sizes, 'sizes are dropped');
      for (const url of ['http://{pod}:8080/trial', 'tcp://{pod}:6379']) {
        for (const pod of ['web-sidecar', 'web-mesh']) await shop.call({ from, url }, pod);
      }
      const theirs = new Page(await shop.envoy('web-sidecar', '/stats/prometheus?filter=shadow_'));
      const counted = theirs.samples.filter(
        ({ labels, value }) => value > 0 && labels.authz_dry_run_result === 'denied',
      );
      t.equal(counted.length, 2, 'the sidecar counts a dry run of each');
      for (const { name, labels } of counted) {
        const isCounted = async () => (await scrape(shop)).sum(name, labels) > 0;
        await t.resolves(until(name, isCounted, 2), `${name} ${JSON.stringify(labels)}`);
      }
    },
  },
];
