'use strict';

// Runs alone, because it replaces the module loader and the roots that grpc-js reads as it loads.
const Module = require('node:module');
const http2 = require('node:http2');
const { once } = require('node:events');
const { inspect } = require('node:util');
const esbuild = require('esbuild');
const t = require('tap');
const { createAuthority } = require('../support/certificates');
const { scratch, setEnv } = require('../support/scratch');

// grpc-js reads this as it loads. `google_default` trusts no roots but the default ones.
const authority = createAuthority();
const caFile = scratch(t)('ca.pem', authority.cert);
setEnv(t, { GRPC_DEFAULT_SSL_ROOTS_FILE_PATH: caFile });

// The real library would look for a metadata server, so it is never loaded, even if installed.
let googleMock;
const load = Module._load;
Module._load = function (request, ...rest) {
  if (request !== 'google-auth-library') return load.call(this, request, ...rest);
  if (googleMock) return googleMock;
  throw new Error(`Cannot find module '${request}'\nRequire stack:`);
};

const { XdsClient, register } = require('xds-mesh');
const { ControlPlane, ManualClock, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { testBothVariants } = require('../support/mesh');

const encode = value => Buffer.from(JSON.stringify(value)).toString('base64url');
const jwt = (sub, seconds = 3600) =>
  `${encode({ alg: 'none' })}.${encode({ sub, exp: Math.floor(Date.now() / 1000) + seconds })}.c2ln`;
const fromFile = (...paths) => ({
  channel_creds: [{ type: 'tls', config: { ca_certificate_file: caFile } }],
  call_creds: paths.map(path => ({ type: 'jwt_token_file', config: { jwt_token_file: path } })),
});
const GOOGLE = { channel_creds: [{ type: 'google_default' }, { type: 'insecure' }] };

/** A client of a control plane behind a TLS front, which records each stream's `authorization`. */
async function start(t, server, { refuse = false } = {}) {
  const controlPlane = await ControlPlane.start();
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  const upstream = http2.connect(`http://${controlPlane.address}`).on('error', () => {});
  const seen = [];
  let end;
  const front = http2.createSecureServer(authority.issue({ dns: ['localhost'] }));
  front.on('stream', (stream, headers) => {
    seen.push(headers.authorization);
    stream.on('error', () => {});
    const reply = { ':status': 200, 'content-type': 'application/grpc' };
    if (refuse) {
      const refusal = { 'grpc-status': 16, 'grpc-message': `bad ${headers.authorization}` };
      return stream.respond({ ...reply, ...refusal }, { endStream: true });
    }
    stream.respond(reply);
    const relay = upstream.request({ ...headers, ':scheme': 'http' }).on('error', () => {});
    stream.pipe(relay).pipe(stream);
    end = () => [stream, relay].forEach(side => side.close(http2.constants.NGHTTP2_CANCEL));
  });
  await once(front.listen(0, '127.0.0.1'), 'listening');

  const clock = new ManualClock();
  const warnings = [];
  const xds = new XdsClient({
    bootstrap: { xds_servers: [{ server_uri: `127.0.0.1:${front.address().port}`, ...server }] },
    logger: { warn: message => warnings.push(message) },
    channelOptions: { 'grpc.enable_http_proxy': 0, 'grpc.ssl_target_name_override': 'localhost' },
    clock,
  });
  t.teardown(async () => {
    await xds.close();
    upstream.destroy();
    front.close();
    await controlPlane.close();
  });
  register({ client: xds });
  const state = () => xds.dump().servers[0];
  const retryUntil = condition =>
    until(() => condition() || (state().state === 'waiting' && clock.advance(250)));
  /** Ends the stream, and resolves with what the next one sends, or why there is none. */
  const reconnect = async () => {
    const before = seen.length;
    end();
    await retryUntil(() => seen.length > before || /jwt_token_file/.test(state().error));
    if (seen.length === before) return state().error;
    await until(() => state().state === 'connected');
    return seen.at(-1);
  };
  const orders = createCaller(t, 'xds:///orders');
  return { orders, seen, xds, clock, warnings, reconnect, retryUntil };
}

testBothVariants(t, 'a token file is cached, and read again near expiry', async (t, api_type) => {
  const file = scratch(t);
  const [first, second] = [jwt('first'), jwt('second', 7200)];
  const path = file('token', `\ufeff${first}\r\n`);
  const { orders, seen, clock, reconnect } = await start(t, { api_type, ...fromFile(path) });
  t.equal(await orders.whoAnswers(), 'blue');
  t.strictSame(seen, [`Bearer ${first}`]);

  file('token', second);
  clock.advance(3_400_000);
  t.equal(await reconnect(), `Bearer ${first}`, 'with 200 s left');
  clock.advance(120_000);
  t.equal(await reconnect(), `Bearer ${second}`, 'with 80 s left');

  file('token', 'half written');
  clock.advance(7_130_000);
  t.equal(await reconnect(), `Bearer ${second}`, 'a failed early read leaves the token in use');
  clock.advance(45_000);
  t.match(await reconnect(), /UNAUTHENTICATED/, 'until 30 s before it expires');
});

t.test('a token file in UTF-16 is refused with the way to mend it', async t => {
  const token = scratch(t)('token', Buffer.from(jwt('good'), 'utf16le'));
  const { orders } = await start(t, fromFile(token));
  t.match((await orders.failure()).details, /jwt_token_file .*UTF-16, save it as UTF-8/);
});

t.test('a bad token file is named, never quoted, and tried again', async t => {
  const file = scratch(t);
  const { orders, seen, retryUntil, warnings } = await start(t, fromFile(file('token')));
  t.match((await orders.failure()).details, /UNAVAILABLE: jwt_token_file ".*token" does not exist/);
  file('token', `${encode({})}.${encode({ sub: 'no expiry' })}.SECRET`);
  await retryUntil(() => warnings.length === 2);
  t.match(warnings[1], /UNAUTHENTICATED: jwt_token_file .* `exp`/);
  t.notMatch(warnings[1], 'SECRET');
  t.strictSame(seen, []);
  file('token', jwt('good'));
  await retryUntil(() => seen.length > 0);
  t.equal(await orders.whoAnswers({ waitForReady: true }), 'blue');
});

t.test('every token is sent, and one that the server quotes back is hidden', async t => {
  const file = scratch(t);
  const tokens = [jwt('a'), jwt('b')];
  const server = fromFile(file('a', tokens[0]), file('b', tokens[1]));
  const { orders, seen, xds, warnings } = await start(t, server, { refuse: true });
  const { details } = await orders.failure();
  t.strictSame(seen, [`Bearer ${tokens[0]},Bearer ${tokens[1]}`]);
  t.match(details, 'UNAUTHENTICATED: bad Bearer [token]');
  t.notMatch(inspect([details, warnings, xds.dump()], { depth: null }), 'eyJ');
});

function mockGoogle(t, getRequestHeaders) {
  googleMock = {
    GoogleAuth: class {
      getRequestHeaders = getRequestHeaders;
    },
  };
  t.teardown(() => (googleMock = undefined));
}

testBothVariants(t, "google_default sends the library's token over TLS", async (t, api_type) => {
  // Version 9 of the library gives an object, and version 10 gives Headers.
  const answers = [{ Authorization: 'Bearer nine' }, new Headers({ authorization: 'Bearer ten' })];
  mockGoogle(t, async () => answers.shift());
  const { orders, seen, reconnect } = await start(t, { api_type, ...GOOGLE });
  t.equal(await orders.whoAnswers(), 'blue');
  t.strictSame(seen, ['Bearer nine']);
  t.equal(await reconnect(), 'Bearer ten');
});

for (const [title, getRequestHeaders, pattern] of [
  ['no library', undefined, /google_default needs.*npm install google-auth-library/],
  ['no token', () => Promise.reject(new Error('no key')), /google_default has no token: no key/],
  ['a broken token', async () => ({ authorization: 'SECRET\n' }), /no header can hold/],
]) {
  t.test(`google_default with ${title} fails calls, and says so`, async t => {
    if (getRequestHeaders) mockGoogle(t, getRequestHeaders);
    const { orders, seen } = await start(t, GOOGLE);
    const { details } = await orders.failure();
    t.match(details, pattern);
    t.notMatch(details, 'SECRET');
    t.strictSame(seen, []);
  });
}

t.test('a bundler lets the optional package be missing', async t => {
  const entryPoints = [require.resolve('../../dist/rpc/call-credentials')];
  const options = {
    entryPoints,
    external: ['@grpc/grpc-js', './*'],
    bundle: true,
    platform: 'node',
    write: false,
  };
  await t.resolves(esbuild.build(options));
});
