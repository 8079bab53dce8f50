// Compares API.md with the built package, or with `--update` rewrites it.
const { execFileSync, spawnSync } = require('node:child_process');
const fs = require('node:fs');
const path = require('node:path');
const prettier = require('prettier');
const manifest = require('../package.json');
const { Declarations } = require('./api-declarations');

const root = path.join(__dirname, '..');
const REPORT = path.join(root, 'API.md');
/** `xds-mesh/auto` loads only where there is a mesh, and patches the process that loads it. */
function valuesOf(entry) {
  const args = ['-p', `JSON.stringify(Object.keys(require('${entry}')))`];
  const env = { GRPC_XDS_BOOTSTRAP_CONFIG: '{"static_resources":{}}' };
  return JSON.parse(execFileSync(process.execPath, args, { cwd: root, env }));
}

const HEAD = `# Public API

All that a user can reach, and so all that must be kept. \`npm run api:update\` writes this page from
the built package, and \`npm run api\` fails if the two differ. A declaration without \`export\` cannot be
imported, but its shape is public. Each is listed under the first entry that reaches it.`;

const byName = ([a], [b]) => a.name.localeCompare(b.name, 'en');
const list = names => names.map(name => `\`${name}\``).join(', ') || 'none';
const fenced = (language, text) => `\`\`\`${language}\n${text.trim()}\n\`\`\``;

function describeEntries() {
  const entries = Object.entries(manifest.exports)
    .filter(([, files]) => files.types)
    .map(([name, files]) => ({
      name: path.posix.join(manifest.name, name),
      types: path.join(root, files.types),
    }));
  const declarations = new Declarations(
    path.join(root, 'dist'),
    entries.map(entry => entry.types),
  );
  const exported = new Set(
    entries.flatMap(entry => declarations.exportsOf(entry.types).map(it => it.symbol)),
  );
  const listed = new Set();

  return entries.flatMap(({ name, types }) => {
    const all = declarations.exportsOf(types);
    const namesOf = isValue => all.flatMap(it => (it.isValue === isValue ? it.name : [])).sort();
    const values = valuesOf(name).sort();
    if (list(values) !== list(namesOf(true))) {
      throw new Error(`${name} exports ${list(values)}, but declares ${list(namesOf(true))}.`);
    }
    const { texts, packages } = declarations.reach(all.map(it => it.symbol));
    const fresh = [...texts].filter(([symbol]) => !listed.has(symbol)).sort(byName);
    for (const [symbol] of fresh) listed.add(symbol);
    const code = fresh.map(([symbol, text]) =>
      exported.has(symbol) ? text.replace(/^(?=declare |interface |type )/gm, 'export ') : text,
    );
    return [
      `## ${name}`,
      `- Values: ${list(values)}\n- Types: ${list(namesOf(false))}\n- Uses the types of: ${list(packages)}`,
      ...(code.length > 0 ? [fenced('ts', code.join('\n\n'))] : []),
    ];
  });
}

function describeCommands() {
  const help = (...command) =>
    execFileSync(
      process.execPath,
      [path.join(root, manifest.bin[manifest.name]), ...command, '--help'],
      { encoding: 'utf8' },
    );
  const overview = help();
  const [, section] = /^Commands:\n((?: .*\n)+)/m.exec(overview);
  const commands = section.match(/(?<=^ {2})[a-z-]+/gm).filter(name => name !== 'help');
  return [
    '## The command',
    ...[overview, ...commands.map(it => help(it))].map(it => fenced('text', it)),
  ];
}

async function main() {
  const report = await prettier.format(
    [HEAD, ...describeEntries(), ...describeCommands()].join('\n\n'),
    { ...(await prettier.resolveConfig(REPORT)), filepath: REPORT },
  );
  if (process.argv.includes('--update')) return fs.writeFileSync(REPORT, report);
  if (fs.readFileSync(REPORT, 'utf8').replaceAll('\r\n', '\n') === report) return;
  spawnSync('diff', ['-u', REPORT, '-'], { input: report, stdio: ['pipe', 'inherit', 'inherit'] });
  throw new Error('The public API has changed. If that is meant, run `npm run api:update`.');
}

main().catch(error => {
  console.error(error.message);
  process.exitCode = 1;
});
