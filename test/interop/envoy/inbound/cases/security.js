'use strict';

// Tokens, external authorization and RBAC, and all three in a Listener like Istio's.

const { extAuthz, httpService, names, networkExtAuthz } = require('../../../../support/authorizer');
const { grpcService, perRoute } = require('../../../../support/authorizer');
const { ALLOW_FAILED, ALLOW_MISSING, allOf, anyOf, bearer } = require('../../../../support/tokens');
const { createIssuer, encode, inSeconds, jwtFilter } = require('../../../../support/tokens');
const { jwtOverride, keySet } = require('../../../../support/tokens');
const { ANN, as, ask, authority, BOB, chain, differs, filter, H2, header } = require('../shapes');
const { httpInspector, mutualTls, networkFilter, on, onlyPort } = require('../shapes');
const { originalDst, overH2As, permissive, proxyProtocol, proxyV2, range } = require('../shapes');
const { direct, raw, spiffe, STRANGER, tcpProxy, text, tlsInspector, typed } = require('../shapes');

const shop = createIssuer('shop');
const partner = createIssuer('partner', { alg: 'RS256' });
const remote = createIssuer('remote');
const GRPC = { 'content-type': 'application/grpc', te: 'trailers' };
const CALL = { ...H2, body: 'body' };

/** What the key server and the authorization services know. */
exports.SERVICES = {
  keys: { '/keys': keySet(remote.jwk), '/nonsense': 'not a key set' },
  users: { one: 'ann' },
  principals: [spiffe('ann')],
};

const plain = options => ({ filter_chains: [chain(options)] });
const rule = (prefix, requires) => ({ match: { prefix }, requires });
const by = provider_name => ({ provider_name });
const withToken = (note, line, status, token, options) =>
  ask(line, status, bearer(token), { note, ...options });
const TOKEN = shop.sign({ aud: 'web' });
const PARTNERS = partner.sign();
const EXPIRED = shop.sign({ aud: 'web', exp: inSeconds(-3600) });
const FORGED = createIssuer('shop').sign({ aud: 'web' });
const claimed = (note, status, claims, header) =>
  withToken(note, '/', status, shop.sign({ aud: 'web', ...claims }, header));

exports['good and bad tokens'] = {
  listener: plain({ filters: [jwtFilter({ shop: shop.provider({ audiences: ['web'] }) })] }),
  requests: [
    withToken('good', '/', 200, TOKEN),
    withToken('good', '/', 200, TOKEN, H2),
    ask('/a?b=c', 401),
    ask('/', 401, {}, H2),
    ask('POST /', 200, GRPC, CALL),
    ask(`/?access_token=${TOKEN}&a=b`, 200),
    ask('/', 401, { authorization: 'Basic YTpi' }),
    ask('/', 401, { authorization: `bearer ${TOKEN}` }),
    withToken('expired', '/', 401, EXPIRED),
    withToken('forged', '/', 401, FORGED),
    withToken('another issuer', '/', 401, PARTNERS),
    withToken('one part', '/', 401, 'nonsense'),
    withToken('no JSON', '/', 401, 'YQ.YQ.YQ'),
    withToken('no payload', '/', 401, `${encode({ alg: 'ES256' })}.YQ.YQ`),
    withToken('unsigned', '/', 401, `${encode({ alg: 'none' })}.${encode({ iss: 'shop' })}.`),
    withToken('a secret', '/', 401, createIssuer('shop', { alg: 'HS256' }).sign({ aud: 'web' })),
    claimed('within the skew', 200, { exp: inSeconds(-1), nbf: inSeconds(30) }),
    claimed('early', 401, { nbf: inSeconds(3600) }),
    claimed('exp as text', 401, { exp: 'soon' }),
    claimed('audiences', 200, { aud: ['other', 'https://web/'] }),
    claimed('another audience', 403, { aud: 'other' }),
    claimed('no audience', 403, { aud: undefined }),
    claimed('no issuer', 401, { iss: undefined }),
    claimed('no key id', 200, {}, { kid: undefined }),
    claimed('another key id', 401, {}, { kid: 'k2' }),
  ],
};

const ALGORITHMS = ['RS384', 'PS256', 'ES384', 'ES512', 'EdDSA', 'HS256'].map(alg =>
  createIssuer('shop', { alg, kid: alg }),
);
const fetched = (path, cluster = 'keys') => ({
  issuer: 'remote',
  remote_jwks: { http_uri: { uri: `http://keys.test${path}`, cluster, timeout: '10s' } },
});
const KEYED = {
  local: shop.provider({ local_jwks: text(keySet(...ALGORITHMS.map(({ jwk }) => jwk))) }),
  remote: fetched('/keys'),
  absent: fetched('/absent'),
  nonsense: fetched('/nonsense'),
  down: fetched('/keys', 'down'),
};

exports['key sets'] = {
  listener: plain({
    filters: [
      jwtFilter(KEYED, { rules: Object.keys(KEYED).map(name => rule(`/${name}`, by(name))) }),
    ],
  }),
  requests: [
    ...ALGORITHMS.map(issuer => withToken(issuer.jwk.kid, '/local', 200, issuer.sign())),
    withToken('fetched', '/remote', 200, remote.sign()),
    withToken('cached', '/remote', 200, remote.sign({ sub: 'bob' })),
    withToken('forged', '/remote', 401, createIssuer('remote').sign()),
    ...['/absent', '/nonsense', '/down'].map(path =>
      withToken('no keys', path, 401, remote.sign()),
    ),
  ],
};

const FORMS = {
  one: by('shop'),
  audience: { provider_and_audiences: { provider_name: 'shop', audiences: ['admin'] } },
  any: anyOf('shop', 'partner'),
  all: allOf('shop', 'partner'),
  optional: anyOf('shop', ALLOW_MISSING),
  missing: ALLOW_MISSING,
  lax: anyOf('shop', ALLOW_FAILED),
  nested: allOf(anyOf('shop', ALLOW_MISSING), 'partner'),
  open: undefined,
};
const SENT = {
  none: {},
  shop: bearer(TOKEN),
  partner: { 'x-partner': PARTNERS },
  both: { ...bearer(TOKEN), 'x-partner': PARTNERS },
  expired: bearer(EXPIRED),
  unknown: bearer(remote.sign()),
};
/** The statuses for each of `SENT` in turn. */
const VERDICTS = {
  one: [401, 200, 401, 200, 401, 401],
  audience: [401, 403, 401, 403, 401, 401],
  any: [401, 200, 200, 200, 401, 401],
  all: [401, 401, 401, 200, 401, 401],
  optional: [200, 200, 200, 200, 401, 401],
  missing: [200, 200, 200, 200, 401, 401],
  lax: [200, 200, 200, 200, 200, 200],
  nested: [401, 401, 200, 200, 401, 401],
  open: [200, 200, 200, 200, 200, 200],
};

exports['requirements'] = {
  listener: plain({
    filters: [
      jwtFilter(
        {
          shop: shop.provider(),
          partner: partner.provider({ from_headers: [{ name: 'x-partner' }] }),
        },
        {
          rules: Object.entries(FORMS).map(([name, form]) => rule(`/${name}`, form)),
          requirement_map: { partners: by('partner') },
          bypass_cors_preflight: true,
        },
      ),
    ],
    routes: [
      on('/one/off', 'a', jwtOverride({ disabled: true })),
      on('/one/named', 'a', jwtOverride({ requirement_name: 'partners' })),
      on('/one/misnamed', 'a', jwtOverride({ requirement_name: 'absent' })),
      on('/'),
    ],
  }),
  requests: [
    ...Object.entries(VERDICTS).flatMap(([name, statuses]) =>
      Object.entries(SENT).map(([note, sent], i) => ask(`/${name}`, statuses[i], sent, { note })),
    ),
    ask('/unruled', 200),
    ask('/one/off', 200),
    ask('/one/named', 200, SENT.partner),
    ask('/one/named', 401, SENT.shop),
    ask('/one/misnamed', 403, SENT.shop),
    ask('OPTIONS /one', 200, { origin: 'https://a.test', 'access-control-request-method': 'PUT' }),
    ask('OPTIONS /one', 401),
  ],
};

const CLAIMS = { sub: 'ann', level: 3, admin: true, org: { name: 'shop' }, groups: ['a', 'b'] };
const RICH = shop.sign(CLAIMS);
const LOCATED = {
  placed: shop.provider({
    from_headers: [{ name: 'x-token' }, { name: 'x-auth', value_prefix: 'Token ' }],
    from_params: ['token'],
    from_cookies: ['session'],
  }),
  kept: shop.provider({ forward: true, forward_payload_header: 'x-payload' }),
  claims: shop.provider({
    claim_to_headers: ['sub', 'level', 'admin', 'org.name', 'groups', 'absent'].map(claim_name => ({
      claim_name,
      header_name: `x-${claim_name.replace('.', '-')}`,
    })),
  }),
};

exports['where tokens are found, and what is passed on'] = {
  listener: plain({
    filters: [
      jwtFilter(LOCATED, {
        rules: [
          ...Object.keys(LOCATED).map(name => rule(`/${name}`, by(name))),
          rule('/optional', anyOf('claims', ALLOW_MISSING)),
        ],
      }),
    ],
  }),
  requests: [
    ask('/placed', 200, { 'x-token': TOKEN }),
    ask('/placed', 200, { 'x-auth': `Token ${TOKEN}` }),
    ask('/placed', 401, { 'x-auth': TOKEN }),
    ask(`/placed?a=1&token=${TOKEN}&b=2`, 200),
    differs(
      'The rest of a query',
      { 'request path': ['/placed?a=2&z=1', '/placed?z=1&a=2'] },
      ask(`/placed?z=1&token=${TOKEN}&a=2`, 200),
    ),
    ask('/placed', 200, { cookie: `a=1; session=${TOKEN}` }),
    ask('/placed', 200, { cookie: ['a=1', `session="${TOKEN}"`] }, H2),
    ask('/placed', 401, bearer(TOKEN)),
    ask(`/placed?token=${FORGED}`, 401, { 'x-token': TOKEN }),
    ask('/kept', 200, { ...bearer(RICH), 'x-payload': 'forged' }),
    ask(`/kept?access_token=${RICH}`, 200),
    ask('/claims', 200, bearer(RICH)),
    ask('/claims', 200, { ...bearer(RICH), 'x-sub': 'forged', 'x-absent': 'forged' }, H2),
    ask('/optional', 200, { 'x-sub': 'forged' }),
    ask('/unruled', 200, { 'x-sub': 'forged', 'x-payload': 'forged' }),
  ],
};

const KNOWN = bearer('one');

for (const [name, service] of Object.entries({
  gRPC: { include_peer_certificate: true, include_tls_session: true },
  HTTP: {
    allowed_headers: names('x-a'),
    http_service: httpService({
      path_prefix: '/check',
      authorization_response: { allowed_upstream_headers: names('x-user') },
    }),
  },
})) {
  exports[`external authorization over ${name}`] = {
    listener: permissive({
      manager: { upgrade_configs: [{ upgrade_type: 'websocket' }] },
      filters: [extAuthz({ ...service, with_request_body: { max_request_bytes: 10 } })],
      routes: [
        on('/open', 'a', perRoute({ disabled: true })),
        on('/more', 'a', perRoute({ check_settings: { context_extensions: { a: 'b' } } })),
        on('/a'),
      ],
    }),
    requests: [
      ask('/a?b=c', 200, { ...KNOWN, 'x-a': '1', 'x-user': 'forged' }),
      ask('/a?b=c', 200, KNOWN, H2),
      ask('/a', 200, KNOWN, as(ANN, { sni: 'shop.test' })),
      ask('/a', 200, KNOWN, overH2As(BOB)),
      ask('/a', 401),
      ask('/a', 401, bearer('two'), H2),
      ask('POST /a', 200, GRPC, CALL),
      ask('POST /a', 200, KNOWN, { body: 'short' }),
      ask('POST /a', 200, KNOWN, CALL),
      ask('POST /a', 413, KNOWN, { body: 'well over ten bytes' }),
      ask('/a', 101, { ...KNOWN, connection: 'upgrade', upgrade: 'websocket' }),
      ask('/a', 401, { connection: 'upgrade', upgrade: 'websocket' }),
      ask('/open', 200),
      ask('/more', 200, KNOWN),
      ask('/none', 404, KNOWN),
    ],
  };
}

exports['a body that authorization waits for in vain'] = {
  listener: plain({
    manager: { request_timeout: '0.2s' },
    filters: [extAuthz({ with_request_body: { max_request_bytes: 10 } })],
  }),
  requests: [raw(['POST / HTTP/1.1', 'host: shop.test', 'content-length: 5'], 408)],
};

const DOWN = { grpc_service: grpcService({ envoy_grpc: { cluster_name: 'down' } }) };

for (const [name, fields, status] of [
  ['refuses', {}, 403],
  ['has its own status', { status_on_error: { code: 'ServiceUnavailable' } }, 503],
  ['is passed over', { failure_mode_allow: true, failure_mode_allow_header_add: true }, 200],
]) {
  exports[`an authorization service that is down ${name}`] = {
    listener: plain({ filters: [extAuthz({ ...DOWN, ...fields })] }),
    requests: [ask('/', status, KNOWN)],
  };
}

const any = { any: true };
const under = prefix => ({ url_path: { path: { prefix } } });
const policy = (permission, principal = any) => ({
  permissions: [permission],
  principals: [principal],
});
const rbac = (name, fields) => filter(name, 'rbac.v3.RBAC', fields);
const rules = (action, policies) => ({ rules: { action, policies } });
const principal = matcher => ({ authenticated: { principal_name: matcher } });
const claim = (key, value) => ({
  metadata: {
    filter: 'envoy.filters.http.jwt_authn',
    path: ['payload', ...key.split('.')].map(key => ({ key })),
    value,
  },
});
const is = exact => ({ string_match: { exact } });
const has = exact => ({ list_match: { one_of: is(exact) } });
const template = path_template => ({
  uri_template: {
    name: 'template',
    typed_config: typed('path.match.uri_template.v3.UriTemplateMatchConfig', { path_template }),
  },
});
/** A policy for each principal, under the path of its name. */
const byPath = principals =>
  Object.fromEntries(
    Object.entries(principals).map(([name, each]) => [name, policy(under(`/${name}`), each)]),
  );
const XFF = 'x-forwarded-for';

exports['RBAC rules'] = {
  listener: port =>
    permissive({
      filters: [
        rbac(
          'deny',
          rules('DENY', {
            bob: policy(under('/any/ann'), principal({ suffix: 'bob' })),
            far: policy(under('/any/far'), { remote_ip: range('192.0.2.0', 24) }),
          }),
        ),
        rbac(
          'allow',
          rules('ALLOW', {
            ...byPath({
              any,
              ann: principal({ exact: spiffe('ann') }),
              dns: principal({ exact: 'ann.test' }),
              subject: principal({ exact: 'CN=carl' }),
              secure: { authenticated: {} },
              not: { not_id: principal({ suffix: 'bob' }) },
              direct: { direct_remote_ip: range('127.1.0.0', 16) },
              remote: { remote_ip: range('192.0.2.0', 24) },
              inside: { remote_ip: range('127.0.0.0', 8) },
              header: { header: header('x-a', { prefix: 'yes', ignore_case: true }) },
              and: {
                and_ids: {
                  ids: [{ authenticated: {} }, { header: header(':method', { exact: 'PUT' }) }],
                },
              },
            }),
            ...Object.fromEntries(
              Object.entries({
                port: { destination_port: port },
                elsewhere: { destination_port_range: { start: 1, end: port } },
                address: { destination_ip: range('127.0.0.1') },
                sni: { requested_server_name: { exact: 'shop.test' } },
                host: { header: header(':authority', { suffix: '.shop.test' }) },
                query: { header: header(':path', { suffix: '?a=b' }) },
              }).map(([name, rule]) => [
                name,
                policy({ and_rules: { rules: [under(`/${name}`), rule] } }),
              ]),
            ),
            one: policy(template('/users/*/orders')),
            many: policy(template('/files/{name=**}.txt')),
          }),
        ),
      ],
      routes: [
        on('/off', 'a', {
          typed_per_filter_config: { allow: typed('filters.http.rbac.v3.RBACPerRoute') },
        }),
        on({ safe_regex: { regex: '/[^z].*' } }),
      ],
    }),
  requests: [
    ask('/any', 200),
    ask('/other', 403),
    ask('/other', 403, {}, H2),
    ask('HEAD /other', 403),
    ask('POST /other', 200, GRPC, CALL),
    ask('/z', 403),
    ask('/off', 200),
    ...Object.entries({
      '/any/ann': [200, 200, 403],
      '/ann': [403, 200, 403],
      '/secure': [403, 200, 200],
      '/not': [200, 200, 403],
      'PUT /and': [403, 200, 200],
      '/and': [403, 403, 403],
    }).flatMap(([line, statuses]) =>
      [{}, as(ANN), overH2As(BOB)].map((caller, i) => ask(line, statuses[i], {}, caller)),
    ),
    ask('/dns', 200, {}, as(authority.issue({ dns: ['ann.test'] }))),
    differs("A certificate's other names", 403, ask('/dns', 200, {}, as(ANN))),
    ask('/subject', 200, {}, as(authority.issue({ commonName: 'carl' }))),
    ask('/direct', 200, {}, { from: '127.1.2.3' }),
    ask('/direct', 403, { [XFF]: '127.1.2.3' }),
    ask('/remote', 403),
    ask('/remote', 200, { [XFF]: '192.0.2.1' }, as(ANN)),
    differs(
      "A plaintext caller's `x-forwarded-for`",
      403,
      ask('/remote', 200, { [XFF]: '192.0.2.1' }),
    ),
    ask('/any/far', 200),
    ask('/any/far', 200, { [XFF]: '198.51.100.1' }),
    ask('/inside', 200),
    ask('/inside', 403, { [XFF]: '192.0.2.1' }),
    ask('/any/far', 403, { [XFF]: '192.0.2.1' }),
    ask('/any/far', 403, { [XFF]: '192.0.2.1' }, as(ANN)),
    ask('/header', 200, { 'x-a': ['yes', 'no'] }),
    ask('/header', 200, { 'x-a': 'YES!' }),
    ask('/header', 403, { 'x-a': 'no' }),
    ask('/port', 200),
    ask('/elsewhere', 403),
    ask('/address', 200),
    ask('/sni', 200, {}, as(ANN, { sni: 'shop.test' })),
    ask('/sni', 403, {}, as(ANN, { sni: 'other.test' })),
    ask('/host', 200, { host: 'a.shop.test' }),
    ask('/host', 403),
    ask('/query?a=b', 200),
    ask('/query?a=c', 403),
    ...['/users/1/orders', '/users/1/orders?a=/b', '/files/a/b.txt'].map(path => ask(path, 200)),
    ...['/users/1/2/orders', '/users/1/orders/', '/files/a.png'].map(path => ask(path, 403)),
  ],
};

const respelt = (line, ours) => differs('Other spellings of a guarded path', ours, ask(line, 200));

exports['paths that an application may read as one'] = {
  listener: plain({
    filters: [
      jwtFilter({ shop: shop.provider() }, { rules: [rule('/account', by('shop'))] }),
      rbac(
        'deny',
        rules('DENY', {
          admin: policy({ url_path: { path: { exact: '/admin' } } }),
          read: policy(under('/report'), { header: header(':method', { exact: 'GET' }) }),
        }),
      ),
    ],
    routes: [direct('/private', 403, 'no'), on('/')],
  }),
  requests: [
    ...['/admin', '/report', '/private'].map(path => ask(path, 403)),
    ask('/account', 401),
    ...['/Other/', '/admin/users', 'POST /report'].map(line => ask(line, 200)),
    ...['/Admin', '/admin/', 'HEAD /report'].map(line => respelt(line, 403)),
    respelt('/Account', 401),
    respelt('/Private', 400),
  ],
};

const CLAIMED = {
  text: [claim('sub', is('ann')), { sub: 'ann' }, { sub: 'bob' }],
  nested: [claim('org.name', is('shop')), { org: { name: 'shop' } }, { org: 'shop' }],
  list: [claim('groups', has('staff')), { groups: ['a', 'staff'] }, { groups: 'staff' }],
  scope: [claim('scope', has('write')), { scope: 'read write' }, { scope: 'read' }],
  flag: [claim('admin', { bool_match: true }), { admin: true }, { admin: 'true' }],
  number: [claim('n', { double_match: { range: { start: 1, end: 3 } } }), { n: 1 }, { n: 3 }],
  present: [claim('email', { present_match: true }), { email: '' }, {}],
  null: [claim('team', { null_match: {} }), { team: null }, { team: 0 }],
};
const ON_CLAIMS = {
  payload_in_metadata: 'payload',
  normalize_payload_in_metadata: { space_delimited_claims: ['scope'] },
};

exports['RBAC on claims'] = {
  listener: plain({
    filters: [
      jwtFilter({ shop: shop.provider(ON_CLAIMS) }, { requires: anyOf('shop', ALLOW_MISSING) }),
      rbac(
        'allow',
        rules(
          'ALLOW',
          byPath(Object.fromEntries(Object.entries(CLAIMED).map(([name, [id]]) => [name, id]))),
        ),
      ),
    ],
  }),
  requests: [
    ...Object.entries(CLAIMED).flatMap(([name, [, fitting, other]]) => [
      withToken('fits', `/${name}`, 200, shop.sign(fitting)),
      withToken('does not fit', `/${name}`, 403, shop.sign(other)),
    ]),
    ask('/text', 403),
  ],
};

const input = (type, fields) => ({
  name: 'input',
  typed_config: { '@type': `type.googleapis.com/envoy.${type}`, ...fields },
});
const headerInput = header_name =>
  input('type.matcher.v3.HttpRequestHeaderMatchInput', { header_name });
const URI_SAN = input('extensions.matching.common_inputs.ssl.v3.UriSanInput');
const SOURCE_IP = input('extensions.matching.common_inputs.network.v3.SourceIPInput');
const act = (name, action) => ({
  action: { ...input('config.rbac.v3.Action', { name, action }), name: 'action' },
});
const test = (input, value_match) => ({ single_predicate: { input, value_match } });
const listOf = (...pairs) => ({
  matcher_list: { matchers: pairs.map(([predicate, on_match]) => ({ predicate, on_match })) },
});
const inRange = ({ address_prefix, prefix_len }) => ({
  single_predicate: {
    input: SOURCE_IP,
    custom_match: input('extensions.matching.input_matchers.ip.v3.Ip', {
      stat_prefix: 'ip',
      cidr_ranges: [{ address_prefix, prefix_len }],
    }),
  },
});
const [ALLOW, DENY] = [act('in', 'ALLOW'), act('out', 'DENY')];

const ALL_BUT_BOB = { ...listOf([test(URI_SAN, { suffix: '/bob' }), DENY]), on_no_match: ALLOW };

exports['the matcher form of RBAC'] = {
  listener: permissive({
    filters: [
      rbac('matcher', {
        matcher: {
          matcher_tree: {
            input: headerInput(':path'),
            prefix_match_map: {
              map: {
                '/open': ALLOW,
                '/open/not': DENY,
                '/ann': { matcher: listOf([test(URI_SAN, { exact: spiffe('ann') }), ALLOW]) },
                '/near': {
                  matcher: {
                    ...listOf([inRange(range('127.1.0.0', 16)), ALLOW]),
                    on_no_match: DENY,
                  },
                },
                '/read': {
                  matcher: listOf(
                    [{ not_matcher: test(headerInput(':method'), { exact: 'GET' }) }, DENY],
                    [
                      {
                        or_matcher: {
                          predicate: [
                            test(headerInput('x-a'), { suffix: 'b' }),
                            test(URI_SAN, { contains: '/sa/' }),
                          ],
                        },
                      },
                      ALLOW,
                    ],
                  ),
                },
              },
            },
          },
        },
      }),
    ],
  }),
  requests: [
    ask('/open', 200),
    ask('/open/not', 403),
    ask('/other', 403),
    ask('/ann', 200, {}, as(ANN)),
    ask('/ann', 403, {}, overH2As(BOB)),
    ask('/ann', 403),
    ask('/near', 200, {}, { from: '127.1.0.1' }),
    ask('/near', 403),
    ask('/read', 200, { 'x-a': 'ab' }),
    ask('/read', 200, {}, as(BOB)),
    ask('/read', 403),
    ask('PUT /read', 403, { 'x-a': 'ab' }),
  ],
};

exports["the matcher form on a certificate that isn't there"] = {
  listener: {
    listener_filters: [tlsInspector()],
    filter_chains: [{ transport_protocol: 'tls' }, undefined].map(match =>
      chain({
        match,
        tls: match && mutualTls({ require_client_certificate: false }),
        filters: [rbac('matcher', { matcher: ALL_BUT_BOB })],
      }),
    ),
  },
  requests: [
    ask('/ann', 200, {}, as(ANN)),
    ask('/bob', 403, {}, as(BOB)),
    ask('/anonymous', 200, {}, as({})),
    ask('/plaintext', 403),
  ],
};

const networkRbac = fields => networkFilter('rbac', 'rbac.v3.RBAC', fields);
const connect = (status, options) => ask('/', status, {}, { over: 'tcp', ...options });
const guarded = (filters, cluster = 'tcp') => ({
  listener_filters: [tlsInspector()],
  filter_chains: [{ transport_protocol: 'tls' }, undefined].map(match => ({
    filter_chain_match: match,
    transport_socket: match && mutualTls({ alpn: ['redis'] }),
    filters: [...filters, tcpProxy(cluster)],
  })),
});
const ANN_OR_NEAR = networkRbac(
  rules('ALLOW', {
    ann: policy(any, principal({ exact: spiffe('ann') })),
    near: policy(any, { direct_remote_ip: range('127.1.0.0', 16) }),
    sni: policy({ requested_server_name: { exact: 'open.test' } }),
  }),
);

exports['network RBAC before a TCP server'] = {
  kind: 'tcp',
  listener: guarded([ANN_OR_NEAR]),
  requests: [
    connect('echoed', as(ANN)),
    connect('echoed', as(ANN, { alpn: ['other', 'redis'] })),
    connect('closed', as(BOB)),
    connect('echoed', as(BOB, { sni: 'open.test' })),
    connect('closed', { note: 'stranger', ...as(STRANGER) }),
    connect('echoed', { from: '127.1.0.1' }),
    connect('closed'),
  ],
};

exports['the matcher form before a TCP server'] = {
  kind: 'tcp',
  listener: guarded([networkRbac({ matcher: ALL_BUT_BOB })]),
  requests: [connect('echoed', as(ANN)), connect('closed', as(BOB)), connect('closed')],
};

exports['external authorization before a TCP server'] = {
  kind: 'tcp',
  listener: guarded([networkExtAuthz()]),
  requests: [connect('echoed', as(ANN)), connect('closed', as(BOB)), connect('closed')],
};

exports['a TCP proxy before an HTTP server'] = {
  listener: guarded([ANN_OR_NEAR], 'a'),
  requests: [
    ask('/a/../b', 200, { 'x-envoy-internal': 'true' }, as(ANN)),
    ask('POST /', 200, {}, { from: '127.1.0.1', body: 'body' }),
    ask('/', 101, { connection: 'upgrade', upgrade: 'websocket' }, as(ANN)),
    ask('/', 'closed', {}, as(BOB)),
  ],
};

const tenant = value => ({
  preface: proxyV2('192.0.2.1', '198.51.100.1', { extensions: [[0xe0, value]] }),
});

exports['network RBAC on a PROXY header'] = {
  listener: {
    listener_filters: [
      proxyProtocol({
        rules: [{ tlv_type: 0xe0, on_tlv_present: { metadata_namespace: 'lb', key: 'tenant' } }],
      }),
    ],
    filter_chains: [
      chain({
        ahead: [
          networkRbac(
            rules('ALLOW', {
              tenant: policy(any, {
                metadata: { filter: 'lb', path: [{ key: 'tenant' }], value: is('a') },
              }),
              remote: policy(any, { remote_ip: range('192.0.2.7') }),
              direct: policy(any, { direct_remote_ip: range('192.0.2.8') }),
            }),
          ),
        ],
      }),
    ],
  },
  requests: [
    ask('/', 200, {}, tenant('a')),
    ask('/', 'closed', {}, tenant('b')),
    ask('/', 200, {}, { preface: proxyV2('192.0.2.7', '198.51.100.1') }),
    ask('/', 'closed', {}, { preface: proxyV2('192.0.2.8', '198.51.100.1') }),
  ],
};

const ISTIO_HTTP = ['istio-http/1.0', 'istio-http/1.1', 'istio-h2'];
const ISTIO_TLS = mutualTls({
  validation: {
    trusted_ca: text(authority.cert),
    match_subject_alt_names: [{ prefix: 'spiffe://shop.test/' }],
  },
});
const sidecar = (match, tls) =>
  chain({
    match,
    tls,
    manager: {
      server_name: 'istio-envoy',
      stream_idle_timeout: '0s',
      use_remote_address: false,
      forward_client_cert_details: 'APPEND_FORWARD',
      set_current_client_cert_details: { subject: true, dns: true, uri: true },
      proxy_100_continue: true,
      upgrade_configs: [{ upgrade_type: 'websocket' }],
      normalize_path: true,
      path_with_escaped_slashes_action: 'KEEP_UNCHANGED',
    },
    routes: [
      on('/', {
        timeout: '0s',
        retry_policy: { retry_on: 'reset-before-request', num_retries: 2 },
        max_stream_duration: { max_stream_duration: '0s', grpc_timeout_header_max: '0s' },
      }),
    ],
    filters: [
      rbac('custom', {
        shadow_rules: { action: 'DENY', policies: { 'ext-authz-pay': policy(under('/pay')) } },
        shadow_rules_stat_prefix: 'custom_',
      }),
      extAuthz({
        filter_enabled_metadata: {
          filter: 'envoy.filters.http.rbac',
          path: [{ key: 'custom_shadow_effective_policy_id' }],
          value: { string_match: { prefix: 'ext-authz' } },
        },
      }),
      jwtFilter(
        {
          shop: shop.provider({
            ...ON_CLAIMS,
            audiences: ['web'],
            claim_to_headers: [{ header_name: 'x-sub', claim_name: 'sub' }],
          }),
        },
        { requires: anyOf('shop', ALLOW_MISSING), bypass_cors_preflight: true },
      ),
      rbac(
        'deny',
        rules('DENY', {
          admin: policy(under('/admin')),
          banned: policy(
            any,
            claim('group', { or_match: { value_matchers: [has('banned'), is('banned')] } }),
          ),
        }),
      ),
      rbac(
        'allow',
        rules('ALLOW', {
          ann: policy(any, principal({ exact: spiffe('ann') })),
          staff: policy(any, claim('group', is('staff'))),
        }),
      ),
      filter('envoy.filters.http.fault', 'fault.v3.HTTPFault'),
      filter('envoy.filters.http.cors', 'cors.v3.Cors'),
    ],
  });
const passthrough = (match, transport_socket) => ({
  filter_chain_match: match,
  transport_socket,
  filters: [networkRbac(rules('ALLOW', {})), tcpProxy('a')],
});
/** `declared` is the port that a Service declares. Any other falls to the chains that inspect. */
const virtualInbound = declared => ({
  listener_filters: [
    originalDst(),
    tlsInspector({ initial_read_buffer_size: 512 }, onlyPort(15006)),
    httpInspector({}, { or_match: { rules: [declared, 15006].map(onlyPort) } }),
  ],
  listener_filters_timeout: '0s',
  continue_on_listener_filters_timeout: true,
  filter_chains: [
    { filter_chain_match: { destination_port: 15006 }, filters: [tcpProxy('down')] },
    sidecar({ transport_protocol: 'tls', application_protocols: ISTIO_HTTP }, ISTIO_TLS),
    sidecar({ transport_protocol: 'raw_buffer', application_protocols: ['http/1.1', 'h2c'] }),
    passthrough({ transport_protocol: 'tls', application_protocols: ['istio'] }, ISTIO_TLS),
    passthrough({ transport_protocol: 'raw_buffer' }),
    passthrough({ transport_protocol: 'tls' }),
    sidecar(
      {
        destination_port: declared,
        transport_protocol: 'tls',
        application_protocols: ['istio', ...ISTIO_HTTP],
      },
      ISTIO_TLS,
    ),
    sidecar({ destination_port: declared, transport_protocol: 'raw_buffer' }),
  ],
});
const meshed = identity => as(identity, { alpn: ['istio-http/1.1', 'istio', 'http/1.1'] });
const MESHED_H2 = { ...H2, ...as(ANN, { alpn: ['istio-h2', 'istio', 'h2'] }) };
const ofGroup = group => bearer(shop.sign({ aud: 'web', group }));
/** These are the headers with which a caller's own sidecar sends a request. */
const FROM_SIDECAR = {
  'x-forwarded-proto': 'http',
  'x-request-id': '5b1c7c1e-8f0a-4b6e-9d57-2f3a4b5c6d7e',
  'x-envoy-attempt-count': '1',
  'x-envoy-decorator-operation': 'shop.test:80/*',
};

exports["a Listener like Istio's, on a declared port"] = {
  listener: virtualInbound,
  requests: [
    ask('/', 200, FROM_SIDECAR, meshed(ANN)),
    ask(
      'POST /',
      200,
      { ...FROM_SIDECAR, ...GRPC, 'grpc-timeout': '30S' },
      { ...MESHED_H2, body: 'a' },
    ),
    ask('/', 200, { [XFF]: '192.0.2.1', 'x-envoy-external-address': '192.0.2.1' }, meshed(ANN)),
    ask('/', 200, { 'x-forwarded-client-cert': 'By=gateway' }, meshed(ANN)),
    ask('POST /', 200, { expect: '100-continue' }, { ...meshed(ANN), body: 'body' }),
    ask('/', 101, { connection: 'upgrade', upgrade: 'websocket' }, meshed(ANN)),
    ask('/', 403, {}, meshed(BOB)),
    ask('/', 200, ofGroup('staff'), meshed(BOB)),
    ask('/', 200, ofGroup('staff')),
    ask('/', 200, ofGroup('staff'), H2),
    ask('/', 403),
    ask('/', 403, ofGroup(['a', 'banned']), meshed(ANN)),
    ask('/', 401, bearer(EXPIRED), meshed(ANN)),
    ...['/admin', '/a/../admin', '/%61dmin', '/a\\..\\admin'].map(path =>
      ask(path, 403, {}, meshed(ANN)),
    ),
    ask('/projects/a%2Fb//c', 200, {}, meshed(ANN)),
    ask('/pay', 401, {}, meshed(ANN)),
    ask('/pay', 200, KNOWN, meshed(ANN)),
    ask('/pay', 403, KNOWN, meshed(BOB)),
    ask('/', 'closed', {}, meshed(authority.issue({ uri: [spiffe('ann', 'other.test')] }))),
    ask('/', 'closed', {}, as(ANN, { alpn: ['http/1.1'] })),
    raw(['GET / HTTP/1.0'], 426),
  ],
};

exports["a Listener like Istio's, on another port"] = {
  listener: virtualInbound(8080),
  requests: [
    ask('/', 200, FROM_SIDECAR, meshed(ANN)),
    ask('/', 200, FROM_SIDECAR, MESHED_H2),
    ask('/', 200, ofGroup('staff')),
    ask('/', 403, {}, H2),
    ask('/', 'closed', {}, as(ANN, { alpn: ['istio'] })),
    ask('/', 'closed', {}, as(ANN)),
    raw(['GET / HTTP/1.0'], 'closed'),
  ],
};
