'use strict';

const fs = require('node:fs');
const path = require('node:path');

const ROOT = path.join(__dirname, '../..');
const read = file => fs.readFileSync(path.join(ROOT, file), 'utf8').replaceAll('\r', '');
const docs = fs.readdirSync(path.join(ROOT, 'docs')).filter(file => file.endsWith('.md'));
const PAGES = ['README.md', ...docs.map(file => `docs/${file}`)];

const FENCE = /^ *```(.*)\n([^]*?)^ *```$/gm;

/** Every code block of the manual, as `{ page, where, language, text }`. */
const BLOCKS = PAGES.flatMap(page =>
  [...read(page).matchAll(FENCE)].map(({ 1: language, 2: text, index, input }) => {
    const where = `${page}:${input.slice(0, index).split('\n').length}`;
    return { page, where, language, text };
  }),
);

const blocksIn = (...languages) => BLOCKS.filter(({ language }) => languages.includes(language));
const proseOf = page => read(page).replace(FENCE, '');

module.exports = { BLOCKS, PAGES, ROOT, blocksIn, proseOf, read };
