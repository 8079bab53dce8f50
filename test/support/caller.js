'use strict';

const { setTimeout: pause } = require('node:timers/promises');
const grpc = require('@grpc/grpc-js');
const { DEFAULT_PATH } = require('./backend');

/** How long anything may take before a test gives up. Generous, for loaded machines. */
const PATIENCE_MS = 15_000;

const identity = bytes => bytes;

/** Polls `condition`, which may be async, and resolves with its first truthy result. */
async function until(condition, what = condition.toString()) {
  const deadline = performance.now() + PATIENCE_MS;
  for (;;) {
    const result = await condition();
    if (result) return result;
    if (performance.now() > deadline) throw new Error(`Gave up waiting for ${what}`);
    await pause(2);
  }
}

/**
 * One grpc-js channel. Every method takes the same call options: `path`, `metadata` (an object
 * whose values may be arrays), `waitForReady`, `timeoutMs` (`Infinity` for none) and `request`.
 */
class Caller {
  #running = new Set();

  constructor(target, { credentials, channelOptions } = {}) {
    this.client = new grpc.Client(target, credentials ?? grpc.credentials.createInsecure(), {
      'grpc.enable_http_proxy': 0,
      // Keeps connections out of the process-wide pool, where they would outlive the test.
      'grpc.use_local_subchannel_pool': 1,
      'grpc.initial_reconnect_backoff_ms': 20,
      'grpc.max_reconnect_backoff_ms': 100,
      ...channelOptions,
    });
    this.channel = this.client.getChannel();
  }

  /**
   * Starts a call. Never rejects: resolves with `{ code, details, name, trailers }`, where `name`
   * is the backend's. The promise also has `cancel()` and `settled`.
   */
  call(options = {}) {
    const { path = DEFAULT_PATH, waitForReady = false, timeoutMs = PATIENCE_MS } = options;
    const metadata = new grpc.Metadata({ waitForReady });
    for (const [key, values] of Object.entries(options.metadata ?? {})) {
      for (const value of [values].flat()) metadata.add(key, value);
    }
    let name;
    const call = this.client.makeUnaryRequest(
      path,
      identity,
      identity,
      options.request ?? Buffer.alloc(0),
      metadata,
      { deadline: Date.now() + timeoutMs },
      (_error, reply) => (name = reply?.toString()),
    );
    this.#running.add(call);
    const outcome = new Promise(resolve => {
      call.on('status', ({ code, details, metadata: trailers }) => {
        this.#running.delete(call);
        outcome.settled = true;
        resolve({ code, details, name, trailers: trailers.getMap() });
      });
    });
    return Object.assign(outcome, { settled: false, cancel: () => call.cancel() });
  }

  /** The name of the backend that answers. Rejects if the call fails. */
  async whoAnswers(options) {
    const { code, details, name } = await this.call(options);
    if (code !== grpc.status.OK) throw new Error(`${grpc.status[code]}: ${details}`);
    return name;
  }

  /** The status of a call that should fail. Rejects if it succeeds. */
  async failure(options) {
    const { code, details, name, trailers } = await this.call(options);
    if (code === grpc.status.OK) throw new Error(`Expected a failure, but ${name} answered`);
    return { code, details, trailers };
  }

  /** Makes `count` calls, and counts them by backend name or, if they fail, by status name. */
  async tally(count, options) {
    const counts = {};
    let left = count;
    const work = async () => {
      while (left-- > 0) {
        const { code, name } = await this.call(options);
        const key = name ?? grpc.status[code];
        counts[key] = (counts[key] ?? 0) + 1;
      }
    };
    await Promise.all(Array.from({ length: 10 }, work));
    return counts;
  }

  /** Calls until each of the named backends has answered. */
  async untilAnswers(names, options) {
    const awaited = new Set([names].flat());
    await until(async () => {
      awaited.delete((await this.call(options)).name);
      return awaited.size === 0;
    }, `an answer from ${names}`);
  }

  /** Calls until one fails with details that match `pattern`, and resolves with its status. */
  async untilFails(pattern = /^/, options = {}) {
    let last;
    const matches = async () => {
      last = await this.call(options);
      return last.code !== grpc.status.OK && pattern.test(last.details) && last;
    };
    return until(matches, `a failure like ${pattern}`).catch(error => {
      throw new Error(`${error.message}; the last call got: ${last.name ?? last.details}`);
    });
  }

  /**
   * Keeps `concurrency` calls in flight until `stop()`, or until `maxCalls` have been made.
   * The result has `answers` (counts by backend name), `failures` (their statuses) and `total`.
   */
  startLoad({ concurrency = 4, maxCalls = 100_000, ...options } = {}) {
    let stopped = false;
    const load = { answers: {}, failures: [], total: 0 };
    const work = async () => {
      while (!stopped && !this.closed && load.total < maxCalls) {
        const { code, details, name } = await this.call(options);
        load.total++;
        if (code === grpc.status.OK) {
          load.answers[name] = (load.answers[name] ?? 0) + 1;
        } else {
          load.failures.push({ code, details });
          // A call can fail without any I/O, and a loop of those would starve the test.
          await pause(1);
        }
      }
    };
    const workers = Array.from({ length: concurrency }, work);
    /** Resolves once `count` more calls have ended, or been answered by the backend `name`. */
    load.more = (count, name) => {
      const read = () => (name ? (load.answers[name] ?? 0) : load.total);
      const goal = read() + count;
      return until(() => read() >= goal, `${count} more calls${name ? ` to ${name}` : ''}`);
    };
    load.stop = async () => {
      stopped = true;
      await Promise.all(workers);
      return load;
    };
    return load;
  }

  /** The channel's connectivity state, by name. */
  get state() {
    return grpc.connectivityState[this.channel.getConnectivityState(false)];
  }

  close() {
    this.closed = true;
    for (const call of this.#running) call.cancel();
    this.client.close();
  }
}

/** Options: `credentials` and `channelOptions`. The channel closes when the test ends. */
function createCaller(t, target, options) {
  const caller = new Caller(target, options);
  t.teardown(() => caller.close());
  return caller;
}

module.exports = { PATIENCE_MS, createCaller, until };
