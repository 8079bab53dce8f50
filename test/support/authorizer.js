'use strict';

const fs = require('node:fs');
const path = require('node:path');
const grpc = require('@grpc/grpc-js');
const protobuf = require('protobufjs');
const { typed } = require('./gateway');

const PROTO = path.join(__dirname, '../../proto');
const METHOD = '/envoy.service.auth.v3.Authorization/Check';
const EXT_AUTHZ = 'envoy.extensions.filters.http.ext_authz.v3.ExtAuthz';
const files = fs.readdirSync(PROTO).filter(file => file.endsWith('.proto'));
const root = protobuf.loadSync(files.map(file => path.join(PROTO, file)));
const Request = root.lookupType('envoy.service.auth.v3.CheckRequest');
const Response = root.lookupType('envoy.service.auth.v3.CheckResponse');

const grpcService = fields => ({
  envoy_grpc: { cluster_name: 'authz' },
  timeout: '10s',
  ...fields,
});
const httpService = fields => ({
  server_uri: { uri: 'http://authz', cluster: 'authz-http', timeout: '10s' },
  ...fields,
});

/** The HTTP filter. It asks the cluster `authz` by gRPC, unless `fields` name another service. */
function extAuthz(fields = {}, name = 'authz') {
  const service = fields.http_service ? {} : { grpc_service: grpcService() };
  return { name, typed_config: typed(EXT_AUTHZ, { ...service, ...fields }) };
}

const networkExtAuthz = fields => ({
  name: 'authz',
  typed_config: typed('envoy.extensions.filters.network.ext_authz.v3.ExtAuthz', {
    stat_prefix: 'authz',
    grpc_service: grpcService(),
    ...fields,
  }),
});

const TCP_PROXY = {
  name: 'tcp',
  typed_config: typed('envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy', {
    stat_prefix: 'tcp',
    cluster: 'a',
  }),
};

/** A transport socket that shows this certificate, and requires one of `ca`'s. */
const mutualTls = (ca, { cert, key }) => ({
  name: 'envoy.transport_sockets.tls',
  typed_config: typed('envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext', {
    require_client_certificate: true,
    common_tls_context: {
      tls_certificates: [
        { certificate_chain: { inline_string: cert }, private_key: { inline_string: key } },
      ],
      validation_context: { trusted_ca: { inline_string: ca.cert } },
    },
  }),
});

/** The fields of a route or a virtual host that give the filter these settings. */
const perRoute = (fields, name = 'authz') => ({
  typed_per_filter_config: { [name]: typed(`${EXT_AUTHZ}PerRoute`, fields) },
});

const setMetadata = (name, ...metadata) => ({
  name,
  typed_config: typed('envoy.extensions.filters.http.set_metadata.v3.Config', { metadata }),
});

const names = (...exact) => ({ patterns: exact.map(name => ({ exact: name })) });
const option = (key, value, fields) => ({ header: { key, value }, ...fields });
const allow = (okResponse, fields) => ({ status: {}, okResponse, ...fields });
const refuse = deniedResponse => ({ status: { code: 7 }, deniedResponse });

/**
 * An authorization service on loopback, which the resource builders take as a backend.
 *
 * `answer` is what it says: a CheckResponse, bytes, an Error with a `code`, undefined for silence, or
 * a function that gives one of these for a check. `checks` has the attributes of each check, with the
 * call's `metadata`, and with `cancelled` once an unanswered one has been.
 */
async function startAuthorizer(t) {
  const authorizer = { answer: allow(), checks: [] };
  const handle = (call, reply) => {
    const check = { ...call.request.attributes, metadata: call.metadata.getMap() };
    authorizer.checks.push((authorizer.last = check));
    const { answer: given } = authorizer;
    const answer = typeof given === 'function' ? given(check) : given;
    if (answer instanceof Error) reply(answer);
    else if (answer) reply(null, answer);
    else call.on('cancelled', () => (check.cancelled = true));
  };
  const encode = answer =>
    Buffer.isBuffer(answer) ? answer : Response.encode(Response.fromObject(answer)).finish();
  const decode = bytes => Request.toObject(Request.decode(bytes), { longs: Number });

  const server = new grpc.Server();
  server.register(METHOD, handle, encode, decode, 'unary');
  const port = await new Promise((resolve, reject) =>
    server.bindAsync('127.0.0.1:0', grpc.ServerCredentials.createInsecure(), (error, bound) =>
      error ? reject(error) : resolve(bound),
    ),
  );
  const stop = () => server.forceShutdown();
  t.teardown(stop);
  return Object.assign(authorizer, { port, address: `127.0.0.1:${port}`, stop });
}

module.exports = {
  allow,
  extAuthz,
  grpcService,
  httpService,
  mutualTls,
  names,
  networkExtAuthz,
  option,
  perRoute,
  refuse,
  setMetadata,
  startAuthorizer,
  TCP_PROXY,
};
