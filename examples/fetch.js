// Node's own fetch, routed by a control plane. Run it with `node examples/fetch.js`.
const { once } = require('node:events');
const http = require('node:http');
const { XdsClient } = require('xds-mesh');
const { MeshDispatcher } = require('xds-mesh/http');
const { ControlPlane, cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');

async function startBackend(name) {
  const server = http.createServer((request, response) => response.end(`${name} ${request.url}`));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return { server, address: `127.0.0.1:${server.address().port}` };
}

async function main() {
  const blue = await startBackend('blue');
  const green = await startBackend('green');
  const controlPlane = await ControlPlane.start();
  await controlPlane.push(
    listener('orders'),
    routes('orders', [
      route('blue', { match: { prefix: '/items' } }),
      route('green', { match: { prefix: '/beta/' }, action: { prefix_rewrite: '/' } }),
    ]),
    [cluster('blue'), endpoints('blue', [blue])],
    [cluster('green'), endpoints('green', [green])],
  );

  // In production, `new MeshDispatcher()` alone reads the bootstrap that GRPC_XDS_BOOTSTRAP names.
  const client = new XdsClient({ bootstrap: controlPlane.bootstrap() });
  const dispatcher = new MeshDispatcher({ client });
  const get = async url => (await fetch(url, { dispatcher })).text();

  console.log(await get('http://orders/items')); // blue /items
  console.log(await get('http://orders/beta/items')); // green /items
  console.log(await get('http://orders/other').catch(error => error.cause.message)); // ...no route...

  await dispatcher.close();
  await client.close();
  await controlPlane.close();
  for (const { server } of [blue, green]) server.close();
}

main();
