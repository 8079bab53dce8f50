// What the scenarios that measure a server share: its certificates, and an address for it.
const { once } = require('node:events');
const fs = require('node:fs');
const net = require('node:net');
const os = require('node:os');
const path = require('node:path');
const { createAuthority } = require('../../test/support/certificates');
const { Rig } = require('./rig');

const CALLER = 'spiffe://bench/ns/shop/sa/caller';
const PROVIDER = { instance_name: 'default' };
/** A DownstreamTlsContext. */
const MUTUAL_TLS = {
  common_tls_context: {
    tls_certificate_provider_instance: PROVIDER,
    validation_context: { ca_certificate_provider_instance: PROVIDER },
  },
  require_client_certificate: true,
};

async function freeAddress() {
  const probe = net.createServer().listen(0, '127.0.0.1');
  await once(probe, 'listening');
  const { port } = probe.address();
  await once(probe.close(), 'close');
  return `127.0.0.1:${port}`;
}

/**
 * Runs `body(rig, { pems, callerPems, env })`. `env` has a bootstrap whose certificate provider
 * serves `pems`.
 */
async function runWithCertificates(body) {
  const directory = fs.mkdtempSync(path.join(os.tmpdir(), 'xds-bench-'));
  const authority = createAuthority();
  const pems = { ca: authority.cert, ...authority.issue({ dns: ['bench'] }) };
  const callerPems = { ca: authority.cert, ...authority.issue({ uri: [CALLER] }) };
  const file = name => {
    fs.writeFileSync(path.join(directory, name), pems[name]);
    return path.join(directory, name);
  };
  try {
    const config = {
      certificate_file: file('cert'),
      private_key_file: file('key'),
      ca_certificate_file: file('ca'),
    };
    const certificate_providers = { default: { plugin_name: 'file_watcher', config } };
    return await Rig.run(async rig =>
      body(rig, { pems, callerPems, env: await rig.env(undefined, { certificate_providers }) }),
    );
  } finally {
    fs.rmSync(directory, { recursive: true });
  }
}

module.exports = { CALLER, MUTUAL_TLS, freeAddress, runWithCertificates };
