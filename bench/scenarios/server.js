const assert = require('node:assert/strict');
const { status } = require('@grpc/grpc-js');
const { serverListener } = require('xds-mesh/testing');
const { CALLER, MUTUAL_TLS, freeAddress, runWithCertificates } = require('../support/mutual-tls');
const { OURS, PLAIN, median, range } = require('../support/rig');

const ALLOWED = { 'x-role': 'reader' };
const RBAC = 'type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC';

/** Half are for other callers. The rest must be checked on every call, and only the last allows. */
function policy(i, isLast) {
  const exact = i % 2 === 0 && !isLast ? `spiffe://bench/other${i}` : CALLER;
  const rules = [
    { url_path: { path: { exact: `/bench.Service/${isLast ? 'Call' : `Method${i}`}` } } },
    { header: { name: 'x-role', string_match: { exact: 'reader' } } },
  ];
  return {
    principals: [{ authenticated: { principal_name: { exact } } }],
    permissions: [{ and_rules: { rules } }],
  };
}

function listenerFor(address) {
  const entries = range(100, i => [`p${String(i).padStart(2, '0')}`, policy(i, i === 99)]);
  const rules = { action: 'ALLOW', policies: Object.fromEntries(entries) };
  return serverListener(address, {
    tls: MUTUAL_TLS,
    filters: [{ name: 'rbac', typed_config: { '@type': RBAC, rules } }],
  });
}

async function measure(rig, { pems, callerPems, env }, { contenders, size }) {
  const caller = rig.start('tls-caller.js');
  await caller.useCertificate(callerPems);

  const runs = new Map();
  for (const contender of contenders(OURS, PLAIN)) {
    const address = await freeAddress();
    await rig.plane.push(listenerFor(address));
    const server = rig.start('server.js', { env, execArgv: ['--expose-gc'] });
    await server.start(contender, address, pems);
    await caller.calls(address, ALLOWED, size(8000, 10));
    runs.set(contender, { address, server, results: [] });
  }
  for (let i = 0; i < size(15, 1); i++) {
    for (const { address, server, results } of runs.values()) {
      const before = await server.cpu();
      await caller.calls(address, ALLOWED, size(800, 10));
      results.push((((await server.cpu()) - before) * 1000) / size(800, 10));
    }
  }

  const { address, server } = runs.get(OURS);
  assert.equal(await caller.statusOf(address, { 'x-role': 'other' }), status.PERMISSION_DENIED);
  await caller.shortConnections(address, ALLOWED, size(500, 2));
  const before = await server.heap();
  await caller.shortConnections(address, ALLOWED, size(10_000, 5));
  return [
    ...[...runs].map(([contender, { results }]) => ['serverCpu', contender, median(results)]),
    ['connectionHeap', OURS, ((await server.heap()) - before) / 1e6],
  ];
}

exports.server = run => runWithCertificates((rig, tls) => measure(rig, tls, run));
