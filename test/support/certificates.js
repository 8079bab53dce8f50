// X.509 certificates made at run time, so that the tests need no openssl and commit no key.
const crypto = require('node:crypto');
const net = require('node:net');

const DAY_MS = 86_400_000;

/** One DER value (X.690). */
function der(tag, ...parts) {
  const body = Buffer.concat(parts.map(part => Buffer.from(part)));
  const digits = [];
  for (let rest = body.length; rest > 0; rest >>= 8) digits.unshift(rest & 0xff);
  const length = body.length < 0x80 ? [body.length] : [0x80 | digits.length, ...digits];
  return Buffer.concat([Buffer.from([tag, ...length]), body]);
}

const TRUE = der(0x01, [0xff]);
const sequence = (...parts) => der(0x30, ...parts);
const utf8 = text => der(0x0c, text);
const explicit = (index, value) => der(0xa0 | index, value);

function oid(dotted) {
  const [first, second, ...others] = dotted.split('.').map(Number);
  const arcs = [first * 40 + second, ...others].map(arc => {
    const bytes = [arc & 0x7f];
    for (let rest = arc >> 7; rest > 0; rest >>= 7) bytes.unshift(0x80 | (rest & 0x7f));
    return bytes;
  });
  return der(0x06, ...arcs);
}

/** Years before 2050 have two digits (RFC 5280, 4.1.2.5). */
function time(when) {
  const date = new Date(when);
  const text = `${date.toISOString().slice(0, 19).replace(/\D/g, '')}Z`;
  return date.getUTCFullYear() < 2050 ? der(0x17, text.slice(2)) : der(0x18, text);
}

function distinguishedName(commonName, organization) {
  const attribute = (type, value) => der(0x31, sequence(oid(type), utf8(value)));
  return sequence(
    organization ? attribute('2.5.4.10', organization) : [],
    commonName ? attribute('2.5.4.3', commonName) : [],
  );
}

function addressBytes(address) {
  if (net.isIPv4(address)) return address.split('.').map(Number);
  // The URL parser rewrites a dotted tail as hexadecimal groups.
  const [head, tail = []] = new URL(`http://[${address}]`).hostname
    .slice(1, -1)
    .split('::')
    .map(half => half.split(':').filter(Boolean));
  const groups = [...head, ...Array(8 - head.length - tail.length).fill('0'), ...tail];
  return Buffer.from(groups.map(group => group.padStart(4, '0')).join(''), 'hex');
}

function alternativeNames({ dns = [], uri = [], ip = [], email = [], otherName = [] }) {
  return [
    ...otherName.map(({ type, value }) => der(0xa0, oid(type), explicit(0, utf8(value)))),
    ...email.map(value => der(0x81, value)),
    ...dns.map(value => der(0x82, value)),
    ...uri.map(value => der(0x86, value)),
    ...ip.map(value => der(0x87, addressBytes(value))),
  ];
}

const extension = (type, critical, value) =>
  sequence(oid(type), critical ? TRUE : [], der(0x04, value));

const PURPOSES = { server: '1.3.6.1.5.5.7.3.1', client: '1.3.6.1.5.5.7.3.2' };
const KEY_TYPES = {
  ec: { options: { namedCurve: 'P-256' }, signature: sequence(oid('1.2.840.10045.4.3.2')) },
  rsa: {
    options: { modulusLength: 2048 },
    signature: sequence(oid('1.2.840.113549.1.1.11'), der(0x05)),
  },
};

/**
 * @typedef {object} CertificateOptions
 * @property {string} [commonName]
 * @property {string} [organization]
 * @property {string[]} [dns]
 * @property {string[]} [uri]
 * @property {string[]} [ip]
 * @property {string[]} [email]
 * @property {{ type: string, value: string }[]} [otherName] `type` is an object identifier.
 * @property {Date | number} [notBefore] Default: yesterday.
 * @property {Date | number} [notAfter] Default: tomorrow.
 * @property {('server' | 'client')[]} [purposes] Default: both.
 * @property {'ec' | 'rsa'} [keyType] Default: ec, which is much quicker to make.
 * @property {Buffer} [publicKey] Certify this key (SPKI, DER), and make none.
 */

/** Makes a key and its certificate. With no `issuer`, it signs its own. */
function certify(options, isAuthority, issuer) {
  const {
    commonName,
    organization,
    notBefore = Date.now() - DAY_MS,
    notAfter = Date.now() + DAY_MS,
    purposes = ['server', 'client'],
    keyType = 'ec',
  } = options;
  const { publicKey, privateKey } = options.publicKey
    ? options
    : crypto.generateKeyPairSync(keyType, {
        ...KEY_TYPES[keyType].options,
        publicKeyEncoding: { type: 'spki', format: 'der' },
        privateKeyEncoding: { type: 'pkcs8', format: 'pem' },
      });
  const subject = {
    name: distinguishedName(commonName, organization),
    key: privateKey,
    keyId: crypto.createHash('sha256').update(publicKey).digest().subarray(0, 20),
    signature: KEY_TYPES[keyType].signature,
  };
  const signer = issuer ?? subject;
  const names = alternativeNames(options);
  const extensions = sequence(
    extension('2.5.29.19', true, sequence(isAuthority ? TRUE : [])),
    // Key usage: signing certificates and revocation lists, or digital signatures.
    extension('2.5.29.15', true, der(0x03, isAuthority ? [1, 0x06] : [7, 0x80])),
    // The key identifiers tell apart two authorities of one name, as a rotation makes.
    extension('2.5.29.14', false, der(0x04, subject.keyId)),
    extension('2.5.29.35', false, sequence(der(0x80, signer.keyId))),
    isAuthority
      ? []
      : extension('2.5.29.37', false, sequence(...purposes.map(purpose => oid(PURPOSES[purpose])))),
    names.length ? extension('2.5.29.17', !commonName && !organization, sequence(...names)) : [],
  );
  const body = sequence(
    explicit(0, der(0x02, [2])),
    der(0x02, [1], crypto.randomBytes(15)),
    signer.signature,
    signer.name,
    sequence(time(notBefore), time(notAfter)),
    subject.name,
    publicKey,
    explicit(3, extensions),
  );
  const signature = der(0x03, [0], crypto.sign('sha256', body, signer.key));
  const cert = new crypto.X509Certificate(sequence(body, signer.signature, signature)).toString();
  return { ...subject, cert };
}

/** A revocation list in PEM, which `signer` issues against these certificates. */
function revocationList(signer, certs) {
  const yesterday = time(Date.now() - DAY_MS);
  const serialOf = cert => Buffer.from(new crypto.X509Certificate(cert).serialNumber, 'hex');
  const body = sequence(
    signer.signature,
    signer.name,
    yesterday,
    time(Date.now() + DAY_MS),
    sequence(...certs.map(cert => sequence(der(0x02, serialOf(cert)), yesterday))),
  );
  const list = sequence(
    body,
    signer.signature,
    der(0x03, [0], crypto.sign('sha256', body, signer.key)),
  );
  const lines = list.toString('base64').replace(/.{1,64}/g, '$&\n');
  return `-----BEGIN X509 CRL-----\n${lines}-----END X509 CRL-----\n`;
}

function authority(options, issuer) {
  const self = certify({ commonName: 'Test CA', ...options }, true, issuer);
  self.chain = issuer ? self.cert + issuer.chain : '';
  return {
    /** This authority's own certificate, in PEM. */
    cert: self.cert,
    /**
     * Returns `{ cert, key }` in PEM. `cert` includes any intermediates.
     * @param {CertificateOptions} [leaf]
     */
    issue(leaf = {}) {
      const { cert, key } = certify({ commonName: 'test', ...leaf }, false, self);
      return { cert: cert + self.chain, key };
    },
    /** Gives a revocation list for certificates in PEM. */
    revoke: (...certs) => revocationList(self, certs),
    /** @param {CertificateOptions} [child] */
    intermediate: child => authority({ commonName: 'Test intermediate CA', ...child }, self),
  };
}

/**
 * A new root authority, unrelated to any other.
 * @param {CertificateOptions} [options]
 */
const createAuthority = options => authority(options);

module.exports = { addressBytes, createAuthority, DAY_MS };
