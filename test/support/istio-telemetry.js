'use strict';

// Istio's telemetry filters as istiod writes them, and the header that they exchange.

const { Root, common } = require('protobufjs');

const Struct = Root.fromJSON(common.get('google/protobuf/struct.proto')).lookupType('Struct');
const url = name => `type.googleapis.com/${name}`;
const inStruct = (name, type, value) => ({
  name,
  typed_config: { '@type': url('udpa.type.v1.TypedStruct'), type_url: url(type), value },
});

const peerMetadata = value =>
  inStruct('istio.metadata_exchange', 'io.istio.http.peer_metadata.Config', value);
const discovery = [{ istio_headers: {} }, { workload_discovery: {} }];
const inboundExchange = fields =>
  peerMetadata({
    downstream_discovery: discovery,
    downstream_propagation: [{ istio_headers: {} }],
    ...fields,
  });
const outboundExchange = () =>
  peerMetadata({ upstream_discovery: discovery, upstream_propagation: [{ istio_headers: {} }] });
const tcpExchange = inStruct(
  'istio.metadata_exchange',
  'envoy.tcp.metadataexchange.config.MetadataExchange',
  { protocol: 'istio-peer-exchange', enable_discovery: true },
);
const stats = fields => ({
  name: 'istio.stats',
  typed_config: { '@type': url('stats.PluginConfig'), ...fields },
});
const grpcStats = {
  name: 'envoy.filters.http.grpc_stats',
  typed_config: {
    '@type': url('envoy.extensions.filters.http.grpc_stats.v3.FilterConfig'),
    emit_filter_state: true,
  },
};

/** The node metadata of a Deployment's pod. */
const nodeMetadata = name => ({
  NAME: `${name}-0`,
  NAMESPACE: 'shop',
  CLUSTER_ID: 'east',
  WORKLOAD_NAME: name,
  OWNER: `kubernetes://apis/apps/v1/namespaces/shop/deployments/${name}`,
  LABELS: {
    app: `${name}-app`,
    version: 'v2',
    'service.istio.io/canonical-name': `${name}-service`,
    'service.istio.io/canonical-revision': 'r2',
  },
});

const mapValues = (object, map) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, map(value)]));
const toStruct = json => ({
  fields: mapValues(json, each =>
    typeof each === 'string' ? { stringValue: each } : { structValue: toStruct(each) },
  ),
});
const fromStruct = ({ fields }) =>
  mapValues(fields, each => (each.structValue ? fromStruct(each.structValue) : each.stringValue));

const encodePeer = json => Buffer.from(Struct.encode(toStruct(json)).finish()).toString('base64');
const decodePeer = text => fromStruct(Struct.decode(Buffer.from(text, 'base64')));

module.exports = {
  decodePeer,
  encodePeer,
  grpcStats,
  inboundExchange,
  nodeMetadata,
  outboundExchange,
  stats,
  tcpExchange,
};
