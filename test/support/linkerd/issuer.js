'use strict';

const { X509Certificate } = require('node:crypto');
const { DAY_MS } = require('../certificates');
const { decode, encode } = require('./wire');

const INVALID_ARGUMENT = 3;
const FAILED_PRECONDITION = 9;

const toDer = pem =>
  pem.match(/-----BEGIN[^]+?-----END CERTIFICATE-----/g).map(each => new X509Certificate(each).raw);

/** Serves `Certify`. A test steers it by setting its fields. */
class Issuer {
  /** Every request so far: `{ identity, token, csr, clientId }`, with the token as text. */
  requests = [];
  lifetimeMs = DAY_MS;
  now = Date.now;
  /** `{ code, details }` to refuse with. */
  failure;
  /** If set, the only token that is accepted. */
  token;
  /** Options of `authority.issue` that replace the right ones: `{ dns }`, `{ notAfter }`... */
  overrides;
  /** Turns the response into another, or into bytes. It may be async, to delay the answer. */
  edit = response => response;

  constructor(authority) {
    this.authority = authority;
  }

  async serve(bytes, call, peer) {
    const request = decode('identity.CertifyRequest', bytes);
    const { identity, certificateSigningRequest: der } = request;
    const token = request.token?.toString();
    this.requests.push({ identity, token, csr: der, ...peer });
    if (this.failure) return call.end(this.failure.code, this.failure.details);
    if (!identity || !token || !der) return call.end(INVALID_ARGUMENT, 'a field is missing');
    if (this.token && token !== this.token) return call.end(FAILED_PRECONDITION, 'unknown token');

    const { Pkcs10CertificateRequest } = require('@peculiar/x509');
    let csr;
    try {
      csr = new Pkcs10CertificateRequest(der);
      if (!(await csr.verify())) throw new Error('its signature is wrong');
    } catch (error) {
      return call.end(INVALID_ARGUMENT, `bad certificate request: ${error.message}`);
    }
    const names = csr.getExtension('2.5.29.17')?.names.toJSON() ?? [];
    if (names.length !== 1 || names[0].type !== 'dns' || names[0].value !== identity) {
      return call.end(FAILED_PRECONDITION, 'the request must have the identity as its one name');
    }
    const options = {
      commonName: identity,
      dns: [identity],
      publicKey: Buffer.from(csr.publicKey.rawData),
      notAfter: this.now() + this.lifetimeMs,
      ...this.overrides,
    };
    const [leafCertificate, ...intermediateCertificates] = toDer(
      this.authority.issue(options).cert,
    );
    const validUntil = { seconds: Math.floor(options.notAfter / 1000) };
    const response = await this.edit({ leafCertificate, intermediateCertificates, validUntil });
    call.send(encode('identity.CertifyResponse', response));
    call.end();
  }
}

module.exports = { Issuer };
