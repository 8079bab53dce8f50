'use strict';

// Linkerd's messages by reflection, so that the tests share no codec with the product.
const fs = require('node:fs');
const path = require('node:path');
const protobuf = require('protobufjs');

const PROTO = path.join(__dirname, '../../../proto/linkerd');
const root = protobuf.loadSync(fs.readdirSync(PROTO).map(file => path.join(PROTO, file)));
root.resolveAll();

const typeOf = name =>
  root.lookupType(name === 'TransportHeader' ? name : `io.linkerd.proxy.${name}`);

/** protobufjs drops a misspelt field in silence, which would leave a test testing nothing. */
function checkNames(type, object) {
  for (const [name, value] of Object.entries(object ?? {})) {
    const field = type.fields[name];
    if (!field) throw new Error(`${type.fullName} has no field ${name}`);
    if (!(field.resolvedType instanceof protobuf.Type)) continue;
    for (const item of [value].flat()) checkNames(field.resolvedType, item);
  }
}

/** `name` is like `destination.Update`. Bytes are passed through, to send what is malformed. */
function encode(name, message) {
  if (message instanceof Uint8Array) return Buffer.from(message);
  const type = typeOf(name);
  checkNames(type, message);
  return Buffer.from(type.encode(type.fromObject(message)).finish());
}

function decode(name, bytes) {
  const type = typeOf(name);
  return type.toObject(type.decode(bytes), { longs: String, enums: String });
}

function withLength(prefix, bytes) {
  const length = Buffer.alloc(4);
  length.writeUInt32BE(bytes.length);
  return Buffer.concat([Buffer.from(prefix), length, bytes]);
}

/** One uncompressed gRPC message. */
const frame = bytes => withLength([0], bytes);

function onFrames(stream, listener) {
  let held = Buffer.alloc(0);
  stream.on('data', chunk => {
    held = Buffer.concat([held, chunk]);
    while (held.length >= 5 && held.length >= 5 + held.readUInt32BE(1)) {
      const message = held.subarray(5, 5 + held.readUInt32BE(1));
      held = held.subarray(5 + message.length);
      listener(message);
    }
  });
}

const TRANSPORT_ALPN = 'transport.l5d.io/v1';
const HEADER_PREFACE = `${TRANSPORT_ALPN}\r\n\r\n`;

/** `protocol` is 'http1', 'http2' or absent. */
function transportHeader({ port, name, protocol }) {
  const sessionProtocol = protocol && { [protocol]: {} };
  return withLength(HEADER_PREFACE, encode('TransportHeader', { port, name, sessionProtocol }));
}

module.exports = {
  HEADER_PREFACE,
  TRANSPORT_ALPN,
  decode,
  encode,
  frame,
  onFrames,
  root,
  transportHeader,
};
