'use strict';

// A Health Discovery Service on loopback, and the parts of its specifiers in proto-JSON.
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const { encodeJson, root } = require('../../dist/wire/json');

const PACKAGE = 'envoy.service.health.v3';
const METHOD = `/${PACKAGE}.HealthDiscoveryService/StreamHealthCheck`;
const identity = bytes => bytes;

const endpoint = ({ port, host = '127.0.0.1' }) => ({
  address: { socket_address: { address: host, port_value: port } },
});

/** An HTTP check of `/healthz`, unless `fields` has another kind. */
const check = fields => ({
  timeout: '10s',
  interval: '0.1s',
  healthy_threshold: 1,
  unhealthy_threshold: 1,
  ...(!fields?.tcp_health_check &&
    !fields?.grpc_health_check && { http_health_check: { path: '/healthz' } }),
  ...fields,
});

const assigned = (name, backends, checkFields, fields) => ({
  cluster_name: name,
  health_checks: [check(checkFields)],
  locality_endpoints: [{ endpoints: backends.map(endpoint) }],
  ...fields,
});

const specifier = (...clusters) => ({ cluster_health_checks: clusters, interval: '0.1s' });

const hdsBootstrap = (...servers) => ({
  node: { id: 'checker', cluster: 'test' },
  hds_config: {
    api_type: 'GRPC',
    grpc_services: servers.map(({ port }) => ({
      google_grpc: { target_uri: `127.0.0.1:${port}` },
    })),
  },
});

/** `requests` and `reports` grow with what clients send, and `calls` with their streams. */
async function startHdsServer(t) {
  const type = root.lookupType(`${PACKAGE}.HealthCheckRequestOrEndpointHealthResponse`);
  const hds = {
    calls: [],
    requests: [],
    reports: [],
    /** Sends proto-JSON, or bytes as they are, on the newest stream. */
    assign(message) {
      const bytes = Buffer.isBuffer(message)
        ? message
        : encodeJson(`${PACKAGE}.HealthCheckSpecifier`, message);
      hds.calls.at(-1).write(Buffer.from(bytes));
    },
  };
  const serve = call => {
    hds.calls.push(call);
    call.on('data', bytes => {
      const message = type.toObject(type.decode(bytes), { enums: String, arrays: true });
      if (message.healthCheckRequest) hds.requests.push(message.healthCheckRequest);
      else hds.reports.push(message.endpointHealthResponse);
    });
  };
  const server = new grpc.Server({ 'grpc.max_receive_message_length': -1 });
  server.register(METHOD, serve, identity, identity, 'bidi');
  t.teardown(() => server.forceShutdown());
  const bind = promisify(server.bindAsync.bind(server));
  hds.port = await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure());
  return hds;
}

module.exports = { assigned, check, endpoint, hdsBootstrap, specifier, startHdsServer };
