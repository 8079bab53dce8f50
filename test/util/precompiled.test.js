'use strict';

const { execFile } = require('node:child_process');
const fs = require('node:fs');
const path = require('node:path');
const { promisify } = require('node:util');
const t = require('tap');

const DIST = path.dirname(require.resolve('xds-mesh'));

/** Prints what became of the bytecode, and a message that comes from the core. */
const PROGRAM = `
  const vm = require('node:vm');
  let bytecode = 'unused';
  vm.Script = class extends vm.Script {
    constructor(...args) {
      super(...args);
      bytecode = this.cachedDataRejected ? 'refused' : 'used';
    }
  };
  if (process.env.SANDBOX) vm.Script = vm.runInNewContext('(class {})');
  const { XdsClient, XdsError } = require('./dist');
  try {
    new XdsClient({ bootstrap: { xds_servers: [] } });
  } catch (error) {
    const shared = require('./dist/util/errors').XdsError === XdsError;
    console.log(JSON.stringify({ bytecode, shared, code: error.code, stack: error.stack }));
  }`;

async function load(t, { edit, flags = [], env = {} } = {}) {
  const cwd = t.testdir();
  for (const file of ['index.js', 'load-core.js', 'core.js', 'core.bytecode', 'util/errors.js']) {
    fs.cpSync(path.join(DIST, file), path.join(cwd, 'dist', file));
  }
  edit?.(name => path.join(cwd, 'dist', name));
  const { stdout } = await promisify(execFile)(process.execPath, [...flags, '-e', PROGRAM], {
    cwd,
    env,
  });
  return JSON.parse(stdout);
}

const rewrite = (file, change) => fs.writeFileSync(file, change(fs.readFileSync(file)));
const works = bytecode => ({ bytecode, shared: true, code: 'BOOTSTRAP_INVALID' });

t.test('the core loads from its bytecode, and stack traces still name it', async t => {
  t.match(await load(t), { ...works('used'), stack: /dist.core\.js:\d+:\d+/ });
});

t.test('a patch to the core takes effect, even one that keeps its length', async t => {
  const patch = source => String(source).replaceAll('BOOTSTRAP_INVALID', 'BOOTSTRAP_PATCHED');
  t.match(await load(t, { edit: at => rewrite(at('core.js'), patch) }), {
    ...works('unused'),
    code: 'BOOTSTRAP_PATCHED',
  });
});

const DAMAGE = {
  missing: file => fs.rmSync(file),
  empty: file => rewrite(file, () => ''),
  'cut short': file => rewrite(file, bytes => bytes.subarray(0, 100_000)),
  overwritten: file => rewrite(file, bytes => bytes.fill(7, 5000, 9000)),
};
for (const [state, damage] of Object.entries(DAMAGE)) {
  t.test(`the source is loaded when the bytecode is ${state}`, async t => {
    t.match(await load(t, { edit: at => damage(at('core.bytecode')) }), works('unused'));
  });
}

t.test('the source is compiled under V8 flags that the build did not have', async t => {
  t.match(await load(t, { flags: ['--no-flush-bytecode'] }), works('refused'));
});

t.test("a test runner's sandbox gets the core through its own require", async t => {
  t.match(await load(t, { env: { SANDBOX: '1' } }), works('unused'));
});
