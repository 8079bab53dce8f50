'use strict';

// Runs the tables of security/ from each client to each server, of grpc-go and of xds-mesh.
const t = require('tap');
const decisions = require('./security/decisions');
const { startSecureFleet } = require('./security/fleet');
const { ACCEPTED, REFUSED } = require('./security/handshakes');
const listeners = require('./security/listeners');
const { secretSource } = require('./security/shapes');

t.setTimeout(180_000);

/** Every pair of client and server gets this result. */
function allGet(t, outcomes, wanted, title) {
  const byPair = read => Object.fromEntries(outcomes.map(o => [o.pair, read(o)]));
  t.strictSame(
    byPair(o => o.result),
    byPair(() => wanted),
    title,
    { details: byPair(o => o.details) },
  );
}

async function checkHandshakes(t, fleet, rows, sds) {
  for (const [title, tls, caller, { result, causes, onlyFrom, control }] of rows) {
    await t.test(title, async t => {
      const callers = control === undefined ? { caller } : { caller, control };
      const { call } = await fleet.deploy(t, () => ({ tls }), callers, sds);
      if ('control' in callers) allGet(t, await call('control'), 'OK', 'another caller is served');
      const outcomes = await call('caller');
      allGet(t, outcomes, result, result);
      for (const { pair, client, server, details } of causes ? outcomes : []) {
        if (onlyFrom && server.side !== onlyFrom) continue;
        t.match(details, causes[client.side], `${pair} names the cause`);
      }
    });
  }
  t.strictSame(fleet.controlPlane.nacks, [], 'no refusal is for a rejected resource');
}

t.test('both stacks accept and refuse the same peers', async t => {
  await checkHandshakes(t, await startSecureFleet(t), [...ACCEPTED, ...REFUSED]);
});

const SDS_ROWS = [...ACCEPTED, ...REFUSED].filter(([title]) =>
  /^mutual TLS|another CA|^a wrong SAN|^no client certificate/.test(title),
);
const SECRETS = '/envoy.service.secret.v3.SecretDiscoveryService';

for (const [title, apiType, sourceOf, method] of [
  ['ADS', 'GRPC', () => ({ ads: {} })],
  [
    'Delta SDS',
    'DELTA_GRPC',
    ({ controlPlane }) => secretSource('DELTA_GRPC', `127.0.0.1:${controlPlane.port}`),
    `${SECRETS}/DeltaSecrets`,
  ],
  [
    'SDS on a Unix socket',
    'GRPC',
    ({ socket }) => secretSource('GRPC', `unix://${socket}`),
    `${SECRETS}/StreamSecrets`,
  ],
]) {
  t.test(`the same holds when xds-mesh gets its certificates by ${title}`, async t => {
    const fleet = await startSecureFleet(t, { apiType });
    await checkHandshakes(t, fleet, SDS_ROWS, sourceOf(fleet));
    const { methods, responses } = fleet.controlPlane;
    t.ok(
      responses.some(({ typeUrl }) => typeUrl.endsWith('.Secret')),
      'secrets were sent',
    );
    const used = new Set(methods.filter(path => path.startsWith(SECRETS)));
    t.strictSame([...used], method ? [method] : [], 'on the stream that was named');
  });
}

t.test('both servers accept and reject the same Listeners', async t => {
  const review = await (await startSecureFleet(t)).startReview(t);
  for (const [title, change, expected] of listeners) {
    const errors = await review(change);
    if (expected === 'ACK') t.strictSame(errors, { go: null, ours: null }, title);
    else t.match(errors, { go: String, ours: expected }, title);
  }
});

const tlsOf = caller =>
  caller === 'plaintext' ? null : { identity: caller === 'anonymous' ? undefined : caller };

const count = decisions.flatMap(row => row.slice(2)).length;

t.test(`both servers make the same ${count} RBAC decisions`, async t => {
  const fleet = await startSecureFleet(t);
  const told = new Set();
  for (const [title, config, ...rows] of decisions) {
    await t.test(title, async t => {
      const callers = Object.fromEntries(rows.map(([caller]) => [caller, tlsOf(caller)]));
      const configure = typeof config === 'function' ? config : () => config;
      const { call } = await fleet.deploy(t, configure, callers);
      for (const [caller, request, result] of rows) {
        const outcomes = await call(caller, request);
        allGet(t, outcomes, result, `${caller} ${JSON.stringify(request)}: ${result}`);
        for (const { server, details } of outcomes) {
          if (server.side === 'ours' && result !== 'OK') told.add(details);
        }
      }
    });
  }
  t.strictSame(fleet.controlPlane.nacks, [], 'every policy is accepted');
  t.equal(told.size, 1, 'xds-mesh tells every denied caller the same', { told });
  t.match(fleet.warnings.join('\n'), /secret-policy-0/, 'and logs the policy');
});
