const { spawnSync } = require('node:child_process');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { run, serving, start } = require('./command');

t.jobs = 2;

const hasScript = /util-linux/.test(spawnSync('script', ['--version']).stdout);
const onTerminal = { skip: !hasScript && "needs util-linux's script" };
const orders = service('orders', ['127.0.0.1:1']);
const GREEN_READY = '\x1b[32mready\x1b[39m';

t.test('every command has help with an example of itself', async t => {
  const { stdout } = await run(t, ['--help']);
  const commands = [...stdout.matchAll(/^ {2}(\w+) \[options\]/gm)].map(([, name]) => name);
  t.same(commands, ['explain', 'dump', 'watch', 'serve', 'validate', 'demo']);
  for (const name of commands)
    t.match(await run(t, [name, '--help']), { code: 0, stdout: `$ xds-mesh ${name} ` });
});

t.test('a bad argument exits with 2', async t => {
  for (const [args, reason] of [
    [['watch'], "missing required argument 'target'"],
    [['dump', '--timeout', 'soon'], 'such as 5s'],
    [['dump', '--timeout', '0'], 'above zero'],
    [['dump', '--from', 'http://', '--bootstrap', 'b.json'], 'cannot be used with'],
    [['serve', 'mesh.yaml', '--port', '65536'], 'up to 65535'],
    [['explain', 'orders', '--header', 'x-canary'], 'name:value'],
    [['explain', ''], 'Give a name'],
    [['explain', 'orders', '--path', 'items'], '--path must start with a slash'],
    [['explain', 'orders', '--method', 'GET /'], '--method must be an HTTP method'],
    [['explain', 'http://orders:port/'], 'not a valid URL'],
    [['demo', '--port', '0'], 'needs --ui'],
  ]) {
    t.match(await run(t, args), { code: 2, stdout: /^$/, stderr: reason });
  }
});

t.test('a usage error does not repeat a password or a token', async t => {
  for (const [args, reason] of [
    [['explain', 'orders', '--heade=authorization:Bearer hunter2'], "unknown option '--heade'"],
    [['explain', 'orders', '-Hauthorization:hunter2'], "unknown option '-H'"],
    [['explain', 'grpc://me:hunter2@orders'], 'cannot hold a password'],
    [['dump', 'xds://me:hunter2@mesh/orders'], 'cannot hold a password'],
  ]) {
    const result = await run(t, args);
    t.match(result, { code: 2, stdout: /^$/, stderr: reason });
    t.notMatch(result.stderr, 'hunter2');
  }
});

t.test('a terminal gets a waiting indicator, which is erased, and colour', onTerminal, async t => {
  const { controlPlane, at } = await serving(t, []);
  const dump = start(t, ['dump', 'orders', ...at], { pty: true });
  await dump.sees(/Waiting for the control plane/);
  await controlPlane.push(orders);
  const { code, stdout } = await dump.ended;
  t.equal(code, 0);
  t.match(stdout, 'control plane\r\x1b[KNode');
  t.match(stdout, GREEN_READY);
});

t.test('NO_COLOR, a dumb terminal and --json get no colour', onTerminal, async t => {
  const { at } = await serving(t, orders);
  for (const [args, env] of [
    [[], { NO_COLOR: '1' }],
    [[], { TERM: 'dumb' }],
    [['--json'], {}],
  ]) {
    const { stdout } = await run(t, ['dump', 'orders', ...args, ...at], { pty: true, env });
    t.match(stdout, 'ready');
    t.notMatch(stdout, /\[\d+m/);
  }
});

t.test('Ctrl-C on a terminal ends a watch with 0', onTerminal, async t => {
  const { at } = await serving(t, orders);
  const watch = start(t, ['watch', 'orders', ...at], { pty: true });
  await watch.sees(/: ready/);
  watch.child.stdin.write('\x03');
  t.equal((await watch.ended).code, 0);
});
