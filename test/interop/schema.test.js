'use strict';

const path = require('node:path');
const protobuf = require('protobufjs');
const t = require('tap');
const { GoTool } = require('./support/go');
const { definitionsOf, differencesFromUpstream, loadSchema, nameOf } = require('./support/schema');

const PROTO = path.join(__dirname, '../../proto');

const go = new GoTool('describe');
t.teardown(() => go.close());

t.test("every message, field and enum value in proto/ agrees with Envoy's", async t => {
  const root = loadSchema(PROTO);
  t.ok([...definitionsOf(root)].map(nameOf).includes('envoy.config.cluster.v3.Cluster'));
  t.strictSame(await differencesFromUpstream(go, root), []);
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

  const differences = await differencesFromUpstream(go, root);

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
      'Lokality: misspelt, or its package is not imported by the Go program',
      'ApiVersion.V3: is 3, not 2',
      'ApiVersion.V4: is 4, not absent',
      'ApiVersion.V2: is absent, not 1',
      'DeltaDiscoveryRequest.initial_resource_versions: cardinality is map<int32>, not map<string>',
    ],
  );
});
