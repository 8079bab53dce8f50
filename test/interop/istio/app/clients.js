'use strict';

// Each client fills in an `answer` as it goes, so that a failure keeps what had arrived before it.

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const tls = require('node:tls');
const grpc = require('@grpc/grpc-js');
const WebSocket = require('ws');

const same = bytes => bytes;
const keptAlive = new http.Agent({ keepAlive: true });

/** Whether a peer's close is seen as a FIN or a reset depends on what it had read by then. */
const FAILURES = {
  ECONNRESET: 'closed',
  EPIPE: 'closed',
  UND_ERR_SOCKET: 'closed',
  ERR_STREAM_PREMATURE_CLOSE: 'closed',
  ERR_HTTP2_STREAM_CANCEL: 'closed',
  // A reset may overtake this alert.
  ERR_SSL_TLSV13_ALERT_CERTIFICATE_REQUIRED: 'closed',
  ECONNREFUSED: 'refused',
  ENOTFOUND: 'not found',
};

async function readBody(stream, answer) {
  answer.body = '';
  for await (const chunk of stream ?? []) answer.body += Buffer.from(chunk).toString('latin1');
}

async function socketCall(socket, request, answer, onEnd) {
  const { send = `hello ${request.id}\n`, end = 'after reply', serverFirst } = request;
  onEnd(() => socket.destroy());
  answer.body = '';
  let isSent = false;
  const write = () => {
    isSent = true;
    socket.write(send, 'latin1');
    if (end === 'at once') socket.end();
  };
  if (!serverFirst) write();
  socket.on('data', bytes => {
    answer.body += bytes.toString('latin1');
    if (!isSent) write();
    else if (end === 'after reply') socket.end();
  });
  await once(socket, 'end');
  if (answer.body === '') answer.ending = 'closed';
}

const CLIENTS = {
  async fetch({ url, method, headers, body }, answer, onEnd) {
    const aborter = new AbortController();
    onEnd(() => aborter.abort());
    const { signal } = aborter;
    const response = await fetch(url, { method, headers, body, redirect: 'manual', signal });
    Object.assign(answer, {
      status: response.status,
      headers: Object.fromEntries(response.headers),
    });
    await readBody(response.body, answer);
  },

  async http({ url, path, method, headers, body, trailers, keepAlive, tls }, answer, onEnd) {
    const library = url.startsWith('https:') ? https : http;
    const agent = keepAlive ? keptAlive : new library.Agent({ keepAlive: true });
    const options = { method, headers, agent, rejectUnauthorized: false, ...tls };
    const request = library.request(url, { ...options, ...(path && { path }) });
    onEnd(() => (keepAlive ? request : agent).destroy());
    if (trailers) {
      request.write(body ?? '');
      request.addTrailers(trailers);
    }
    request.on('error', () => {}).end(trailers ? undefined : body);
    const [response] = await once(request, 'response');
    Object.assign(answer, { status: response.statusCode, headers: response.headers });
    await readBody(response, answer);
    answer.trailers = response.trailers;
  },

  async http2({ url, path, method = 'GET', headers, body }, answer, onEnd) {
    const { origin, pathname, search } = new URL(url);
    const session = http2.connect(origin, { rejectUnauthorized: false }).on('error', () => {});
    onEnd(() => session.destroy());
    const head = { ':method': method, ':path': path ?? pathname + search, ...headers };
    const stream = session.request(head, { endStream: body === undefined });
    if (body !== undefined) stream.end(body);
    stream.on('response', ({ ':status': status, ...headers }) => {
      Object.assign(answer, { status, headers });
    });
    stream.on('trailers', trailers => (answer.trailers = trailers));
    await readBody(stream, answer);
    if (!answer.status) answer.ending = 'closed';
  },

  async grpc({ url, headers, body = 'hello', messages, deadlineMs }, answer, onEnd) {
    const { host, pathname } = new URL(url);
    const options = { 'grpc.use_local_subchannel_pool': 1 };
    const client = new grpc.Client(host, grpc.credentials.createInsecure(), options);
    onEnd(() => client.close());
    const metadata = new grpc.Metadata();
    for (const header of Object.entries(headers)) metadata.set(...header);
    const method = pathname || `/test.Service/${messages ? 'Stream' : 'Call'}`;
    const settings = deadlineMs ? { deadline: Date.now() + deadlineMs } : {};
    const call = client.makeBidiStreamRequest(method, same, same, metadata, settings);
    answer.body = '';
    call.on('error', () => {}).on('data', message => (answer.body += message));
    call.on('metadata', received => (answer.headers = received.getMap()));
    for (const message of messages ?? [body]) call.write(Buffer.from(message));
    call.end();
    const status = await new Promise(resolve => call.on('status', resolve));
    Object.assign(answer, { code: status.code, details: status.details });
    answer.trailers = status.metadata.getMap();
  },

  async ws({ url, headers, body = 'hello' }, answer, onEnd) {
    const socket = new WebSocket(url, { headers });
    onEnd(() => socket.terminate());
    const note = response =>
      Object.assign(answer, { status: response.statusCode, headers: response.headers });
    socket.on('upgrade', note).on('open', () => socket.send(body));
    socket.on('message', data => {
      answer.body = String(data);
      socket.close(1000);
    });
    await new Promise((resolve, reject) => {
      socket.on('error', reject).on('close', code => resolve((answer.code = code)));
      socket.on('unexpected-response', (_, response) => {
        note(response);
        readBody(response, answer).then(resolve, reject);
      });
    });
  },

  tcp(request, answer, onEnd) {
    const { hostname, port } = new URL(request.url);
    return socketCall(net.connect(Number(port), hostname), request, answer, onEnd);
  },

  tls(request, answer, onEnd) {
    const { hostname: host, port } = new URL(request.url);
    const servername = net.isIP(host) ? undefined : host;
    const options = { host, port: Number(port), servername, rejectUnauthorized: false };
    const socket = tls.connect({ ...options, ...request.tls });
    socket.on('secureConnect', () => {
      const certificate = socket.getPeerX509Certificate();
      answer.tls = { alpn: socket.alpnProtocol, names: certificate?.subjectAltName };
      if (request.showsCertificate) answer.certificate = certificate.toString();
    });
    return socketCall(socket, request, answer, onEnd);
  },
};

const BY_SCHEME = { http: 'http', https: 'http', grpc: 'grpc', ws: 'ws', tcp: 'tcp', tls: 'tls' };

async function call(request) {
  const { url, via = BY_SCHEME[url.split(':')[0]], timeoutMs = 15_000 } = request;
  const answer = { ending: 'complete' };
  const endings = [];
  const late = new Promise((_, reject) => {
    const timer = setTimeout(reject, timeoutMs, { code: 'timeout' });
    endings.push(() => clearTimeout(timer));
  });
  try {
    await Promise.race([CLIENTS[via](request, answer, end => endings.push(end)), late]);
  } catch (error) {
    const code = error.code ?? error.cause?.code ?? error.message;
    answer.ending = FAILURES[code] ?? code;
    answer.error = [error.message, error.cause?.message].filter(Boolean).join(': ');
  }
  const result = JSON.parse(JSON.stringify(answer));
  for (const end of endings) end();
  return result;
}

module.exports = { call };
