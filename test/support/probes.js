// A client asks whether its control plane is there before it says that a resource is not. A test
// that has moved a manual clock waits here for the answer, and so for any such verdict.
const { setImmediate: turn } = require('node:timers/promises');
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

/**
 * Moves `clock` on in steps of 3 s, until `isDone` or for `seconds`, and gives the seconds that
 * passed. The client lets 50 ms of real time pass for each step that a probe is out.
 */
async function pass(clock, seconds, isDone = () => false) {
  let passed = 0;
  for (; passed < seconds && !isDone(); passed += 3) {
    clock.advance(3000);
    await new Promise(resolve => systemClock.after(60, resolve));
  }
  return passed;
}

module.exports = { PROBE, pass, probesAnswered };
