'use strict';

const { once } = require('node:events');
const http = require('node:http');
const net = require('node:net');
const tls = require('node:tls');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { request } = require('undici');
const { MeshDispatcher } = require('xds-mesh/http');
const { LinkerdClient, register, serve } = require('xds-mesh/linkerd');
const { ManualClock } = require('xds-mesh/testing');
const { createCaller, until } = require('../support/caller');
const L = require('../support/linkerd');

const ORDERS = 'orders.shop.svc.cluster.local:8080';
const WEB = L.identityOf('web');
const WITH_HEADERS = { extract: { http: { headers: {} } } };

async function start(t, { variables, clock } = {}) {
  const linkerd = await L.startLinkerd(t, { tls: false });
  const backend = await linkerd.startBackend('blue');
  linkerd.setEndpoints(ORDERS, [{ ...backend.endpoint, metricLabels: { pod: 'blue-1' } }]);
  const env = linkerd.env({
    TAP_SVC_NAME: L.TAP_IDENTITY,
    CONTROL_LISTEN_ADDR: '127.0.0.1:0',
    ...variables,
  });
  const warnings = [];
  const logger = { warn: text => warnings.push(text) };
  const client = new LinkerdClient({ env, clock, logger });
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => Promise.all([dispatcher.destroy(), client.close()]));
  const get = async (path, options) => {
    const { body } = await request(`http://${ORDERS}${path}`, { dispatcher, ...options });
    return body.text();
  };
  await get('/');
  const state = () => client.dump().linkerd.tap;
  const port = Number(state()?.address?.split(':')[1]);
  const tap = async (query, dial) => {
    const opened = await linkerd.tap({ port, identity: WEB, ...dial }, query);
    await opened.accepted;
    return opened;
  };
  return { linkerd, backend, client, get, tap, state, port, warnings };
}

const inits = ({ events }) => events.flatMap(({ http }) => http.requestInit ?? []);
const shown = ({ headers }) =>
  Object.fromEntries(headers.map(({ name, value }) => [name, `${value}`]));

t.test('a gRPC call gives three events, and the tap ends at its limit', async t => {
  const { client, backend, tap, state } = await start(t);
  register({ client });
  const caller = createCaller(t, `linkerd:///${ORDERS}`);
  const tapped = await tap({ limit: 2 });
  await caller.whoAnswers({ path: '/shop.Orders/Get', metadata: { 'x-tenant': 'a' } });
  backend.handler = (_, response) =>
    response.stream.respond(
      { ':status': 200, 'content-type': 'application/grpc', 'grpc-status': 5 },
      { endStream: true },
    );
  await caller.failure();
  await caller.failure();
  t.match(await tapped.ended, { code: 0 });

  t.equal(tapped.events.length, 6);
  const [init, response, end, , bare, failed] = tapped.events.map(({ http }) => http);
  t.match(tapped.events[0], {
    proxyDirection: 'OUTBOUND',
    destination: { ip: L.ip('127.0.0.1'), port: backend.port },
    destinationMeta: { labels: { pod: 'blue-1', tls: 'true', server_id: backend.identity } },
  });
  t.match(init.requestInit, {
    method: { registered: 'POST' },
    authority: ORDERS,
    path: '/shop.Orders/Get',
  });
  t.notOk(init.requestInit.headers, 'headers were not asked for');
  t.equal(response.responseInit.httpStatus, 200);
  t.match(end.responseEnd, { responseBytes: '9', eos: { grpcStatusCode: 0 } });
  t.same(end.responseEnd.id, init.requestInit.id);
  t.equal(bare.responseInit.httpStatus, 200);
  t.match(failed.responseEnd, { id: { stream: '1' }, eos: { grpcStatusCode: 5 } });
  await until(() => state().taps === 0);
});

t.test('headers are shown when asked for, without credentials', async t => {
  const { client, backend, get, tap } = await start(t);
  const tapped = await tap({ limit: 2, ...WITH_HEADERS });
  const secrets = ['authorization', 'cookie', 'x-api-key', 'x-amz-security-token'];
  const headers = Object.fromEntries(secrets.map(name => [name, 'hunter2']));
  headers['x-caller'] = 'Bearer hunter2';
  headers['x-user'] = 'eyJhbGciOiJub25lIn0.hunter2.';
  headers['x-next'] = 'https://me:hunter2@shop/?code=hunter2';
  register({ client });
  await createCaller(t, `linkerd:///${ORDERS}`).whoAnswers({
    metadata: { ...headers, 'x-tenant': 'a' },
  });
  backend.handler = (_, response) => {
    const location = 'https://me:hunter2@shop/next?code=hunter2';
    response.writeHead(201, { 'Set-Cookie': 'hunter2', location }).end('made');
  };
  await get('/orders?token=hunter2', { method: 'PUT', headers: { ...headers, 'X-Tenant': 'a' } });
  await tapped.ended;

  for (const init of inits(tapped)) {
    t.match(shown(init.headers), { 'x-tenant': 'a', authorization: '[redacted]' });
    t.notMatch(JSON.stringify(shown(init.headers)), 'hunter2');
  }
  const [init, response, end] = tapped.events.slice(3).map(({ http }) => http);
  t.equal(init.requestInit.path, '/orders');
  t.equal(response.responseInit.httpStatus, 201);
  t.match(shown(response.responseInit.headers), {
    'set-cookie': '[redacted]',
    location: /^https:..shop.next$/,
  });
  t.equal(end.responseEnd.responseBytes, '4');
  t.same(end.responseEnd.eos, {});
  t.equal(backend.lastCall.headers.authorization, 'hunter2', 'the request itself is untouched');
});

t.test('a request that is given up ends with a reset and no response', async t => {
  const { client, backend, get, tap } = await start(t);
  const tapped = await tap({ limit: 2 });
  backend.handler = () => {};
  register({ client });
  const call = createCaller(t, `linkerd:///${ORDERS}`).call();
  const aborter = new AbortController();
  const fetching = t.rejects(get('/', { signal: aborter.signal }));
  await until(() => backend.calls.length === 3);
  call.cancel();
  aborter.abort();
  await Promise.all([fetching, tapped.ended]);
  const rest = tapped.events.slice(2).map(({ http }) => http.responseEnd?.eos);
  t.same(rest, [{ resetErrorCode: 8 }, { resetErrorCode: 8 }]);
});

t.test('requests that come in are tapped, with their caller, denied ones too', async t => {
  const { linkerd, client, get, tap } = await start(t);
  const rpc = new grpc.Server();
  const asIs = bytes => bytes;
  rpc.register('/a.B/C', (_, done) => done(null, Buffer.from('hello')), asIs, asIs, 'unary');
  const web = http.createServer((_, response) => response.end('hello'));
  const allowed = L.server({ authorizations: [L.authz({ identities: [WEB] })] });
  const ports = [];
  for (const server of [rpc, web]) {
    const served = await serve(client, server, {
      host: '127.0.0.1',
      port: 0,
      allowLoopback: false,
    });
    linkerd.inbound.set(served.port, allowed);
    await served.ready();
    ports.push(served.port);
  }
  const match = { source: { netmask: { ip: L.ip('127.0.0.0'), mask: 8 } } };
  const tapped = await tap({ limit: 3, match, ...WITH_HEADERS });
  await get('/outbound');
  const self = 'web.shop.svc.cluster.local:80';
  linkerd.setEndpoints(self, [{ port: ports[0], identity: WEB }]);
  register({ client });
  const metadata = { authorization: 'hunter2' };
  await createCaller(t, `linkerd:///${self}`).whoAnswers({ path: '/a.B/C', metadata });
  await until(() => tapped.events.length === 3);
  for (const as of [WEB, L.identityOf('stranger')]) {
    const connection = await linkerd.dial({ port: ports[1], identity: WEB, as });
    const sent = http.get({ path: '/page?key=hunter2', createConnection: () => connection });
    const [response] = await once(sent, 'response');
    await once(response.resume(), 'end');
    connection.destroy();
  }
  t.match(await tapped.ended, { code: 0 });

  t.match(tapped.events[0], {
    proxyDirection: 'INBOUND',
    source: { ip: L.ip('127.0.0.1') },
    sourceMeta: { labels: { tls: 'true', client_id: WEB } },
    destination: { port: ports[0] },
  });
  const all = kind => tapped.events.flatMap(event => event.http[kind] ?? []);
  t.same(
    all('requestInit').map(({ path }) => path),
    ['/a.B/C', '/page', '/page'],
  );
  t.equal(shown(all('requestInit')[0].headers).authorization, '[redacted]');
  t.same(
    all('responseInit').map(({ httpStatus }) => httpStatus),
    [200, 200, 403],
  );
  t.match(all('responseEnd'), [
    { responseBytes: '10', eos: { grpcStatusCode: 0 } },
    { responseBytes: '5' },
    {},
  ]);
});

t.test('each kind of match selects its requests', async t => {
  const { linkerd, backend, get, tap } = await start(t);
  const route = { condition: { path: { regex: '/a' } }, metricsLabels: { route: 'first' } };
  linkerd.profiles.set(ORDERS, L.profile({ routes: [route] }));
  const labelled = await tap({ limit: 1, match: { routeLabel: { key: 'route', value: 'first' } } });
  await until(() => get('/a').then(() => labelled.events.length));

  const path = match => ({ http: { path: match } });
  const netmask = (address, mask) => ({ destination: { netmask: { ip: L.ip(address), mask } } });
  const post = { http: { method: { registered: 'POST' } } };
  const all = ['/a', '/ab', '/b'];
  const cases = [
    [path({ exact: '/a' }), ['/a']],
    [path({ prefix: '/a' }), ['/a', '/ab']],
    [post, ['/ab']],
    [{ http: { method: { registered: 'GET' } } }, ['/a']],
    [{ http: { method: { unregistered: 'PURGE' } } }, ['/b']],
    [{ http: { scheme: { registered: 'HTTP' } } }, all],
    [{ http: { scheme: { registered: 'HTTPS' } } }, []],
    [{ http: { authority: { prefix: 'orders.' } } }, all],
    [{ http: { authority: { exact: 'orders' } } }, []],
    [{ not: post }, ['/a', '/b']],
    [{ all: { matches: [path({ prefix: '/a' }), { not: post }, {}] } }, ['/a']],
    [{ any: { matches: [path({ exact: '/b' }), post] } }, ['/ab', '/b']],
    [{ any: {} }, []],
    [{ destination: { ports: { min: backend.port } } }, all],
    [{ destination: { ports: { min: 1, max: backend.port - 1 } } }, []],
    [netmask('127.9.9.9', 8), all],
    [netmask('127.0.0.2', 31), []],
    [netmask('7f00::', 8), []],
    [{ source: { ports: { min: 1, max: 65535 } } }, []],
    [{ destinationLabel: { key: 'pod', value: 'blue-1' } }, all],
    [{ destinationLabel: { key: 'pod', value: 'blue-2' } }, []],
    [{ routeLabel: { key: 'route', value: 'first' } }, ['/a']],
  ];
  const taps = [];
  for (const [match] of cases) {
    taps.push(await tap({ match: { any: { matches: [match, path({ exact: '/end' })] } } }));
  }
  await get('/a?x=1');
  await get('/ab', { method: 'POST' });
  await get('/b', { method: 'PURGE' });
  await get('/end');
  for (const [i, [match, paths]] of cases.entries()) {
    await until(() => inits(taps[i]).at(-1)?.path === '/end');
    t.same(
      inits(taps[i]).map(init => init.path),
      [...paths, '/end'],
      JSON.stringify(match),
    );
  }
});

t.test('a bad request is refused with its reason', async t => {
  const { tap, state } = await start(t);
  const nested = depth => (depth ? { not: nested(depth - 1) } : { all: {} });
  const cases = [
    [{ limit: 0 }, 'limit must be above zero'],
    [{ match: undefined }, 'match is required'],
    [{ match: { not: {} } }, 'match.not is required'],
    [{ match: { source: { ports: { max: 70_000 } } } }, 'match.source.ports must be from 1'],
    [{ match: { source: { netmask: { ip: L.ip('10.0.0.0'), mask: 33 } } } }, 'from 1 to 32'],
    [{ match: { routeLabel: { key: 'a' } } }, 'needs a key and a value'],
    [{ match: { http: { method: { registered: 99 } } } }, /method/],
    [{ match: nested(32) }, 'nested over the limit of 32'],
    [{ match: { all: { matches: Array(1000).fill({ all: {} }) } } }, 'limit of 1000 terms'],
    [Buffer.from('08011202' + '7801', 'hex'), 'not safe to skip'],
    [Buffer.from('12ff', 'hex'), 'cannot be decoded'],
  ];
  for (const [query, details] of cases)
    t.match(await (await tap(query)).ended, { code: 3, details });
  const large = { match: { http: { path: { exact: 'a'.repeat(70_000) } } } };
  t.match(await (await tap(large)).ended, { code: 8 });
  t.equal(state().taps, 0);
});

t.test('only the tap identity may tap', async t => {
  const { get, tap, state } = await start(t);
  const stranger = await tap({}, { as: L.identityOf('tap', 'shop') });
  await get('/');
  t.match(await stranger.ended, { code: 16 });
  t.match(state().lastFailure, 'Refused tap.shop.');

  const { cert, key } = (await L.startLinkerd(t)).credentials(L.TAP_IDENTITY);
  for (const [dial, reason] of [
    [{ as: null }, 'no certificate'],
    [{ cert, key }, 'not trusted'],
  ]) {
    const refused = await tap({}, dial);
    t.same(await refused.ended, {});
    t.match(state().lastFailure, reason);
  }
  t.equal(state().taps, 0);
});

t.test('a tapper that does not read loses events, and holds up no request', async t => {
  const { get, tap, state } = await start(t);
  const tapped = await tap({ limit: 100_000, ...WITH_HEADERS });
  tapped.stream.pause();
  const headers = { 'x-padding': 'a'.repeat(4000) };
  await until(() => get('/', { headers }).then(() => state().droppedEvents > 0));
  tapped.stream.resume();
  await until(() => get('/later').then(() => inits(tapped).some(({ path }) => path === '/later')));
  tapped.cancel();
  await until(() => state().taps === 0);
  t.equal(await get('/'), 'blue');
});

t.test('a new tap is shown the renewed certificate, and an open one goes on', async t => {
  const clock = new ManualClock();
  const variables = { IDENTITY_MAX_REFRESH: '20s' };
  const { linkerd, get, tap, port } = await start(t, { clock, variables });
  const serial = async () => {
    const credentials = linkerd.credentials(L.TAP_IDENTITY);
    const socket = tls.connect({ host: '127.0.0.1', port, servername: WEB, ...credentials });
    await once(socket, 'secureConnect');
    const { serialNumber } = socket.getPeerCertificate();
    socket.destroy();
    return serialNumber;
  };
  const before = await serial();
  const tapped = await tap({ limit: 1 });
  const silent = net.connect(port, '127.0.0.1').resume();
  await serial();
  clock.advance(20_000);
  await once(silent, 'close');
  await until(async () => (await serial()) !== before);
  await get('/');
  t.match(await tapped.ended, { code: 0 });
});

t.test('nothing listens without a tap identity', async t => {
  const { state } = await start(t, { variables: { TAP_SVC_NAME: '' } });
  t.equal(state(), undefined);
});

t.test('a port that is taken is reported, and calls go on', async t => {
  const other = net.createServer().listen(0, '127.0.0.1');
  await once(other, 'listening');
  t.teardown(() => other.close());
  const variables = { CONTROL_LISTEN_ADDR: `127.0.0.1:${other.address().port}` };
  const { state, warnings } = await start(t, { variables });
  t.match(state().lastFailure, /Tap cannot listen on .*EADDRINUSE/);
  t.match(warnings.join(), 'Tap cannot listen');
});

t.test('closing the client ends its taps', async t => {
  const { client, tap, port } = await start(t);
  const tapped = await tap({});
  await client.close();
  t.not((await tapped.ended).code, 0);
  await t.rejects(once(net.connect(port, '127.0.0.1'), 'connect'), { code: 'ECONNREFUSED' });
});
