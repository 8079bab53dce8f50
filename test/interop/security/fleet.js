'use strict';

// A client and a server of grpc-go and of xds-mesh, on one go-control-plane.
const { once } = require('node:events');
const net = require('node:net');
const grpc = require('@grpc/grpc-js');
const mesh = require('xds-mesh');
const { service } = require('xds-mesh/testing');
const { DEFAULT_PATH } = require('../../support/backend');
const { PATIENCE_MS, createCaller, until } = require('../../support/caller');
const { scratch } = require('../../support/scratch');
const { startGoControlPlane } = require('../support/control-plane');
const { GoTool } = require('../support/go');
const { createIdentities } = require('./identities');
const shapes = require('./shapes');

const AUTHORITY = 'orders.shop.test';
/** The methods that the tables call. */
const PATHS = [DEFAULT_PATH, '/shop.Orders/Get', '/shop.Orders/Delete', '/shop.Admin/Reset'];
let lastId = 0;

function certificateProviders(file, { roots, identities }) {
  const watcher = config => ({ plugin_name: 'file_watcher', config });
  const providers = { [shapes.ROOTS]: watcher({ ca_certificate_file: file('roots.pem', roots) }) };
  for (const [name, { cert, key }] of Object.entries(identities)) {
    providers[name] = watcher({
      certificate_file: file(`${name}.pem`, cert),
      private_key_file: file(`${name}.key`, key),
    });
  }
  return providers;
}

function grpcGo(t, bootstrap) {
  const env = { GRPC_XDS_BOOTSTRAP: '', GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(bootstrap) };
  const [client, servers] = [new GoTool('client', [], env), new GoTool('server', [], env)];
  t.teardown(() => Promise.all([client.close(), servers.close()]));
  const modes = new Map();
  servers.on('mode', ({ port, mode }) => modes.set(port, mode));
  return {
    side: 'go',
    async serve(t) {
      const port = await servers.send('start', 'go');
      t.teardown(() => servers.send('stop', port).then(() => modes.delete(port)));
      return { port, isServing: () => modes.get(port) === 'SERVING' };
    },
    async dial(t, target) {
      await client.send('dial', { target, xdsCredentials: true, authority: AUTHORITY });
      t.teardown(() => client.send('close', { target }));
      return async call => {
        const batch = `batch ${++lastId}`;
        const done = once(client, batch);
        await client.send('calls', { target, batch, concurrency: 1, calls: [call] });
        return (await done)[0].outcomes[0];
      };
    },
  };
}

/** A Listener is named for its port, so the port is chosen before the server binds it. */
async function freePort() {
  const probe = net.createServer();
  await once(probe.listen(0, '127.0.0.1'), 'listening');
  const { port } = probe.address();
  await once(probe.close(), 'close');
  return port;
}

function xdsMesh(t, bootstrap, warnings) {
  const client = new mesh.XdsClient({ bootstrap, logger: { warn: text => warnings.push(text) } });
  t.teardown(() => client.close());
  mesh.register({ client });
  const asIs = bytes => bytes;
  return {
    side: 'ours',
    async serve(t) {
      const server = new mesh.XdsServer();
      t.teardown(() => server.forceShutdown());
      const answer = (_call, reply) => reply(null, Buffer.alloc(0));
      for (const path of PATHS) server.register(path, answer, asIs, asIs, 'unary');
      const credentials = new mesh.XdsServerCredentials(grpc.ServerCredentials.createInsecure());
      const port = await freePort();
      let bound;
      server.bindAsync(`127.0.0.1:${port}`, credentials, error => (bound = { error }));
      const isServing = () => {
        if (bound?.error) throw bound.error;
        return bound !== undefined;
      };
      return { port, isServing };
    },
    dial(t, target) {
      const caller = createCaller(t, target, {
        credentials: new mesh.XdsChannelCredentials(grpc.credentials.createInsecure()),
        channelOptions: { 'grpc.default_authority': AUTHORITY },
      });
      return call => caller.call(call);
    },
  };
}

/** `apiType` is the variant of ADS that xds-mesh uses. */
async function startSecureFleet(t, { apiType } = {}) {
  const file = scratch(t);
  const socket = file('sds.sock');
  const controlPlane = await startGoControlPlane(t, { socket });
  const certificates = createIdentities();
  const providers = certificateProviders(file, certificates);
  const bootstrapOf = (name, variant) => {
    const bootstrap = controlPlane.bootstrap(variant);
    bootstrap.node.cluster = name;
    bootstrap.xds_servers[0].server_features.push('trusted_xds_server');
    return {
      ...bootstrap,
      certificate_providers: providers,
      server_listener_resource_name_template: shapes.LISTENER_TEMPLATE,
    };
  };
  const warnings = [];
  const stacks = [grpcGo(t, bootstrapOf('go')), xdsMesh(t, bootstrapOf('ours', apiType), warnings)];

  /**
   * Starts a server of each stack, configured by `configure(port)`: `tls`, and the options of
   * `serverResources()`. `callers` maps a name to the TLS of its cluster. A `tls` of null is
   * plaintext. With `sds`, a config source, xds-mesh gets its certificates from there.
   */
  async function deploy(t, configure, callers, sds) {
    const socketOf = (shape, tls, { side }) =>
      tls ? shape({ ...tls, sds: side === 'ours' ? sds : undefined }) : undefined;
    const resources = [];
    const servers = [];
    const pairs = [];
    const secrets = sds ? shapes.secrets(certificates) : [];
    // A server may be given the port of an earlier one, and must not get that one's Listener.
    await controlPlane.setSnapshot(secrets);
    for (const server of stacks) {
      const { port, isServing } = await server.serve(t);
      servers.push({ side: server.side, isServing });
      const { tls = { identity: 'orders' }, ...options } = configure(port);
      resources.push(
        shapes.serverResources(port, socketOf(shapes.downstreamTls, tls, server), options),
      );
      for (const client of stacks) {
        const targets = {};
        for (const [caller, upstream] of Object.entries(callers)) {
          const name = `service-${++lastId}`;
          const cluster = { transport_socket: socketOf(shapes.upstreamTls, upstream, client) };
          const routes = { virtualHost: { domains: ['*'] } };
          resources.push(service(name, [`127.0.0.1:${port}`], { cluster, routes }));
          targets[caller] = `xds:///${name}`;
        }
        pairs.push({ client, server, targets, channels: {} });
      }
    }
    await controlPlane.setSnapshot([resources, secrets]);
    for (const { side, isServing } of servers) {
      await until(isServing, `the server (${side})`).catch(error => {
        throw new Error(`${error.message}: ${controlPlane.nacks.at(-1)?.error}`);
      });
    }

    /** Makes the call from each client to each server. */
    const call = (caller, { path = DEFAULT_PATH, metadata = {} } = {}) => {
      const lists = Object.entries(metadata).map(([key, values]) => [key, [values].flat()]);
      const spec = { path, metadata: Object.fromEntries(lists), timeoutMs: PATIENCE_MS };
      const outcomes = pairs.map(async ({ client, server, targets, channels }) => {
        channels[caller] ??= await client.dial(t, targets[caller]);
        const { code, details } = await channels[caller](spec);
        const pair = `${client.side} to ${server.side}`;
        return { pair, client, server, result: grpc.status[code], details };
      });
      return Promise.all(outcomes);
    };
    return { call };
  }

  /** Starts a server of each stack. The result changes their Listeners, and gives each NACK. */
  async function startReview(t) {
    const servers = await Promise.all(stacks.map(stack => stack.serve(t)));
    return async change => {
      const listeners = servers.flatMap(({ port }) =>
        shapes.serverResources(port, shapes.downstreamTls({ identity: 'orders' }), {}),
      );
      listeners.forEach(change);
      const version = await controlPlane.setSnapshot(listeners);
      const answers = request => response =>
        response.version === version &&
        response.stream === request.stream &&
        response.nonce === request.nonce;
      const errors = {};
      for (const { side } of stacks) {
        const isReply = request =>
          request.client === side && controlPlane.responses.some(answers(request));
        errors[side] = (await until(() => controlPlane.requests.find(isReply), side)).error;
      }
      return errors;
    };
  }

  return { controlPlane, socket, warnings, deploy, startReview };
}

module.exports = { AUTHORITY, startSecureFleet };
