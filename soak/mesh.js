'use strict';

const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { GoTool } = require('../test/interop/support/go');
const { Client } = require('./client');
const { ControlPlane } = require('./control-plane');
const { Identity, spiffe } = require('./identity');
const { Ledger } = require('./ledger');
const { resourcesOf } = require('./resources');

const VARIANTS = { SotW: 'GRPC', Delta: 'DELTA_GRPC' };
const PROTOCOLS = ['grpc', 'http1', 'http2'];
const POOL_SIZE = 2;

const nameOf = resource => `${resource['@type']} ${resource.name ?? resource.cluster_name}`;

/** Every process of a soak, and the configuration that they should be following. */
class Mesh {
  ledger = new Ledger();
  controlPlane = new ControlPlane(this.ledger);
  clients = [];
  services = [];
  /** The cluster of every backend that there has been. */
  clusterOf = new Map();
  #directory = fs.mkdtempSync(path.join(os.tmpdir(), 'xds-mesh-soak-'));
  #identity = new Identity(this.#directory);
  #fleet;
  #backends = new Set();
  #pools = new Set();
  #lastId = 0;

  /** `rate` is calls a second in all, and `complain` hears of each bad call. */
  async start(rate, complain) {
    this.#fleet = new GoTool('fleet');
    await this.controlPlane.start();
    await this.rotate();
    for (const protocol of PROTOCOLS) {
      const [main, canary] = [await this.addPool(protocol), await this.addPool(protocol)];
      this.services.push({ protocol, main, canary });
    }
    await this.publish();
    this.clients = Object.entries(VARIANTS).map(([name, apiType], _, { length }) => {
      const bootstrap = this.controlPlane.bootstrap(name, apiType);
      bootstrap.certificate_providers = this.#identity.providers;
      return new Client({ name, bootstrap, rate: rate / length })
        .on('report', report => this.ledger.wrote(report))
        .on('failed', ({ text }) => complain('failed', text))
        .on('wrong', ({ text }) => complain('wrong', text));
    });
    for (const service of this.services) await this.announce(service);
    await this.each(client => client.send('start'));
    await this.each(client => client.send('moved'));
  }

  each(act) {
    return Promise.all(this.clients.map(act));
  }

  /** It knows only the newest authority, so a client with stale certificates cannot use it. */
  async addBackend({ name: cluster, protocol }, identity = protocol) {
    const name = `backend-${++this.#lastId}`;
    const { authority } = this.#identity;
    const pair = authority.issue({ uri: [spiffe(identity)] });
    const port = await this.#fleet.send('start', {
      name,
      protocol,
      roots: authority.cert,
      ...pair,
    });
    const backend = { name, address: `127.0.0.1:${port}`, authority };
    this.#backends.add(backend);
    this.clusterOf.set(name, cluster);
    return backend;
  }

  async addPool(protocol, policy = 'ROUND_ROBIN') {
    const pool = { name: `${protocol}-${++this.#lastId}`, protocol, policy, backends: [] };
    while (pool.backends.length < POOL_SIZE) pool.backends.push(await this.addBackend(pool));
    this.#pools.add(pool);
    return pool;
  }

  /** Starts a new authority, and drops those that no backend has its certificate from. */
  async rotate() {
    const authority = this.#identity.nextAuthority();
    await this.#fleet.send('trust', authority.cert);
    this.#identity.adopt(
      authority,
      [...this.#backends].map(backend => backend.authority),
    );
  }

  /** Tells the clients' judges, but not their xDS clients, where a service's calls are to go. */
  async announce(service) {
    for (const route of ['main', 'canary']) {
      const key = `${service.protocol}/${route}`;
      const backends = service[route].backends.map(({ name }) => name);
      await this.each(client => client.send('expect', { key, backends }));
    }
  }

  /** Serves the configuration, with `substitutes` in place of the resources of their names. */
  publish(...substitutes) {
    const resources = this.services.flatMap(service =>
      resourcesOf(
        service,
        [...this.#pools].filter(pool => pool.protocol === service.protocol),
      ),
    );
    const all = [...resources, ...this.#identity.secrets, ...substitutes];
    return this.controlPlane.serve([...new Map(all.map(each => [nameOf(each), each])).values()]);
  }

  /** Waits for calls to go where they were announced, and then retires whatever is unused. */
  async settle() {
    await this.each(client => client.send('moved'));
    this.#pools = new Set(this.services.flatMap(({ main, canary }) => [main, canary]));
    await this.publish();
    const used = [...this.#pools].flatMap(pool => pool.backends);
    for (const backend of this.#backends) {
      if (used.includes(backend)) continue;
      await this.#fleet.send('stop', backend.name);
      this.#backends.delete(backend);
    }
  }

  /** Synchronous, so that it can run as the process exits. SIGKILL ends a frozen process too. */
  destroy() {
    for (const child of [...this.clients, this.controlPlane, this.#fleet]) child?.signal('SIGKILL');
    fs.rmSync(this.#directory, { recursive: true, force: true });
  }
}

module.exports = { Mesh };
