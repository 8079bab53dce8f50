'use strict';

// Rules and requests with the answers that they get, from `serve` and from real Envoy alike.

const { createHmac, randomBytes } = require('node:crypto');
const https = require('node:https');
const { ca, inline } = require('../security/support');
const { request } = require('../support/gateway');
const { callerTls, downstreamTls, manager, named, tlsInspector } = require('../support/sidecar');
const configs = require('./rbac-configs');

const { ANY, allow, cidr, deny, header, matching, metadata, path, policy, rbac } = configs;
const { action, cel, extension, hasMetadata, headerInput, inRanges, is, list, tree } = matching;
const { networkInput, sslInput } = matching;

const [YES, NO] = [200, 403];
/** We refuse it, and Envoy lets it through. */
const STRICTER = 'stricter';
const [ALLOW, DENY] = [action('ALLOW'), action('DENY')];
const JWT = 'envoy.filters.http.jwt_authn';
const RBAC = 'envoy.filters.http.rbac';
const secret = randomBytes(32);

const CALLERS = {
  web: callerTls('web'),
  anonymous: callerTls(),
  many: callerTls('', {
    ...ca.issue({
      commonName: 'many',
      organization: 'Shop',
      uri: ['spiffe://shop/a', 'spiffe://shop/b'],
      dns: ['*.shop', 'db.bank'],
      email: ['ops@shop'],
    }),
  }),
};

function token(claims) {
  const encode = value => Buffer.from(JSON.stringify(value)).toString('base64url');
  const signed = `${encode({ alg: 'HS256' })}.${encode({ iss: 'shop', ...claims })}`;
  const signature = createHmac('sha256', secret).update(signed).digest('base64url');
  return { headers: { authorization: `Bearer ${signed}.${signature}` } };
}

const sent = headers => ({ headers });
const via = address => sent({ 'x-forwarded-for': address });
const text = exact => ({ string_match: { exact } });
const role = exact => is(headerInput('x-role'), { exact });
const claim = (keys, value, invert) => metadata(JWT, ['payload', ...keys], value, invert);
const admits = (principal, permission = ANY) => ({
  rules: allow({ p: policy(permission, principal) }),
});
const only = predicate => ({ matcher: list([[predicate, ALLOW]]) });
const except = predicate => ({ matcher: list([[predicate, DENY]], ALLOW) });
const mtls = fields => ({
  custom: extension('envoy.extensions.rbac.principals.mtls_authenticated.v3.Config', fields),
});
const san = (san_type, matcher) => admits(mtls({ san_matcher: { san_type, matcher } }));
const wrote = (key, value) => metadata(RBAC, [key], text(value));
const both = (...ids) => ({ and_ids: { ids } });
const template = pattern => admits(ANY, configs.template(pattern));
const paths = answers => Object.entries(answers).map(([path, answer]) => [{ path }, answer]);
const roles = answers =>
  Object.entries(answers).map(([name, answer]) => [sent({ 'x-role': name }), answer]);

const constant = value =>
  typeof value === 'object'
    ? value
    : { const_expr: { [typeof value === 'string' ? 'string_value' : 'bool_value']: value } };
const call = (name, ...args) => ({ call_expr: { function: name, args: args.map(constant) } });
const method = (target, name, arg) => ({ call_expr: { ...call(name, arg).call_expr, target } });
const attribute = (name, field, ...keys) =>
  keys.reduce((expr, key) => call('_[_]', expr, key), {
    select_expr: { operand: { ident_expr: { name } }, field },
  });
const celRole = attribute('request', 'headers', 'X-Role');
const celClaim = name => attribute('metadata', 'filter_metadata', JWT, 'payload', name);

/** Each has a title, a configuration or those of two filters in turn, and requests with answers. */
const CASES = [
  [
    "a claim is matched as a string or in a list, in Istio's form",
    admits(
      claim(['group'], {
        or_match: { value_matchers: [{ list_match: { one_of: text('staff') } }, text('staff')] },
      }),
    ),
    [token({ group: 'staff' }), YES],
    [token({ group: ['a', 'staff'] }), YES],
    [token({ group: [['staff']] }), NO],
    [token({ group: { staff: 'staff' } }), NO],
    [token({}), NO],
    [{}, NO],
  ],
  [
    'a DENY on a claim refuses only the tokens that have it',
    { rules: deny({ p: policy(ANY, claim(['org', 'name'], text('banned'))) }) },
    [token({ org: { name: 'banned' } }), NO],
    [token({ org: { name: 'fine' } }), YES],
    [token({ org: 'banned' }), YES],
    [{}, YES],
  ],
  [
    'numbers, booleans and null are matched by their type',
    admits([
      claim(['level'], { double_match: { range: { start: 1, end: 3 } } }),
      claim(['level'], { double_match: { exact: 7 } }),
      claim(['admin'], { bool_match: true }),
      claim(['owner'], { null_match: {} }),
    ]),
    ...[1, 2.5, 7].map(level => [token({ level }), YES]),
    ...[3, '1', [1]].map(level => [token({ level }), NO]),
    [token({ admin: true }), YES],
    [token({ admin: 'true' }), NO],
    [token({ owner: null }), YES],
  ],
  [
    'presence is never found in a prototype, and `present_match: false` matches nothing',
    admits([claim(['toString'], { present_match: true }), claim(['a'], { present_match: false })]),
    [token({ toString: '' }), YES],
    [token({}), NO],
    [token({ a: 1 }), NO],
  ],
  [
    'an inverted matcher holds for a value that is absent',
    admits({ sourced_metadata: { metadata_matcher: claim(['sub'], text('x'), true).metadata } }),
    [token({ sub: 'x' }), NO],
    [token({ sub: 'y' }), YES],
    [{}, YES],
  ],
  [
    'metadata that no filter supplies is in doubt',
    {
      rules: deny({
        unsupplied: policy(path({ exact: '/a' }), metadata('other', ['a'], text('b'))),
      }),
    },
    ...paths({ '/a': STRICTER, '/b': YES }),
  ],
  [
    'so are claims, if the token was verified and removed by a filter that does not supply them',
    {
      rules: deny({
        p: policy(ANY, metadata('istio_authn', ['request.auth.principal'], text('a'))),
      }),
    },
    [token({ sub: 'a' }), STRICTER],
    [{}, YES],
  ],
  [
    'shadow rules leave their policy and result, under their prefix',
    [
      {
        shadow_rules: deny({
          pay: policy(path({ prefix: '/pay' })),
          z: policy(path({ suffix: 'z' })),
        }),
        shadow_rules_stat_prefix: 'my_',
      },
      admits([
        both(
          wrote('my_shadow_effective_policy_id', 'pay'),
          wrote('my_shadow_engine_result', 'denied'),
        ),
        both(
          metadata(RBAC, ['my_shadow_effective_policy_id'], { present_match: true }, true),
          wrote('my_shadow_engine_result', 'allowed'),
        ),
      ]),
    ],
    ...paths({ '/pay': YES, '/payz': YES, '/z': NO, '/other': YES }),
  ],
  [
    "enforced rules leave theirs, and a matcher's policy is its action's name",
    [
      {
        matcher: list([[role('a'), action('ALLOW', 'first')]], action('ALLOW', 'other')),
        rules_stat_prefix: 'my_',
      },
      admits(
        both(
          wrote('my_enforced_effective_policy_id', 'first'),
          wrote('my_enforced_engine_result', 'allowed'),
        ),
      ),
    ],
    ...roles({ a: YES, b: NO }),
  ],
  ...[
    { rules: { action: 'LOG', policies: { p: policy(header('x-role', 'a')) } } },
    { matcher: list([[role('a'), action('LOG')]], ALLOW) },
  ].map(config => [
    `LOG in \`${Object.keys(config)}\` admits all, and leaves a hint`,
    [config, admits(metadata('envoy.common', ['access_log_hint'], { bool_match: false }))],
    ...roles({ a: NO, b: YES }),
  ]),
  [
    'a wildcard is one segment that is not empty',
    template('/a/*/{id}'),
    ...paths({ '/a/b/c': YES, '/a/b/c?d=/e': YES, '/a/b/c/': NO, '/a//c': NO, '/a/b': NO }),
    ...paths({ '/a/%2f/c': YES, "/a/~!$&'()+,;=:@/c": YES, '/a/*/c': YES, '/A/b/c': NO }),
    ...paths({ '/a/b|/c': NO, '/a/[b]/c': NO }),
  ],
  [
    'a double wildcard is any number of segments',
    template('/a/{rest=b/**}.js'),
    ...paths({ '/a/b/.js': YES, '/a/b/c/d.js': YES, '/a/b.js': NO, '/a/b/cxjs': NO }),
  ],
  [
    'a variable may have text around it',
    template('/v{n}/{id}.json'),
    ...paths({ '/v2/4.json': YES, '/v/4.json': NO, '/v2/.json': NO }),
  ],
  [
    'an odd character does not get a path past a template that denies it',
    { rules: deny({ p: policy(configs.template('/admin/**')) }) },
    ...paths({
      '/admin/': NO,
      '/admin/a|b': STRICTER,
      '/admin': YES,
      '/Admin/a': STRICTER,
      '/admin%21': YES,
    }),
  ],
  ['an empty matcher denies everything', { matcher: {} }, [{}, NO]],
  [
    'a matcher replaces the rules beside it',
    { ...only(role('a')), rules: deny({ p: policy() }) },
    ...roles({ a: YES }),
  ],
  [
    'the first entry of a list decides',
    {
      matcher: list([
        [
          { and_matcher: { predicate: [role('a'), is(headerInput(':path'), { suffix: '?x' })] } },
          DENY,
        ],
        [{ or_matcher: { predicate: [role('a'), role('b')] } }, ALLOW],
        [{ not_matcher: is(headerInput('x-role'), { contains: 'C', ignore_case: true }) }, ALLOW],
      ]),
    },
    [{ ...sent({ 'x-role': 'a' }), path: '/?x' }, NO],
    ...roles({ a: YES, b: YES, c: NO, d: YES }),
    [{}, YES],
  ],
  [
    'a nested matcher that finds nothing leaves the request to the next entry',
    {
      matcher: list(
        [
          [is(headerInput('x-role'), { prefix: 'a' }), { matcher: list([[role('a1'), DENY]]) }],
          [
            is(headerInput('x-role'), { prefix: 'b' }),
            { matcher: list([[role('b1'), ALLOW]], DENY) },
          ],
          [role('a2'), DENY],
        ],
        ALLOW,
      ),
    },
    ...roles({ a1: NO, a2: NO, a3: YES, b1: YES, b2: NO, c: YES }),
  ],
  [
    'an exact map falls back on `on_no_match`',
    {
      matcher: tree(
        headerInput('x-role'),
        'exact',
        { a: DENY, b: { matcher: list([[role('z'), DENY]]) } },
        ALLOW,
      ),
    },
    ...roles({ a: NO, aa: YES, b: YES }),
    [{}, YES],
  ],
  [
    'a prefix map takes the longest prefix that leads to an action',
    {
      matcher: tree(headerInput(':path'), 'prefix', {
        '/a': ALLOW,
        '/a/b': DENY,
        '/a/c': { matcher: list([[role('z'), DENY]]) },
      }),
    },
    ...paths({ '/a': YES, '/a/b/c': NO, '/a/c': YES, '/b': NO }),
  ],
  [
    'a tree of ranges takes the narrowest',
    {
      matcher: {
        matcher_tree: {
          input: networkInput('SourceIP'),
          custom_match: extension('xds.type.matcher.v3.IPMatcher', {
            range_matchers: [
              { ranges: [cidr('10.0.0.0', 8), cidr('10.1.1.0', 24)], on_match: ALLOW },
              { ranges: [cidr('10.1.0.0', 16)], on_match: DENY },
            ],
          }),
        },
      },
    },
    [via('10.2.0.1'), YES],
    [via('10.1.0.1'), NO],
    [via('10.1.1.1'), YES],
    [{}, NO],
  ],
  [
    'the source address follows the trusted hops',
    only(inRanges(networkInput('SourceIP'), cidr('10.0.0.0', 8), cidr('2001:db8::', 32))),
    [via('10.1.2.3'), YES],
    [via('2001:db8::1'), YES],
    [via('11.1.2.3'), NO],
    [{}, NO],
  ],
  ...['DirectSourceIP', 'DestinationIP'].map(name => [
    `${name}Input does not`,
    only(is(networkInput(name), { exact: '127.0.0.1' })),
    [via('10.1.2.3'), YES],
  ]),
  ...[
    ['source_ip', NO],
    ['direct_remote_ip', NO],
    ['remote_ip', YES],
  ].map(([field, answer]) => [
    `${field} and x-forwarded-for`,
    admits({ [field]: cidr('10.0.0.0', 8) }),
    [via('10.1.2.3'), answer],
  ]),
  [
    'an address from a header has the port 0',
    only(is(networkInput('SourcePort'), { exact: '0' })),
    [via('10.1.2.3'), YES],
    [{}, NO],
  ],
  [
    'ranges may be matched against a header',
    only(inRanges(headerInput('x-role'), cidr('10.0.0.0', 8))),
    ...roles({ '10.0.0.1': YES, '11.0.0.1': NO, text: NO }),
  ],
  [
    'the server name is the SNI, and is absent without one',
    only(is(networkInput('ServerName'), { safe_regex: { google_re2: {}, regex: '(a\\.shop)?' } })),
    [{ servername: 'a.shop' }, YES],
    [{ servername: 'b.shop' }, NO],
    [{ servername: '' }, NO],
  ],
  [
    'rules see the SNI too',
    admits(ANY, { requested_server_name: { exact: 'a.shop' } }),
    [{ servername: 'a.shop' }, YES],
    [{ servername: '' }, NO],
  ],
  [
    "a certificate's URIs are joined with commas",
    only(is(sslInput('UriSan'), { safe_regex: { google_re2: {}, regex: '.*/(web|a,.*/b)' } })),
    [{ as: 'web' }, YES],
    [{ as: 'many' }, YES],
    [{ as: 'anonymous' }, NO],
  ],
  [
    'a second URI does not get a caller past a DENY of its first',
    except(is(sslInput('UriSan'), { exact: 'spiffe://shop/a' })),
    [{ as: 'web' }, YES],
    [{ as: 'many' }, STRICTER],
  ],
  ...[
    only(is(sslInput('DnsSan'), { exact: '*.shop,db.bank' })),
    only(is(sslInput('Subject'), { exact: 'CN=many,O=Shop' })),
    san('URI', { exact: 'spiffe://shop/b' }),
    san('DNS', { exact: 'web.shop' }),
    san('EMAIL', { suffix: '@shop' }),
  ].map((config, i) => [
    `a caller is known by each kind of name (${i + 1})`,
    config,
    [{ as: 'many' }, YES],
    [{ as: 'web' }, NO],
    [{ as: 'anonymous' }, NO],
  ]),
  [
    'mtls_authenticated needs a certificate, and not only TLS',
    admits(mtls({ any_validated_client_certificate: true })),
    [{ as: 'web' }, YES],
    [{ as: 'anonymous' }, NO],
  ],
  [
    "claims are matched in Envoy Gateway's form",
    {
      matcher: list([
        [hasMetadata(JWT, ['payload', 'sub'], { present_match: true }, true), DENY],
        [hasMetadata(JWT, ['payload', 'roles'], { list_match: { one_of: text('admin') } }), ALLOW],
      ]),
    },
    [token({ sub: 'a', roles: ['admin'] }), YES],
    [token({ sub: 'a', roles: 'admin' }), NO],
    [token({ roles: ['admin'] }), NO],
    [{}, NO],
  ],
  [
    'beneath an input in doubt, a DENY applies and an ALLOW does not',
    {
      matcher: list([
        [
          { not_matcher: is(networkInput('FilterState', { key: 'a' }), { exact: 'b' }) },
          {
            matcher: list([
              [role('a'), DENY],
              [role('b'), ALLOW],
            ]),
          },
        ],
        [{ or_matcher: { predicate: [role('a'), role('c')] } }, ALLOW],
      ]),
    },
    ...roles({ a: NO, b: STRICTER, c: YES }),
  ],
  [
    'CEL reads the path, the method and the source',
    only(
      cel(
        call(
          '_&&_',
          method(attribute('request', 'path'), 'endsWith', '?x'),
          call(
            '_||_',
            call('_==_', 'POST', attribute('request', 'method')),
            method(attribute('source', 'address'), 'startsWith', '10.1.2.3:'),
          ),
        ),
      ),
    ),
    [{ path: '/?x', method: 'POST' }, YES],
    [{ path: '/?x', ...via('10.1.2.3') }, YES],
    [{ path: '/?x' }, NO],
    [{ method: 'POST' }, NO],
  ],
  ...[
    call('_!=_', celRole, 'a'),
    call('!_', call('@in', celRole, { list_expr: { elements: ['a', 'c'].map(constant) } })),
  ].map((expr, i) => [
    `in CEL an absent header is an error, which no negation makes true (${i + 1})`,
    only(cel(expr)),
    ...roles({ a: NO, b: YES }),
    [{}, NO],
  ]),
  [
    "CEL's `matches` looks anywhere",
    only(cel(method(attribute('request', 'url_path'), 'matches', 'b+$|^/c'))),
    ...paths({ '/abb?c': YES, '/ba': NO, '/cd': YES, '/a/c': NO }),
  ],
  [
    "CEL reads claims in kgateway's form",
    only(
      cel(
        call(
          '_||_',
          call(
            '_||_',
            call('_==_', celClaim('email'), 'a@shop'),
            call('_==_', celClaim('admin'), true),
          ),
          method(celClaim('groups'), 'contains', 'staff'),
        ),
      ),
    ),
    [token({ email: 'a@shop' }), YES],
    [token({ admin: true }), YES],
    [token({ groups: 'staff,other' }), YES],
    [token({ email: 'b@shop', groups: ['staff'] }), NO],
    [{}, NO],
  ],
  [
    'CEL finds a claim in a list or an object',
    only(cel(call('!_', call('@in', 'banned', celClaim('groups'))))),
    ...[['a'], { a: 'banned' }].map(groups => [token({ groups }), YES]),
    ...[['banned'], { banned: 1 }, 'a', undefined].map(groups => [token({ groups }), NO]),
  ],
  [
    'the rest of CEL is in doubt, and only that part of an expression',
    except(
      cel(call('_&&_', call('_==_', celRole, 'a'), call('_==_', attribute('request', 'id'), '1'))),
    ),
    ...roles({ a: STRICTER, b: YES }),
  ],
];

const jwt = named('jwt', 'filters.http.jwt_authn.v3.JwtAuthentication', {
  providers: {
    shop: {
      issuer: 'shop',
      payload_in_metadata: 'payload',
      local_jwks: inline(
        JSON.stringify({ keys: [{ kty: 'oct', alg: 'HS256', k: secret.toString('base64url') }] }),
      ),
    },
  },
  rules: [
    {
      match: { prefix: '/' },
      requires: {
        requires_any: { requirements: [{ provider_name: 'shop' }, { allow_missing: {} }] },
      },
    },
  ],
});

const tls = downstreamTls();
tls.typed_config.require_client_certificate = false;

/** The fields of a Listener that has a route for each case. */
const LISTENER = {
  listener_filters: [tlsInspector()],
  filter_chains: [
    {
      transport_socket: tls,
      filters: [
        manager('http', {
          use_remote_address: true,
          xff_num_trusted_hops: 1,
          filters: [jwt, rbac({}), rbac({}, { name: 'second' })],
          routes: CASES.map(([, config], i) => {
            const [first, second] = [config].flat();
            return {
              match: { prefix: '/', headers: [header('x-case', String(i)).header] },
              route: { cluster: 'app' },
              typed_per_filter_config: {
                ...configs.perRoute(first),
                second: configs.perRoute(second).rbac,
              },
            };
          }),
        }),
      ],
    },
  ],
};

/** `stricter` is the status to expect of the requests that only we refuse. */
async function runCases(t, port, stricter) {
  for (const [i, [title, , ...requests]] of CASES.entries()) {
    const statuses = [];
    for (const [{ as = 'anonymous', path = '/', headers, ...init }] of requests) {
      const options = { ...CALLERS[as], ...init, headers: { 'x-case': i, ...headers } };
      statuses.push((await request(port, path, { transport: https, ...options })).status);
    }
    const expected = requests.map(([, answer]) => (answer === STRICTER ? stricter : answer));
    t.strictSame(statuses, expected, title);
  }
}

module.exports = { LISTENER, runCases };
