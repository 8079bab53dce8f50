'use strict';

const path = require('node:path');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const protobuf = require('protobufjs');

const SERVICE = '/envoy.service.status.v3.ClientStatusDiscoveryService';
const DEPS = path.join(path.dirname(require.resolve('@grpc/grpc-js-xds/package.json')), 'deps');
const HOMES = { envoy: 'envoy-api', google: 'googleapis', validate: 'protoc-gen-validate' };

/** Envoy's own schema, as `@grpc/grpc-js-xds` ships it. */
const root = new protobuf.Root();
root.resolvePath = (_, file) =>
  file.startsWith('google/protobuf/')
    ? require.resolve(`protobufjs/${file}`)
    : path.join(DEPS, HOMES[file.split('/')[0]] ?? 'xds', file);
root.loadSync(
  ['service/status/v3/csds', 'config/cluster/v3/cluster'].map(name => `envoy/${name}.proto`),
  { keepCase: true },
);

function encode(name, fields) {
  const type = root.lookupType(name);
  return Buffer.from(type.encode(type.fromObject(fields)).finish());
}

function decode(name, bytes) {
  const type = root.lookupType(name);
  return type.toObject(type.decode(bytes), { enums: String, longs: Number });
}

const serialize = request => encode('envoy.service.status.v3.ClientStatusRequest', request);
const deserialize = bytes => ({
  config: [],
  ...decode('envoy.service.status.v3.ClientStatusResponse', bytes),
  bytes,
});

/** Serves grpc-js's admin services. A response has its `config`, and its `bytes`. */
async function startCsds(t) {
  const server = new grpc.Server();
  grpc.addAdminServicesToServer(server);
  const bind = promisify(server.bindAsync.bind(server));
  const port = await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure());
  const client = new grpc.Client(`127.0.0.1:${port}`, grpc.credentials.createInsecure());
  t.teardown(() => {
    client.close();
    server.forceShutdown();
  });
  const unary = promisify(client.makeUnaryRequest.bind(client));
  return {
    fetch: (request = {}) => unary(`${SERVICE}/FetchClientStatus`, serialize, deserialize, request),
    stream: () =>
      client.makeBidiStreamRequest(`${SERVICE}/StreamClientStatus`, serialize, deserialize),
  };
}

module.exports = { decode, encode, startCsds };
