// Resources for the scripted server, and two small types that keep tests about the protocol.
const { Reader, Writer } = require('protobufjs');
const { defineResourceType } = require('xds-mesh');
const { any, encode } = require('./scripted-server');

const urlOf = typeName => `type.googleapis.com/${typeName}`;
const pack = (typeName, object) => any(urlOf(typeName), encode(typeName, object));

/** A type with a name in field 1 and a text in field 2. A text that starts "bad" is invalid. */
function textType(typeName, fullState) {
  const typeUrl = urlOf(typeName);
  const decode = bytes => {
    const reader = Reader.create(bytes);
    reader.skipType(reader.uint32() & 7);
    reader.uint32();
    const text = reader.string();
    if (text.startsWith('bad')) throw new Error(`text is ${text}`);
    return text;
  };
  const build = (name, text, wrapper) => {
    const bytes = Writer.create().uint32(10).string(name).uint32(18).string(text).finish();
    return { name, typeUrl, bytes, ...wrapper };
  };
  return [defineResourceType({ typeUrl, decode, fullState }), build];
}

/** Like Listeners and Clusters, a SotW response lists every Note. Memos are like endpoints. */
const [NoteType, note] = textType('test.Note', true);
const [MemoType, memo] = textType('test.Memo', false);

const ttl = seconds => ({ ttl: { seconds } });
const heartbeat = (name, seconds, wrapper) => ({ name, ...ttl(seconds), ...wrapper });

function resource(typeName, name, object) {
  return { name, typeUrl: urlOf(typeName), bytes: encode(typeName, object) };
}

function cluster(name, fields) {
  const eds = { type: 'EDS', edsClusterConfig: { edsConfig: { ads: {} } } };
  return resource('envoy.config.cluster.v3.Cluster', name, { name, ...eds, ...fields });
}

function endpoints(name, ports) {
  const lbEndpoints = ports.map(portValue => ({
    endpoint: { address: { socketAddress: { address: '127.0.0.1', portValue } } },
  }));
  return resource('envoy.config.endpoint.v3.ClusterLoadAssignment', name, {
    clusterName: name,
    endpoints: [{ locality: { zone: 'a' }, loadBalancingWeight: { value: 1 }, lbEndpoints }],
  });
}

/** A Listener whose inline routes send everything to the cluster of the same name. */
function listener(name, fields) {
  const routes = [{ match: { prefix: '' }, route: { cluster: name } }];
  const router = pack('envoy.extensions.filters.http.router.v3.Router', {});
  const manager = pack(
    'envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager',
    {
      routeConfig: { name, virtualHosts: [{ name, domains: ['*'], routes }] },
      httpFilters: [{ name: 'router', typedConfig: router }],
      ...fields,
    },
  );
  return resource('envoy.config.listener.v3.Listener', name, {
    name,
    apiListener: { apiListener: manager },
  });
}

module.exports = {
  NoteType,
  MemoType,
  note,
  memo,
  ttl,
  heartbeat,
  cluster,
  endpoints,
  listener,
};
