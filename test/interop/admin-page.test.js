'use strict';

const { spawn } = require('node:child_process');
const { once } = require('node:events');
const fs = require('node:fs');
const path = require('node:path');
const express = require('express');
const { chromium } = require('playwright-core');
const t = require('tap');
const { createAdminHandler } = require('xds-mesh/admin');
const { cluster, endpoints, listener, routes, service, withTtl } = require('xds-mesh/testing');
const { manyClusters, serve } = require('../support/admin');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');

const NO_BACKGROUND_REQUESTS = [
  '--disable-gpu',
  '--disable-quic',
  '--no-first-run',
  '--disable-background-networking',
  '--disable-component-update',
  '--disable-sync',
];

function findChromium() {
  const name = process.env.CHROMIUM || 'chromium';
  const candidates = process.env.PATH.split(path.delimiter).map(each => path.resolve(each, name));
  const found = candidates.find(fs.existsSync);
  if (!found) throw new Error('Put chromium on the PATH, or set CHROMIUM to its executable.');
  return found;
}

let browser;
t.before(async () => {
  browser = await chromium.launch({ executablePath: findChromium(), args: NO_BACKGROUND_REQUESTS });
});
t.teardown(() => browser?.close());

async function open(t, url) {
  const page = await browser.newPage({ viewport: { width: 1360, height: 700 } });
  t.teardown(() => page.close());
  page.setDefaultTimeout(90_000);
  const errors = [];
  const requests = [];
  page.on('pageerror', error => errors.push(error.message));
  page.on('console', message => errors.push(message.text()));
  page.on('request', request => requests.push(request.url()));
  await page.goto(url);
  const card = (kind, hasText) => page.locator(`.card.${kind}`, { hasText });
  const shows = (selector, hasText) => page.locator(selector, { hasText }).first().waitFor();
  return { page, errors, requests, card, shows };
}

/** The page is mounted under a prefix, and opened without the final slash. */
async function start(t, target, ...resources) {
  const mesh = await startMesh(t);
  await mesh.controlPlane.push(...resources);
  await mesh.xds.ready(target);
  const handler = createAdminHandler({ client: mesh.xds, targets: [target] });
  const server = await serve(t, express().use('/ops/mesh', handler));
  const url = `${server.url}/ops/mesh`;
  return { ...mesh, server, url, ...(await open(t, url)) };
}

t.test('the page draws the graph, with configured and observed shares', async t => {
  const [blue, green] = [await startBackend(t, 'blue'), await startBackend(t, 'green')];
  const { page, url, client, card, shows, errors, requests } = await start(
    t,
    'orders',
    [listener('orders'), routes('orders', { blue: 75, green: 25 })],
    [cluster('blue'), endpoints('blue', [blue]), cluster('green'), endpoints('green', [green])],
  );
  await shows('.problems', 'No problems');
  t.same(await page.locator('.card .title').allTextContents(), [
    'orders',
    'any path',
    'blue',
    blue.address,
    'green',
    green.address,
  ]);
  t.equal(await page.locator('#edges path').count(), 5);
  t.match(await card('cluster', 'blue').textContent(), '75% set');

  const counts = await client.tally('orders', 20);
  await shows('.card.cluster', `75% set${5 * counts.blue}% seen`);
  t.equal(await page.getByRole('link').getAttribute('href'), `${url}/config_dump`);
  t.same(
    requests.filter(each => each !== url && !each.startsWith(`${url}?view`)),
    [],
  );
  t.same(errors, [], 'nothing fails, or breaks the content security policy');
});

t.test('it shows a TTL running down, a rejected update, and each kind of outage', async t => {
  const address = '127.0.0.1:1';
  const { page, controlPlane, server, card, shows } = await start(
    t,
    'orders',
    [listener('orders'), withTtl(routes('orders'), 600_000)],
    [cluster('orders'), endpoints('orders', [address])],
  );
  await shows('.card.route', /TTL 9 min/);
  const first = await page.locator('.ttl').textContent();
  await page.locator('.ttl', { hasNotText: first }).waitFor();

  await controlPlane.push(endpoints('orders', [address, address]));
  await shows('.problems li', /update rejected.*repeats the address.*still in use/);
  await card('cluster', 'update rejected').click();
  await shows('aside', /NACKED.*Rejected version/);

  await controlPlane.stop();
  await shows('.problems li', /unreachable.*Control plane/);
  t.equal(await page.getByRole('status').textContent(), '✓Ready');

  server.stop();
  t.match(await page.getByRole('alert').textContent(), 'not answering');
  t.equal(await page.locator('.card').count(), 4, 'the last state stays');
  t.equal(await page.getByRole('status').textContent(), '', 'but is not called ready');
  await server.restart();
  await page.getByRole('alert').waitFor({ state: 'detached' });
});

t.test('names stay text', async t => {
  const name = '</script><script>document.title="run"</script><img src=x>\x1b[31m\u202e';
  const shown = '</script><script>document.title="run"</script><img src=x>\\u001b[31m\\u202e';
  const { page, controlPlane, card, shows, errors } = await start(
    t,
    name,
    service(name, ['127.0.0.1:1']),
  );
  await controlPlane.push(endpoints(name, ['127.0.0.1:1', '127.0.0.1:1']));
  await page.locator('.problems button').click();
  t.equal(await page.getByRole('searchbox').inputValue(), `"${shown}"`);
  await card('cluster').click();
  await shows('aside dd', shown);
  t.equal(await card('cluster').locator('.title').textContent(), shown);
  t.equal(await page.locator('body script, img').count(), 0);
  t.notMatch(await page.locator('body').textContent(), '\u202e');
  t.same(errors, []);
});

t.test(
  'the keyboard reaches every card, and a refresh keeps focus, selection and scroll',
  async t => {
    const { page, controlPlane, card, shows } = await start(t, 'big', manyClusters(20));
    const focused = () => page.locator(':focus .title').textContent();
    await card('listener').focus();
    for (const key of ['Right', 'Right', ...Array(12).fill('Down'), 'Right', 'Left']) {
      await page.keyboard.press(`Arrow${key}`);
    }
    t.equal(await focused(), 'c12');
    await page.keyboard.press('Enter');
    await shows('aside dd', 'round_robin');
    const top = async () => (await page.locator(':focus').boundingBox()).y;
    const before = await top();
    await page.locator('aside h3').selectText();
    await card('cluster', 'c12').focus();

    await controlPlane.push(endpoints('c19', [{ address: '127.0.0.1:1', health: 'UNHEALTHY' }]));
    await shows('.problems', '1 problem');
    t.equal(await focused(), 'c12');
    t.equal(await page.evaluate('String(getSelection())'), 'c12');
    t.ok(
      Math.abs((await top()) - before) < 2,
      'the card stays put, though the problems above it grew',
    );
    await page.reload();
    await shows('aside h3', 'c12');
    await page.keyboard.press('Escape');
    t.equal(await page.locator('aside').count(), 0);
  },
);

t.test('10,000 clusters can be searched and paged, in a small DOM and small answers', async t => {
  const { page, controlPlane, card, shows } = await start(t, 'big', manyClusters(10_000));
  await shows('.paths', '10,000 paths · page 1 of 400');
  t.ok((await page.locator('*').count()) < 2000);
  t.ok((await (await page.waitForResponse(/\?view/)).body()).length < 30_000);
  await page.getByRole('button', { name: 'Next' }).click();
  await shows('.card.cluster', 'c25');

  await page.keyboard.press('/');
  await page.keyboard.type('127.0.0.1:29876');
  await shows('.paths', /^1 path$/);
  t.equal(await card('cluster').locator('.title').textContent(), 'c9876');

  await controlPlane.push(endpoints('c9999', [{ address: '127.0.0.1:1', health: 'UNHEALTHY' }]));
  await page.getByRole('searchbox').fill('');
  await shows('.card.cluster.bad', 'c9999');
  t.match(await card('cluster').first().textContent(), 'c9999', 'a problem comes first');
});

t.test(
  'demo --ui serves live traffic on loopback, ejects an endpoint, and stops when asked',
  async t => {
    const main = path.join(__dirname, '../../dist/cli/main.js');
    const demo = spawn(process.execPath, [main, 'demo', '--ui'], {
      stdio: ['ignore', 'pipe', 'inherit'],
    });
    t.teardown(() => demo.kill('SIGKILL'));
    let output = '';
    demo.stdout.on('data', chunk => (output += chunk));
    const [url] = await until(() => /http:\/\/127\.0\.0\.1:\d+\//.exec(output));
    const { shows } = await open(t, url);
    await shows('.card.cluster', /orders-v2.*\d+% seen/);
    await shows('.card.endpoint', 'ejected');
    demo.kill('SIGINT');
    t.same(await once(demo, 'exit'), [0, null]);
  },
);
