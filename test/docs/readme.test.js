'use strict';

const t = require('tap');
const { start } = require('../cli/command');
const { until } = require('../support/caller');
const { freePort, launch } = require('../support/pod');
const { scratch } = require('../support/scratch');
const { blocksIn, read } = require('./manual');

const inReadme = language => blocksIn(language).filter(({ page }) => page === 'README.md');

t.test("the README's first steps give its output, and follow an edit of the mesh", async t => {
  const [[app, ...others], [output]] = [inReadme('js'), inReadme('text')];
  t.same(others, []);
  const port = await freePort();
  const write = scratch(t);
  const [, file] = /xds-mesh serve node_modules\/xds-mesh\/(\S+)/.exec(read('README.md'));
  const mesh = read(file).replaceAll('8080', port);

  const serve = start(t, ['serve', write('mesh.yaml', mesh), '--port', '0']);
  const [, name, value] = await serve.sees(/export (\w+)='(.*)'\n/);
  const program = write('app.mjs', app.text.replace('8080', port));
  const run = launch(t, [process.execPath, '-r', 'xds-mesh/auto', program], {
    env: { [name]: value },
  });
  let stdout = '';
  run.child.stdout.on('data', text => (stdout += text));
  await until(() => stdout.split('\n').length > 2 && run.stderr, 'both answers and the log');
  const [logged] = /^xds-mesh: .*\n/m.exec(output.text);
  t.same([stdout, run.stderr], [output.text.replace(logged, ''), logged]);

  write('mesh.yaml', mesh.replace('prefix: /admin', 'prefix: /private'));
  const status = async path => (await fetch(`http://127.0.0.1:${port}${path}`)).status;
  await until(async () => (await status('/admin')) === 200, 'the new rule');
  t.equal(await status('/private'), 403);
});
