'use strict';

// The process under test: one XdsClient, and steady calls through it. client.js drives it.
const fs = require('node:fs');
const v8 = require('node:v8');
const grpc = require('@grpc/grpc-js');
const { XdsClient } = require('xds-mesh');
const { createCallers } = require('./callers');
const { Lane } = require('./lane');
const { until } = require('./wait');

const TICK_MS = 20;
/** Bounds the burst that makes up for a stall. */
const MAX_IN_FLIGHT = 48;
/** A prime, so that every lane has slow calls. They are in flight when the configuration changes. */
const SLOW_EVERY = 47;

const { name, bootstrap, rate } = JSON.parse(process.argv[2]);
const lanes = new Map();
let started = 0;
let ended = 0;
let pacer;
/** Calls by backend since the last `progress`. The driver keeps the totals, off this heap. */
let answers = {};

/** Labels each load-report stream, and copies to the driver what is written to it. */
function tapLoadReports() {
  const { createCall } = grpc.Channel.prototype;
  let streams = 0;
  grpc.Channel.prototype.createCall = function (method, ...rest) {
    const call = createCall.call(this, method, ...rest);
    if (!method.endsWith('/StreamLoadStats')) return call;
    const label = `${name} ${++streams}`;
    const { start, sendMessageWithContext } = call;
    call.start = (metadata, listener) => {
      metadata.set('stream-label', label);
      start.call(call, metadata, listener);
    };
    call.sendMessageWithContext = (context, message) => {
      process.send({ event: 'report', label, bytes: message.toString('base64') });
      sendMessageWithContext.call(call, context, message);
    };
    return call;
  };
}

/** Node's own lists of handles leave out those that don't keep the process alive. */
const descriptors = () => fs.readdirSync('/dev/fd');
const countSockets = () =>
  descriptors().filter(fd => fs.statSync(`/dev/fd/${fd}`, { throwIfNoEntry: false })?.isSocket())
    .length;

const socketsAtStart = countSockets();
tapLoadReports();
// Faults cause warnings by design.
const client = new XdsClient({ bootstrap, logger: { warn() {} } });
const { callers, close } = createCallers(client);

async function call([key, lane]) {
  const [protocol, route] = key.split('/');
  const text = `${++started % SLOW_EVERY ? 'call' : 'slow'}-${started}`;
  const period = lane.start();
  const complain = (event, what) => process.send({ event, text: `${name} ${key}: ${what}` });
  try {
    const [backend, echo] = (await callers[protocol](route, text)).split(' ');
    answers[backend] = (answers[backend] ?? 0) + 1;
    if (!lane.end(period, backend)) complain('wrong', `reached ${backend}, not ${period.allowed}`);
    else if (echo !== text) complain('wrong', `${text} got the answer to ${echo}`);
  } catch (error) {
    lane.end(period, undefined);
    complain('failed', error.message);
  }
  ended++;
}

const commands = {
  expect({ key, backends }) {
    if (!lanes.has(key)) lanes.set(key, new Lane());
    lanes.get(key).expect(backends);
  },
  moved: () =>
    Promise.all([...lanes].map(([key, lane]) => until(() => lane.hasMoved, `${key} to move`))),
  async start() {
    const turns = [...lanes];
    // One at a time, so that loading code and a burst of handshakes don't share one connect timeout.
    for (const turn of [...turns, ...turns]) await call(turn);
    const since = performance.now();
    pacer = setInterval(() => {
      const due = ((performance.now() - since) / 1000) * rate;
      while (started < due && started - ended < MAX_IN_FLIGHT) call(turns[started % turns.length]);
    }, TICK_MS);
  },
  progress() {
    const result = { ended, answers };
    answers = {};
    return result;
  },
  sample() {
    global.gc();
    // Compiled code comes and goes as V8 sees fit.
    const heap = v8
      .getHeapSpaceStatistics()
      .filter(space => !/^(code|trusted)_/.test(space.space_name))
      .reduce((sum, space) => sum + space.space_used_size, 0);
    return { heap, handles: descriptors().length };
  },
  async stop() {
    clearInterval(pacer);
    await until(() => ended === started, 'the last calls');
    await close();
    await client.close();
  },
  /** From here on, only something that the library left behind can keep the process alive. */
  async leave() {
    await until(() => countSockets() === socketsAtStart, 'every socket to close');
    process.channel.unref();
  },
};

process.on('message', async ({ id, command, args }) => {
  try {
    process.send({ id, result: await commands[command](args) });
  } catch (error) {
    process.send({ id, error: error.message });
  }
});
process.on('disconnect', () => process.exit(1));
