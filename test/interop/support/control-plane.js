'use strict';

const { until } = require('../../support/caller');
const { GoTool } = require('./go');

const NODE_ID = 'interop';

/** go-control-plane's snapshot cache and server, in a process of its own. */
class GoControlPlane {
  /** What the running process has received and sent, in order; go/traffic.go has the fields. */
  requests = [];
  responses = [];
  /** Every LoadStatsRequest, in proto-JSON. */
  loadReports = [];
  /** The path of each gRPC stream, and `{ path, status }` for each REST poll. */
  methods = [];
  polls = [];
  port = 0;
  /** A new one at each start. */
  restPort = 0;
  #flags;
  #tool;
  #version = 0;

  constructor({ ads = false, heartbeatMs = 0, deltaTtls = false, socket = '' } = {}) {
    this.#flags = [
      `-node=${NODE_ID}`,
      `-ads=${ads}`,
      `-heartbeat=${heartbeatMs}ms`,
      `-delta-ttls=${deltaTtls}`,
      `-socket=${socket}`,
    ];
  }

  /** Starts with no snapshot, on the same port as before if it has run already. */
  async start() {
    const requests = (this.requests = []);
    const responses = (this.responses = []);
    this.#tool = new GoTool('control-plane', [...this.#flags, `-port=${this.port}`])
      .on('load', ({ request }) => this.loadReports.push(request))
      .on('method', ({ path }) => this.methods.push(path))
      .on('poll', poll => this.polls.push(poll))
      .on('request', request => requests.push(request))
      .on('response', response => responses.push(response));
    this.port = await this.#tool.send('port');
    this.restPort = await this.#tool.send('restPort');
  }

  /** `apiType` is `GRPC` or `DELTA_GRPC`. */
  bootstrap(apiType = 'GRPC') {
    const server = {
      server_uri: `127.0.0.1:${this.port}`,
      channel_creds: [{ type: 'insecure' }],
      server_features: ['xds_v3'],
      api_type: apiType,
    };
    return { xds_servers: [server], node: { id: NODE_ID } };
  }

  /**
   * Replaces the whole configuration, and resolves with its version. `resources` is a nested list
   * of proto-JSON resources, as the builders of xds-mesh/testing make them.
   */
  async setSnapshot(resources, { version = `v${++this.#version}` } = {}) {
    await this.#tool.send('snapshot', { version, resources: resources.flat(Infinity) });
    return version;
  }

  /** A DiscoveryResponse in proto-JSON, as Go's protobuf library encodes it. */
  async encode(response) {
    return Buffer.from(await this.#tool.send('encode', response), 'base64');
  }

  get nacks() {
    return this.requests.filter(request => request.error !== null);
  }

  /** Resolves with the request that ACKs or NACKs the first response of this type and version. */
  replyTo({ typeUrl }, version) {
    const reply = () => {
      const sent = this.responses.find(r => r.typeUrl === typeUrl && r.version === version);
      return sent && this.requests.find(r => r.stream === sent.stream && r.nonce === sent.nonce);
    };
    return until(reply, `a reply to ${version} of ${typeUrl}`);
  }

  /** `SIGSTOP` freezes it, and `SIGCONT` lets it go on. */
  signal(name) {
    this.#tool.signal(name);
  }

  kill() {
    return this.#tool.kill();
  }

  close() {
    return this.#tool?.close();
  }
}

/** Options: `ads`, `heartbeatMs`, `deltaTtls`, and `socket`, the path of a Unix socket. */
async function startGoControlPlane(t, options) {
  const controlPlane = new GoControlPlane(options);
  t.teardown(() => controlPlane.close());
  await controlPlane.start();
  return controlPlane;
}

module.exports = { NODE_ID, startGoControlPlane };
