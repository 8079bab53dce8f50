'use strict';

const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { XdsServer, XdsServerCredentials } = require('xds-mesh');
const { createCaller, until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { replayOf, startProxyless } = require('../support/istio');
const { loadRecording } = require('../support/istio-recording');
const { spiffeId } = require('../support/istiod');

const { OK, PERMISSION_DENIED, UNAVAILABLE } = grpc.status;

t.test(
  'a proxyless server takes plaintext, until the mesh asks for mutual TLS and rules',
  async t => {
    const recording = loadRecording('grpc-server');
    const { istiod, advanceTo } = replayOf(recording);
    const ca = createAuthority();
    const identity = { ...ca.issue({ uri: [spiffeId('front')] }), roots: ca.cert };
    const { xds, warnings } = await startProxyless(t, 'DELTA_GRPC', istiod, recording, {
      identity,
    });

    const server = new XdsServer({ client: xds });
    t.teardown(() => server.forceShutdown());
    const same = bytes => bytes;
    for (const method of ['Call', 'Admin']) {
      server.register(
        `/test.Service/${method}`,
        (_, done) => done(null, Buffer.from('ok')),
        same,
        same,
        'unary',
      );
    }
    const address = `${recording.pods.front}:${recording.ports.grpc}`;
    const credentials = new XdsServerCredentials(grpc.ServerCredentials.createInsecure());
    await promisify(server.bindAsync.bind(server))(address, credentials);

    async function codeFor(account, method = 'Call') {
      const { cert, key } = account ? ca.issue({ uri: [spiffeId(account)] }) : {};
      const anyName = { checkServerIdentity() {} };
      const credentials =
        cert &&
        grpc.credentials.createSsl(...[ca.cert, key, cert].map(pem => Buffer.from(pem)), anyName);
      const channelOptions = { 'grpc.ssl_target_name_override': 'front' };
      const caller = createCaller(t, address, { credentials, channelOptions });
      return (await caller.call({ path: `/test.Service/${method}` })).code;
    }
    t.equal(await codeFor(undefined, 'Admin'), OK);

    await advanceTo('strict');
    t.strictSame({ nacks: istiod.nacks, warnings }, { nacks: [], warnings: [] });
    await until(async () => (await codeFor('orders')) === OK, 'mutual TLS');
    t.equal(await codeFor('orders', 'Admin'), PERMISSION_DENIED);
    t.equal(await codeFor('stock'), PERMISSION_DENIED);
    t.equal(await codeFor(undefined), UNAVAILABLE);
  },
);
