// Compiles src/ into dist/, one file per source file, except that everything the main entry loads
// at once goes into a single core.js: opening dozens of files would dominate start-up. That
// includes protobufjs's reader and writer, which are 15 files of their own, and eventemitter3.
const fs = require('node:fs');
const path = require('node:path');
const esbuild = require('esbuild');
const { exports: entries, peerDependenciesMeta } = require('../package.json');

const src = path.join(__dirname, '../src');
const dist = path.join(__dirname, '../dist');
const common = { platform: 'node', format: 'cjs', target: 'node20', logLevel: 'warning' };
const mapped = { ...common, sourcemap: 'linked' };

const IN_CORE = ['protobufjs/minimal', 'eventemitter3'];
/** The parts of protobufjs that its reader and writer do not use. */
const FOR_RPC = ['./rpc', './aspromise', './eventemitter'];

const idOf = file => path.relative(src, path.resolve(file)).replaceAll(path.sep, '/').slice(0, -3);

const isEntry = file =>
  Object.values(entries).some(entry => entry.default === `./dist/${idOf(file)}.js`);

const isOurs = file => !path.relative(src, path.resolve(file)).startsWith('..');

/**
 * A `require()` in our source is a lazy load, which may run when the process has no descriptor left
 * to open the file with. Each stays a plain call, so that bundlers can follow it. An optional
 * peer is left alone, since they let it be missing only if its call is directly inside a `try`.
 */
const lendDescriptorsToLazyLoads = {
  name: 'lend-descriptors-to-lazy-loads',
  setup(build) {
    build.onLoad({ filter: /\.[jt]s$/, namespace: 'file' }, ({ path: file }) => {
      if (!isOurs(file)) return undefined;
      const source = fs.readFileSync(file, 'utf8');
      const contents = source.replace(/\brequire\('([^']+)'\)/g, (call, specifier) =>
        peerDependenciesMeta[specifier]?.optional
          ? call
          : `loadLazily('${idOf(file)} ${specifier}', () => ${call})`,
      );
      if (contents === source) return undefined;
      const helper = path.relative(path.dirname(file), path.join(src, 'util/descriptors'));
      const specifier = JSON.stringify(`./${helper.replaceAll(path.sep, '/')}`);
      return { contents: `${contents}\nimport { loadLazily } from ${specifier};`, loader: 'ts' };
    });
  },
};

const decideWhatIsInCore = {
  name: 'decide-what-is-in-core',
  setup(build) {
    build.onLoad({ filter: /./, namespace: 'unused' }, () => ({ contents: '' }));
    build.onResolve({ filter: /./ }, ({ kind, resolveDir, path: specifier }) => {
      if (specifier === 'long') return { path: path.join(src, 'wire/long.ts') };
      if (FOR_RPC.includes(specifier) && !isOurs(resolveDir)) {
        return { path: specifier, namespace: 'unused' };
      }
      if (IN_CORE.includes(specifier) || !isOurs(resolveDir)) return undefined;
      if (!specifier.startsWith('.')) return { external: true, path: specifier };
      // A `require()` of one of our own modules is a lazy load.
      if (kind !== 'require-call') return undefined;
      const file = ['.ts', '.js', '/index.ts']
        .map(ending => path.join(resolveDir, specifier + ending))
        .find(fs.existsSync);
      if (!file) throw new Error(`There is no module ${specifier}`);
      return { external: true, path: `./${idOf(file)}.js` };
    });
  },
};
const bundled = {
  ...mapped,
  bundle: true,
  plugins: [decideWhatIsInCore, lendDescriptorsToLazyLoads],
};

function write(id, code) {
  const file = path.join(dist, `${id}.js`);
  fs.mkdirSync(path.dirname(file), { recursive: true });
  fs.writeFileSync(file, code);
}

/** Type declarations stay: they come from the slower `tsc`. */
function removeOldCode() {
  const files = fs.existsSync(dist) ? fs.readdirSync(dist, { recursive: true }) : [];
  for (const file of files) if (/\.js(\.map)?$/.test(file)) fs.rmSync(path.join(dist, file));
}

/** The names that each of the given source files exports. */
async function exportsOf(files) {
  const { metafile } = await esbuild.build({
    ...common,
    entryPoints: files,
    outbase: src,
    outdir: src,
    format: 'esm',
    logLevel: 'error',
    metafile: true,
    write: false,
  });
  return new Map(Object.entries(metafile.outputs).map(([file, out]) => [idOf(file), out.exports]));
}

/** The core exports a function for each module, so that only those asked for are put together. */
function coreEntry(modules) {
  const entries = [...modules].filter(([, names]) => names.length > 0);
  const imports = entries.map(([id], i) => `import * as m${i} from './${id}';`);
  const members = entries.map(
    ([id, names], i) => `'${id}': () => ({ ${names.map(name => `${name}: m${i}.${name}`)} })`,
  );
  return `${imports.join('\n')}\nmodule.exports = { ${members.join(',\n')} };`;
}

/** The admin page's script and style become strings in a module, so that serving it reads no file. */
async function buildAdminPage() {
  const bundle = async name => {
    const { outputFiles } = await esbuild.build({
      entryPoints: [path.join(src, 'admin/browser', name)],
      bundle: true,
      minify: true,
      logLevel: 'warning',
      write: false,
    });
    return JSON.stringify(outputFiles[0].text);
  };
  const [script, style] = await Promise.all([bundle('main.ts'), bundle('page.css')]);
  write('admin/assets', `exports.script = ${script};\nexports.style = ${style};\n`);
}

async function build() {
  removeOldCode();
  await buildAdminPage();
  // The demo shows this program's source, and runs it as it was written.
  fs.cpSync(path.join(src, 'cli/demo/app.mjs'), path.join(dist, 'cli/demo/app.mjs'));
  const { metafile } = await esbuild.build({
    ...bundled,
    entryPoints: [path.join(src, 'index.ts')],
    sourcemap: false,
    metafile: true,
    write: false,
  });
  const isShared = file => isOurs(file) && idOf(file) !== 'wire/long';
  const core = await exportsOf(Object.keys(metafile.inputs).filter(isShared));
  await esbuild.build({
    ...bundled,
    stdin: { contents: coreEntry(core), resolveDir: src },
    banner: { js: "'use strict';" },
    outfile: path.join(dist, 'core.js'),
    // Less text is parsed sooner. Names are kept, for stack traces and profiles.
    minifySyntax: true,
    minifyWhitespace: true,
    lineLimit: 200,
  });
  for (const [name] of IN_CORE.map(specifier => specifier.split('/'))) {
    const licence = path.join(path.dirname(require.resolve(name)), 'LICENSE');
    fs.copyFileSync(licence, path.join(dist, `core.${name}.LICENSE`));
  }

  // Lazy modules and other entries reach the core's modules at their usual paths.
  for (const id of core.keys()) {
    const file = `${'../'.repeat(id.split('/').length - 1) || './'}core.js`;
    write(id, `module.exports = require('${file}')['${id}']();\n`);
  }
  // ESM finds a CommonJS module's names by reading its text, so they are spelt out.
  write(
    'index',
    [
      "'use strict';",
      "Object.defineProperty(exports, '__esModule', { value: true });",
      "const index = require('./core.js').index();",
      ...core.get('index').map(name => `exports.${name} = index.${name};`),
      '',
    ].join('\n'),
  );

  const others = fs
    .readdirSync(src, { recursive: true })
    .map(file => path.join(src, file))
    .filter(file => /(?<!\.d)\.[jt]s$/.test(file) && !core.has(idOf(file)))
    .filter(file => !idOf(file).startsWith('admin/browser/'));
  const unbundled = {
    ...mapped,
    outbase: src,
    outdir: dist,
    plugins: [lendDescriptorsToLazyLoads],
    // Each request makes a dozen objects, and V8 runs assignments sooner than class fields.
    tsconfigRaw: { compilerOptions: { strict: true, useDefineForClassFields: false } },
  };
  await esbuild.build({ ...unbundled, entryPoints: others.filter(isEntry) });
  // esbuild exports through getters, which a request would call dozens of times. Only an entry needs
  // them, for ESM to find its names, so no module may reassign an export.
  await esbuild.build({
    ...unbundled,
    entryPoints: others.filter(file => !isEntry(file)),
    footer: { js: 'module.exports = { ...module.exports };' },
  });
}

build().catch(error => {
  console.error(error.message);
  process.exitCode = 1;
});
