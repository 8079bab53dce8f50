'use strict';

const t = require('tap');
const { printable } = require('../../dist/util/text');

t.test('every control and direction mark is escaped, and letters are not', async t => {
  const plane = Array.from({ length: 0x10000 }, (_, code) => String.fromCharCode(code));
  const steering = plane.filter(each => /[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/u.test(each));
  t.strictSame(
    plane.filter(each => printable(each) !== each),
    steering,
  );
  t.equal(printable('a\u200fb'), 'a\\u200fb');
});
