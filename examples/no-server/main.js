// A service routed from a YAML file, with no control plane. Run it with
// `node examples/no-server/main.js`.
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { setTimeout: pause } = require('node:timers/promises');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const { register } = require('xds-mesh');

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
  return { server, port: await bind('127.0.0.1:0', grpc.ServerCredentials.createInsecure()) };
}

/** A move is atomic, so the client never sees half a file. */
function publish(yaml) {
  fs.writeFileSync('mesh.yaml.new', yaml);
  fs.renameSync('mesh.yaml.new', 'mesh.yaml');
}

async function main() {
  const blue = await startBackend('blue');
  const green = await startBackend('green');

  // This works on a copy of mesh.yaml, with the ports that the backends were given.
  const directory = fs.mkdtempSync(path.join(os.tmpdir(), 'no-server-'));
  process.chdir(directory);
  const ports = { 50051: blue.port, 50052: green.port };
  const yaml = fs
    .readFileSync(path.join(__dirname, 'mesh.yaml'), 'utf8')
    .replace(/5005[12]/g, port => ports[port]);
  publish(yaml);

  process.env.GRPC_XDS_BOOTSTRAP = path.join(__dirname, 'bootstrap.yaml');
  register();
  const orders = new Orders('xds:///orders', grpc.credentials.createInsecure(), {
    'grpc.enable_http_proxy': 0,
  });
  const whoami = promisify(orders.whoami).bind(orders);

  console.log('plain call:', await whoami('hi')); // blue
  console.log(
    'canary call:',
    await whoami('hi', grpc.Metadata.fromHttp2Headers({ 'x-canary': '1' })),
  ); // green

  publish(yaml.replace('cluster: blue', 'cluster: green'));
  for (let tries = 0; tries < 500 && (await whoami('hi')) === 'blue'; tries++) await pause(20);
  console.log('plain call, after the edit:', await whoami('hi')); // green

  orders.close();
  for (const { server } of [blue, green]) server.forceShutdown();
  process.chdir(__dirname);
  fs.rmSync(directory, { recursive: true });
}

main();
