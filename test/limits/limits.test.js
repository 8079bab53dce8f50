'use strict';

// Each stated limit is tried at its value and one past it, in a process with a small heap.
// Those that need hundreds of megabytes are in test/interop/limits.test.js.
const t = require('tap');

for (const part of ['resources', 'documents', 'adapters']) {
  t.spawn(process.execPath, ['--max-old-space-size=256', require.resolve(`./${part}`)], part);
}
