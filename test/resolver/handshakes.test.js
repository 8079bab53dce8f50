'use strict';

const net = require('node:net');
const tls = require('node:tls');
const { credentials, status } = require('@grpc/grpc-js');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { listen, settle } = require('../health/support');
const { ca, listing, startTlsServer, upstreamTls } = require('../security/support');
const { refusingAddress, startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');

/** A relay to `backend` that reads its first connection, as `ignored`, and never answers it. */
async function startDeafRelay(t, backend, endsTls) {
  const relay = {};
  const settings = endsTls ? { ...ca.issue({ dns: ['orders'] }), ALPNProtocols: ['h2'] } : {};
  const server = (endsTls ? tls : net).createServer(settings, socket => {
    socket.on('error', () => {});
    if (!relay.ignored) return void (relay.ignored = socket.resume());
    const onward = net.connect(backend.port, '127.0.0.1').on('error', () => {});
    socket.on('close', () => onward.destroy());
    socket.pipe(onward).pipe(socket);
  });
  return Object.assign(relay, await listen(t, server));
}

const plain = t => startBackend(t, 'ok');
const secure = t => startTlsServer(t, { dns: ['orders'] });
const trust = { match_subject_alt_names: [{ exact: 'orders' }] };
const meshTls = { cluster: { transport_socket: upstreamTls({ trust }) } };
const ownTls = { dial: { credentials: credentials.createSsl(Buffer.from(ca.cert)) } };

const CASES = {
  'in plaintext': { serve: plain },
  "during the mesh's TLS": { serve: secure, ...meshTls },
  "during the channel's TLS": { serve: secure, ...ownTls },
  "after the mesh's TLS": { serve: plain, endsTls: true, ...meshTls },
  "after the channel's TLS": { serve: plain, endsTls: true, ...ownTls },
  'between the two': { serve: secure, endsTls: true, ...meshTls, ...ownTls },
  'with two addresses': { serve: plain, hasSecondAddress: true },
  'with a short connect_timeout': { serve: plain, cluster: { connect_timeout: '1s' } },
  'with a long connect_timeout': { serve: plain, cluster: { connect_timeout: '60s' }, ms: 60_000 },
};

/** Resolves once a call waits on the connection that is ignored. */
async function start(t, { serve, endsTls, cluster, dial, hasSecondAddress }) {
  const mesh = await startMesh(t, { manualClock: true });
  const relay = await startDeafRelay(t, await serve(t), endsTls);
  const { host, port } = await refusingAddress(t);
  const second = { address: { socket_address: { address: host, port_value: port } } };
  const endpoints = listing(relay, hasSecondAddress && { additional_addresses: [second] });
  await mesh.controlPlane.push(service('orders', [], { cluster, endpoints }));
  const caller = mesh.dial('orders', dial);
  const call = caller.call();
  await until(() => relay.ignored?.bytesRead);
  return { ...mesh, relay, caller, call };
}

for (const [name, setup] of Object.entries(CASES)) {
  const { ms = 20_000 } = setup;
  t.test(`an endpoint that accepts and says nothing is dialled again, ${name}`, async t => {
    const { clock, relay, caller, call } = await start(t, setup);
    clock.advance(ms - 1);
    await settle();
    t.notOk(relay.ignored.destroyed);
    clock.advance(1);
    t.match(await call, { code: status.UNAVAILABLE, details: 'no answer in' });
    await caller.untilAnswers('ok');
    await until(() => relay.ignored.destroyed);

    clock.advance(ms);
    await settle();
    t.equal(await caller.whoAnswers(), 'ok');
    t.equal(relay.sockets.size, 2, 'a connection that was answered is kept');
  });

  t.test(`a closed channel leaves no such socket open, ${name}`, async t => {
    const { clock, relay, caller } = await start(t, setup);
    caller.close();
    await settle();
    clock.advance(ms);
    await t.resolves(until(() => relay.ignored.destroyed));
  });
}
