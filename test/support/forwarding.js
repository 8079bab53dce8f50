'use strict';

const { route, routes, cluster, endpoints, listener } = require('xds-mesh/testing');
const { until } = require('./caller');
const { startHttpBackend, startHttpMesh } = require('./http');

const URL = 'http://orders/';

/**
 * `startHttpMesh` (see http.js, whose options it takes) with one route to `orders`. `action`, `route`,
 * `virtualHost`, `manager` and `cluster` add to those resources, `backends` replaces the one `backend`,
 * and `more` are other resources.
 *
 * The result also has `backend`, `send(init)`, which fetches from `orders`, and `held(count)`, which
 * resolves with the `{ req, res }` of that many requests that the backend has left unanswered.
 */
async function startOrders(t, options = {}) {
  const { action, route: fields, virtualHost, manager, backends, more = [], ...others } = options;
  const { cluster: clusterFields, ...rest } = others;
  const mesh = await startHttpMesh(t, { profile: 'envoy', ...rest });
  const waiting = [];
  const backend = await startHttpBackend(t, 'blue', (req, res) => waiting.push({ req, res }));
  await mesh.controlPlane.push([
    listener('orders', { connectionManager: manager }),
    routes('orders', [route('orders', { action, ...fields })], { virtualHost }),
    cluster('orders', clusterFields),
    endpoints('orders', backends?.(backend) ?? [backend]),
    ...more,
  ]);
  const held = async (count = 1) => {
    await until(() => waiting.length >= count, `request ${count} to arrive`);
    return waiting[count - 1];
  };
  return { ...mesh, backend, held, send: init => mesh.fetch(URL, init) };
}

/** Answers with each of `answers` in turn, and then as usual. One is a status, `[status, headers]` or a handler. */
function script(backend, ...answers) {
  backend.requests.length = 0;
  backend.handler = (req, res, echo) => {
    const answer = answers.shift();
    if (answer === undefined) return echo();
    if (typeof answer === 'function') return answer(req, res);
    req.resume().on('end', () => res.writeHead(...[answer].flat()).end());
  };
}

/** A promise's `state`, and its `value` or the cause of its rejection. */
function track(promise) {
  const tracked = { state: 'pending' };
  tracked.done = promise.then(
    value => Object.assign(tracked, { state: 'resolved', value }).value,
    error => Object.assign(tracked, { state: 'rejected', value: causeOf(error) }).value,
  );
  return tracked;
}

function causeOf(error) {
  return error instanceof TypeError && error.cause ? error.cause : error;
}

/** Lets everything run that waits on no socket and no timer. */
const settle = () => new Promise(resolve => setImmediate(resolve));

module.exports = { URL, script, settle, startOrders, track };
