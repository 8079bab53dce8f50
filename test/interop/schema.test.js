'use strict';

const fs = require('node:fs');
const path = require('node:path');
const protobuf = require('protobufjs');
const t = require('tap');
const { GoTool } = require('./support/go');

const PROTO = path.join(__dirname, '../../proto');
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

function loadSchema() {
  const files = fs.readdirSync(PROTO, { recursive: true }).filter(file => file.endsWith('.proto'));
  const paths = files.map(file => path.join(PROTO, file));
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

const go = new GoTool('describe');
t.teardown(() => go.close());

async function differencesFromUpstream(root) {
  const definitions = [...definitionsOf(root.resolveAll())];
  const upstream = await go.send('describe', definitions.map(nameOf));
  return definitions.flatMap(ours => {
    const theirs = upstream[nameOf(ours)];
    if (!theirs) {
      return `${nameOf(ours)}: misspelt, or its package is not imported by test/interop/go/linked.go`;
    }
    return [...(ours instanceof protobuf.Enum ? compareEnum : compareMessage)(ours, theirs)];
  });
}

t.test("every message, field and enum value in proto/ agrees with Envoy's", async t => {
  const root = loadSchema();
  t.ok([...definitionsOf(root)].map(nameOf).includes('envoy.config.cluster.v3.Cluster'));
  t.strictSame(await differencesFromUpstream(root), []);
});

t.test('the comparison finds every kind of mistake', async t => {
  const root = new protobuf.Root();
  const parse = text => protobuf.parse(`syntax = "proto3"; ${text}`, root, { keepCase: true });
  parse('package mesh; message Skipped {}');
  parse(`package envoy.config.core.v3;
    message Locality {
      string region = 9;
      bytes zone = 2;
      string subzone = 3;
    }
    message Node {
      optional string id = 1;
      oneof invented { string cluster = 2; }
      mesh.Skipped metadata = 33;
      Node locality = 4;
      mesh.Skipped extensions = 9;
      string client_features = 10;
    }
    message Lokality {}
    enum ApiVersion { AUTO = 0; V3 = 3; V4 = 4; }`);
  parse(`package envoy.service.discovery.v3;
    message DeltaDiscoveryRequest { map<int32, string> initial_resource_versions = 5; }`);

  const differences = await differencesFromUpstream(root);

  t.strictSame(
    differences.map(text => text.replaceAll(/envoy[.a-z]*\.v3\./g, '')),
    [
      'Locality.region: number is 9, not 1',
      'Locality.zone: type is bytes, not string',
      'Locality.subzone: no such field upstream',
      'Node.id: cardinality is optional, not single',
      'Node.cluster: oneof is invented, not undefined',
      'Node.metadata: number is 33, not 3',
      'Node.locality: type is Node, not Locality',
      'Node.client_features: cardinality is single, not repeated',
      'Lokality: misspelt, or its package is not imported by test/interop/go/linked.go',
      'ApiVersion.V3: is 3, not 2',
      'ApiVersion.V4: is 4, not absent',
      'ApiVersion.V2: is absent, not 1',
      'DeltaDiscoveryRequest.initial_resource_versions: cardinality is map<int32>, not map<string>',
    ],
  );
});
