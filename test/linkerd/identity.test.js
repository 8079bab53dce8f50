'use strict';

const fs = require('node:fs');
const { inspect } = require('node:util');
const { Pkcs10CertificateRequest } = require('@peculiar/x509');
const t = require('tap');
const { LinkerdClient } = require('xds-mesh/linkerd');
const { ManualClock } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { createAuthority, DAY_MS } = require('../support/certificates');
const { CONTROLLER_NAMES, identityOf, startLinkerd } = require('../support/linkerd');

const WEB = identityOf('web');
const HOUR_MS = 3_600_000;
const UNAVAILABLE = { code: 14, details: 'the issuer is not ready' };

function join(t, linkerd, variables) {
  const clock = new ManualClock();
  const warnings = [];
  const client = new LinkerdClient({
    env: linkerd.env(variables),
    logger: { warn: text => warnings.push(text) },
    random: () => 0.5,
    clock,
  });
  t.teardown(() => client.close());
  const status = () => client.dump().linkerd.identity;
  const reaches = async state => (await until(() => status().state === state), status());
  /** Moves time on by `ms`, and waits for the attempt that this starts to change the status. */
  const attemptAfter = async ms => {
    const before = JSON.stringify(status());
    clock.advance(ms);
    await until(() => JSON.stringify(status()) !== before);
    return status();
  };
  return { client, clock, warnings, status, reaches, attemptAfter };
}

/** Whether an attempt has begun: it reads the token before anything else that can be seen. */
function countAttempts(t, { tokenFile }) {
  const opened = t.capture(fs, 'openSync', fs.openSync);
  return async () => {
    await new Promise(setImmediate);
    return opened().filter(({ args }) => args[0] === tokenFile).length;
  };
}

t.test('a client asks for a certificate with a P-256 key and its one name', async t => {
  const linkerd = await startLinkerd(t);
  const { reaches, warnings } = join(t, linkerd);
  const { name, expiresAt } = await reaches('ready');
  t.equal(name, WEB);
  t.ok(Math.abs(Date.parse(expiresAt) - Date.now() - DAY_MS) < 60_000);
  const [request] = linkerd.issuer.requests;
  t.has(request, { identity: WEB, token: 'token-1', servername: CONTROLLER_NAMES.identity });
  t.equal(request.clientId, undefined);
  t.has(new Pkcs10CertificateRequest(request.csr).publicKey.algorithm, { namedCurve: 'P-256' });
  t.same(warnings, []);

  const account = 'a'.repeat(40);
  await join(t, linkerd, { account }).reaches('ready');
  const { subject } = new Pkcs10CertificateRequest(linkerd.issuer.requests[1].csr);
  t.equal(subject, '', 'a name too long for a common name is left out of the subject');
});

t.test('it renews at 70% of the lifetime, with the token of the moment', async t => {
  const linkerd = await startLinkerd(t);
  linkerd.issuer.lifetimeMs = 10 * HOUR_MS;
  const { reaches, clock, attemptAfter } = join(t, linkerd);
  await reaches('ready');
  fs.writeFileSync(linkerd.tokenFile, 'token-2');
  const attempts = countAttempts(t, linkerd);
  linkerd.issuer.lifetimeMs = DAY_MS;
  clock.advance(7 * HOUR_MS - 60_000);
  t.equal(await attempts(), 0);
  t.match(await attemptAfter(60_000), { state: 'ready', error: undefined });
  t.equal(await attempts(), 1);
  t.has(linkerd.issuer.requests[1], { token: 'token-2', clientId: WEB });
});

t.test('renewal keeps within the shortest and the longest refresh', async t => {
  const linkerd = await startLinkerd(t);
  for (const [variables, ms] of [
    [{ IDENTITY_MAX_REFRESH: '1h' }, HOUR_MS],
    [{ IDENTITY_MIN_REFRESH: '20h' }, 20 * HOUR_MS],
  ]) {
    await t.test(Object.keys(variables)[0], async t => {
      const { reaches, clock } = join(t, linkerd, variables);
      await reaches('ready');
      const attempts = countAttempts(t, linkerd);
      clock.advance(ms - 1);
      t.equal(await attempts(), 0);
      clock.advance(1);
      t.equal(await attempts(), 1);
    });
  }
});

t.test('the first certificate is retried with backoff', async t => {
  const linkerd = await startLinkerd(t);
  linkerd.issuer.failure = UNAVAILABLE;
  const { reaches, clock, attemptAfter, warnings } = join(t, linkerd);
  t.match(await reaches('failed'), { error: /UNAVAILABLE: the issuer is not ready/ });
  t.match(warnings, [/Could not get a certificate for "web\.shop.*issuer is not ready/]);
  linkerd.issuer.failure = { code: 9, details: 'unknown token' };
  t.match(await attemptAfter(100), { error: /FAILED_PRECONDITION: unknown token/ });
  linkerd.issuer.failure = undefined;
  const attempts = countAttempts(t, linkerd);
  clock.advance(199);
  t.equal(await attempts(), 0);
  t.match(await attemptAfter(1), { state: 'ready', error: undefined });
});

t.test('a failed renewal leaves the certificate in use until it expires', async t => {
  const linkerd = await startLinkerd(t);
  const { reaches, attemptAfter, warnings } = join(t, linkerd, { IDENTITY_MIN_REFRESH: '20h' });
  await reaches('ready');
  linkerd.issuer.failure = UNAVAILABLE;
  t.match(await attemptAfter(20 * HOUR_MS), { state: 'ready', error: /not ready/ });
  t.match(await attemptAfter(4 * HOUR_MS), { state: 'expired' });
  t.match(warnings.join('\n'), /Mutual TLS has stopped: our certificate .* expired at .*not ready/);
});

t.test(
  'a certificate that expired while the machine slept is not used, and is renewed',
  async t => {
    const linkerd = await startLinkerd(t);
    linkerd.issuer.lifetimeMs = HOUR_MS;
    const { reaches, status, attemptAfter } = join(t, linkerd);
    await reaches('ready');
    linkerd.issuer.lifetimeMs = 5 * HOUR_MS;
    const { now } = Date;
    t.capture(Date, 'now', () => now() + 2 * HOUR_MS);
    t.equal(status().state, 'expired');
    t.match(await attemptAfter(0), { state: 'ready' });
  },
);

t.test('a token or trust anchors work as people save them', async t => {
  const linkerd = await startLinkerd(t);
  const anchors = `${createAuthority().cert}# the new root\n${linkerd.trustAnchors}`;
  const IDENTITY_TRUST_ANCHORS = `\ufeff${anchors.replaceAll('\n', '\r\n    ')}`;
  for (const saved of ['a.b.c\n', '\ufeffa.b.c\r\n']) {
    fs.writeFileSync(linkerd.tokenFile, saved);
    await join(t, linkerd, { IDENTITY_TRUST_ANCHORS }).reaches('ready');
    t.equal(linkerd.issuer.requests.at(-1).token, 'a.b.c');
  }
});

t.test(
  'a token file that is missing, empty or in UTF-16 is named, and is looked for again',
  async t => {
    const linkerd = await startLinkerd(t);
    fs.rmSync(linkerd.tokenFile);
    const { reaches, attemptAfter } = join(t, linkerd);
    t.match(await reaches('failed'), { error: /token file ".*token" does not exist/ });
    fs.writeFileSync(linkerd.tokenFile, '\n');
    t.match(await attemptAfter(100), { error: /token file ".*token" is empty/ });
    fs.writeFileSync(linkerd.tokenFile, 'token-1', 'utf16le');
    t.match(await attemptAfter(200), { error: /token file ".*token" .*UTF-16, save it as UTF-8/ });
    fs.writeFileSync(linkerd.tokenFile, 'token-1');
    t.match(await attemptAfter(400), { state: 'ready' });
  },
);

t.test('neither the token nor the key is shown, even if the controller quotes it', async t => {
  const linkerd = await startLinkerd(t);
  const token = ['header', 'claims', 'signature'].map(part => part.repeat(60)).join('.');
  fs.writeFileSync(linkerd.tokenFile, token);
  linkerd.issuer.failure = { code: 3, details: `invalid token ${token}` };
  const { client, reaches, attemptAfter, warnings } = join(t, linkerd);
  t.match(await reaches('failed'), { error: /invalid token \[token\]/ });
  const shown = () => inspect([client, client.dump(), warnings], { depth: null, showHidden: true });
  t.notMatch(shown(), /headerheader|claimsclaims|signaturesig/);
  linkerd.issuer.failure = undefined;
  await attemptAfter(100);
  t.notMatch(shown(), /PRIVATE KEY|headerheader/);
});

t.test('a certificate that would not work is refused, with the reason', async t => {
  const stranger = createAuthority({ commonName: 'stranger' });
  const edit = fields => ({ edit: response => ({ ...response, ...fields }) });
  const cases = [
    [{ overrides: { dns: [identityOf('db')] } }, /is for "db\.shop/],
    [{ overrides: { dns: [WEB.replace('web', '*')] } }, /is for "\*\.shop/],
    [{ overrides: { publicKey: undefined } }, /our key does not match/],
    [{ overrides: { notAfter: Date.now() - HOUR_MS } }, /expired at/],
    [{ overrides: { notBefore: Date.now() + HOUR_MS } }, /not valid until .*check the clocks/],
    [{ authority: stranger }, /does not lead to a trust anchor: "CN=stranger"/],
    [edit({ intermediateCertificates: [] }), /does not lead to a trust anchor/],
    [edit({ validUntil: { seconds: 1 } }), /expired at 1970/],
    [edit({ leafCertificate: Buffer.from('nonsense') }), /empty or damaged/],
    [edit({ intermediateCertificates: Array(10).fill(Buffer.alloc(1)) }), /limit of 10/],
    [{ edit: () => Buffer.from([0x0a, 0x7f]) }, /cannot be decoded/],
  ];
  const linkerd = await startLinkerd(t);
  const usual = { ...linkerd.issuer };
  for (const [fault, error] of cases) {
    Object.assign(linkerd.issuer, usual, fault);
    t.match(await join(t, linkerd).reaches('failed'), { error });
  }
});

t.test('the token goes to no controller but the one that was named', async t => {
  const linkerd = await startLinkerd(t);
  const { reaches } = join(t, linkerd, { IDENTITY_SVC_NAME: identityOf('other') });
  const error = /expected the identity "other\.shop.*certificate is for "linkerd-identity\./;
  t.match(await reaches('failed'), { error });
  t.same(linkerd.issuer.requests, []);
});

t.test('a closed client renews nothing', async t => {
  const linkerd = await startLinkerd(t);
  const { client, clock, reaches } = join(t, linkerd);
  await reaches('ready');
  await client.close();
  const attempts = countAttempts(t, linkerd);
  clock.advance(2 * DAY_MS);
  t.equal(await attempts(), 0);
});
