// A client and a server that take mutual TLS and an access rule from the control plane.
// Run it with `node examples/mtls.js`.
const fs = require('node:fs');
const net = require('node:net');
const os = require('node:os');
const path = require('node:path');
const { once } = require('node:events');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const mesh = require('xds-mesh');
const { ControlPlane, serverListener, service } = require('xds-mesh/testing');
// A stand-in for your mesh's agent, which would keep each workload's files up to date.
const { createAuthority } = require('../test/support/certificates');

const definition = {
  hello: {
    path: '/shop.Orders/Hello',
    requestSerialize: Buffer.from,
    requestDeserialize: String,
    responseSerialize: Buffer.from,
    responseDeserialize: String,
  },
};
const Orders = grpc.makeGenericClientConstructor(definition, 'shop.Orders');
const authority = createAuthority();
const directory = fs.mkdtempSync(path.join(os.tmpdir(), 'mtls-'));

/** One workload's XdsClient. In production each is its own process, with its own bootstrap. */
function workload(name, controlPlane) {
  const { cert, key } = authority.issue({ uri: [`spiffe://shop/${name}`] });
  const file = (kind, pem) => {
    fs.writeFileSync(path.join(directory, `${name}-${kind}.pem`), pem);
    return path.join(directory, `${name}-${kind}.pem`);
  };
  const config = {
    certificate_file: file('cert', cert),
    private_key_file: file('key', key),
    ca_certificate_file: file('ca', authority.cert),
  };
  const certificate_providers = { default: { plugin_name: 'file_watcher', config } };
  const logger = { warn: line => console.log(`[${name}] ${line}`) };
  return new mesh.XdsClient({
    bootstrap: { ...controlPlane.bootstrap(), certificate_providers },
    logger,
  });
}

/** What the control plane says: both ends use their certificates, and only `web` may call. */
function configuration(address) {
  const typed = (name, fields) => ({
    '@type': `type.googleapis.com/envoy.extensions.${name}`,
    ...fields,
  });
  const provider = { instance_name: 'default' };
  const context = more => ({
    tls_certificate_provider_instance: provider,
    validation_context: { ca_certificate_provider_instance: provider, ...more },
  });
  const toOrders = typed('transport_sockets.tls.v3.UpstreamTlsContext', {
    common_tls_context: context({ match_subject_alt_names: [{ exact: 'spiffe://shop/orders' }] }),
  });
  const web = {
    permissions: [{ any: true }],
    principals: [{ authenticated: { principal_name: { exact: 'spiffe://shop/web' } } }],
  };
  const rbac = typed('filters.http.rbac.v3.RBAC', {
    rules: { action: 'ALLOW', policies: { web } },
  });
  return [
    service('orders', [address], {
      cluster: {
        transport_socket: { name: 'envoy.transport_sockets.tls', typed_config: toOrders },
      },
    }),
    serverListener(address, {
      tls: { common_tls_context: context(), require_client_certificate: true },
      filters: [{ name: 'rbac', typed_config: rbac }],
    }),
  ];
}

/** A Listener is named for its address, so the port must be known before the server binds. */
async function freeAddress() {
  const probe = net.createServer().listen(0, '127.0.0.1');
  await once(probe, 'listening');
  const { port } = probe.address();
  await once(probe.close(), 'close');
  return `127.0.0.1:${port}`;
}

async function main() {
  const address = await freeAddress();
  const controlPlane = await ControlPlane.start();
  await controlPlane.push(configuration(address));

  const ordersXds = workload('orders', controlPlane);
  const server = new mesh.XdsServer({ client: ordersXds });
  server.addService(definition, {
    hello: (call, reply) => reply(null, `hello, ${mesh.getPeerIdentity(call).spiffeId}`),
  });
  const credentials = new mesh.XdsServerCredentials(grpc.ServerCredentials.createInsecure());
  await promisify(server.bindAsync).call(server, address, credentials);

  for (const name of ['web', 'ads']) {
    const xds = workload(name, controlPlane);
    mesh.register({ client: xds });
    const orders = new Orders(
      'xds:///orders',
      new mesh.XdsChannelCredentials(grpc.credentials.createInsecure()),
      { 'grpc.enable_http_proxy': 0 },
    );
    const answer = promisify(orders.hello).call(orders, 'hi');
    console.log(`[${name}] ${await answer.catch(error => error.message)}`);
    orders.close();
    await xds.close();
  }

  server.forceShutdown();
  await Promise.all([ordersXds.close(), controlPlane.close()]);
}

main().finally(() => fs.rmSync(directory, { recursive: true }));
