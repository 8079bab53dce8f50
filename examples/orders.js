// A control plane, two backends and a client in one process. Run it with `node examples/orders.js`.
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const { XdsClient, register } = require('xds-mesh');
const { ControlPlane, endpoints, service } = require('xds-mesh/testing');

// A stand-in for the code that you would generate from a .proto file.
const definition = {
  whoami: {
    path: '/shop.Orders/Whoami',
    requestSerialize: Buffer.from,
    requestDeserialize: String,
    responseSerialize: Buffer.from,
    responseDeserialize: String,
  },
};
const Orders = grpc.makeGenericClientConstructor(definition, 'shop.Orders');

async function startBackend(name) {
  const server = new grpc.Server();
  server.addService(definition, { whoami: (_call, reply) => reply(null, name) });
  const bind = promisify(server.bindAsync).bind(server);
  const port = await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure());
  return { server, address: `127.0.0.1:${port}` };
}

async function main() {
  const blue = await startBackend('blue');
  const green = await startBackend('green');
  const controlPlane = await ControlPlane.start();
  await controlPlane.push(service('orders', [blue]));

  // In production, `register()` alone reads the bootstrap that GRPC_XDS_BOOTSTRAP names.
  const xds = new XdsClient({ bootstrap: controlPlane.bootstrap() });
  register({ client: xds });
  const orders = new Orders('xds:///orders', grpc.credentials.createInsecure(), {
    'grpc.enable_http_proxy': 0,
  });
  const whoami = promisify(orders.whoami).bind(orders);

  console.log(await whoami('hi')); // blue
  await controlPlane.push(endpoints('orders', [green]));
  console.log(await whoami('hi')); // green
  await controlPlane.push(endpoints('orders', []));
  console.log(await whoami('hi').catch(error => error.details)); // ...has no endpoints...

  orders.close();
  await xds.close();
  await controlPlane.close();
  for (const { server } of [blue, green]) server.forceShutdown();
}

main();
