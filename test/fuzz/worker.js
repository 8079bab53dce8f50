'use strict';

// Feeds mutated inputs to the targets, and judges what comes out. run.js watches it from outside.
const dns = require('node:dns');
const fs = require('node:fs');
const net = require('node:net');
const { parentPort, workerData } = require('node:worker_threads');
const { createDice } = require('./dice');

const { TARGETS } = require(workerData.module);
const MAX_POOL = 400;
const MAX_KEPT_BYTES = 6000;
/** The engine's words for a bug, which a `catch` may have passed off as the input's fault. */
const BUG =
  /Cannot (read|set|convert|mix|destructure|use 'in'|assign|add|create)|is not (a function|iterable|defined)|Maximum call stack|Invalid (array|string|typed array|count|time|code point) |URI malformed|argument must be|is out of range\. It must|to a BigInt|\[object Object\]/;

/** Parsing must follow nothing that the input names. An attempt is stopped, and is a fault. */
let trespass;
function forbid(holder, names, isAllowed = () => false) {
  for (const name of names) {
    const original = holder[name];
    holder[name] = function (...args) {
      if (isAllowed(args[0])) return original.apply(this, args);
      throw (trespass = new Error(`the parser called ${name}`));
    };
  }
}
const isLazyLoad = () => new Error().stack.split('\n', 6).join().includes('node:internal/modules');
forbid(net.Socket.prototype, ['connect']);
for (const api of [dns, dns.promises]) forbid(api, ['lookup', 'resolve4', 'resolve6']);
forbid(fs, ['open', 'readFile', 'stat', 'statSync', 'existsSync', 'watch']);
forbid(fs, ['openSync', 'readFileSync'], isLazyLoad);
forbid(fs.promises, ['open', 'readFile', 'stat']);

/** The path to a NaN, which every comparison would let through, or to the words of a bug. */
function flawIn(value, seen = new Set()) {
  if (Number.isNaN(value)) return ' is NaN';
  if (typeof value === 'string') return BUG.test(value) ? ` says ${value}` : undefined;
  if (typeof value !== 'object' || !value || ArrayBuffer.isView(value) || seen.has(value)) return;
  seen.add(value);
  for (const [key, item] of value instanceof Map ? value : Object.entries(value)) {
    const flaw = flawIn(item, seen);
    if (flaw) return `.${key}${flaw}`;
  }
}

function judge(target, bytes, input) {
  trespass = undefined;
  try {
    const flaw = flawIn(target.parse(bytes, input));
    return { fault: trespass?.stack ?? (flaw && `the value${flaw}`) };
  } catch (error) {
    const isFair = !trespass && target.refusal(error) && !BUG.test(error.message);
    return isFair ? { refusal: error.message } : { fault: (trespass ?? error).stack };
  }
}

/** A message without what varies from one input to the next. */
const kindOf = text => text.replace(/"(\\.|[^"])*"?|\d+/g, '').slice(-160);

function fuzz(name, { seed, inputs, progress, current }) {
  const dice = createDice(seed);
  const target = TARGETS[name](dice);
  const pool = [...target.seeds];
  const refusals = new Set();
  const faults = new Map();
  let accepted = 0;
  for (let count = 0; count < inputs; count++) {
    let input = dice.pick(dice.oneIn(3) ? target.seeds : pool);
    do input = target.mutate(input);
    while (dice.oneIn(4));
    const bytes = target.write(input);
    progress[1] = bytes.copy(current);
    Atomics.add(progress, 0, 1);
    const { fault, refusal } = judge(target, bytes, input);
    if (fault) {
      const kind = kindOf(fault);
      if (!(faults.get(kind)?.input.length <= bytes.length))
        faults.set(kind, { fault, input: bytes });
      continue;
    }
    // What was accepted, or refused in a new way, is a base for going further.
    const isNew = !refusal || refusals.size < refusals.add(kindOf(refusal)).size;
    if (!refusal) accepted++;
    if (isNew && bytes.length < MAX_KEPT_BYTES && (!refusal || dice.oneIn(4))) {
      pool[pool.length < MAX_POOL ? pool.length : dice.below(MAX_POOL)] = input;
    }
  }
  return { inputs, accepted, faults: [...faults.values()] };
}

parentPort.on('message', ({ name, ...job }) => parentPort.postMessage(fuzz(name, job)));
parentPort.postMessage(Object.keys(TARGETS));
