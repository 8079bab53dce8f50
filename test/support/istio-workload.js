'use strict';

// A workload with an IstioClient, and the least of a sidecar's resources that names the agent's secrets.
const { once } = require('node:events');
const http = require('node:http');
const https = require('node:https');
const { serve } = require('xds-mesh');
const { MeshDispatcher } = require('xds-mesh/http');
const { IstioClient } = require('xds-mesh/istio');
const { ManualClock, service } = require('xds-mesh/testing');
const { createPod, spiffeId, startIstiod } = require('./istiod');
const { inboundListener, manager, named, originalDst } = require('./sidecar');

/** Names a secret as istiod does: at the agent, unless it is one of Kubernetes's. */
function secret(name) {
  const grpc_services = [{ envoy_grpc: { cluster_name: 'sds-grpc' } }];
  const agent = { api_config_source: { api_type: 'GRPC', grpc_services } };
  const sds_config = name.startsWith('kubernetes://') ? { ads: {} } : agent;
  return { name, sds_config: { ...sds_config, initial_fetch_timeout: '0s' } };
}

function transportSocket(side, { own = 'default', roots = 'ROOTCA', match, ...fields }) {
  return named('tls', `transport_sockets.tls.v3.${side}TlsContext`, {
    common_tls_context: {
      tls_certificate_sds_secret_configs: own ? [secret(own)] : [],
      combined_validation_context: {
        default_validation_context: { match_subject_alt_names: match ? [match] : [] },
        validation_context_sds_secret_config: secret(roots),
      },
    },
    ...fields,
  });
}

/** It requires mutual TLS on every port. */
const strictInbound = () =>
  inboundListener('virtualInbound', 15006, {
    listener_filters: [originalDst()],
    filter_chains: [
      {
        transport_socket: transportSocket('Downstream', {
          require_client_certificate: true,
          match: { prefix: 'spiffe://cluster.local/' },
        }),
        filters: [manager()],
      },
    ],
  });

/** The target `name`, which is called over TLS. `tls` may name other secrets as `own` and `roots`. */
function secured(name, backend, tls = { match: { exact: spiffeId(name) } }) {
  const cluster = { transport_socket: transportSocket('Upstream', tls) };
  return service(name, [backend.address], { cluster });
}

/** An HTTPS server that answers with its caller's name, and takes each request on a new connection. */
async function startPeer(t, options) {
  const callers = [];
  const server = https.createServer({ requestCert: true, ...options }, (request, response) => {
    callers.push(request.socket.getPeerCertificate());
    response.setHeader('connection', 'close').end(callers.at(-1).subjectaltname ?? 'nobody');
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => server.close().closeAllConnections());
  return { address: `127.0.0.1:${server.address().port}`, callers };
}

/** Calls a port of loopback over TLS, and gives the status, or "closed". */
function visit(port, tls) {
  const options = { host: '127.0.0.1', port, agent: false, checkServerIdentity() {}, ...tls };
  return new Promise(resolve => {
    https
      .get(options, response => resolve(response.resume().statusCode))
      .on('error', () => resolve('closed'));
  });
}

/** Starts an istiod that knows `cart`, and a client that has yet to be used. */
async function startWorkload(t, { manualClock, pod: podOptions, client: options } = {}) {
  const istiod = await startIstiod(t);
  const pod = createPod(t, istiod, podOptions);
  const clock = manualClock ? new ManualClock() : undefined;
  const warnings = [];
  const logger = { warn: message => warnings.push(message) };
  const client = new IstioClient({ env: pod.env, logger, clock, ...options });
  t.teardown(() => client.close());
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => dispatcher.destroy());

  /** Node's TLS options for another workload of the mesh. */
  const tlsOf = (account, authority = istiod.authority) => ({
    ...authority.issue({ uri: [spiffeId(account)] }),
    ca: istiod.roots,
  });
  const cart = await startPeer(t, tlsOf('cart'));
  await istiod.controlPlane.push(strictInbound(), secured('cart', cart));

  /** Gives a target's answer, or else why there is none. */
  async function call(target = 'cart') {
    try {
      const response = await fetch(`http://${target}/`, { dispatcher });
      return `${response.status} ${await response.text()}`;
    } catch (error) {
      return (error.cause ?? error).message;
    }
  }

  async function listen() {
    const server = http.createServer((_, response) => response.end());
    const served = await serve(client, server, { host: '127.0.0.1', port: 0 });
    t.teardown(() => served.close({ graceMs: 0 }));
    return served;
  }
  const identity = () => client.dump().istio.identity;
  return { istiod, pod, client, clock, warnings, cart, tlsOf, call, listen, identity };
}

module.exports = { secured, startPeer, startWorkload, strictInbound, visit };
