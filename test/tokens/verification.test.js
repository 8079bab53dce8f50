'use strict';

// Which tokens the jwt_authn filter accepts, and what it answers to the others.
const { createHmac } = require('node:crypto');
const t = require('tap');
const { edge, startGateway } = require('../support/gateway');
const { bearer, createIssuer, encode, inSeconds, jwtFilter, keySet } = require('../support/tokens');

const shop = createIssuer();
const NOT_VERIFIED = '401 Jwt verification fails';
const NO_KEY = "401 Jwks doesn't have key to match kid or alg from Jwt";

/** `answerTo(token)` gives "ok", or the status and the body. */
async function start(t, provider, fields) {
  const gateway = await startGateway(t, { filters: [jwtFilter({ shop: provider }, fields)] });
  async function answerTo(token) {
    const { status, body } = await gateway.send('/', { headers: bearer(token) });
    return status === 200 ? 'ok' : `${status} ${body}`;
  }
  return { ...gateway, answerTo };
}

const withKeys = (...keys) => shop.provider({ local_jwks: { inline_string: keySet(...keys) } });

t.test('every algorithm is verified, and a signature by another key is not', async t => {
  const algorithms = ['RS256', 'PS384', 'ES256', 'ES384', 'ES512', 'EdDSA', 'HS256', 'HS512'];
  const issuers = algorithms.map(alg => createIssuer('shop', { alg, kid: alg }));
  const { answerTo } = await start(t, withKeys(...issuers.map(({ jwk }) => jwk)));
  for (const [i, issuer] of issuers.entries()) {
    t.equal(await answerTo(issuer.sign()), 'ok', algorithms[i]);
    t.equal(await answerTo(issuer.sign({}, { kid: undefined })), 'ok', 'with no key id');
    const altered = issuer.sign().replace(/\..*\./, `.${encode({ iss: 'shop', sub: 'root' })}.`);
    t.equal(await answerTo(altered), NOT_VERIFIED);
  }
  t.equal(await answerTo(createIssuer('shop', { kid: 'ES256' }).sign()), NOT_VERIFIED);
  t.equal(await answerTo(shop.sign()), NO_KEY);
});

t.test('a token cannot choose no algorithm, or one that its key is not for', async t => {
  const rsa = createIssuer('shop', { alg: 'RS256', kid: 'rsa' });
  const short = createIssuer('shop', { alg: 'RS256', kid: 'short', modulusLength: 1024 });
  const pinned = { ...shop.jwk, kid: 'pinned', alg: 'ES384' };
  const forEncryption = { ...shop.jwk, kid: 'enc', use: 'enc' };
  const empty = { kty: 'oct', k: '', kid: 'empty' };
  const { answerTo } = await start(t, withKeys(rsa.jwk, short.jwk, pinned, forEncryption, empty));
  const unsigned = header => `${encode(header)}.${encode({ iss: 'shop' })}`;
  const withSecret = (kid, secret) => {
    const text = unsigned({ alg: 'HS256', kid });
    return `${text}.${createHmac('sha256', secret).update(text).digest('base64url')}`;
  };

  t.match(await answerTo(`${unsigned({ alg: 'none' })}.`), '401 Jwt is not in the form');
  for (const alg of ['none', 'None']) {
    t.equal(await answerTo(`${unsigned({ alg })}.AAAA`), '401 Jwt header [alg] is not supported');
  }
  const pem = rsa.publicKey.export({ type: 'spki', format: 'pem' });
  t.equal(await answerTo(withSecret('rsa', pem)), NOT_VERIFIED, 'a public key is no secret');
  t.equal(await answerTo(withSecret('empty', '')), NO_KEY);
  t.equal(await answerTo(shop.sign({}, { kid: 'rsa', jwk: shop.jwk })), NOT_VERIFIED);
  t.equal(await answerTo(shop.sign({}, { kid: 'pinned' })), NO_KEY);
  t.equal(await answerTo(shop.sign({}, { kid: 'enc' })), NO_KEY);
  t.equal(await answerTo(short.sign()), NOT_VERIFIED);
  t.equal(await answerTo(rsa.sign({}, { crit: ['b64'], b64: false })), NOT_VERIFIED);
  t.equal(await answerTo(rsa.sign()), 'ok');
});

t.test("a malformed token gets Envoy's answer, and costs only its own request", async t => {
  const { answerTo, backend } = await start(t, shop.provider());
  const head = encode({ alg: 'ES256' });
  const cases = [
    ['abc', 'is not in the form of Header.Payload.Signature with two dots and 3 sections'],
    [`${shop.sign()}.x`, 'is not in the form'],
    ['a.b.c', 'header is an invalid Base64url encoded'],
    [`${encode([])}.b.c`, 'header is an invalid JSON'],
    [shop.sign({}, { alg: 1 }), 'header [alg] field is required and must be a string'],
    [shop.sign({}, { kid: 1 }), 'header [kid] field is not a string'],
    [`${head}.a.c`, 'payload is an invalid Base64url encoded'],
    [`${head}.${encode('x')}.c`, 'payload is an invalid JSON'],
    [
      `${head}.${encode(`{"a":${'['.repeat(4000)}${']'.repeat(4000)}}`)}.c`,
      'payload is an invalid',
    ],
    [shop.sign({ iss: 1 }), 'payload [iss] field is not a string'],
    [shop.sign({ sub: null }), 'payload [sub] field is not a string'],
    [shop.sign({ exp: 'never' }), 'payload [exp] field is not an integer'],
    [shop.sign({ exp: null }), 'payload [exp] field is not an integer'],
    [shop.sign({ nbf: -1 }), 'payload [nbf] field is not a positive 64 bit integer'],
    [shop.sign({ aud: [['a']] }), 'payload [aud] field is not a string or string list'],
    [`${shop.sign()},x`, 'signature is an invalid Base64url encoded'],
    ['a'.repeat(16_001), 'is longer than 16000 bytes'],
  ];
  for (const [token, text] of cases) t.match(await answerTo(token), `401 Jwt ${text}`);
  t.same(backend.requests, []);
  t.equal(await answerTo(shop.sign({ padding: 'x'.repeat(11_000) })), 'ok');
});

t.test('times are checked with a minute of skew, or with the skew that is set', async t => {
  const { answerTo } = await start(t, shop.provider());
  t.equal(await answerTo(shop.sign({ exp: inSeconds(-40), nbf: inSeconds(40) })), 'ok');
  t.equal(await answerTo(shop.sign({ exp: inSeconds(-80) })), '401 Jwt is expired');
  t.equal(await answerTo(shop.sign({ exp: 0 })), '401 Jwt is expired');
  t.equal(await answerTo(shop.sign({ nbf: inSeconds(80) })), '401 Jwt not yet valid');
  const strict = await start(t, shop.provider({ clock_skew_seconds: 1 }));
  t.equal(await strict.answerTo(shop.sign({ exp: inSeconds(-40) })), '401 Jwt is expired');
});

t.test('a provider restricts issuers, audiences, subjects and lifetimes', async t => {
  const { answerTo } = await start(
    t,
    shop.provider({
      audiences: ['https://api/'],
      subjects: { prefix: 'an' },
      max_lifetime: '100s',
    }),
  );
  const answer = claims => answerTo(shop.sign({ aud: 'api', exp: inSeconds(50), ...claims }));
  t.equal(await answer(), 'ok');
  t.equal(await answer({ aud: ['other', 'http://api'] }), 'ok');
  for (const iss of ['other', undefined]) {
    t.equal(await answer({ iss }), '401 Jwt issuer is not configured');
  }
  for (const aud of ['other', undefined]) {
    t.equal(await answer({ aud }), '403 Audiences in Jwt are not allowed');
  }
  for (const claims of [{ sub: 'bob' }, { exp: inSeconds(130) }, { exp: undefined }]) {
    t.equal(await answer(claims), NOT_VERIFIED);
  }
  const any = await start(t, shop.provider({ issuer: '', require_expiration: true }));
  t.equal(await any.answerTo(shop.sign({ iss: 'other', exp: inSeconds(1e6) })), 'ok');
  t.equal(await any.answerTo(shop.sign()), NOT_VERIFIED);
});

t.test('a refusal has a challenge that its caller cannot break out of', async t => {
  const { send } = await start(t, shop.provider());
  const challenge = async (path, headers) =>
    (await send(path, { headers: { host: 'edge', ...headers } })).headers['www-authenticate'];
  t.equal(await challenge('/a?b=c'), 'Bearer realm="http://edge/a?b=c"');
  t.equal(await challenge('/', bearer('x')), 'Bearer realm="http://edge/", error="invalid_token"');
  t.equal(await challenge('/?",x="\\'), 'Bearer realm="http://edge/?%22,x=%22%5C"');

  const stripped = await start(t, shop.provider(), { strip_failure_response: true });
  const { status, body, headers } = await stripped.send('/');
  t.same([status, body, headers['www-authenticate']], [401, '', undefined]);
});

t.test('a token that has been accepted still expires, and still needs its key', async t => {
  const { answerTo, controlPlane } = await start(t, shop.provider());
  const token = shop.sign({ exp: inSeconds(100) });
  t.equal(await answerTo(token), 'ok');
  const { now } = Date;
  t.teardown(() => (Date.now = now));
  Date.now = () => now() + 200_000;
  t.equal(await answerTo(token), '401 Jwt is expired');
  Date.now = now;
  t.equal(await answerTo(token), 'ok');

  const answerWith = async provider => {
    await controlPlane.push(edge({ filters: [jwtFilter({ shop: provider })] }));
    return answerTo(token);
  };
  t.equal(await answerWith(createIssuer().provider()), NOT_VERIFIED);
  t.equal(await answerWith(withKeys({ ...shop.jwk, kid: 'renamed' })), NO_KEY);
  t.match(await answerWith(shop.provider({ audiences: ['api'] })), '403');
  t.equal(await answerWith(shop.provider()), 'ok');
});
