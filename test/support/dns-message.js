'use strict';

const HEADER_BYTES = 12;
const TYPE_A = 1;
const NXDOMAIN = 3;

/** The `name` and `type` that a query asks about, and the question's `bytes`. */
function dnsQuestion(query) {
  const labels = [];
  let at = HEADER_BYTES;
  for (; query[at] > 0; at += query[at] + 1) {
    labels.push(query.toString('latin1', at + 1, at + 1 + query[at]));
  }
  return {
    name: labels.join('.').toLowerCase(),
    type: query.readUInt16BE(at + 1),
    bytes: query.subarray(HEADER_BYTES, at + 5),
  };
}

/** The answer for a name that has the IPv4 addresses `known`, or that does not exist. */
function dnsAnswer(query, known, ttl) {
  const question = dnsQuestion(query);
  const addresses = (question.type === TYPE_A && known) || [];
  // Each answer points back at the question's name.
  const answers = addresses.map(address =>
    Buffer.from([0xc0, HEADER_BYTES, 0, 1, 0, 1, 0, 0, 0, ttl, 0, 4, ...address.split('.')]),
  );
  const flags = [0x81, 0x80 | (known ? 0 : NXDOMAIN)];
  const header = Buffer.from([query[0], query[1], ...flags, 0, 1, 0, answers.length, 0, 0, 0, 0]);
  return Buffer.concat([header, question.bytes, ...answers]);
}

module.exports = { dnsAnswer, dnsQuestion };
