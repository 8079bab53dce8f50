// A client asks whether its control plane is there before it says that a resource is not. A test
// that has moved a manual clock waits here for the answer, and so for any such verdict.
const { setImmediate: turn, setTimeout } = require('node:timers/promises');
const { Channel } = require('@grpc/grpc-js');
const { systemClock } = require('../../dist/util/clock');

const PROBE = '/grpc.health.v1.Health/Check';
const unanswered = new Set();

const { createCall } = Channel.prototype;
Channel.prototype.createCall = function (method, ...rest) {
  const call = createCall.call(this, method, ...rest);
  if (method !== PROBE) return call;
  const start = call.start.bind(call);
  call.start = (metadata, listener) => {
    const answer = new Promise(resolve => {
      const onReceiveStatus = status => {
        unanswered.delete(answer);
        listener.onReceiveStatus(status);
        resolve();
      };
      start(metadata, { ...listener, onReceiveStatus });
    });
    unanswered.add(answer);
  };
  return call;
};

async function probesAnswered() {
  await Promise.all(unanswered);
  await turn();
}

/** The client lets 50 ms of real time pass for each tick that a probe is out. */
const travelling = new Set();
const { after } = systemClock;
systemClock.after = (delayMs, callback) => {
  if (delayMs !== 50) return after(delayMs, callback);
  const timer = after(delayMs, () => travelling.delete(timer) && callback());
  travelling.add(timer);
  return { cancel: () => travelling.delete(timer) && timer.cancel() };
};

/** Moves `clock` on in ticks of 3 s, until `isDone` or for `seconds`. Gives the seconds that passed. */
async function pass(clock, seconds, isDone = () => false) {
  let passed = 0;
  for (; passed < seconds && !isDone(); passed += 3) {
    clock.advance(3000);
    do await setTimeout(10);
    while (travelling.size > 0);
  }
  return passed;
}

module.exports = { PROBE, pass, probesAnswered };
