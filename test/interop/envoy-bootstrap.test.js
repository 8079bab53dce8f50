'use strict';

const t = require('tap');
const { cluster, endpoints, routes } = require('xds-mesh/testing');
const { startBackends } = require('../support/backend');
const { startEnvoyClient } = require('../support/envoy');
const { testBothVariants } = require('../support/mesh');
const { adsBootstrap, chain, proxyListener } = require('../support/proxy');
const { scratch } = require('../support/scratch');
const { startGoControlPlane } = require('./support/control-plane');

const typed = type => ({ '@type': `type.googleapis.com/envoy.extensions.${type}` });

testBothVariants(t, 'a cache in ADS mode answers, whatever else we reject', async (t, apiType) => {
  const controlPlane = await startGoControlPlane(t, { ads: true });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const bootstrap = adsBootstrap({ address: `127.0.0.1:${controlPlane.port}` }, apiType);
  bootstrap.node = controlPlane.bootstrap().node;
  const lua = { name: 'lua', typed_config: typed('filters.http.lua.v3.Lua') };
  const tls = { name: 'tls', typed_config: typed('transport_sockets.tls.v3.UpstreamTlsContext') };
  const snapshot = (backend, other) => [
    proxyListener('ingress', [chain('web')]),
    [routes('web', backend.name), cluster(backend.name), endpoints(backend.name, [backend])],
    proxyListener('scripted', [chain(other, { connectionManager: { http_filters: [lua] } })]),
    [routes(other), cluster(other, { transport_socket: tls }), endpoints(other, [backend])],
  ];
  await controlPlane.setSnapshot(snapshot(blue, 'first'));

  const { dial } = startEnvoyClient(t, scratch(t), bootstrap);
  const ingress = dial('ingress');
  t.equal(await ingress.whoAnswers(), 'blue');
  t.match((await dial('scripted').failure()).details, /rejected.*must end with the router/);
  t.match((await dial('none').failure()).details, /The Listeners are .*"ingress"/);

  await controlPlane.setSnapshot(snapshot(green, 'second'));
  await ingress.untilAnswers('green');
  t.ok(controlPlane.nacks.length > 0);
});
