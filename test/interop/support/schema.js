'use strict';

const fs = require('node:fs');
const path = require('node:path');
const protobuf = require('protobufjs');

/** Our own markers (proto/mesh.proto), and the well-known types that protobufjs supplies. */
const NOT_COPIED = /^(mesh|google\.protobuf)\./;

const nameOf = item => item.fullName.slice(1);

function* definitionsOf(namespace) {
  for (const nested of namespace.nestedArray ?? []) {
    const defines = nested instanceof protobuf.Type || nested instanceof protobuf.Enum;
    if (defines && !NOT_COPIED.test(nameOf(nested))) yield nested;
    yield* definitionsOf(nested);
  }
}

function loadSchema(directory) {
  const files = fs.readdirSync(directory).filter(file => file.endsWith('.proto'));
  const paths = files.map(file => path.join(directory, file));
  return new protobuf.Root().loadSync(paths, { keepCase: true });
}

/** What our schema claims about a field, in the form of go/describe.go. */
function claimsOf(field) {
  const type = field.resolvedType ? nameOf(field.resolvedType) : field.type;
  if (type.startsWith('mesh.')) return { number: field.id };
  const claims = { number: field.id, type, cardinality: 'single' };
  if (field.map) claims.cardinality = `map<${field.keyType}>`;
  else if (field.repeated) claims.cardinality = 'repeated';
  else if (field.options?.proto3_optional) claims.cardinality = 'optional';
  // Leaving a oneof out is harmless, but inventing one would make a field erase another.
  else if (field.partOf) claims.oneof = field.partOf.name;
  return claims;
}

function* compareMessage(message, upstream) {
  for (const field of message.fieldsArray) {
    const theirs = upstream.fields?.[field.name];
    if (!theirs) {
      yield `${nameOf(field)}: no such field upstream`;
      continue;
    }
    for (const [key, ours] of Object.entries(claimsOf(field))) {
      if (ours !== theirs[key]) yield `${nameOf(field)}: ${key} is ${ours}, not ${theirs[key]}`;
    }
  }
}

/** An enum is copied whole, because JSON may name any of its values. */
function* compareEnum(ours, upstream) {
  for (const name of Object.keys({ ...ours.values, ...upstream.values })) {
    const [number, theirs] = [ours.values[name] ?? 'absent', upstream.values?.[name] ?? 'absent'];
    if (number !== theirs) yield `${nameOf(ours)}.${name}: is ${number}, not ${theirs}`;
  }
}

/** `go` is a running `describe` tool. */
async function differencesFromUpstream(go, root) {
  const definitions = [...definitionsOf(root.resolveAll())];
  const upstream = await go.send('describe', definitions.map(nameOf));
  return definitions.flatMap(ours => {
    const theirs = upstream[nameOf(ours)];
    if (!theirs) {
      return `${nameOf(ours)}: misspelt, or its package is not imported by the Go program`;
    }
    return [...(ours instanceof protobuf.Enum ? compareEnum : compareMessage)(ours, theirs)];
  });
}

module.exports = { definitionsOf, differencesFromUpstream, loadSchema, nameOf };
