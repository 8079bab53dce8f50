'use strict';

const { once } = require('node:events');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const fc = require('fast-check');
const t = require('tap');
const { encodeHeader, parseHeader, readHeader } = require('../../dist/linkerd/transport-header');
const { ManualClock } = require('../../dist/testing/manual-clock');

const PREFACE = Buffer.from('transport.l5d.io/v1\r\n\r\n');
const SEEDED = { seed: 9, numRuns: 300 };
const hex = digits => Buffer.from(digits.replaceAll(' ', ''), 'hex');
const prefaced = digits => Buffer.concat([PREFACE, hex(digits)]);
const HTTP2_8080 = prefaced('00000007 08903f 1a021200');

/** `connect()` gives both ends of a connection, and the reading of its header. */
async function listen(t) {
  const clock = new ManualClock();
  const server = net.createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  t.teardown(() => void server.close());
  const connect = async () => {
    const client = net.connect(server.address().port, '127.0.0.1').on('error', () => {});
    t.teardown(() => void client.destroy());
    const [socket] = await once(server, 'connection');
    return { client: client.setNoDelay().resume(), socket, header: readHeader(socket, clock) };
  };
  return { clock, connect };
}

t.test('a header has the bytes that a sidecar expects', async t => {
  t.same(encodeHeader({ port: 8080, name: '', protocol: 'http2' }), HTTP2_8080);
  t.same(
    encodeHeader({ port: 80, name: '', protocol: 'http1' }),
    prefaced('00000006 0850 1a020a00'),
  );
  t.same(encodeHeader({ port: 80, name: 'a.b' }), prefaced('00000007 0850 1203612e62'));
});

t.test('any header reads back as written, and not before its last byte', async t => {
  const headers = fc.record({
    port: fc.integer({ min: 1, max: 65535 }),
    name: fc.oneof(fc.constant(''), fc.domain()),
    protocol: fc.constantFrom('http1', 'http2', undefined),
  });
  const readsBack = (header, cut) => {
    const bytes = encodeHeader(header);
    const parsed = parseHeader(Buffer.concat([bytes, Buffer.from('more')]));
    return (
      parsed.size === bytes.length &&
      Object.keys(header).every(key => parsed.header[key] === header[key]) &&
      parseHeader(bytes.subarray(0, cut % bytes.length)) === undefined
    );
  };
  t.doesNotThrow(() => fc.assert(fc.property(headers, fc.nat(), readsBack), SEEDED));
  t.equal(
    parseHeader(prefaced('00000004 0850 4801')).header.port,
    80,
    'a new field is passed over',
  );
});

t.test('what follows a header is left to be read, however the two are split', async t => {
  const { connect, clock } = await listen(t);
  const bytes = Buffer.concat([HTTP2_8080, Buffer.from('request')]);
  for (const cut of [1, 25, 30, HTTP2_8080.length, bytes.length]) {
    const { client, socket, header } = await connect();
    client.write(bytes.subarray(0, cut));
    await once(socket, 'readable');
    client.end(bytes.subarray(cut));
    t.same(await header, { port: 8080, name: '', protocol: 'http2' });
    t.equal(await text(socket), 'request');
  }
  t.equal(clock.pending, 0);
});

t.test('a bad header closes its connection, and no other', async t => {
  const { connect, clock } = await listen(t);
  const good = await connect();
  good.client.write(HTTP2_8080.subarray(0, 10));
  for (const [bytes, problem] of [
    [Buffer.from('G'), /does not begin with a transport header/],
    [prefaced('ffffffff'), /4294967295 bytes, above the limit of 16 KiB/],
    [prefaced('00000000'), /malformed: its port is 0/],
    [prefaced('00000004 08808004'), /malformed: its port is 65536/],
    [prefaced('00000004 0850 1209'), /malformed/],
    [prefaced('00000006 0850 12020a21'), /malformed: its name, .*, is not a DNS name/],
  ]) {
    const { client, header } = await connect();
    client.write(bytes);
    await Promise.all([t.rejects(header, problem), new Promise(done => client.on('close', done))]);
  }
  const cutShort = await connect();
  cutShort.client.end(PREFACE);
  await t.rejects(cutShort.header, /ended before its transport header/);
  good.client.write(HTTP2_8080.subarray(10));
  t.match(await good.header, { port: 8080 });

  const slow = await connect();
  clock.advance(9999);
  slow.client.write(PREFACE);
  await once(slow.socket, 'readable');
  clock.advance(1);
  await t.rejects(slow.header, /no whole transport header came within 10 s/);
  t.same([slow.socket.destroyed, good.socket.destroyed], [true, false]);
});
