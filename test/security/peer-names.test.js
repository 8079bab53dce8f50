'use strict';

const { X509Certificate } = require('node:crypto');
const t = require('tap');
const { readAltNames } = require('../../dist/security/peer-names');
const { checkPeerNames } = require('../../dist/security/peer-names');
const { createAuthority } = require('../support/certificates');

const UPN = '1.3.6.1.4.1.311.20.2.3';
const TRICKY = 'spiffe://a/b", DNS:admin.test, URI:"c';
const ca = createAuthority();
const derOf = names => new X509Certificate(ca.issue(names).cert).raw;
const certificate = derOf({
  otherName: [{ type: UPN, value: 'zoë@corp' }],
  email: ['ops@example.test'],
  dns: ['*.Example.test'],
  uri: [TRICKY],
  ip: ['10.0.0.1', '2001:db8:0:0:0:0:0:1'],
});

t.test('every kind of name is read whole, even with commas and quotes in it', async t => {
  t.strictSame(readAltNames(certificate), [
    { type: 'OTHER_NAME', oid: UPN, value: 'zoë@corp' },
    { type: 'EMAIL', value: 'ops@example.test' },
    { type: 'DNS', value: '*.Example.test' },
    { type: 'URI', value: TRICKY },
    { type: 'IP_ADDRESS', value: '10.0.0.1' },
    { type: 'IP_ADDRESS', value: '2001:db8::1' },
  ]);
  t.strictSame(readAltNames(derOf({})), []);
});

t.test('a matcher accepts only names of its type, and a wildcard covers one label', async t => {
  const accepts = (value, rest, der = certificate) =>
    !checkPeerNames(der, [{ matcher: { kind: 'exact', value, ignoreCase: false }, ...rest }]);
  t.ok(accepts('api.example.test', { type: 'DNS' }));
  t.ok(accepts('API.example.test.'));
  t.ok(accepts('2001:db8::1'));
  t.ok(accepts('zoë@corp', { type: 'OTHER_NAME', oid: UPN }));
  for (const name of [
    'example.test',
    '.example.test',
    'a.b.example.test',
    'admin.test',
    'zoë@corp',
  ]) {
    t.notOk(accepts(name), name);
  }
  t.notOk(accepts('10.0.0.1', { type: 'DNS' }));
  t.notOk(accepts('zoë@corp', { type: 'OTHER_NAME', oid: '1.2.3' }));
  t.notOk(accepts('named', {}, derOf({ commonName: 'named' })), 'a common name does not count');
});

t.test('a damaged certificate never makes the reader throw', async t => {
  t.doesNotThrow(() => {
    for (let at = 0; at < certificate.length; at++) {
      readAltNames(certificate.subarray(0, at));
      for (const byte of [0, 0x80, 0x84, 0xff]) {
        readAltNames(Buffer.from(certificate).fill(byte, at, at + 1));
      }
    }
  });
});
