const { execFile } = require('node:child_process');
const path = require('node:path');
const t = require('tap');
const { bin, version } = require('xds-mesh/package.json');

const command = path.join(__dirname, '../..', bin['xds-mesh']);

function run(args, nodeArgs = []) {
  const options = { env: { ...process.env, NODE_OPTIONS: '' }, timeout: 75_000 };
  return new Promise(resolve => {
    execFile(process.execPath, [...nodeArgs, command, ...args], options, (error, stdout, stderr) =>
      resolve({ code: error ? (error.signal ?? error.code) : 0, stdout, stderr }),
    );
  });
}

/** The counts on the first row with this label. */
function row(stdout, label) {
  const figures = new RegExp(`^ +${label} +(.* failed \\d+)$`, 'm').exec(stdout)[1];
  return Object.fromEntries(
    [...figures.matchAll(/(v\d|served|denied|closed|failed) +(\d+)/g)].map(([, name, count]) => [
      name,
      Number(count),
    ]),
  );
}

// The demo runs in real time and mostly waits, so its runs overlap.
const demos = { 'State of the World': run(['demo']), Delta: run(['demo', '--delta']) };
const spoilt = run(['demo'], ['--require', path.join(__dirname, 'fail-one-call.js')]);

t.test('--help shows an example, and --version the version', async t => {
  const help = await run(['--help']);
  t.equal(help.code, 0);
  t.match(help.stdout, '$ xds-mesh demo');
  t.same(await run(['--version']), { code: 0, stdout: `${version}\n`, stderr: '' });
});

t.test('wrong usage exits with 2, and says why on stderr', async t => {
  for (const [args, reason] of [
    [[], 'Usage: xds-mesh'],
    [['dmeo'], 'Did you mean demo?'],
    [['demo', '--fast'], "unknown option '--fast'"],
    [['demo', 'now'], 'too many arguments'],
    [['\x1b[2J'], "unknown command '\\u001b[2J'"],
  ]) {
    const { code, stdout, stderr } = await run(args);
    t.same([code, stdout], [2, '']);
    t.match(stderr, reason);
  }
});

for (const [variant, demo] of Object.entries(demos)) {
  t.test(
    `the demo shows an unchanged application, a canary, an outage and a TTL over ${variant}`,
    async t => {
      const { code, stdout, stderr } = await demo;
      t.same([code, stderr], [0, '']);
      t.match(stdout.replaceAll('\n', ' '), variant);
      t.match(stdout, /^[\n -~]+$/, 'piped output is plain text');

      const served = (label, text = stdout) =>
        Object.keys(row(text, label)).filter(key => row(text, label)[key]);
      t.match(stdout, '$ node -r xds-mesh/auto app.mjs');
      const imports = [...stdout.matchAll(/^ +import .*'(.*)';$/gm)].map(([, name]) => name);
      t.same(
        imports.filter(name => !name.startsWith('node:')),
        ['@grpc/grpc-js'],
      );
      for (const protocol of ['HTTP', 'gRPC']) {
        t.same(served(`web, ${protocol}`), ['served']);
        t.same(served(`ads, ${protocol}`), ['denied']);
      }
      t.same(served('plaintext'), ['closed']);
      const [before, after] = stdout.split('moves all three to v2');
      for (const client of ['fetch', 'http.request', 'grpc-js', 'net.connect']) {
        t.same([served(client, before), served(client, after)], [['v1'], ['v2']], client);
      }

      t.same(served('100/0'), ['v1']);
      t.same(served('90/10'), ['v1', 'v2']);
      t.ok(row(stdout, '90/10').v1 > row(stdout, '90/10').v2);
      for (const label of ['0/100', 'stopped', 'restarted']) t.same(served(label), ['v2'], label);
      t.same(served('renewed'), ['v3']);
      t.same(served('lapsed'), ['failed']);
      t.match(stdout, /\d+ calls to xds:\/\/\/orders from start to finish, 0 failed/);
    },
  );
}

t.test('the demo exits with 1 if a single call that should succeed fails', async t => {
  const { code, stdout, stderr } = await spoilt;
  t.equal(code, 1);
  t.match(stdout, 'from start to finish, 1 failed');
  t.match(stderr, /a call to xds:\/\/\/orders failed: .*spoilt by the test/);
});
