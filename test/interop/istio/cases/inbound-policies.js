'use strict';

// AuthorizationPolicy and RequestAuthentication.

const { bearer, createIssuer, keySet } = require('../../../support/tokens');
const { CALLED, CALL_DENIED, CLERK, CLOSED, DENIED, ECHOED, OK } = require('../callers');
const { cart, clerk, plain, policy } = require('../callers');
const { WEB, object } = require('../objects');

const CART = 'cluster.local/ns/shop/sa/cart';
const LOGIN = 'https://login.example';
const login = createIssuer(LOGIN, { alg: 'RS256' });
const partner = createIssuer('partner');
const forger = createIssuer(LOGIN, { alg: 'RS256' });
const warnings = [/RBAC denied/];

const to = (operation, rule) => ({ to: [{ operation }], ...rule });
const at = (path, rule) => to({ paths: [path] }, rule);
const source = fields => ({ from: [{ source: fields }] });
const when = (key, values, field = 'values') => ({ when: [{ key, [field]: values }] });
const seeing = headers => ({ ...OK, seen: [{ headers }] });
const as = (claims, issuer = login) => ({
  headers: bearer(issuer.sign({ aud: 'shop', ...claims })),
});
const refused = (body, status = 401) => ({ status, body, seen: [] });
const authentication = (...jwtRules) =>
  object('RequestAuthentication', 'web', { selector: WEB, jwtRules });

/** Each is allowed at a path of its name. The letters say who passes: cart, the clerk, plaintext. */
const SOURCES = shop => ({
  principals: [source({ principals: [CART] }), 'c'],
  'any-principal': [source({ principals: ['*'] }), 'ck'],
  'not-principals': [source({ notPrincipals: ['*/sa/cart'] }), 'kp'],
  namespaces: [source({ namespaces: ['sta*'] }), 'k'],
  'not-namespaces': [source({ notNamespaces: ['staff'] }), 'cp'],
  accounts: [source({ serviceAccounts: ['staff/clerk'] }), 'k'],
  'not-accounts': [source({ notServiceAccounts: ['cart'] }), 'kp'],
  blocks: [source({ ipBlocks: [shop?.rig.pod('legacy').ip] }), 'p'],
  'not-blocks': [source({ notIpBlocks: [shop?.rig.pod('legacy').ip] }), 'ck'],
  'remote-blocks': [source({ remoteIpBlocks: [shop?.rig.pod('cart-v1').ip] }), 'c'],
  sni: [when('connection.sni', ['outbound_.8080_*']), 'ck'],
});

function normalization(type, ...requests) {
  return {
    name: `the path normalization ${type} holds for policies and the application alike`,
    meshConfig: { pathNormalization: { normalization: type } },
    objects: [policy('admin', 'DENY', [to({ ports: ['8080'], paths: ['/shop/admin'] })])],
    warnings,
    requests,
  };
}

module.exports = [
  {
    name: 'a policy with no rules allows nothing',
    objects: [object('AuthorizationPolicy', 'nothing', { selector: WEB })],
    warnings,
    requests: [
      cart('http:8080/', DENIED),
      cart('h2:8081/', DENIED),
      cart('ws:8080/', DENIED),
      cart('grpc:7070', CALL_DENIED),
      cart('tcp:6379', CLOSED),
      cart(
        'tcp:2525',
        { body: '220 ready\n', seen: [] },
        {
          serverFirst: true,
          expectOurs: { ...CLOSED, body: '' },
          differs: 'Greeting before a denial',
        },
      ),
      cart('https:8443/', CLOSED),
      plain('http:8080/', DENIED, { method: 'DELETE' }),
      plain('ws:8080/', DENIED),
      plain('grpc:7070', CALL_DENIED),
      plain('http:9092/', DENIED),
      plain('tcp:9093', CLOSED),
    ],
  },
  {
    name: 'ALLOW goes by every kind of source',
    objects: shop => [
      ...CLERK,
      policy('sources', 'ALLOW', [
        ...Object.entries(SOURCES(shop)).map(([name, [rule]]) => at(`/${name}`, rule)),
        at('/forwarded', source({ remoteIpBlocks: ['203.0.113.0/24'] })),
        to({ ports: ['6379', '7070'] }, source({ namespaces: ['shop'] })),
      ]),
    ],
    warnings,
    requests: [
      ...Object.entries(SOURCES()).flatMap(([name, [, allowed]]) =>
        Object.entries({ c: cart, k: clerk, p: plain }).map(([letter, caller]) =>
          caller(`http:8080/${name}`, allowed.includes(letter) ? OK : DENIED),
        ),
      ),
      cart('http:8080/forwarded', OK, { headers: { 'x-forwarded-for': '203.0.113.7' } }),
      cart('http:8080/forwarded', DENIED),
      plain('http:8080/forwarded', OK, {
        headers: { 'x-forwarded-for': '203.0.113.7' },
        expectOurs: DENIED,
        differs: 'Unproven client addresses',
      }),
      cart('tcp:6379', ECHOED),
      clerk('tcp:6379', CLOSED),
      plain('tcp:6379', CLOSED),
      cart('grpc:7070', CALLED),
      clerk('grpc:7070', CALL_DENIED),
    ],
  },
  {
    name: 'DENY goes by every kind of operation and condition, ahead of ALLOW',
    objects: [
      policy('all', 'ALLOW', [{}]),
      policy('operations', 'DENY', [
        ...[
          { hosts: ['*.internal'] },
          { paths: ['/hosts'], notHosts: ['shop.example'] },
          { methods: ['DELETE'] },
          { paths: ['/read'], notMethods: ['GET'] },
          { paths: ['/admin*', '*.bak', '/users/{*}/keys/{**}', '/test.Service/Admin'] },
          { methods: ['PATCH'], notPaths: ['/open/*'] },
        ].map(operation => to({ ports: ['8080', '8081', '7070'], ...operation })),
        to({ ports: ['8080'] }, when('request.headers[x-tier]', ['free*'])),
        to(
          { ports: ['8080'], paths: ['/paid'] },
          when('request.headers[x-tier]', ['gold'], 'notValues'),
        ),
        to({ ports: ['8080'], paths: ['/here'] }, when('destination.ip', ['10.244.0.0/16'])),
        when('destination.port', ['9093']),
        to({ ports: ['8443'] }, when('connection.sni', ['admin.example'])),
      ]),
    ],
    warnings,
    requests: [
      plain('http:8080/', DENIED, { headers: { host: 'DB.Internal' } }),
      plain('http:8080/hosts', OK, { headers: { host: 'shop.example' } }),
      plain('http:8080/hosts', DENIED),
      cart('h2:8081/', DENIED, { method: 'DELETE' }),
      cart('http:8080/read', OK),
      cart('http:8080/read', DENIED, { method: 'POST', body: 'new' }),
      cart('http:8080/admin/users?all', DENIED),
      cart('http:8080/open/../admin', DENIED),
      plain('http:8080/%61dmin', DENIED),
      cart('http:8080/data.bak', DENIED),
      cart('http:8080/ADMIN', OK, { expectOurs: DENIED, differs: 'Other spellings in a DENY' }),
      plain('http:8080//admin', OK, { expectOurs: refused('', 400), differs: 'Ambiguous paths' }),
      cart('http:8080/users/ann/keys/a/b', DENIED),
      cart('http:8080/users/ann/bob/keys/a', OK),
      cart('http:8080/open/a', OK, { method: 'PATCH', body: 'new' }),
      cart('http:8080/shut/a', DENIED, { method: 'PATCH', body: 'new' }),
      cart('grpc:7070/test.Service/Admin', CALL_DENIED),
      cart('grpc:7070/test.Service/Other', CALLED),
      cart('http:8080/', DENIED, { headers: { 'x-tier': 'free-trial' } }),
      cart('http:8080/paid', OK, { headers: { 'x-tier': 'gold' } }),
      cart('http:8080/paid', DENIED),
      cart('http:8080/here', DENIED),
      plain('tcp:9093', CLOSED),
      plain('tcp:9091', ECHOED),
      plain('https:8443/', CLOSED, { tls: { servername: 'admin.example' } }),
      plain('https:8443/', OK, { tls: { servername: 'www.example' } }),
    ],
  },
  {
    name: 'AUDIT and dry runs refuse nothing',
    objects: [
      policy('audit', 'AUDIT', [at('/admin'), to({ ports: ['6379'] })]),
      ...['ALLOW', 'DENY'].map(action =>
        policy(`dry-${action.toLowerCase()}`, action, [at('/admin')], {
          metadata: { annotations: { 'istio.io/dry-run': 'true' } },
        }),
      ),
    ],
    warnings: [/RBAC shadow rules would have denied/],
    requests: [
      cart('http:8080/admin', OK),
      cart('http:8080/other', OK),
      cart('grpc:7070', CALLED),
      cart('tcp:6379', ECHOED),
    ],
  },
  ...['http', 'grpc'].map(kind => {
    const pass = { headers: { 'x-pass': 'yes' } };
    const checked = [{ pod: 'legacy' }, { headers: { 'x-checked': 'yes' } }];
    const refusal = { status: 403, body: 'refused by authz', seen: [{ pod: 'legacy' }] };
    const rules = [
      to({ ports: ['8080', '7070'], paths: ['/pay*', '*/Admin'] }),
      to({ ports: ['6379'] }),
    ];
    return {
      name: `CUSTOM asks a provider over ${kind}`,
      objects: [policy('custom', 'CUSTOM', rules, { provider: { name: `authz-${kind}` } })],
      warnings: [/denied/],
      requests: [
        cart('http:8080/free', OK),
        cart('http:8080/pay?now', { ...OK, seen: checked }, pass),
        plain('http:8080/pay', { ...OK, seen: checked }, { ...pass, method: 'POST', body: 'new' }),
        cart('http:8080/pay', refusal),
        plain('h2:8080/pay', refusal),
        cart('grpc:7070/test.Service/Admin', { code: 0, seen: checked }, pass),
        cart('grpc:7070/test.Service/Admin', { code: 7, details: 'refused by authz' }),
        cart('tcp:6379', ECHOED),
        // istiod can put only a gRPC provider on a TCP port, and leaves the port open with the other.
        plain('tcp:6379', kind === 'grpc' ? CLOSED : ECHOED),
      ],
    };
  }),
  {
    name: 'CUSTOM refuses what a provider fails to judge',
    meshConfig: {
      extensionProviders: [
        {
          name: 'slow',
          envoyExtAuthzHttp: {
            service: 'legacy.shop.svc.cluster.local',
            port: 8080,
            timeout: '0.2s',
            statusOnError: '502',
            includeRequestHeadersInCheck: ['x-reply'],
            includeAdditionalHeadersInCheck: { 'x-from': 'web' },
            includeRequestBodyInCheck: { maxRequestBytes: 8 },
          },
        },
      ],
    },
    objects: [
      policy('custom', 'CUSTOM', [to({ ports: ['8080'] })], { provider: { name: 'slow' } }),
    ],
    warnings: [/authoriz/i],
    requests: [
      cart('http:8080/', OK),
      cart('http:8080/', { status: 502, seen: [] }, { reply: { delayMs: 1000 } }),
      cart('http:8080/', { status: 413, seen: [] }, { method: 'POST', body: 'over eight bytes' }),
    ],
  },
  {
    name: 'a token is checked if there is one, and passed on as the rule says',
    objects: [
      authentication(
        {
          issuer: LOGIN,
          audiences: ['shop'],
          jwks: keySet(login.jwk),
          outputPayloadToHeader: 'x-payload',
          outputClaimToHeaders: [
            { header: 'x-sub', claim: 'sub' },
            { header: 'x-team', claim: 'org.team' },
            { header: 'x-groups', claim: 'groups' },
          ],
        },
        {
          issuer: 'partner',
          jwks: keySet(partner.jwk),
          forwardOriginalToken: true,
          fromHeaders: [{ name: 'x-token', prefix: 'Key ' }],
          fromParams: ['token'],
          fromCookies: ['session'],
        },
      ),
    ],
    warnings: [/token/i],
    requests: [
      cart('http:8080/', seeing({ 'x-sub': undefined })),
      cart('http:8080/', seeing({ 'x-sub': undefined }), {
        headers: { 'x-sub': 'root', 'x-payload': 'e30' },
      }),
      cart(
        'http:8080/',
        seeing({ authorization: undefined, 'x-sub': 'ann', 'x-team': 'red', 'x-payload': /^ey/ }),
        as({ org: { team: 'red' }, groups: ['a', 'b'] }),
      ),
      plain(
        `http:8080/?a=1&access_token=${login.sign({ aud: 'shop' })}`,
        seeing({ 'x-sub': 'ann' }),
      ),
      cart('grpc:7070', { code: 0, seen: [{ headers: { 'x-sub': 'ann' } }] }, as()),
      cart('http:8080/', refused('Jwt is expired'), as({ exp: 1 })),
      cart('http:8080/', refused('Jwt not yet valid'), as({ nbf: 2 ** 32 })),
      cart('http:8080/', refused(/Audiences/, 403), as({ aud: 'other' })),
      cart('http:8080/', refused(/issuer/), as({ iss: 'other' })),
      plain('h2:8081/a?b', refused('Jwt verification fails'), as({}, forger)),
      plain('http:8080/', refused(/^Jwt is not in the form/), { headers: bearer('nonsense') }),
      cart('grpc:7070', { code: 16, details: 'Jwt is expired' }, as({ exp: 1 })),
      cart('http:8080/', seeing({ authorization: 'Basic YTpi' }), {
        headers: { authorization: 'Basic YTpi' },
      }),
      cart('http:8080/', seeing({ 'x-token': /^Key ey/ }), {
        headers: { 'x-token': `Key ${partner.sign()}` },
      }),
      cart(`http:8080/?token=${partner.sign()}`, OK),
      cart('http:8080/', OK, { headers: { cookie: `a=1; session=${partner.sign()}` } }),
      cart('http:8080/', refused('Jwt is expired'), {
        headers: { cookie: `session=${partner.sign({ exp: 1 })}` },
      }),
      cart('http:8080/', OK, {
        method: 'OPTIONS',
        headers: {
          ...bearer('nonsense'),
          origin: 'https://a.example',
          'access-control-request-method': 'PUT',
        },
      }),
    ],
  },
  {
    name: "policies go by a token's claims, with keys that istiod has fetched",
    objects: shop => [
      authentication({
        issuer: LOGIN,
        jwksUri: `http://${shop.rig.pod('legacy').ip}:8080/say/${Buffer.from(keySet(login.jwk)).toString('hex')}`,
      }),
      policy('claims', 'ALLOW', [
        at('/user', source({ requestPrincipals: [`${LOGIN}/ann`] })),
        at('/guest', source({ notRequestPrincipals: ['*'] })),
        at('/group', when('request.auth.claims[groups]', ['staff'])),
        at('/nested', when('request.auth.claims[org][team]', ['r*'])),
        at('/scope', when('request.auth.claims[scope]', ['write'])),
        at('/audience', when('request.auth.audiences', ['till'])),
        at('/presenter', when('request.auth.presenter', ['kiosk'])),
      ]),
      policy('banned', 'DENY', [
        to({ ports: ['8080'] }, when('request.auth.claims[groups]', ['banned'])),
      ]),
    ],
    warnings,
    requests: [
      ...[
        ['user', {}, { sub: 'bob' }],
        ['group', { groups: ['a', 'staff'] }, { groups: ['staff', 'banned'] }],
        ['group', { groups: 'staff' }, {}],
        ['nested', { org: { team: ['red'] } }, { org: { team: 'blue' } }],
        ['scope', { scope: 'read write' }, { scope: 'read' }],
        ['audience', { aud: ['shop', 'till'] }, {}],
        ['presenter', { azp: 'kiosk' }, { azp: 'phone' }],
      ].flatMap(([path, allowed, denied]) => [
        cart(`http:8080/${path}`, OK, as(allowed)),
        cart(`http:8080/${path}`, DENIED, as(denied)),
      ]),
      cart('http:8080/user', DENIED),
      cart('http:8080/guest', OK),
      cart('http:8080/guest', DENIED, as()),
    ],
  },
  {
    name: 'no token passes while istiod cannot fetch the keys',
    objects: shop => [
      authentication({ issuer: LOGIN, jwksUri: `http://${shop.rig.pod('legacy').ip}:1/keys` }),
    ],
    warnings: [/token/i],
    requests: [cart('http:8080/', OK), cart('http:8080/', refused(/^Jw/), as())],
  },
  normalization(
    'NONE',
    plain('http:8080/shop/admin', DENIED),
    plain('http:8080/shop//x', { ...OK, seen: [{ url: '/shop//x' }] }),
    plain('http:8080/x/../shop/admin', OK, {
      expectOurs: refused('', 400),
      differs: 'Ambiguous paths',
    }),
  ),
  normalization(
    'MERGE_SLASHES',
    plain('http:8080//shop//admin', DENIED),
    plain('http:8080/shop//x%2Fy', { ...OK, seen: [{ url: '/shop/x%2Fy' }] }),
  ),
  normalization(
    'DECODE_AND_MERGE_SLASHES',
    plain('http:8080/shop%2F%2fadmin', DENIED),
    plain('http:8080/shop%5Cx', { ...OK, seen: [{ url: '/shop/x' }] }),
  ),
];
