'use strict';

const { execFileSync } = require('node:child_process');
const { once } = require('node:events');
const fs = require('node:fs');
const path = require('node:path');
const fc = require('fast-check');
const t = require('tap');
const YAML = require('yaml');
const grpc = require('@grpc/grpc-js');
const { ClusterType, XdsClient, XdsError, register } = require('xds-mesh');
const { ControlPlane, cluster, service } = require('xds-mesh/testing');
const { loadBootstrap } = require('../../dist/bootstrap');
const { startBackend } = require('../support/backend');
const { createCaller } = require('../support/caller');
const { scratch, setEnv } = require('../support/scratch');

const SECRET = 'hunter2';
const TEXT_OPTION = 'grpc.TEST_ONLY_DO_NOT_USE_IN_PROD.xds_bootstrap_config';
const posixOnly = { skip: process.platform === 'win32' };

for (const name of ['GRPC_XDS_BOOTSTRAP', 'GRPC_XDS_BOOTSTRAP_CONFIG', 'XDS_MESH_API_TYPE']) {
  delete process.env[name];
}

const SERVER = { server_uri: '127.0.0.1:1', channel_creds: [{ type: 'insecure' }] };
const withServer = fields => ({ xds_servers: [{ ...SERVER, ...fields }] });
const withTls = config => withServer({ channel_creds: [{ type: 'tls', config }] });
const withNode = node => ({ ...withServer(), node });
const nested = depth => (depth === 0 ? 'leaf' : { a: nested(depth - 1) });

/** What a client makes of a bootstrap. It watches nothing, so it connects to nothing. */
function read(bootstrap) {
  const warnings = [];
  const xds = new XdsClient({ bootstrap, logger: { warn: message => warnings.push(message) } });
  const { node, servers } = xds.dump();
  void xds.close();
  // A dump leaves the metadata out.
  const { metadata } = loadBootstrap(bootstrap, { warn() {} }).node;
  return { node, metadata, uri: servers[0].uri, apiType: servers[0].apiType, warnings };
}

function refusal(bootstrap) {
  try {
    read(bootstrap);
  } catch (error) {
    if (error instanceof XdsError) return error;
    throw error;
  }
  throw new Error('the bootstrap was accepted');
}

async function startControlPlane(t, options) {
  const controlPlane = await ControlPlane.start(options);
  t.teardown(() => controlPlane.close());
  return controlPlane;
}

function startClient(t, bootstrap) {
  const xds = new XdsClient({ bootstrap, logger: { warn() {} } });
  t.teardown(() => xds.close());
  return xds;
}

t.test('a file gives the same result however it was saved', async t => {
  const file = scratch(t);
  const metadata = { NAME_SPACE: 'café', camelKey: ['// a', '# b', '/* c */', ',]'], n: 1.5 };
  const clean = {
    ...withServer({ api_type: 'DELTA_GRPC' }),
    node: { id: 'orders-1', cluster: 'orders', locality: { sub_zone: 'r1' }, metadata },
  };
  const expected = read(clean);
  t.match(expected, { uri: '127.0.0.1:1', apiType: 'DELTA_GRPC', node: { id: 'orders-1' } });
  t.strictSame(expected.metadata, metadata);

  const json = JSON.stringify(clean, null, 2);
  const yaml = YAML.stringify(clean);
  const texts = {
    JSON: json,
    'line comments': `// top\n${json.replaceAll('\n', ' // "x\n')} // end`,
    'hash comments': `# top\n${json.replaceAll('\n', ' # }\n')}`,
    'block comments': `/* top\n*/${json.replaceAll('\n', '/** , */\n')}`,
    'trailing commas': json.replace(/\n(\s*[\]}])/g, ',\n$1'),
    camelCase: json.replace(
      /"([a-z]+)_([a-z])/g,
      (_, head, next) => `"${head}${next.toUpperCase()}`,
    ),
    'other letter case': json
      .replace('xds_servers', 'XDS_SERVERS')
      .replace('DELTA_GRPC', 'delta_grpc')
      .replace('insecure', 'Insecure'),
    'unknown fields': json.replace('{', '{"later": {"a": 1},').replace('"type"', '"x": 1, "type"'),
    YAML: yaml,
    'YAML between markers': `# top\n---\n${yaml}---\n`,
    'flow YAML': YAML.stringify(clean, { collectionStyle: 'flow' }),
    'YAML with a merge': `base: &base {id: other, cluster: orders}\n${yaml.replace('cluster: orders', '<<: *base')}`,
  };
  const encodings = {
    'UTF-8': text => text,
    'UTF-8 with a BOM and CRLF': text => `\ufeff${text.replaceAll('\n', '\r\n')}`,
  };
  for (const [syntax, text] of Object.entries(texts)) {
    for (const [encoding, encode] of Object.entries(encodings)) {
      t.strictSame(read(file('bootstrap', encode(text))), expected, `${syntax}, ${encoding}`);
    }
  }
});

t.test('a file in UTF-16 is refused with the way to mend it', async t => {
  const file = scratch(t);
  const encodings = {
    'UTF-16LE': text => Buffer.from(`\ufeff${text}`, 'utf16le'),
    'UTF-16BE': text => Buffer.from(`\ufeff${text}`, 'utf16le').swap16(),
    'UTF-16 with no BOM': text => Buffer.from(text, 'utf16le'),
  };
  for (const text of [JSON.stringify(withNode({})), YAML.stringify(withNode({}))]) {
    for (const [encoding, encode] of Object.entries(encodings)) {
      const expected = { code: 'BOOTSTRAP_INVALID', message: /bootstrap.*; save it as UTF-8$/ };
      t.match(refusal(file('bootstrap', encode(text))), expected, encoding);
    }
  }
});

t.test('text that still has its byte order mark is read as if it had none', async t => {
  const json = JSON.stringify(withNode({ id: 'a' }));
  const expected = read(JSON.parse(json));
  const file = scratch(t);
  // The decoder drops one mark, so the parser meets the second, as it would one in a variable.
  for (const text of [json, `// note\n${json}`, YAML.stringify(JSON.parse(json))]) {
    t.strictSame(read(file('bootstrap', `\ufeff\ufeff${text}`)), expected);
  }
});

t.test('a comment changes neither which JSON is accepted nor what it means', async t => {
  const file = scratch(t);
  const damage = fc.tuple(fc.nat(), fc.nat(1), fc.constantFrom('', ...'"\\{}[]:0-.e \t'));
  const outcomes = new Set();
  const property = fc.property(fc.json({ maxDepth: 3 }), damage, (json, [seed, cut, insert]) => {
    const at = seed % (json.length + 1);
    const value = json.slice(0, at) + insert + json.slice(at + cut);
    // These are the damages that the lenient reader is meant to forgive.
    fc.pre(!/,\s*([\]}]|$)|#|\/[/*]/.test(value));
    const text = JSON.stringify(withNode({ metadata: { value: 'X' } })).replace('"X"', () => value);
    const commented = file('bootstrap', `// comment\n${text}`);
    let expected;
    try {
      expected = JSON.stringify(read(JSON.parse(text)));
    } catch {
      outcomes.add('refused');
      return /at line 2, column \d+|JSON cannot hold/.test(refusal(commented).message);
    }
    outcomes.add('accepted');
    return JSON.stringify(read(commented)) === expected;
  });
  fc.assert(property, { seed: 1, numRuns: 400 });
  t.equal(outcomes.size, 2, 'both valid and invalid texts were tried');
});

t.test('the node and its parts are optional, and later features are let through', async t => {
  t.match(read(withServer()), { apiType: 'GRPC', node: { id: '' } });
  t.equal(read(withNode({ id: 'a', locality: null })).node.id, 'a');
  const istio = {
    ...withServer({ server_features: ['xds_v3', { later: true }], call_creds: [] }),
    certificate_providers: { default: { plugin_name: 'file_watcher', config: {} } },
    server_listener_resource_name_template: 'xds.istio.io/grpc/lds/inbound/%s',
    authorities: {},
  };
  t.strictSame(read(istio).warnings, []);
});

t.test('a setting that is passed over gets a warning', async t => {
  const jwt = { type: 'jwt_token_file', config: { jwt_token_file: 'token' } };
  const withCalls = (...call_creds) => withServer({ channel_creds: [{ type: 'tls' }], call_creds });
  t.throws(() => read(withCalls({ type: 'sts' })), /call_creds has no supported type/);
  const cases = [
    [withCalls({ type: 'sts' }, jwt), /call_creds\[0] is skipped: "sts"/],
    [withServer({ channel_creds: [{ type: 'mtls' }, { type: 'tls' }] }), /uses tls.*"mtls"/],
    [withTls({ refresh: '1s' }), /unknown "refresh".*refresh_interval/],
  ];
  for (const [bootstrap, pattern] of cases) t.match(read(bootstrap).warnings, [pattern]);
});

t.test('an option beats the file variable, which beats the text variable', async t => {
  setEnv(t, {
    GRPC_XDS_BOOTSTRAP: scratch(t)('a.json', JSON.stringify(withNode({ id: 'file' }))),
    GRPC_XDS_BOOTSTRAP_CONFIG: YAML.stringify(withNode({ id: 'text' })),
  });
  t.equal(read(withNode({ id: 'option' })).node.id, 'option');
  t.equal(read().node.id, 'file');
  process.env.GRPC_XDS_BOOTSTRAP = '';
  t.equal(read().node.id, 'text');
});

t.test('XDS_MESH_API_TYPE chooses the variant, whatever the bootstrap says', async t => {
  setEnv(t, { XDS_MESH_API_TYPE: 'delta_grpc' });
  const controlPlane = await startControlPlane(t, { apiTypes: ['DELTA_GRPC'] });
  await controlPlane.push(cluster('orders'));
  const xds = startClient(t, controlPlane.bootstrap({ apiType: 'GRPC' }));
  const [, name] = await once(xds.watch(ClusterType, 'orders'), 'update');
  t.equal(name, 'orders');

  process.env.XDS_MESH_API_TYPE = 'rest';
  t.match(refusal(withServer()).message, /^XDS_MESH_API_TYPE is "rest".*GRPC or DELTA_GRPC/);
});

t.test('the control plane is told the node, with its metadata untouched', async t => {
  const controlPlane = await startControlPlane(t);
  const metadata = { ISTIO_VERSION: '1.24', list_of: [1, null, true], ...nested(30) };
  const node = { id: 'n', cluster: 'c', locality: { region: 'r', zone: 'z', subZone: 's' } };
  const xds = startClient(t, controlPlane.bootstrap({ node: { ...node, metadata } }));
  xds.watch(ClusterType, 'orders');
  const request = await controlPlane.waitForRequest(request => request.node);
  t.match(request.node, node);
  t.same(request.node.metadata, metadata);
});

t.test('the listener template names the Listener for a target', async t => {
  const controlPlane = await startControlPlane(t);
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(service('mesh/orders', [blue]));
  const template = { client_default_listener_resource_name_template: 'mesh/%s' };
  register({ client: startClient(t, { ...controlPlane.bootstrap(), ...template }) });
  t.equal(await createCaller(t, 'xds:///orders').whoAnswers(), 'blue');
});

t.test('every spelling of an address reaches the control plane', posixOnly, async t => {
  const socket = scratch(t)('xds.sock');
  const local = await startControlPlane(t, { path: socket });
  const remote = await startControlPlane(t);
  await Promise.all([local, remote].map(controlPlane => controlPlane.push(cluster('orders'))));
  const uris = [
    `unix://${socket}`,
    `unix:///${socket}`,
    `UNIX:${socket}`,
    `unix:${path.relative('.', socket)}`,
    ` ${remote.address}\n`,
    `dns:///${remote.address}`,
    `passthrough:///${remote.address}`,
    `ipv4:${remote.address}`,
  ];
  for (const uri of uris) {
    const xds = startClient(t, withServer({ server_uri: uri }));
    t.equal((await once(xds.watch(ClusterType, 'orders'), 'update'))[1], 'orders');
  }
  t.equal(read(withServer({ server_uri: 'xds:18000' })).uri, 'dns:///xds:18000', 'a host "xds"');
});

const yamlBomb = Array.from({ length: 12 }, (_, i) =>
  i === 0 ? 'a0: &a0 x' : `a${i}: &a${i} [${Array(9).fill(`*a${i - 1}`)}]`,
).join('\n');

/** A bootstrap, as an object or as text, and what its error must say. */
const MISTAKES = [
  [`{\n  "a": "${SECRET}"\n  "b": 1\n}`, /line 3, column 3: expected "," or "}"/],
  [`{\r\n"a": ${SECRET}}`, /line 2, column 6: expected a value/],
  [`{"a": "${SECRET}`, /line 1, column 7: this string is not closed/],
  ['{"a": [1', /but the text ends/],
  ['{"a": 1}}', /nothing after the closing bracket/],
  ['{"a": "C:\\certs"}', /write a backslash as/],
  ['{\u201ca\u201d: 1}', /plain double quotes/],
  ['{"a": 1 /* b', /comment is never closed/],
  [`a: 1\nb: ${SECRET}: c`, /line 2, column 4: .*needs quotes/],
  [`a: |${SECRET}\n  b`, /line 1/],
  ['a:\n\tb: 1', /line 2.*not tabs/],
  ['node:\n\u00a0\u00a0id: a', /line 2.*no-break/],
  ['// note\na: 1', /comments in YAML start with "#"/],
  ['```json\n{"a": 1}\n```', /code fence/],
  ['a: 1\na: 2', /line 2.*appears twice/],
  ['a: 1\n---\nb: 2', /line 3.*second YAML document/],
  ['a: !include b.yaml', /tag is not supported/],
  ['a: &a [*a]', /alias has no complete anchor/],
  [yamlBomb, /aliases expand past the limit/],
  [`a: ${'['.repeat(10_000)}`, /deeper than the limit of 100/],
  ['# nothing\n', /is empty/],
  ['[]', /must be a JSON or YAML object/],
  ['/etc/xds.json', /path goes in GRPC_XDS_BOOTSTRAP/],
  [{}, /xds_servers must list at least one server/],
  [{ xds_servers: [] }, /xds_servers must list at least one server/],
  [{ xds_servers: SERVER }, /xds_servers must be a list/],
  [{ xds_servers: [SECRET] }, /xds_servers\[0] must be an object/],
  [{ ...withServer(), xdsServers: [] }, /xds_servers is set twice/],
  [{ node: {}, dynamic_resources: { ads_config: {} } }, /ads_config.api_type is not set/],
  [withServer({ server_uri: null }), /xds_servers\[0].server_uri is required/],
  [withServer({ server_uri: 'xds:///mesh' }), /server_uri cannot be an xds: target/],
  [withServer({ server_uri: 'https://localhost:1' }), /without https:\/\//],
  [withServer({ server_uri: 'unix://run/xds' }), /two slashes/],
  [withServer({ server_uri: '/run/xds' }), /unix:\/\/\//],
  [withServer({ server_uri: 'localhost:99999' }), /port outside/],
  [withServer({ server_uri: '${XDS_HOST}:1' }), /placeholder/],
  [withServer({ server_uri: `me:${SECRET}@localhost:1` }), /password/],
  [withServer({ api_type: 'REST' }), /api_type is "REST"/],
  [withServer({ channel_creds: [] }), /channel_creds is required.*insecure and tls/],
  [withServer({ channel_creds: [{ type: 'tsl' }, { type: 'insecure' }] }), /"tsl" to insecure/],
  [withServer({ channel_creds: [{ type: 'alts' }] }), /only "alts".*insecure and tls/],
  [withServer({ call_creds: [{ type: 'jwt_token_file' }] }), /config.jwt_token_file is required/],
  [
    withServer({ call_creds: [{ type: 'jwt_token_file', config: { jwt_token_file: 'a' } }] }),
    /call_creds\[0] would send its token in plaintext/,
  ],
  [
    withServer({
      call_creds: [{ type: 'jwt_token_file', config: { jwt_token_file: `eyJa.b.${SECRET}` } }],
    }),
    /must be a file's path, not the token/,
  ],
  [withTls({ certificate_file: 'a.pem' }), /both certificate_file and private_key_file/],
  [withTls({ private_key_file: `-----BEGIN ${SECRET}` }), /private_key_file must be a file's path/],
  [withTls({ refresh_interval: '10m' }), /config.refresh_interval must be seconds/],
  [withTls({ spiffe_trust_bundle_map_file: 'a' }), /spiffe_trust_bundle_map_file is not supported/],
  ['['.repeat(15_000_000), /line 1, column 101: this is nested deeper than the limit of 100/],
  [`{"a": ${'['.repeat(100)}${']'.repeat(100)}}`, /nested deeper than the limit of 100/],
  [withNode({ id: 7 }), /node.id must be a string; put it in quotes/],
  [withNode({ metadata: nested(31) }), /node.metadata is nested deeper than the limit of 30/],
  [
    {
      ...withServer(),
      authorities: { a: { client_listener_resource_name_template: 'xdstp://b/%s' } },
    },
    /authorities\["a"].client_listener_resource_name_template must start with "xdstp:..a."/,
  ],
  [
    { ...withServer(), authorities: { a: { fallback_on_reachability_only: 'yes' } } },
    /must be true or false/,
  ],
  [
    { ...withServer(), authorities: { a: { xds_servers: [{}] } } },
    /authorities\["a"].xds_servers\[0].server_uri is required/,
  ],
];

t.test('a mistake is named by its file and its line or field, and fails calls so', async t => {
  const file = scratch(t);
  register();
  for (const [mistake, pattern] of MISTAKES) {
    const text = typeof mistake === 'string' ? mistake : JSON.stringify(mistake);
    const { code, message } = refusal(file('broken.json', text));
    t.equal(code, 'BOOTSTRAP_INVALID');
    t.match(message, pattern);
    t.match(message, 'broken.json');

    const caller = createCaller(t, 'xds:///orders', { channelOptions: { [TEXT_OPTION]: text } });
    const failure = await caller.failure();
    caller.close();
    t.match(failure, { code: grpc.status.UNAVAILABLE, details: pattern });
    t.notMatch(message + failure.details, SECRET);
  }
});

t.test('a path that is not a readable text file is refused without waiting', async t => {
  const file = scratch(t);
  t.match(refusal(file('absent.json')), {
    code: 'BOOTSTRAP_MISSING',
    stage: 'bootstrap',
    message: /absent.json.*does not exist/,
  });
  t.match(refusal(file('.')).message, /is a directory/);
  t.match(refusal(file('empty', '')).message, /is empty/);
  t.match(refusal(file('latin', Buffer.from('a: café', 'latin1'))).message, /save it as UTF-8/);
  fs.truncateSync(file('large', ''), 16 * 1024 * 1024 + 1);
  t.match(refusal(file('large')).message, /limit of 16 MiB/);
  t.match(refusal(file('long', `a: 1\n${'#\n'.repeat(300_000)}`)).message, /YAML tokens/);
  if (!posixOnly.skip) {
    execFileSync('mkfifo', [file('pipe')]);
    t.match(refusal(file('pipe')).message, /not a regular file/);
  }
});

t.test('brackets in strings and comments do not count as nesting', async t => {
  const id = `"${'['.repeat(200)}`;
  const text = JSON.stringify(withNode({ id }));
  const file = scratch(t);
  t.equal(read(file('plain.json', text)).node.id, id);
  t.equal(read(file('commented.json', `// ${'{'.repeat(200)}\n${text}`)).node.id, id);
});

t.test('an object that JSON could not hold is refused', async t => {
  const cycle = {};
  cycle.self = cycle;
  t.match(refusal(withNode({ metadata: cycle })).message, /nested deeper/);
  t.match(refusal(withNode({ metadata: { at: new Date() } })).message, /"at" that JSON cannot/);
});

t.test('calls say what is wrong with the environment, until it is put right', async t => {
  const file = scratch(t);
  setEnv(t, { GRPC_XDS_BOOTSTRAP: undefined, GRPC_XDS_BOOTSTRAP_CONFIG: undefined });
  register();
  const fails = async pattern => {
    const caller = createCaller(t, 'xds:///orders');
    const failure = await caller.failure();
    caller.close();
    t.match(failure, { code: grpc.status.UNAVAILABLE, details: pattern });
    t.notMatch(failure.details, SECRET);
  };
  await fails(/set GRPC_XDS_BOOTSTRAP to .* or GRPC_XDS_BOOTSTRAP_CONFIG/);
  process.env.GRPC_XDS_BOOTSTRAP_CONFIG = '{"xds_servers": []}';
  await fails(/GRPC_XDS_BOOTSTRAP_CONFIG.*xds_servers/);
  process.env.GRPC_XDS_BOOTSTRAP = `{"token": "${SECRET}"}`;
  await fails(/GRPC_XDS_BOOTSTRAP holds a bootstrap's text.*use GRPC_XDS_BOOTSTRAP_CONFIG/);
  process.env.GRPC_XDS_BOOTSTRAP = file('xds.json');
  await fails(/xds.json" \(from GRPC_XDS_BOOTSTRAP\) does not exist/);

  const controlPlane = await startControlPlane(t);
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  file('xds.json', JSON.stringify(controlPlane.bootstrap()));
  t.equal(await createCaller(t, 'xds:///orders').whoAnswers(), 'blue');
});

t.test('plain JSON with insecure credentials loads no other reader', async t => {
  const loaded = text => {
    const script = `new (require('xds-mesh').XdsClient)(); console.log(Object.keys(require.cache).join())`;
    return execFileSync(process.execPath, ['-e', script], {
      cwd: __dirname,
      env: { GRPC_XDS_BOOTSTRAP_CONFIG: text },
      encoding: 'utf8',
    });
  };
  const readers = /yaml-document|commented-json|tls-config|pem-files/;
  t.notMatch(loaded(JSON.stringify(withServer())), readers);
  t.match(loaded(YAML.stringify(withServer())), readers);
});

t.test('the bootstraps in the manual are accepted', async t => {
  const manual = fs.readFileSync(path.join(__dirname, '../../docs/bootstrap.md'), 'utf8');
  const examples = [...manual.matchAll(/```(?:json|yaml)\r?\n(.*?)```/gs)];
  const file = scratch(t);
  t.ok(examples.length > 0);
  for (const [, text] of examples) t.strictSame(read(file('example', text)).warnings, []);
});
