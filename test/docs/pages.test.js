'use strict';

const fs = require('node:fs');
const path = require('node:path');
const t = require('tap');
const { PAGES, ROOT, proseOf, read } = require('./manual');

const anchorsOf = page =>
  [...proseOf(page).matchAll(/^#+ (.*)/gm)].map(([, title]) =>
    title
      .toLowerCase()
      .replace(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );

t.test('the README lists every page', async t => {
  const [readme, ...pages] = PAGES;
  const [, table] = read(readme).split('## Documentation');
  t.same(
    pages.filter(page => !table.includes(`(${page})`)),
    [],
  );
});

t.test('every link leads to a file, and to a heading if it names one', async t => {
  const broken = [...PAGES, 'CHANGELOG.md', 'bench/README.md', 'soak/README.md'].flatMap(page =>
    [...proseOf(page).matchAll(/\]\(([\w./-]*)(?:#([\w-]+))?\)/g)]
      .filter(([, file, anchor]) => {
        const target = file ? path.join(path.dirname(page), file) : page;
        if (!fs.existsSync(path.join(ROOT, target))) return true;
        return anchor && !anchorsOf(target).includes(anchor);
      })
      .map(([link]) => `${page}: ${link}`),
  );
  t.same(broken, []);
});

t.test('every error code is documented, with its stage', async t => {
  const codes = [...read('src/util/errors.ts').matchAll(/^ {2}([A-Z_]+): '(\w+)'/gm)];
  const lines = read('docs/troubleshooting.md').split('\n');
  const isDocumented = ([, ...names]) =>
    lines.some(line => names.every(name => line.includes(`\`${name}\``)));
  t.ok(codes.length > 20);
  t.same(
    codes.filter(code => !isDocumented(code)).map(([, code]) => code),
    [],
  );
});
