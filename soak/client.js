'use strict';

const { fork } = require('node:child_process');
const { EventEmitter } = require('node:events');
const { until } = require('./wait');

/** Drives a worker.js. Emits `failed` and `wrong` for a call, and `report` for a load report. */
class Client extends EventEmitter {
  calls = 0;
  /** Calls by the backend that answered. */
  answers = new Map();
  samples = [];
  #child;
  #exit;
  #lastId = 0;
  #waiting = new Map();

  constructor(options) {
    super();
    this.name = options.name;
    this.#child = fork(require.resolve('./worker'), [JSON.stringify(options)], {
      execArgv: ['--expose-gc'],
    });
    this.#child.on('message', ({ event, id, ...rest }) => {
      if (event) this.emit(event, rest);
      else this.#waiting.get(id)?.(rest);
    });
    this.#child.on('close', (code, signal) => {
      this.#exit = signal ?? code;
      for (const settle of this.#waiting.values()) settle({ error: `ended with ${this.#exit}` });
    });
  }

  async send(command, args) {
    const id = ++this.#lastId;
    const { result, error } = await new Promise(resolve => {
      this.#waiting.set(id, resolve);
      this.#child.send({ id, command, args }, error => error && resolve({ error: error.message }));
    });
    this.#waiting.delete(id);
    if (error) throw new Error(`The ${this.name} client: ${error}`);
    return result;
  }

  /** Brings `calls` and `answers` up to date. */
  async progress() {
    const { ended, answers } = await this.send('progress');
    for (const [backend, count] of Object.entries(answers)) {
      this.answers.set(backend, (this.answers.get(backend) ?? 0) + count);
    }
    return (this.calls = ended);
  }

  async makeCalls(count) {
    const goal = (await this.progress()) + count;
    await until(async () => (await this.progress()) >= goal, `${count} calls by ${this.name}`);
  }

  async sample() {
    this.samples.push(await this.send('sample'));
  }

  async close() {
    await this.send('stop');
    await this.progress();
    await this.send('leave');
    await until(() => this.#exit !== undefined, `the ${this.name} client to exit by itself`);
    if (this.#exit !== 0) throw new Error(`The ${this.name} client ended with ${this.#exit}`);
  }

  signal(name) {
    this.#child.kill(name);
  }
}

module.exports = { Client };
