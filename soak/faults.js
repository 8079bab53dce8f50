'use strict';

// Each fault takes the mesh and `pick`, a seeded choice from a list, and ends once the clients have
// come through it. They wait on conditions, so a slow machine only takes longer.
const { setTimeout: sleep } = require('node:timers/promises');
const { endpoints } = require('xds-mesh/testing');
const { REFRESH_MS } = require('./identity');
const { BAD_UPDATES } = require('./resources');
const { until } = require('./wait');

const POLICIES = ['ROUND_ROBIN', 'LEAST_REQUEST', 'RING_HASH'];
/** A resource that is not sent within 15 s counts as missing, so a freeze must end well before. */
const FREEZES_MS = [200, 1000, 3000];

const endure = (mesh, calls) => mesh.each(client => client.makeCalls(calls));
const replied = (mesh, ...reply) =>
  mesh.each(({ name }) => mesh.controlPlane.replied(name, ...reply));

/** These edit a service, and publish nothing. */
const CHANGES = {
  async roll(mesh, service, pick) {
    const pool = service[pick(['main', 'canary'])];
    for (const index of pick([[0], [1], [0, 1]]))
      pool.backends[index] = await mesh.addBackend(pool);
  },
  async flip(mesh, service, pick) {
    service[pick(['main', 'canary'])] = await mesh.addPool(service.protocol, pick(POLICIES));
  },
  swap(_mesh, service) {
    [service.main, service.canary] = [service.canary, service.main];
  },
};

async function prepare(mesh, pick, change = pick(Object.values(CHANGES))) {
  const service = pick(mesh.services);
  await change(mesh, service, pick);
  await mesh.announce(service);
}

const applying = change => async (mesh, pick) => {
  await prepare(mesh, pick, change);
  await mesh.publish();
  await mesh.settle();
};

/** Load reports are not acknowledged, so a server that dies behind with them loses them all. */
function caughtUp({ ledger, clients }) {
  const isReady = () => ledger.openStreams >= clients.length && ledger.backlog === 0;
  return until(isReady, 'the control plane to read every load report');
}

async function killAndRestart(mesh, pick) {
  await mesh.controlPlane.kill();
  await endure(mesh, pick([0, 100, 500]));
  await mesh.controlPlane.start();
  await mesh.publish();
  await mesh.settle();
}

const FAULTS = {
  'Control plane killed during a change': async (mesh, pick) => {
    await prepare(mesh, pick);
    await caughtUp(mesh);
    await mesh.publish();
    await killAndRestart(mesh, pick);
  },
  'Control plane frozen, then killed': async (mesh, pick) => {
    await prepare(mesh, pick);
    await caughtUp(mesh);
    mesh.controlPlane.signal('SIGSTOP');
    await until(() => mesh.ledger.backlog > 0, 'a load report to lose');
    await killAndRestart(mesh, pick);
  },
  'Control plane frozen during a change': async (mesh, pick) => {
    await prepare(mesh, pick);
    await mesh.publish();
    mesh.controlPlane.signal('SIGSTOP');
    await sleep(pick(FREEZES_MS));
    mesh.controlPlane.signal('SIGCONT');
    await mesh.settle();
  },
  'Backends rolled': applying(CHANGES.roll),
  'Route flipped to a new cluster': applying(CHANGES.flip),
  'Routes swapped': applying(CHANGES.swap),
  'Certificates and roots rotated': async (mesh, pick) => {
    await mesh.rotate();
    await replied(mesh, 'ACK', 'Secret', await mesh.publish());
    // The old files may be used for this long. Waiting longer does no harm.
    await sleep(2 * REFRESH_MS);
    for (const service of mesh.services) {
      await CHANGES.roll(mesh, service, pick);
      await mesh.announce(service);
    }
    await mesh.publish();
    await mesh.settle();
  },
  'Bad update': async (mesh, pick) => {
    const [type, spoil] = pick(Object.entries(BAD_UPDATES));
    await replied(mesh, 'NACK', type, await mesh.publish(spoil(pick(mesh.services))));
    await endure(mesh, 100);
    await mesh.publish();
  },
  // gRPC only: an HTTP request is what dials an endpoint, and fails with it unless it is retried.
  'Endpoint with the wrong identity': async mesh => {
    const { main } = mesh.services.find(({ protocol }) => protocol === 'grpc');
    const stranger = await mesh.addBackend(main, 'stranger');
    const version = await mesh.publish(endpoints(main.name, [...main.backends, stranger]));
    await replied(mesh, 'ACK', 'ClusterLoadAssignment', version);
    await endure(mesh, 100);
    await replied(mesh, 'ACK', 'ClusterLoadAssignment', await mesh.publish());
    await mesh.settle();
  },
};

module.exports = { FAULTS, caughtUp };
