'use strict';

// Who may connect. A row is [title, the server's TLS, the cluster's TLS, the result].
const { spiffe } = require('./identities');

const OK = { result: 'OK' };
/** The client refuses, and each stack's error names the cause. */
const byClient = (go, ours) => ({ result: 'UNAVAILABLE', causes: { go, ours } });
/** The server refuses. Its reason need not reach the client, so `control` must get through. */
const BY_SERVER = { result: 'UNAVAILABLE', control: { identity: 'alice' } };

const WRONG_CA = byClient(/unknown authority/, /unable to (verify|get)|signature/i);
const WRONG_SAN = byClient(/do not match any of the accepted SANs/, /subject alternative name/);
const outOfDate = ours => byClient(/expired or is not yet valid/, ours);

const ORDERS = { exact: spiffe('orders') };
const serving = (identity, options) => ({ identity, ...options });
const SERVER = serving('orders');
const expecting = (...sans) => ({ identity: 'alice', sans });
const CLIENT = expecting(ORDERS);
const as = identity => ({ identity, sans: [ORDERS] });

const ACCEPTED = [
  ['mutual TLS', SERVER, CLIENT],
  ['no SAN matcher', SERVER, expecting()],
  ['the second of two matchers', SERVER, expecting({ exact: spiffe('bob') }, ORDERS)],
  ['the second of two SANs', serving('twoUris'), expecting({ exact: spiffe('second') })],
  ['a SAN by prefix', SERVER, expecting({ prefix: 'spiffe://shop.test/' })],
  ['a SAN by regex', SERVER, expecting({ safe_regex: { regex: 'spiffe://.*/orders' } })],
  ['a DNS SAN', SERVER, expecting({ exact: 'orders.shop.test' })],
  ['an IP SAN', SERVER, expecting({ exact: '127.0.0.1' })],
  ['an email SAN', serving('ipOnly'), expecting({ exact: 'dave@shop.test' })],
  ['a wildcard SAN', serving('wildcard'), expecting({ exact: 'orders.shop.test' })],
  [
    'a SAN with a comma, named whole',
    serving('commaUri'),
    expecting({ exact: `${spiffe('eve')},${spiffe('orders')}` }),
  ],
  ['a SAN with quotes, named whole', serving('quotedDns'), expecting({ prefix: '"orders.' })],
  ['intermediates at both ends', serving('chained'), as('chained')],
  ['RSA at both ends', serving('rsa'), as('rsa')],
  ['certificates with one purpose each', serving('forServers'), as('forClients')],
  ['TLS with no client certificate', serving('orders', { verifies: false }), as(undefined)],
  ['an optional client certificate, left out', serving('orders', { requires: false }), as()],
  ['plaintext where neither end asks for TLS', null, null],
].map(row => [...row, OK]);

const REFUSED = [
  ['a server of another CA', serving('stranger'), CLIENT, WRONG_CA],
  ['a client of another CA', SERVER, as('stranger'), BY_SERVER],
  ['a wrong SAN', serving('bob'), CLIENT, WRONG_SAN],
  ['a SAN that only starts alike', SERVER, expecting({ exact: spiffe('order') }), WRONG_SAN],
  ['a SAN in another case', SERVER, expecting({ exact: spiffe('ORDERS') }), WRONG_SAN],
  [
    'a common name in place of a SAN',
    serving('commonNameOnly'),
    expecting({ exact: 'orders.shop.test' }),
    WRONG_SAN,
  ],
  [
    'a wildcard SAN for two labels',
    serving('wildcard'),
    expecting({ exact: 'a.orders.shop.test' }),
    WRONG_SAN,
  ],
  ['the right name after a comma in a URI', serving('commaUri'), CLIENT, WRONG_SAN],
  ['the right name after a comma in a DNS SAN', serving('commaDns'), CLIENT, WRONG_SAN],
  ['the right name after a quote in a DNS SAN', serving('quoteDns'), CLIENT, WRONG_SAN],
  [
    'the right name in quotes',
    serving('quotedDns'),
    expecting({ exact: 'orders.shop.test' }),
    WRONG_SAN,
  ],
  // xds-mesh hangs up instead of serving an expired certificate, so no client sees that one.
  ['an expired server', serving('expired'), CLIENT, { ...outOfDate(/expired/), onlyFrom: 'go' }],
  ['an expired client', SERVER, as('expired'), BY_SERVER],
  ['a server that is not yet valid', serving('early'), CLIENT, outOfDate(/not valid yet/)],
  ['a client that is not yet valid', SERVER, as('early'), BY_SERVER],
  ["a server's expired intermediate", serving('expiredChain'), CLIENT, outOfDate(/expired/)],
  ["a client's expired intermediate", SERVER, as('expiredChain'), BY_SERVER],
  [
    "a server with a client's certificate",
    serving('forClients'),
    CLIENT,
    byClient(/key usage/, /purpose/),
  ],
  ["a client with a server's certificate", SERVER, as('forServers'), BY_SERVER],
  ['no client certificate', SERVER, as(undefined), BY_SERVER],
  ['a plaintext client', SERVER, null, BY_SERVER],
  [
    'a plaintext client, where a certificate is optional',
    serving('orders', { requires: false }),
    null,
    BY_SERVER,
  ],
  ['a plaintext server', null, CLIENT, { result: 'UNAVAILABLE', control: null }],
];

module.exports = { ACCEPTED, REFUSED };
