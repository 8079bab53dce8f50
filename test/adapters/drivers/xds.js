'use strict';

// A driver's `start(t, backends, profile)` gives `open(testCase, id)`, which gives `send(request)`.
// Its `statusOf(outcome)` is the status with which that adapter reports the outcome.
const { once } = require('node:events');
const http = require('node:http');
const grpc = require('@grpc/grpc-js');
const { ListenerType, XdsServer, register } = require('xds-mesh');
const { MeshDispatcher, createProxyHandler } = require('xds-mesh/http');
const { cluster, endpoints, listener, serverListener } = require('xds-mesh/testing');
const { listen } = require('../../support/gateway');
const { startMesh } = require('../../support/mesh');
const { set, to, typed } = require('../cases/words');
const { NAMES, ROUTE_HEADER } = require('./backends');
const { callChannel, dispatch, grpcCaller, httpCaller, openChannel } = require('./callers');

const ROUTER = {
  name: 'router',
  typed_config: typed('envoy.extensions.filters.http.router.v3.Router'),
};

/** Each refusal as a gRPC status, as a gateway's status and as the code of an `XdsError`. */
const REFUSALS = {
  'no host': { grpc: 'UNAVAILABLE', http: 404, code: 'NO_VIRTUAL_HOST' },
  'no route': { grpc: 'UNAVAILABLE', http: 404, code: 'NO_ROUTE' },
  'no cluster': { grpc: 'UNAVAILABLE', http: 503, code: 'RESOURCE_NOT_FOUND' },
  'wrong action': { grpc: 'UNAVAILABLE', http: 500, code: 'UNSUPPORTED_ACTION' },
  'no cluster named': { grpc: 'UNAVAILABLE', http: 503, code: 'NO_ROUTE' },
  'bad request': { grpc: 'INTERNAL', http: 400, code: 'REQUEST_INVALID' },
  'too large': { grpc: 'RESOURCE_EXHAUSTED', http: 431, code: 'REQUEST_INVALID' },
};
/** gRPC's standard reading of an HTTP status. */
const GRPC_STATUSES = {
  400: 'INTERNAL',
  401: 'UNAUTHENTICATED',
  403: 'PERMISSION_DENIED',
  404: 'UNIMPLEMENTED',
  429: 'UNAVAILABLE',
  500: 'UNKNOWN',
  503: 'UNAVAILABLE',
};

function grpcStatusOf({ to, refused, filtered, answered, grpc }) {
  if (to) return 'OK';
  return grpc ?? REFUSALS[refused]?.grpc ?? GRPC_STATUSES[filtered ?? answered];
}

const httpStatusOf = form => outcome =>
  REFUSALS[outcome.refused]?.[form] ?? outcome.filtered ?? outcome.answered ?? 200;

/** The case's RouteConfiguration, with each of its routes put through `adapt`. */
function routesOf({ table, hosts, host, routes = [to('a')] }, id, adapt) {
  const all = hosts ?? [{ name: id, domains: ['*'], routes, ...host }];
  const virtual_hosts = all.map(each => ({ ...each, routes: each.routes.map(adapt) }));
  return { name: id, virtual_hosts, ...table };
}

const clusterOf = (name, service_name, fields) =>
  cluster(name, { eds_cluster_config: { eds_config: { ads: {} }, service_name }, ...fields });

/** A control plane and a client that all the cases of one run share. */
async function startShared(t, backends, profile, protocol) {
  const { controlPlane, xds } = await startMesh(t, {
    profile,
    apiType: 'DELTA_GRPC',
    controlPlane: { reportMissing: true },
  });
  async function accept(...resources) {
    const { errorDetail } = await controlPlane.push(resources);
    if (errorDetail) throw new Error(errorDetail.message);
  }
  await accept(
    NAMES.map(name => [cluster(name), endpoints(name, [backends.addressOf(name, { protocol })])]),
    [cluster('rls'), endpoints('rls', [backends.limiter])],
  );

  /** Serves the case as an API listener. A cluster whose fields it sets is its own, as `a@id`. */
  function publish(testCase, id) {
    const { clusters = {}, filters = [], manager } = testCase;
    const rename = name => (name in clusters ? `${name}@${id}` : name);
    const routes = routesOf(testCase, id, original => {
      const copy = structuredClone(original);
      if (copy.route?.cluster) copy.route.cluster = rename(copy.route.cluster);
      for (const each of copy.route?.weighted_clusters?.clusters ?? [])
        each.name = rename(each.name);
      return copy;
    });
    return accept(
      Object.entries(clusters).map(([name, fields]) => clusterOf(rename(name), name, fields)),
      listener(id, {
        routes,
        connectionManager: { http_filters: [...filters, ROUTER], ...manager },
      }),
    );
  }
  return { controlPlane, client: xds, accept, publish };
}

const channel = {
  protocol: 'grpc',
  statusOf: grpcStatusOf,
  async start(t, backends, profile) {
    const { client, publish } = await startShared(t, backends, profile, 'grpc');
    register({ client });
    // Channels stay open, so that all cases share their connections to the backends.
    const channels = new Map();
    t.teardown(() => channels.forEach(each => each.close()));
    return async (testCase, id) => {
      await publish(testCase, id);
      return request => {
        const key = `${id} ${request.authority}`;
        if (!channels.has(key)) channels.set(key, openChannel(`xds:///${id}`, request.authority));
        return callChannel(channels.get(key), request);
      };
    };
  },
};

const dispatcher = {
  protocol: 'http',
  statusOf: httpStatusOf('code'),
  async start(t, backends, profile) {
    const { client, publish } = await startShared(t, backends, profile, 'http');
    return async (testCase, id) => {
      await publish(testCase, id);
      const mesh = new MeshDispatcher({ client, listener: id });
      const send = request => dispatch(mesh, request.authority ?? id, request);
      return Object.assign(send, { close: () => mesh.destroy() });
    };
  },
};

const gateway = {
  protocol: 'http',
  statusOf: httpStatusOf('http'),
  async start(t, backends, profile) {
    const { client, publish } = await startShared(t, backends, profile, 'http');
    const agent = new http.Agent({ keepAlive: true });
    t.teardown(() => agent.destroy());
    return async (testCase, id) => {
      const handler = createProxyHandler({ client, listener: id });
      await publish(testCase, id);
      // A gateway gives the Listener's limits to its server, so no two cases can share one.
      const port = await listen(t, http.createServer(handler));
      return Object.assign(httpCaller(port, agent), { close: handler.close });
    };
  },
};

/** On a server, a route to one of the backends is served, and tells the handler that name. */
function served(original) {
  const { route, request_headers_to_add = [], ...fields } = original;
  if (!NAMES.includes(route?.cluster)) return original;
  const edits = [...request_headers_to_add, set(ROUTE_HEADER, route.cluster)];
  return { ...fields, non_forwarding_action: {}, request_headers_to_add: edits };
}

const server = {
  protocol: 'grpc',
  statusOf: grpcStatusOf,
  async start(t, backends, profile) {
    const { controlPlane, client, accept } = await startShared(t, backends, profile, 'grpc');
    const xdsServer = backends.serveEveryMethod(new XdsServer({ client }));
    t.teardown(() => xdsServer.forceShutdown());
    return async (testCase, id) => {
      const known = controlPlane.subscriptions(ListenerType);
      const findNew = () =>
        controlPlane
          .subscriptions(ListenerType)
          .find(name => name !== '*' && !known.includes(name));
      xdsServer.bindAsync('127.0.0.1:0', grpc.ServerCredentials.createInsecure(), () => {});
      while (!findNew()) await controlPlane.nextRequest();
      const [address, port] = /127\.0\.0\.1:(\d+)$/.exec(findNew());
      const { filters, manager: connectionManager } = testCase;
      const routes = routesOf(testCase, id, served);
      await Promise.all([
        once(xdsServer, 'serving'),
        accept(serverListener(address, { routes, filters, connectionManager })),
      ]);
      return grpcCaller(port);
    };
  },
};

const explain = protocol => ({
  protocol,
  sendsNothing: true,
  statusOf: ({ refused, filtered }) =>
    REFUSALS[refused]?.code ?? (filtered ? 'FILTER_FAILED' : 'OK'),
  async start(t, backends, profile) {
    const { client, publish } = await startShared(t, backends, profile, protocol);
    return async (testCase, id) => {
      await publish(testCase, id);
      const explanations = new Map();
      async function ask({ authority, path, method, headers }) {
        if (protocol === 'http') {
          const all = authority ? { ...headers, host: authority } : headers;
          return client.explain(`http://${id}`, { path, method, headers: all, probe: false });
        }
        // A gRPC target is its own authority.
        if (authority) await publish(testCase, authority);
        return client.explain(`xds:///${authority ?? id}`, { path, headers, probe: false });
      }
      return async request => {
        // An explanation gives every share at once, so a repeated request is asked about once.
        const key = JSON.stringify(request);
        if (!explanations.has(key)) explanations.set(key, await ask(request));
        const { broken, clusters } = explanations.get(key);
        if (broken) return { status: broken.code, to: [] };
        return { status: 'OK', to: clusters.map(({ name }) => name.split('@')[0]) };
      };
    };
  },
});

module.exports = {
  channel,
  dispatcher,
  gateway,
  server,
  'explain gRPC': explain('grpc'),
  'explain HTTP': explain('http'),
};
