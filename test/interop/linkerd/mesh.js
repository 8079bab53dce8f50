'use strict';

const http = require('node:http');
const { text } = require('node:stream/consumers');
const grpc = require('@grpc/grpc-js');
const { MeshDispatcher } = require('xds-mesh/http');
const { LinkerdClient, getCallerIdentity, register, serve } = require('xds-mesh/linkerd');
const { DEFAULT_PATH } = require('../../support/backend');
const { createCaller, until } = require('../../support/caller');
const L = require('../../support/linkerd');
const { scratch } = require('../../support/scratch');
const { GoTool } = require('../support/go');

/** The builders' objects in protobuf's JSON, which differs only in durations and bytes. */
function toProtoJson(value) {
  if (Buffer.isBuffer(value)) return value.toString('base64');
  if (Array.isArray(value)) return value.map(toProtoJson);
  if (typeof value !== 'object') return value;
  if ('nanos' in value) return `${value.seconds + value.nanos / 1e9}s`;
  return Object.fromEntries(Object.entries(value).map(([key, v]) => [key, toProtoJson(v)]));
}

/** Servers that answer with the identity of whoever called, and then the request's body. */
const APPLICATIONS = {
  http: () =>
    http.createServer(async (request, response) => {
      response.end(`${getCallerIdentity(request)}${await text(request)}`);
    }),
  grpc() {
    const server = new grpc.Server();
    const answer = (call, reply) => reply(null, `${getCallerIdentity(call)}${call.request}`);
    server.register(DEFAULT_PATH, answer, Buffer.from, Buffer.from, 'unary');
    return server;
  },
};

/** Starts the Go side. `seen` collects its events by name. */
async function startGoMesh(t) {
  const go = new GoTool('mesh', [], {}, 'linkerd');
  t.teardown(() => go.close());
  const seen = { request: [], call: [], connection: [], refusal: [], tap: [], 'tap-end': [] };
  for (const name of Object.keys(seen)) go.on(name, event => seen[name].push(event));
  const { ports, trustAnchors } = await go.send('controllers', L.CONTROLLER_NAMES);
  const file = scratch(t);
  const set = (topic, key, message) =>
    go.send('set', { topic, key: String(key), message: toProtoJson(message) });
  const tap = (port, identity, request, as = L.TAP_IDENTITY) =>
    go.send('tap', { port, identity, as, request });

  /** A pod's variables. `more` adds others, named without their prefix. */
  function envOf(account, { token = `token of ${L.identityOf(account)}`, ...more } = {}) {
    const identity = L.identityOf(account);
    const variables = {
      DESTINATION_CONTEXT: JSON.stringify({ ns: 'shop', nodeName: 'node-1', pod: `${account}-1` }),
      POLICY_WORKLOAD: JSON.stringify({ ns: 'shop', pod: `${account}-1` }),
      IDENTITY_TRUST_ANCHORS: trustAnchors,
      IDENTITY_LOCAL_NAME: identity,
      IDENTITY_TOKEN_FILE: file(account, token),
      INBOUND_LISTEN_ADDR: '127.0.0.1:0',
      INBOUND_DEFAULT_POLICY: 'deny',
      CONTROL_LISTEN_ADDR: '127.0.0.1:0',
      TAP_SVC_NAME: L.TAP_IDENTITY,
      ...more,
    };
    for (const [controller, name] of Object.entries(L.CONTROLLER_NAMES)) {
      variables[`${controller.toUpperCase()}_SVC_ADDR`] = `127.0.0.1:${ports[controller]}`;
      variables[`${controller.toUpperCase()}_SVC_NAME`] = name;
    }
    const entries = Object.entries(variables).map(([name, v]) => [`LINKERD2_PROXY_${name}`, v]);
    return Object.fromEntries(entries);
  }

  /** A Node pod, set up by variables alone. */
  async function startPod(account, settings) {
    const identity = L.identityOf(account);
    const client = new LinkerdClient({ env: envOf(account, settings), logger: { warn() {} } });
    const dispatcher = new MeshDispatcher({ client });
    t.teardown(() => Promise.all([dispatcher.destroy(), client.close()]));
    return {
      client,
      identity,
      channel(target) {
        register({ client });
        return createCaller(t, `linkerd:///${target}`);
      },
      async get(url) {
        const response = await fetch(url, { dispatcher });
        return { status: response.status, body: await response.text() };
      },
      async serve(kind, policy) {
        const options = { port: 0, host: '127.0.0.1', allowLoopback: false };
        const served = await serve(client, APPLICATIONS[kind](), options);
        t.teardown(() => served.close({ graceMs: 0 }));
        await set('inbound', served.port, policy);
        await served.ready();
        return { identity, port: served.port, inboundPort: served.inboundPort };
      },
      async tap(request, as) {
        const address = await until(() => client.dump().linkerd.tap.address);
        await tap(Number(address.split(':')[1]), identity, request, as);
      },
    };
  }

  return {
    seen,
    set,
    tap,
    envOf,
    startPod,
    call: args => go.send('call', { authority: 'orders.shop', path: DEFAULT_PATH, ...args }),
    async startBackend(name, identity = L.identityOf('orders')) {
      return { identity, ...(await go.send('backend', { name, identity })) };
    },
    /** Meshes a TCP server that listens on loopback. */
    async addSidecar(port, identity = L.identityOf('redis')) {
      return { identity, ...(await go.send('sidecar', { port, identity })) };
    },
    /** A Service with its default profile, and by default its default policy. */
    async addService(path, pods, policy = L.outboundPolicy(path)) {
      await set('profiles', path, L.profile({ fullyQualifiedName: path.split(':')[0] }));
      await set('outbound', path, policy);
      await set('destination', path, L.add(pods));
    },
  };
}

module.exports = { startGoMesh };
