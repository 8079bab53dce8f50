'use strict';

const { createHash, randomBytes } = require('node:crypto');
const { once } = require('node:events');
const http2 = require('node:http2');
const { Readable } = require('node:stream');
const axios = require('axios');
const superagent = require('superagent');
const t = require('tap');
const undici = require('undici');
const { WebSocket, WebSocketServer } = require('ws');
const { XdsError } = require('xds-mesh');
const { answerTo, errorOf, lookup, startAgent } = require('../../support/agent');
const { until } = require('../../support/caller');
const { createAuthority } = require('../../support/certificates');
const { URL, script } = require('../../support/forwarding');
const { serve, typed } = require('../../support/http-upstream');

const LARGE = randomBytes(3 * 2 ** 20);
const digest = bytes => createHash('sha256').update(bytes).digest('hex');
const causes = error => (error ? [error, ...causes(error.cause)] : []);

/** Each POSTs `body`, and resolves with the status and the text of the response. */
const LIBRARIES = {
  async 'http.request'({ open }, { body, signal }) {
    const request = open({ method: 'POST', signal }).on('error', () => {});
    const response = await answerTo(request, body);
    return [response.statusCode, response.body];
  },
  async axios({ agent }, { body, signal }) {
    const options = { httpAgent: agent, proxy: false, responseType: 'text', lookup, signal };
    const { status, data } = await axios.post(URL, body, options);
    return [status, data];
  },
  async got({ agent }, { body, signal }) {
    const { got } = await import('got');
    const options = { agent: { http: agent }, dnsLookup: lookup, body, signal };
    const response = await got.post(URL, options);
    return [response.statusCode, response.body];
  },
  async 'node-fetch'({ agent }, { body, signal }) {
    const { default: fetch } = await import('node-fetch');
    const response = await fetch(URL, { agent, method: 'POST', body, signal });
    return [response.status, await response.text()];
  },
  async superagent({ agent }, { body, signal }) {
    const request = superagent.post(URL).agent(agent).lookup(lookup).buffer().type('text');
    signal?.addEventListener('abort', () => void request.abort());
    const response = await request.parse(superagent.parse.text).send(body);
    return [response.status, response.text];
  },
  /** This is how its bytes come under `auto`. */
  async undici({ agent }, { body, signal }) {
    const connect = (_, done) => {
      const socket = agent.createConnection({ host: 'orders', port: 80, lookup });
      socket.once('connect', () => done(null, socket));
    };
    const dispatcher = new undici.Agent({ connect });
    const response = await undici.fetch(URL, { dispatcher, method: 'POST', body, signal });
    return [response.status, await response.text()];
  },
};

/** Answers with the digest of the body, and then as many bytes again. */
async function digestOf(req, res) {
  const sum = digest(Buffer.concat(await req.toArray()));
  res.setHeader('content-type', 'text/plain');
  Readable.from([sum, LARGE.toString('hex')]).pipe(res);
}

/** A backend that takes only mutual TLS, and the fields of a cluster that speaks HTTP/2 to it. */
async function startSecure(t, handler, settings) {
  const ca = createAuthority();
  const [ours, theirs] = ['web', 'orders'].map(name =>
    ca.issue({ uri: [`spiffe://shop/${name}`] }),
  );
  const options = { cert: theirs.cert, key: theirs.key, ca: ca.cert, requestCert: true, settings };
  const backend = await serve(t, http2.createSecureServer(options, handler));
  const inline = text => ({ inline_string: text });
  const common_tls_context = {
    tls_certificates: [{ certificate_chain: inline(ours.cert), private_key: inline(ours.key) }],
    validation_context: { trusted_ca: inline(ca.cert) },
    alpn_protocols: ['h2'],
  };
  const type = 'extensions.transport_sockets.tls.v3.UpstreamTlsContext';
  const transport_socket = { name: 'tls', typed_config: typed(type, { common_tls_context }) };
  const cluster = { transport_socket, http2_protocol_options: {} };
  return { server: backend.server, options: { backends: () => [backend], cluster } };
}

for (const [name, post] of Object.entries(LIBRARIES)) {
  t.test(`${name} gets retries, timeouts, aborts and errors from the mesh`, async t => {
    const action = { timeout: '5s', retry_policy: { retry_on: '5xx', num_retries: 1 } };
    const mesh = await startAgent(t, { action, manualClock: true });
    const { backend, clock, held } = mesh;

    script(backend, 503);
    const retried = post(mesh, { body: 'crème' });
    await until(() => backend.requests.length === 2 || void clock.advance(5));
    const [status, text] = await retried;
    t.match({ status, ...JSON.parse(text) }, { status: 200, method: 'POST', body: 'crème' });

    backend.handler = (req, res) => res.writeHead(200).write('part', () => res.destroy());
    await t.rejects(post(mesh, { body: 'a' }), 'a response that is cut short is an error');

    mesh.hold();
    const stop = new AbortController();
    const aborted = post(mesh, { body: 'a', signal: stop.signal }).catch(error => error);
    const { res } = await held(1);
    stop.abort();
    await once(res, 'close');
    t.match((await aborted).message, /abort|cancel/i);

    const late = post(mesh, { body: 'a' }).catch(error => error);
    await held(2);
    clock.advance(5000);
    const chain = causes(await late);
    t.ok(chain.some(error => error.code === 'ETIMEDOUT'));
    // node-fetch keeps only the code and the message of an error.
    if (name === 'node-fetch') t.match(chain[0].message, /cluster "orders"/);
    else t.equal(chain.find(error => error instanceof XdsError).code, 'UPSTREAM_TIMEOUT');
  });

  t.test(`${name} moves large bodies unchanged, over HTTP/1.1 or HTTP/2 and TLS`, async t => {
    const plain = await startAgent(t);
    plain.backend.handler = digestOf;
    const secure = await startAgent(t, (await startSecure(t, digestOf)).options);
    for (const mesh of [plain, secure]) {
      const [status, text] = await post(mesh, { body: LARGE });
      t.equal(status, 200);
      t.equal(digest(text), digest(digest(LARGE) + LARGE.toString('hex')));
    }
  });
}

t.test('ws exchanges messages, and closes in order', async t => {
  const { agent, backend } = await startAgent(t);
  const server = new WebSocketServer({ server: backend.server });
  server.on('connection', peer => peer.on('message', data => peer.send(data)).send('hello'));
  const socket = new WebSocket('ws://orders/feed', { agent, lookup });
  t.equal(String((await once(socket, 'message'))[0]), 'hello');
  socket.send(LARGE);
  t.equal(digest((await once(socket, 'message'))[0]), digest(LARGE));
  socket.close(4000);
  t.equal((await once(socket, 'close'))[0], 4000);
  await until(() => backend.sockets.size === 0);
});

t.test('ws reaches a server that speaks only HTTP/2', async t => {
  const { server, options } = await startSecure(t, undefined, { enableConnectProtocol: true });
  server.on('stream', stream => {
    stream.on('error', () => {}).respond();
    stream.write(Buffer.from('\x81\x02hi', 'latin1'));
  });
  const { agent } = await startAgent(t, options);
  const socket = new WebSocket('ws://orders/feed', { agent, lookup });
  t.equal(String((await once(socket, 'message'))[0]), 'hi');
  socket.terminate();
});

t.test('what is written to an upgraded socket just before it is destroyed arrives', async t => {
  const { server, options } = await startSecure(t, undefined, { enableConnectProtocol: true });
  const heard = new Promise(resolve =>
    server.on('stream', stream => {
      let bytes = '';
      stream.on('error', () => {}).respond();
      stream.on('data', chunk => (bytes += chunk)).on('close', () => resolve(bytes));
    }),
  );
  const { open } = await startAgent(t, options);
  const request = open({ headers: { connection: 'upgrade', upgrade: 'echo' } });
  const [, socket] = await once(request.end(), 'upgrade');
  socket.write('last ');
  socket.write('words');
  socket.destroy();
  t.equal(await heard, 'last words');
});

t.test('ws hears of a refusal, and either end hears when the other is gone', async t => {
  const { agent, backend } = await startAgent(t);
  const open = () => new WebSocket('ws://orders/feed', { agent, lookup });
  script(backend, 403);
  t.match((await errorOf(open())).message, /403/);

  const server = new WebSocketServer({ server: backend.server });
  for (const quitter of [0, 1]) {
    const socket = open();
    const [[peer]] = await Promise.all([once(server, 'connection'), once(socket, 'open')]);
    const ends = [socket, peer];
    ends[quitter].terminate();
    t.equal((await once(ends[1 - quitter], 'close'))[0], 1006);
  }
});

t.test('a redirect to https: is never sent through the mesh', async t => {
  const mesh = await startAgent(t);
  const location = `https://${mesh.backend.address}/secret`;
  mesh.backend.handler = (_, res) => res.writeHead(307, { location }).end();
  for (const name of ['axios', 'got', 'node-fetch']) {
    mesh.backend.requests.length = 0;
    // It is dialled directly, and the backend speaks no TLS, or else the agent is refused.
    await t.rejects(LIBRARIES[name](mesh, { body: 'a' }), /SSL|Protocol "https:"/, name);
    t.equal(mesh.backend.requests.length, 1);
  }
});
