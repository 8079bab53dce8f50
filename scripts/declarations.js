// Writes the type declarations of what scripts/codec.js writes. A message has two types: itself,
// as it is decoded, and its `$Properties`, in which every field may be left out, to encode.
const { Enum, Type, types } = require('protobufjs');

const SCALARS = { string: 'string', bytes: 'Uint8Array', bool: 'boolean', fixed64: 'bigint' };

function typeOf(field, suffix) {
  const { resolvedType, type } = field;
  const named = resolvedType?.fullName.slice(1);
  const scalar = SCALARS[type] ?? (type in types.long ? '$Int64' : 'number');
  const item = resolvedType instanceof Type ? named + suffix : (named ?? scalar);
  if (field.map) return `Record<string, ${item}>`;
  return field.repeated ? `${item}[]` : item;
}

function describeMessage(type, method) {
  const suffix = method === 'encode' ? '.$Properties' : '';
  const fields = type.fieldsArray.map(field => {
    const isSingle = field.resolvedType instanceof Type && !field.repeated && !field.map;
    return isSingle || field.partOf
      ? `${field.name}?: ${typeOf(field, suffix)} | null;`
      : `${field.name}: ${typeOf(field, suffix)};`;
  });
  const oneofs = type.oneofsArray.map(
    ({ name, oneof }) => `${name}?: ${oneof.map(member => `'${member}'`).join(' | ') || 'never'};`,
  );
  const properties = type.fieldsArray.map(f => `${f.name}?: ${typeOf(f, '.$Properties')} | null;`);
  const self = type.fullName.slice(1);
  return [
    `interface ${type.name} { ${[...fields, ...oneofs].join(' ')} }`,
    `namespace ${type.name} {`,
    `interface $Properties { ${properties.join(' ')} }`,
    method === 'encode'
      ? `function encode(message: ${self}.$Properties, capacity?: number): $Writer;`
      : `function decode(input: $Reader | Uint8Array): ${self};`,
    ...type.nestedArray.flatMap(nested => describe(nested, method)),
    '}',
  ];
}

function describe(item, method) {
  if (item instanceof Type) return describeMessage(item, method);
  if (item instanceof Enum) {
    const values = Object.entries(item.values).map(([name, number]) => `${name} = ${number}`);
    return [`enum ${item.name} { ${values.join(', ')} }`];
  }
  const members = item.nestedArray.flatMap(nested => describe(nested, method));
  return [`namespace ${item.name} {`, ...members, '}'];
}

/** Gives the lines of a module's `.d.ts`. `method` is `decode` or `encode`. */
function writeDeclarations(root, method) {
  return [
    "import type { Reader as $Reader, Writer as $Writer } from 'protobufjs/minimal';",
    "import type { Int64 as $Int64 } from '../scalars';",
    ...root.nestedArray.map(item => `export declare ${describe(item, method).join('\n')}`),
  ];
}

module.exports = { writeDeclarations };
