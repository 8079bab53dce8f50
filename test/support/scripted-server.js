// An ADS server with no behaviour of its own: a test reads each request and writes each response.
const grpc = require('@grpc/grpc-js');
const { Root } = require('protobufjs');
const { schema } = require('../../dist/wire/generated/schema');

const root = Root.fromJSON(schema);
const DISCOVERY = 'envoy.service.discovery.v3';
const VARIANTS = {
  GRPC: { method: 'StreamAggregatedResources', prefix: '' },
  DELTA_GRPC: { method: 'DeltaAggregatedResources', prefix: 'Delta' },
};

function encode(typeName, object) {
  const type = root.lookupType(typeName);
  return Buffer.from(type.encode(type.fromObject(object)).finish());
}

function decode(typeName, bytes) {
  const type = root.lookupType(typeName);
  return type.toObject(type.decode(bytes), { defaults: true, arrays: true, objects: true });
}

/** A `google.protobuf.Any`. Both spellings, because the schema's own copy of it is snake_case. */
const any = (typeUrl, value) => ({ typeUrl, type_url: typeUrl, value });

/** A queue whose reader waits for the next item. */
class Inbox {
  items = [];
  readers = [];

  put(item) {
    if (this.readers.length > 0) this.readers.shift()(item);
    else this.items.push(item);
  }

  take() {
    if (this.items.length > 0) return Promise.resolve(this.items.shift());
    return new Promise(resolve => this.readers.push(resolve));
  }
}

class ScriptedStream {
  /** Every request so far, read or not. */
  requests = [];
  isClosed = false;
  #unread = new Map();
  #replies = new Map();
  #names = new Map();
  #nonces = 0;

  constructor(call, apiType) {
    this.call = call;
    this.isDelta = apiType === 'DELTA_GRPC';
    this.prefix = `${DISCOVERY}.${VARIANTS[apiType].prefix}`;
    this.closed = new Promise(resolve => {
      call.on('cancelled', resolve).on('end', () => call.end());
    }).then(() => (this.isClosed = true));
    call.on('error', () => {});
    call.on('data', bytes => this.#receive(decode(`${this.prefix}DiscoveryRequest`, bytes)));
  }

  /** The next request for `type` that is not the reply to a `push`. */
  next(type) {
    return this.#inbox(type.typeUrl).take();
  }

  /** The names of `type` that the requests so far add up to. */
  names(type) {
    return [...(this.#names.get(type.typeUrl) ?? [])].sort();
  }

  /**
   * Sends a response and returns its nonce. A resource is `{ name, typeUrl?, bytes? }` plus any
   * field of the `Resource` wrapper; SotW wraps only those that need it. `errors` maps names to a
   * status. Other fields go out as they are.
   */
  send(type, version, resources, { errors = {}, ...fields } = {}) {
    const nonce = `nonce-${++this.#nonces}`;
    const response = {
      typeUrl: type.typeUrl,
      nonce,
      [this.isDelta ? 'systemVersionInfo' : 'versionInfo']: version,
      resources: resources.map(resource => this.#entry(resource, version)),
      resourceErrors: Object.entries(errors).map(([name, errorDetail]) => ({
        resourceName: { name },
        errorDetail,
      })),
      ...fields,
    };
    this.call.write(encode(`${this.prefix}DiscoveryResponse`, response));
    return nonce;
  }

  /** The first request that carries `nonce`. */
  replyTo(nonce) {
    return new Promise(resolve => this.#replies.set(nonce, resolve));
  }

  /** Sends a response, and resolves with its ACK or NACK. */
  push(...response) {
    return this.replyTo(this.send(...response));
  }

  /** Deletes `names` in the way of this variant. `kept` are the resources that stay. */
  remove(type, version, names, kept = []) {
    if (this.isDelta) return this.push(type, version, [], { removedResources: names });
    return this.push(type, version, kept);
  }

  end(code = grpc.status.OK, details = '') {
    if (code === grpc.status.OK) this.call.end();
    else this.call.emit('error', { code, details });
  }

  #entry({ typeUrl, bytes, wrapped, ...wrapper }, version) {
    const resource = bytes && any(typeUrl, bytes);
    if (this.isDelta) return { version, ...wrapper, resource };
    if (resource && !wrapper.ttl && !wrapped) return resource;
    const name = `${DISCOVERY}.Resource`;
    return any(`type.googleapis.com/${name}`, encode(name, { ...wrapper, resource }));
  }

  #inbox(typeUrl) {
    if (!this.#unread.has(typeUrl)) this.#unread.set(typeUrl, new Inbox());
    return this.#unread.get(typeUrl);
  }

  #receive(request) {
    this.requests.push(request);
    const names = new Set(this.isDelta ? this.#names.get(request.typeUrl) : request.resourceNames);
    for (const name of request.resourceNamesUnsubscribe ?? []) names.delete(name);
    for (const name of request.resourceNamesSubscribe ?? []) names.add(name);
    this.#names.set(request.typeUrl, names);

    const awaited = this.#replies.get(request.responseNonce);
    this.#replies.delete(request.responseNonce);
    if (awaited) awaited(request);
    else this.#inbox(request.typeUrl).put(request);
  }
}

class ScriptedServer {
  /** Every stream so far. */
  streams = [];
  port = 0;
  #opened = new Inbox();
  #server;

  /** It answers UNIMPLEMENTED to a variant that is not in `apiTypes`. `path` names a Unix socket. */
  constructor(apiTypes = Object.keys(VARIANTS), path = undefined) {
    this.apiTypes = apiTypes;
    this.path = path;
  }

  get uri() {
    return this.path ? `unix://${this.path}` : `127.0.0.1:${this.port}`;
  }

  /** Listens, on the same port as before if it has been stopped. */
  async start() {
    this.#server = new grpc.Server({ 'grpc.max_receive_message_length': -1 });
    const same = bytes => bytes;
    for (const apiType of this.apiTypes) {
      const open = call => {
        this.streams.push(new ScriptedStream(call, apiType));
        this.#opened.put(this.streams.at(-1));
      };
      const path = `/${DISCOVERY}.AggregatedDiscoveryService/${VARIANTS[apiType].method}`;
      this.#server.register(path, open, same, same, 'bidi');
    }
    this.port = await new Promise((resolve, reject) => {
      this.#server.bindAsync(this.uri, grpc.ServerCredentials.createInsecure(), (error, port) =>
        error ? reject(error) : resolve(port),
      );
    });
    return this;
  }

  nextStream() {
    return this.#opened.take();
  }

  stop() {
    this.#server.forceShutdown();
  }
}

module.exports = { ScriptedServer, any, encode };
