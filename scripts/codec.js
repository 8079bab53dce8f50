// Writes the static code for a set of messages, over src/wire/runtime.ts. It has the shape of
// pbjs's at a tenth of the size: parsing pbjs's would take longer than all else at start-up.
const { Enum, Type, types } = require('protobufjs');

const LENGTH_DELIMITED = 2;
const json = JSON.stringify;
const snakeName = field => field.protoName ?? field.name;
const numbers = new Map();
const numberOf = key => numbers.get(key) ?? numbers.set(key, numbers.size).get(key);
const nameOf = type => `${type.name}$${numberOf(type.fullName)}`;
const isMessage = field => field.resolvedType instanceof Type;
const scalarOf = field => (field.resolvedType instanceof Enum ? 'int32' : field.type);
const wireTypeOf = field => types.basic[scalarOf(field)] ?? LENGTH_DELIMITED;
const tagOf = (id, wireType) => ((id << 3) | wireType) >>> 0;

function zeroOf(field) {
  if (isMessage(field)) return 'null';
  return { string: '""', bytes: 'NO_BYTES', bool: 'false', fixed64: '0n' }[field.type] ?? '0';
}

function defaultOf(field) {
  if (field.map) return 'NO_ENTRIES';
  if (field.repeated) return 'NO_ITEMS';
  return field.partOf ? 'null' : zeroOf(field);
}

function readScalar(field) {
  // A fixed64 is a pattern of bits, which a number would round.
  if (field.type === 'fixed64') return 'BigInt(r.fixed32()) | (BigInt(r.fixed32()) << 32n)';
  return field.type === 'string' ? 'r.stringVerify()' : `r.${scalarOf(field)}()`;
}

/** The `case`s that read one field. `readerOf(type)` is the code for a message's reader. */
function readField(field, readerOf) {
  const { id, name, partOf } = field;
  const target = `m.${name}`;
  const on = (wireType, statement) => `case ${tagOf(id, wireType)}: ${statement}; break;`;
  const nested = (...more) =>
    `r.nested(${[readerOf(field.resolvedType), json(snakeName(field)), ...more].join(', ')})`;

  if (field.map) {
    if (field.keyType !== 'string') throw new Error(`${field.fullName}: map keys must be strings`);
    const value = isMessage(field)
      ? `${tagOf(2, LENGTH_DELIMITED)}, ${readerOf(field.resolvedType)}`
      : `${tagOf(2, wireTypeOf(field))}, r => ${readScalar(field)}, ${zeroOf(field)}`;
    return on(
      LENGTH_DELIMITED,
      `${target} = r.entry(${target}, ${json(snakeName(field))}, ${value})`,
    );
  }
  if (field.repeated) {
    const item = isMessage(field) ? nested(`${target}.length`) : readScalar(field);
    const single = on(wireTypeOf(field), `${target} = append(${target}, ${item})`);
    if (wireTypeOf(field) === LENGTH_DELIMITED) return single;
    const packed = `${target} = r.packed(${target}, () => ${readScalar(field)})`;
    return `${single} ${on(LENGTH_DELIMITED, packed)}`;
  }
  const value = isMessage(field) ? nested(-1, target) : readScalar(field);
  const choose = partOf ? `choose(m, ${json(partOf.name)}, ${json(name)}); ` : '';
  return on(wireTypeOf(field), `${choose}${target} = ${value}`);
}

function decoder(type, unread, readerOf = nameOf) {
  const fields = type.fieldsArray.map(field => `${field.name}: ${defaultOf(field)}`);
  const oneofs = type.oneofsArray.map(oneof => `${oneof.name}: undefined`);
  const read = type.fieldsArray.filter(({ name }) => name !== 'deferred');
  const other = type.fields.deferred
    ? `m.deferred = r.deferField(tag, ${json(unread)}, m.deferred)`
    : `r.skipField(tag, ${json(unread)})`;
  return `function ${nameOf(type)}(r, end, m = { ${[...fields, ...oneofs].join(', ')} }) {
  while (r.pos < end) { const tag = r.field(); switch (tag) {
    ${read.map(field => readField(field, readerOf)).join('\n    ')}
    default: ${other};
  } }
  return m;
}`;
}

function writeValue(field, id, value) {
  const start = `w.uint32(${tagOf(id, wireTypeOf(field))})`;
  if (field.type === 'fixed64') {
    return `${start}.fixed32(Number(${value} & 0xffffffffn)).fixed32(Number(${value} >> 32n))`;
  }
  if (!isMessage(field)) return `${start}.${scalarOf(field)}(${value})`;
  return `${nameOf(field.resolvedType)}(${value}, ${start}.fork()).ldelim()`;
}

function writeField(field) {
  const value = `m.${field.name}`;
  if (field.map) {
    const entry = `w.uint32(${tagOf(field.id, LENGTH_DELIMITED)}).fork().uint32(10).string(key)`;
    const body = `${entry}; ${writeValue(field, 2, `${value}[key]`)}.ldelim();`;
    return `for (const key of Object.keys(${value} ?? {})) { ${body} }`;
  }
  if (field.repeated)
    return `for (const item of ${value} ?? []) ${writeValue(field, field.id, 'item')};`;
  // Outside a oneof, a scalar at its default is left off the wire. NaN and -0 are not defaults.
  let isSet = value;
  if (field.partOf) isSet = `${value} != null`;
  else if (['double', 'float'].includes(field.type)) isSet = `!Object.is(${value} ?? 0, 0)`;
  return `if (${isSet}) ${writeValue(field, field.id, value)};`;
}

function encoder(type) {
  const fields = [...type.fieldsArray].sort((a, b) => a.id - b.id);
  return `function ${nameOf(type)}(m, w) {\n  ${fields.map(writeField).join('\n  ')}\n  return w;\n}`;
}

const HELPERS = 'append, choose, decoder, encoder, enumOf, NO_BYTES, NO_ENTRIES, NO_ITEMS';
const IMPORT = `import { ${HELPERS} } from '../runtime';`;

function* messagesOf(namespace) {
  for (const nested of namespace.nestedArray) {
    if (nested instanceof Type) yield nested;
    if (nested.nestedArray) yield* messagesOf(nested);
  }
}

/** The module's exports: its namespaces, with `method` on each message. */
function namespaces(root, method, methodOf = type => `${method}r(${nameOf(type)})`) {
  const describe = item => {
    if (item instanceof Enum) return `enumOf(${json(item.values)})`;
    const members = item.nestedArray.map(nested => `${nested.name}: ${describe(nested)}`);
    if (item instanceof Type) members.push(`${method}: ${methodOf(item)}`);
    return `{ ${members.join(', ')} }`;
  };
  return root.nestedArray.map(item => `export const ${item.name} = ${describe(item)};`);
}

/** Gives the code by module name. */
function writeEncoders(name, root) {
  return { [name]: [IMPORT, ...[...messagesOf(root)].map(encoder), ...namespaces(root, 'encode')] };
}

/**
 * Gives the code by module name. `unreadOf(type)` is what `skipField` is told of a message. If
 * `common` lists messages, the others are decoded by a second module that loads on first use.
 */
function writeDecoders(name, root, unreadOf, common) {
  const messages = [...messagesOf(root)];
  const all = messages.map(type => decoder(type, unreadOf(type)));
  if (!common) return { [name]: [IMPORT, ...all, ...namespaces(root, 'decode')] };
  const kept = new Set(common.map(message => root.lookupType(message)));
  const readerOf = type => (kept.has(type) ? nameOf(type) : `rare(${messages.indexOf(type)})`);
  const decodeOf = type =>
    kept.has(type) ? `decoder(${nameOf(type)})` : `later(${messages.indexOf(type)})`;
  const rare = `let loaded;
const rare = i => (loaded ??= require('./${name}-rare').decoders)[i];
const later = i => input => decoder(rare(i))(input);`;
  const functions = [...kept].map(type => decoder(type, unreadOf(type), readerOf));
  return {
    [name]: [IMPORT, rare, ...functions, ...namespaces(root, 'decode', decodeOf)],
    [`${name}-rare`]: [IMPORT, ...all, `export const decoders = [${messages.map(nameOf)}];`],
  };
}

module.exports = { messagesOf, writeDecoders, writeEncoders };
