'use strict';

const { setTimeout: sleep } = require('node:timers/promises');

/** Only a hang takes this long, however busy the machine. */
const PATIENCE_MS = 60_000;
const POLL_MS = 20;

/** Resolves once `condition`, which may be async, holds. */
async function until(condition, what) {
  const deadline = performance.now() + PATIENCE_MS;
  while (!(await condition())) {
    if (performance.now() > deadline) throw new Error(`Gave up waiting for ${what}`);
    await sleep(POLL_MS);
  }
}

module.exports = { PATIENCE_MS, until };
