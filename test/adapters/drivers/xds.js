'use strict';

// A driver's `start(t, backends, profile)` gives `open(testCase, id)`, which gives `send(request)`.
// Its `statusOf(outcome)` is the status with which that adapter reports the outcome.
const http = require('node:http');
const { setImmediate } = require('node:timers/promises');
const grpc = require('@grpc/grpc-js');
const { ListenerType, XdsServer, register, serve } = require('xds-mesh');
const { MeshAgent, MeshDispatcher, createProxyHandler } = require('xds-mesh/http');
const {
  cluster,
  endpoints,
  listener,
  routes: tableOf,
  serverListener,
} = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const { listen } = require('../../support/gateway');
const { startMesh } = require('../../support/mesh');
const { set, to, typed } = require('../cases/words');
const { NAMES, ROUTE_HEADER } = require('./backends');
const {
  callAgent,
  callChannel,
  dispatch,
  grpcCaller,
  httpCaller,
  openChannel,
} = require('./callers');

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
  'filter failed': { grpc: 'UNAVAILABLE', http: 500, code: 'FILTER_FAILED' },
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
  let batch;
  /** Sends all that it is given in one turn of the event loop together. */
  function accept(...resources) {
    batch ??= { resources: [], sent: setImmediate().then(flush) };
    batch.resources.push(resources);
    return batch.sent;
  }
  async function flush() {
    const { resources } = batch;
    batch = undefined;
    const { errorDetail } = await controlPlane.push(resources);
    if (errorDetail) t.fail(`A case was rejected: ${errorDetail.message}`);
  }
  await accept(
    NAMES.map(name => [cluster(name), endpoints(name, [backends.addressOf(name, { protocol })])]),
    [cluster('rls'), endpoints('rls', [backends.limiter])],
    listener('all', {
      routes: tableOf(
        'all',
        NAMES.map(name => to(name)),
      ),
    }),
  );
  // Held, so that no case has to subscribe to the clusters again.
  xds.watchTarget('all');

  /** Serves the case as an API listener. A cluster whose fields it sets is its own, as `a@id`. */
  async function publish(testCase, id, { watch = true } = {}) {
    const { clusters = {}, filters = [], manager } = testCase;
    const rename = name => (name in clusters ? `${name}@${id}` : name);
    const routes = routesOf(testCase, id, original => {
      const copy = structuredClone(original);
      if (copy.route?.cluster) copy.route.cluster = rename(copy.route.cluster);
      for (const each of copy.route?.weighted_clusters?.clusters ?? [])
        each.name = rename(each.name);
      return copy;
    });
    await accept(
      Object.entries(clusters).map(([name, fields]) => clusterOf(rename(name), name, fields)),
      listener(id, {
        routes,
        connectionManager: { http_filters: [...filters, ROUTER], ...manager },
      }),
    );
    if (watch)
      await new Promise(resolve =>
        xds.watch(ListenerType, id).on('update', resolve).on('error', resolve),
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
    const mesh = new MeshDispatcher({ client });
    t.teardown(() => mesh.destroy());
    return async (testCase, id) => {
      await publish(testCase, id);
      return request => dispatch(mesh, id, request);
    };
  },
};

const agent = {
  ...dispatcher,
  standsFor: 'dispatcher',
  async start(t, backends, profile) {
    const { client, publish } = await startShared(t, backends, profile, 'http');
    const mesh = new MeshAgent({ client });
    t.teardown(() => mesh.destroy());
    return async (testCase, id) => {
      await publish(testCase, id);
      return request => callAgent(mesh, id, request);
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
    const start = async () => {
      const server = http.createServer();
      return { server, send: httpCaller(await listen(t, server), agent) };
    };
    const shared = await start();
    return async (testCase, id) => {
      await publish(testCase, id, { watch: false });
      const handler = createProxyHandler({ client, listener: id });
      t.teardown(handler.close);
      // A gateway gives its connection manager's limits to its server, and they stay.
      const { server, send } = testCase.manager ? await start() : shared;
      return request => {
        server.removeAllListeners('request').on('request', handler);
        return send(request);
      };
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
    const taken = new Set(['*', 'all']);
    const findNew = () => controlPlane.subscriptions(ListenerType).find(name => !taken.has(name));
    const serving = new Set();
    xdsServer.on('serving', address => serving.add(address));
    return async (testCase, id) => {
      // The ports are alike, so a case takes whichever one's Listener is asked for next.
      xdsServer.bindAsync('127.0.0.1:0', grpc.ServerCredentials.createInsecure(), () => {});
      let name;
      while (!(name = findNew())) await controlPlane.nextRequest();
      taken.add(name);
      const [address, port] = /127\.0\.0\.1:(\d+)$/.exec(name);
      const { filters, manager: connectionManager } = testCase;
      const routes = routesOf(testCase, id, served);
      await accept(serverListener(address, { routes, filters, connectionManager }));
      const send = grpcCaller(t, port);
      return async request => {
        await until(() => serving.has(address), `${address} to serve`);
        return send(request);
      };
    };
  },
};

/** Under a sidecar's Listener, a route to any cluster is served. */
function forwarded(original) {
  const { route, request_headers_to_add = [] } = original;
  if (!route) return original;
  const name = route.cluster ?? route.weighted_clusters?.clusters[0].name ?? 'a';
  const edits = [...request_headers_to_add, set(ROUTE_HEADER, name)];
  return { ...original, name, request_headers_to_add: edits };
}

function sidecarListener(testCase, name) {
  const { filters, manager: connectionManager } = testCase;
  const routes = routesOf(testCase, name, forwarded);
  const fields = { name, traffic_direction: 'INBOUND' };
  return serverListener('0.0.0.0:15006', { routes, filters, connectionManager, ...fields });
}

const httpServer = {
  protocol: 'http',
  statusOf: httpStatusOf('http'),
  async start(t, backends, profile) {
    const { client, accept } = await startShared(t, backends, profile, 'http');
    const agent = new http.Agent({ keepAlive: true });
    t.teardown(() => agent.destroy());
    return async (testCase, id) => {
      await accept(sidecarListener(testCase, id));
      const options = { host: '127.0.0.1', port: 0, listener: id };
      const port = await serve(client, backends.httpServer(), options);
      t.teardown(() => port.close({ graceMs: 0 }));
      await port.ready();
      return httpCaller(port.port, agent);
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

/** It takes the cases of the adapter that it stands for, less the tries that it cannot decide. */
const explainServed = (standsFor, protocol) => ({
  protocol,
  standsFor,
  sendsNothing: true,
  statusOf({ refused, filtered, answered }) {
    if (refused === 'no host') return 'NO_ROUTE';
    return REFUSALS[refused]?.code ?? (filtered ? 'FILTER_FAILED' : answered ? 'answered' : 'OK');
  },
  async start(t, backends, profile) {
    const { client, accept } = await startShared(t, backends, profile, protocol);
    let ports = 0;
    return async (testCase, id) => {
      const address = `127.0.0.1:${++ports}`;
      const { filters, manager: connectionManager } = testCase;
      const routes = routesOf(testCase, id, each => ({
        ...served(each),
        name: each.route?.cluster,
      }));
      const resource =
        protocol === 'grpc'
          ? serverListener(address, { routes, filters, connectionManager })
          : sidecarListener(testCase, id);
      await accept(resource);
      // Held, so that each try need not subscribe again.
      client.watch(ListenerType, resource.name);
      return async ({ authority = 'orders', path, method = 'GET', headers }) => {
        const found = await client.explain(address, {
          caller: { address: '127.0.0.1' },
          listener: resource.name,
          ...{ path, headers: { ...headers, host: authority } },
          method: protocol === 'http' ? method : undefined,
        });
        if (found.served.filters.some(({ verdict }) => verdict === 'undecided')) return undefined;
        if (found.broken) return { status: found.broken.code, to: [] };
        const to = found.routes.filter(({ action }) => action === 'to the application');
        return { status: to.length > 0 ? 'OK' : 'answered', to: to.map(({ name }) => name) };
      };
    };
  },
});

module.exports = {
  channel,
  dispatcher,
  agent,
  gateway,
  server,
  'HTTP server': httpServer,
  'explain gRPC': explain('grpc'),
  'explain HTTP': explain('http'),
  'explain server': explainServed('server', 'grpc'),
  'explain HTTP server': explainServed('HTTP server', 'http'),
};
