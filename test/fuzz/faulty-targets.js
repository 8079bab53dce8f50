'use strict';

// Parsers with a bug each, to show that the fuzzer can fail.
const fs = require('node:fs');

const target = parse => () => ({
  seeds: ['input'],
  mutate: text => text,
  write: text => Buffer.from(text),
  parse,
  refusal: error => error.constructor === Error,
});
const disguising = read => () => {
  try {
    read();
  } catch (cause) {
    throw new Error(`the input is invalid: ${cause.message}`, { cause });
  }
};

exports.TARGETS = {
  throws: target(bytes => bytes.missing.field),
  disguises: target(disguising(input => input.field)),
  miscounts: target(bytes => ({ weight: Number(bytes) })),
  follows: target(disguising(() => fs.statSync(__filename))),
  hangs: target(() => {
    for (;;);
  }),
  hoards: target(() => {
    for (const kept = []; ;) kept.push(Array(10_000).fill(0.5));
  }),
};
