'use strict';

const { cluster, endpoints } = require('xds-mesh/testing');

/** A cluster of `type` that lists its endpoints itself. */
function inlineCluster(name, type, backends, overrides) {
  const { endpoints: localities } = endpoints(name, backends);
  const load_assignment = { cluster_name: name, endpoints: localities };
  return cluster(name, { type, eds_cluster_config: undefined, load_assignment, ...overrides });
}

function aggregate(name, ...clusters) {
  const type = 'type.googleapis.com/envoy.extensions.clusters.aggregate.v3.ClusterConfig';
  return cluster(name, {
    type: undefined,
    eds_cluster_config: undefined,
    lb_policy: 'CLUSTER_PROVIDED',
    cluster_type: { name: 'envoy.clusters.aggregate', typed_config: { '@type': type, clusters } },
  });
}

/** An EDS cluster and its endpoints. */
function edsCluster(name, backends, overrides) {
  return [cluster(name, overrides), endpoints(name, backends)];
}

/** Endpoints from whole `Endpoint` messages, for what the builder has no words for. */
function rawEndpoints(name, ...list) {
  const lb_endpoints = list.map(endpoint => ({ endpoint }));
  return endpoints(name, [], { endpoints: [{ load_balancing_weight: 1, lb_endpoints }] });
}

function socketOf({ host, port }) {
  return { socket_address: { address: host, port_value: port } };
}

module.exports = { aggregate, edsCluster, inlineCluster, rawEndpoints, socketOf };
