'use strict';

const fs = require('node:fs');
const path = require('node:path');
const t = require('tap');

const ROOT = path.join(__dirname, '../..');
const read = file => fs.readFileSync(path.join(ROOT, file), 'utf8');
const pages = fs
  .readdirSync(path.join(ROOT, 'docs'))
  .filter(file => file.endsWith('.md'))
  .map(file => `docs/${file}`);

t.test('the README lists every page, and every link leads to a file', async t => {
  t.same(
    pages.filter(page => !read('README.md').includes(`(${page})`)),
    [],
  );
  const broken = ['README.md', ...pages].flatMap(page =>
    [...read(page).matchAll(/\]\(([\w./-]+)(?:#[\w-]*)?\)/g)]
      .filter(([, link]) => !fs.existsSync(path.join(ROOT, path.dirname(page), link)))
      .map(([, link]) => `${page}: ${link}`),
  );
  t.same(broken, []);
});

t.test('every error code is documented', async t => {
  const codes = [...read('src/util/errors.ts').matchAll(/^ {2}([A-Z_]+): '/gm)].map(
    ([, code]) => code,
  );
  t.ok(codes.length > 20);
  t.same(
    codes.filter(code => !read('docs/watching.md').includes(`\`${code}\``)),
    [],
  );
});
