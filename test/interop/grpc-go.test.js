'use strict';

// Runs the tables of comparison/ with grpc-go and with xds-mesh, on one go-control-plane.
const { readFileSync } = require('node:fs');
const { join } = require('node:path');
const t = require('tap');
const { until } = require('../support/caller');
const callTable = require('./comparison/calls');
const { REASONS, expectedOf, titleOf } = require('./comparison/differences');
const { startFleet } = require('./comparison/fleet');
const resourceTable = require('./comparison/resources');
const ringHash = require('./comparison/ring-hash');
const { TARGET, snapshotOf } = require('./comparison/shapes');
const shareTable = require('./comparison/shares');

const SAMPLE = 1500;
const SMALL_SAMPLE = 60;

/** By Chernoff's bound, calls drawn with the chance `share` fail this less than once in 10^9. */
function isLikelyDraw(count, share) {
  const seen = count / SAMPLE;
  const divergence =
    seen * Math.log(seen / share) + (1 - seen) * Math.log((1 - seen) / (1 - share));
  return SAMPLE * divergence <= Math.log(2 / 1e-9);
}

/** Not quite exact, because grpc-go starts its turns afresh when it rebuilds its picker. */
const isFairTurn = (count, share) => Math.abs(count - share * SMALL_SAMPLE) <= 2;

t.setTimeout(300_000);

/** `read(channel)` for every client at once, by client name. */
async function byClient(channels, read) {
  const entries = channels.map(async channel => [channel.name, await read(channel)]);
  return Object.fromEntries(await Promise.all(entries));
}

async function tally(channel, count, call = {}) {
  const counts = {};
  for (const { result } of await channel.calls(Array(count).fill(call))) {
    counts[result] = (counts[result] ?? 0) + 1;
  }
  return counts;
}

const kinds = counts => Object.keys(counts).sort().join(' ');

t.test('both clients accept and reject the same resources', async t => {
  const fleet = await startFleet(t);
  const { backends } = fleet;
  const baseline = snapshotOf(backends, { members: [backends.f] }).flat(Infinity);
  const nameOf = resource => `${resource['@type']} ${resource.name ?? resource.cluster_name}`;

  for (const [type, rows] of Object.entries(resourceTable(backends))) {
    await t.test(`${rows.length} of type ${type}`, async t => {
      await fleet.controlPlane.setSnapshot(baseline);
      const channels = await fleet.dial(t, TARGET);
      for (const channel of channels) t.strictSame(await tally(channel, 1), { f: 1 });

      for (const [title, resource, expected] of rows) {
        const others = baseline.filter(other => nameOf(other) !== nameOf(resource));
        const errors = await fleet.verdicts([others, resource], resource['@type']);
        const wanted = await byClient(channels, channel =>
          expectedOf(expected, channel) === 'ACK' ? 'ACK' : 'NACK',
        );
        const found = await byClient(channels, channel => {
          const error = errors[channel.name];
          const cause = channel.side === 'ours' && expectedOf(expected, channel);
          if (error === null) return 'ACK';
          return cause instanceof RegExp && !cause.test(error) ? 'NACK for another cause' : 'NACK';
        });
        t.strictSame(found, wanted, titleOf(title, expected), { errors });
      }
    });
  }
});

t.test('both clients give a call the same backend or status', async t => {
  const fleet = await startFleet(t);
  for (const [title, config, ...pairs] of callTable(fleet.backends)) {
    await t.test(title, async t => {
      await fleet.controlPlane.setSnapshot(snapshotOf(fleet.backends, config));
      const channels = await fleet.dial(t, TARGET);
      for (const [call, expected, options] of pairs) {
        const outcomes = await byClient(channels, async ({ calls }) => (await calls([call]))[0]);
        const wanted = await byClient(channels, channel => {
          const fields = expectedOf(expected, channel);
          return typeof fields === 'string' ? { result: fields } : fields;
        });
        const found = await byClient(channels, ({ name }) => {
          const tookAtLeastMs = Math.min(outcomes[name].elapsedMs, wanted[name].tookAtLeastMs);
          const outcome = { ...outcomes[name], tookAtLeastMs };
          return Object.fromEntries(Object.keys(wanted[name]).map(key => [key, outcome[key]]));
        });
        t.strictSame(found, wanted, titleOf(JSON.stringify(call), expected), {
          outcomes,
          ...options,
        });
      }
    });
  }
});

t.test('both clients send each of 1,000 ring-hash keys to the same backend', async t => {
  const fleet = await startFleet(t);
  const calls = ringHash.KEYS.map(metadata => ({ metadata }));
  for (const scenario of ringHash.scenarios(fleet.backends)) {
    await t.test(titleOf(scenario.title, scenario.hashed), async t => {
      const config = { ...scenario, action: { hash_policy: scenario.hash } };
      await fleet.controlPlane.setSnapshot(snapshotOf(fleet.backends, config));
      await byClient(await fleet.dial(t, TARGET), async channel => {
        const hashed = expectedOf(scenario.hashed, channel);
        const wanted = await ringHash.expectedBackends({ ...scenario, hashed }, fleet.xxh64);
        const outcomes = await channel.calls(calls);
        const astray = wanted.filter((name, i) => outcomes[i].result !== name);
        t.equal(astray.length, 0, `${channel.name} sends no key elsewhere`);
      });
    });
  }
});

t.test('both clients share calls alike under weights and failover', async t => {
  const fleet = await startFleet(t);
  const { backends, controlPlane, servers } = fleet;

  async function checkStep(t, channel, { call, shares, inTurn, lossless }) {
    const meanwhile = {};
    let last;
    await until(async () => {
      Object.assign(meanwhile, (last = await tally(channel, SMALL_SAMPLE, call)));
      return kinds(last) === kinds(shares);
    }).catch(error => {
      throw new Error(`${channel.name} stays at ${JSON.stringify(last)}`, { cause: error });
    });
    // grpc-go now and then fails a call as its routes move to a new cluster.
    if (lossless && channel.side === 'ours') {
      const failures = Object.keys(meanwhile).filter(result => !backends[result]);
      t.strictSame(failures, [], `${channel.name} fails no call during the change`);
    }

    const drawn = !inTurn && Object.keys(shares).length > 1;
    const [size, fits] = drawn ? [SAMPLE, isLikelyDraw] : [SMALL_SAMPLE, isFairTurn];
    const counts = await tally(channel, size, call);
    const total = Object.values(shares).reduce((sum, share) => sum + share);
    const near = ([result, share]) => fits(counts[result], share / total);
    const title = `${channel.name} shares calls as ${JSON.stringify(shares)}`;
    t.ok(kinds(counts) === kinds(shares) && Object.entries(shares).every(near), title, { counts });
  }

  for (const [title, ...steps] of shareTable(backends)) {
    await t.test(title, async t => {
      for (const name of 'abcd') await servers.send('up', name);
      let channels;
      for (const step of steps) {
        if (step.config) await controlPlane.setSnapshot(snapshotOf(backends, step.config));
        for (const { name } of step.down ?? []) await servers.send('down', name);
        for (const { name } of step.up ?? []) await servers.send('up', name);
        channels ??= await fleet.dial(t, TARGET);
        await byClient(channels, channel => checkStep(t, channel, step));
      }
    });
  }
});

t.test('circuit_breaking: both clients keep to the limit as it changes', async t => {
  const { backends, controlPlane, servers, dial } = await startFleet(t);
  const HOLD = { metadata: { hold: '1' } };
  const publish = (max_requests, backend) => {
    const cluster = { circuit_breakers: { thresholds: [{ max_requests }] } };
    // The service name moves with the limit, so the backend that answers shows which is in force.
    cluster.eds_cluster_config = { eds_config: { ads: {} }, service_name: backend };
    return controlPlane.setSnapshot(snapshotOf(backends, { members: [], cluster }));
  };
  let channels;
  for (const [limit, backend] of [
    [5, 'a'],
    [8, 'b'],
  ]) {
    await publish(limit, backend);
    channels ??= await dial(t, TARGET);
    for (const channel of channels) {
      await until(async () => (await tally(channel, 1))[backend]);
      const held = tally(channel, limit, HOLD);
      await until(async () => (await servers.send('held')) === limit);
      t.strictSame(await tally(channel, 10), { UNAVAILABLE: 10 }, `${channel.name} refuses more`);
      await servers.send('release');
      t.strictSame(await held, { [backend]: limit }, `${channel.name} allows ${limit}`);
    }
  }
});

t.test('the manual gives every reason to differ', async t => {
  const manual = readFileSync(join(__dirname, '../../docs/compatibility.md'), 'utf8');
  for (const reason of Object.values(REASONS)) t.ok(manual.includes(`| ${reason} `), reason);
});
