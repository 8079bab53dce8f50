'use strict';

const { randomInt } = require('node:crypto');
const { GoTool } = require('../test/interop/support/go');
const { until } = require('./wait');

const NODE_ID = 'soak';

/** go-control-plane, which can be killed and started again on its port. */
class ControlPlane {
  #ledger;
  #tool;
  #port;
  #version = 0;
  /** The newest version that each client has answered, by outcome and type. */
  #replies = new Map();

  constructor(ledger) {
    this.#ledger = ledger;
  }

  /** Its port is below the ephemeral range, so that nothing is given it while the server is dead. */
  async start() {
    for (let attempts = 1; ; attempts++) {
      this.#spawn(this.#port ?? randomInt(20_000, 30_000));
      try {
        this.#port = await this.#tool.send('port');
        return;
      } catch (error) {
        if (this.#port || attempts === 5) throw error;
      }
    }
  }

  bootstrap(client, apiType) {
    const server_uri = `127.0.0.1:${this.#port}`;
    return {
      xds_servers: [{ server_uri, channel_creds: [{ type: 'insecure' }], api_type: apiType }],
      node: { id: NODE_ID, cluster: client },
    };
  }

  /** Replaces the whole configuration, and resolves with its version. */
  async serve(resources) {
    const version = ++this.#version;
    await this.#tool.send('snapshot', { version: String(version), resources });
    return version;
  }

  /** `outcome` is ACK or NACK, and `type` the last word of a type URL. */
  replied(client, outcome, type, version) {
    const key = `${client} ${outcome} ${type}`;
    return until(() => this.#replies.get(key) >= version, `${key} ${version}`);
  }

  decodeLoad(bytes) {
    return this.#tool.send('decodeLoad', bytes);
  }

  signal(name) {
    this.#tool?.signal(name);
  }

  async kill() {
    await this.#tool.kill();
    this.#ledger.breakStreams();
  }

  #spawn(port) {
    const versions = new Map();
    const clients = new Map();
    const flags = [`-node=${NODE_ID}`, `-port=${port}`, '-load-interval=1s'];
    this.#tool = new GoTool('control-plane', flags)
      .on('load', report => this.#ledger.read(report))
      .on('response', ({ variant, stream, nonce, version }) => {
        versions.set(`${variant} ${stream} ${nonce}`, Number(version));
      })
      .on('request', ({ variant, stream, nonce, client, typeUrl, error }) => {
        if (client) clients.set(`${variant} ${stream}`, client);
        const version = versions.get(`${variant} ${stream} ${nonce}`);
        const outcome = error === null ? 'ACK' : 'NACK';
        const key = `${clients.get(`${variant} ${stream}`)} ${outcome} ${typeUrl.split('.').pop()}`;
        if (version) this.#replies.set(key, version);
      });
  }
}

module.exports = { ControlPlane };
