'use strict';

const { once } = require('node:events');
const fs = require('node:fs');
const { inspect } = require('node:util');
const { Pkcs10CertificateRequest } = require('@peculiar/x509');
const t = require('tap');
const { ClusterType } = require('xds-mesh');
const { stringAt } = require('../../dist/wire/fields');
const { until } = require('../support/caller');
const { createAuthority, DAY_MS } = require('../support/certificates');
const { secured, startPeer, startWorkload, visit } = require('../support/istio-workload');
const { spiffeId, tokenOf } = require('../support/istiod');
const { scratch } = require('../support/scratch');

const HOUR_MS = 3_600_000;
/** With this, a renewal has no jitter. The clock must not jump past the time that its call may take. */
const TIMED = { manualClock: true, client: { random: () => 0.5 } };
const AS_WEB = `200 URI:${spiffeId('web')}`;

t.test('a client gets its own certificate, and uses it both ways', async t => {
  const { istiod, client, call, listen, tlsOf, warnings, identity, pod } = await startWorkload(t);
  t.same(istiod.calls, [], 'it asks for nothing until it is used');
  t.equal(await call(), AS_WEB);
  const served = await listen();
  await served.ready();
  t.equal(await visit(served.port, tlsOf('cart')), 200);
  t.equal(await visit(served.port, tlsOf('cart', createAuthority())), 'closed');
  t.equal(await visit(served.port, { ca: istiod.roots }), 'closed');
  t.match(identity(), { name: spiffeId('web'), state: 'ready' });

  const [{ request, headers, serverName }, ...more] = istiod.callsOf('certificate');
  t.same(more, [], 'one certificate serves for both');
  t.same([headers.clusterid, serverName], ['Kubernetes', 'istiod.istio-system.svc']);
  const csr = new Pkcs10CertificateRequest(stringAt(request, 1));
  t.same(csr.getExtension('2.5.29.17').names.toJSON(), [{ type: 'url', value: spiffeId('web') }]);
  const token = fs.readFileSync(pod.paths.token, 'utf8');
  const shown = JSON.stringify(client.dump()) + inspect(client, { depth: 20, showHidden: true });
  t.notOk(shown.includes('PRIVATE KEY') || shown.includes(token), 'no secret is shown');
  t.notMatch(warnings.join(), /istiod|authority/);
});

t.test('it renews at half of the life, with a new key and the rotated token', async t => {
  const { istiod, clock, call, cart, pod, identity } = await startWorkload(t, TIMED);
  t.equal(await call(), AS_WEB);
  const token = tokenOf({ jti: 'second' });
  pod.write('token', `\uFEFF${token}\r\n`);
  istiod.lifetimeMs = 2 * DAY_MS;
  const { expiresAt } = identity();
  clock.advance(12 * HOUR_MS - 5000);
  t.equal(await call(), AS_WEB);
  t.equal(istiod.callsOf('certificate').length, 1, 'not before');
  clock.advance(5000);
  await until(() => identity().expiresAt !== expiresAt);
  t.equal(istiod.callsOf('certificate')[1].headers.authorization, `Bearer ${token}`);
  t.equal(await call(), AS_WEB);
  t.not(cart.callers.at(-1).pubkey.toString('hex'), cart.callers[0].pubkey.toString('hex'));
});

t.test('a failed renewal is retried, and the last certificate serves until it expires', async t => {
  const { istiod, clock, call, warnings, identity } = await startWorkload(t, TIMED);
  t.equal(await call(), AS_WEB);
  istiod.failure = { code: 13, details: 'the signer is broken' };
  clock.advance(12 * HOUR_MS);
  await until(() => identity().error);
  t.equal(await call(), AS_WEB);
  t.match(warnings.at(-1), /Could not renew .* answered with INTERNAL: the signer is broken/);
  const retried = once(istiod, 'call');
  clock.advance(200);
  t.match(await retried, [{ kind: 'certificate' }], 'the first retry comes soon');
  await call();

  clock.advance(12 * HOUR_MS);
  t.equal(identity().state, 'expired');
  t.notMatch(await call(), /^200/);
  t.match(warnings.join(), /Mutual TLS has stopped: our certificate .* expired/);
  istiod.failure = undefined;
  await until(() => (clock.advance(1000), identity().state === 'ready'));
  await until(async () => (clock.advance(1000), (await call()) === AS_WEB));
});

t.test('a first certificate is asked for again as soon as configuration comes', async t => {
  const { istiod, client, listen, tlsOf, identity } = await startWorkload(t, TIMED);
  istiod.failure = { code: 14, details: 'still starting' };
  client.watch(ClusterType, '*');
  await until(() => identity().error);
  istiod.failure = undefined;
  // The clock stands still, so no backoff ever ends.
  const served = await listen();
  await served.ready();
  t.equal(await visit(served.port, tlsOf('cart')), 200);
});

t.test('an answer that could not serve is refused, with the reason', async t => {
  const other = createAuthority({ commonName: 'Other CA' });
  const cases = [
    [chain => chain.slice(0, 1), /lacks a certificate or its root/],
    [([leaf]) => [leaf, other.cert], /does not lead to a trust anchor/],
    [([leaf, root]) => [leaf.slice(0, 200), root], /the answer holds a certificate that is cut/],
    [([leaf]) => [leaf, 'nonsense'], /the answer's root holds no PEM certificate/],
    [() => [other.issue({ uri: [spiffeId('web')] }).cert, other.cert], /our key does not match/],
  ];
  for (const [edit, reason] of cases) {
    const { istiod, call, identity } = await startWorkload(t, { manualClock: true });
    istiod.edit = edit;
    t.notMatch(await call(), /^200/);
    t.match(identity(), { state: 'failed', error: reason });
  }
});

t.test('a certificate for another account names the variables to check', async t => {
  const pod = { env: { SERVICE_ACCOUNT: 'ads' } };
  const { call, identity } = await startWorkload(t, { manualClock: true, pod });
  t.notMatch(await call(), /^200/);
  t.match(identity().error, /is for ".*\/sa\/web"\. Check that POD_NAMESPACE and SERVICE_ACCOUNT/);
});

t.test('the chain of a plugged-in authority is presented whole', async t => {
  const { istiod, call } = await startWorkload(t);
  istiod.authority = istiod.authority.intermediate();
  t.equal(await call(), AS_WEB);
});

t.test('a rotation of the roots is followed, for peers and for istiod', async t => {
  const { istiod, pod, listen, tlsOf } = await startWorkload(t);
  const served = await listen();
  await served.ready();
  const [old, next] = [istiod.authority, createAuthority({ commonName: 'Next CA' })];
  const visitBy = authority => visit(served.port, tlsOf('cart', authority));
  t.equal(await visitBy(next), 'closed');

  istiod.roots = old.cert + next.cert;
  pod.write('roots', istiod.roots);
  await until(async () => (await visitBy(next)) === 200);
  t.equal(await visitBy(old), 200, 'both are trusted for a while');

  Object.assign(istiod, { authority: next, roots: next.cert });
  istiod.present('istiod.istio-system.svc');
  pod.write('roots', next.cert);
  await until(async () => (await visitBy(next)) === 200 && (await visitBy(old)) === 'closed');
  await istiod.age();
  await until(() => istiod.callsOf('discovery').length === 2, 'a stream under the new root');
});

t.test('the roots that vouch for istiod do not vouch for peers', async t => {
  const { istiod, pod, listen, tlsOf } = await startWorkload(t);
  const forIstiod = createAuthority({ commonName: 'Cluster CA' });
  istiod.present('istiod.istio-system.svc', forIstiod);
  pod.write('roots', forIstiod.cert);
  const served = await listen();
  await served.ready();
  t.equal(await visit(served.port, tlsOf('cart')), 200);
  t.equal(await visit(served.port, tlsOf('cart', forIstiod)), 'closed');
});

t.test('a mounted revocation list refuses the peers on it, both ways', async t => {
  const { istiod, pod, listen, tlsOf, call, warnings } = await startWorkload(t);
  const [good, bad] = [tlsOf('ads'), tlsOf('ads')];
  await istiod.controlPlane.push(secured('ads', await startPeer(t, bad)));
  const served = await listen();
  await served.ready();
  t.same([await visit(served.port, bad), await call('ads')], [200, AS_WEB]);
  pod.write('crl', '\r\n');
  t.equal(await visit(served.port, bad), 200, 'a blank file is no list');

  pod.write(
    'crl',
    createAuthority({ commonName: 'X' }).revoke() + istiod.authority.revoke(bad.cert),
  );
  t.same([await visit(served.port, good), await visit(served.port, bad)], [200, 'closed']);
  t.notMatch(await call('ads'), /^200/);
  t.equal(await call(), AS_WEB);

  pod.write('crl', '-----BEGIN X509 CRL-----\nAAAA');
  t.same([await visit(served.port, good), await visit(served.port, bad)], [200, 'closed']);
  t.match(warnings.join(), /keeping the last good TLS files: the revocation list .* damaged/);
});

t.test("a DestinationRule's files and Secrets are used as a sidecar uses them", async t => {
  const { istiod, call } = await startWorkload(t);
  const file = scratch(t);
  const ca = createAuthority({ commonName: 'Partner CA' });
  const own = ca.issue({ dns: ['shop.test'] });
  const server = { ...ca.issue({ dns: ['pay.test'] }), ca: ca.cert, rejectUnauthorized: false };
  const pay = await startPeer(t, server);
  const roots = `file-root:${file('ca.pem', ca.cert)}`;
  const pair = `file-cert:${file('cert.pem', own.cert)}~${file('key.pem', own.key)}`;
  const match = { exact: 'pay.test' };
  const inline = inline_string => ({ inline_string });
  const type = 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret';
  const tls_certificate = { certificate_chain: inline(own.cert), private_key: inline(own.key) };
  const validation_context = { trusted_ca: inline(ca.cert) };
  await istiod.controlPlane.push(
    secured('simple', pay, { own: null, roots, match }),
    secured('mutual', pay, { own: pair, roots, match }),
    secured('system', pay, { own: null, roots: 'file-root:system', match }),
    secured('absent', pay, { own: null, roots: `file-root:${file('none.pem')}`, match }),
    secured('unknown', pay, { own: 'other', roots, match }),
    secured('secret', pay, { own: 'kubernetes://pay', roots: 'kubernetes://pay-cacert', match }),
    { '@type': type, name: 'kubernetes://pay', tls_certificate },
    { '@type': type, name: 'kubernetes://pay-cacert', validation_context },
  );
  t.equal(await call('simple'), '200 nobody');
  t.equal(await call('mutual'), '200 DNS:shop.test');
  t.equal(await call('secret'), '200 DNS:shop.test');
  for (const name of ['system', 'absent', 'unknown']) t.notMatch(await call(name), /^200/, name);
  t.equal(pay.callers.length, 3);

  const next = ca.issue({ dns: ['next.test'] });
  file('cert.pem', next.cert);
  file('key.pem', next.key);
  t.equal(await call('mutual'), '200 DNS:next.test', 'replaced files are read');
});
