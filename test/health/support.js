'use strict';

const { once } = require('node:events');
const { setImmediate: turn } = require('node:timers/promises');
const { service } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { startHttpBackend, startHttpMesh } = require('../support/http');

const URL = 'http://orders/';
const NO_PANIC = { common_lb_config: { healthy_panic_threshold: { value: 0 } } };
const HTTP = { http_health_check: { path: '/healthz' } };

function check(fields = HTTP) {
  return {
    timeout: '1s',
    interval: '10s',
    unhealthy_threshold: 2,
    healthy_threshold: 2,
    ...fields,
  };
}

/** An HTTP backend that answers `/healthz` with its `healthz`: a status, or a handler. */
async function startChecked(t, name, healthz = 200) {
  const backend = await startHttpBackend(t, name, (req, res, echo) => {
    if (!req.url.startsWith('/healthz')) return backend.answer ? backend.answer(req, res) : echo();
    backend.probes.push(req);
    if (typeof backend.healthz === 'function') backend.healthz(req, res);
    else res.writeHead(backend.healthz).end();
  });
  backend.server.keepAliveTimeout = 0;
  return Object.assign(backend, { healthz, probes: [] });
}

/** Has a server of any kind listen on loopback, or on `path`, until the test ends. */
async function listen(t, server, path) {
  const sockets = new Set();
  server.on('connection', socket => sockets.add(socket.on('error', () => {})));
  await once(path ? server.listen(path) : server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  const { port } = server.address();
  return { port, address: `127.0.0.1:${port}`, sockets };
}

/** Lets what is already on its way over loopback arrive, and be answered. */
async function settle() {
  for (let i = 0; i < 40; i++) await turn();
}

/** The cluster `orders`, with no panic, on a clock that moves only when told to. */
async function start(t, backends, checks = [check()], { cluster, endpoints, ...options } = {}) {
  const mesh = await startHttpMesh(t, { profile: 'envoy', manualClock: true, ...options });
  const fields = { health_checks: checks, ...NO_PANIC, ...cluster };
  const reply = await mesh.controlPlane.push(
    service('orders', backends, { cluster: fields, endpoints }),
  );
  const listed = () => mesh.xds.dump().clusters.find(({ name }) => name === 'orders').endpoints;
  const isFailing = ({ address }) =>
    listed().find(each => each.address === address).failingChecks === true;
  return {
    ...mesh,
    reply,
    isFailing,
    /** Who answers six requests, in alphabetical order. */
    async answering() {
      const names = new Set();
      for (let i = 0; i < 6; i++) names.add(await mesh.whoAnswers(URL));
      return [...names].sort().join();
    },
    /** Moves the clock by exactly the time until `backend` is next probed, or throws. */
    async nextProbe(backend, ms) {
      await settle();
      const before = backend.probes.length;
      mesh.clock.advance(ms - 1);
      await settle();
      if (backend.probes.length > before) throw new Error(`probed before ${ms} ms had passed`);
      mesh.clock.advance(1);
      await until(() => backend.probes.length > before, `a probe after ${ms} ms`);
      await settle();
    },
  };
}

module.exports = { HTTP, NO_PANIC, URL, check, listen, settle, start, startChecked };
