'use strict';

// Long lists of rules in the shapes that control planes send. In each, only entry 7 matches `REQUEST`.

const {
  ANY,
  allow,
  cidr,
  header,
  matching,
  metadata,
  named,
  path,
  policy,
  template,
} = require('./rbac-configs');

const { action, hasMetadata, headerInput, inRanges, is, list, networkInput, sslInput, tree } =
  matching;
const JWT = 'envoy.filters.http.jwt_authn';

const REQUEST = {
  peer: {
    remoteAddress: '10.0.7.1',
    remotePort: 40000,
    localAddress: '10.255.0.1',
    localPort: 7,
    secure: true,
    serverName: 'host7.shop',
    principals: ['spiffe://cluster.local/ns/team7/sa/app0'],
  },
  path: '/api/v1/things7/42/parts',
  headers: ['x-user', 'user7', 'x-flag7', 'on'],
  metadata: [[JWT, { payload: { iss: 'shop', sub: 'someone', group: ['a', 'g7'], flag7: 'on' } }]],
};

const all = (...rules) => ({ and_rules: { rules } });
const both = (...ids) => ({ and_ids: { ids } });
const regex = regex => ({ safe_regex: { regex } });
const text = exact => ({ string_match: { exact } });
const claim = (name, value) => metadata(JWT, ['payload', name], value);
const stringOrList = value => ({
  or_match: { value_matchers: [{ list_match: { one_of: text(value) } }, text(value)] },
});
const id = (team, app = 0) => `spiffe://cluster.local/ns/team${team}/sa/app${app}`;
const range = i => cidr(`10.${i >> 8}.${i & 255}.0`, 24);
const GET = { or_rules: { rules: [header(':method', 'GET'), header(':method', 'HEAD')] } };
const upTo = (count, make) => Array.from({ length: count }, (_, i) => make(i));
const rules = make => count => ({ rules: allow({ ...upTo(count, make) }) });
const listed = make => count => ({
  matcher: list(
    upTo(count, i => [make(i), action('ALLOW', String(i))]),
    action('DENY'),
  ),
});
const mapped = (kind, input, key) => count => ({
  matcher: tree(
    input,
    kind,
    Object.fromEntries(upTo(count, i => [key(i), action('ALLOW', String(i))])),
  ),
});

/** Each takes a number of entries, and gives the filter's configuration. */
const SHAPES = {
  principals: rules(i => policy(GET, named({ exact: id(i) }))),
  'ends of principals': rules(i => policy(GET, named({ suffix: `/team${i}/sa/app0` }))),
  namespaces: rules(i => policy(GET, named(regex(`.*/ns/team${i}/.*`)))),
  'service accounts': rules(i =>
    policy(GET, named(regex(`spiffe://.+/ns/team${i}/(.+/|)sa/app0(/.+)?`))),
  ),
  paths: rules(i => policy(all(GET, path({ prefix: `/api/v1/things${i}/` })))),
  templates: rules(i => policy(all(GET, template(`/api/*/things${i}/{id}/**`)))),
  'namespaces by paths': rules(i =>
    policy(
      all(GET, path({ prefix: `/api/v1/things${i % 100}/` })),
      named(regex(`.*/ns/team${7 + Math.floor(i / 100)}/.*`)),
    ),
  ),
  claims: rules(i =>
    policy(
      ANY,
      both(
        claim('iss', text('shop')),
        claim('sub', { string_match: regex('.+') }),
        claim('group', stringOrList(`g${i}`)),
      ),
    ),
  ),
  'names of claims': rules(i => policy(ANY, claim(`flag${i}`, stringOrList('on')))),
  'names of flags': rules(i => policy(ANY, claim(`flag${i}`, { present_match: true }))),
  'names of headers': rules(i => policy(header(`x-flag${i}`, 'on'))),
  ports: rules(i => policy({ destination_port: i })),
  'server names': rules(i => policy({ requested_server_name: { exact: `host${i}.shop` } })),
  'a list of URIs': listed(i => is(sslInput('UriSan'), { exact: id(i) })),
  'a list of ranges': listed(i => inRanges(networkInput('SourceIP'), range(i))),
  'a list of paths': listed(i =>
    is(headerInput(':path'), regex(`^/api/v1/things${i}(/.*|\\?.*|$)`)),
  ),
  'a list of claims': listed(i =>
    hasMetadata(JWT, ['payload', 'group'], { list_match: { one_of: text(`g${i}`) } }),
  ),
  'an exact map': mapped('exact', headerInput('x-user'), i => `user${i}`),
  'a prefix map': mapped('prefix', headerInput(':path'), i => `/api/v1/things${i}/`),
};

module.exports = { REQUEST, SHAPES };
