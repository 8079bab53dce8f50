const t = require('tap');
const { VERSION } = require('../../dist/util/version');

t.equal(VERSION, require('../../package.json').version, 'the user agent has the package version');
