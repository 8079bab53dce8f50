'use strict';

const http2 = require('node:http2');
const { createAuthority } = require('../support/certificates');
const { listen } = require('../health/support');

const ca = createAuthority();
const typed = (type, fields) => ({
  '@type': `type.googleapis.com/envoy.extensions.${type}`,
  ...fields,
});
const inline = text => ({ inline_string: text });

/** A cluster's `transport_socket`. `trust` is added to a validation context that trusts `ca`. */
function upstreamTls({ trust, alpn, ...fields } = {}) {
  const validation_context = { trusted_ca: inline(ca.cert), ...trust };
  const common_tls_context = { validation_context, alpn_protocols: alpn };
  return {
    name: 'tls',
    typed_config: typed('transport_sockets.tls.v3.UpstreamTlsContext', {
      common_tls_context,
      ...fields,
    }),
  };
}

/**
 * A TLS server that answers gRPC calls with "ok", health checks with SERVING, and any other request
 * with 200. `seen` has what each of them came with.
 */
async function startTlsServer(t, leaf, options) {
  const seen = [];
  const settings = { ...ca.issue(leaf), allowHTTP1: true, ...options };
  const server = http2.createSecureServer(settings, (req, res) => {
    const { servername, alpnProtocol } = req.socket;
    const { url, httpVersion: version, headers } = req;
    seen.push({ sni: servername || '', alpn: alpnProtocol, url, version, headers });
    req.resume();
    if (headers['content-type'] !== 'application/grpc') return res.end();
    const message = url.includes('Health') ? [8, 1] : Buffer.from('ok');
    res.setHeader('content-type', 'application/grpc');
    res.addTrailers({ 'grpc-status': '0' });
    res.end(Buffer.from([0, 0, 0, 0, 2, ...message]));
  });
  return { ...(await listen(t, server)), server, seen };
}

/** The `endpoints` option of `service`, for one endpoint that has more `fields` than an address. */
function listing({ port }, fields) {
  const address = { socket_address: { address: '127.0.0.1', port_value: port } };
  const lb_endpoints = [{ endpoint: { address, ...fields } }];
  return { endpoints: [{ locality: {}, load_balancing_weight: 1, lb_endpoints }] };
}

module.exports = { ca, inline, listing, startTlsServer, typed, upstreamTls };
