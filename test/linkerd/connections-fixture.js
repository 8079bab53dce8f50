'use strict';

const { once } = require('node:events');
const { connect } = require('xds-mesh');
const L = require('../support/linkerd');
const { stubDns } = require('../support/outbound');
const { startClient } = require('./client-fixture');

const REDIS = 'redis.shop.svc.cluster.local:6379';

/** A TCP server that speaks first, with its name, and then echoes. */
const greeting = name => socket => {
  socket.write(name);
  socket.pipe(socket);
};

/** A client whose cluster is on loopback, and whose DNS is `records`. `lookups` has what was asked. */
async function startDialling(t, { variables, ...options } = {}) {
  const networks = { DESTINATION_PROFILE_NETWORKS: '127.0.0.0/8' };
  const started = await startClient(t, { variables: { ...networks, ...variables }, ...options });
  const { linkerd, client } = started;
  const records = {};
  const lookups = stubDns(t, records);

  function dial(target) {
    const socket = connect(target, { client });
    t.teardown(() => void socket.destroy());
    return socket;
  }

  /** The first bytes of a new connection, after it has sent `request`. It rejects on an error. */
  async function hear(target, request) {
    const socket = dial(target);
    if (request) socket.write(request);
    const [bytes] = await once(socket, 'data');
    socket.destroy();
    return String(bytes);
  }

  const startTcp = (name, more) =>
    linkerd.startBackend(name, { mode: 'opaque', tcp: greeting(name), ...more });

  /** A Service with an opaque port and one pod. */
  async function addOpaque(path, name) {
    const pod = await startTcp(name);
    linkerd.setEndpoints(path, [pod]);
    linkerd.outbound.set(path, L.opaquePolicy({ backends: L.backends(path) }));
    return pod;
  }

  const failure = (target, request) => hear(target, request).catch(error => error);
  return { ...started, records, lookups, dial, hear, failure, startTcp, addOpaque };
}

module.exports = { REDIS, greeting, startDialling };
