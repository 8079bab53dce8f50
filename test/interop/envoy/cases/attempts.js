'use strict';

const { ask, header, on } = require('../shapes');

const retrying = (prefix, retry_on, policy, action) =>
  on(prefix, { retry_policy: { retry_on, ...policy }, ...action });
const tried = (line, status, ...steps) => ask(line, status, {}, { steps });

exports.retries = {
  host: {
    include_request_attempt_count: true,
    include_attempt_count_in_response: true,
    retry_policy: { retry_on: 'retriable-4xx' },
  },
  routes: [
    retrying('/5xx', '5xx'),
    retrying('/thrice', '5xx', { num_retries: 3 }),
    retrying('/zero', '5xx', { num_retries: 0 }),
    retrying('/gateway', 'gateway-error'),
    retrying('/reset', 'reset'),
    retrying('/connect', 'connect-failure'),
    retrying('/codes', 'retriable-status-codes', { retriable_status_codes: [418] }),
    retrying('/headers', 'retriable-headers', {
      retriable_headers: [header('x-again', { exact: '1' })],
    }),
    retrying('/safe', '5xx', { retriable_request_headers: [header(':method', { exact: 'GET' })] }),
    retrying('/grpc', 'unavailable'),
    retrying('/limited', 'envoy-ratelimited'),
    retrying('/slow', '5xx', { per_try_timeout: '0.3s' }),
    retrying('/budget', '5xx', {}, { cluster: 'no-retries' }),
    retrying('/dead', 'connect-failure', {}, { cluster: 'dead' }),
    on('/'),
  ],
  requests: [
    tried('/5xx', 200, 500),
    tried('/5xx', 502, 500, 502),
    tried('/5xx', 200, 'reset'),
    tried('/5xx', 503, 'reset', 'reset'),
    tried('/5xx', 409, 409),
    tried('/5xx', 200, 'cut'),
    tried('/5xx', 503, { status: 503, headers: { 'x-envoy-ratelimited': 'true' } }),
    ask('POST /5xx', 200, {}, { steps: [503], body: 'order' }),
    ask('POST /5xx', 200, {}, { steps: [503], body: 'order', chunked: true }),
    tried('/thrice', 200, 500, 501, 502),
    tried('/thrice', 503, 500, 501, 502, 503),
    tried('/zero', 500, 500),
    tried('/gateway', 500, 500),
    tried('/gateway', 200, 504),
    tried('/reset', 200, 'reset'),
    tried('/reset', 503, 503),
    tried('/connect', 503, 'reset'),
    tried('/codes', 200, 418),
    tried('/codes', 500, 500),
    tried('/headers', 200, { headers: { 'x-again': '1' } }),
    tried('/safe', 200, 500),
    tried('DELETE /safe', 500, 500),
    tried('/grpc', 200, { headers: { 'grpc-status': '14' } }),
    tried('/limited', 200, { status: 429, headers: { 'x-envoy-ratelimited': 'true' } }),
    tried('/slow', 200, 'hang'),
    tried('/slow', 504, 'hang', 'hang'),
    tried('/budget', 500, 500),
    tried('/dead', 503),
    tried('/inherited', 200, 409),
    tried('/inherited', 500, 500),
  ],
};

exports.timeouts = {
  routes: [
    on('/route', { timeout: '0.3s' }),
    on('/none', { timeout: '0s' }),
    on('/idle', { idle_timeout: '0.3s' }),
    on('/stream', { max_stream_duration: { max_stream_duration: '0.3s' } }),
    retrying('/overall', '5xx', { num_retries: 5 }, { timeout: '0.5s' }),
    retrying('/try', 'retriable-4xx', { per_try_timeout: '0.3s' }),
    retrying('/quiet', 'retriable-4xx', { per_try_idle_timeout: '0.3s' }),
  ],
  requests: [
    tried('/route', 504, 'hang'),
    tried('/route', 200, 'stall'),
    tried('/none', 200),
    tried('/idle', 504, 'hang'),
    tried('/idle', 200, 'stall'),
    tried('/stream', 504, 'hang'),
    tried('/overall', 504, 500, 'hang'),
    tried('/try', 504, 'hang'),
    tried('/quiet', 200, 'stall'),
  ],
};

const mirror = fields => ({ request_mirror_policies: [{ cluster: 'shadow', ...fields }] });
const copied = (line, headers, options) => ask(line, 200, headers, { arrivals: 2, ...options });

exports.mirrors = {
  routes: [
    on('/plain', mirror()),
    on('/unmarked', mirror({ disable_shadow_host_suffix_append: true })),
    on('/never', mirror({ runtime_fraction: { default_value: { numerator: 0 } } })),
    on('/named', mirror({ cluster: undefined, cluster_header: 'x-mirror' })),
    on('/dead', mirror({ cluster: 'dead' })),
    on('/edited', { ...mirror(), prefix_rewrite: '/new', host_rewrite_literal: 'inner.test' }),
  ],
  requests: [
    copied('/plain?x'),
    copied('/plain', { host: 'shop.test:81' }),
    copied('POST /plain', {}, { body: 'order' }),
    copied('/unmarked'),
    copied('/named', { 'x-mirror': 'shadow' }),
    copied('/edited/x'),
    ...['/never', '/named', '/dead'].map(path => ask(path, 200)),
  ],
};

const upgrade = (path, status, to = 'websocket', options) =>
  ask(path, status, { connection: 'Upgrade', upgrade: to }, options);
const allow = (upgrade_type, enabled) => ({ upgrade_configs: [{ upgrade_type, enabled }] });

exports.upgrades = {
  manager: allow('websocket'),
  routes: [
    on('/off', allow('websocket', false)),
    on('/custom', allow('chat', true)),
    on('/moved', { prefix_rewrite: '/new' }),
    on('/dead', 'dead'),
    on('/on'),
  ],
  requests: [
    upgrade('/on', 101),
    upgrade('/on', 101, 'WebSocket'),
    upgrade('/moved/x', 101),
    upgrade('/custom', 101, 'chat'),
    upgrade('/on', 403, 'chat'),
    upgrade('/on', 200, 'h2c'),
    upgrade('/off', 403),
    upgrade('/dead', 503),
    upgrade('/missing', 404),
    upgrade('/on', 401, 'websocket', { steps: [401] }),
    ask('/on', 200, { upgrade: 'websocket' }),
  ],
};

exports.noUpgrades = { routes: [on('/')], requests: [upgrade('/', 403)] };
