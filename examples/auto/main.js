// Plays the mesh around app.js: its control plane, the services that it calls, and its callers. Run
// it with `node examples/auto/main.js`.
const { spawn } = require('node:child_process');
const { once } = require('node:events');
const http = require('node:http');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const { Agent, fetch } = require('undici');
const { ControlPlane, routes, serverListener, service } = require('xds-mesh/testing');
// A stand-in for your mesh's agent, which would give each workload its certificate.
const { createAuthority } = require('../../test/support/certificates');
const { Shop } = require('./shop');

const authority = createAuthority();
const identity = name => authority.issue({ uri: [`spiffe://shop/${name}`], dns: ['localhost'] });
const typed = (name, fields) => ({
  '@type': `type.googleapis.com/envoy.extensions.${name}`,
  ...fields,
});

/** The way in, for every port: callers need a certificate, and only `web` is let in. */
function inbound() {
  const web = {
    permissions: [{ any: true }],
    principals: [{ authenticated: { principal_name: { exact: 'spiffe://shop/web' } } }],
  };
  const rbac = typed('filters.http.rbac.v3.RBAC', { rules: { policies: { web } } });
  const originalDst = typed('filters.listener.original_dst.v3.OriginalDst');
  const from = environment_variable => ({ environment_variable });
  return serverListener('0.0.0.0:15006', {
    name: 'inbound',
    traffic_direction: 'INBOUND',
    listener_filters: [{ name: 'original_dst', typed_config: originalDst }],
    tls: {
      require_client_certificate: true,
      common_tls_context: {
        tls_certificates: [{ certificate_chain: from('CERT'), private_key: from('KEY') }],
        validation_context: { trusted_ca: from('CA') },
        alpn_protocols: ['h2', 'http/1.1'],
      },
    },
    filters: [{ name: 'rbac', typed_config: rbac }],
    routes: routes('inbound', 'app'),
  });
}

/** The way out: starts a version of `cart` and `orders`, and gives the resources that lead to it. */
async function deploy(version) {
  const cart = http.createServer((request, response) => response.end(`cart ${version}`));
  await once(cart.listen(0, '127.0.0.1'), 'listening');
  const orders = new grpc.Server();
  orders.addService(Shop.service, { hello: (call, reply) => reply(null, `orders ${version}`) });
  const bind = promisify(orders.bindAsync).bind(orders);
  const port = await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure());
  return [
    service('cart', [`127.0.0.1:${cart.address().port}`]),
    service('orders:50051', [`127.0.0.1:${port}`]),
  ];
}

/** Calls both of the application's ports as the workload `name`. */
async function callAs(name, ports) {
  const { cert, key } = identity(name);
  const dispatcher = new Agent({
    connect: { ca: authority.cert, cert, key, servername: 'localhost' },
  });
  const response = await fetch(`https://127.0.0.1:${ports.http}/`, { dispatcher });
  console.log(`${name}, HTTP: ${response.status} ${await response.text()}`);

  const tls = grpc.credentials.createSsl(
    ...[authority.cert, key, cert].map(pem => Buffer.from(pem)),
  );
  const shop = new Shop(`127.0.0.1:${ports.grpc}`, tls, {
    'grpc.ssl_target_name_override': 'localhost',
    'grpc.enable_http_proxy': 0,
  });
  const answer = promisify(shop.hello).call(shop, 'hi');
  console.log(`${name}, gRPC: ${await answer.catch(error => error.message)}`);
}

async function main() {
  const controlPlane = await ControlPlane.start();
  await controlPlane.push(inbound(), await deploy('v1'));

  const { cert, key } = identity('app');
  const app = spawn(process.execPath, ['-r', 'xds-mesh/auto', 'app.js'], {
    cwd: __dirname,
    env: {
      GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.envoyBootstrap()),
      NODE_OPTIONS: process.env.NODE_OPTIONS,
      HTTP_PORT: 0,
      GRPC_PORT: 0,
      CERT: cert,
      KEY: key,
      CA: authority.cert,
    },
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  process.once('exit', () => app.kill());
  process.once('SIGTERM', () => process.exit(1));
  app.once('exit', () => process.exit(1));
  const ports = JSON.parse(await once(app.stdout, 'data'));

  await callAs('web', ports);
  await callAs('ads', ports);
  await controlPlane.push(await deploy('v2'));
  await callAs('web', ports);
}

main().then(() => process.exit());
