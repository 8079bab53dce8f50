'use strict';

const fs = require('node:fs');
const path = require('node:path');
const { ROOTS, secrets } = require('../test/interop/security/shapes');
const { createAuthority } = require('../test/support/certificates');

const REFRESH_MS = 100;
const CLIENT = 'client';

const spiffe = name => `spiffe://soak.test/${name}`;

/** The clients' certificate and roots, both as files and as secrets. */
class Identity {
  #directory;
  #generation = 0;

  constructor(directory) {
    this.#directory = directory;
  }

  nextAuthority() {
    return createAuthority({ commonName: `Soak CA ${++this.#generation}` });
  }

  /** Takes a certificate from `authority`, and trusts only it and `others`. */
  adopt(authority, others) {
    const roots = [...new Set([authority, ...others])].map(({ cert }) => cert).join('');
    const pair = authority.issue({ uri: [spiffe(CLIENT)] });
    this.authority = authority;
    this.secrets = secrets({ roots, identities: { [CLIENT]: pair } });
    // Half a bundle would be a valid bundle. The pair is overwritten in place, so it can be torn.
    fs.writeFileSync(this.#file('roots.new'), roots);
    fs.renameSync(this.#file('roots.new'), this.#file('roots.pem'));
    fs.writeFileSync(this.#file('key.pem'), pair.key);
    fs.writeFileSync(this.#file('cert.pem'), pair.cert);
  }

  get providers() {
    const watcher = files => ({
      plugin_name: 'file_watcher',
      config: { ...files, refresh_interval: `${REFRESH_MS / 1000}s` },
    });
    return {
      [ROOTS]: watcher({ ca_certificate_file: this.#file('roots.pem') }),
      [CLIENT]: watcher({
        certificate_file: this.#file('cert.pem'),
        private_key_file: this.#file('key.pem'),
      }),
    };
  }

  #file(name) {
    return path.join(this.#directory, name);
  }
}

module.exports = { CLIENT, Identity, REFRESH_MS, spiffe };
