'use strict';

// Short ways to write the configuration and the requests that both proxies are given.

const { LOOPBACK } = require('./process');

const typed = (type, fields) => ({
  '@type': `type.googleapis.com/envoy.extensions.${type}`,
  ...fields,
});

const filter = (name, type, fields) => ({
  name,
  typed_config: typed(`filters.http.${type}`, fields),
});

/** A Listener on loopback. `routes` makes one virtual host, to which `host` adds fields. */
function gatewayListener(name, { routes, host, table, manager, filters = [], router }) {
  const config = typed('filters.network.http_connection_manager.v3.HttpConnectionManager', {
    stat_prefix: name,
    route_config: { name, virtual_hosts: [{ name, domains: ['*'], routes, ...host }], ...table },
    http_filters: [...filters, filter('router', 'router.v3.Router', router)],
    ...manager,
  });
  const filter_chains = [{ filters: [{ name: 'http', typed_config: config }] }];
  return { name, address: LOOPBACK, filter_chains };
}

const matchOf = match => (typeof match === 'string' ? { prefix: match } : match);

/** A route. `match` may be a prefix, and `action` a cluster's name; the cluster is `a` by default. */
function on(match, action = {}, fields) {
  const route = typeof action === 'string' ? { cluster: action } : { ...action };
  if (!route.cluster_header && !route.weighted_clusters) route.cluster ??= 'a';
  return { match: matchOf(match), route, ...fields };
}

const redirect = (match, to, fields) => ({ match: matchOf(match), redirect: to, ...fields });

const direct = (match, status, text, fields) => ({
  match: matchOf(match),
  direct_response: { status, body: text && { inline_string: text } },
  ...fields,
});

const add = (key, value, append_action, fields) => ({
  header: { key, value },
  append_action,
  ...fields,
});

const header = (name, string_match, fields) => ({ name, string_match, ...fields });
const substitute = (regex, substitution) => ({ pattern: { regex }, substitution });
const percent = numerator => ({ numerator, denominator: 'HUNDRED' });

/**
 * A request, as `/path` or `METHOD /path`, and the status that Envoy is known to give it. Options:
 * `body`, `chunked`, `steps` (see backends.js), and `arrivals`, the number of requests to wait for
 * at the backends.
 */
function ask(line, status, headers = {}, options) {
  const [path, method = 'GET'] = line.split(' ').reverse();
  return { method, path, status, headers, ...options };
}

module.exports = {
  add,
  ask,
  direct,
  filter,
  gatewayListener,
  header,
  on,
  percent,
  redirect,
  substitute,
  typed,
};
