'use strict';

// Settings of the jwt_authn filter that are invalid, unsupported or secret.
const t = require('tap');
const { startCsds } = require('../support/csds');
const { edge, startGateway } = require('../support/gateway');
const { scratch } = require('../support/scratch');
const { anyOf, bearer, createIssuer, jwtFilter, keySet } = require('../support/tokens');

const shop = createIssuer();
const headers = bearer(shop.sign());
const filterWith = (provider, fields) => jwtFilter({ shop: shop.provider(provider) }, fields);
const inline = inline_string => filterWith({ local_jwks: { inline_string } });
const URI = { uri: 'https://idp/keys', cluster: 'idp', timeout: '1s' };
const remote = remote_jwks => filterWith({ local_jwks: undefined, remote_jwks });

const INVALID = [
  [filterWith({ local_jwks: undefined }), 'providers["shop"] needs `local_jwks` or `remote_jwks`'],
  [inline('{'), 'local_jwks is not JSON'],
  [inline('[]'), 'local_jwks has no list named "keys"'],
  [inline(keySet({ kty: 'RSA' }, null)), 'local_jwks has no key that can verify a signature'],
  [inline(keySet(...Array(101).fill(shop.jwk))), 'has 101 keys, above the limit of 100'],
  [inline(keySet(shop.jwk).padEnd(2 ** 20 + 1)), 'above the limit of 1 MiB'],
  [remote({}), 'remote_jwks.http_uri is required'],
  [remote({ http_uri: { ...URI, uri: 'idp/keys' } }), 'uri is not an http or https URI'],
  [remote({ http_uri: { ...URI, cluster: '' } }), 'http_uri.cluster is required'],
  [remote({ http_uri: { ...URI, timeout: undefined } }), 'http_uri.timeout is required'],
  [remote({ http_uri: URI, cache_duration: '0s' }), 'cache_duration must be at least 1 ms'],
  [filterWith({ from_headers: [{}] }), 'from_headers[0].name is required'],
  [filterWith({ claim_to_headers: [{ header_name: 'x' }] }), 'needs exactly one of `claim_name`'],
  [filterWith({}, { requires: anyOf('shop') }), 'requirements needs at least two entries'],
  [
    filterWith({}, { requires: anyOf('shop', 'toString') }),
    'rules[0].requires.requires_any.requirements[1].provider_name is "toString", which is not in',
  ],
  [filterWith({}, { rules: [{}] }), 'rules[0].match is required'],
  [
    filterWith({}, { rules: [{ match: { prefix: '/' }, requirement_name: 'x' }] }),
    'requirement_name is "x", which is not in requirement_map',
  ],
];

t.test('an invalid filter is rejected by its field, and the last good one serves', async t => {
  const { controlPlane, statusOf } = await startGateway(t, { filters: [filterWith()] });
  t.equal(await statusOf('/', { headers }), 200);
  for (const [filter, problem] of INVALID) {
    const { errorDetail } = await controlPlane.push(edge({ filters: [filter] }));
    t.match(errorDetail?.message, problem);
  }
  t.same([await statusOf('/'), await statusOf('/', { headers })], [401, 200]);
});

t.test('a setting that we lack fails only the requests that need it', async t => {
  const rules = [
    {
      match: { path: '/extract' },
      requires: anyOf('shop', { extract_only_without_validation: {} }),
    },
    { match: { path: '/tls', tls_context: {} } },
    { match: { path: '/' }, requires: { provider_name: 'shop' } },
  ];
  const filters = [filterWith({}, { rules, filter_state_rules: {} })];
  const { statusOf, errors } = await startGateway(t, { filters }, { profile: 'envoy' });
  t.equal(await statusOf('/', { headers }), 200);
  for (const [path, setting] of [
    ['/extract', 'requirements[1].extract_only_without_validation is not supported'],
    ['/tls', 'rules[1].match.tls_context is not supported'],
    ['/no-rule', 'filter_state_rules is not supported'],
  ]) {
    t.equal(await statusOf(path, { headers }), 500);
    t.match(errors.at(-1).message, setting);
  }
});

t.test('a claim cannot be made to replace the headers that frame a request', async t => {
  const { controlPlane, statusOf } = await startGateway(t, { filters: [filterWith()] });
  await statusOf('/');
  for (const header_name of [':path', 'Host', 'content-length']) {
    const filters = [filterWith({ claim_to_headers: [{ header_name, claim_name: 'sub' }] })];
    const { errorDetail } = await controlPlane.push(edge({ filters }));
    t.match(errorDetail?.message, 'cannot be set from a token');
  }
});

t.test('only a trusted control plane may name a file of keys', async t => {
  const filename = scratch(t)('keys.json', keySet(shop.jwk));
  const naming = filename => edge({ filters: [filterWith({ local_jwks: { filename } })] });
  const trusted = await startGateway(t, naming(filename), {
    serverFeatures: ['trusted_xds_server'],
  });
  t.equal(await trusted.statusOf('/', { headers }), 200);
  const missing = await trusted.controlPlane.push(naming(`${filename}.gone`));
  t.match(missing.errorDetail?.message, 'local_jwks.filename names a file that does not exist');

  const { controlPlane, statusOf } = await startGateway(t);
  await statusOf('/');
  t.match((await controlPlane.push(naming(filename))).errorDetail?.message, 'trusted_xds_server');
});

t.test('neither a secret key nor a token is in the log, an error, the dump or CSDS', async t => {
  const hmac = createIssuer('shop', { alg: 'HS256' });
  const text = keySet(hmac.jwk);
  const providers = {
    shop: hmac.provider(),
    bytes: { local_jwks: { inline_bytes: btoa(text) } },
    remote: { remote_jwks: { http_uri: { ...URI, uri: `https://idp/?key=${hmac.jwk.k}` } } },
  };
  const gateway = await startGateway(t, { filters: [jwtFilter(providers)] });
  const [good, bad] = [hmac.sign(), shop.sign()];
  t.equal(await gateway.statusOf(`/?access_token=${good}`), 200);
  t.equal(await gateway.statusOf(`/?access_token=${bad}`), 401);
  const csds = await startCsds(t);
  const shown = [(await csds.fetch()).bytes.toString('latin1')];
  await gateway.controlPlane.push(edge({ filters: [inline(text.slice(0, -1))] }));
  shown.push(
    (await csds.fetch()).bytes.toString('latin1'),
    JSON.stringify([gateway.xds.dump(), gateway.warnings, gateway.errors.map(String)]),
  );
  for (const output of shown) {
    t.match(output, 'shop');
    for (const secret of [hmac.jwk.k, btoa(text), good, bad]) t.notOk(output.includes(secret));
  }
});
