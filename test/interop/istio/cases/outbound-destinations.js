'use strict';

const { WEB, object } = require('../objects');
const { AS_WEB } = require('../requests');
const { until } = require('../rig');

const PORTS = [
  { name: 'http', port: 80, targetPort: 8080 },
  { name: 'grpc', port: 7070 },
  { name: 'tcp', port: 6379 },
];
const EJECTS = { consecutive5xxErrors: 1, baseEjectionTime: '60s', maxEjectionPercent: 100 };
const CANNOT_CONNECT = /retried and the latest reset reason: remote connection failure$/;
/** istiod can panic when it gives out addresses to many ServiceEntries at once. */
const NO_ADDRESS = { labels: { 'networking.istio.io/enable-autoallocate-ip': 'false' } };
const OVERFLOW = /reset reason: overflow$/;

/** A Service of `app`'s pods, with a DestinationRule if it has a policy. */
const service = (name, app, trafficPolicy, ports = PORTS) => [
  object('Service', name, { selector: { app }, ports }),
  ...(trafficPolicy ? [object('DestinationRule', name, { host: name, trafficPolicy })] : []),
];

const entry = (host, resolution, { port = 80, targetPort, protocol = 'HTTP', ...spec } = {}) =>
  object(
    'ServiceEntry',
    host.replace('*', 'any'),
    {
      hosts: [host],
      resolution,
      ports: [{ name: 'main', number: port, targetPort, protocol }],
      ...spec,
    },
    NO_ADDRESS,
  );

const rule = (host, trafficPolicy) => object('DestinationRule', host, { host, trafficPolicy });

/** A host whose three endpoints are told apart by their ports, each with its own `settings`. */
const threePorts = (shop, host, policy, settings = []) => [
  entry(host, 'STATIC', {
    endpoints: [8080, 9090, 9092].map((main, i) => ({
      address: shop.rig.pod('legacy').ip,
      ports: { main },
      ...settings[i],
    })),
  }),
  rule(host, policy),
];

const atLegacy = (...hosts) => Object.fromEntries(hosts.map(host => [host, 'legacy']));
const portsOf = answers => [...new Set(answers.map(({ seen }) => seen[0].port))].sort().join();
const spread = (host, times, ports) => ({
  url: `http://${host}/`,
  times,
  tally: answers => portsOf(answers) === ports,
  expect: { status: 200 },
});
const reaches = (url, port, more) => ({
  url,
  expect: { seen: [{ pod: 'legacy', port }] },
  ...more,
});
const overMutualTls = [{ headers: { 'x-forwarded-client-cert': AS_WEB } }];

/** What each kind of client gets from a Service that takes nothing. */
const failures = (host, text) => [
  ...['fetch', 'http', 'http2'].map(via => ({
    url: `http://${host}/`,
    via,
    expect: { status: 503, body: text, seen: [] },
  })),
  { url: `grpc://${host}:7070`, expect: { code: 14, details: text, seen: [] } },
  { url: `tcp://${host}:6379`, expect: { ending: 'closed', seen: [] } },
];

const blocked = (url, more) => ({ url, expect: { status: 502, seen: [] }, ...more });
const cutOff = (url, more) => ({ url, expect: { ending: 'closed', seen: [] }, ...more });

module.exports = [
  {
    name: 'a Service that is empty, down or not who it should be gives the same failures',
    objects: [
      ...service('empty', 'nobody'),
      ...service(
        'down',
        'legacy',
        undefined,
        PORTS.map(port => ({ ...port, targetPort: 1 })),
      ),
      ...service('impostor', 'cart', {
        tls: { mode: 'ISTIO_MUTUAL', subjectAltNames: ['spiffe://cluster.local/ns/shop/sa/ads'] },
      }),
    ],
    requests: [
      ...failures('empty', 'no healthy upstream'),
      ...failures('down', CANNOT_CONNECT),
      ...failures('impostor', CANNOT_CONNECT),
    ],
  },
  {
    name: "a DestinationRule's load balancer picks the same endpoints",
    names: atLegacy(
      ...'turns random header query cookie source near far out codes'
        .split(' ')
        .map(name => `${name}.example`),
    ),
    objects: shop => {
      const localities = ['us/us-a', 'eu/eu-a', 'ap/ap-a'].map(locality => ({ locality }));
      const hashing = consistentHash => ({ loadBalancer: { consistentHash } });
      const inTurn = { loadBalancer: { simple: 'ROUND_ROBIN' } };
      const byPlace = localityLbSetting => ({
        outlierDetection: EJECTS,
        loadBalancer: { localityLbSetting },
      });
      return [
        ['turns', { loadBalancer: { simple: 'ROUND_ROBIN', warmup: { duration: '1s' } } }],
        ['random', { loadBalancer: { simple: 'RANDOM' } }],
        ['header', hashing({ httpHeaderName: 'x-user' })],
        ['query', hashing({ httpQueryParameterName: 'user', maglev: { tableSize: 101 } })],
        ['cookie', hashing({ httpCookie: { name: 'user', ttl: '60s' } })],
        ['source', hashing({ useSourceIp: true })],
        ['near', byPlace({ failover: [{ from: 'eu', to: 'ap' }] }), localities],
        ['far', byPlace({ distribute: [{ from: 'eu/*', to: { 'us/*': 100 } }] }), localities],
        ['out', { ...inTurn, outlierDetection: EJECTS }],
        [
          'codes',
          { ...inTurn, outlierDetection: { ...EJECTS, outlierDetectionHttpErrorCodes: [429] } },
        ],
      ].flatMap(([name, ...rest]) => threePorts(shop, `${name}.example`, ...rest));
    },
    requests: [
      spread('turns.example', 40, '8080,9090,9092'),
      spread('random.example', 40, '8080,9090,9092'),
      ...['ann', 'bob', 'cat'].flatMap(user => [
        { url: 'http://header.example/', headers: { 'x-user': user }, expect: { status: 200 } },
        { url: `http://query.example/?user=${user}`, expect: { status: 200 } },
        {
          url: 'http://cookie.example/',
          headers: { cookie: `user=${user}` },
          expect: { status: 200 },
        },
      ]),
      { ...spread('source.example', 6), tally: answers => !portsOf(answers).includes(',') },
      spread('near.example', 6, '9090'),
      spread('far.example', 6, '8080'),
    ],
    async run(t, shop) {
      for (const [name, status] of Object.entries({ out: 500, codes: 429 })) {
        const url = `http://${name}.example/`;
        // Envoy applies an ejection up to a second late.
        for (const pod of ['web-sidecar', 'web-mesh']) {
          await until(
            'ejections',
            async () => (await shop.call({ url, reply: { status } }, pod)).status === 503,
          );
        }
        await shop.compare(t, { url, expect: { status: 503, body: 'no healthy upstream' } });
      }
    },
  },
  {
    name: "a DestinationRule's connection pool and TLS mode apply",
    objects: [
      ...service('narrow', 'legacy', {
        connectionPool: {
          tcp: { maxConnections: 1, connectTimeout: '1s', tcpKeepalive: { time: '60s' } },
          http: { http1MaxPendingRequests: 1, maxRequestsPerConnection: 5, idleTimeout: '5s' },
        },
        retryBudget: { percent: 10, minRetryConcurrency: 1, budgetInterval: '1s' },
      }),
      ...service(
        'upgraded',
        'legacy',
        { connectionPool: { http: { h2UpgradePolicy: 'UPGRADE' } } },
        [{ name: 'http', port: 80, targetPort: 8081 }],
      ),
      ...service('same', 'legacy', { connectionPool: { http: { useClientProtocol: true } } }, [
        PORTS[0],
        { name: 'http-two', port: 8081 },
      ]),
      ...service('bare', 'cart', { tls: { mode: 'DISABLE' } }),
      ...service('mutual', 'cart', { tls: { mode: 'ISTIO_MUTUAL' } }),
      ...service('proxied', 'legacy', { proxyProtocol: { version: 'V1' } }, [PORTS[2]]),
    ],
    requests: [
      { url: 'http://upgraded/', expect: { seen: [{ httpVersion: '2.0' }] } },
      { url: 'http://same/', expect: { seen: [{ httpVersion: '1.1' }] } },
      { url: 'http://same:8081/', via: 'http2', expect: { seen: [{ httpVersion: '2.0' }] } },
      {
        url: 'http://bare/',
        expect: { seen: [{ headers: { 'x-forwarded-client-cert': undefined } }] },
      },
      { url: 'http://mutual/', expect: { seen: overMutualTls } },
      { url: 'grpc://mutual:7070', expect: { seen: overMutualTls } },
      // The header's ports are chance, so the two answers cannot be compared.
      { url: 'tcp://proxied:6379', tally: () => true, expect: { body: /^PROXY TCP4 10\.244\./ } },
    ],
    async run(t, shop) {
      for (const pod of ['web-sidecar', 'web-mesh']) {
        await shop.call({ url: 'http://narrow/' }, pod);
        const request = { url: 'http://narrow/', reply: { delayMs: 700 } };
        const answers = await Promise.all([1, 2, 3, 4].map(() => shop.call(request, pod)));
        const refused = answers.filter(({ status }) => status === 503);
        t.equal(refused.length, 2, `${pod} serves one request and queues another`);
        t.match(refused[0], { body: OVERFLOW, headers: { 'x-envoy-overloaded': 'true' } });
      }
    },
  },
  {
    name: 'a ServiceEntry of each resolution leads to the same endpoint',
    names: atLegacy(
      ...'none moved dns rr a.wild vm trusting doubting'.split(' ').map(name => `${name}.example`),
    ),
    objects: shop => [
      entry('none.example', 'NONE', { port: 9092 }),
      entry('moved.example', 'NONE', { targetPort: 9092 }),
      entry('dns.example', 'DNS', { targetPort: 9090 }),
      entry('rr.example', 'DNS_ROUND_ROBIN', { targetPort: 8080 }),
      entry('*.wild.example', 'NONE', { port: 8080 }),
      entry('db.example', 'STATIC', {
        port: 5432,
        targetPort: 9093,
        protocol: 'TCP',
        addresses: ['10.96.9.9'],
        endpoints: [{ address: shop.rig.pod('legacy').ip }],
      }),
      entry('vm.example', 'STATIC', {
        location: 'MESH_INTERNAL',
        workloadSelector: { labels: { app: 'vm' } },
      }),
      object('WorkloadEntry', 'vm', {
        address: shop.rig.pod('legacy').ip,
        labels: { app: 'vm' },
        ports: { main: 9092 },
      }),
      entry('trusting.example', 'DNS', { targetPort: 8443 }),
      rule('trusting.example', { tls: { mode: 'SIMPLE', insecureSkipVerify: true } }),
      entry('doubting.example', 'DNS', { targetPort: 8443 }),
      rule('doubting.example', { tls: { mode: 'SIMPLE' } }),
    ],
    requests: [
      reaches('http://none.example:9092/', 9092),
      reaches('http://moved.example/', 9092),
      reaches('http://dns.example/', 9090, { via: 'fetch' }),
      reaches('http://rr.example/', 8080, { via: 'http2' }),
      reaches('http://a.wild.example:8080/', 8080),
      reaches('tcp://db.example:5432', 9093),
      reaches('tcp://10.96.9.9:5432', 9093),
      reaches('http://vm.example/', 9092),
      { url: 'http://trusting.example/', expect: { seen: [{ encrypted: true }] } },
      { url: 'http://doubting.example/', expect: { status: 503, body: CANNOT_CONNECT, seen: [] } },
    ],
  },
  {
    name: 'a host that the mesh does not know is passed through',
    names: atLegacy('outside.example'),
    requests: [
      {
        url: 'http://outside.example:8080/',
        via: 'fetch',
        expect: { headers: { server: 'envoy' } },
      },
      reaches('http://{ip:legacy}:8081/', 8081, { via: 'http2' }),
      reaches('grpc://outside.example:7070', 7070),
      reaches('http://outside.example:9092/', 9092),
      reaches('https://outside.example:8443/', 8443),
      reaches('tcp://{ip:legacy}:9093', 9093),
      {
        url: 'http://outside.example/',
        expect: { status: 503, body: /remote connection failure$/ },
      },
      cutOff('tcp://{ip:legacy}:1'),
      { url: 'http://nowhere.example/', expect: { ending: 'not found' } },
    ],
  },
  {
    name: 'headless and ExternalName Services, and ports of no named protocol, are reached alike',
    names: atLegacy('outside.example'),
    objects: [
      object('Service', 'pods', {
        clusterIP: 'None',
        selector: { app: 'cart' },
        ports: [
          { name: 'http', port: 9092 },
          { name: 'tcp', port: 9093 },
        ],
      }),
      object('Service', 'alias', {
        type: 'ExternalName',
        externalName: 'cart.shop.svc.cluster.local',
      }),
      object('Service', 'outer', { type: 'ExternalName', externalName: 'outside.example' }),
      ...service(
        'unnamed',
        'legacy',
        undefined,
        [9090, 9091, 8081, 2525].map(port => ({
          name: `port-${port}`,
          port: port + 1000,
          targetPort: port,
        })),
      ),
      ...service('documents', 'cart', undefined, [
        { name: 'mongo', port: 27017, targetPort: 6379 },
      ]),
    ],
    requests: [
      { url: 'http://pods:9092/', expect: { seen: overMutualTls } },
      { url: 'http://{ip:cart-v2}:9092/', expect: { seen: [{ pod: 'cart-v2' }] } },
      { url: 'tcp://pods:9093', expect: { seen: [{ pod: /^cart/ }] } },
      { url: 'tcp://{ip:cart-v1}:9093', expect: { seen: [{ pod: 'cart-v1' }] } },
      { url: 'http://alias/', expect: { seen: overMutualTls } },
      reaches('http://outer:8080/', 8080),
      reaches('http://unnamed:10090/', 9090),
      reaches('tcp://unnamed:10091', 9091),
      reaches('http://unnamed:9081/', 8081, { via: 'http2' }),
      { url: 'tcp://cart:2525', serverFirst: true, expect: { body: /^220 ready/ } },
      // A sidecar waits for the first bytes of a port with no named protocol, however long they take.
      {
        url: 'tcp://unnamed:3525',
        serverFirst: true,
        timeoutMs: 700,
        expect: { ending: 'timeout' },
      },
      { url: 'tcp://documents:27017', expect: { seen: [{ pod: /^cart/ }] } },
      { url: 'http://{pod}.shop:8080/', expect: { seen: overMutualTls } },
    ],
    async run(t, shop) {
      const { ip } = shop.rig.pod('cart-v2');
      const url = `http://${ip.replaceAll('.', '-')}.pods.shop.svc.cluster.local:9092/`;
      await shop.compare(t, { url, expect: { seen: [{ ...overMutualTls[0], pod: 'cart-v2' }] } });
    },
  },
  {
    name: "a filter's own calls reach a service that takes only mutual TLS",
    meshConfig: {
      extensionProviders: [
        {
          name: 'by-grpc',
          envoyExtAuthzGrpc: { service: 'cart.shop.svc.cluster.local', port: 7070 },
        },
      ],
    },
    objects: [
      object('PeerAuthentication', 'cart', {
        selector: { matchLabels: { app: 'cart' } },
        mtls: { mode: 'STRICT' },
      }),
      object('AuthorizationPolicy', 'asks', {
        selector: WEB,
        action: 'CUSTOM',
        provider: { name: 'by-grpc' },
        rules: [{ to: [{ operation: { ports: ['8080'] } }] }],
      }),
    ],
    requests: [
      {
        from: 'cart-v1',
        url: 'http://{pod}:8080/',
        headers: { 'x-pass': 'yes' },
        expect: { status: 200 },
      },
      {
        from: 'cart-v1',
        url: 'http://{pod}:8080/',
        expect: { status: 403, body: 'refused by authz' },
      },
    ],
  },
  {
    name: "nothing slips past a Sidecar's REGISTRY_ONLY and egress hosts",
    names: atLegacy('outside.example', 'listed.example'),
    objects: [
      entry('listed.example', 'DNS', { port: 8443, protocol: 'TLS' }),
      object('Sidecar', 'web', {
        workloadSelector: { labels: { app: 'web' } },
        outboundTrafficPolicy: { mode: 'REGISTRY_ONLY' },
        egress: [{ hosts: ['./cart.shop.svc.cluster.local', './listed.example'] }],
      }),
    ],
    requests: [
      { url: 'http://cart/', expect: { seen: overMutualTls } },
      reaches('https://listed.example:8443/', 8443),
      blocked('http://outside.example/', { via: 'fetch' }),
      blocked('http://{ip:legacy}:8081/', { via: 'http2' }),
      blocked('http://legacy:8081/'),
      { url: 'grpc://outside.example:7070', expect: { code: 14, details: '', seen: [] } },
      {
        url: 'http://{ip:legacy}/',
        headers: { host: 'cart' },
        expect: { seen: [{ pod: /^cart/ }] },
      },
      cutOff('http://legacy:8080/'),
      cutOff('http://outside.example:9092/', { via: 'fetch' }),
      cutOff('https://outside.example:8443/'),
      cutOff('https://{ip:legacy}:8443/'),
      cutOff('tcp://{ip:legacy}:9093'),
      cutOff('tcp://{ip:legacy}:8081'),
      cutOff('tcp://legacy:6379'),
      cutOff('tcp://{ip:cart-v1}:6379'),
    ],
  },
];
