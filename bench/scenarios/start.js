const assert = require('node:assert/strict');
const { execFile } = require('node:child_process');
const { promisify } = require('node:util');
const { service } = require('xds-mesh/testing');
const { INCUMBENT, OURS, PLAIN, Rig, median } = require('../support/rig');
const { now } = require('../support/worker');

const PROGRAM = require.resolve('../processes/first-reply');
/** Containers run Node with a heap limit. */
const HEAP_LIMIT = '--max-old-space-size=512';

exports.start = ({ contenders, size }) =>
  Rig.run(async rig => {
    const [address] = await rig.backends.open(1);
    await rig.plane.push(service('orders', [address]));
    await rig.plane.warmUp(size(300, 1));
    const env = { ...process.env, ...(await rig.env()) };
    const runs = new Map(contenders(OURS, PLAIN, INCUMBENT).map(contender => [contender, []]));
    for (let i = 0; i < size(15, 1); i++) {
      for (const [contender, results] of runs) {
        const target = contender === PLAIN ? address : 'xds:///orders';
        const args = [HEAP_LIMIT, PROGRAM, contender, target];
        const startedAt = now();
        const { stdout } = await promisify(execFile)(process.execPath, args, { env });
        const { at, rss, answer } = JSON.parse(stdout);
        assert.equal(answer, address);
        results.push({ ms: at - startedAt, rss });
      }
    }
    return [...runs].flatMap(([contender, results]) => [
      ['startTime', contender, median(results.map(({ ms }) => ms))],
      ['startMemory', contender, median(results.map(({ rss }) => rss)) / 1e6],
    ]);
  });
