'use strict';

const fs = require('node:fs');
const t = require('tap');
const { PAGE, renderPage, renderTables } = require('../../scripts/field-table');

t.test('docs/fields.md matches proto/', async t => {
  const lines = text => text.split(/\r?\n/);
  const page = fs.readFileSync(PAGE, 'utf8');
  t.strictSame(lines(page), lines(renderPage()), 'if not, run `npm run docs:fields`');
});

t.test('each field is in one column, and one with a note is not plainly supported', async t => {
  const tables = renderTables([
    `syntax = "proto3";
    package example.v3;
    message Outer {
      option (strict) = true;
      // A comment above.
      string some_times = 1; // note: only a|b
      string plain = 2; // Not a note.
      mesh.Skipped idle = 3;
      mesh.Rejected unsafe = 4;
      message Inner {
        map<string, string> labels = 1; // note: never
      }
    }`,
  ]);
  t.strictSame(tables.trim().split('\n').slice(-2), [
    '| Outer | `plain` | `some_times`: only a\\|b | `idle` | `unsafe`, any other |',
    '| Outer.Inner |  | `labels`: never |  |  |',
  ]);
});
