'use strict';

// What else is in the process: its globals, its own `fetch`, and the egress proxy that it uses.
const { execFile } = require('node:child_process');
const { once } = require('node:events');
const { promisify } = require('node:util');
const t = require('tap');
const undici = require('undici');
const { WebSocketServer } = require('ws');
const { MeshDispatcher } = require('xds-mesh/http');
const { exports: entries } = require('xds-mesh/package.json');
const { service } = require('xds-mesh/testing');
const { startHttpBackend, startHttpMesh } = require('../support/http');

/** Runs a function in a new process, and gives what it returned. */
async function inProcess(program, ...args) {
  const source = `Promise.resolve((${program})(...${JSON.stringify(args)}))
    .then(result => console.log(JSON.stringify(result)))`;
  const options = { cwd: __dirname, env: { ...process.env, NODE_OPTIONS: '' } };
  return JSON.parse((await promisify(execFile)(process.execPath, ['-e', source], options)).stdout);
}

t.test('importing any entry leaves the globals as they were', async t => {
  const names = Object.keys(entries).filter(entry => !/json|register|auto/.test(entry));
  const changed = await inProcess(names => {
    // The peer's own doings are not ours.
    require('@grpc/grpc-js');
    const http = require('node:http');
    const places = { globalThis, Reflect, Error, Symbol, http, env: process.env };
    const look = () =>
      new Map([
        ...Object.entries(places).flatMap(([place, object]) =>
          Reflect.ownKeys(object).map(key => {
            // Node turns the getter of a global that it loads lazily into a value.
            const { value, get } = Object.getOwnPropertyDescriptor(object, key);
            return [`${place}.${String(key)}`, get ? 'lazy' : value];
          }),
        ),
        ...process.eventNames().map(name => [`on ${String(name)}`, process.listenerCount(name)]),
      ]);
    // On Node 26, the first look loads some of those globals.
    look();
    const before = look();
    for (const name of names) require(`xds-mesh${name.slice(1)}`);
    new (require('xds-mesh/http').MeshDispatcher)();
    new (require('xds-mesh/http').MeshAgent)();
    return [...look()]
      .filter(([key, value]) => before.get(key) !== 'lazy' && !Object.is(before.get(key), value))
      .map(([key]) => key);
  }, names);
  t.strictSame(changed, []);
});

t.test("Node's fetch keeps its own dispatcher, in a process that also uses the mesh", async t => {
  const { controlPlane } = await startHttpMesh(t);
  const backend = await startHttpBackend(t);
  await controlPlane.push(service('orders', [backend]));
  const answers = await inProcess(
    async (bootstrap, outside) => {
      const client = new (require('xds-mesh').XdsClient)({ bootstrap });
      const dispatcher = new (require('xds-mesh/http').MeshDispatcher)({
        client,
        hosts: ['orders'],
      });
      const init = { method: 'POST', body: 'hello', headers: { 'content-length': '5' } };
      const ask = async (url, more) => (await (await fetch(url, { ...init, ...more })).json()).body;
      const first = await dispatcher.request({ origin: outside, path: '/', ...init });
      return [
        (await first.body.json()).body,
        await ask('http://orders', { dispatcher }),
        await ask(outside, { dispatcher }),
        await ask(outside),
      ];
    },
    controlPlane.bootstrap(),
    `http://${backend.address}`,
  );
  t.strictSame(answers, Array(4).fill('hello'));
});

t.test('requests that are not for the mesh still go by the egress proxy', async t => {
  const { controlPlane, xds: client } = await startHttpMesh(t);
  const [blue, outside, proxy] = await Promise.all(
    ['blue', 'outside', 'proxy'].map(name => startHttpBackend(t, name)),
  );
  await controlPlane.push(service('orders', [blue]));
  const original = undici.getGlobalDispatcher();
  t.teardown(() => undici.setGlobalDispatcher(original));
  const egress = new undici.ProxyAgent({ uri: `http://${proxy.address}`, proxyTunnel: false });
  t.teardown(() => egress.close());
  const make = () => {
    const dispatcher = new MeshDispatcher({ client, hosts: ['orders'] });
    t.teardown(() => dispatcher.destroy());
    return dispatcher;
  };
  const whoAnswers = async (host, init) =>
    (await (await fetch(`http://${host}`, init)).json()).backend;
  const check = async (label, init) => {
    const answers = [await whoAnswers('orders', init), await whoAnswers(outside.address, init)];
    t.strictSame(answers, ['blue', 'proxy'], label);
  };

  const early = make();
  undici.setGlobalDispatcher(egress);
  await check('given to fetch, and made before the proxy was set', { dispatcher: early });

  const dispatcher = make();
  let intercepted = 0;
  const count = next => (options, handler) => (intercepted++, next(options, handler));
  const globals = {
    itself: dispatcher,
    composed: dispatcher.compose(count),
    wrapped: new undici.RetryAgent(dispatcher),
  };
  for (const [form, global] of Object.entries(globals)) {
    undici.setGlobalDispatcher(global);
    await check(`as the global dispatcher: ${form}`);
  }
  t.equal(intercepted, 2, 'an interceptor sees each request once');

  undici.setGlobalDispatcher(dispatcher);
  undici.setGlobalDispatcher(make());
  await dispatcher.close();
  await check('in place of one that has closed');
  t.equal(outside.requests.length, 0);
});

t.test("a WebSocket keeps the fallback's limit on messages", async t => {
  const fallback = new undici.Agent({ webSocket: { maxPayloadSize: 4 } });
  const { controlPlane, dispatcher } = await startHttpMesh(t, { dispatcher: { fallback } });
  const backend = await startHttpBackend(t);
  new WebSocketServer({ server: backend.server }).on('connection', peer => peer.send('too long'));
  const connectionManager = { upgrade_configs: [{ upgrade_type: 'websocket' }] };
  await controlPlane.push(service('orders', [backend], { listener: { connectionManager } }));
  const socket = new undici.WebSocket('ws://orders', { dispatcher });
  await once(socket, 'open');
  const [{ type }] = await Promise.race([once(socket, 'message'), once(socket, 'close')]).catch(
    error => [error],
  );
  t.not(type, 'message');
});

t.test('where fetch ignores a dispatcher, making one throws', async t => {
  for (const runtime of ['Bun', 'Deno']) {
    process.versions[runtime.toLowerCase()] = '1.0.0';
    t.throws(() => new MeshDispatcher(), new RegExp(`${runtime}'s .fetch. ignores a dispatcher`));
    delete process.versions[runtime.toLowerCase()];
  }
});
