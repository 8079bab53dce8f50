'use strict';

// Linkerd's two sides. A case's routes are put as the rules of one HTTPRoute, and a field that
// Linkerd's API cannot express is an error. Its best match wins, so only cases in which that is also
// the first can name these adapters.
const http = require('node:http');
const grpc = require('@grpc/grpc-js');
const { MeshDispatcher } = require('xds-mesh/http');
const { LinkerdClient, register } = require('xds-mesh/linkerd');
const L = require('../../support/linkerd');
const { pathOf } = require('../../support/linkerd-routing');
const { startPod } = require('../../support/linkerd-server');
const { seededRandom } = require('../../support/mesh');
const { set } = require('../cases/words');
const { NAMES, ROUTE_HEADER } = require('./backends');
const { callChannel, dispatch, grpcCaller, httpCaller, openChannel } = require('./callers');

function nothingElse(fields) {
  const [name] = Object.keys(fields);
  if (name) throw new Error(`Linkerd's API cannot express ${name}`);
}

function valueMatch({ name, string_match: { exact, safe_regex, ...others }, ...more }, encode) {
  nothingElse({ ...others, ...more });
  return safe_regex ? { name, regex: safe_regex.regex } : { name, exact: encode(exact) };
}

function matchOf(match) {
  const { path, prefix, path_separated_prefix, safe_regex, ...conditions } = match;
  const { headers = [], query_parameters = [], ...others } = conditions;
  nothingElse(prefix && prefix !== '/' ? { prefix } : others);
  const method = headers.find(({ name }) => name === ':method');
  return {
    path: { exact: path, prefix: prefix ?? path_separated_prefix, regex: safe_regex?.regex },
    method: method && { unregistered: method.string_match.exact },
    headers: headers.filter(each => each !== method).map(each => valueMatch(each, Buffer.from)),
    queryParams: query_parameters.map(each => valueMatch(each, String)),
  };
}

function modifier(additions = [], remove = []) {
  const those = action => ({
    headers: additions
      .filter(({ append_action }) => append_action === action)
      .map(({ header }) => ({ name: header.key, value: Buffer.from(header.value) })),
  });
  return { add: those(undefined), set: those('OVERWRITE_IF_EXISTS_OR_ADD'), remove };
}

function filtersOf(level) {
  const { request_headers_to_add: add, request_headers_to_remove: remove, ...rest } = level;
  const {
    response_headers_to_add: addBack,
    response_headers_to_remove: removeBack,
    ...more
  } = rest;
  const { typed_per_filter_config: overrides, ...others } = more;
  nothingElse(others);
  const abort = overrides?.f.abort;
  const ratio = { numerator: abort?.percentage.numerator ?? 0, denominator: 100 };
  return [
    abort && { failureInjector: { status: abort.http_status, message: 'Injected', ratio } },
    (add || remove) && { requestHeaderModifier: modifier(add, remove) },
    (addBack || removeBack) && { responseHeaderModifier: modifier(addBack, removeBack) },
  ].filter(Boolean);
}

/** `ruleOf(action, fields)` gives all of a rule but its match. */
function routesOf({ routes, manager, table, host, hosts, clusters }, ruleOf) {
  nothingElse({ ...manager, ...table, ...host, ...hosts, ...clusters });
  const rules = routes.map(({ match, route, ...fields }) => ({
    matches: [matchOf(match)],
    ...ruleOf(route, fields),
  }));
  return [{ metadata: L.resource('HTTPRoute', 'orders'), rules }];
}

function outboundRule({ cluster, weighted_clusters }, fields) {
  const filters = filtersOf(fields);
  if (cluster) return { filters, backends: L.backends(pathOf(cluster)) };
  const backends = weighted_clusters.clusters.map(({ name, weight, ...level }) => ({
    weight,
    backend: { ...L.balanced(pathOf(name)), filters: filtersOf(level) },
  }));
  return { filters, backends: { randomAvailable: { backends } } };
}

function inboundRule({ cluster }, { request_headers_to_add = [], ...fields }) {
  const edits = [...request_headers_to_add, set(ROUTE_HEADER, cluster)];
  return { filters: filtersOf({ ...fields, request_headers_to_add: edits }) };
}

/** An HTTPRoute's injected failure is FAILED_PRECONDITION to a gRPC call, whatever its status. */
function grpcStatusOf({ refused, filtered }) {
  if (refused) return { 'no route': 'NOT_FOUND' }[refused];
  return filtered ? 'FAILED_PRECONDITION' : 'OK';
}

const httpStatusOf = noRoute => outcome =>
  outcome.refused ? { 'no route': noRoute }[outcome.refused] : (outcome.filtered ?? 200);

/** `connect(t, client)` gives a function from a Service's authority to its `send`. */
const outbound = (protocol, statusOf, connect) => ({
  protocol,
  statusOf,
  async start(t, backends) {
    const linkerd = await L.startLinkerd(t, { tls: false });
    for (const name of NAMES) {
      linkerd.setEndpoints(pathOf(name), [{ port: backends.ports[protocol][name] }]);
    }
    const client = new LinkerdClient({
      env: linkerd.env({ controllers: ['destination', 'policy'] }),
      logger: { warn() {} },
      random: seededRandom(),
    });
    t.teardown(() => client.close());
    const senderTo = connect(t, client);
    return (testCase, id) => {
      const routes = routesOf(testCase, outboundRule);
      linkerd.outbound.set(pathOf(id), L.outboundPolicy(pathOf(id), { routes }));
      return senderTo(pathOf(id));
    };
  },
});

const inbound = (protocol, statusOf, createServer, callerOf) => ({
  protocol,
  statusOf,
  async start(t, backends) {
    const pod = await startPod(t, { server: createServer(backends) });
    const send = callerOf(t, pod.port);
    return testCase => {
      const policy = { authorizations: [L.authz()], routes: routesOf(testCase, inboundRule) };
      let isSet;
      // The port has one policy at a time, so a case sets its own when its turn comes.
      return request => (isSet ??= pod.setPolicy(policy)).then(() => send(request));
    };
  },
});

module.exports = {
  'Linkerd channel': outbound('grpc', grpcStatusOf, (t, client) => {
    register({ client });
    return service => {
      const channel = openChannel(`linkerd:///${service}`);
      t.teardown(() => channel.close());
      return request => callChannel(channel, request);
    };
  }),
  'Linkerd dispatcher': outbound('http', httpStatusOf('NO_ROUTE'), (t, client) => {
    const dispatcher = new MeshDispatcher({ client });
    t.teardown(() => dispatcher.destroy());
    return service => request => dispatch(dispatcher, service, request);
  }),
  'Linkerd gRPC server': inbound(
    'grpc',
    grpcStatusOf,
    backends => backends.serveEveryMethod(new grpc.Server()),
    grpcCaller,
  ),
  'Linkerd HTTP server': inbound(
    'http',
    httpStatusOf(404),
    backends => backends.httpServer(),
    (_t, port) => httpCaller(port, new http.Agent()),
  ),
};
