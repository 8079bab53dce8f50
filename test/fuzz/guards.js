'use strict';

// Valid settings of the filters that decide who is let in, and what callers and services send them.
const X = require('xds-mesh/testing');
const A = require('../routing/rbac-configs');
const Z = require('../support/authorizer');
const { createAuthority } = require('../support/certificates');
const S = require('../support/sidecar');
const T = require('../support/tokens');

const { action, cel, extension, hasMetadata, headerInput, inRanges, is, list, tree } = A.matching;
const { networkInput, sslInput } = A.matching;

const issuers = ['ES256', 'HS256', 'EdDSA'].map(alg => T.createIssuer('shop', { alg }));
const claims = { aud: ['a', 'b'], exp: 2e9, nbf: 1, scope: 'a b', org: { id: 1.5, on: true } };
const CLAIMS = [
  { iss: 'shop', sub: 'ann', ...claims },
  { aud: 'a', iat: 1, jti: 'a' },
];
const KEY_SETS = issuers.map(({ jwk }) => ({ keys: [jwk, { ...jwk, use: 'enc' }] }));

const local = issuers[0].provider({
  audiences: ['https://a/'],
  subjects: { prefix: 'a' },
  max_lifetime: '60s',
  from_headers: [{ name: 'x-token', value_prefix: 'T ' }],
  from_params: ['t'],
  from_cookies: ['t'],
  forward_payload_header: 'x-payload',
  claim_to_headers: [{ header_name: 'x-org', claim_name: 'org.id' }],
  payload_in_metadata: 'payload',
  normalize_payload_in_metadata: { space_delimited_claims: ['scope'] },
});
const retry_policy = { num_retries: 2, retry_back_off: { base_interval: '1s' } };
const remote_jwks = {
  http_uri: { uri: 'https://idp/keys?v=1', cluster: 'idp', timeout: '1s' },
  cache_duration: '60s',
  async_fetch: { failed_refetch_duration: '2s' },
  retry_policy,
};
const jwt = T.jwtFilter(
  { local, remote: { remote_jwks } },
  {
    rules: [
      { match: { safe_regex: { regex: '/a/\\d+' } }, requirement_name: 'both' },
      { match: { prefix: '/' }, requires: T.anyOf('local', T.ALLOW_MISSING) },
    ],
    requirement_map: { both: T.allOf('local', T.anyOf('remote', T.ALLOW_FAILED)) },
  },
);

const text = { string_match: { exact: 'a' } };
const value = { or_match: { value_matchers: [text, { list_match: { one_of: text } }] } };
const claim = A.metadata('envoy.filters.http.jwt_authn', ['payload', 'a'], value);
const body = { max_request_bytes: 9, allow_partial_message: true };
const http_service = Z.httpService({
  path_prefix: '/check',
  retry_policy,
  authorization_request: { headers_to_add: [{ key: 'x-a', value: '%REQ(:path)%' }] },
  authorization_response: { allowed_upstream_headers: Z.names('x-user') },
});
const authorizers = [
  Z.extAuthz({
    with_request_body: body,
    filter_enabled_metadata: claim.metadata,
    status_on_error: { code: 503 },
    decoder_header_mutation_rules: { allow_expression: { regex: 'x-.*' } },
  }),
  Z.extAuthz({ http_service, allowed_headers: Z.names('cookie') }),
];

const constant = string_value => ({ const_expr: { string_value } });
const call = (name, ...args) => ({ call_expr: { function: name, args } });
const path = { select_expr: { operand: { ident_expr: { name: 'request' } }, field: 'path' } };
const expression = call(
  '_||_',
  call('matches', path, constant('^/a+')),
  call('!_', call('@in', path, { list_expr: { elements: [constant('/b')] } })),
);
const [ALLOW, DENY] = [action('ALLOW'), action('DENY')];
const office = A.cidr('10.0.0.0', 8);
const byAddress = {
  matcher_tree: {
    input: networkInput('SourceIP'),
    custom_match: extension('xds.type.matcher.v3.IPMatcher', {
      range_matchers: [{ ranges: [office], on_match: ALLOW }],
    }),
  },
};
const matcher = list(
  [
    [cel(expression), DENY],
    [{ not_matcher: inRanges(networkInput('DirectSourceIP'), office) }, DENY],
    [hasMetadata('a', ['b'], value), { matcher: byAddress }],
    [is(sslInput('UriSan'), { prefix: 'spiffe://a/' }), ALLOW],
  ],
  { matcher: tree(headerInput('x-a'), 'prefix', { a: ALLOW, ab: DENY }) },
);
const custom = extension('envoy.extensions.rbac.principals.mtls_authenticated.v3.Config', {
  san_matcher: { san_type: 'DNS', matcher: { exact: 'web.shop' } },
});
const rules = A.allow({ a: A.policy(A.template('/v{v}/{name=a/*}/**'), [claim, { custom }]) });

const typed_per_filter_config = {
  ...T.jwtOverride({ requirement_name: 'both' }).typed_per_filter_config,
  ...Z.perRoute({
    check_settings: { context_extensions: { a: 'b' }, with_request_body: body, http_service },
  }).typed_per_filter_config,
};
const validator = fields => ({
  '@type': 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret',
  name: 'roots',
  validation_context: {
    custom_validator_config: S.named(
      'spiffe',
      'transport_sockets.tls.v3.SPIFFECertValidatorConfig',
      fields,
    ),
  },
});
const { cert } = createAuthority();
const bundle = { keys: [{ use: 'x509-svid', x5c: [cert.replace(/-.*-|\s/g, '')] }] };
const served = (...filters) => S.inboundListener('in', 9, { filter_chains: [{ filters }] });

const GUARDS = [
  ...[
    jwt,
    ...authorizers,
    A.rbac({ matcher }),
    A.rbac({ rules, shadow_matcher: byAddress }),
    Z.setMetadata('set', { metadata_namespace: 'a', value: { b: ['a', 1] } }),
  ].map(filter => served(S.manager('a', { filters: [filter] }))),
  served(S.networkRbac({ matcher: byAddress, delay_deny: '1s' }), Z.networkExtAuthz(), Z.TCP_PROXY),
  X.routes('orders', [X.route('a', { typed_per_filter_config })]),
  validator({ trust_domains: [{ name: 'shop', trust_bundle: { inline_string: cert } }] }),
  validator({ trust_bundles: { inline_string: JSON.stringify({ trust_domains: { a: bundle } }) } }),
];

const headers = [Z.option('x-a', 'b', { append: true }), Z.option(':path', '/b')];
const ANSWERS = [
  {
    status: {},
    ok_response: {
      headers,
      headers_to_remove: ['x-b'],
      response_headers_to_add: headers,
      query_parameters_to_set: [{ key: 'a', value: 'b c' }],
      query_parameters_to_remove: ['d'],
    },
    dynamic_metadata: { a: { b: [true, 'c'] } },
  },
  { status: { code: 7 }, denied_response: { status: { code: 401 }, headers, body: 'no' } },
];

module.exports = { ANSWERS, CLAIMS, GUARDS, KEY_SETS };
