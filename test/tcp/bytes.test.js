'use strict';

const { randomBytes } = require('node:crypto');
const { once } = require('node:events');
const { buffer, text } = require('node:stream/consumers');
const t = require('tap');
const { endpoints } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const support = require('../support/tcp');

const { CLIENT_NAME, errorOf, mutualTls, serverTls, startGreeters } = support;
const { startTcpBackend, startTcpMesh, tcpService } = support;
const MIB = 2 ** 20;

/** Reads to the end, and leaves the socket's other half open. */
const readAll = socket => text(socket.iterator({ destroyOnReturn: false }));

/** Writes until nothing more is taken for a number of turns, and says how much was. */
async function fill(socket) {
  const chunk = Buffer.alloc(MIB);
  let sent = 0;
  for (let still = 0; still < 50 && sent < 256 * MIB; still++) {
    if (!socket.writableNeedDrain) [sent, still] = (socket.write(chunk), [sent + MIB, 0]);
    await new Promise(setImmediate);
  }
  return sent;
}

for (const kind of ['plaintext', 'mutual TLS']) {
  const isTls = kind !== 'plaintext';
  /** The mesh, and `accepted`, which resolves with the first connection's far end. */
  const start = async (t, onSocket = () => {}) => {
    let accept;
    const accepted = new Promise(resolve => (accept = resolve));
    const handle = (socket, tcp) => (accept(socket), onSocket(socket, tcp));
    const backend = await startTcpBackend(t, handle, isTls && serverTls());
    const mesh = await startTcpMesh(t);
    await mesh.push(tcpService('db', [backend], { cluster: isTls ? mutualTls() : {} }));
    return { ...mesh, backend, accepted };
  };

  t.test(`bytes arrive whole and in order, from a buffer that is reused (${kind})`, async t => {
    const { open } = await start(t, socket => socket.pipe(socket));
    const [socket, data, reused] = [open(), randomBytes(2 * MIB), Buffer.alloc(MIB)];
    const echoed = buffer(socket);
    for (let at = 0, size = 1; at < data.length; at += size, size = Math.ceil(size * 1.3)) {
      const length = data.copy(reused, 0, at, at + size);
      await new Promise(resolve => socket.write(reused.subarray(0, length), resolve));
    }
    socket.end();
    t.ok((await echoed).equals(data));
  });

  t.test(`an endpoint answers after the application has ended its half (${kind})`, async t => {
    const { open, backend } = await start(t, async socket =>
      socket.end(`<${await readAll(socket)}>`),
    );
    t.equal(await text(open().end('question')), '<question>');
    await until(() => backend.sockets.size === 0);
  });

  for (const greeting of ['hello', '']) {
    t.test(
      `the application writes on after an endpoint ends with "${greeting}" (${kind})`,
      async t => {
        const { open, accepted } = await start(t, socket => socket.end(greeting));
        const socket = open({ allowHalfOpen: true });
        t.equal(await readAll(socket), greeting);
        socket.end('still here');
        t.equal(await readAll(await accepted), 'still here');
        t.equal(await errorOf(socket), null);
      },
    );
  }

  t.test(`small writes that come just before destroy are delivered (${kind})`, async t => {
    const { open, accepted } = await start(t);
    const socket = open();
    await once(socket, 'connect');
    for (const word of ['one ', Buffer.from('two '), 'three']) socket.write(word);
    socket.destroy();
    t.equal(await readAll(await accepted), 'one two three');
  });

  t.test(`all that was written before destroySoon reaches a slow endpoint (${kind})`, async t => {
    const { open, accepted } = await start(t);
    const socket = open();
    socket.write(Buffer.alloc(MIB / 2));
    socket.destroySoon();
    const [far] = await Promise.all([accepted, once(socket, 'close')]);
    t.equal((await buffer(far)).length, MIB / 2);
  });

  t.test(`long writes of text and bytes arrive whole and in order (${kind})`, async t => {
    const { open, accepted } = await start(t);
    const parts = ['é'.repeat(MIB + 1), randomBytes(MIB - 2), 'x', randomBytes(3 * MIB), ''];
    const socket = open();
    socket.cork();
    for (const part of parts) socket.write(part);
    socket.end();
    const sent = Buffer.concat(parts.map(part => Buffer.from(part)));
    t.ok((await buffer(await accepted)).equals(sent));
  });

  for (const slow of ['endpoint', 'application']) {
    t.test(`an ${slow} that does not read holds the other back (${kind})`, async t => {
      const { open, accepted } = await start(t);
      const ends = [open(), await accepted];
      const [writer, reader] = slow === 'endpoint' ? ends : ends.reverse();
      const sent = await fill(writer);
      t.ok(sent < 64 * MIB, `${sent / MIB} MiB were taken`);
      writer.end();
      t.equal((await buffer(reader)).length, sent);
    });
  }

  for (const last of ['', 'half an answer']) {
    t.test(`a reset after "${last}" is an error, and never an end (${kind})`, async t => {
      const { open } = await start(t, (socket, tcp) =>
        socket.once('data', () => socket.write(last, () => tcp.resetAndDestroy())),
      );
      const socket = open().on('end', () => t.fail('it ended'));
      socket.write('question');
      t.match(await errorOf(socket), {
        code: 'ECONNRESET',
        cause: { code: 'UPSTREAM_FAILED', message: /"db" lost its connection to 127/ },
      });
    });
  }

  t.test(`closing the client cuts its connections at both ends (${kind})`, async t => {
    const { open, accepted, xds } = await start(t, socket => socket.write('hello'));
    const socket = open();
    await once(socket, 'data');
    const errors = Promise.all([errorOf(socket), errorOf(await accepted)]);
    await xds.close();
    t.match(await errors, [{ cause: { code: 'CLIENT_CLOSED' } }, { code: 'ECONNRESET' }]);
    t.match(await errorOf(open()), { code: 'ECONNREFUSED', cause: { code: 'CLIENT_CLOSED' } });
  });
}

t.test("mutual TLS presents our identity, and the cluster's ALPN but for Istio's own", async t => {
  const alpn = ['istio-peer-exchange', 'istio'];
  const describe = socket =>
    socket.end(`${socket.getPeerCertificate().subjectaltname} ${socket.alpnProtocol}`);
  const backend = await startTcpBackend(t, describe, { ...serverTls(), ALPNProtocols: alpn });
  const { push, whoAnswers } = await startTcpMesh(t);
  await push(tcpService('db', [backend], { cluster: mutualTls({ alpn }) }));
  t.equal(await whoAnswers(), `URI:${CLIENT_NAME} istio`);
});

t.test('an endpoint with another identity, or with no TLS, gets no byte of ours', async t => {
  let heard = '';
  const listen = socket => socket.on('data', chunk => (heard += chunk) && socket.end('what?!'));
  const impostor = await startTcpBackend(t, listen, serverTls());
  const plain = await startTcpBackend(t, listen);
  const { push, open } = await startTcpMesh(t);
  await push(tcpService('db', [impostor, plain], { cluster: mutualTls({ name: 'spiffe://a/b' }) }));
  for (let i = 0; i < 2; i++) {
    const socket = open().on('connect', () => t.fail('it connected'));
    t.match(await errorOf(socket.end('password')), { cause: { code: 'HANDSHAKE_FAILED' } });
  }
  t.same([impostor.connections, plain.connections], [1, 1]);
  t.notMatch(heard, 'password');
});

t.test('an endpoint that refuses our certificate after the handshake is an error', async t => {
  const backend = await startTcpBackend(t, socket => socket.end('welcome'), serverTls());
  const { push, open } = await startTcpMesh(t);
  const { transport_socket } = mutualTls();
  delete transport_socket.typed_config.common_tls_context.tls_certificates;
  await push(tcpService('db', [backend], { cluster: { transport_socket } }));
  t.match(await errorOf(open()), {
    code: 'ECONNREFUSED',
    cause: { code: 'HANDSHAKE_FAILED', message: /requires a client certificate/ },
  });
});

t.test('transport_socket_matches give each endpoint its own security', async t => {
  const meshed = await startTcpBackend(t, socket => socket.end('meshed'), serverTls());
  const [plain] = await startGreeters(t, 'plain');
  const { push, tally } = await startTcpMesh(t);
  const match = { tlsMode: 'istio' };
  const cluster = { transport_socket_matches: [{ name: 'mesh', match, ...mutualTls() }] };
  const listed = endpoints('db', [meshed, plain]);
  const filter_metadata = { 'envoy.transport_socket_match': match };
  listed.endpoints[0].lb_endpoints[0].metadata = { filter_metadata };
  await push(tcpService('db', [], { cluster }).slice(0, 2), listed);
  t.same(await tally(4), { meshed: 2, plain: 2 });
});
