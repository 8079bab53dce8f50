'use strict';

// Each HTTP filter, and how routes override and disable filters.
const { ALWAYS, SESSION, fault, sessionState, wrapped } = require('../../routing/filter-configs');
const {
  byHeader,
  key,
  local,
  perRoute,
  rule,
  shared,
} = require('../../routing/rate-limit-configs');
const rbac = require('../../routing/rbac-configs');
const {
  CALLED,
  EXPLAIN,
  HTTP,
  LINKERD_IN,
  LINKERD_OUT,
  LIVE,
  OUTBOUND,
  add,
  matching,
  to,
  typed,
  virtualHost,
  weighted,
} = require('./words');

const FAULTY = [...OUTBOUND, 'server', 'HTTP server', ...EXPLAIN];
const A = { to: 'a' };
const OFF = wrapped({ disabled: true });

const filter = (typed_config, fields) => ({ name: 'f', typed_config, ...fields });
const overriding = f => ({ typed_per_filter_config: { f } });

const abort = (http_status, fields) =>
  fault({ abort: { http_status, percentage: ALWAYS }, ...fields });
/** A limit that no request passes. Its answer names it in `x-by`. */
const closed = name => local(0, { response_headers_to_add: [add('x-by', name)] });
const OVER_LIMIT = { overallCode: 'OVER_LIMIT' };
const everyRequest = fields => shared({ rate_limits: [rule(key('all'))], ...fields });

const rules = given => typed('envoy.extensions.filters.http.rbac.v3.RBAC', { rules: given });
const rulesHere = given => rbac.perRoute(given && { rules: given }).rbac;
const denying = permission => rbac.deny({ rule: rbac.policy(permission) });
const DENIED = { filtered: 403 };

const CORS = typed('envoy.extensions.filters.http.cors.v3.Cors');
const corsPolicy = (origin, fields) =>
  typed('envoy.extensions.filters.http.cors.v3.CorsPolicy', {
    allow_origin_string_match: [{ exact: origin }],
    ...fields,
  });
const WEB = 'https://web.test';
const ALLOWS_WEB = { 'access-control-allow-origin': WEB };
const ALLOWS_NONE = { 'access-control-allow-origin': null };

const session = cookie => typed(SESSION, sessionState({ name: 'sid', ...cookie }));
const SPLIT = [weighted('a', 1), weighted('b', 1)];

/**
 * The cases for a filter's overrides. `config(n)` and `override(n)` configure it in the nth of five
 * ways, `outcome(n)` is what `request(n)` then meets, and `unfiltered` is what it meets with no filter.
 */
function overrideCases(name, on, { config, override = config, outcome, request, unfiltered = A }) {
  const at = n => overriding(override(n));
  const meets = (n, fields) => [{ ...request?.(n), ...fields }, outcome(n)];
  const passes = fields => [{ ...request?.(0), ...fields }, unfiltered];
  const split = { path: '/s/Split', on: on.filter(adapter => adapter !== 'server') };
  const host = word => `${word}.${name.replaceAll(' ', '-').toLowerCase()}.test`;
  return [
    {
      name: `${name}: the most specific override wins`,
      on,
      filters: [filter(config(0))],
      table: at(1),
      hosts: [
        virtualHost([host('plain')], [to('a')]),
        virtualHost(
          ['*'],
          [to([weighted('a', 1, at(4))], '/s/Split', at(3)), to('a', '/s/Own', at(3)), to('a')],
          at(2),
        ),
      ],
      tries: [
        meets(1, { authority: host('plain') }),
        meets(2),
        meets(3, { path: '/s/Own' }),
        meets(4, split),
      ],
    },
    {
      name: `${name}: each level can disable it, and a more specific one enable it`,
      on,
      filters: [filter(config(0))],
      hosts: [
        virtualHost([host('off')], [to('a', '/s/Own', at(3)), to('a')], overriding(OFF)),
        virtualHost(
          ['*'],
          [
            to([weighted('a', 1, overriding(OFF))], '/s/Split'),
            to('a', '/s/Own', overriding(OFF)),
            to('a'),
          ],
        ),
      ],
      tries: [
        meets(0),
        passes({ path: '/s/Own' }),
        passes(split),
        passes({ authority: host('off') }),
        meets(3, { authority: host('off'), path: '/s/Own' }),
      ],
    },
    ...[
      ['the Listener', { filters: [filter(config(0), { disabled: true })] }],
      ['the route configuration', { filters: [filter(config(0))], table: overriding(OFF) }],
    ].map(([level, fields]) => ({
      name: `${name}: disabled in ${level}, it runs only where a route configures it`,
      on,
      ...fields,
      routes: [to('a', '/s/Own', overriding(wrapped({ config: override(3) }))), to('a')],
      tries: [passes(), meets(3, { path: '/s/Own' })],
    })),
  ];
}

const STATUSES = [400, 401, 403, 404, 503];

module.exports = [
  {
    name: 'fault: an abort on one route',
    on: [...FAULTY, ...LINKERD_OUT, ...LINKERD_IN],
    filters: [filter(fault())],
    routes: [to('a', '/s/Fail', overriding(abort(503))), to('a')],
    tries: [
      [{ path: '/s/Fail' }, { filtered: 503 }],
      [{}, A],
    ],
  },
  {
    name: 'fault: an abort of no requests',
    on: [...FAULTY, ...LINKERD_OUT, ...LINKERD_IN],
    filters: [filter(fault())],
    routes: [to('a', {}, overriding(fault({ abort: { http_status: 503, percentage: {} } })))],
    tries: [[{ times: 4 }, A]],
  },
  {
    name: 'fault: a gRPC status, after a delay',
    on: ['channel', 'explain gRPC'],
    filters: [
      filter(
        fault({
          delay: { fixed_delay: '0.001s', percentage: ALWAYS },
          abort: { grpc_status: 10, percentage: ALWAYS },
        }),
      ),
    ],
    tries: [[{}, { filtered: 200, grpc: 'ABORTED' }]],
  },
  {
    name: 'fault: narrowed by a header and by the cluster',
    on: FAULTY.filter(adapter => adapter !== 'server'),
    filters: [
      filter(
        abort(503, { headers: [{ name: 'x-v', present_match: true }], upstream_cluster: 'b' }),
      ),
    ],
    routes: [to('b', '/s/B'), to('a')],
    tries: [
      [{ path: '/s/B', headers: { 'x-v': '1' } }, { filtered: 503 }],
      [{ path: '/s/B' }, { to: 'b' }],
      [{ headers: { 'x-v': '1' } }, A],
    ],
  },
  {
    name: "fault: chosen by the request's header",
    on: FAULTY,
    filters: [filter(fault({ abort: { header_abort: {}, percentage: ALWAYS } }))],
    tries: [
      [{}, A],
      [
        { headers: { 'x-envoy-fault-abort-request': '403' } },
        {
          filtered: 403,
          but: { on: ['gateway'], because: 'an outside caller loses its x-envoy-* headers', ...A },
        },
      ],
    ],
  },
  ...overrideCases('fault', FAULTY, {
    config: n => abort(STATUSES[n]),
    outcome: n => ({ filtered: STATUSES[n] }),
  }),

  {
    name: 'local limit: requests pass until the bucket is empty',
    on: LIVE,
    filters: [
      filter(
        local(2, {
          enable_x_ratelimit_headers: 'DRAFT_VERSION_03',
          response_headers_to_add: [add('x-by', 'local')],
        }),
      ),
    ],
    tries: [
      [
        {},
        { to: 'a', got: { 'x-ratelimit-limit': '2', 'x-ratelimit-remaining': '1', 'x-by': null } },
      ],
      [{}, A],
      [{}, { filtered: 429, got: { 'x-ratelimit-remaining': '0', 'x-by': 'local' } }],
    ],
  },
  {
    name: 'local limit: its own status',
    on: LIVE,
    filters: [filter(local(0, { status: { code: 403 } }))],
    routes: [
      to('a', '/s/Grpc', overriding(local(0, { rate_limited_as_resource_exhausted: true }))),
      to('a'),
    ],
    tries: [
      [{}, { filtered: 403 }],
      [{ path: '/s/Grpc' }, { filtered: 429, grpc: 'RESOURCE_EXHAUSTED' }],
    ],
  },
  {
    name: 'local limit: one that is not enforced marks the request',
    on: LIVE,
    filters: [
      filter(
        local(0, {
          filter_enforced: { default_value: {} },
          request_headers_to_add_when_not_enforced: [add('x-over', '1')],
        }),
      ),
    ],
    tries: [[{}, { to: 'a', saw: { 'x-over': '1' } }]],
  },
  ...overrideCases('local limit', LIVE, {
    config: n => closed(`${n}`),
    outcome: n => ({ filtered: 429, got: { 'x-by': `${n}` } }),
  }),

  {
    name: "global limit: the service's answer and headers",
    on: LIVE,
    filters: [
      filter(
        shared({
          rate_limits: [rule(byHeader('user'))],
          response_headers_to_add: [add('x-by', 'global')],
        }),
      ),
    ],
    tries: [
      [{ limiter: OVER_LIMIT }, { to: 'a', asked: [] }],
      [
        {
          headers: { 'x-user': 'ann' },
          limiter: {
            overallCode: 'OK',
            requestHeadersToAdd: [{ key: 'x-plan', value: 'free' }],
            responseHeadersToAdd: [{ key: 'x-left', value: '9' }],
          },
        },
        {
          to: 'a',
          asked: ['user=ann'],
          saw: { 'x-plan': 'free' },
          got: { 'x-left': '9', 'x-by': null },
        },
      ],
      [
        {
          headers: { 'x-user': 'bob' },
          limiter: { ...OVER_LIMIT, responseHeadersToAdd: [{ key: 'x-left', value: '0' }] },
        },
        { filtered: 429, got: { 'x-left': '0', 'x-by': 'global', 'x-envoy-ratelimited': 'true' } },
      ],
    ],
  },
  {
    name: "global limit: a route's rules replace its virtual host's",
    on: LIVE,
    filters: [filter(shared())],
    host: { rate_limits: [rule(key('host'))] },
    routes: [to('a', '/s/Own', { action: { rate_limits: [rule(key('route'))] } }), to('a')],
    tries: [
      [{}, { to: 'a', asked: ['generic_key=host'] }],
      [
        { path: '/s/Own', on: OUTBOUND },
        { to: 'a', asked: ['generic_key=route'] },
      ],
    ],
  },
  ...overrideCases('global limit', LIVE, {
    config: n => shared({ rate_limits: [rule(key(`${n}`))] }),
    override: n => perRoute({ rate_limits: [rule(key(`${n}`))] }),
    request: () => ({ limiter: OVER_LIMIT }),
    outcome: n => ({ filtered: 429, asked: [`generic_key=${n}`] }),
  }),
  ...[false, true].map(failure_mode_deny => ({
    name: `global limit: a service that fails, with failure_mode_deny ${failure_mode_deny}`,
    on: LIVE,
    filters: [filter(everyRequest({ failure_mode_deny }))],
    tries: [
      [
        { limiter: Object.assign(new Error('broken'), { code: 13 }) },
        failure_mode_deny ? { filtered: 500 } : A,
      ],
    ],
  })),

  {
    name: 'RBAC: ALLOW admits only what a policy matches',
    on: CALLED,
    filters: [
      filter(
        rules(
          rbac.allow({
            staff: rbac.policy(rbac.path({ prefix: '/s/' }), rbac.header('x-role', 'staff')),
          }),
        ),
      ),
    ],
    tries: [
      [{ path: '/s/Get', headers: { 'x-role': 'staff' } }, A],
      [{ path: '/t/Get', headers: { 'x-role': 'staff' } }, DENIED],
      [{ path: '/s/Get', headers: { 'x-role': ['guest', 'staff'] } }, DENIED],
      [{ path: '/s/Get' }, DENIED],
    ],
  },
  {
    name: 'RBAC: DENY sees the normalised path and any line of a header, and is not optional',
    on: CALLED,
    manager: { normalize_path: true },
    filters: [
      filter(rules(denying([rbac.path({ exact: '/s/Delete' }), rbac.header('x-role', 'guest')])), {
        is_optional: true,
      }),
    ],
    tries: [
      [{}, A],
      [{ path: '/t/../s/Delete' }, DENIED],
      [{ headers: { 'x-role': ['staff', 'guest'] } }, DENIED],
    ],
  },
  {
    name: 'RBAC: an override with no rules turns it off',
    on: CALLED,
    filters: [filter(rules(denying()))],
    routes: [to('a', '/s/Open', overriding(rulesHere())), to('a')],
    tries: [
      [{ path: '/s/Open' }, A],
      [{}, DENIED],
    ],
  },
  {
    name: 'RBAC: it judges a request whose route would not serve it',
    on: CALLED,
    filters: [filter(rules(denying()))],
    routes: [{ match: matching(), redirect: { path_redirect: '/new' } }],
    tries: [[{}, DENIED]],
  },
  ...overrideCases('RBAC', CALLED, {
    config: n => rules(denying(rbac.header('x-level', `${n}`))),
    override: n => rulesHere(denying(rbac.header('x-level', `${n}`))),
    request: n => ({ headers: { 'x-level': `${n}` } }),
    outcome: () => DENIED,
  }),

  {
    name: 'CORS: preflights and responses',
    on: [...HTTP, 'HTTP server'],
    filters: [filter(CORS)],
    host: overriding(
      corsPolicy(WEB, { allow_methods: 'PUT', max_age: '60', expose_headers: 'x-reply' }),
    ),
    tries: [
      [
        { method: 'OPTIONS', headers: { origin: WEB, 'access-control-request-method': 'PUT' } },
        {
          filtered: 200,
          got: {
            ...ALLOWS_WEB,
            'access-control-allow-methods': 'PUT',
            'access-control-max-age': '60',
          },
        },
      ],
      [
        { headers: { origin: WEB } },
        { to: 'a', got: { ...ALLOWS_WEB, 'access-control-expose-headers': 'x-reply' } },
      ],
      [{ headers: { origin: 'https://other.test' } }, { to: 'a', got: ALLOWS_NONE }],
    ],
  },
  {
    name: 'CORS: a gRPC call is left alone, since no browser makes one',
    on: ['channel', 'server'],
    filters: [filter(CORS, { is_optional: true })],
    host: overriding(corsPolicy(WEB)),
    tries: [[{ headers: { origin: WEB } }, { to: 'a', got: ALLOWS_NONE }]],
  },
  {
    name: "CORS: a later filter's refusal has its headers",
    on: [...HTTP, 'HTTP server'],
    filters: [filter(CORS), filter(closed('local'), { name: 'limit' })],
    host: overriding(corsPolicy(WEB)),
    tries: [[{ headers: { origin: WEB } }, { filtered: 429, got: ALLOWS_WEB }]],
  },
  ...overrideCases('CORS', HTTP, {
    config: () => CORS,
    override: n => corsPolicy(WEB, { expose_headers: `x-${n}` }),
    request: () => ({ headers: { origin: WEB } }),
    // The filter in the Listener has no policy of its own.
    outcome: n => ({ to: 'a', got: { 'access-control-expose-headers': n ? `x-${n}` : null } }),
    unfiltered: { to: 'a', got: ALLOWS_NONE },
  }),

  {
    name: 'sessions: a cookie is set once, and holds its weighted cluster',
    on: OUTBOUND,
    filters: [filter(session({ path: '/s' }))],
    routes: [to(SPLIT, '/s/Split'), to('a')],
    tries: [
      [
        { path: '/s/Get' },
        { to: 'a', got: { 'set-cookie': /^sid=[\w=+/]+; Path=\/s; HttpOnly$/ } },
      ],
      [{ path: '/t/Get' }, { to: 'a', got: { 'set-cookie': null } }],
      [
        { path: '/s/Split', session: 'b', times: 8 },
        { to: 'b', got: { 'set-cookie': null } },
      ],
      [
        { path: '/s/Get', session: 'b' },
        { to: 'a', got: { 'set-cookie': /^sid=/ } },
      ],
    ],
  },
  ...overrideCases('sessions', OUTBOUND, {
    config: n => session({ name: `s${n}` }),
    override: n =>
      typed(`${SESSION}PerRoute`, { stateful_session: sessionState({ name: `s${n}` }) }),
    outcome: n => ({ to: 'a', got: { 'set-cookie': new RegExp(`^s${n}=`) } }),
    unfiltered: { to: 'a', got: { 'set-cookie': null } },
  }),

  {
    name: 'filters run in order, and a refusal ends the chain',
    on: LIVE,
    filters: [filter(closed('first')), filter(everyRequest(), { name: 'second' })],
    tries: [[{}, { filtered: 429, got: { 'x-by': 'first' }, asked: [] }]],
  },
  {
    name: 'a filter sees the header that an earlier one added, but not those of the route',
    on: LIVE,
    filters: [
      filter(
        local(0, {
          filter_enforced: { default_value: {} },
          request_headers_to_add_when_not_enforced: [add('x-over', '1')],
        }),
      ),
      filter(shared({ rate_limits: [rule(byHeader('over')), rule(byHeader('late'))] }), {
        name: 'second',
      }),
    ],
    host: { request_headers_to_add: [add('x-late', '1'), add('x-over', '2')] },
    tries: [[{}, { to: 'a', asked: ['over=1'], saw: { 'x-over': '1,2', 'x-late': '1' } }]],
  },
  {
    name: "a refusal has the headers of earlier filters, and the route's edits",
    on: LIVE,
    filters: [
      filter(local(9, { enable_x_ratelimit_headers: 'DRAFT_VERSION_03' })),
      filter(everyRequest(), { name: 'second' }),
    ],
    host: { response_headers_to_add: [add('x-host', '1')] },
    tries: [
      [
        { limiter: OVER_LIMIT },
        { filtered: 429, got: { 'x-ratelimit-limit': '9', 'x-host': '1' } },
      ],
    ],
  },
  {
    name: "a route edits a response before filters do, so it cannot remove a filter's header",
    on: LIVE,
    filters: [filter(local(9, { enable_x_ratelimit_headers: 'DRAFT_VERSION_03' }))],
    host: { response_headers_to_remove: ['x-ratelimit-limit'] },
    tries: [[{}, { to: 'a', got: { 'x-ratelimit-limit': '9' } }]],
  },
  {
    name: 'a response meets the filters in reverse order',
    on: LIVE,
    filters: [
      filter(everyRequest({ domain: 'one' })),
      filter(local(9, { enable_x_ratelimit_headers: 'DRAFT_VERSION_03' }), { name: 'second' }),
    ],
    tries: [
      [
        {
          limiter: {
            overallCode: 'OK',
            responseHeadersToAdd: [{ key: 'x-ratelimit-limit', value: '1' }],
          },
        },
        { to: 'a', got: { 'x-ratelimit-limit': '9,1' } },
      ],
    ],
  },
  {
    name: 'an optional filter that we lack is skipped, as is an override for no filter',
    on: [...LIVE, ...EXPLAIN],
    filters: [
      filter(typed('xds.type.v3.TypedStruct', { type_url: 'type.googleapis.com/acme.Stats' }), {
        is_optional: true,
      }),
    ],
    host: { typed_per_filter_config: { other: closed('other') } },
    tries: [[{}, A]],
  },
];
