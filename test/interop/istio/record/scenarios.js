'use strict';

// What is recorded: for each kind of client, its pod and the objects of each phase. The ports are
// unusual ones, since a replay listens on them.

const { object, podLike } = require('../objects');

const PORTS = { http: 18080, grpc: 17070, tcp: 16379, https: 18443 };
const SERVICES = ['orders', 'stock', 'billing'];
const VERSIONS = ['v1', 'v2', 'v3'];
/** A replay puts the coordinates of a key of its own in the place of these. */
const JWK = { kty: 'EC', crv: 'P-256', kid: 'k1', alg: 'ES256' };
const COORDINATES = {
  x: 'axfR8uEsQkf4vOblY6RA8ncDfYEt6zOg9KE5RdiYwpY',
  y: 'T-NC4v4af5uO5-tKfA-eFivOM1drMV7Oy7ZAaDe_UfU',
};

/** The addresses of the backends' pods, which exist only in Kubernetes. */
const BACKENDS = Object.fromEntries(
  [...SERVICES, 'plain']
    .flatMap(app => VERSIONS.map(version => `${app}-${version}`))
    .map((name, i) => [name, `10.244.0.${101 + i}`]),
);

const account = name => ({ apiVersion: 'v1', kind: 'ServiceAccount', metadata: { name } });
const port = (name, number) => ({ name, port: number, targetPort: PORTS[name] });

function backends(app, versions, { labels, zones = {} } = {}) {
  const pods = versions.map(version => {
    const name = `${app}-${version}`;
    const own = {
      app,
      version,
      'istio-locality': `eu.${zones[version] ?? 'eu-a'}`,
      ...(app !== 'plain' && { 'security.istio.io/tlsMode': 'istio' }),
    };
    return podLike('legacy', name, { serviceAccount: app, labels: own })[0];
  });
  const ports = [port('http', 80), port('grpc', 7070), port('tcp', 6379)];
  const clusterIP = `10.96.0.${101 + [...SERVICES, 'plain'].indexOf(app)}`;
  const service = object('Service', app, { clusterIP, selector: { app }, ports }, { labels });
  return [account(app), service, pods];
}

/** The pod whose agent is asked, and its Service. */
function client(annotations, ports) {
  const labels = { app: 'front', 'istio-locality': 'eu.eu-a', 'sidecar.istio.io/inject': 'true' };
  const [pod] = podLike('legacy', 'front', { serviceAccount: 'front', labels, annotations });
  const spec = { clusterIP: '10.96.0.100', selector: { app: 'front' }, ports };
  return [account('front'), object('Service', 'front', spec), pod];
}

const subsets = VERSIONS.map(version => ({ name: version, labels: { version } }));
const rule = (host, trafficPolicy) =>
  object('DestinationRule', host, { host, subsets, trafficPolicy });
const routes = (host, ...http) => object('VirtualService', host, { hosts: [host], http });
const to = (host, subset, weight) => ({ destination: { host, subset }, weight });
const when = (name, exact) => [{ headers: { [name]: { exact } } }];
const selector = { matchLabels: { app: 'front' } };
const policy = (name, action, rules, more) =>
  object('AuthorizationPolicy', name, { selector, action, rules, ...more });
const at = (number, fields) => [{ operation: { ports: [String(number)], ...fields } }];
const STRICT = object('PeerAuthentication', 'front', { selector, mtls: { mode: 'STRICT' } });
const FROM_ORDERS = [{ source: { principals: ['cluster.local/ns/shop/sa/orders'] } }];
const SERVED = ['http', 'grpc', 'tcp'].map(name => port(name, PORTS[name]));
const PROXYLESS = { 'inject.istio.io/templates': 'grpc-agent' };
const ALWAYS = { value: 100 };

const sidecarBase = [backends('orders', ['v1', 'v2']), backends('plain', ['v1'])];
const sidecar = {
  objects: client({}, SERVED),
  phases: {
    default: sidecarBase,
    strict: [
      sidecarBase,
      STRICT,
      policy('allow', 'ALLOW', [{ from: FROM_ORDERS }]),
      policy('deny', 'DENY', [
        { to: at(PORTS.http, { paths: ['/admin*', '/users/{*}/secret'] }) },
        { to: at(PORTS.grpc, { paths: ['/test.Service/Admin'] }) },
      ]),
      object(
        'AuthorizationPolicy',
        'trial',
        { selector, action: 'DENY', rules: [{ to: at(PORTS.http, { paths: ['/trial'] }) }] },
        { annotations: { 'istio.io/dry-run': 'true' } },
      ),
    ],
    tokens: [
      sidecarBase,
      object('RequestAuthentication', 'front', {
        selector,
        jwtRules: [
          {
            issuer: 'https://issuer.example',
            jwks: JSON.stringify({ keys: [{ ...JWK, ...COORDINATES }] }),
            outputClaimToHeaders: [{ header: 'x-user', claim: 'sub' }],
          },
        ],
      }),
      policy('staff', 'ALLOW', [
        { when: [{ key: 'request.auth.claims[group]', values: ['staff'] }] },
      ]),
    ],
    custom: [
      sidecarBase,
      policy('custom', 'CUSTOM', [{ to: at(PORTS.http, { paths: ['/pay'] }) }], {
        provider: { name: 'plain' },
      }),
    ],
    routes: [
      sidecarBase,
      rule('orders'),
      routes(
        'orders',
        { match: when('x-canary', 'yes'), route: [to('orders', 'v2')] },
        {
          match: [{ uri: { prefix: '/api/' } }],
          rewrite: { uri: '/' },
          headers: { request: { set: { 'x-added': '1' } } },
          retries: { attempts: 2, retryOn: '5xx' },
          route: [to('orders', 'v1')],
        },
        {
          match: [{ uri: { prefix: '/fault' } }],
          fault: { abort: { httpStatus: 418, percentage: ALWAYS } },
          route: [to('orders', 'v1')],
        },
        { route: [to('orders', 'v1')] },
      ),
    ],
    'registry-only': [
      backends('orders', ['v2']),
      backends('plain', ['v1']),
      object('Sidecar', 'front', {
        workloadSelector: { labels: { app: 'front' } },
        outboundTrafficPolicy: { mode: 'REGISTRY_ONLY' },
        egress: [{ hosts: ['./orders.shop.svc.cluster.local', './pay.example'] }],
      }),
      object('ServiceEntry', 'pay', {
        hosts: ['pay.example'],
        addresses: ['10.96.0.200'],
        resolution: 'STATIC',
        ports: [{ name: 'http', number: 80, protocol: 'HTTP', targetPort: PORTS.http }],
        endpoints: [{ address: BACKENDS['plain-v1'] }],
      }),
    ],
  },
  meshConfig: {
    extensionProviders: [
      {
        name: 'plain',
        envoyExtAuthzHttp: {
          service: 'plain.shop.svc.cluster.local',
          port: 80,
          includeRequestHeadersInCheck: ['x-reply'],
          timeout: '10s',
        },
      },
    ],
  },
};

const gatewayObjects = client({ 'inject.istio.io/templates': 'gateway' }, [
  port('http', 80),
  port('https', 443),
]);
gatewayObjects.at(-1).spec.containers = [{ name: 'istio-proxy', image: 'auto' }];
const gateway = {
  objects: gatewayObjects,
  phases: {
    default: [
      sidecarBase,
      rule('orders'),
      object('Gateway', 'edge', {
        selector: { app: 'front' },
        servers: [
          { port: { number: 80, name: 'http', protocol: 'HTTP' }, hosts: ['shop.example'] },
          ...['shop', 'admin'].map(name => ({
            port: { number: 443, name, protocol: 'HTTPS' },
            hosts: [`${name}.example`],
            tls: { mode: 'SIMPLE', credentialName: name },
          })),
        ],
      }),
      ...Object.entries({ shop: 'v1', admin: 'v2' }).map(([name, subset]) =>
        object('VirtualService', name, {
          hosts: [`${name}.example`],
          gateways: ['edge'],
          http: [{ route: [{ destination: { host: 'orders', subset, port: { number: 80 } } }] }],
        }),
      ),
    ],
  },
};

const balanced = loadBalancer => app => [backends(app, VERSIONS), rule(app, { loadBalancer })];
const toSubset = (app, version) => routes(app, { route: [to(app, version)] });
const failover = versions => app => [
  backends(app, versions, { zones: { v2: 'eu-b' } }),
  rule(app, { outlierDetection: { consecutive5xxErrors: 5 } }),
];
/** Each is one way to set up a Service, and is applied to all of them. */
const VARIANTS = {
  default: app => backends(app, ['v1']),
  v2: app => [backends(app, VERSIONS), rule(app), toSubset(app, 'v2')],
  'undefined-subset': app => [backends(app, VERSIONS), toSubset(app, 'v2')],
  'bad-regex': app => [
    backends(app, ['v1']),
    routes(app, { match: [{ headers: { user: { regex: '(' } } }], route: [to(app)] }),
  ],
  canary: app => [
    backends(app, VERSIONS),
    rule(app),
    routes(
      app,
      { match: when('user', 'tester'), route: [to(app, 'v3')] },
      { route: [to(app, 'v1', 80), to(app, 'v2', 20)] },
    ),
  ],
  'timeout-and-faults': app => [
    backends(app, ['v1']),
    routes(
      app,
      ...[
        { match: when('hurry', 'yes'), timeout: '0.05s' },
        {
          match: when('fault', 'grpc'),
          fault: { abort: { grpcStatus: 'NOT_FOUND', percentage: ALWAYS } },
        },
        { match: when('fault', 'http'), fault: { abort: { httpStatus: 403, percentage: ALWAYS } } },
        {
          match: when('fault', 'delay'),
          fault: { delay: { fixedDelay: '60s', percentage: ALWAYS } },
        },
        {},
      ].map(each => ({ ...each, route: [to(app)] })),
    ),
  ],
  'round-robin': balanced({ simple: 'ROUND_ROBIN' }),
  'least-request': balanced({ simple: 'LEAST_REQUEST' }),
  'ring-hash': balanced({ consistentHash: { httpHeaderName: 'user' } }),
  maglev: balanced({ consistentHash: { httpHeaderName: 'user', maglev: {} } }),
  'source-hash': balanced({ consistentHash: { useSourceIp: true } }),
  'two-requests': app => [
    backends(app, ['v1']),
    rule(app, { connectionPool: { http: { http2MaxRequests: 2 } } }),
  ],
  // It goes through a subset, since istiod crashes as it builds such a Service's default cluster.
  session: app => [
    backends(app, VERSIONS, { labels: { 'istio.io/persistent-session': 'session' } }),
    object('DestinationRule', app, { host: app, subsets: [{ name: 'all', labels: { app } }] }),
    toSubset(app, 'all'),
  ],
  'two-zones': failover(['v1', 'v2']),
  'far-zone': failover(['v2']),
  'mutual-tls': app => [backends(app, ['v1']), rule(app, { tls: { mode: 'ISTIO_MUTUAL' } })],
};
const grpcClient = {
  istiodEnv: { PILOT_ENABLE_PERSISTENT_SESSION_FILTER: 'true' },
  objects: client(PROXYLESS, SERVED),
  listeners: () =>
    SERVICES.flatMap(app =>
      ['', '.shop', '.shop.svc.cluster.local'].map(domain => `${app}${domain}:7070`),
    ),
  phases: Object.fromEntries(
    Object.entries(VARIANTS).map(([name, of]) => [name, SERVICES.map(of)]),
  ),
};

const grpcServer = {
  objects: client(PROXYLESS, SERVED),
  listeners: ip => [`xds.istio.io/grpc/lds/inbound/${ip}:${PORTS.grpc}`],
  phases: {
    default: [],
    strict: [
      STRICT,
      policy('allow', 'ALLOW', [{ from: FROM_ORDERS }]),
      policy('deny', 'DENY', [{ to: [{ operation: { paths: ['/test.Service/Admin'] } }] }]),
    ],
  },
};

const SCENARIOS = { sidecar, gateway, 'grpc-client': grpcClient, 'grpc-server': grpcServer };

module.exports = { BACKENDS, COORDINATES, PORTS, SCENARIOS };
