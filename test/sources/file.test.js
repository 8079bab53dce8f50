const { execFile, execFileSync } = require('node:child_process');
const fs = require('node:fs');
const path = require('node:path');
const { promisify } = require('node:util');
const t = require('tap');
const { ClusterType, XdsClient } = require('xds-mesh');
const { ManualClock, endpoints, withTtl } = require('xds-mesh/testing');
const YAML = require('yaml');
const { encodeJson } = require('../../dist/wire/json');
const { until } = require('../support/caller');
const { scratch } = require('../support/scratch');

const RESPONSE = 'envoy.service.discovery.v3.DiscoveryResponse';

const fixed = (name, port, fields) => ({
  '@type': ClusterType.typeUrl,
  name,
  type: 'STATIC',
  load_assignment: {
    endpoints: [
      {
        lb_endpoints: [
          { endpoint: { address: { socket_address: { address: '127.0.0.1', port_value: port } } } },
        ],
      },
    ],
  },
  ...fields,
});
const json = (...resources) => JSON.stringify({ version_info: 'same', resources });
const bootstrapFor = source => ({
  dynamic_resources: { cds_config: { path_config_source: source } },
});
const portOf = value => Number(/127\.0\.0\.1:(\d+)/.exec(JSON.stringify(value))?.[1]);

function moveIn(file, content) {
  fs.writeFileSync(`${file}.new`, content);
  fs.renameSync(`${file}.new`, file);
}

/** A client whose Clusters come from `file`, with a record of what a watch of `name` is told. */
function follow(t, file, { name = '*', directory, poll, clock } = {}) {
  const seen = { values: new Map(), updates: 0, errors: [], warnings: [] };
  const xds = new XdsClient({
    bootstrap: bootstrapFor({
      path: file,
      poll_interval: poll,
      watched_directory: directory && { path: directory },
    }),
    logger: { warn: line => seen.warnings.push(line) },
    clock,
  });
  t.teardown(() => xds.close());
  xds
    .watch(ClusterType, name)
    .on('update', value => seen.values.set(value.name, value) && seen.updates++)
    .on('remove', gone => seen.values.delete(gone))
    .on('error', error => seen.errors.push(error));
  const port = which => portOf(seen.values.get(which) ?? null);
  return Object.assign(seen, {
    xds,
    port,
    reaches: (which, wanted) => until(() => port(which) === wanted, `${which} on port ${wanted}`),
    warned: pattern => until(() => seen.warnings.some(line => pattern.test(line)), pattern),
  });
}

t.test('a file gives the same resource however it was saved', async t => {
  const file = scratch(t);
  const clean = fixed('a', 80, { lb_policy: 'LEAST_REQUEST', connect_timeout: '0.25s' });
  const yaml = YAML.stringify({ resources: [clean] });
  const reference = follow(t, file('clean.json', json(clean)));
  await reference.reaches('a', 80);
  const forms = {
    'bom-crlf.yaml': `\ufeff# Clusters\n${yaml}`.replaceAll('\n', '\r\n'),
    'commented.json': `// Clusters\n${json(clean).replace(/]}$/, ',]}')}`,
    'camel.json': json(clean).replace(/_([a-z])(?=\w*":)/g, (_, letter) => letter.toUpperCase()),
    'loose.yml': `version_info: 7\n${yaml}`
      .replace('STATIC', 'static')
      .replace('LEAST_REQUEST', 'Least_Request')
      .replace(': 80', ': "80"')
      .replace('0.25s', '{ nanos: 250000000 }'),
    'merged.yaml': `!ignore shared: &base { type: STATIC, name: b }\n${yaml.replace('type: STATIC', '<<: *base')}`,
    'single.json': JSON.stringify({ resources: clean }),
    'binary.pb': encodeJson(RESPONSE, { resources: [clean] }),
  };
  for (const [name, content] of Object.entries(forms)) {
    const client = follow(t, file(name, content));
    await until(() => client.updates + client.errors.length);
    t.same([client.values, client.warnings], [reference.values, []], name);
  }
});

t.test('a move updates what changed, and removes what is gone', async t => {
  const file = scratch(t)('cds.json', json(fixed('a', 1), fixed('b', 2), fixed('c', 3)));
  const client = follow(t, file);
  await client.reaches('c', 3);
  moveIn(file, json(fixed('a', 1), fixed('b', 4)));
  await until(() => !client.values.has('c'));
  t.same([client.port('a'), client.port('b'), client.updates], [1, 4, 4]);
  moveIn(file, json());
  await until(() => client.values.size === 0, 'an empty list at the same version to remove all');
});

t.test('each swap of a ConfigMap is followed, with or without watched_directory', async t => {
  const at = scratch(t);
  const swap = port => {
    fs.mkdirSync(at(`..${port}`));
    at(`..${port}/cds.json`, json(fixed('a', port)));
    fs.symlinkSync(`..${port}`, at('..data_tmp'));
    fs.renameSync(at('..data_tmp'), at('..data'));
    fs.rmSync(at(`..${port - 1}`), { recursive: true, force: true });
  };
  swap(1);
  fs.symlinkSync('..data/cds.json', at('cds.json'));
  const clients = [follow(t, at('cds.json')), follow(t, at('cds.json'), { directory: at('.') })];
  for (const port of [1, 2, 3]) {
    if (port > 1) swap(port);
    for (const client of clients) await client.reaches('a', port);
  }
  for (const client of clients) t.same([client.updates, client.warnings], [3, []]);
});

t.test('a bad file keeps the last good data, and says why', async t => {
  const at = scratch(t);
  const file = at('cds.yaml', json(fixed('a', 1)));
  const client = follow(t, file);
  await client.reaches('a', 1);
  const replace = make => () => {
    make(at('next'));
    fs.renameSync(at('next'), file);
  };
  const content = text => () => moveIn(file, text);
  const junk = Object.fromEntries(Array.from({ length: 1001 }, (_, i) => [`junk_${i}`, 1]));
  const faults = [
    [content(json(fixed('a', 2)).slice(0, -20)), /has an error at line 1/],
    [content(''), /is empty/],
    [content('version_info: "2"\nresources:\n'), /has no `resources` list/],
    [content('resuorces: []'), /did you mean resources\?/],
    [content(json(endpoints('a', []))), /has no resource of type ".*\.Cluster"/],
    [content(json(fixed('a', 2, { lb_polcy: 'RANDOM' }))), /Cluster "a".*did you mean lb_policy\?/],
    [content(json(fixed('a', 2, { '@type': `${ClusterType.typeUrl}s` }))), /@type is not a known/],
    [content(json(fixed('a', 2, junk))), /limit of 1000 unknown fields/],
    [content(json(fixed(7, 2))), /resources\[0].*put it in quotes/],
    [replace(next => fs.writeFileSync(next, '') ?? fs.truncateSync(next, 2 ** 28 + 1)), /256 MiB/],
    ...(process.platform === 'win32'
      ? []
      : [[replace(next => execFileSync('mkfifo', [next])), /is a pipe/]]),
    [() => fs.rmSync(file), /does not exist/],
    [() => fs.mkdirSync(file), /is a directory/],
  ];
  for (const [spoil, reason] of faults) {
    spoil();
    await client.warned(reason);
    t.same([client.port('a'), client.updates], [1, 1], String(reason));
  }
  t.match(client.errors.at(-1), { code: 'FILE_UNUSABLE', message: file });
  fs.rmdirSync(file);
  moveIn(file, json(fixed('a', 3)));
  await client.reaches('a', 3);
});

t.test('a file that is written in place takes effect if it is whole, and only then', async t => {
  const yaml = (...resources) => YAML.stringify({ resources });
  const binary = (...resources) =>
    Buffer.from(encodeJson(RESPONSE, { resources, type_url: ClusterType.typeUrl }));
  const [a, b, c] = [fixed('a', 1), fixed('b', 22), fixed('c', 3)];
  const [a5, b55] = [fixed('a', 5), fixed('b', 55)];
  const upTo = (text, end) => text.slice(0, text.lastIndexOf(end));
  const CUT = /written in place and may be cut short/;
  // Each has the ports of `a` and `b` that follow, or the warning with which both stay as they were.
  const cases = [
    ['JSON', '.json', json(a5), [5, NaN]],
    ['YAML that marks its end', '.yaml', `${yaml(a5)}...\r\n`, [5, NaN]],
    ['YAML with a new last value', '.yaml', yaml(a5, b55), [5, 55]],
    ['YAML without its first resource', '.yaml', yaml(b55), [NaN, 55]],
    ['YAML with another resource', '.yaml', yaml(a, b55, c), [1, 55]],
    ['binary', '.pb', binary(a5), [5, NaN]],
    ['half of the JSON', '.json', json(a5, b).slice(0, -2), /has an error/],
    ['YAML cut between resources', '.yaml', yaml(c, a5), CUT],
    ['YAML cut inside a resource', '.yaml', upTo(yaml(a5, b), '    load_assignment'), CUT],
    ['YAML cut inside a value', '.yaml', upTo(yaml(a5, b), '2'), CUT],
    ['binary cut between resources', '.pb', encodeJson(RESPONSE, { resources: [a5] }), CUT],
    ['nothing yet', '.yaml', '', /is empty/],
    ['a new file that is being filled', '.yaml', yaml(a5), CUT, fs.rmSync],
  ];
  const tryCase = async ([title, extension, content, outcome, first]) => {
    const write = { '.json': json, '.yaml': yaml, '.pb': binary }[extension];
    const file = scratch(t)(`cds${extension}`, write(a, b));
    const client = follow(t, file);
    const ports = () => [client.port('a'), client.port('b')];
    await client.reaches('b', 22);
    first?.(file);
    fs.writeFileSync(file, content);
    const isRefused = outcome instanceof RegExp;
    await (isRefused ? client.warned(outcome) : until(() => `${ports()}` === `${outcome}`, title));
    t.strictSame(ports(), isRefused ? [1, 22] : outcome, title);
    if (!isRefused) t.strictSame(client.warnings, [], title);
  };
  await Promise.all(cases.map(tryCase));
});

t.test('poll_interval finds a change that leaves no trace on the file', async t => {
  const at = scratch(t);
  fs.mkdirSync(at('elsewhere'));
  const target = at('elsewhere/cds.json');
  const write = port => {
    fs.writeFileSync(target, json(fixed('a', port)));
    fs.utimesSync(target, 1, 1);
  };
  write(1);
  fs.symlinkSync(target, at('cds.json'));
  const client = follow(t, at('cds.json'), { poll: '0.05s' });
  await client.reaches('a', 1);
  write(2);
  t.ok(await client.reaches('a', 2));
});

t.test('one faulty resource fails alone', async t => {
  const bad = fixed('bad', 1, { lb_policy: 'round_robbin' });
  const client = follow(t, scratch(t)('cds.json', json(bad, fixed('good', 2, { colour: 'red' }))));
  await client.reaches('good', 2);
  t.match(client.errors, [
    { code: 'RESOURCE_INVALID', message: /"bad".*did you mean ROUND_ROBIN/ },
  ]);
  await client.warned(/"good" has an unknown field, which is skipped: colour/);
});

t.test('a missing file or name is reported at once, and is picked up when it comes', async t => {
  const file = scratch(t)('later/cds.json');
  const client = follow(t, file, { name: 'a', clock: new ManualClock() });
  await until(() => client.errors.length === 1);
  t.match(client.errors[0], { code: 'FILE_UNUSABLE', message: /cds\.json" does not exist/ });
  fs.mkdirSync(path.dirname(file));
  moveIn(file, json(fixed('b', 1)));
  await until(() => client.errors.some(({ code }) => code === 'RESOURCE_NOT_FOUND'));
  moveIn(file, json(fixed('a', 2)));
  await client.reaches('a', 2);
});

t.test("a resource's TTL runs out, however often others are asked for", async t => {
  const clock = new ManualClock();
  const file = scratch(t)('cds.json', json(withTtl(fixed('a', 1), 1000), fixed('b', 2)));
  const client = follow(t, file, { name: 'a', clock });
  await client.reaches('a', 1);
  await clock.advance(600);
  await new Promise(resolve => client.xds.watch(ClusterType, 'b').on('update', resolve));
  await clock.advance(600);
  t.ok(await until(() => client.values.size === 0), 'it is gone after 1.2 s');
});

t.test('an empty binary file, and the text format, are refused', async t => {
  const file = scratch(t);
  await follow(t, file('cds.pb', '')).warned(/is empty/);
  await follow(t, file('cut.pb', Buffer.from([0x12, 9, 1]))).warned(/not a binary/);
  await follow(t, file('cds.pb_text', 'resources {}')).warned(/text format/);
  t.pass('each is named');
});

t.test('watching a file does not keep the process alive', async t => {
  const bootstrap = bootstrapFor({ path: scratch(t)('cds.json', json(fixed('a', 1))) });
  const script = `
    const { XdsClient, ClusterType } = require('xds-mesh');
    const xds = new XdsClient({ bootstrap: ${JSON.stringify(bootstrap)} });
    const watch = xds.watch(ClusterType, 'a').on('update', ({ name }) => {
      console.log(name);
      watch.close();
    });`;
  const options = { cwd: __dirname, timeout: 15_000 };
  t.equal((await promisify(execFile)(process.execPath, ['-e', script], options)).stdout, 'a\n');
});
