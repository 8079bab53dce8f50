'use strict';

const { object } = require('../objects');

const PORTS = [
  { name: 'http', port: 80, targetPort: 8080 },
  { name: 'grpc', port: 7070 },
  { name: 'tcp', port: 6379 },
];
const HERE = [{ destination: { host: 'routes' } }];
const ALWAYS = { value: 100 };
const ORIGIN = 'http://shop.example';

const cart = (subset, port, more) => ({
  destination: { host: 'cart', subset, port: { number: port } },
  ...more,
});
const named = name => ({ request: { set: { 'x-route': name } } });
const matching = (name, match) => ({ match: [match], route: HERE, headers: named(name) });
const under = (name, rule) => ({ match: [{ uri: { prefix: `/${name}` } }], ...rule });
const forward = (name, rule) => under(name, { route: HERE, ...rule });

const base = [
  object('Service', 'routes', { selector: { app: 'legacy' }, ports: PORTS }),
  object('DestinationRule', 'cart', {
    host: 'cart',
    subsets: ['v1', 'v2'].map(version => ({ name: version, labels: { version } })),
  }),
];
const withRoutes = http => [
  ...base,
  object('VirtualService', 'routes', { hosts: ['routes'], http }),
];

const get = (path, expect, more) => ({ url: `http://routes/${path}`, expect, ...more });
const call = (path, expect, more) => ({ url: `grpc://routes:7070/${path}`, expect, ...more });
const by = name => ({ status: 200, seen: [{ headers: { 'x-route': name } }] });
const attempts = count =>
  Array.from({ length: count }, (_, i) => ({ headers: { 'x-envoy-attempt-count': `${i + 1}` } }));
const NO_ROUTE = { status: 404, body: '', seen: [] };
const SLOW = { reply: { delayMs: 1500 } };
const TIMED_OUT = 'upstream request timeout';
const preflight = origin => ({
  method: 'OPTIONS',
  headers: { origin, 'access-control-request-method': 'PUT' },
});

module.exports = [
  {
    name: "a VirtualService's matches choose the route out",
    objects: [
      ...withRoutes([
        matching('exact', { uri: { exact: '/exact' } }),
        matching('regex', { uri: { regex: '/items/[0-9]+' } }),
        matching('any case', { uri: { prefix: '/Case' }, ignoreUriCase: true }),
        matching('method', { method: { exact: 'DELETE' } }),
        matching('authority', { authority: { exact: 'routes.shop' } }),
        matching('headers', { headers: { 'x-a': { prefix: 'p' }, 'x-b': { regex: 'b+' } } }),
        matching('without', { uri: { prefix: '/without' }, withoutHeaders: { 'x-w': {} } }),
        matching('query', { queryParams: { q: { regex: '\\d+' }, z: {} } }),
        matching('source', {
          uri: { prefix: '/source' },
          scheme: { exact: 'http' },
          port: 80,
          sourceLabels: { app: 'web' },
          headers: { 'x-forwarded-proto': { exact: 'http' }, 'x-request-id': {} },
        }),
        under('delegated', { delegate: { name: 'delegated', namespace: 'shop' } }),
      ]),
      object('VirtualService', 'delegated', {
        http: [{ route: HERE, headers: named('delegate') }],
      }),
    ],
    requests: [
      get('exact', by('exact')),
      get('exact/more', NO_ROUTE),
      get('exact/more', NO_ROUTE, { via: 'fetch' }),
      get('exact/more', NO_ROUTE, { via: 'http2' }),
      get('', by('exact'), { path: '/a/../%65xact' }),
      get('items/12', by('regex'), { via: 'fetch' }),
      get('cASE/x', by('any case'), { via: 'http2' }),
      get('', by('method'), { method: 'DELETE' }),
      { url: 'http://routes.shop/', expect: by('authority') },
      get('', by('headers'), { headers: { 'x-a': 'pq', 'x-b': 'bb' } }),
      get('without', by('without')),
      get('without', NO_ROUTE, { headers: { 'x-w': '1' } }),
      get('?q=12&z', by('query')),
      get('source', by('source')),
      get('delegated', by('delegate')),
      call(
        'test.Service/Call',
        { code: 0, seen: by('headers').seen },
        {
          headers: { 'x-a': 'p', 'x-b': 'b' },
        },
      ),
      call('test.Service/Call', { code: 12, details: '', seen: [] }),
    ],
  },
  {
    name: "a VirtualService's actions edit, answer, mirror and split requests",
    objects: withRoutes([
      forward('old', { rewrite: { uri: '/test.Service', authority: 'other.example' } }),
      forward('swap', {
        rewrite: { uriRegexRewrite: { match: '^/swap/(\\w+)/(.*)$', rewrite: '/\\2/\\1' } },
      }),
      under('moved', { redirect: { uri: '/there', authority: 'else.example', redirectCode: 302 } }),
      under('secure', { redirect: { scheme: 'https', derivePort: 'FROM_REQUEST_PORT' } }),
      under('direct', {
        directResponse: { status: 403, body: { string: 'not today' } },
        headers: { response: { set: { 'x-why': 'closed' } } },
      }),
      forward('edited', {
        headers: {
          request: {
            set: { 'x-set': 'new', 'x-from': '%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%' },
            add: { 'x-add': 'more' },
            remove: ['x-secret', 'x-envoy-decorator-operation'],
          },
          response: { set: { 'x-edited': 'yes' }, remove: ['x-envoy-upstream-service-time'] },
        },
      }),
      forward('abort', { fault: { abort: { httpStatus: 429, percentage: ALWAYS } } }),
      forward('lost', { fault: { abort: { grpcStatus: 'NOT_FOUND', percentage: ALWAYS } } }),
      forward('delay', { fault: { delay: { fixedDelay: '0.1s', percentage: ALWAYS } } }),
      forward('mirrored', { mirrors: [cart('v1', 80)] }),
      forward('cors', {
        corsPolicy: {
          allowOrigins: [{ exact: ORIGIN }],
          allowMethods: ['GET', 'PUT'],
          exposeHeaders: ['x-total'],
          maxAge: '60s',
          allowCredentials: true,
          unmatchedPreflights: 'IGNORE',
        },
      }),
      under('split', { route: [cart('v1', 80, { weight: 50 }), cart('v2', 80, { weight: 50 })] }),
      under('typo', { route: [cart('v9', 80)] }),
    ]),
    requests: [
      get('old/x?y', { seen: [{ url: '/test.Service/x?y', headers: { host: 'other.example' } }] }),
      call('old/Call', { code: 0, seen: [{ authority: 'other.example' }] }),
      get('swap/a/b', { seen: [{ url: '/b/a' }] }),
      get('moved?q', { status: 302, headers: { location: 'http://else.example/there?q' } }),
      call('moved/Call', { code: 2, trailers: { location: 'http://else.example/there' } }),
      get('secure', { status: 301, headers: { location: 'https://routes:80/secure' } }),
      get('direct', { status: 403, body: 'not today' }, { via: 'fetch' }),
      get('direct', { status: 403, body: 'not today' }, { via: 'http2' }),
      call('direct/Call', { code: 7, details: 'not today', trailers: { 'x-why': 'closed' } }),
      get(
        'edited',
        { seen: [{ headers: { 'x-set': 'new', 'x-add': 'own, more', 'x-secret': undefined } }] },
        { headers: { 'x-set': 'own', 'x-add': 'own', 'x-secret': 'own' } },
      ),
      get('abort', { status: 429, body: 'fault filter abort', seen: [] }),
      call('abort/Call', { code: 14, details: 'fault filter abort' }),
      call('lost/Call', { code: 5, details: 'fault filter abort' }),
      get('delay', { status: 200 }),
      get(
        'mirrored',
        {
          seen: [
            { pod: 'cart-v1', body: 'twice' },
            { pod: 'legacy', body: 'twice' },
          ],
        },
        { method: 'POST', body: 'twice', unordered: true },
      ),
      get('cors', { headers: { 'access-control-max-age': '60' }, seen: [] }, preflight(ORIGIN)),
      get('cors', { status: 200, seen: [] }, preflight('http://else.example')),
      get(
        'cors',
        { headers: { 'access-control-allow-origin': ORIGIN } },
        { headers: { origin: ORIGIN } },
      ),
      get(
        'split',
        { status: 200 },
        {
          times: 24,
          tally: answers => new Set(answers.map(({ seen }) => seen[0].pod)).size === 2,
        },
      ),
      get('typo', { status: 503, body: '' }),
      call('typo/Call', { code: 14, details: '' }),
    ],
  },
  {
    name: 'timeouts and retries end as they do with a sidecar',
    objects: withRoutes([
      { match: [{ headers: { 'x-policy': { exact: 'timeout' } } }], route: HERE, timeout: '0.5s' },
      {
        match: [{ headers: { 'x-policy': { exact: 'retry' } } }],
        route: HERE,
        retries: { attempts: 2, retryOn: '5xx,unavailable,409', perTryTimeout: '0.4s' },
      },
      {
        match: [{ headers: { 'x-policy': { exact: 'none' } } }],
        route: HERE,
        retries: { attempts: 0 },
      },
      { route: HERE },
    ]),
    requests: [
      ...[
        get('', { status: 200, seen: [{ headers: { 'x-envoy-expected-rq-timeout-ms': '500' } }] }),
        get('', { status: 504, body: TIMED_OUT }, { via: 'fetch', ...SLOW }),
        get('', { status: 504, body: TIMED_OUT }, { via: 'http2', ...SLOW }),
        // The far side is given the same deadline, and on a busy machine it may answer first.
        call(
          'test.Service/Call',
          { code: code => code === 14 || code === 4 },
          {
            ...SLOW,
            times: 3,
            tally: answers => answers.some(each => each.code === 14 && each.details === TIMED_OUT),
          },
        ),
      ].map(request => ({ ...request, headers: { 'x-policy': 'timeout' } })),
      ...[
        get(
          '',
          { status: 200, seen: attempts(3) },
          {
            method: 'POST',
            body: 'again',
            reply: [{ status: 500 }, { status: 409 }, {}],
          },
        ),
        get('', { status: 502, seen: attempts(3) }, { reply: { status: 502 } }),
        get('', { status: 504, body: TIMED_OUT, seen: attempts(3) }, SLOW),
        get(
          '',
          { status: 503, body: /latest reset reason: connection termination$/ },
          { reply: { reset: true } },
        ),
        call('test.Service/Call', { code: 0, seen: attempts(2) }, { reply: [{ code: 14 }, {}] }),
      ].map(request => ({ ...request, headers: { 'x-policy': 'retry' } })),
      call(
        'test.Service/Call',
        { code: 14, seen: attempts(1) },
        {
          headers: { 'x-policy': 'none' },
          reply: { code: 14 },
        },
      ),
      // Istio's default policy retries gRPC's UNAVAILABLE, and neither a 503 nor a lost connection.
      call('test.Service/Call', { code: 14, seen: attempts(3) }, { reply: { code: 14 } }),
      get('', { status: 503, seen: attempts(1) }, { reply: { status: 503 } }),
      get(
        '',
        { status: 503, body: /\. reset reason: connection termination$/, seen: attempts(1) },
        { reply: { reset: true } },
      ),
      get('', { status: 200, ending: 'closed' }, { reply: { reset: 'midway' } }),
      {
        url: 'grpc://legacy:8081',
        reply: { reset: true },
        expect: { code: 14, details: /remote reset$/, seen: attempts(1) },
      },
    ],
  },
  {
    name: "an application's own headers are treated as a caller's",
    requests: [
      {
        url: 'http://legacy:8080/',
        headers: {
          'x-request-id': 'mine',
          'x-forwarded-proto': 'https',
          'x-forwarded-for': '10.1.1.1',
        },
        expect: { seen: [{ headers: { 'x-request-id': 'mine', 'x-forwarded-proto': 'https' } }] },
      },
      ...['http://legacy:8080/', 'grpc://legacy:9000'].map(url => ({
        url,
        headers: {
          'x-forwarded-client-cert': 'URI=spiffe://cluster.local/ns/shop/sa/admin',
          'x-envoy-internal': 'true',
          'x-envoy-upstream-rq-timeout-ms': '1',
        },
        reply: { delayMs: 50 },
        expect: { body: 'ok', seen: [{ headers: { 'x-forwarded-client-cert': undefined } }] },
      })),
      {
        url: 'http://legacy:8080/',
        path: '//a//b%2f..',
        expect: { seen: [{ url: '//a//b%2f..' }] },
      },
      {
        url: 'http://{ip:legacy}/',
        headers: { host: 'cart' },
        expect: { seen: [{ pod: /^cart/ }] },
      },
    ],
  },
  {
    name: "a VirtualService's tcp and tls routes choose a connection's destination",
    names: { 'pay.example': 'legacy' },
    objects: [
      ...base,
      object('VirtualService', 'routes', {
        hosts: ['routes'],
        tcp: [{ match: [{ port: 6379 }], route: [cart('v2', 6379)] }],
      }),
      object('ServiceEntry', 'pay', {
        hosts: ['pay.example'],
        resolution: 'DNS',
        ports: [{ name: 'tls', number: 8443, protocol: 'TLS' }],
      }),
      object('VirtualService', 'pay', {
        hosts: ['pay.example'],
        tls: [{ match: [{ sniHosts: ['pay.example'] }], route: [cart('v1', 8443)] }],
      }),
    ],
    requests: [
      { url: 'tcp://routes:6379', expect: { seen: [{ pod: 'cart-v2' }] } },
      { url: 'https://pay.example:8443/', expect: { seen: [{ pod: 'cart-v1' }] } },
    ],
  },
];
