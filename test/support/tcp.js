'use strict';

const { once } = require('node:events');
const net = require('node:net');
const tls = require('node:tls');
const { connect } = require('xds-mesh');
const { createAuthority } = require('./certificates');
const { edsCluster } = require('./clusters');
const { serve, typed } = require('./http-upstream');
const { startMesh } = require('./mesh');

const SERVER_NAME = 'spiffe://shop/db';
const CLIENT_NAME = 'spiffe://shop/web';
const ca = createAuthority();

/** A Listener whose one filter chain is a TCP proxy, by default to the cluster of its own name. */
function tcpListener(name, fields = {}) {
  const to = fields.weighted_clusters ? {} : { cluster: name };
  const proxy = { stat_prefix: name, ...to, ...fields };
  const typed_config = typed('extensions.filters.network.tcp_proxy.v3.TcpProxy', proxy);
  const filter_chains = [{ filters: [{ name: 'tcp', typed_config }] }];
  return typed('config.listener.v3.Listener', { name, filter_chains });
}

/** A TCP proxy, its cluster and its endpoints. `proxy` and `cluster` have more of their fields. */
function tcpService(name, backends, { proxy, cluster } = {}) {
  return [tcpListener(name, proxy), ...edsCluster(name, backends, cluster)];
}

/** A cluster's fields for mutual TLS to `name`. */
function mutualTls({ name = SERVER_NAME, alpn } = {}) {
  const { cert, key } = ca.issue({ uri: [CLIENT_NAME] });
  const inline = text => ({ inline_string: text });
  const common_tls_context = {
    tls_certificates: [{ certificate_chain: inline(cert), private_key: inline(key) }],
    validation_context: { trusted_ca: inline(ca.cert), match_subject_alt_names: [{ exact: name }] },
    alpn_protocols: alpn,
  };
  const type = 'extensions.transport_sockets.tls.v3.UpstreamTlsContext';
  return { transport_socket: { name: 'tls', typed_config: typed(type, { common_tls_context }) } };
}

/** The options of a TLS server that `mutualTls` accepts, and that accepts it. */
const serverTls = () => ({ ...ca.issue({ uri: [SERVER_NAME] }), ca: ca.cert, requestCert: true });

/**
 * A server that allows half-open connections, with TLS if there are `tlsOptions`. It has what
 * `serve` gives. `onSocket` is also given the TCP socket, which alone can be reset.
 */
async function startTcpBackend(t, onSocket, tlsOptions = undefined) {
  const accept = socket =>
    onSocket(
      socket.on('error', () => {}),
      socket._parent ?? socket,
    );
  const { createServer } = tlsOptions ? tls : net;
  return serve(t, createServer({ allowHalfOpen: true, ...tlsOptions }, accept));
}

/** Servers that greet with their names, and then echo. */
const startGreeters = (t, ...names) =>
  Promise.all(names.map(name => startTcpBackend(t, socket => socket.pipe(socket).write(name))));

/** The error with which a socket closes, if any. */
function errorOf(socket) {
  socket.on('error', () => {});
  if (socket.closed) return Promise.resolve(socket.errored);
  return new Promise(resolve => socket.resume().on('close', () => resolve(socket.errored)));
}

/**
 * `startMesh`, whose options it takes, with `push` and these, which all dial `db` by default:
 * - `open(options)`: a socket, which is destroyed when the test ends.
 * - `greeted()`: an open socket and its `greeting`.
 * - `whoAnswers()`: the greeting, or else the code of the error's cause. `tally(n)` counts them.
 */
async function startTcpMesh(t, options) {
  const mesh = await startMesh(t, options);
  const open = ({ target = 'db', ...rest } = {}) => {
    const socket = connect(target, { client: mesh.xds, ...rest });
    t.teardown(() => socket.destroy());
    return socket;
  };
  const greeted = async target => {
    const socket = open({ target }).on('error', () => {});
    const [greeting] = await once(socket, 'data');
    return Object.assign(socket, { greeting: String(greeting) });
  };
  const whoAnswers = target =>
    greeted(target).then(
      socket => socket.destroy().greeting,
      error => error.cause.code,
    );
  const tally = async count => {
    const counts = {};
    for (let i = 0; i < count; i++) {
      const name = await whoAnswers();
      counts[name] = (counts[name] ?? 0) + 1;
    }
    return counts;
  };
  const push = (...resources) => mesh.controlPlane.push(...resources);
  return { ...mesh, open, greeted, whoAnswers, tally, push };
}

module.exports = {
  CLIENT_NAME,
  ca,
  errorOf,
  mutualTls,
  serverTls,
  startGreeters,
  startTcpBackend,
  startTcpMesh,
  tcpListener,
  tcpService,
};
