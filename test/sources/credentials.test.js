'use strict';

const { createPrivateKey } = require('node:crypto');
const { once } = require('node:events');
const fs = require('node:fs');
const net = require('node:net');
const tls = require('node:tls');
const t = require('tap');
const grpc = require('@grpc/grpc-js');
const { ClusterType, XdsClient, register } = require('xds-mesh');
const { ControlPlane, ManualClock, cluster, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { DAY_MS, createAuthority } = require('../support/certificates');
const { scratch } = require('../support/scratch');

const authority = createAuthority();
const stranger = createAuthority();
const LOOPBACK = { dns: ['localhost'], ip: ['127.0.0.1'] };
const posixOnly = { skip: process.platform === 'win32' };

/** Far longer than the backoffs that a test skips through. */
const REFRESH_MS = 3_600_000;

async function startControlPlane(t, { identity = authority.issue(LOOPBACK), clientCa, path } = {}) {
  const credentials = grpc.ServerCredentials.createSsl(
    clientCa ? Buffer.from(clientCa.cert) : null,
    [{ cert_chain: Buffer.from(identity.cert), private_key: Buffer.from(identity.key) }],
    Boolean(clientCa),
  );
  const controlPlane = await ControlPlane.start({ credentials, path });
  t.teardown(() => controlPlane.close());
  await controlPlane.push(cluster('orders'));
  return controlPlane;
}

/** A client that watches one cluster. `insecure` is on offer too, and must never be taken. */
function connect(t, address, config, channelOptions) {
  const clock = new ManualClock();
  const seen = { warnings: [], errors: [], updates: 0 };
  const channel_creds = [{ type: 'tls', config }, { type: 'insecure' }];
  const xds = new XdsClient({
    bootstrap: { xds_servers: [{ server_uri: address, channel_creds }] },
    logger: { warn: message => seen.warnings.push(message) },
    clock,
    channelOptions: {
      'grpc.enable_http_proxy': 0,
      'grpc.initial_reconnect_backoff_ms': 10,
      'grpc.max_reconnect_backoff_ms': 50,
      ...channelOptions,
    },
  });
  t.teardown(() => xds.close());
  xds
    .watch(ClusterType, 'orders')
    .on('update', () => seen.updates++)
    .on('error', error => seen.errors.push(error));
  return Object.assign(seen, {
    xds,
    clock,
    /** 'connected', or the first error's message. */
    outcome: () => until(() => (seen.updates > 0 ? 'connected' : seen.errors[0]?.message)),
    /** Moves the clock through backoffs until `condition` holds. */
    retryUntil: condition => until(() => condition() || clock.advance(50), condition.toString()),
  });
}

/** Ends TLS in front of a plaintext control plane, to see which certificate each client shows. */
async function startFront(t) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  await controlPlane.push(cluster('orders'));
  const sockets = new Set();
  const cut = () => sockets.forEach(socket => socket.destroy());
  const options = { ca: authority.cert, requestCert: true, ALPNProtocols: ['h2'] };
  let peer;
  const server = tls.createServer({ ...options, ...authority.issue(LOOPBACK) }, socket => {
    peer = socket.getPeerCertificate().subject.CN;
    const upstream = net.connect(controlPlane.port, '127.0.0.1');
    for (const end of [socket, upstream]) sockets.add(end.on('error', () => {}));
    socket.pipe(upstream).pipe(socket);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => {
    server.close();
    cut();
  });
  return {
    address: `127.0.0.1:${server.address().port}`,
    /** Cuts the connection, and resolves with the name on the certificate of the next. */
    async nextPeer(client) {
      const latestStream = () => controlPlane.requests.at(-1).stream;
      const before = latestStream();
      cut();
      await client.retryUntil(() => latestStream() > before);
      return peer;
    },
    trust: issuer => server.setSecureContext({ ...options, ...issuer.issue(LOOPBACK) }),
  };
}

function writeFiles(file, { cert, key }, ca = authority.cert) {
  return {
    ca_certificate_file: file('ca.pem', ca),
    certificate_file: file('cert.pem', cert),
    private_key_file: file('key.pem', key),
    refresh_interval: `${REFRESH_MS / 1000}s`,
  };
}

t.test('calls are routed by a control plane that demands mutual TLS', async t => {
  const controlPlane = await startControlPlane(t, { clientCa: authority });
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  const file = scratch(t);
  const config = writeFiles(file, authority.intermediate().issue());
  register({ client: connect(t, controlPlane.address, config).xds });
  t.equal(await createCaller(t, 'xds:///orders').whoAnswers(), 'blue');
});

t.test(
  'a control plane that demands a certificate hears nothing from a client with none',
  async t => {
    const controlPlane = await startControlPlane(t, { clientCa: authority });
    const ca_certificate_file = scratch(t)('ca.pem', authority.cert);
    const client = connect(t, controlPlane.address, { ca_certificate_file });
    t.match(await client.outcome(), controlPlane.address);
    t.same(controlPlane.requests, []);
  },
);

t.test('PEM files work as people save them', async t => {
  const controlPlane = await startControlPlane(t, { clientCa: authority });
  const { cert, key } = authority.issue();
  const ca = `# Old\n${stranger.cert}\n# New\n${authority.cert}`;
  const forms = {
    'a BOM and CRLF': text => `\ufeff${text.replaceAll('\n', '\r\n')}`,
    'no last newline': text => text.trimEnd(),
    'one file for both': text => (text === ca ? ca : key + cert),
  };
  for (const [name, save] of Object.entries(forms)) {
    const config = writeFiles(scratch(t), { cert: save(cert), key: save(key) }, save(ca));
    t.equal(await connect(t, controlPlane.address, config).outcome(), 'connected', name);
  }
});

t.test('TLS works over a Unix socket', posixOnly, async t => {
  const file = scratch(t);
  const controlPlane = await startControlPlane(t, { path: file('xds.sock') });
  const config = { ca_certificate_file: file('ca.pem', authority.cert) };
  t.equal(await connect(t, controlPlane.address, config).outcome(), 'connected');
});

t.test('a control plane that cannot prove who it is hears nothing', async t => {
  const config = { ca_certificate_file: scratch(t)('ca.pem', authority.cert) };
  const expired = { notBefore: Date.now() - 2 * DAY_MS, notAfter: Date.now() - DAY_MS };
  const cases = [
    [stranger.issue(LOOPBACK), config, /unable to verify/],
    [authority.issue(LOOPBACK), undefined, /unable to verify/],
    [authority.issue({ ...LOOPBACK, ...expired }), config, /expired/],
    [authority.issue({ dns: ['other.test'] }), config, /does not match/],
  ];
  for (const [identity, config, pattern] of cases) {
    const controlPlane = await startControlPlane(t, { identity });
    t.match(await connect(t, controlPlane.address, config).outcome(), pattern);
    t.same(controlPlane.requests, []);
  }
});

t.test('a channel option sets the name that the control plane must prove', async t => {
  const controlPlane = await startControlPlane(t, {
    identity: authority.issue({ dns: ['x.test'] }),
  });
  const config = { ca_certificate_file: scratch(t)('ca.pem', authority.cert) };
  const options = { 'grpc.ssl_target_name_override': 'x.test' };
  t.equal(await connect(t, controlPlane.address, config, options).outcome(), 'connected');
});

t.test('TLS never falls back to plaintext', async t => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const file = scratch(t);
  for (const ca_certificate_file of [file('ca.pem', authority.cert), file('absent.pem')]) {
    const client = connect(t, controlPlane.address, { ca_certificate_file });
    t.match(await client.outcome(), controlPlane.address);
  }
  t.same(controlPlane.requests, []);
});

t.test('a file that is unusable at first is named, and used once it is put right', async t => {
  const controlPlane = await startControlPlane(t, { clientCa: authority });
  const good = authority.issue();
  const encrypted = createPrivateKey(good.key).export({
    type: 'pkcs8',
    format: 'pem',
    cipher: 'aes-128-cbc',
    passphrase: 'x',
  });
  const cases = [
    ['ca.pem', undefined, /ca_certificate_file ".*ca.pem" does not exist/],
    ['ca.pem', '', /ca.pem" holds no PEM certificate/],
    ['ca.pem', authority.cert + stranger.cert.slice(0, 200), /ca.pem" .*cut short/],
    ['ca.pem', `${authority.cert}-----BEG`, /ca.pem" .*cut short/],
    ['cert.pem', good.key, /cert.pem" holds no PEM certificate/],
    ['key.pem', good.key.slice(0, 150), /key.pem" holds no complete PEM private key/],
    ['ca.pem', Buffer.from(authority.cert, 'utf16le'), /ca.pem" .*UTF-16, save it as UTF-8/],
    ['key.pem', Buffer.from(good.key, 'utf16le'), /key.pem" .*UTF-16, save it as UTF-8/],
    ['key.pem', encrypted, /key.pem" holds an encrypted key/],
    ['key.pem', authority.issue({ keyType: 'rsa' }).key, /key.pem" does not match .*cert.pem/],
  ];
  for (const [name, content, pattern] of cases) {
    const file = scratch(t);
    const config = writeFiles(file, good);
    if (content === undefined) fs.rmSync(file(name));
    else file(name, content);
    const client = connect(t, controlPlane.address, config);
    t.match(await client.outcome(), pattern);
    t.equal(client.errors[0].stage, 'connection');
    const told = JSON.stringify([client.errors[0].message, client.warnings, client.xds.dump()]);
    t.notOk(told.includes(good.key.split('\n')[2]), 'the key is not shown');
    writeFiles(file, good);
    await client.retryUntil(() => client.updates > 0);
  }
});

t.test('a failed call names the file that cannot be read', async t => {
  const controlPlane = await startControlPlane(t);
  const config = { ca_certificate_file: scratch(t)('absent.pem') };
  register({ client: connect(t, controlPlane.address, config).xds });
  t.match(await createCaller(t, 'xds:///orders').failure(), {
    code: grpc.status.UNAVAILABLE,
    details: /absent.pem" does not exist/,
  });
});

t.test(
  'each renewal by symlink swap reaches new connections after the interval',
  posixOnly,
  async t => {
    const front = await startFront(t);
    const file = scratch(t);
    const mount = commonName => {
      fs.mkdirSync(file(commonName));
      const inside = (name, content) => file(`${commonName}/${name}`, content);
      writeFiles(inside, authority.issue({ commonName }));
      fs.symlinkSync(commonName, file('next'));
      fs.renameSync(file('next'), file('live'));
    };
    mount('first');
    const client = connect(
      t,
      front.address,
      writeFiles(name => file(`live/${name}`), {}),
    );
    t.equal(await client.outcome(), 'connected');

    for (const [old, renewed] of [
      ['first', 'second'],
      ['second', 'third'],
    ]) {
      mount(renewed);
      t.equal(await front.nextPeer(client), old, 'the files are not read before the interval');
      client.clock.advance(REFRESH_MS);
      t.equal(await front.nextPeer(client), renewed);
    }
  },
);

t.test('a new authority is trusted once the CA file holds it', async t => {
  const front = await startFront(t);
  const file = scratch(t);
  const client = connect(t, front.address, writeFiles(file, authority.issue({ commonName: 'a' })));
  t.equal(await client.outcome(), 'connected');
  front.trust(stranger);
  file('ca.pem', stranger.cert);
  client.clock.advance(REFRESH_MS);
  t.equal(await front.nextPeer(client), 'a');
});

t.test('a renewal caught halfway keeps the last good pair, and warns once', async t => {
  const front = await startFront(t);
  const file = scratch(t);
  const client = connect(
    t,
    front.address,
    writeFiles(file, authority.issue({ commonName: 'old' })),
  );
  const warnings = () => client.warnings.filter(text => text.includes('last good TLS'));
  t.equal(await client.outcome(), 'connected');
  const renewed = authority.issue({ commonName: 'new' });
  client.clock.advance(REFRESH_MS);

  file('cert.pem', renewed.cert.slice(0, 300));
  t.equal(await front.nextPeer(client), 'old');
  file('cert.pem', renewed.cert);
  t.equal(await front.nextPeer(client), 'old');
  t.equal(await front.nextPeer(client), 'old');
  t.match(warnings(), [/cert.pem" .*cut short/, /key.pem" does not match/]);
  t.equal(warnings().length, 2);

  file('key.pem', renewed.key);
  t.equal(await front.nextPeer(client), 'new', 'without waiting for another interval');
});
