// Rewrites the tables of docs/fields.md from proto/. The text above the marker is kept.
const fs = require('node:fs');
const path = require('node:path');
const protobuf = require('protobufjs');

const PROTO_DIR = path.join(__dirname, '../proto');
const PAGE = path.join(__dirname, '../docs/fields.md');
const MARKER =
  '<!-- Generated from proto/ by `npm run docs:fields`. Edit only above this line. -->';
/** These carry resources or reports, and hold no settings. */
const NOT_SETTINGS =
  /^\.(google|mesh|envoy\.service|xds\.(data|service))\.|\.(Node|\w+Stats|UnnamedEndpoint\w+)(\.|$)/;
const NOTE = /^note: (.+)$/s;

function* messagesOf(namespace) {
  for (const nested of namespace.nestedArray) {
    if (nested instanceof protobuf.Type) yield nested;
    if (nested.nestedArray) yield* messagesOf(nested);
  }
}

function parse(sources) {
  const root = new protobuf.Root();
  const options = { keepCase: true, alternateCommentMode: true, preferTrailingComment: true };
  for (const source of sources) protobuf.parse(source, root, options);
  return root;
}

function packageOf(type) {
  let parent = type.parent;
  while (parent instanceof protobuf.Type) parent = parent.parent;
  return parent.fullName.slice(1);
}

function rowOf(type) {
  const cells = { supported: [], 'mesh.Skipped': [], 'mesh.Rejected': [] };
  const notes = [];
  for (const field of type.fieldsArray.toSorted((a, b) => (a.name < b.name ? -1 : 1))) {
    const note = NOTE.exec(field.comment ?? '')?.[1];
    if (note) notes.push(`\`${field.name}\`: ${note.replaceAll('|', '\\|')}`);
    else if (field.type === 'mesh.Unused') notes.push(`\`${field.name}\`: accepted and unused`);
    else (cells[field.type] ?? cells.supported).push(`\`${field.name}\``);
  }
  if (type.options?.['(strict)']) cells['mesh.Rejected'].push('any other');
  const [supported, skipped, rejected] = Object.values(cells).map(names => names.join(', '));
  const name = type.fullName.slice(packageOf(type).length + 2);
  return `| ${[name, supported, notes.join('<br>'), skipped, rejected].join(' | ')} |`;
}

/** A table for each package of the given `.proto` texts, with a row for each message. */
function renderTables(sources) {
  const packages = new Map();
  for (const type of messagesOf(parse(sources))) {
    if (NOT_SETTINGS.test(type.fullName) || type.fieldsArray.length === 0) continue;
    const name = packageOf(type);
    packages.set(name, [...(packages.get(name) ?? []), rowOf(type)]);
  }
  return [...packages.keys()]
    .sort()
    .map(name =>
      [
        `### ${name}`,
        '',
        // Prettier would pad every row to the width of the longest.
        '<!-- prettier-ignore -->',
        '| Message | Supported | With conditions | Skipped | Not supported |',
        '| --- | --- | --- | --- | --- |',
        ...packages.get(name).sort(),
        '',
      ].join('\n'),
    )
    .join('\n');
}

/** What the page should hold. */
function renderPage() {
  const [head] = fs.readFileSync(PAGE, 'utf8').split(MARKER);
  const files = fs.readdirSync(PROTO_DIR).filter(file => file.endsWith('.proto'));
  const sources = files.map(file => fs.readFileSync(path.join(PROTO_DIR, file), 'utf8'));
  return `${head}${MARKER}\n\n${renderTables(sources)}`;
}

if (require.main === module) fs.writeFileSync(PAGE, renderPage());

module.exports = { PAGE, renderPage, renderTables };
