'use strict';

// Each server writes what it sees to a file in SEEN_FOLDER that is named by the request's id, and
// answers as the header `x-reply` says. README.md lists the ports and the replies.

const fs = require('node:fs');
const http = require('node:http');
const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const path = require('node:path');
const { text } = require('node:stream/consumers');
const { setTimeout: delay } = require('node:timers/promises');
const grpc = require('@grpc/grpc-js');
const express = require('express');
const { WebSocketServer } = require('ws');
const { createAuthority } = require('../../../support/certificates');

const { HOSTNAME: pod, SEEN_FOLDER } = process.env;
const ID = /case-[0-9a-f]{16}/;
const same = bytes => bytes;

/** Records an arrival, and gives how many times its request had arrived anywhere before. */
function record(textWithId, seen) {
  const [id] = ID.exec(textWithId) ?? [];
  if (!id) return 0;
  const file = path.join(SEEN_FOLDER, id);
  fs.appendFileSync(file, `${JSON.stringify({ pod, ...seen })}\n`);
  return fs.readFileSync(file, 'utf8').split('\n').length - 2;
}

/** Records a request, and gives its reply once that is due. A list has one for each attempt. */
async function replyTo(headers, seen) {
  const attempt = record(headers['x-case'], { ...seen, headers });
  const replies = [JSON.parse(headers['x-reply'] ?? '{}')].flat();
  const reply = replies[attempt] ?? replies.at(-1);
  if (reply.delayMs) await delay(reply.delayMs);
  return { ...reply, ...reply.pods?.[pod] };
}

const plainAddress = address => address?.replace('::ffff:', '');
const connectionOf = socket => ({
  port: socket.localPort,
  peer: plainAddress(socket.remoteAddress),
  encrypted: Boolean(socket.encrypted),
});
const requestOf = ({ socket, httpVersion, method, url }) => ({
  ...connectionOf(socket),
  httpVersion,
  method,
  url,
});

async function onRequest(request, response) {
  const seen = requestOf(request);
  const body = await text(request).catch(() => '<cut short>');
  const reply = await replyTo(request.headers, { ...seen, body, trailers: request.trailers });
  if (request.url.startsWith('/authz/')) {
    const isAllowed = request.headers['x-pass'] === 'yes';
    response.writeHead(isAllowed ? 200 : 403, { 'x-checked': isAllowed ? 'yes' : 'no' });
    return response.end(isAllowed ? '' : 'refused by authz');
  }
  // istiod can be given a URL to fetch, but no header.
  if (request.url.startsWith('/say/'))
    return response.end(Buffer.from(request.url.slice(5), 'hex'));
  const cut = () => (request.stream ? request.stream.close(2) : request.socket.destroy());
  if (reply.reset === true) return cut();
  const answer = reply.bytes ? 'x'.repeat(reply.bytes) : (reply.body ?? 'ok');
  response.statusCode = reply.status ?? 200;
  for (const header of Object.entries(reply.headers ?? {})) response.setHeader(...header);
  if (reply.reset === 'midway') return response.write(answer, () => setTimeout(cut, 100));
  if (!reply.trailers) return response.end(answer);
  response.write(answer);
  response.addTrailers(reply.trailers);
  response.end();
}

function webServer() {
  const server = http.createServer(express().use(onRequest));
  new WebSocketServer({ server }).on('connection', (socket, request) => {
    record(request.headers['x-case'], { ...requestOf(request), headers: request.headers });
    socket.on('error', () => {}).on('message', data => socket.send(String(data)));
  });
  return server;
}

/** Echoes, and ends when its caller does, or when it reads the word `close` or `reset`. */
function echoServer(greeting) {
  return net.createServer(socket => {
    if (greeting) socket.write(greeting);
    socket.on('error', () => {});
    socket.on('data', bytes => {
      const data = bytes.toString('latin1');
      record(data, { ...connectionOf(socket), data });
      if (/^reset /.test(data)) socket.resetAndDestroy();
      else if (/^close /.test(data)) socket.end(bytes);
      else socket.write(bytes);
    });
  });
}

function toMetadata(fields = {}) {
  const metadata = new grpc.Metadata();
  for (const field of Object.entries(fields)) metadata.set(...field);
  return metadata;
}

function replyToCall(call, port, body) {
  const peer = plainAddress(call.getPeer().replace(/:\d+$/, ''));
  const seen = { port, peer, url: call.getPath(), authority: call.getHost(), body };
  return replyTo(call.metadata.getMap(), { ...seen, hasDeadline: call.getDeadline() < Infinity });
}

/** Envoy's authorization service. It allows `x-pass: yes`, and connections from cart. */
function check(call, done) {
  const proto = path.join(__dirname, '../../../../proto');
  const files = fs.readdirSync(proto).filter(file => file.endsWith('.proto'));
  check.root ??= require('protobufjs').loadSync(files.map(file => path.join(proto, file)));
  const typeOf = name => check.root.lookupType(`envoy.service.auth.v3.Check${name}`);
  const { source, destination, request } = typeOf('Request')
    .decode(call.request)
    .toJSON().attributes;
  const { headers, method, path: url, host } = request?.http ?? {};
  const principals = { source: source.principal, destination: destination.principal };
  record(headers?.['x-case'], { method, url, host, headers, ...principals });
  const isAllowed = headers ? headers['x-pass'] === 'yes' : source.principal?.endsWith('/sa/cart');
  const checked = value => [{ header: { key: 'x-checked', value } }];
  const deniedResponse = {
    status: { code: 403 },
    headers: checked('no'),
    body: 'refused by authz',
  };
  const answer = isAllowed
    ? { status: {}, okResponse: { headers: checked('yes') } }
    : { status: { code: grpc.status.PERMISSION_DENIED }, deniedResponse };
  const Response = typeOf('Response');
  done(null, Buffer.from(Response.encode(Response.fromObject(answer)).finish()));
}

function grpcServer(port) {
  const server = new grpc.Server();
  const unary = async (call, done) => {
    const reply = await replyToCall(call, port, String(call.request));
    if (reply.headers) call.sendMetadata(toMetadata(reply.headers));
    const metadata = toMetadata(reply.trailers);
    if (reply.code) done({ code: reply.code, details: reply.details ?? 'failed', metadata });
    else done(null, Buffer.from(reply.body ?? 'ok'), metadata);
  };
  const stream = async call => {
    const reply = await replyToCall(call, port);
    call.on('data', message => call.write(message));
    call.on('end', () => call.end(toMetadata(reply.trailers)));
  };
  for (const method of ['Call', 'Other', 'Admin']) {
    server.register(`/test.Service/${method}`, unary, same, same, 'unary');
  }
  server.register('/test.Service/Stream', stream, same, same, 'bidi');
  server.register('/envoy.service.auth.v3.Authorization/Check', check, same, same, 'unary');
  return server;
}

/** Opens every port, and gives an object whose `waiting` counts those that are not open yet. */
function listen() {
  const servers = {
    8080: webServer(),
    9090: webServer(),
    9092: webServer(),
    8081: http2.createServer(onRequest),
    8443: https.createServer(createAuthority().issue(), express().use(onRequest)),
    6379: echoServer(),
    9091: echoServer(),
    9093: echoServer(),
    2525: echoServer('220 ready\n'),
  };
  const state = { waiting: 0 };
  const opening = () => {
    state.waiting++;
    return error => {
      if (error) throw error;
      state.waiting--;
    };
  };
  for (const [port, server] of Object.entries(servers)) server.listen(Number(port), opening());
  for (const port of [7070, 9000]) {
    const credentials = grpc.ServerCredentials.createInsecure();
    grpcServer(port).bindAsync(`0.0.0.0:${port}`, credentials, opening());
  }
  return state;
}

module.exports = { listen };
