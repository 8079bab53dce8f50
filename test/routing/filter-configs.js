'use strict';

const { listener } = require('xds-mesh/testing');

const typed = (name, fields) => ({ '@type': `type.googleapis.com/${name}`, ...fields });

const FAULT = 'envoy.extensions.filters.http.fault.v3.HTTPFault';
const SESSION = 'envoy.extensions.filters.http.stateful_session.v3.StatefulSession';
const ROUTER = 'envoy.extensions.filters.http.router.v3.Router';
const ALWAYS = { numerator: 100 };

const fault = fields => typed(FAULT, fields);
const abort = code => fault({ abort: { grpc_status: code, percentage: ALWAYS } });
const wrapped = fields => typed('envoy.config.route.v3.FilterConfig', fields);

const sessionState = cookie => ({
  session_state: {
    name: 'cookie',
    typed_config: typed(
      'envoy.extensions.http.stateful_session.cookie.v3.CookieBasedSessionState',
      { cookie },
    ),
  },
});

/** The Listener `orders`, with these entries of `http_filters` before the router. */
const listenerWith = (...filters) =>
  listener('orders', {
    connectionManager: {
      http_filters: [...filters, { name: 'router', typed_config: typed(ROUTER) }],
    },
  });

/** Pushes resources that must be accepted. */
async function accept(controlPlane, ...resources) {
  const { errorDetail } = await controlPlane.push(...resources);
  if (errorDetail) throw new Error(errorDetail.message);
}

module.exports = {
  ALWAYS,
  FAULT,
  ROUTER,
  SESSION,
  abort,
  accept,
  fault,
  listenerWith,
  sessionState,
  typed,
  wrapped,
};
