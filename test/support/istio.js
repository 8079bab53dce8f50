'use strict';

// Replays what a live istiod sent. The departures from the xDS protocol here are istiod's own, which
// a recording cannot show because they depend on what a client asks for.
const grpc = require('@grpc/grpc-js');
const { XdsClient, register } = require('xds-mesh');
const { ManualClock } = require('xds-mesh/testing');
const { decodeRequest } = require('../../dist/testing/protocol');
const { encodeAny } = require('../../dist/wire/json');
const { startBackend } = require('./backend');
const { createCaller, until } = require('./caller');
const { DELTA_METHOD, TYPES, fold, loadRecording, typeOf } = require('./istio-recording');
const { seededRandom } = require('./mesh');
const { scratch, setEnv } = require('./scratch');
const { any, encode } = require('./scripted-server');

const DISCOVERY = 'envoy.service.discovery.v3';
const METHODS = {
  [DELTA_METHOD]: 'DELTA_GRPC',
  [`/${DISCOVERY}.AggregatedDiscoveryService/StreamAggregatedResources`]: 'GRPC',
  '/envoy.service.secret.v3.SecretDiscoveryService/StreamSecrets': 'GRPC',
};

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

  /** Whether the client has answered the last response of each type. */
  get isIdle() {
    return Object.values(this.watches).every(({ nonce, answered }) => nonce === answered);
  }

  /** Sends `names` whether or not they have changed. */
  respond(type, names = this.watches[type]?.names) {
    if (!names) return;
    const resources = this.istiod.find(type, [...names], this.watches[type]?.isWildcard);
    // The fault that freezes watches: the names just sent replace all that were watched.
    if (this.isDelta && isRoot(type)) this.watches[type].names = new Set(resources.keys());
    this.#send(
      type,
      resources,
      [...names].filter(name => !resources.has(name)),
    );
  }

  /** Sends a recorded response, less the resources that this client has not asked for. */
  replay({ type, resources, removed }) {
    const watch = this.watches[type];
    if (!watch) return;
    const isWatched = ([name]) => watch.isWildcard || watch.names.has(name);
    this.#send(type, new Map([...resources].filter(isWatched)), removed);
  }

  #send(type, resources, removedResources) {
    const nonce = `nonce-${++this.#nonces}`;
    if (this.watches[type]) this.watches[type].nonce = nonce;
    const { version } = this.istiod;
    const response = { typeUrl: TYPES[type], nonce };
    const entries = [...resources].map(([name, bytes]) => ({
      name,
      resource: any(TYPES[type], bytes),
    }));
    if (this.isDelta) {
      this.#write('Delta', {
        ...response,
        systemVersionInfo: version,
        resources: entries,
        removedResources,
      });
    } else {
      this.#write('', {
        ...response,
        versionInfo: version,
        resources: entries.map(each => each.resource),
      });
    }
  }

  #write(prefix, response) {
    this.call.write(encode(`${DISCOVERY}.${prefix}DiscoveryResponse`, response));
  }

  #receive(request) {
    const type = typeOf(request.typeUrl);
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
    if (watch && request.nonce) watch.answered = request.nonce;
    // A NACK brings no resend, and its names are lost.
    if (request.errorDetail) {
      if (watch) this.istiod.nacks.push(request.errorDetail.message);
      else this.istiod.panics.push(`a NACK of ${type}, which is not watched`);
    } else if (!this.isDelta && !isRoot(type) && request.names.length === 0) {
      delete this.watches[type];
    } else if (!watch || (!this.isDelta && !request.nonce)) {
      const names = new Set([...request.names, ...request.subscribe]);
      const isWildcard = names.delete('*') || (isRoot(type) && names.size === 0);
      this.watches[type] = { names, isWildcard };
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
  #secrets = new Map();

  /** `held()` gives the resources that exist now, as `fold` does. */
  constructor(held) {
    this.held = held;
  }

  /** The resources that a list of names brings. A Listener's name may lack its port. */
  find(type, names, isWildcard = false) {
    const all = type === 'SDS' ? this.#secrets : this.held()[type];
    if (isWildcard || (type === 'LDS' && names.length === 0)) return all;
    const isNamed = ([name]) =>
      names.includes(name) || (type === 'LDS' && names.includes(name.replace(/:\d+$/, '')));
    return new Map([...all].filter(isNamed));
  }

  /** Secrets are never recorded, so a test gives its own, as JSON. */
  setSecret(name, fields) {
    this.#secrets.set(name, encodeAny({ '@type': TYPES.SDS, name, ...fields }).bytes);
  }

  get version() {
    return `2025-01-01T00:00:00Z/${this.#pushes}`;
  }

  get connection() {
    return this.connections.at(-1);
  }

  /** Gives the port, if `uri` has one. */
  listen(t, uri, options) {
    const server = new grpc.Server(options);
    t.teardown(() => server.forceShutdown());
    const same = bytes => bytes;
    for (const [method, apiType] of Object.entries(METHODS)) {
      const open = call => this.connections.push(new Connection(this, call, apiType));
      server.register(method, open, same, same, 'bidi');
    }
    return new Promise((resolve, reject) => {
      const credentials = grpc.ServerCredentials.createInsecure();
      server.bindAsync(uri, credentials, (error, port) => (error ? reject(error) : resolve(port)));
    });
  }

  /** Resends everything that is watched, after a test has changed what is held. */
  push() {
    this.#pushes++;
    for (const type of Object.keys(TYPES)) this.connection.respond(type);
  }

  /** Sends recorded responses, and resolves once they are answered. */
  replay(responses) {
    this.#pushes++;
    for (const response of responses) {
      for (const connection of this.connections) connection.replay(response);
    }
    return until(() => this.connections.every(each => each.isIdle), 'every ACK');
  }

  /** The names that exist and that the client subscribes to, but that no push would bring. */
  frozen() {
    const { asked, watches } = this.connection;
    return Object.entries(asked).flatMap(([type, names]) =>
      [...this.find(type, [...names]).keys()].filter(
        name => names.has(name) && !watches[type]?.names.has(name),
      ),
    );
  }

  /** Resolves once the watch of `type` has `count` names. */
  watching(type, count) {
    const size = () => this.connection?.watches[type]?.names.size ?? 0;
    return until(() => size() === count, `${count} ${type} names`);
  }
}

/**
 * Serves `istiod` as the agent does to a proxyless client, and makes that client from the recorded
 * bootstrap. Options: `manualClock`, `serverOptions`, `edit(bootstrap)`, and `identity`, which has
 * the `cert`, `key` and `roots` for the agent's files. The test fails if istiod would have panicked.
 */
async function startProxyless(t, apiType, istiod, { bootstrap }, options = {}) {
  const { manualClock, serverOptions, edit, identity = {} } = options;
  const file = scratch(t);
  const uri = `unix://${file('XDS')}`;
  await istiod.listen(t, uri, serverOptions);

  bootstrap.xds_servers[0].server_uri = uri;
  Object.assign(bootstrap.certificate_providers.default.config, {
    certificate_file: file('cert-chain.pem', identity.cert),
    private_key_file: file('key.pem', identity.key),
    ca_certificate_file: file('root-cert.pem', identity.roots),
  });
  edit?.(bootstrap);
  setEnv(t, {
    GRPC_XDS_BOOTSTRAP: file('grpc-bootstrap.json', JSON.stringify(bootstrap)),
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
  return { istiod, xds, clock, warnings, uri, node: bootstrap.node };
}

/**
 * Starts a proxyless client and its istiod. `services` gives any of `orders`, `stock` and `billing`
 * a phase of the recording, and a test may change it before a push. Each has the port 7070, and the
 * `backends` `<name>-v1` to `<name>-v3`. It takes their `credentials`, and `startProxyless`'s options.
 */
async function startIstio(t, apiType, services, { credentials, ...options } = {}) {
  const recording = loadRecording('grpc-client');
  const held = () =>
    fold(
      Object.entries(services).flatMap(([service, phase]) =>
        recording.responsesOf(phase).map(({ type, resources }) => {
          const own = [...resources].filter(([name]) => name.includes(service));
          return { type, resources: own, removed: [] };
        }),
      ),
    );
  const backends = {};
  for (const [name, host] of Object.entries(recording.pods)) {
    if (!(name.split('-')[0] in services)) continue;
    backends[name] = await startBackend(t, name, { host, port: recording.ports.grpc, credentials });
  }
  const istio = await startProxyless(t, apiType, new Istiod(held), recording, options);
  register({ client: istio.xds });
  const dial = (name, options) => createCaller(t, `xds:///${name}`, options);
  return { ...istio, services, backends, dial };
}

/** An istiod that is at the first phase of a recording. `advanceTo` replays those up to another. */
function replayOf(recording) {
  const [first, ...later] = recording.phases;
  const responses = recording.responsesOf(first);
  let held = fold(responses);
  const istiod = new Istiod(() => held);
  async function advanceTo(phase) {
    while (later.includes(phase)) {
      const next = recording.responsesOf(later.shift());
      responses.push(...next);
      held = fold(responses);
      await istiod.replay(next);
    }
  }
  return { istiod, advanceTo };
}

module.exports = { TYPES, replayOf, startIstio, startProxyless };
