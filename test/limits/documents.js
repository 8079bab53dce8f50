'use strict';

const t = require('tap');
const { XdsClient, XdsError } = require('xds-mesh');
const { ManualClock } = require('xds-mesh/testing');
const { startSilentListener } = require('../support/backend');
const { configSource, inline, staticCluster } = require('../support/envoy');
const { startHttpBackend } = require('../support/http');
const { scratch } = require('../support/scratch');
const S = require('./support');

const { CLUSTER, MIB, nest, testLimit, times } = S;
const file = scratch(t);

/** The text of a bootstrap is `make(n, address)`, where a server that never answers listens. */
function bootstrap(what, limit, refusal, make) {
  testLimit(t, `a bootstrap's ${what}`, limit, refusal, async (n, t) => {
    const { address } = await startSilentListener(t);
    const content = make(n, address);
    const text = typeof content === 'string' ? content : JSON.stringify(content);
    try {
      const options = { clock: new ManualClock(), logger: { warn() {} } };
      await new XdsClient({ bootstrap: file('bootstrap', text), ...options }).close();
    } catch (error) {
      t.type(error, XdsError);
      return error.message;
    }
  });
}
const EMPTY = { static_resources: {} };
const lists = n => nest(n, inner => [inner], 1);

bootstrap('size', 16 * MIB, /limit of 16 MiB/, n => JSON.stringify(EMPTY).padEnd(n));
bootstrap('JSON nesting', 100, /limit of 100/, n => ({ ...EMPTY, admin: lists(n - 1) }));
bootstrap(
  'YAML nesting',
  100,
  /limit of 100/,
  n => `static_resources: {}\nadmin: ${JSON.stringify(lists(n - 1))}`,
);
bootstrap(
  'aliases, in thousands of characters',
  1000,
  /limit of 1000000 characters/,
  n => `static_resources: {}\nadmin: [&a ${'a'.repeat(999)}${', *a'.repeat(n)}]`,
);
bootstrap('node metadata, in depth', 30, /limit of 30/, n => ({
  ...EMPTY,
  node: { metadata: nest(n, a => ({ a }), 1) },
}));
bootstrap('static layer, in depth', 30, /limit of 30/, n => ({
  layered_runtime: { layers: [{ name: 'a', static_layer: nest(n, a => ({ a }), 1) }] },
}));

const service = (target_uri, initial_metadata) => ({
  google_grpc: { target_uri },
  initial_metadata,
});
const ads = grpc_services => ({
  node: { id: 'a', cluster: 'a' },
  dynamic_resources: { ads_config: { api_type: 'GRPC', grpc_services } },
});
bootstrap('servers of one source', 100, /limit of 100 servers/, (n, address) =>
  ads(times(n, () => service(address))),
);
bootstrap('metadata entries', 100, /limit of .*100/, (n, address) => {
  const entries = times(n, i => ({ key: `x-${i}`, value: 'a' }));
  return ads([service(address, entries)]);
});
bootstrap('stats sinks', 16, /limit of 16/, (n, address) => {
  const type = 'type.googleapis.com/envoy.config.metrics.v3.MetricsServiceConfig';
  const sink = { name: 'a', typed_config: { '@type': type, grpc_service: service(address) } };
  return { node: { id: 'a', cluster: 'a' }, stats_sinks: times(n, () => sink) };
});

testLimit(t, "a resource's unknown fields", 1000, /limit of 1000 unknown fields/, n => {
  const unknown = Object.fromEntries(times(n, i => [`zzzz_${i}`, 1]));
  const resources = [{ ...JSON.parse(CLUSTER), ...unknown }];
  return S.refusalOfFile(file('unknown.json', JSON.stringify({ resources })));
});

const deepResponse = n => `{"resources":[${CLUSTER}],"canary":${JSON.stringify(lists(n - 1))}}`;
testLimit(t, "a resource file's nesting", 100, /limit of 100/, n =>
  S.refusalOfFile(file('deep.json', deepResponse(n))),
);
testLimit(t, "a REST response's nesting", 100, /limit of 100/, async (n, t) => {
  const server = await startHttpBackend(t, 'rest', (_, res) => res.end(deepResponse(n)));
  return S.refusalOfSource(configSource('REST'), [
    inline(staticCluster('xds-rest', [server.address])),
  ]);
});

t.test('a long commented file loses nothing, wherever its trailing commas fall', async t => {
  const padding = '[1,],'.repeat(5000);
  const text = `// a comment\n{"canary":[${padding}],"resources":[${CLUSTER},],}`;
  t.equal(await S.refusalOfFile(file('commented.json', text)), undefined);
});
