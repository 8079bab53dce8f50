'use strict';

// Which callers reach which ports, and what the application sees of them.

const fs = require('node:fs');
const { createAuthority } = require('../../../support/certificates');
const { CALLED, CLOSED, DENIED, ECHOED, OK, cart, plain, policy } = require('../callers');
const { WEB, object } = require('../objects');
const { until } = require('../rig');

const PODS = ['web-sidecar', 'web-mesh'];
const XFCC = 'x-forwarded-client-cert';
const GREETED = { body: /^220 ready\nhello/ };
const RAW = { differs: 'HTTP/1 framing' };
const BROKEN = { reply: { reset: true }, differs: 'A connection that the application breaks' };
const UNREACHED = { status: 503, seen: [] };

const seeing = fields => ({ ...OK, seen: [fields] });
const own = (url, expect) => ({
  url,
  expect,
  headers: url.startsWith('http') ? { connection: 'close' } : {},
});
const mtls = (mode, portLevelMtls) =>
  object('PeerAuthentication', 'web', { selector: WEB, mtls: { mode }, portLevelMtls });
const sidecar = spec =>
  object('Sidecar', 'web', { workloadSelector: { labels: WEB.matchLabels }, ...spec });

/** Makes three slow requests at once, and gives their statuses in order. */
async function burst(shop, pod, request) {
  const slow = { ...request, reply: { delayMs: 1000 } };
  const answers = await Promise.all([1, 2, 3].map(() => shop.call(slow, pod)));
  return answers.sort((a, b) => a.status - b.status);
}

/** A caller's sidecar would use its plaintext connections in the next phase, until they had drained. */
const dropConnections = shop => shop.rig.pod('web-mesh').stop();

module.exports = [
  {
    name: 'ports with no named protocol, or in no Service, are told apart by their first bytes',
    requests: [
      cart('http:9090/items', OK),
      cart('ws:9090/chat', { status: 101, body: 'hello' }),
      cart('tcp:9091', ECHOED),
      plain('http:9090/items', seeing({ peer: '127.0.0.6', headers: { 'x-request-id': /./ } })),
      plain('tcp:9091', ECHOED),
      plain('http:9092/items', seeing({ port: 9092, headers: { 'x-request-id': /./ } })),
      plain('grpc:9000', CALLED),
      plain('tcp:9093', ECHOED),
      cart('tcp:2525', GREETED, { serverFirst: true }),
      plain('tcp:2525', { ending: 'timeout', body: '' }, { serverFirst: true, timeoutMs: 500 }),
    ],
  },
  {
    name: 'an application is given the request that a sidecar would give it',
    warnings: [/An upgrade to "other" is not enabled/],
    requests: [
      plain('h2:8080/items', seeing({ httpVersion: '1.1' })),
      plain('http:8081/items', seeing({ httpVersion: '2.0' })),
      plain('http:8081/items', seeing({ body: 'new' }), { method: 'POST', body: 'new' }),
      plain('http:8080/', seeing({ headers: { [XFCC]: undefined } }), {
        headers: { [XFCC]: 'URI=x' },
      }),
      plain('http:8080/', seeing({ headers: { 'x-request-id': 'mine' } }), {
        headers: {
          'x-request-id': 'mine',
          'x-forwarded-for': '10.9.9.9',
          'x-forwarded-proto': 'https',
        },
      }),
      plain('http:8080/', seeing({ headers: { 'x-envoy-retry-on': undefined } }), {
        headers: {
          'x-envoy-retry-on': '5xx',
          'x-envoy-internal': 'true',
          'x-envoy-upstream-rq-timeout-ms': '1',
          'x-envoy-original-path': '/other',
          'x-envoy-decorator-operation': 'mine',
          'x-envoy-external-address': '10.9.9.9',
        },
      }),
      plain('http:8080/', seeing({ headers: { 'x-hop': undefined } }), {
        headers: { connection: 'x-hop', 'x-hop': '1', 'keep-alive': 'timeout=9', te: 'gzip' },
      }),
      plain('http:8080/', OK, { headers: { connection: 'close' } }),
      plain('http:8080/', seeing({ body: 'new' }), {
        method: 'PUT',
        body: 'new',
        headers: { expect: '100-continue' },
      }),
      plain(
        'http:8080/',
        { status: 200, body: '' },
        { method: 'HEAD', reply: { headers: { 'content-length': 2 } } },
      ),
      plain('http:8080/', { status: 204 }, { reply: { status: 204 } }),
      plain(
        'http:8080/',
        { status: 500, headers: { server: 'istio-envoy' } },
        { reply: { status: 500, headers: { server: 'mine' } } },
      ),
      plain(
        'http:8080/',
        { status: 403, seen: [] },
        { headers: { connection: 'upgrade', upgrade: 'other' } },
      ),
      plain(
        'tcp:8080',
        { body: /^HTTP\/1.1 426 / },
        { send: 'GET / HTTP/1.0\r\nhost: web\r\n\r\n', ...RAW },
      ),
      plain('tcp:8080', { body: /^HTTP\/1.1 400 / }, { send: 'not HTTP\r\n\r\n', ...RAW }),
      plain(
        'http:8080/',
        { status: 503 },
        { ...BROKEN, expectOurs: { status: undefined, ending: 'closed' } },
      ),
      cart('http:8080/', { status: 503, body: /connection termination$/, seen: [{}] }, BROKEN),
      cart('http:8080/', { status: 200, ending: 'closed' }, { reply: { reset: 'midway' } }),
      cart('http:8080/', { body: body => body.length === 300_000 }, { reply: { bytes: 300_000 } }),
      cart('h2:8081/', { trailers: { 'x-sum': '1' } }, { reply: { trailers: { 'x-sum': '1' } } }),
      cart('grpc:7070', { code: 0, seen: [{ hasDeadline: true }] }, { deadlineMs: 5000 }),
      cart('grpc:7070/test.Service/Missing', { code: 12 }),
      plain('http:8080/a/../b/./c%41?x=/../y', seeing({ url: '/b/cA?x=/../y' })),
      plain('http:8080/a//b%2Fc', seeing({ url: '/a//b%2Fc' })),
    ],
  },
  {
    name: 'STRICT takes only mutual TLS, on every port, but from the pod itself',
    objects: [mtls('STRICT')],
    warnings: [/has no filter chain for a plaintext connection/, /refused a TLS handshake/],
    requests: [
      cart('http:8080/', seeing({ encrypted: false, headers: { [XFCC]: /sa\/cart$/ } })),
      cart('grpc:7070', CALLED),
      cart('tcp:6379', ECHOED),
      cart('https:8443/', seeing({ encrypted: true })),
      cart('http:9090/', OK),
      cart('tcp:2525', GREETED, { serverFirst: true }),
      plain('http:8080/', CLOSED),
      plain('h2:8081/', CLOSED),
      plain('tcp:6379', CLOSED),
      plain('http:9092/', CLOSED),
      plain('https:8443/', { ending: 'closed', seen: [] }),
      own(
        'http://127.0.0.1:8080/',
        seeing({ peer: '127.0.0.1', headers: { 'x-request-id': undefined } }),
      ),
      own('tcp://{ip}:6379', ECHOED),
      own('grpc://127.0.0.1:7070', CALLED),
      own('tcp://127.0.0.1:6379', ECHOED),
      own('https://127.0.0.1:8443/', OK),
    ],
  },
  {
    name: "a call to the pod's own Service is judged, and one to its own address is not",
    objects: [mtls('STRICT'), policy('nobody', 'DENY', [{}])],
    warnings: [/RBAC denied/],
    requests: [
      own('http://{pod}.shop:8080/', DENIED),
      { ...own('http://{pod}.shop:8080/', DENIED), via: 'fetch' },
      own('grpc://{pod}.shop:7070', { code: 7, seen: [] }),
      own('tcp://{pod}.shop:6379', CLOSED),
      own('https://{pod}.shop:8443/', CLOSED),
      own('http://{ip}:8080/', OK),
      { ...own('http://{ip}:8080/', OK), via: 'fetch' },
      own('grpc://{ip}:7070', CALLED),
      own('https://{ip}:8443/', OK),
    ],
  },
  {
    name: 'DISABLE takes only plaintext, and a port may have a mode of its own',
    objects: [
      mtls('DISABLE', {
        8081: { mode: 'STRICT' },
        9092: { mode: 'STRICT' },
        6379: { mode: 'PERMISSIVE' },
      }),
    ],
    warnings: [/has no filter chain for a plaintext connection/],
    requests: [
      cart('http:8080/', seeing({ headers: { [XFCC]: undefined } })),
      cart('h2:8081/', seeing({ headers: { [XFCC]: /sa\/cart$/ } })),
      cart('tcp:6379', ECHOED),
      plain('http:8080/', OK),
      plain('h2:8081/', CLOSED),
      plain('http:9092/', CLOSED),
      plain('tcp:9093', ECHOED),
      plain('https:8443/', OK),
      plain('tcp:2525', GREETED, { serverFirst: true }),
    ],
    run: (_, shop) => dropConnections(shop),
  },
  {
    name: 'a change of mode reaches the connections that are open',
    warnings: [/has no filter chain for a plaintext connection/],
    async run(t, shop) {
      const kept = { keepAlive: true };
      const check = async (plaintext, title) => {
        await shop.compare(
          t,
          plain('http:8080/', plaintext, { ...kept, name: `plaintext ${title}` }),
        );
        await shop.compare(t, cart('http:8080/', OK, { ...kept, name: `mutual TLS ${title}` }));
      };
      await check(OK, 'under PERMISSIVE');
      const slow = PODS.map(pod =>
        shop.call(plain('http:8080/', OK, { reply: { delayMs: 800 } }), pod),
      );
      await shop.enter({ objects: [mtls('STRICT')] });
      t.match(
        await Promise.all(slow),
        [{ status: 200 }, { status: 200 }],
        'requests in flight end',
      );
      await check(CLOSED, 'under STRICT');
      await shop.enter({ objects: [mtls('DISABLE')] });
      await check(OK, 'under DISABLE');
      await dropConnections(shop);
    },
  },
  {
    name: "a Sidecar's ingress leads a port to another",
    objects: [
      sidecar({
        ingress: [
          [8080, 'HTTP', '127.0.0.1:8080'],
          [8180, 'HTTP', '127.0.0.1:9092'],
          [8179, 'TCP', '0.0.0.0:9093'],
          [8170, 'GRPC', '127.0.0.1:9000'],
        ].map(([number, protocol, defaultEndpoint]) => ({
          port: { number, protocol, name: `port-${number}` },
          defaultEndpoint,
        })),
      }),
      policy('by-port', 'DENY', [{ to: [{ operation: { ports: ['8180'], paths: ['/admin'] } }] }]),
    ],
    warnings: [/RBAC denied/],
    requests: [
      plain('http:8080/', seeing({ port: 8080, peer: '127.0.0.1' })),
      plain('http:8180/', seeing({ port: 9092, peer: '127.0.0.1' })),
      plain('http:8180/admin', DENIED),
      plain('http:9092/admin', seeing({ port: 9092, peer: '127.0.0.6' })),
      plain('tcp:8179', { ...ECHOED, seen: [{ port: 9093 }] }),
      plain('grpc:8170', CALLED),
    ],
  },
  {
    name: "a Sidecar's ingress ends TLS with the pod's own certificate files",
    warnings: [/refused a TLS handshake/, /istiod|xDS server/],
    async run(t, shop) {
      const { rig } = shop;
      const authority = createAuthority();
      const { cert, key } = authority.issue({ dns: ['shop.example'] });
      const files = { serverCertificate: cert, privateKey: key, caCertificates: authority.cert };
      const tls = { mode: 'MUTUAL' };
      for (const [field, pem] of Object.entries(files)) {
        tls[field] = `/etc/${field}.pem`;
        for (const pod of PODS) fs.writeFileSync(rig.pod(pod).path(tls[field]), pem);
      }
      const port = { number: 8143, protocol: 'HTTPS', name: 'outside' };
      const ingress = [{ port, defaultEndpoint: '127.0.0.1:8080', tls }];
      const restart = env => rig.stopIstiod().then(() => rig.startIstiod(env));
      await restart({ ENABLE_TLS_ON_SIDECAR_INGRESS: 'true' });
      await shop.enter({ objects: [sidecar({ ingress }), mtls('DISABLE')] });
      const trusting = { ca: authority.cert, servername: 'shop.example', rejectUnauthorized: true };
      const ann = { ...trusting, ...authority.issue({ commonName: 'ann' }) };
      const seen = seeing({ port: 8080, encrypted: false, headers: { [XFCC]: /CN=ann/ } });
      const refused = { ending: 'closed', seen: [] };
      await shop.compare(t, plain('https:8143/', seen, { tls: ann, name: 'with a certificate' }));
      await shop.compare(t, plain('https:8143/', refused, { tls: trusting, name: 'with none' }));
      await restart();
      await shop.settle();
    },
  },
  {
    name: "the mesh's own settings for TLS and trust domains hold",
    meshConfig: {
      meshMTLS: { minProtocolVersion: 'TLSV1_3' },
      trustDomainAliases: ['old.example'],
    },
    objects: [
      policy('alias', 'ALLOW', [
        { from: [{ source: { principals: ['old.example/ns/shop/sa/cart'] } }] },
      ]),
    ],
    warnings: [/refused a TLS handshake/],
    requests: [
      cart('http:8080/', OK),
      cart('tcp:6379', ECHOED),
      plain(
        'tls:8080',
        { ending: /PROTOCOL_VERSION|EPROTO/ },
        { tls: { maxVersion: 'TLSv1.2', ALPNProtocols: ['istio'] } },
      ),
    ],
  },
  {
    name: "a Sidecar's inboundConnectionPool limits the requests that an application has",
    objects: [
      sidecar({
        inboundConnectionPool: { tcp: { maxConnections: 1 }, http: { http1MaxPendingRequests: 1 } },
      }),
    ],
    async run(t, shop) {
      for (const pod of PODS) {
        // Envoy counts a request as pending until it has a connection, so one is opened first.
        await shop.call(plain('http:8080/'), pod);
        const overflow = {
          status: 503,
          body: /overflow$/,
          headers: { 'x-envoy-overloaded': 'true' },
        };
        t.match(await burst(shop, pod, plain('http:8080/')), [OK, OK, overflow], pod);
      }
    },
  },
  {
    name: "a DestinationRule's limits hold at the server too",
    objects: ['web', ...PODS].map(host =>
      object('DestinationRule', host, {
        host,
        trafficPolicy: {
          connectionPool: { tcp: { maxConnections: 1 }, http: { http2MaxRequests: 2 } },
        },
      }),
    ),
    warnings: [/has all that `max_connections` allows/],
    async run(t, shop) {
      for (const pod of PODS) {
        t.match(await burst(shop, pod, plain('h2:8081/')), [OK, OK, UNREACHED], pod);
        const held = shop.call(plain('tcp:6379', {}, { end: 'never', timeoutMs: 1500 }), pod);
        const isRefused = async () => (await shop.call(plain('tcp:6379'), pod)).ending === 'closed';
        await until(`${pod} to refuse a second connection`, isRefused, 2);
        t.match(await held, { body: /^hello/ }, `${pod} keeps the first connection`);
      }
    },
  },
];
