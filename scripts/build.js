// Compiles src/ into dist/, one file per source file, except that everything the main entry loads
// at once goes into a single core.js: opening dozens of files would dominate start-up. That
// includes protobufjs's reader and writer, which are 15 files of their own.
const fs = require('node:fs');
const path = require('node:path');
const esbuild = require('esbuild');

const src = path.join(__dirname, '../src');
const dist = path.join(__dirname, '../dist');
const common = { platform: 'node', format: 'cjs', target: 'node20', logLevel: 'warning' };

const idOf = file => path.relative(src, path.resolve(file)).replaceAll(path.sep, '/').slice(0, -3);

const isOurs = file => !path.relative(src, path.resolve(file)).startsWith('..');

const decideWhatIsInCore = {
  name: 'decide-what-is-in-core',
  setup(build) {
    build.onResolve({ filter: /./ }, ({ kind, resolveDir, path: specifier }) => {
      if (specifier === 'long') return { path: path.join(src, 'wire/long.ts') };
      if (specifier === 'protobufjs/minimal' || !isOurs(resolveDir)) return undefined;
      if (!specifier.startsWith('.')) return { external: true, path: specifier };
      // A `require()` of one of our own modules is a lazy load.
      if (kind !== 'require-call') return undefined;
      return { external: true, path: `./${idOf(path.join(resolveDir, `${specifier}.js`))}.js` };
    });
  },
};
const bundled = { ...common, bundle: true, plugins: [decideWhatIsInCore] };

function write(id, code) {
  const file = path.join(dist, `${id}.js`);
  fs.mkdirSync(path.dirname(file), { recursive: true });
  fs.writeFileSync(file, code);
}

/** Type declarations stay: they come from the slower `tsc`. */
function removeOldCode() {
  const files = fs.existsSync(dist) ? fs.readdirSync(dist, { recursive: true }) : [];
  for (const file of files) if (file.endsWith('.js')) fs.rmSync(path.join(dist, file));
}

async function build() {
  removeOldCode();
  const { metafile } = await esbuild.build({
    ...bundled,
    entryPoints: [path.join(src, 'index.ts')],
    format: 'esm',
    metafile: true,
    write: false,
  });
  const coreIds = new Set(Object.keys(metafile.inputs).filter(isOurs).map(idOf));
  await esbuild.build({
    ...bundled,
    stdin: {
      contents: [...coreIds].map(id => `export * as '${id}' from './${id}';`).join('\n'),
      resolveDir: src,
    },
    banner: { js: "'use strict';" },
    outfile: path.join(dist, 'core.js'),
    minifySyntax: true,
  });
  const licence = path.join(path.dirname(require.resolve('protobufjs')), 'LICENSE');
  fs.copyFileSync(licence, path.join(dist, 'core.protobufjs.LICENSE'));

  // Lazy modules and other entries reach the core's modules at their usual paths.
  for (const id of coreIds) {
    const core = `${'../'.repeat(id.split('/').length - 1) || './'}core.js`;
    write(id, `module.exports = require('${core}')['${id}'];\n`);
  }
  // ESM finds a CommonJS module's names by reading its text, so they are spelt out.
  const names = Object.values(metafile.outputs)[0].exports;
  write(
    'index',
    [
      "'use strict';",
      "Object.defineProperty(exports, '__esModule', { value: true });",
      "const { index } = require('./core.js');",
      ...names.map(name => `exports.${name} = index.${name};`),
      '',
    ].join('\n'),
  );

  const others = fs
    .readdirSync(src, { recursive: true })
    .map(file => path.join(src, file))
    .filter(file => /(?<!\.d)\.[jt]s$/.test(file) && !coreIds.has(idOf(file)));
  await esbuild.build({ ...common, entryPoints: others, outbase: src, outdir: dist });
}

build().catch(error => {
  console.error(error.message);
  process.exitCode = 1;
});
