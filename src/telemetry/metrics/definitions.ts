// Every metric. The names under `grpc.` are those of gRFC A78.

export interface Definition {
  readonly name: string;
  readonly description: string;
  readonly unit: string;
  readonly labels: readonly string[];
  /** Set for a histogram: the inclusive upper bound of each bucket but the last. */
  readonly bounds?: readonly number[];
}

const TARGET = 'grpc.target';
const SERVER = 'grpc.xds.server';
const TYPE = 'grpc.xds.resource_type';
const CLUSTER = 'xds_mesh.cluster';
const PROTOCOL = 'xds_mesh.protocol';
const REASON = 'xds_mesh.reason';

/** Gauges, which are worked out when they are read. */
export const CONNECTED: Definition = {
  name: 'grpc.xds_client.connected',
  description: '1 while the xDS server works, and otherwise 0.',
  unit: '{connected}',
  labels: [TARGET, SERVER],
};
export const RESOURCES: Definition = {
  name: 'grpc.xds_client.resources',
  description: 'The xDS resources that are wanted or held.',
  unit: '{resource}',
  labels: [TARGET, 'grpc.xds.authority', 'grpc.xds.cache_state', TYPE],
};

export const RECORDED = {
  serverFailures: {
    name: 'grpc.xds_client.server_failure',
    description: 'Times that an xDS server stopped working.',
    unit: '{failure}',
    labels: [TARGET, SERVER],
  },
  valid: {
    name: 'grpc.xds_client.resource_updates_valid',
    description: 'Resources that arrived and were accepted, changed or not.',
    unit: '{resource}',
    labels: [TARGET, SERVER, TYPE],
  },
  invalid: {
    name: 'grpc.xds_client.resource_updates_invalid',
    description: 'Resources that arrived and were rejected.',
    unit: '{resource}',
    labels: [TARGET, SERVER, TYPE],
  },
  resourceExpiries: {
    name: 'xds_mesh.resource.expiries',
    description: 'Resources whose TTL ran out.',
    unit: '{resource}',
    labels: [SERVER, TYPE],
  },
  requests: {
    name: 'xds_mesh.cluster.requests',
    description: 'Attempts on an endpoint that have ended.',
    unit: '{request}',
    labels: [CLUSTER, PROTOCOL, 'xds_mesh.status'],
  },
  duration: {
    name: 'xds_mesh.cluster.request.duration',
    description: 'The time from sending an attempt to its end.',
    unit: 's',
    labels: [CLUSTER, PROTOCOL],
    bounds: [
      0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60,
    ],
  },
  retries: {
    name: 'xds_mesh.cluster.retries',
    description: 'Attempts that were sent after the first of their request.',
    unit: '{request}',
    labels: [CLUSTER],
  },
  ejections: {
    name: 'xds_mesh.cluster.ejections',
    description: 'Endpoints that outlier detection ejected.',
    unit: '{ejection}',
    labels: [CLUSTER, REASON],
  },
  clusterExpiries: {
    name: 'xds_mesh.cluster.expiries',
    description: 'Times that the TTL of a cluster or of its endpoints ran out.',
    unit: '{resource}',
    labels: [CLUSTER, TYPE],
  },
  refusals: {
    name: 'xds_mesh.requests.refused',
    description: 'Requests that were refused, or for which no route or endpoint was found.',
    unit: '{request}',
    labels: [CLUSTER, REASON],
  },
} satisfies Record<string, Definition>;

/** gRPC has a client for each target, and ours serves them all. */
export const EVERY_TARGET = '#client';

/** The value of `grpc.xds.resource_type`. */
export function typeName(typeUrl: string): string {
  return typeUrl.slice(typeUrl.lastIndexOf('/') + 1);
}
