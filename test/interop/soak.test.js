'use strict';

const { execFile } = require('node:child_process');
const t = require('tap');
const { Lane } = require('../../soak/lane');
const { Ledger } = require('../../soak/ledger');
const { leaks } = require('../../soak/verdict');

t.setTimeout(400_000);

t.test('30 s of the soak keeps every promise', async t => {
  const args = [require.resolve('../../soak/run'), '--seconds=30', '--faults-per-minute=60'];
  const { error, stdout, stderr } = await new Promise(resolve => {
    const child = execFile(process.execPath, args, (error, stdout, stderr) =>
      resolve({ error, stdout, stderr }),
    );
    t.teardown(() => void child.kill());
  });
  t.equal(error, null, 'it passes', { stdout, stderr });
  t.match(stdout, /Calls that failed +\| +0 \|/);
  t.match(stdout, /Reports lost with them +\| +[1-9]/, 'a report was lost, and accounted for');
});

t.test('the soak calls a backend wrong once its successor has answered', async t => {
  const lane = new Lane();
  lane.expect(['old']);
  t.ok(lane.end(lane.start(), 'old'));
  t.notOk(lane.end(lane.start(), 'new'), 'before it is announced');
  const early = lane.start();
  lane.expect(['new']);
  t.ok(lane.end(lane.start(), 'old'));
  t.ok(lane.end(lane.start(), 'new'));
  t.notOk(lane.end(lane.start(), 'old'));
  t.notOk(lane.hasMoved);
  t.ok(lane.end(early, 'old'), 'a call in flight may finish where it was');
  t.ok(lane.hasMoved);
});

t.test('the soak notices a miscounted call, and a second lost report', async t => {
  const load = { totalIssuedRequests: 10, totalSuccessfulRequests: 10 };
  const report = { clusterStats: [{ clusterName: 'a', upstreamLocalityStats: [load] }] };
  const problems = async ({ unread, calls, broken = true }) => {
    const ledger = new Ledger();
    const label = 'client 1';
    for (let i = 0; i < 2 + unread; i++) ledger.wrote({ label, bytes: '' });
    for (const request of [{}, report]) ledger.read({ label, request });
    if (broken) ledger.breakStreams();
    return (await ledger.audit('client', new Map([['a', calls]]), () => report)).problems;
  };
  t.strictSame(await problems({ unread: 1, calls: 20 }), []);
  t.match(await problems({ unread: 1, calls: 21 }), [/made 21 calls to a, but reported 20/]);
  t.match(await problems({ unread: 2, calls: 30 }), [/lost 2 reports/]);
  t.match(await problems({ unread: 1, calls: 20, broken: false }), [/lost 1 reports/]);
});

t.test('the soak tells a leak from a spike', async t => {
  const run = sample =>
    leaks({ name: 'a', samples: Array.from({ length: 40 }, (_, i) => sample(i)) }, 1200);
  t.strictSame(
    run(i => ({ heap: i % 3 ? 1e7 : 9e7, handles: i % 3 ? 30 : 90 })),
    [],
  );
  t.match(
    run(i => ({ heap: i * 1e5, handles: 30 })),
    [/heap/],
  );
  t.match(
    run(i => ({ heap: 1e7, handles: 2 * i })),
    [/handles/],
  );
});
