'use strict';

// Backends that write exactly the bytes that a test gives them.
const net = require('node:net');
const { serve } = require('./http-upstream');

const TYPES = { data: 0, headers: 1, reset: 3, settings: 4, ping: 6, goaway: 7 };
const END_STREAM = 1;
const END_HEADERS = 4;
const ACK = 1;
const MAX_FRAME_BYTES = 16_384;
const PREFACE_BYTES = 24;

function words(...numbers) {
  const bytes = Buffer.alloc(4 * numbers.length);
  numbers.forEach((number, i) => bytes.writeUInt32BE(number, 4 * i));
  return bytes;
}

function frame(type, flags, id, payload = Buffer.alloc(0)) {
  const head = Buffer.from([0, 0, 0, type, flags, ...words(id)]);
  head.writeUIntBE(payload.length, 0, 3);
  return Buffer.concat([head, payload]);
}

/** HPACK's literal string, with no Huffman coding (RFC 7541, 5.1 and 5.2). */
function literal(text) {
  const length = [Math.min(text.length, 127)];
  for (let rest = text.length - 127; rest >= 0; rest = rest < 128 ? -1 : rest >> 7) {
    length.push(rest < 128 ? rest : (rest & 127) | 128);
  }
  return Buffer.concat([Buffer.from(length), Buffer.from(text, 'latin1')]);
}

/** The frames of one stream. `fields` are names and values in turn. */
function framesOf(id) {
  const headers = (fields, end) => {
    const block = Buffer.concat(
      fields.flatMap((text, i) => [Buffer.alloc(1 - (i % 2)), literal(String(text))]),
    );
    const frames = [];
    for (let at = 0; at < block.length; at += MAX_FRAME_BYTES) {
      const last = at + MAX_FRAME_BYTES >= block.length ? END_HEADERS : 0;
      const part = block.subarray(at, at + MAX_FRAME_BYTES);
      frames.push(
        at ? frame(9, last, id, part) : frame(1, last | (end ? END_STREAM : 0), id, part),
      );
    }
    return Buffer.concat(frames);
  };
  return {
    id,
    head: (status, fields = [], end = false) => headers([':status', status, ...fields], end),
    trailers: fields => headers(fields, true),
    data: (text, end = false) => frame(TYPES.data, end ? END_STREAM : 0, id, Buffer.from(text)),
    reset: code => frame(TYPES.reset, 0, id, words(code)),
    goaway: (code, lastId = id) => frame(TYPES.goaway, 0, 0, words(lastId, code)),
  };
}

/**
 * `backend.answer(frames, socket)` gives the frames that answer a request. `backend.pings` counts
 * PINGs, `backend.onGoaway` hears of the client's GOAWAY, and a socket with `isSilent` set
 * hears nothing more.
 */
async function startRawHttp2(t, answer) {
  const server = net.createServer({ noDelay: true }, socket => {
    let unread = Buffer.alloc(0);
    let start = PREFACE_BYTES;
    socket.on('error', () => {}).write(frame(TYPES.settings, 0, 0));
    socket.on('data', bytes => {
      unread = Buffer.concat([unread, bytes]);
      while (!socket.isSilent && socket.writable && unread.length >= start + 9) {
        const end = start + 9 + unread.readUIntBE(start, 3);
        if (unread.length < end) return;
        received(socket, unread.subarray(start, end));
        unread = unread.subarray(end);
        start = 0;
      }
    });
  });
  const received = (socket, bytes) => {
    const [type, flags] = bytes.subarray(3);
    if (type === TYPES.ping) backend.pings++;
    if (type === TYPES.ping) socket.write(frame(type, ACK, 0, bytes.subarray(9)));
    if (type === TYPES.settings && flags !== ACK) socket.write(frame(type, ACK, 0));
    if (type === TYPES.goaway) backend.onGoaway?.();
    if (type !== TYPES.headers) return;
    backend.requests++;
    const frames = backend.answer(framesOf(bytes.readUInt32BE(5)), socket);
    if (frames) socket.write(Buffer.concat(frames));
  };
  const backend = Object.assign(await serve(t, server), { answer, pings: 0, requests: 0 });
  return backend;
}

/** `backend.answer(socket, head)` is called for each read that begins with a request line. */
async function startRawHttp1(t, answer) {
  const server = net.createServer({ noDelay: true }, socket => {
    socket.on('error', () => {});
    socket.on('data', bytes => {
      const [head] = bytes.toString('latin1').split('\r\n\r\n');
      if (/^[A-Z]+ \S+ HTTP/.test(head)) backend.answer(socket, head);
    });
  });
  const backend = Object.assign(await serve(t, server), { answer });
  return backend;
}

module.exports = { startRawHttp1, startRawHttp2 };
