'use strict';

// Sends one request, by any protocol and from any address of loopback, and notes all that is seen.

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const net = require('node:net');
const { Duplex } = require('node:stream');
const tls = require('node:tls');
const { headersOf } = require('../backends');
const { steady } = require('../exchange');
const { CALLER } = require('./shapes');

const PATIENCE_MS = 10_000;
const CLOSED = { status: 'closed', headers: {} };

async function secure(socket, { alpn, sni, ...options }) {
  const settings = { ALPNProtocols: alpn, servername: sni, rejectUnauthorized: false };
  const secured = tls.connect({ socket, ...settings, ...options }).on('error', () => {});
  await once(secured, 'secureConnect');
  return secured;
}

/** Node's client reads the response, and `text` is sent in place of its request. */
function sending(text, socket) {
  const stream = new Duplex({ read() {}, write: (chunk, encoding, done) => done() });
  socket.on('data', chunk => stream.push(chunk)).on('close', () => stream.push(null));
  socket.write(text, 'latin1');
  return stream;
}

function overHttp1(socket, { method, path, body, chunked, trailers, raw }, headers) {
  return new Promise(resolve => {
    const createConnection = () => (raw ? sending(raw, socket) : socket);
    const all = { connection: 'keep-alive', ...headers };
    const request = http.request({ method, path, headers: all, createConnection });
    let answered = false;
    const done = (response, body, ending) => {
      const trailers = JSON.stringify(response.trailers);
      resolve({
        status: response.statusCode,
        headers: headersOf(response),
        body,
        ending,
        trailers,
      });
    };
    request.on('error', () => answered || resolve(CLOSED));
    request.on('response', response => {
      answered = true;
      let text = '';
      response.on('data', chunk => (text += chunk)).on('error', () => {});
      response.on('close', () => done(response, text, response.complete ? 'whole' : 'cut'));
    });
    request.on('upgrade', response => {
      void echo(socket).then(({ body }) => done(response, body, 'tunnel'));
    });
    if (!chunked && !trailers) return void request.end(body);
    request.write(body);
    request.addTrailers({ ...trailers });
    request.end();
  });
}

async function overHttp2(socket, { method, path, body, trailers }, { host, ...headers }) {
  const scheme = socket.encrypted ? 'https' : 'http';
  const session = http2.connect(`${scheme}://${host}`, { createConnection: () => socket });
  session.on('error', () => {});
  // A WebSocket may be asked for only once the server's settings have allowed it (RFC 8441).
  const isTunnel = method === 'CONNECT';
  if (isTunnel) await once(session, 'remoteSettings');
  return new Promise(resolve => {
    const stream = session.request(
      { ':method': method, ':path': path, ':authority': host, ...headers },
      { endStream: body === undefined && !isTunnel, waitForTrailers: Boolean(trailers) },
    );
    if (isTunnel) stream.once('data', () => stream.close());
    const seen = { body: '', trailers: '{}' };
    stream.on('error', () => {}).on('data', chunk => (seen.body += chunk));
    stream.on('wantTrailers', () => stream.sendTrailers(trailers));
    stream.on('trailers', fields => (seen.trailers = JSON.stringify(fields)));
    stream.on('response', (fields, flags, rawHeaders) => {
      const { ':status': status, ...headers } = headersOf({ rawHeaders });
      Object.assign(seen, { status: Number(status), headers });
      if (isTunnel) stream[seen.status === 200 ? 'write' : 'end']('a ping');
    });
    stream.on('close', () => {
      resolve(seen.status ? { ...seen, ending: stream.rstCode ? 'cut' : 'whole' } : CLOSED);
      session.destroy();
    });
    if (body !== undefined) stream.end(body);
  });
}

function hear(socket, status = 'greeted') {
  return new Promise(resolve => {
    socket.once('data', bytes => resolve({ status, body: String(bytes), headers: {} }));
    socket.on('close', () => resolve(CLOSED)).resume();
  });
}

/** Envoy's TLS inspector waits for at least five bytes. */
function echo(socket) {
  socket.write('a ping');
  return hear(socket, 'echoed');
}

async function send({ host, port }, request) {
  const { from = CALLER, preface, over } = request;
  const tcp = net.connect({ host, port, localAddress: from, noDelay: true }).on('error', () => {});
  const speak = async () => {
    await once(tcp, 'connect');
    if (preface) await new Promise(resolve => tcp.write(preface, resolve));
    const socket = request.tls ? await secure(tcp, request.tls).catch(() => undefined) : tcp;
    if (!socket) return CLOSED;
    const { alpnProtocol: alpn } = socket;
    const carry = { h2: overHttp2, tcp: echo, silence: () => hear(socket) }[over] ?? overHttp1;
    const response = await carry(socket, request, { host: 'shop.test', ...request.headers });
    return response === CLOSED ? response : { ...response, alpn };
  };
  const hung = once(AbortSignal.timeout(PATIENCE_MS), 'abort').then(() => ({
    status: 'hung',
    headers: {},
  }));
  return Promise.race([speak(), hung]).finally(() => tcp.destroy());
}

function masked(name, value, port, { headers }) {
  if (name === 'x-forwarded-port' && value === String(port)) return '<port>';
  if (name === 'sec-websocket-key' && value !== headers[name]) return '<key>';
  // Envoy writes the same time again, in milliseconds.
  if (name === 'grpc-timeout') return value.replace(/S$/, '000m');
  return steady(name, value, headers['x-request-id']);
}

/** Gives what the caller, the application and the authorization services saw, as one flat object. */
async function exchange(address, application, services, request) {
  application.reply = request.reply ?? {};
  const response = await send(address, request);
  const arrivals = application.arrivals.splice(0);
  const seen = { arrivals: arrivals.length };
  const note = (prefix, { headers, ...fields }) => {
    for (const [name, value] of Object.entries(fields)) seen[`${prefix} ${name}`] = value;
    for (const [name, value] of Object.entries(headers)) {
      seen[`${prefix} header ${name}`] = masked(name, value, address.port, request);
    }
  };
  note('response', response);
  if (arrivals[0]) note('request', arrivals[0]);
  (await services.checks()).forEach((check, i) => note(`check ${i + 1}`, check));
  return seen;
}

module.exports = { exchange };
