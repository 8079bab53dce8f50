// An API gateway on node:http, with a rewrite, a redirect and a rate limit from a control plane.
// Run it with `node examples/gateway.js`, or add `--serve` to keep it running and try it yourself.
const { once } = require('node:events');
const http = require('node:http');
const { XdsClient } = require('xds-mesh');
const { createProxyHandler } = require('xds-mesh/http');
const { ControlPlane, cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');

const FILTERS = 'type.googleapis.com/envoy.extensions.filters.http';
const LIMIT = { '@type': `${FILTERS}.local_ratelimit.v3.LocalRateLimit`, stat_prefix: 'edge' };
const ALWAYS = { default_value: { numerator: 100 } };

const connectionManager = {
  use_remote_address: true,
  http_filters: [
    { name: 'limit', typed_config: LIMIT },
    { name: 'router', typed_config: { '@type': `${FILTERS}.router.v3.Router` } },
  ],
};
const oncePerMinute = {
  ...LIMIT,
  token_bucket: { max_tokens: 1, fill_interval: '60s' },
  filter_enabled: ALWAYS,
  filter_enforced: ALWAYS,
};
const table = routes('edge', [
  route('orders', { match: { prefix: '/api/' }, action: { prefix_rewrite: '/' } }),
  route('orders', {
    match: { path: '/report' },
    typed_per_filter_config: { limit: oncePerMinute },
  }),
  { match: { path: '/old' }, redirect: { path_redirect: '/api/items' } },
]);

async function listen(server) {
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return `127.0.0.1:${server.address().port}`;
}

async function main() {
  const orders = http.createServer(({ url, headers }, response) => {
    response.end(`orders got ${url} from ${headers['x-forwarded-for']}`);
  });
  const controlPlane = await ControlPlane.start();
  await controlPlane.push(
    [listener('edge', { connectionManager }), table],
    [cluster('orders'), endpoints('orders', [await listen(orders)])],
  );

  // The gateway itself. Without `client`, it reads the bootstrap that GRPC_XDS_BOOTSTRAP names.
  const client = new XdsClient({ bootstrap: controlPlane.bootstrap() });
  const proxy = createProxyHandler({ client, listener: 'edge' });
  const gateway = http.createServer(proxy).on('upgrade', proxy.upgrade);
  const address = await listen(gateway);
  if (process.argv.includes('--serve')) return console.log(`Try http://${address}/api/items`);

  for (const path of ['/api/items', '/old', '/report', '/report', '/other']) {
    const response = await fetch(`http://${address}${path}`);
    console.log(`${path}: ${response.status} ${await response.text()}`.trim());
  }

  gateway.close();
  await proxy.close();
  await client.close();
  await controlPlane.close();
  orders.close();
}

main();
