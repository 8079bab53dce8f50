'use strict';

// Mutations that know nothing of structure, and the awkward values that all mutations draw on.

// prettier-ignore
const WORDS = [
  '', ' ', '*', '**', '/', '.', ':', '%', '%s', '%zz', '%ff', '%REQ(', '%START_TIME(%', '\\', '\\9',
  '$&', '\0', '\r\n', '\x1b[2J', 'é', 'İ', '\ud800', '\u{1f600}', '__proto__', 'constructor',
  'toString', 'length', '0', '-1', '1e999', 'NaN', '1s', '-1s', '0s', '1e9s', '315576000001s',
  '(', '[', '(a{99}){99}', '(?P<a>', '::', '[::1]', '::ffff:1.2.3.4', '::1%lo', '127.0.0.1',
  'localhost:0', 'a:65536', 'unix:', 'dns:///', 'http://[', 'xdstp:', 'xdstp://a/b/*?a=%#c', ':path',
  'host', 'grpc-timeout', 'a-bin', '-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----',
];
const NUMBERS = [0, 1, 2, 3, 5, 7, 100, 101, 600, 65535, 65536, 1e9, 2 ** 31, 2 ** 32 - 1, 2 ** 53];
// prettier-ignore
const SYNTAX = [
  '{', '}', '[', ']', ',', '"', "'", ': ', '- ', '? ', '\n', '\r', '\t', '# ', '//', '/*', '&a ', '*a',
  '<<: *a\n', '<<: ', '!ignore ', '!!binary ', '!!set ', '!!omap ', '!!pairs ', '! ', '|\n', '>9\n',
  '---\n', '...\n', '%YAML 1.1\n---\n', '%TAG ! %\n', '\ufeff', '\\u', '\\U99999999', 'null', '.inf',
  '[a: b]', '{[a]: b}', '[? ]',
];

function mutateBytes(bytes, dice) {
  const at = dice.below(bytes.length + 1);
  const end = Math.min(at + 1 + dice.below(dice.oneIn(4) ? 64 : 4), bytes.length);
  const put = (part, from = at) =>
    Buffer.concat([bytes.subarray(0, at), Buffer.from(part), bytes.subarray(from)]);
  return dice.pick([
    () => put([bytes[at] ^ (1 << dice.below(8))], at + 1),
    () => put([dice.pick([0, 0x7f, 0x80, 0xff, dice.below(256)])], at + 1),
    () => put([], end),
    () => put([], bytes.length),
    () => put(bytes.subarray(dice.below(bytes.length)).subarray(0, 40)),
    () => put(dice.pick(WORDS)),
    () => put(dice.pick(SYNTAX)),
    () => put(dice.pick(SYNTAX), end),
    () => put(dice.pick(SYNTAX).repeat(dice.oneIn(8) ? 3000 : 2)),
  ])();
}

function mutateText(text, dice) {
  if (dice.oneIn(2)) return dice.pick(WORDS);
  if (dice.oneIn(30)) return (dice.pick([text.slice(0, 8), ...WORDS]) || 'a').repeat(2000) + text;
  return mutateBytes(Buffer.from(text), dice).toString();
}

module.exports = { NUMBERS, WORDS, mutateBytes, mutateText };
