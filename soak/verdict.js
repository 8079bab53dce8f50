'use strict';

// Turns a finished run into its figures, and the promises that it broke.
const MIB = 2 ** 20;
/** How far each may rise and still be flat. */
const SLACK = { heap: 1.5 * MIB, handles: 20 };
/** A short run ends while V8 is still adding bytecode and feedback to the heap. */
const WARM_UP = { seconds: 600, slack: { ...SLACK, heap: 4 * MIB } };

const count = value => value.toLocaleString('en-US');
const mebibytes = bytes => `${(bytes / MIB).toFixed(1)} MiB`;
const sum = values => values.reduce((total, value) => total + value, 0);

/**
 * The lowest sample of the run's second quarter, and of its last. The first is warm-up. Calls in
 * flight raise a sample, but only a leak raises the floor.
 */
function floors(samples, key) {
  const quarter = Math.ceil(samples.length / 4);
  const lowest = part => Math.min(...part.map(sample => sample[key]));
  return [lowest(samples.slice(quarter, 2 * quarter)), lowest(samples.slice(-quarter))];
}

function leaks({ name, samples }, seconds) {
  const slacks = seconds < WARM_UP.seconds ? WARM_UP.slack : SLACK;
  return Object.entries(slacks).flatMap(([key, slack]) => {
    const [early, late] = floors(samples, key);
    return late - early > slack ? [`The ${key} of ${name} grew from ${early} to ${late}`] : [];
  });
}

function audit({ ledger, clusterOf, controlPlane }, { name, answers }) {
  const made = new Map();
  for (const [backend, calls] of answers) {
    const cluster = clusterOf.get(backend);
    made.set(cluster, (made.get(cluster) ?? 0) + calls);
  }
  return ledger.audit(name, made, bytes => controlPlane.decodeLoad(bytes));
}

async function judge(mesh, { seconds, faults, bad, quota }) {
  const { clients } = mesh;
  const audits = await mesh.each(client => audit(mesh, client));
  const total = key => count(sum(audits.map(result => result[key])));
  const done = { calls: sum(clients.map(({ calls }) => calls)), faults: sum([...faults.values()]) };
  const trend = (title, key, show) =>
    clients.map(({ name, samples }) => [
      `${title}, ${name}`,
      floors(samples, key).map(show).join(' → '),
    ]);
  const rows = [
    ['Seconds', count(Math.round(seconds))],
    ['Calls', count(done.calls)],
    ['Calls that failed', count(bad.failed)],
    ['Calls that reached a wrong backend', count(bad.wrong)],
    ['Faults', count(done.faults)],
    ...[...faults].map(([name, times]) => [`· ${name}`, count(times)]),
    ...trend('Heap', 'heap', mebibytes),
    ...trend('Handles', 'handles', count),
    ['Load-report streams broken', total('brokenStreams')],
    ['Reports lost with them', total('lostReports')],
    ['Calls in the reports lost', total('lostCalls')],
    ['Calls in the reports received', total('reported')],
    ['Attempts that grpc-js sent again', total('resent')],
  ];
  const problems = [
    ...(bad.failed ? [`${bad.failed} calls failed`] : []),
    ...(bad.wrong ? [`${bad.wrong} calls reached a wrong backend`] : []),
    ...Object.keys(quota)
      .filter(key => done[key] < quota[key])
      .map(key => `There was time for only ${done[key]} of ${quota[key]} ${key}`),
    ...clients.flatMap(client => leaks(client, seconds)),
    ...audits.flatMap(result => result.problems),
  ];
  return { rows, problems };
}

/** In Markdown, laid out as Prettier would. */
function table(rows) {
  const all = [['Figure', 'Result'], ...rows];
  const [left, right] = [0, 1].map(column => Math.max(...all.map(row => row[column].length)));
  all.splice(1, 0, ['-'.repeat(left), `${'-'.repeat(right - 1)}:`]);
  return all
    .map(([name, value]) => `| ${name.padEnd(left)} | ${value.padStart(right)} |`)
    .join('\n');
}

module.exports = { judge, leaks, table };
