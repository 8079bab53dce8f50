'use strict';

// The limits that are too large for `npm test`. The others are in test/limits.
const t = require('tap');

t.spawn(process.execPath, ['--max-old-space-size=1024', require.resolve('../limits/heavy')], {
  name: 'the largest inputs fit a heap of 1 GiB',
  timeout: 280_000,
});
