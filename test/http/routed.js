'use strict';

const { request } = require('undici');
const { cluster, endpoints, routes } = require('xds-mesh/testing');
const { accept, listenerWith } = require('../routing/filter-configs');
const { startHttpBackend, startHttpMesh } = require('../support/http');

/**
 * The host `orders`, with these routes over the clusters `blue` and `green`, which have one backend
 * each, and `both`. Of the options, `config` goes to the route configuration, `filters` to the
 * Listener, `policy` to the cluster `both`, and the rest to `startHttpMesh`.
 *
 * `send(path, options)` follows no redirect, and gives `{ status, headers, text, seen }`, where
 * `seen` is what the backend received.
 */
async function startRouted(t, list, { config, filters = [], policy, listener, ...options } = {}) {
  const mesh = await startHttpMesh(t, { profile: 'envoy', ...options });
  const blue = await startHttpBackend(t, 'blue');
  const green = await startHttpBackend(t, 'green');
  await accept(
    mesh.controlPlane,
    listener ?? listenerWith(...filters),
    routes('orders', list, config),
    cluster('blue'),
    cluster('green'),
    cluster('both', policy),
    endpoints('blue', [blue]),
    endpoints('green', [green]),
    endpoints('both', [blue, green]),
  );
  const send = async (path, init) => {
    const response = await request('http://orders', { dispatcher: mesh.dispatcher, path, ...init });
    const { statusCode: status, headers } = response;
    const text = await response.body.text();
    const seen = headers['content-type'] === 'application/json' ? JSON.parse(text) : undefined;
    return { status, headers, text, seen };
  };
  const who = async (path, init) => (await send(path, init)).headers['x-backend'];
  return { ...mesh, blue, green, send, who };
}

/** An entry of `request_headers_to_add` or `response_headers_to_add`. */
const add = (key, value, append_action, more) => ({
  header: { key, value },
  append_action,
  ...more,
});

module.exports = { add, startRouted };
