'use strict';

// Run by test/interop/limits.test.js. The heap that it is given also holds the servers.
const t = require('tap');
const { ClusterType, RouteConfigurationType, XdsClient } = require('xds-mesh');
const { route, routes } = require('xds-mesh/testing');
const { encodeAny } = require('../../dist/wire/json');
const { delimited, join } = require('../fuzz/mutate-wire');
const { ORDERS, startClient } = require('../linkerd/client-fixture');
const { configSource, inline, staticCluster } = require('../support/envoy');
const { startHttpBackend } = require('../support/http');
const L = require('../support/linkerd');
const { encode } = require('../support/linkerd/wire');
const { scratch } = require('../support/scratch');
const S = require('./support');

const { CLUSTER, MIB, testLimit, times } = S;
const file = scratch(t);
const RESPONSE = `{"resources":[${CLUSTER}]}`;
const padded = size => Buffer.alloc(size, ' ').fill(RESPONSE, 0, RESPONSE.length);

async function refusalOfRest(t, body) {
  const { address } = await startHttpBackend(t, 'rest', (_, res) => res.end(body));
  return S.refusalOfSource(configSource('REST'), [inline(staticCluster('xds-rest', [address]))]);
}

testLimit(t, 'a resource file', 256 * MIB, /limit of 256 MiB/, n =>
  S.refusalOfFile(file('big.json', padded(n))),
);
testLimit(t, 'a REST response', 256 * MIB, /maxResponseBytes/, (n, t) =>
  refusalOfRest(t, padded(n)),
);
// With a kilobyte left for the envelope.
testLimit(t, 'a gRPC response, in KiB', 256 * 1024 - 1, /maxResponseBytes/, (n, t) => {
  const bytes = join([delimited(1, 'a'), delimited(900, Buffer.alloc(n * 1024))]);
  const { typeUrl } = RouteConfigurationType;
  return S.refusalOfResource(t, RouteConfigurationType, { typeUrl, name: 'a', bytes });
});

// Empty objects take the most memory for their text. The rest of the document is seven values.
const values = n => `{"resources":[${CLUSTER}],"canary":[${'{},'.repeat(n - 8)}{}]}`;
const TOO_MANY = /limit of 5000000 JSON values/;
testLimit(t, "a file's JSON values", 5e6, TOO_MANY, n =>
  S.refusalOfFile(file('big.json', values(n))),
);
testLimit(t, "a commented file's JSON values", 5e6, TOO_MANY, n =>
  S.refusalOfFile(file('big.json', `// A lone " hides the rest from a quick count.\n${values(n)}`)),
);
t.test('a REST response of too many values is refused before it fills the heap', async t => {
  t.match(await refusalOfRest(t, values(3e7)), TOO_MANY);
});

const TOO_LONG = /more than 2000000 entries/;
testLimit(t, "a binary file's entries", 2e6, TOO_LONG, n => {
  const { typeUrl, bytes } = encodeAny(JSON.parse(CLUSTER));
  const cluster = join([delimited(2, join([delimited(1, typeUrl), delimited(2, bytes)]))]);
  // Any field of the response counts, and its version is far quicker to read than a resource.
  const versions = Buffer.alloc(3 * (n - 1), join([delimited(1, '1')]));
  return S.refusalOfFile(file('big.pb', Buffer.concat([versions, cluster])));
});
t.test('a JSON file has the same limit on entries', async t => {
  const text = `{"resources":[${'0,'.repeat(2e6)}${CLUSTER}]}`;
  t.match(await S.refusalOfFile(file('big.json', text)), TOO_LONG);
});

t.test('the faults of a file are not all kept, and its valid resources still serve', async t => {
  const text = `{"resources":[${'0,'.repeat(10_000)}{"name":"b"},${CLUSTER}]}`;
  const cds_config = { path_config_source: { path: file('big.json', text) } };
  const xds = new XdsClient({
    bootstrap: { dynamic_resources: { cds_config } },
    logger: { warn() {} },
  });
  t.teardown(() => xds.close());
  const [a, b] = await Promise.all(
    ['a', 'b'].map(name => S.firstError(xds.watch(ClusterType, name))),
  );
  t.equal(a, undefined);
  t.match(b, /one of over 10000 faulty resources/);
});

// Each item is four tokens, with the marker before its text.
const yaml = (head, thousands) => `${head}\ncanary: [${'a, '.repeat(thousands * 250 - 50)}]`;
testLimit(t, "a file's YAML tokens, in thousands", 1000, /limit of 1000000 YAML tokens/, n =>
  S.refusalOfFile(file('big.yaml', yaml(`resources: [${CLUSTER}]`, n))),
);
testLimit(t, "a bootstrap's YAML tokens, in thousands", 500, /limit of 500000 YAML/, async n => {
  try {
    const bootstrap = file('big.yaml', yaml('static_resources: {}', n));
    await new XdsClient({ bootstrap, logger: { warn() {} } }).close();
  } catch (error) {
    return error.message;
  }
});
testLimit(t, "a file's aliases, in thousands of characters", 16_000, /limit of 16000000/, n => {
  const text = `resources: [${CLUSTER}]\ncanary: [&a ${'a'.repeat(999)}${', *a'.repeat(n)}]`;
  return S.refusalOfFile(file('big.yaml', text));
});

testLimit(t, "a resource's fields", 2e6, /limit of 2000000 fields/, (n, t) => {
  // A name, and a host with a name, a domain and one header to remove for each further field.
  const removals = Buffer.alloc(3 * (n - 4), join([delimited(13, 'x')]));
  const host = Buffer.concat([join([delimited(1, 'a'), delimited(2, '*')]), removals]);
  const bytes = join([delimited(1, 'a'), delimited(2, host)]);
  const { typeUrl } = RouteConfigurationType;
  return S.refusalOfResource(t, RouteConfigurationType, { typeUrl, name: 'a', bytes });
});

/** It compiles to 10,000 instructions. */
const largest = i => ({ regex: `${'a{1000}'.repeat(9)}a{995}${100 + i}` });
for (const [where, fields] of Object.entries({
  matches: i => ({ match: { safe_regex: largest(i) } }),
  rewrites: i => ({ action: { regex_rewrite: { pattern: largest(i), substitution: '/' } } }),
})) {
  testLimit(t, `the largest regexes in ${where}`, 100, /limit of 1000000 instructions/, (n, t) => {
    const list = times(n, i => route('a', fields(i)));
    return S.refusalOfResource(t, RouteConfigurationType, routes('a', list), { profile: 'envoy' });
  });
}

async function refusalOfUpdate(t, update) {
  const variables = { controllers: ['destination'] };
  const { linkerd, client } = await startClient(t, { tls: false, variables });
  linkerd.destination.set(ORDERS, update);
  const watch = client.watchTarget(ORDERS);
  // `ready` tells of a refused message, but would wait out a broken stream.
  const refused = () =>
    client.ready(ORDERS).then(
      () => undefined,
      error => error.message,
    );
  const broken = new Promise(resolve => watch.on('error', error => resolve(error.message)));
  return Promise.race([refused(), broken]).finally(() => client.close());
}
// They are only listed: nothing calls the Service.
testLimit(t, "a Linkerd Service's endpoints", 100_000, /limit of 100000/, (n, t) =>
  refusalOfUpdate(
    t,
    L.add(times(n, i => ({ host: `127.0.${i >> 15}.1`, port: 1 + (i % 2 ** 15) }))),
  ),
);
testLimit(t, 'a Linkerd message', 64 * MIB, /67108864/, (n, t) => {
  const update = encode('destination.Update', { noEndpoints: { exists: true } });
  const padding = join([delimited(15, Buffer.alloc(n - update.length - 5))]);
  return refusalOfUpdate(t, Buffer.concat([update, padding]));
});
