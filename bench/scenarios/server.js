const assert = require('node:assert/strict');
const { once } = require('node:events');
const fs = require('node:fs');
const net = require('node:net');
const os = require('node:os');
const path = require('node:path');
const { status } = require('@grpc/grpc-js');
const { serverListener } = require('xds-mesh/testing');
const { createAuthority } = require('../../test/support/certificates');
const { OURS, PLAIN, Rig, median, range } = require('../support/rig');

const CALLER = 'spiffe://bench/caller';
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
  const provider = { instance_name: 'default' };
  const common_tls_context = {
    tls_certificate_provider_instance: provider,
    validation_context: { ca_certificate_provider_instance: provider },
  };
  return serverListener(address, {
    tls: { common_tls_context, require_client_certificate: true },
    filters: [{ name: 'rbac', typed_config: { '@type': RBAC, rules } }],
  });
}

async function freeAddress() {
  const probe = net.createServer().listen(0, '127.0.0.1');
  await once(probe, 'listening');
  const { port } = probe.address();
  await once(probe.close(), 'close');
  return `127.0.0.1:${port}`;
}

async function measure(rig, directory, { contenders, size }) {
  const authority = createAuthority();
  const pems = { ca: authority.cert, ...authority.issue({ dns: ['bench'] }) };
  const file = name => {
    fs.writeFileSync(path.join(directory, name), pems[name]);
    return path.join(directory, name);
  };
  const config = {
    certificate_file: file('cert'),
    private_key_file: file('key'),
    ca_certificate_file: file('ca'),
  };
  const env = await rig.env(undefined, {
    certificate_providers: { default: { plugin_name: 'file_watcher', config } },
  });
  const caller = rig.start('tls-caller.js');
  await caller.useCertificate({ ca: authority.cert, ...authority.issue({ uri: [CALLER] }) });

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

exports.server = async run => {
  const directory = fs.mkdtempSync(path.join(os.tmpdir(), 'xds-bench-'));
  try {
    return await Rig.run(rig => measure(rig, directory, run));
  } finally {
    fs.rmSync(directory, { recursive: true });
  }
};
