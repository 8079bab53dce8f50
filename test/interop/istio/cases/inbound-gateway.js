'use strict';

// An ingress gateway: Istio's own beside `createProxyHandler`.

const { createAuthority } = require('../../../support/certificates');
const { bearer, createIssuer, keySet } = require('../../../support/tokens');
const { DENIED, OK, policy } = require('../callers');
const { object, podLike } = require('../objects');
const { assertNone } = require('../shop');

const PODS = ['edge-envoy', 'edge-mesh'];
const EDGE = { matchLabels: { app: 'edge' } };
const authority = createAuthority();
const staff = createAuthority({ commonName: 'Staff' });
const login = createIssuer('login');

function gatewayPods() {
  const own = { serviceAccount: 'edge', labels: EDGE.matchLabels };
  const annotations = { 'rig/app': 'none' };
  const [mesh] = podLike('web-mesh', 'edge-mesh', { ...own, annotations });
  const [envoy] = podLike('web-sidecar', 'edge-envoy', {
    ...own,
    annotations: { ...annotations, 'inject.istio.io/templates': 'gateway' },
  });
  envoy.spec.containers = [{ name: 'istio-proxy', image: 'auto' }];
  return [envoy, mesh];
}

const metadata = { name: 'edge' };
const RBAC = 'rbac.authorization.k8s.io';
/** istiod gives a gateway only the Secrets that its service account may read. */
const ACCOUNT = [
  { apiVersion: 'v1', kind: 'ServiceAccount', metadata },
  {
    apiVersion: `${RBAC}/v1`,
    kind: 'Role',
    metadata,
    rules: [{ apiGroups: [''], resources: ['secrets'], verbs: ['get', 'watch', 'list'] }],
  },
  {
    apiVersion: `${RBAC}/v1`,
    kind: 'RoleBinding',
    metadata,
    roleRef: { apiGroup: RBAC, kind: 'Role', name: 'edge' },
    subjects: [{ kind: 'ServiceAccount', name: 'edge' }],
  },
];

function secretFor(host, others) {
  const { cert, key } = authority.issue({ dns: [host] });
  const stringData = { 'tls.crt': cert, 'tls.key': key, ...others };
  return { apiVersion: 'v1', kind: 'Secret', metadata: { name: host }, stringData };
}

const server = (number, protocol, host, tls) => ({
  port: { number, protocol, name: `${protocol}-${host}`.toLowerCase().replaceAll('.', '-') },
  hosts: [host],
  tls,
});
const to = (host, number) => [{ destination: { host, port: { number } } }];

const ask = (scheme, host, path, expect, { headers, tls, ...fields } = {}) => ({
  from: 'legacy',
  isGateway: true,
  url: `${scheme}://{ip}:${scheme === 'https' ? 8443 : 8080}${path}`,
  headers: { host, ...headers },
  tls: { servername: host, ca: authority.cert, rejectUnauthorized: true, ...tls },
  name: `${scheme}://${host}${path} at a gateway`,
  expect,
  ...fields,
});
const reached = (pod, headers) => ({ ...OK, seen: [{ pod, ...(headers && { headers }) }] });
const as = claims => ({ headers: bearer(login.sign(claims)) });

const OWN = { differs: "A gateway's own answers" };

const REQUESTS = [
  ask('http', 'open.example', '/', reached(/^cart/, { 'x-forwarded-client-cert': /sa\/edge$/ })),
  ask('http', 'open.example', '/', OK, { headers: { 'x-forwarded-for': '203.0.113.7' } }),
  ask('ws', 'open.example', '/chat', { status: 101, body: 'hello' }),
  ask('http', 'shop.example', '/a?b', {
    status: 301,
    headers: { location: 'https://shop.example/a?b' },
  }),
  ask('http', 'other.example', '/', { status: 404 }),
  ask('https', 'shop.example', '/', reached(/^cart/, { 'x-forwarded-proto': 'https' })),
  ask('https', 'shop.example', '/', { seen: [{ body: 'new' }] }, { method: 'POST', body: 'new' }),
  ask('https', 'shop.example', '/', reached('legacy'), as({ groups: ['beta'] })),
  ask('https', 'shop.example', '/', reached(/^cart/), as({ groups: ['other'] })),
  ask('https', 'shop.example', '/', { status: 401, body: 'Jwt is expired' }, as({ exp: 1 })),
  ask('https', 'shop.example', '/private', DENIED),
  ask('https', 'shop.example', '/down', { status: 503, seen: [] }, OWN),
  ask(
    'https',
    'shop.example',
    '/',
    { status: 404, seen: [] },
    { headers: { host: 'staff.example' } },
  ),
  ask('https', 'other.example', '/', { ending: 'closed', seen: [] }),
  ask('https', 'staff.example', '/', reached(/^cart/), { tls: staff.issue({ commonName: 'ann' }) }),
  ask(
    'https',
    'staff.example',
    '/',
    { ending: 'closed', seen: [] },
    { ...OWN, expectOurs: { ending: 'complete', status: 403 } },
  ),
];

module.exports = [
  {
    name: "a gateway has each SNI name's certificate, routes and policies",
    objects: [
      ...ACCOUNT,
      secretFor('shop.example'),
      secretFor('staff.example', { 'ca.crt': staff.cert }),
      object('Service', 'nobody', { ports: [{ name: 'http', port: 80 }] }),
      object('Gateway', 'edge', {
        selector: EDGE.matchLabels,
        servers: [
          server(8080, 'HTTP', 'open.example'),
          server(8080, 'HTTP', 'shop.example', { httpsRedirect: true }),
          server(8443, 'HTTPS', 'shop.example', { mode: 'SIMPLE', credentialName: 'shop.example' }),
          server(8443, 'HTTPS', 'staff.example', {
            mode: 'MUTUAL',
            credentialName: 'staff.example',
          }),
          server(9443, 'TLS', 'pass.example', { mode: 'PASSTHROUGH' }),
          server(6379, 'TCP', 'tcp.example'),
        ],
      }),
      object('VirtualService', 'edge', {
        hosts: ['open.example', 'shop.example', 'staff.example'],
        gateways: ['edge'],
        http: [
          {
            match: [{ headers: { '@request.auth.claims.groups': { exact: 'beta' } } }],
            route: to('legacy', 8080),
          },
          { match: [{ uri: { exact: '/down' } }], route: to('nobody', 80) },
          { route: to('cart', 80) },
        ],
      }),
      object('VirtualService', 'opaque', {
        hosts: ['pass.example', 'tcp.example'],
        gateways: ['edge'],
        tls: [{ match: [{ sniHosts: ['pass.example'] }], route: to('cart', 8443) }],
        tcp: [{ route: to('cart', 6379) }],
      }),
      object('RequestAuthentication', 'edge', {
        selector: EDGE,
        jwtRules: [{ issuer: 'login', jwks: keySet(login.jwk) }],
      }),
      policy('edge', 'DENY', [{ to: [{ operation: { paths: ['/private'] } }] }], {
        selector: EDGE,
      }),
      ...gatewayPods(),
    ],
    async run(t, shop) {
      const pod = shop.rig.pod('edge-mesh');
      await pod.stop();
      const [logged, nacked] = [pod.log().length, shop.rig.nacks().length];
      pod.start([process.execPath, require.resolve('../app/gateway')]);
      await pod.waitFor('app', async () => (await shop.call(REQUESTS[0], pod.name)).status);
      for (const request of REQUESTS) await shop.compare(t, request, PODS);
      const lines = pod.log().slice(logged).match(/.+/g) ?? [];
      const nacks = shop.rig
        .nacks()
        .slice(nacked)
        .filter(each => each.pod === pod.name);
      // A gateway of ours serves no TCP port, and says so of one that has a policy.
      const isDue = line =>
        /RBAC denied|Listener "0.0.0.0_(9443|6379)" has settings|no filter chain for the SNI name "other/.test(
          line,
        );
      const faults = [...nacks.map(each => each.message), ...lines.filter(line => !isDue(line))];
      assertNone(t, faults, 'the gateway NACKs nothing, and has no warning');
    },
  },
];
