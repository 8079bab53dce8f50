// An XdsClient on a manual clock, joined to a scripted server.
const { setImmediate: turn } = require('node:timers/promises');
const { XdsClient, defineResourceType } = require('xds-mesh');
const { ManualClock } = require('xds-mesh/testing');
const { until } = require('./caller');
const { probesAnswered } = require('./probes');
const { ScriptedServer } = require('./scripted-server');

const ProbeType = defineResourceType({ typeUrl: 'type.googleapis.com/test.Probe', decode: String });

function bootstrapFor(uri, apiType = 'GRPC', features = []) {
  const server = { server_uri: uri, channel_creds: [{ type: 'insecure' }], api_type: apiType };
  return { xds_servers: [{ ...server, server_features: features }], node: { id: 'test-node' } };
}

/** Keeps a watch's events as short lines: `a=1`, `-a`, or an error's code. */
class Recorder {
  errors = [];
  #lines = [];

  constructor(watch) {
    this.watch = watch
      .on('update', (value, name) => {
        this.#lines.push(typeof value === 'string' ? `${name}=${value}` : name);
      })
      .on('remove', name => this.#lines.push(`-${name}`))
      .on('error', error => {
        this.errors.push(error);
        this.#lines.push(error.code);
      });
  }

  /** The events since the last `take`. */
  take() {
    return this.#lines.splice(0);
  }

  /** The same, once there is one. */
  async next() {
    await until(() => this.#lines.length > 0);
    return this.take();
  }

  close() {
    this.watch.close();
  }
}

class Scene {
  clock = new ManualClock();
  warnings = [];
  /** The stream that was opened last. */
  stream;
  #probes = 0;

  constructor(server, { apiType, features, uri = server.uri, ...options }) {
    this.server = server;
    this.xds = new XdsClient({
      bootstrap: bootstrapFor(uri, apiType, features),
      clock: this.clock,
      random: () => 0.5,
      logger: { warn: message => this.warnings.push(message) },
      ...options,
    });
  }

  watch(type, name) {
    return new Recorder(this.xds.watch(type, name));
  }

  /** Watches `names`, and waits until the server has the request. */
  async subscribe(type, ...names) {
    const recorders = names.map(name => this.watch(type, name));
    this.stream ??= await this.server.nextStream();
    await this.stream.next(type);
    return recorders;
  }

  async advance(ms) {
    await turn();
    await this.clock.advance(ms);
    await probesAnswered();
  }

  /** Waits until the server has all that the client meant to send, and returns those of `type`. */
  async requestsFor(type) {
    await turn();
    await turn();
    const name = `probe-${++this.#probes}`;
    const probe = this.xds.watch(ProbeType, name);
    await until(() => this.stream.names(ProbeType).includes(name));
    probe.close();
    return this.stream.requests.filter(request => request.typeUrl === type.typeUrl);
  }

  get status() {
    return this.xds.dump().servers[0];
  }

  /** What `dump()` says of one resource. */
  dumped(type, name) {
    const { resources = [] } = this.status.types.find(item => item.typeUrl === type.typeUrl) ?? {};
    return resources.find(resource => resource.name === name);
  }

  /** The value that a new watch of `name` would start with. */
  async held(type, name) {
    let held;
    const watch = this.xds.watch(type, name).on('update', value => (held = value));
    await turn();
    watch.close();
    return held;
  }

  /** Waits until the client is between streams. */
  lost() {
    return until(() => this.status.state === 'waiting');
  }

  /** Ends the stream, lets `delayMs` pass and waits for the next. */
  async reconnect(delayMs = 1000) {
    const { streams } = this.server;
    const count = streams.length;
    this.stream.end();
    await until(() => this.status.state === 'waiting' || streams.length > count);
    await this.advance(delayMs);
    this.stream = await this.server.nextStream();
    return this.stream;
  }
}

async function startScene(t, { apiTypes, ...options } = {}) {
  const server = await new ScriptedServer(apiTypes).start();
  const scene = new Scene(server, options);
  t.teardown(async () => {
    await scene.xds.close();
    server.stop();
  });
  return scene;
}

/** Runs `body(t, scene)` over each of `apiTypes`. Options for the scene may come before it. */
const over =
  (...apiTypes) =>
  (t, title, ...rest) => {
    const [body, options] = rest.reverse();
    for (const apiType of apiTypes) {
      t.test(`${title} (${apiType === 'GRPC' ? 'SotW' : 'Delta'})`, async t => {
        await body(t, await startScene(t, { apiType, ...options }));
      });
    }
  };

module.exports = {
  inBoth: over('GRPC', 'DELTA_GRPC'),
  inSotw: over('GRPC'),
  inDelta: over('DELTA_GRPC'),
  Recorder,
  Scene,
  bootstrapFor,
  startScene,
  turn,
  until,
};
