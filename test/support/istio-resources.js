'use strict';

// Resources in the shapes of istiod's gRPC generator, and the bootstrap that pilot-agent writes.
//
// A service is `{ name, port, endpoints, routes?, subsets?, policy?, sessionCookie? }`:
// - an endpoint is `{ backend, version?, zone?, priority?, health? }`;
// - `routes` stands for a VirtualService: `{ to, match?, timeout?, retries?, fault? }`, where `to`
//   maps subsets to weights;
// - `subsets` (a list of versions) and `policy` stand for a DestinationRule:
//   `{ lb?, hashOn?, maxRequests?, mutualTls? }`.

const NAMESPACE = 'shop';
const DOMAIN = `${NAMESPACE}.svc.cluster.local`;
const NODE_ID = `sidecar~10.8.0.5~web-6f7c9.${NAMESPACE}~${DOMAIN}`;
const FAULT = 'envoy.filters.http.fault';
const SESSION = 'envoy.filters.http.stateful_session';

const typed = (name, fields) => ({ '@type': `type.googleapis.com/envoy.${name}`, ...fields });
const extension = (name, type, fields) => ({
  name,
  typed_config: typed(`extensions.${type}`, fields),
});
const hostOf = ({ name }) => `${name}.${DOMAIN}`;
const aliasesOf = ({ name }) => [
  `${name}.${DOMAIN}`,
  name,
  `${name}.${NAMESPACE}`,
  `${name}.${NAMESPACE}.svc`,
];
const keyOf = (service, subset = '') => `outbound|${service.port}|${subset}|${hostOf(service)}`;

function bootstrap(serverUri, certificates) {
  return {
    xds_servers: [
      { server_uri: serverUri, channel_creds: [{ type: 'insecure' }], server_features: ['xds_v3'] },
    ],
    node: {
      id: NODE_ID,
      metadata: {
        GENERATOR: 'grpc',
        NAMESPACE,
        CLUSTER_ID: 'Kubernetes',
        INSTANCE_IPS: '10.8.0.5',
        LABELS: { app: 'web' },
        PROXY_CONFIG: { discoveryAddress: 'istiod.istio-system.svc:15012', statusPort: 15020 },
      },
      locality: {},
      UserAgentVersionType: null,
    },
    certificate_providers: {
      default: {
        plugin_name: 'file_watcher',
        config: {
          certificate_file: `${certificates}/cert-chain.pem`,
          private_key_file: `${certificates}/key.pem`,
          ca_certificate_file: `${certificates}/root-cert.pem`,
          refresh_interval: '900s',
        },
      },
    },
    server_listener_resource_name_template: 'xds.istio.io/grpc/lds/inbound/%s',
  };
}

function listener(service, host) {
  const filters = [
    extension(FAULT, 'filters.http.fault.v3.HTTPFault'),
    extension('envoy.filters.http.router', 'filters.http.router.v3.Router'),
  ];
  if (service.sessionCookie) {
    const state = extension(
      'envoy.http.stateful_session.cookie',
      'http.stateful_session.cookie.v3.CookieBasedSessionState',
      { cookie: { name: service.sessionCookie, path: '/' } },
    );
    const type = 'filters.http.stateful_session.v3.StatefulSession';
    filters.unshift(extension(SESSION, type, { session_state: state }));
  }
  const manager = 'extensions.filters.network.http_connection_manager.v3.HttpConnectionManager';
  return typed('config.listener.v3.Listener', {
    name: `${host}:${service.port}`,
    address: { socket_address: { address: '10.96.0.20', port_value: service.port } },
    api_listener: {
      api_listener: typed(manager, {
        rds: { config_source: { ads: {} }, route_config_name: keyOf(service) },
        http_filters: filters,
      }),
    },
  });
}

function route(service, { to = { '': 100 }, match, timeout = '0s', retries = 2, fault }) {
  const clusters = Object.entries(to).map(([subset, weight]) => ({
    name: keyOf(service, subset),
    weight,
  }));
  const retryPolicy = {
    retry_on: 'connect-failure,refused-stream,unavailable,cancelled,retriable-status-codes',
    num_retries: retries,
    retry_host_predicate: [
      extension(
        'envoy.retry_host_predicates.previous_hosts',
        'retry.host.previous_hosts.v3.PreviousHostsPredicate',
      ),
    ],
    host_selection_retry_max_attempts: '5',
  };
  const hashOn = service.policy?.hashOn;
  return {
    match: { prefix: '/', ...match },
    route: {
      ...(clusters.length > 1
        ? { weighted_clusters: { clusters } }
        : { cluster: clusters[0].name }),
      timeout,
      max_stream_duration: { max_stream_duration: timeout },
      retry_policy: retries > 0 ? retryPolicy : undefined,
      hash_policy: hashOn && [hashOn],
    },
    decorator: { operation: `${hostOf(service)}:${service.port}/*` },
    typed_per_filter_config: fault && {
      [FAULT]: typed('extensions.filters.http.fault.v3.HTTPFault', fault),
    },
  };
}

function virtualHost(service) {
  return {
    name: `${hostOf(service)}:${service.port}`,
    domains: aliasesOf(service).flatMap(host => [host, `${host}:${service.port}`]),
    routes: (service.routes ?? [{}]).map(rule => route(service, rule)),
    include_request_attempt_count: true,
  };
}

function mutualTls(service) {
  const instance = name => ({ instance_name: 'default', certificate_name: name });
  const san = `spiffe://cluster.local/ns/${NAMESPACE}/sa/${service.name}`;
  return extension('envoy.transport_sockets.tls', 'transport_sockets.tls.v3.UpstreamTlsContext', {
    common_tls_context: {
      tls_certificate_provider_instance: instance('default'),
      tls_certificate_certificate_provider_instance: instance('default'),
      combined_validation_context: {
        default_validation_context: {
          ca_certificate_provider_instance: instance('ROOTCA'),
          match_subject_alt_names: [{ exact: san }],
        },
        validation_context_certificate_provider_instance: instance('ROOTCA'),
      },
    },
  });
}

function cluster(service, name) {
  const { lb, maxRequests, mutualTls: isMutual } = service.policy ?? {};
  return typed('config.cluster.v3.Cluster', {
    name,
    type: 'EDS',
    eds_cluster_config: { eds_config: { ads: {} }, service_name: name },
    lb_policy: lb,
    ring_hash_lb_config: lb === 'RING_HASH' ? { minimum_ring_size: '1024' } : undefined,
    circuit_breakers: maxRequests && { thresholds: [{ max_requests: maxRequests }] },
    transport_socket: isMutual && mutualTls(service),
  });
}

function localities(service, subset) {
  const byZone = new Map();
  for (const { backend, version, zone, priority, health = 'HEALTHY' } of service.endpoints) {
    if (subset && version !== subset) continue;
    const locality = zone ? { region: 'eu', zone } : {};
    if (!byZone.has(zone)) byZone.set(zone, { locality, priority, lb_endpoints: [] });
    const group = byZone.get(zone);
    group.load_balancing_weight = group.lb_endpoints.push({
      endpoint: {
        address: { socket_address: { address: backend.host, port_value: backend.port } },
      },
      health_status: health,
      metadata: { filter_metadata: { istio: { workload: `${service.name};${NAMESPACE};;;` } } },
      load_balancing_weight: 1,
    });
  }
  return [...byZone.values()];
}

function find(services, key) {
  const subset = key.split('|')[2];
  const service = services.find(candidate => keyOf(candidate, subset) === key);
  return service && (!subset || service.subsets?.includes(subset)) ? { service, subset } : {};
}

/** For each type, the resources that a list of names brings. */
const generate = {
  LDS(services, names) {
    if (names.length === 0) return services.map(service => listener(service, hostOf(service)));
    return services.flatMap(service =>
      aliasesOf(service)
        .filter(host => names.includes(host) || names.includes(`${host}:${service.port}`))
        .map(host => listener(service, host)),
    );
  },
  RDS: (services, names) =>
    names.map(name => {
      const { service } = find(services, name);
      const hosts = service ? [virtualHost(service)] : [];
      return typed('config.route.v3.RouteConfiguration', { name, virtual_hosts: hosts });
    }),
  CDS: (services, names) =>
    names.flatMap(name => {
      const { service } = find(services, name);
      return service ? [cluster(service, name)] : [];
    }),
  EDS: (services, names) =>
    names.map(name => {
      const { service, subset } = find(services, name);
      const endpoints = service ? localities(service, subset) : [];
      return typed('config.endpoint.v3.ClusterLoadAssignment', { cluster_name: name, endpoints });
    }),
};

module.exports = { NODE_ID, bootstrap, generate, keyOf };
