'use strict';

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const { PassThrough } = require('node:stream');
const { text } = require('node:stream/consumers');
const t = require('tap');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { until } = require('../../support/caller');
const { serve, start } = require('../../support/http-upstream');
const { startRawHttp1, startRawHttp2 } = require('../../support/raw-backends');

const H2 = { http2_protocol_options: {} };
const PUT = { origin: 'http://orders', path: '/', method: 'PUT' };
const LETTERS = [...'abcdefgh'];
const SPELT = LETTERS.map(letter => letter.repeat(4096)).join('');
const turn = () => new Promise(setImmediate);

/** `uploads` has each request's `headers`, its `body` so far, and at last whether it `isWhole`. */
async function startRecorder(t, createServer) {
  const server = createServer((req, res) => {
    const upload = { headers: req.headers, body: '', isWhole: undefined };
    const status = backend.statuses.shift() ?? 200;
    backend.uploads.push(upload);
    req.on('error', () => {}).on('data', chunk => (upload.body += chunk));
    req.on('end', () => {
      upload.isWhole = !req.aborted && !req.stream?.rstCode;
      if (upload.isWhole) res.writeHead(status).end();
    });
    req.on('close', () => (upload.isWhole ??= false));
  });
  const backend = Object.assign(await serve(t, server), { uploads: [], statuses: [] });
  return backend;
}

async function* refilled() {
  const buffer = Buffer.alloc(4096);
  for (const letter of LETTERS) yield buffer.fill(letter);
}

for (const [version, createServer, fields] of [
  ['HTTP/1.1', http.createServer, {}],
  ['HTTP/2', http2.createServer, H2],
]) {
  t.test(version, async t => {
    const [backend, mirror] = await Promise.all([1, 2].map(() => startRecorder(t, createServer)));
    const { dispatcher, push } = await start(t);
    const mirrored = {
      retry_policy: { retry_on: '5xx', retry_back_off: { base_interval: '0.001s' } },
      request_mirror_policies: [{ cluster: 'mirror' }],
    };
    const table = [
      route('orders', { match: { path: '/twice' }, action: mirrored }),
      route('orders'),
    ];
    await push(
      [listener('orders'), routes('orders', table)],
      [cluster('orders', fields), endpoints('orders', [backend])],
      [cluster('mirror', fields), endpoints('mirror', [mirror])],
    );
    const put = async options => (await dispatcher.request({ ...PUT, ...options })).body.dump();
    const ended = ({ uploads }, count) =>
      until(() => uploads[count - 1]?.isWhole !== undefined && uploads.splice(0));

    await t.test("a mirror's copy is its own, whatever the caller does next", async t => {
      await put({});
      const body = Buffer.alloc(200_000, 'a');
      // The mirror's first connection is not served until the caller has its response.
      const [accept] = mirror.server.listeners('connection');
      mirror.server.off('connection', accept);
      const connected = once(mirror.server, 'connection');
      await put({ path: '/twice', body });
      body.fill('z');
      accept.apply(mirror.server.on('connection', accept), await connected);
      t.match((await ended(mirror, 1))[0].body, /^a{200000}$/);
      await ended(backend, 2);
    });

    await t.test('a source may refill one buffer, through a retry and a mirror too', async t => {
      backend.statuses.push(200, 503);
      await put({ body: refilled() });
      await put({ path: '/twice', body: refilled() });
      const seen = [...(await ended(backend, 3)), ...(await ended(mirror, 1))];
      t.same(
        seen.map(({ body }) => body === SPELT),
        [true, true, true, true],
      );
    });

    const broken = () => Promise.reject(new Error('the disk broke'));
    for (const [title, length, last, message] of [
      ['fails', undefined, broken, /the disk broke/],
      ['fails after its last byte', 8, broken, /the disk broke/],
      ['is short', 9, () => '', /shorter than its content-length of 9/],
      ['goes on after its last byte', 8, () => 'more', /longer than its content-length of 8/],
    ]) {
      await t.test(`a body that ${title} never looks whole`, async t => {
        async function* body() {
          yield 'some';
          await until(() => backend.uploads[0]?.body, 'the first bytes');
          yield 'more';
          for (let i = 0; i < 10; i++) await turn();
          yield await last();
        }
        const headers = { 'content-length': length };
        await t.rejects(put({ headers, body: body() }), { code: 'REQUEST_INVALID', message });
        const [seen] = await ended(backend, 1);
        t.equal(seen.isWhole, false);
        t.not(seen.body.length, length);
      });
    }

    await t.test('a buffer with the wrong length is not sent', async t => {
      const headers = { 'content-length': 2 };
      await t.rejects(put({ headers, body: 'long' }), { code: 'REQUEST_INVALID' });
      t.same(backend.uploads, []);
    });

    await t.test('nor does a relayed HTTP/2 request that its caller reset look whole', async t => {
      const relay = await serve(t, http2.createServer());
      const session = http2.connect(`http://${relay.address}`).on('error', () => {});
      t.teardown(() => session.destroy());
      const stream = session.request({ ':method': 'PUT' }).on('error', () => {});
      stream.write('some');
      const [body] = await once(relay.server, 'request');
      const failing = t.rejects(put({ body }));
      await until(() => backend.uploads[0]?.body, 'the first bytes');
      stream.destroy(new Error('gave up'));
      await failing;
      t.equal((await ended(backend, 1))[0].isWhole, false);
    });

    await t.test("a header's bytes arrive unchanged, but for the space around them", async t => {
      const value = '\xa0\xe6\x8a\xa5\xff\xa0';
      await put({ headers: { x: ` ${value}\t` } });
      t.equal((await ended(backend, 1))[0].headers.x, value);
    });
  });
}

t.test('headers too large for HTTP/2 fail their own request, and spare the connection', async t => {
  const backend = await startRawHttp2(t, f => [f.head(200, [], true)]);
  const { dispatcher, push } = await start(t);
  await push(service('orders', [backend], { cluster: H2 }));
  const send = bytes => dispatcher.request({ ...PUT, headers: { x: 'x'.repeat(bytes) } });
  await t.rejects(send(90_000), { code: 'REQUEST_INVALID', message: /that HTTP\/2 can send/ });
  t.same([(await send(64_000)).statusCode, backend.connections], [200, 1]);
});

const REFUSAL = 'HTTP/1.1 413 Too Large\r\ncontent-length: 2\r\n\r\nno';
function* endless() {
  for (const chunk = Buffer.alloc(65_536); ;) yield chunk;
}
const EARLY = {
  'closes at once': [startRawHttp1, {}, socket => socket.write(REFUSAL, () => socket.destroy())],
  'reads no more': [startRawHttp1, {}, socket => socket.pause().write(REFUSAL)],
  'resets the stream': [startRawHttp2, H2, f => [f.head(413), f.data('no', true), f.reset(0)]],
  'leaves the stream open': [startRawHttp2, H2, f => [f.head(413), f.data('no', true)]],
};
for (const [what, [startRaw, fields, answer]] of Object.entries(EARLY)) {
  t.test(`an early response arrives if its server ${what}`, async t => {
    const backend = await startRaw(t, answer);
    const { dispatcher, push } = await start(t);
    await push(service('orders', [backend], { cluster: fields }));
    const large = Buffer.alloc(16 * 1024 * 1024);
    for (const body of [large, large, endless(), endless()]) {
      const response = await dispatcher.request({ ...PUT, body });
      t.same([response.statusCode, await text(response.body)], [413, 'no']);
    }
    await t.resolves(dispatcher.close());
  });
}

t.test('an early HTTP/2 response arrives though the upload meets a reset first', async t => {
  const body = new PassThrough();
  const backend = await startRawHttp2(t, (f, socket) => {
    socket.write(Buffer.concat([f.head(413), f.data('no', true)]), () => {
      body.write('more');
      socket.resetAndDestroy();
    });
  });
  const { dispatcher, push } = await start(t);
  await push(service('orders', [backend], { cluster: H2 }));
  body.write('some');
  const response = await dispatcher.request({ ...PUT, body });
  t.same([response.statusCode, await text(response.body)], [413, 'no']);
});
