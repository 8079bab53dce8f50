'use strict';

// RBAC (gRFC A41). A row is [title, the server's configuration, ...decisions], and a decision is
// [caller, call, result]. A configuration that needs the server's port is a function of it.
const { AUTHORITY } = require('./fleet');
const { spiffe } = require('./identities');
const { serve, typed } = require('./shapes');

const [YES, NO] = ['OK', 'PERMISSION_DENIED'];
const [GET, DELETE, RESET] = ['Orders/Get', 'Orders/Delete', 'Admin/Reset'].map(method => ({
  path: `/shop.${method}`,
}));
const sending = metadata => ({ ...GET, metadata });
const role = value => sending({ role: value });

const ANY = { any: true };
const policy = (permission, principal = ANY) => ({
  permissions: [permission].flat(),
  principals: [principal].flat(),
});
const rules = (action, ...policies) => ({
  action,
  policies: Object.fromEntries(policies.map((entry, i) => [`secret-policy-${i}`, entry])),
});
const rbac = fields => typed('extensions.filters.http.rbac.v3.RBAC', fields);
const allow = (...policies) => rbac({ rules: rules('ALLOW', ...policies) });
const deny = (...policies) => rbac({ rules: rules('DENY', ...policies) });
// With no `config`, `rbac` is still sent, empty: grpc-go rejects an override that lacks it.
const override = config => ({
  typed_per_filter_config: {
    rbac: typed('extensions.filters.http.rbac.v3.RBACPerRoute', {
      rbac: { rules: config?.rules },
    }),
  },
});

const only = (filter, options) => ({ filters: { rbac: filter }, ...options });
const permits = permission => only(allow(policy(permission)));
const admits = (principal, options) => only(allow(policy(ANY, principal)), options);

const path = matcher => ({ url_path: { path: matcher } });
const header = (name, matcher) => ({ header: { name, ...matcher } });
const equals = (name, exact) => header(name, { string_match: { exact } });
const named = principal_name => ({ authenticated: { principal_name } });
const is = name => named({ exact: spiffe(name) });
const cidr = (address_prefix, prefix_len) => ({ address_prefix, prefix_len });
const METADATA = {
  filter: 'envoy.filters.http.jwt_authn',
  path: [{ key: 'k' }],
  value: { present_match: true },
};
const ORDERS = path({ prefix: '/shop.Orders/' });
const OPTIONAL = { tls: { identity: 'orders', requires: false } };
const ONE_WAY = { tls: { identity: 'orders', verifies: false } };

/** Decisions for one caller, or for one call. */
const calls = (allowed, denied) => [
  ...allowed.map(call => ['alice', call, YES]),
  ...denied.map(call => ['alice', call, NO]),
];
const callers = (allowed, denied) => [
  ...allowed.map(caller => [caller, GET, YES]),
  ...denied.map(caller => [caller, GET, NO]),
];
const ALLOWED = ['alice', GET, YES];
const DENIED = ['alice', GET, NO];

const ACTIONS = [
  ['no rules', only(rbac()), ALLOWED],
  ['ALLOW with no policy', only(allow()), DENIED],
  ['DENY with no policy', only(deny()), ALLOWED],
  ['DENY', only(deny(policy(path({ exact: DELETE.path })))), ...calls([GET], [DELETE])],
  ['LOG', only(rbac({ rules: rules('LOG', policy(ORDERS)) })), ...calls([GET, RESET], [])],
  ['shadow rules', only(rbac({ shadow_rules: rules('DENY', policy(ANY)) })), ALLOWED],
  [
    'shadow rules beside real ones',
    only(rbac({ rules: rules('ALLOW'), shadow_rules: rules('ALLOW', policy(ANY)) })),
    DENIED,
  ],
  [
    'two policies',
    only(allow(policy(ORDERS, is('alice')), policy(path({ exact: RESET.path }), is('bob')))),
    ...calls([GET], [RESET]),
    ['bob', GET, NO],
    ['bob', RESET, YES],
  ],
  [
    'a DENY filter before an ALLOW filter',
    { filters: { a: deny(policy(path({ suffix: '/Delete' }))), b: allow(policy(ORDERS)) } },
    ...calls([GET], [DELETE, RESET]),
  ],
];

const PERMISSIONS = [
  ['part of a path', permits(path({ contains: 'Admin' })), ...calls([RESET], [GET])],
  [
    'a path in any case',
    permits([path({ exact: '/SHOP.orders/get', ignore_case: true }), path({ suffix: 'reset' })]),
    ...calls([GET], [RESET]),
  ],
  [
    'a regex for the whole path',
    permits(path({ safe_regex: { regex: '.*/Get|Delete' } })),
    ...calls([GET], [DELETE]),
  ],
  [
    'a header',
    permits(equals('role', 'admin')),
    ...calls([role('admin')], [role('Admin'), role(['admin', 'guest']), GET]),
  ],
  [
    'a header named in capitals',
    only(deny(policy(equals('Role', 'x')))),
    ...calls([GET], [role('x')]),
  ],
  [
    'a header sent twice',
    permits(equals('role', 'a,b')),
    ...calls([role(['a', 'b']), role('a,b')], [role(['b', 'a']), role('a, b')]),
  ],
  [
    'a header with a comma and a space',
    permits(equals('role', 'a, b')),
    ...calls([role('a, b')], [role(['a', 'b'])]),
  ],
  [
    'an inverted header',
    permits(header('role', { string_match: { exact: 'guest' }, invert_match: true })),
    ...calls([role('admin')], [role('guest'), GET]),
  ],
  [
    'a present header',
    permits(header('role', { present_match: true })),
    ...calls([role('x')], [GET]),
  ],
  [
    'an absent header',
    permits(header('role', { present_match: true, invert_match: true })),
    ...calls([GET], [role('x')]),
  ],
  [
    'a range',
    permits(header('role', { range_match: { start: -1, end: 10 } })),
    ...calls([role('-1'), role('9')], [role('10'), role('1.5'), role('x')]),
  ],
  [
    'the older header matchers',
    permits([header('role', { prefix_match: 'ad' }), header('role', { exact_match: 'root' })]),
    ...calls([role('admin'), role('root')], [role('bad')]),
  ],
  [':path', permits(equals(':path', GET.path)), ...calls([GET], [DELETE])],
  [':method', permits(equals(':method', 'POST')), ALLOWED],
  [':authority', permits(equals(':authority', AUTHORITY)), ALLOWED],
  ['host, as :authority', only(deny(policy(equals('host', AUTHORITY)))), DENIED],
  ['content-type', permits(equals('content-type', 'application/grpc')), ALLOWED],
  ['user-agent', permits(header('user-agent', { prefix_match: 'grpc-' })), ALLOWED],
  ['te, which is hidden', permits(header('te', { present_match: true })), DENIED],
  ['the local address', permits({ destination_ip: cidr('127.0.0.0', 8) }), ALLOWED],
  ['another local address', permits({ destination_ip: cidr('127.0.0.2', 32) }), DENIED],
  ['the local port', port => permits({ destination_port: port }), ALLOWED],
  ['another local port', port => permits({ destination_port: port - 1 }), DENIED],
  ['a claim, with no token', permits({ metadata: METADATA }), DENIED],
  [
    'an inverted claim, with no token',
    permits({ metadata: { ...METADATA, invert: true } }),
    ALLOWED,
  ],
  ['an empty server name', only(deny(policy({ requested_server_name: { exact: '' } }))), DENIED],
  ['a server name', permits({ requested_server_name: { exact: AUTHORITY } }), DENIED],
  [
    'and, or and not',
    permits({
      and_rules: {
        rules: [
          { or_rules: { rules: [ORDERS, equals('role', 'admin')] } },
          { not_rule: path({ suffix: '/Delete' }) },
        ],
      },
    }),
    ...calls([GET, { ...role('admin'), ...RESET }], [DELETE, RESET]),
  ],
];

const PRINCIPALS = [
  [
    'a URI SAN',
    admits(is('orders')),
    ...callers(['orders', 'chained'], ['bob', 'commaUri', 'commaDns', 'quoteDns']),
  ],
  ['the second URI SAN', admits(is('second')), ...callers(['twoUris'], ['alice'])],
  [
    'a DNS SAN, only where there is no URI',
    admits([named({ exact: 'two.shop.test' }), named({ exact: 'alice.shop.test' })]),
    ...callers(['dnsOnly'], ['alice', 'wildcard']),
  ],
  [
    'a SAN in quotes',
    admits(named({ exact: 'orders.shop.test' })),
    ...callers([], ['quotedDns', 'commonNameOnly']),
  ],
  [
    'the subject',
    admits(named({ exact: 'CN=carol,O=Shop' })),
    ...callers(['subjectOnly'], ['commaSubject']),
  ],
  [
    'a subject with a comma',
    admits(named({ exact: 'CN=carol\\,O=Shop' })),
    ...callers(['commaSubject'], ['subjectOnly']),
  ],
  [
    'the subject, only where there is no URI or DNS SAN',
    admits(named({ prefix: 'CN=' })),
    ...callers(['ipOnly'], ['alice', 'dnsOnly']),
  ],
  ['anyone with TLS', admits({ authenticated: {} }, ONE_WAY), ...callers(['anonymous'], [])],
  [
    'no certificate, as an empty name',
    admits(named({ exact: '' }), ONE_WAY),
    ...callers(['anonymous'], []),
  ],
  ['an empty name', admits(named({ exact: '' })), DENIED],
  ['a name, with no certificate', admits(is('alice'), OPTIONAL), ...callers([], ['anonymous'])],
  [
    'a certificate that is not verified',
    admits(is('orders'), ONE_WAY),
    ...callers([], ['stranger']),
  ],
  [
    'plaintext, which is not authenticated',
    admits([{ authenticated: {} }, named({ exact: '' })], { tls: null }),
    ...callers([], ['plaintext']),
  ],
  ['plaintext, as anyone', admits(ANY, { tls: null }), ...callers(['plaintext'], [])],
  ...['source_ip', 'direct_remote_ip', 'remote_ip'].flatMap(field => [
    [field, admits({ [field]: cidr('127.9.9.9', 8) }), ALLOWED],
    [
      `another ${field}`,
      admits({ [field]: cidr('10.0.0.0', 8) }),
      ...calls([], [sending({ 'x-forwarded-for': '10.0.0.1' })]),
    ],
  ]),
  ['every IPv4 address', admits({ remote_ip: cidr('0.0.0.0', 0) }), ALLOWED],
  ['every IPv6 address', admits({ remote_ip: cidr('::', 0) }), DENIED],
  [
    'a header, path or metadata as the principal',
    admits([equals('role', 'admin'), path({ exact: RESET.path }), { metadata: METADATA }]),
    ...calls([role('admin'), RESET], [GET]),
  ],
  [
    'and, or and not of principals',
    admits({
      and_ids: {
        ids: [{ or_ids: { ids: [named({ prefix: spiffe('') })] } }, { not_id: is('bob') }],
      },
    }),
    ...callers(['alice'], ['bob', 'dnsOnly']),
  ],
];

const overridden = [
  serve(GET.path, override(allow(policy(ANY, is('bob'))))),
  serve(RESET.path, override()),
  serve(''),
];
const OVERRIDES = [
  [
    'overrides on routes',
    only(deny(policy(ANY, is('bob'))), { host: { routes: overridden } }),
    ...calls([DELETE, RESET], [GET]),
    ['bob', GET, YES],
    ['bob', RESET, YES],
    ['bob', DELETE, NO],
  ],
  [
    'overrides on a host and its routes, by RDS',
    only(rbac(), { rds: true, host: { routes: overridden, ...override(allow()) } }),
    ...calls([RESET], [GET, DELETE]),
    ['bob', GET, YES],
  ],
];

module.exports = [...ACTIONS, ...PERMISSIONS, ...PRINCIPALS, ...OVERRIDES];
