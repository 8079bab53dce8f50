'use strict';

// The requests that a client writes to a socket of the mesh. However its bytes are split, a stream of
// them must be read in the same way.
const assert = require('node:assert/strict');
const { XdsError } = require('xds-mesh');
const { RequestParser } = require('../../dist/http/callers/http1-parser');
const { mutateBytes } = require('./mutate-bytes');

const SEEDS = [
  'GET /a?b=c HTTP/1.1\r\nHost: orders\r\nAccept: */*\r\n\r\nHEAD / HTTP/1.0\n\n',
  'PUT http://orders/ HTTP/1.1\r\nContent-Length: 12\r\nExpect: 100-continue\r\n\r\nhello, world',
  'POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n3;a=b\r\none\r\nA\r\n0123456789\r\n0\r\nSum: 7\r\n\r\n',
].map(text => Buffer.from(text));

function read(bytes, nextSize) {
  const parser = new RequestParser();
  const requests = [];
  let open;
  for (let at = 0; at < bytes.length;) {
    parser.feed([{ chunk: bytes.subarray(at, (at += nextSize())) }]);
    for (let part; (part = open ? parser.readBody() : parser.readHead());) {
      if (!open) {
        const { method, target, headers, length } = part;
        requests.push({ line: [method, target], fields: headers.flat, body: '' });
        if (length !== 0) open = requests.at(-1);
      } else if (part === 'end') {
        open.fields.push(...parser.trailers);
        open = undefined;
      } else {
        open.body += part.toString('latin1');
      }
    }
  }
  // Any of these would let one request pass for two at its endpoint.
  for (const { line, fields } of requests) assert.doesNotMatch(`${line}${fields}`, /[\r\n\0]/);
  return { requests, isMidRequest: parser.isMidRequest };
}

const http1Requests = dice => ({
  seeds: SEEDS,
  mutate: bytes => mutateBytes(bytes, dice),
  write: bytes => bytes,
  parse(bytes) {
    const [whole, split] = [() => bytes.length, () => 1 + dice.below(9)].map(nextSize => {
      try {
        return read(bytes, nextSize);
      } catch (error) {
        if (error instanceof XdsError) return error;
        throw error;
      }
    });
    assert.deepEqual(split, whole);
    if (whole instanceof Error) throw whole;
    return whole;
  },
  refusal: error => error instanceof XdsError,
});

module.exports = { http1Requests };
