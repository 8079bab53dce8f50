'use strict';

const { typed } = require('./filter-configs');

const LOCAL = 'envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit';
const GLOBAL = 'envoy.extensions.filters.http.ratelimit.v3.RateLimit';
const ALL = { default_value: { numerator: 100 } };

const bucket = (max_tokens, fill_interval = '60s') => ({ max_tokens, fill_interval });
const local = (tokens, fields) =>
  typed(LOCAL, {
    stat_prefix: 'test',
    token_bucket: bucket(tokens),
    filter_enabled: ALL,
    filter_enforced: ALL,
    ...fields,
  });

const serviceAt = grpc_service => ({ rate_limit_service: { grpc_service } });
/** Its service is the cluster `rls`, and has time to answer on a loaded machine. */
const shared = fields =>
  typed(GLOBAL, {
    domain: 'shop',
    timeout: '10s',
    ...serviceAt({ envoy_grpc: { cluster_name: 'rls' } }),
    ...fields,
  });
const perRoute = fields => typed(`${GLOBAL}PerRoute`, fields);

const limit = typed_config => ({ name: 'limit', typed_config });
const overriding = config => ({ typed_per_filter_config: { limit: config } });
const rule = (...actions) => ({ actions });
const key = descriptor_value => ({ generic_key: { descriptor_value } });
const byHeader = (name, fields) => ({
  request_headers: { header_name: `x-${name}`, descriptor_key: name, ...fields },
});
const adding = (name, value, fields) => ({ header: { key: name, value }, ...fields });

module.exports = {
  adding,
  bucket,
  byHeader,
  key,
  limit,
  local,
  overriding,
  perRoute,
  rule,
  serviceAt,
  shared,
};
