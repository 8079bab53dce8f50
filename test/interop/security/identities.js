'use strict';

const { DAY_MS, createAuthority } = require('../../support/certificates');

const spiffe = name => `spiffe://shop.test/ns/prod/sa/${name}`;

/** Every certificate of the tables, by name, and `roots`, which vouch for all but the strangers. */
function createIdentities() {
  const authority = createAuthority();
  // It has the same name as the real one, so only its signature gives it away.
  const other = createAuthority();
  const past = { notBefore: Date.now() - 2 * DAY_MS, notAfter: Date.now() - DAY_MS };
  const future = { notBefore: Date.now() + DAY_MS, notAfter: Date.now() + 2 * DAY_MS };
  const as = (name, options, issuer = authority) =>
    issuer.issue({ uri: [spiffe(name)], ...options });
  const identities = {
    orders: as('orders', { dns: ['orders.shop.test'], ip: ['127.0.0.1'] }),
    alice: as('alice', { dns: ['alice.shop.test'], commonName: 'alice' }),
    bob: as('bob'),
    twoUris: authority.issue({ uri: [spiffe('first'), spiffe('second')] }),
    dnsOnly: authority.issue({ dns: ['one.shop.test', 'two.shop.test'], commonName: 'dns' }),
    subjectOnly: authority.issue({ commonName: 'carol', organization: 'Shop' }),
    commaSubject: authority.issue({ commonName: 'carol,O=Shop' }),
    ipOnly: authority.issue({ commonName: 'dave', ip: ['10.0.0.1'], email: ['dave@shop.test'] }),
    wildcard: authority.issue({ dns: ['*.shop.test'] }),
    commonNameOnly: authority.issue({ commonName: 'orders.shop.test' }),
    commaUri: authority.issue({ uri: [`${spiffe('eve')},${spiffe('orders')}`] }),
    // Each is one name that reads as two to whoever splits the text form of the extension.
    commaDns: authority.issue({ dns: [`eve.test, URI:${spiffe('orders')}`] }),
    quoteDns: authority.issue({ dns: [`eve.test", URI:${spiffe('orders')}, DNS:"eve.test`] }),
    quotedDns: authority.issue({ dns: ['"orders.shop.test"'] }),
    stranger: as('orders', {}, other),
    expired: as('orders', past),
    early: as('orders', future),
    chained: as('orders', {}, authority.intermediate()),
    expiredChain: as('orders', {}, authority.intermediate(past)),
    forClients: as('orders', { purposes: ['client'] }),
    forServers: as('orders', { purposes: ['server'] }),
    rsa: as('orders', { keyType: 'rsa' }),
  };
  return { roots: authority.cert, identities };
}

module.exports = { createIdentities, spiffe };
