'use strict';

// Options of istiod and of the mesh that are off by default.

const { bearer, createIssuer, keySet } = require('../../../support/tokens');
const { OK, cart } = require('../callers');
const { WEB, object } = require('../objects');

const login = createIssuer('https://login.example', { alg: 'RS256' });
const forger = createIssuer('https://login.example', { alg: 'RS256' });
const as = issuer => ({ headers: bearer(issuer.sign({})) });
const KEYS = `/say/${Buffer.from(keySet(login.jwk)).toString('hex')}`;

async function restartIstiod(shop, env) {
  await shop.rig.stopIstiod();
  await shop.rig.startIstiod(env);
  await shop.settle();
}

module.exports = [
  {
    name: 'a pod fetches keys itself from a Service that needs mutual TLS',
    objects: [
      object('PeerAuthentication', 'strict', { mtls: { mode: 'STRICT' } }),
      object('RequestAuthentication', 'web', {
        selector: WEB,
        jwtRules: [
          {
            issuer: 'https://login.example',
            jwksUri: `http://cart.shop.svc.cluster.local${KEYS}`,
          },
        ],
      }),
    ],
    async run(t, shop) {
      await restartIstiod(shop, { PILOT_JWT_ENABLE_REMOTE_JWKS: 'envoy' });
      try {
        await shop.compareAll(t, [
          cart('http:8080/', OK, as(login)),
          cart('http:8080/', { status: 401, seen: [] }, as(forger)),
        ]);
      } finally {
        await restartIstiod(shop);
      }
    },
    warnings: [/token/i, /xDS server/],
  },
];
