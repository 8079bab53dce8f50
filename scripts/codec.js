// Writes the static code for a set of messages, over src/wire/runtime.ts. It has the shape of
// pbjs's, whose type declarations describe it, at a tenth of the size: parsing pbjs's own took
// longer than everything else at start-up.
const { Enum, Type, types } = require('protobufjs');

const LENGTH_DELIMITED = 2;
const json = JSON.stringify;
const snakeName = field => field.protoName ?? field.name;
const nameOf = type => type.fullName.replaceAll('.', '_');
const isMessage = field => field.resolvedType instanceof Type;
const scalarOf = field => (field.resolvedType instanceof Enum ? 'int32' : field.type);
const wireTypeOf = field => types.basic[scalarOf(field)] ?? LENGTH_DELIMITED;
const tagOf = (id, wireType) => ((id << 3) | wireType) >>> 0;

function zeroOf(field) {
  if (isMessage(field)) return 'null';
  return { string: '""', bytes: 'NO_BYTES', bool: 'false' }[field.type] ?? '0';
}

function defaultOf(field) {
  if (field.map) return 'NO_ENTRIES';
  if (field.repeated) return 'NO_ITEMS';
  return field.partOf ? 'null' : zeroOf(field);
}

function readScalar(field) {
  return field.type === 'string' ? 'r.stringVerify()' : `r.${scalarOf(field)}()`;
}

/** The `case`s that read one field. */
function readField(field) {
  const { id, name, partOf } = field;
  const target = `m.${name}`;
  const on = (wireType, statement) => `case ${tagOf(id, wireType)}: ${statement}; break;`;
  const nested = (...more) =>
    `r.nested(${[nameOf(field.resolvedType), json(snakeName(field)), ...more].join(', ')})`;

  if (field.map) {
    if (field.keyType !== 'string') throw new Error(`${field.fullName}: map keys must be strings`);
    const value = isMessage(field)
      ? `${tagOf(2, LENGTH_DELIMITED)}, ${nameOf(field.resolvedType)}`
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

function decoder(type, unread) {
  const fields = type.fieldsArray.map(field => `${field.name}: ${defaultOf(field)}`);
  const oneofs = type.oneofsArray.map(oneof => `${oneof.name}: undefined`);
  return `function ${nameOf(type)}(r, end, m = { ${[...fields, ...oneofs].join(', ')} }) {
  while (r.pos < end) { const tag = r.field(); switch (tag) {
    ${type.fieldsArray.map(readField).join('\n    ')}
    default: r.skipField(tag, ${json(unread)});
  } }
  return m;
}`;
}

function writeValue(field, id, value) {
  const start = `w.uint32(${tagOf(id, wireTypeOf(field))})`;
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

/** `unreadOf(type)` gives what `skipField` is told of a message. Without it, encoders are written. */
function writeModule(root, unreadOf) {
  const functions = [];
  const describe = item => {
    if (item instanceof Enum) return `enumOf(${json(item.values)})`;
    const members = item.nestedArray.map(nested => `${nested.name}: ${describe(nested)}`);
    if (item instanceof Type) {
      functions.push(unreadOf ? decoder(item, unreadOf(item)) : encoder(item));
      members.push(
        unreadOf ? `decode: decoder(${nameOf(item)})` : `encode: encoder(${nameOf(item)})`,
      );
    }
    return `{ ${members.join(', ')} }`;
  };
  const exports = root.nestedArray.map(item => `export const ${item.name} = ${describe(item)};`);
  const helpers = 'append, choose, decoder, encoder, enumOf, NO_BYTES, NO_ENTRIES, NO_ITEMS';
  return [`import { ${helpers} } from '../runtime';`, ...functions, ...exports, ''].join('\n');
}

module.exports = { writeModule };
