// Compiles proto/ into src/wire/generated: static codecs, and one descriptor for the JSON bridge.
const fs = require('node:fs');
const path = require('node:path');
const protobuf = require('protobufjs');
const { messagesOf, writeDecoders, writeEncoders } = require('./codec');
const { writeDeclarations } = require('./declarations');

const protoDir = path.join(__dirname, '../proto');
const outDir = path.join(__dirname, '../src/wire/generated');
/** A file for each codec module lists its messages. Only its `common` ones, if it says, load with it. */
const modulesDir = path.join(protoDir, 'modules');
/** These folders are compiled apart from Envoy's schema, for the modules that are named after them. */
const APART = ['linkerd', 'istio-ca'];

/** The highest field number, which Envoy does not use. */
const DEFERRED_ID = 2 ** 29 - 1;
const deferralOf = ({ options }) => (options?.['(http)'] ? '+' : options?.['(deferred)'] && '*');
const MARKERS = { 'mesh.Rejected': '!', 'mesh.Skipped': '=', 'mesh.Unused': '~' };
const markerOf = ({ type }) => MARKERS[type];

/**
 * Takes the marker fields out of the schema, and returns what each message leaves unread. A message
 * that has deferred fields keeps either those alone, or the others and a place for their bytes.
 */
function removeUnreadFields(root, keepsDeferred) {
  const unreadByMessage = new Map();
  for (const type of messagesOf(root)) {
    let unread = type.options?.['(strict)'] === true ? '!' : '';
    const defers = type.fieldsArray.some(deferralOf);
    for (const field of [...type.fieldsArray]) {
      const mark = (!keepsDeferred && deferralOf(field)) || markerOf(field);
      if (mark) unread += ` ${field.id}${mark}${field.protoName ?? field.name}`;
      if (mark || (keepsDeferred && defers && !deferralOf(field))) type.remove(field);
    }
    if (defers && !keepsDeferred) {
      type.add(new protobuf.Field('deferred', DEFERRED_ID, 'bytes', 'repeated'));
    }
    unreadByMessage.set(type.fullName, unread && `${unread} `);
  }
  return unreadByMessage;
}

/** A copy of the schema with only the named messages and those they use. */
function subset(schema, names) {
  const root = protobuf.Root.fromJSON(schema).resolveAll();
  const kept = new Set();
  const keep = item => {
    if (!item || kept.has(item)) return;
    kept.add(item);
    keep(item.parent);
    for (const field of item.fieldsArray ?? []) keep(field.resolvedType);
  };
  for (const name of names) keep(root.lookupType(name));
  const prune = namespace => {
    for (const nested of [...(namespace.nestedArray ?? [])]) {
      if (kept.has(nested)) prune(nested);
      else namespace.remove(nested);
    }
  };
  prune(root);
  return root;
}

function writeCodec(name, { decode, encode, common }, schema, unreadByMessage) {
  const root = subset(schema, decode ?? encode);
  const write = (file, lines) => fs.writeFileSync(path.join(outDir, file), `${lines.join('\n')}\n`);
  write(`${name}.d.ts`, writeDeclarations(root, decode ? 'decode' : 'encode'));
  const unreadOf = type => unreadByMessage.get(type.fullName);
  const modules = decode ? writeDecoders(name, root, unreadOf, common) : writeEncoders(name, root);
  for (const [module, lines] of Object.entries(modules)) write(`${module}.js`, lines);
}

function protosIn(dir) {
  const files = fs.readdirSync(dir).filter(file => file.endsWith('.proto'));
  return files.map(file => path.join(dir, file));
}

function prepare(paths, keepsDeferred) {
  const copy = protobuf.loadSync(paths).resolveAll();
  const unreadByMessage = removeUnreadFields(copy, keepsDeferred);
  return { schema: copy.toJSON(), unreadByMessage };
}

function generate() {
  const paths = protosIn(protoDir);
  const root = protobuf.loadSync(paths);
  root.resolveAll();
  fs.rmSync(outDir, { recursive: true, force: true });
  fs.mkdirSync(outDir, { recursive: true });
  const descriptor = JSON.stringify(JSON.stringify(root.toJSON()));
  fs.writeFileSync(path.join(outDir, 'schema.js'), `exports.schema = JSON.parse(${descriptor});\n`);
  fs.writeFileSync(
    path.join(outDir, 'schema.d.ts'),
    "export declare const schema: import('protobufjs').INamespace;\n",
  );

  const [first, second] = [false, true].map(keepsDeferred => prepare(paths, keepsDeferred));
  const apart = APART.map(name => ({
    name,
    ...prepare(protosIn(path.join(protoDir, name)), false),
  }));
  for (const file of fs.readdirSync(modulesDir)) {
    const messages = require(path.join(modulesDir, file));
    const xds = messages.deferred ? second : first;
    const { schema, unreadByMessage } =
      apart.find(({ name }) => file.startsWith(`${name}-`)) ?? xds;
    writeCodec(path.basename(file, '.json'), messages, schema, unreadByMessage);
  }
}

generate();
