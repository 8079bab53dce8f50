'use strict';

/** Seeded choices, from a 32-bit xorshift generator. */
function createDice(seed) {
  let state = Math.imul(seed, 0x9e3779b1) || 1;
  const below = count => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return Math.floor(((state >>> 0) / 2 ** 32) * count);
  };
  return { below, pick: items => items[below(items.length)], oneIn: count => below(count) === 0 };
}

module.exports = { createDice };
