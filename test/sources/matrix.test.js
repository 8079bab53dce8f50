'use strict';

const t = require('tap');
const { ControlPlane } = require('xds-mesh/testing');
const { encodeJson } = require('../../dist/wire/json');
const { testEveryTransport } = require('../support/transports');

testEveryTransport(t, async t => {
  const controlPlane = await ControlPlane.start({ rest: true });
  t.teardown(() => controlPlane.close());
  return {
    port: controlPlane.port,
    restPort: controlPlane.restPort,
    node: { id: 'test-node', cluster: 'test' },
    set: resources => controlPlane.replace(resources),
    methods: () => controlPlane.requests.map(({ method }) => method),
    encode: response => encodeJson('envoy.service.discovery.v3.DiscoveryResponse', response),
  };
});
