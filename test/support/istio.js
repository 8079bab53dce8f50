'use strict';

// A stand-in for istiod behind pilot-agent's socket, with its departures from the xDS protocol.
const grpc = require('@grpc/grpc-js');
const { XdsClient, register } = require('xds-mesh');
const { ManualClock } = require('xds-mesh/testing');
const { decodeRequest } = require('../../dist/testing/protocol');
const { encodeAny } = require('../../dist/wire/json');
const { createCaller, until } = require('./caller');
const { bootstrap, generate } = require('./istio-resources');
const { seededRandom } = require('./mesh');
const { scratch, setEnv } = require('./scratch');
const { any, encode } = require('./scripted-server');

const DISCOVERY = 'envoy.service.discovery.v3';
const METHODS = { GRPC: 'StreamAggregatedResources', DELTA_GRPC: 'DeltaAggregatedResources' };
/** In the order of a push. */
const TYPES = {
  CDS: 'type.googleapis.com/envoy.config.cluster.v3.Cluster',
  EDS: 'type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment',
  LDS: 'type.googleapis.com/envoy.config.listener.v3.Listener',
  RDS: 'type.googleapis.com/envoy.config.route.v3.RouteConfiguration',
};

const nameOf = resource => resource.name ?? resource.cluster_name;
const isRoot = type => type === 'LDS' || type === 'CDS';

class Connection {
  /** For each type, the `names` that istiod watches and the last `nonce` that it sent. */
  watches = {};
  /** For each type, the names that a server true to the protocol would watch. */
  asked = {};
  #nonces = 0;

  constructor(istiod, call, apiType) {
    Object.assign(this, { istiod, call, isDelta: apiType === 'DELTA_GRPC' });
    call.on('error', () => {}).on('end', () => call.end());
    call.on('data', bytes => this.#receive(decodeRequest({ apiType, stream: 0 }, bytes)));
  }

  /** Sends `names` whether or not they have changed. */
  respond(type, names = this.watches[type]?.names) {
    if (!names) return;
    const resources = generate[type](this.istiod.services, [...names]);
    const nonce = `nonce-${++this.#nonces}`;
    if (this.watches[type]) this.watches[type].nonce = nonce;
    const { version } = this.istiod;
    const response = { typeUrl: TYPES[type], nonce };
    const bodies = resources.map(resource => any(TYPES[type], encodeAny(resource).bytes));
    if (!this.isDelta) {
      return this.#write('', { ...response, versionInfo: version, resources: bodies });
    }
    const sent = resources.map(nameOf);
    // The fault that freezes watches: the names just sent replace all that were watched.
    if (isRoot(type)) this.watches[type].names = new Set(sent);
    this.#write('Delta', {
      ...response,
      systemVersionInfo: version,
      resources: bodies.map((resource, i) => ({ name: sent[i], resource })),
      removedResources: [...names].filter(name => !sent.includes(name)),
    });
  }

  #write(prefix, response) {
    this.call.write(encode(`${DISCOVERY}.${prefix}DiscoveryResponse`, response));
  }

  #receive(request) {
    const type = Object.keys(TYPES).find(key => TYPES[key] === request.typeUrl);
    this.node ??= request.node;
    if (this.node?.id?.split('~').length !== 4) {
      const details = 'missing parts in the service node';
      return this.call.emit('error', { code: grpc.status.INVALID_ARGUMENT, details });
    }
    this.istiod.requests.push({ type, ...request });
    const asked = new Set(this.isDelta ? this.asked[type] : request.names);
    for (const name of request.subscribe) asked.add(name);
    for (const name of request.unsubscribe) asked.delete(name);
    this.asked[type] = asked;

    const watch = this.watches[type];
    // A NACK brings no resend, and its names are lost.
    if (request.errorDetail) {
      if (watch) this.istiod.nacks.push(request.errorDetail.message);
      else this.istiod.panics.push(`a NACK of ${type}, which is not watched`);
    } else if (!this.isDelta && !isRoot(type) && request.names.length === 0) {
      delete this.watches[type];
    } else if (!watch || (!this.isDelta && !request.nonce)) {
      this.watches[type] = { names: new Set([...request.names, ...request.subscribe]) };
      this.respond(type);
    } else if (!request.nonce || request.nonce === watch.nonce) {
      if (this.isDelta) this.#changeDelta(type, watch, request);
      else this.#replaceList(type, watch, request.names);
    }
  }

  #replaceList(type, watch, names) {
    if (names.length === watch.names.size && names.every(name => watch.names.has(name))) return;
    watch.names = new Set(names);
    this.respond(type);
  }

  #changeDelta(type, watch, { subscribe, unsubscribe }) {
    let changed = subscribe.some(name => !watch.names.has(name));
    for (const name of subscribe) watch.names.add(name);
    for (const name of unsubscribe) changed = watch.names.delete(name) || changed;
    if (!changed) return;
    const names = subscribe.filter(name => !unsubscribe.includes(name));
    if (type === 'LDS' && names.length === 0) this.istiod.wildcards++;
    this.respond(type, names);
    if (type === 'CDS') this.respond('EDS');
  }
}

class Istiod {
  connections = [];
  requests = [];
  nacks = [];
  /** What would have crashed the real one. */
  panics = [];
  /** How many Delta requests were taken to ask for every Listener. */
  wildcards = 0;
  #pushes = 0;

  constructor(services) {
    this.services = services;
  }

  get version() {
    return `2025-01-01T00:00:00Z/${this.#pushes}`;
  }

  get connection() {
    return this.connections.at(-1);
  }

  async listen(t, uri, options) {
    const server = new grpc.Server(options);
    t.teardown(() => server.forceShutdown());
    const same = bytes => bytes;
    for (const [apiType, method] of Object.entries(METHODS)) {
      const open = call => this.connections.push(new Connection(this, call, apiType));
      server.register(
        `/${DISCOVERY}.AggregatedDiscoveryService/${method}`,
        open,
        same,
        same,
        'bidi',
      );
    }
    await new Promise((resolve, reject) => {
      const credentials = grpc.ServerCredentials.createInsecure();
      server.bindAsync(uri, credentials, error => (error ? reject(error) : resolve()));
    });
  }

  /** Resends everything that is watched, after a test has changed `services`. */
  push() {
    this.#pushes++;
    for (const type of Object.keys(TYPES)) this.connection.respond(type);
  }

  /** The names that exist and that the client subscribes to, but that no push would bring. */
  frozen() {
    const { asked, watches } = this.connection;
    return Object.entries(asked).flatMap(([type, names]) =>
      generate[type](this.services, [...names])
        .map(nameOf)
        .filter(name => names.has(name) && !watches[type]?.names.has(name)),
    );
  }

  /** Resolves once the watch of `type` has `count` names. */
  watching(type, count) {
    const size = () => this.connection?.watches[type]?.names.size ?? 0;
    return until(() => size() === count, `${count} ${type} names`);
  }
}

/**
 * Starts an istiod with `services` (see istio-resources.js), and a client of it. The test fails if
 * the client makes it panic. Options: `manualClock`, `serverOptions`, and `edit(bootstrap)`.
 */
async function startIstio(t, apiType, services, { manualClock, serverOptions, edit } = {}) {
  const file = scratch(t);
  const uri = `unix://${file('XDS')}`;
  const istiod = new Istiod(services);
  await istiod.listen(t, uri, serverOptions);

  const config = bootstrap(uri, file('certificates'));
  edit?.(config);
  setEnv(t, {
    GRPC_XDS_BOOTSTRAP: file('grpc-bootstrap.json', JSON.stringify(config)),
    XDS_MESH_API_TYPE: apiType === 'GRPC' ? undefined : apiType,
  });
  const clock = manualClock ? new ManualClock() : undefined;
  const warnings = [];
  const logger = { warn: message => warnings.push(message) };
  const xds = new XdsClient({ logger, clock, random: seededRandom() });
  t.teardown(async () => {
    await xds.close();
    if (istiod.panics.length > 0) throw new Error(`istiod panicked on ${istiod.panics[0]}`);
  });
  register({ client: xds });
  const dial = (name, options) => createCaller(t, `xds:///${name}`, options);
  return { istiod, xds, clock, warnings, dial, uri };
}

module.exports = { TYPES, startIstio };
