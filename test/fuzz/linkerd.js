'use strict';

// Valid Linkerd messages for the fuzzer to spoil, by the name of their type.
const L = require('../support/linkerd/messages');

const ORDERS = 'orders.shop.svc.cluster.local:8080';
const metadata = L.resource('HTTPRoute', 'orders');
const pod = L.endpoint({ port: 80, identity: L.identityOf('orders'), inboundPort: 4143 });
const matches = [
  { path: { regex: '/a/\\d+' }, method: { registered: 'GET' } },
  { path: { prefix: '/b' }, headers: [{ name: 'a', regex: 'b+' }] },
  { queryParams: [{ name: 'q', exact: '1' }] },
];
const edit = { requestHeaderModifier: { add: L.headers({ a: 'b' }), remove: ['c'] } };
const hosts = [{ exact: 'orders' }, { suffix: { reverseLabels: ['local'] } }];
const backends = L.backends({ [ORDERS]: 1, [`b.${ORDERS}`]: 2 });
const backoff = { minBackoff: L.duration(10), maxBackoff: L.duration(100), jitterRatio: 0.5 };
const rules = [
  {
    matches,
    backends,
    filters: [edit],
    timeouts: { request: L.duration(1000) },
    retry: { maxRetries: 2, backoff, conditions: { statusRanges: [{ start: 500, end: 599 }] } },
  },
  { backends, filters: [{ redirect: { host: 'b', status: 301, path: { full: '/c' } } }] },
];
const authorizations = [L.authz({ identities: [L.identityOf('web')], except: ['10.0.0.0/8'] })];

const MESSAGES = {
  'outbound.OutboundPolicy': [
    L.outboundPolicy(ORDERS),
    L.outboundPolicy(ORDERS, {
      routes: [{ metadata, hosts, rules }],
      failureAccrual: { consecutiveFailures: { maxFailures: 3, backoff } },
    }),
    L.outboundPolicy(ORDERS, {
      grpcRoutes: [{ metadata, rules: [{ matches: [{ rpc: { service: 'a.B' } }], backends }] }],
    }),
  ],
  'inbound.Server': [
    L.server({
      authorizations,
      routes: [{ metadata, hosts, authorizations, rules: [{ matches, filters: [edit] }] }],
      rateLimit: { total: { requestsPerSecond: 5 } },
    }),
    L.server({ protocol: 'grpc', authorizations: [L.authz({ suffixes: ['cluster.local'] })] }),
  ],
  'destination.DestinationProfile': [
    L.profile({ endpoint: pod }),
    L.profile({
      dstOverrides: [{ authority: ORDERS, weight: 1 }],
      routes: [
        {
          condition: { all: { matches: [{ not: { path: { regex: '/a.*' } } }] } },
          responseClasses: [{ condition: { status: { min: 500, max: 599 } }, isFailure: true }],
          isRetryable: true,
          timeout: L.duration(1000),
        },
      ],
    }),
  ],
};

module.exports = { MESSAGES, ORDERS };
