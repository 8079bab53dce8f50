'use strict';

// Tokens are signed here with node:crypto alone, so that jose is not checked against itself.
const crypto = require('node:crypto');
const { typed } = require('./gateway');

const PACKAGE = 'envoy.extensions.filters.http.jwt_authn.v3';
const CURVES = { ES256: 'P-256', ES384: 'P-384', ES512: 'P-521' };

const encode = value =>
  Buffer.from(typeof value === 'string' ? value : JSON.stringify(value)).toString('base64url');
const inSeconds = seconds => Math.floor(Date.now() / 1000) + seconds;

function generateKeys(alg, modulusLength) {
  if (alg.startsWith('HS')) {
    const secret = crypto.createSecretKey(crypto.randomBytes(64));
    return { publicKey: secret, privateKey: secret };
  }
  if (alg === 'EdDSA') return crypto.generateKeyPairSync('ed25519');
  if (CURVES[alg]) return crypto.generateKeyPairSync('ec', { namedCurve: CURVES[alg] });
  return crypto.generateKeyPairSync('rsa', { modulusLength });
}

function signature(alg, key, text) {
  const digest = alg === 'EdDSA' ? null : `sha${alg.slice(2)}`;
  if (alg.startsWith('HS')) return crypto.createHmac(digest, key).update(text).digest();
  const { RSA_PKCS1_PSS_PADDING: padding, RSA_PSS_SALTLEN_DIGEST: saltLength } = crypto.constants;
  const pss = alg.startsWith('PS') && { padding, saltLength };
  return crypto.sign(digest, Buffer.from(text), { key, dsaEncoding: 'ieee-p1363', ...pss });
}

/**
 * An issuer with one key. `sign(claims, header)` gives a token whose subject is `ann` unless the
 * claims say otherwise, and `provider(fields)` a JwtProvider that has the key inline.
 */
function createIssuer(issuer = 'shop', { alg = 'ES256', kid = 'k1', modulusLength = 2048 } = {}) {
  const { publicKey, privateKey } = generateKeys(alg, modulusLength);
  const jwk = { ...publicKey.export({ format: 'jwk' }), kid };
  return {
    jwk,
    publicKey,
    sign(claims, header) {
      const payload = { iss: issuer, sub: 'ann', ...claims };
      const text = `${encode({ alg, kid, ...header })}.${encode(payload)}`;
      return `${text}.${signature(alg, privateKey, text).toString('base64url')}`;
    },
    provider: fields => ({ issuer, local_jwks: { inline_string: keySet(jwk) }, ...fields }),
  };
}

const keySet = (...keys) => JSON.stringify({ keys });
const bearer = token => ({ authorization: `Bearer ${token}` });

/** The filter `jwt`. Without `rules` of its own, every request needs a token from the first provider. */
function jwtFilter(providers, { requires, ...fields } = {}) {
  const first = { provider_name: Object.keys(providers)[0] };
  const rules = [{ match: { prefix: '/' }, requires: requires ?? first }];
  return {
    name: 'jwt',
    typed_config: typed(`${PACKAGE}.JwtAuthentication`, { providers, rules, ...fields }),
  };
}

/** The fields of a route that overrides the filter `jwt`. */
const jwtOverride = fields => ({
  typed_per_filter_config: { jwt: typed(`${PACKAGE}.PerRouteConfig`, fields) },
});

const ALLOW_MISSING = { allow_missing: {} };
const ALLOW_FAILED = { allow_missing_or_failed: {} };
const requirementsOf = list => ({
  requirements: list.map(each => (typeof each === 'string' ? { provider_name: each } : each)),
});
/** Each takes requirements, or the names of providers. */
const anyOf = (...list) => ({ requires_any: requirementsOf(list) });
const allOf = (...list) => ({ requires_all: requirementsOf(list) });

module.exports = {
  ALLOW_FAILED,
  ALLOW_MISSING,
  allOf,
  anyOf,
  bearer,
  createIssuer,
  encode,
  inSeconds,
  jwtFilter,
  jwtOverride,
  keySet,
};
