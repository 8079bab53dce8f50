'use strict';

const { once } = require('node:events');
const tls = require('node:tls');
const t = require('tap');
const { connect } = require('xds-mesh');
const { LinkerdClient } = require('xds-mesh/linkerd');
const { createAuthority } = require('../support/certificates');
const L = require('../support/linkerd');
const { ORDERS, get, received, until } = require('../support/linkerd-server');
const { freePort, launch } = require('../support/pod');

const PROGRAM = `
  const server = require('node:http')
    .createServer((request, response) => {
      response.end(request.headers['l5d-client-id']);
      if (request.url === '/unref') server.unref();
    })
    .listen(() => console.log(server.address().port));`;

t.test(
  'under Linkerd, early callers of either port wait for the certificate and policy',
  async t => {
    const linkerd = await L.startLinkerd(t);
    const inboundPort = await freePort();
    const env = linkerd.env({ account: 'orders', INBOUND_LISTEN_ADDR: `0.0.0.0:${inboundPort}` });
    await linkerd.ports.identity.stop();
    const run = launch(t, [process.execPath, '-r', 'xds-mesh/auto', '-e', PROGRAM], { env });
    const port = await run.line();
    const dial = how => linkerd.dial({ identity: ORDERS, ...how });
    const ask = (socket, path = '/') =>
      received(
        socket.on('error', () => {}),
        socket.write(get(path)),
      );

    const direct = dial({ port }).then(ask);
    const bySidecar = dial({ port: inboundPort, header: { port } });
    await linkerd.ports.identity.start();
    const answers = Promise.all([direct, ask(await bySidecar)]);
    await linkerd.inbound.watched(port);
    linkerd.inbound.set(port, L.server({ authorizations: [L.authz()] }));
    for (const answer of await answers) t.match(answer, /^HTTP\/1.1 200 .*web\.shop\./s);

    await ask(await dial({ port }), '/unref');
    t.equal(await run.ended, 0, 'the port for sidecars does not hold the process');
  },
);

t.test('`close` waits for the requests that came by the inbound port', async t => {
  const linkerd = await L.startLinkerd(t);
  const inboundPort = await freePort();
  const env = linkerd.env({ account: 'orders', INBOUND_LISTEN_ADDR: `127.0.0.1:${inboundPort}` });
  const program = `
    const server = require('node:http').createServer((request, response) => {
      server.close(() => process.exit(0));
      process.stdin.once('data', () => response.end('finished'));
      setImmediate(() => console.log('"closing"'));
    });
    server.listen(() => console.log(server.address().port));`;
  const run = launch(t, [process.execPath, '-r', 'xds-mesh/auto', '-e', program], { env });
  const port = await run.line();
  linkerd.inbound.set(port, L.server({ authorizations: [L.authz()] }));
  const socket = await linkerd.dial({ identity: ORDERS, port: inboundPort, header: { port } });
  const answer = received(socket, socket.write(get('/')));
  t.equal(await run.line(), 'closing');
  run.child.stdin.write('go');
  t.match(await answer, /^HTTP\/1.1 200 .*finished$/s);
  t.equal(await run.ended, 0);
});

/** A TCP server that speaks first, and servers with TLS of their own. It prints their ports. */
const BYTE_SERVERS = `
  const options = JSON.parse(process.env.OWN_TLS);
  const greet = socket => socket.on('error', () => {}).write('hello');
  const servers = [
    require('node:net').createServer(greet),
    require('node:tls').createServer(options, greet),
    require('node:https').createServer(options, (request, response) =>
      response.end(request.headers['l5d-client-id']),
    ),
  ];
  Promise.all(servers.map(server => require('node:events').once(server.listen(), 'listening'))).then(
    () => console.log(JSON.stringify(servers.map(server => server.address().port))),
  );`;

async function startByteServers(t, more) {
  const linkerd = await L.startLinkerd(t);
  const inboundPort = await freePort();
  const own = createAuthority();
  const env = {
    ...linkerd.env({ account: 'orders', INBOUND_LISTEN_ADDR: `127.0.0.1:${inboundPort}` }),
    OWN_TLS: JSON.stringify(own.issue({ dns: ['orders.test'] })),
    ...more,
  };
  const run = launch(t, [process.execPath, '-r', 'xds-mesh/auto', '-e', BYTE_SERVERS], { env });
  const ports = await run.line();
  // A policy always allows 127.0.0.1.
  const sidecar = { identity: ORDERS, port: inboundPort, from: '127.0.0.2' };
  const dial = (port, as) => linkerd.dial({ ...sidecar, header: { port }, as: L.identityOf(as) });
  const secure = socket =>
    tls.connect({ socket, servername: 'orders.test', ca: own.cert }).on('error', () => {});
  return { linkerd, inboundPort, run, ports, dial, secure };
}

t.test('under Linkerd, TCP, TLS and HTTPS servers are authorized by connection', async t => {
  const { linkerd, inboundPort, ports, dial, secure } = await startByteServers(t);
  const [tcpPort, tlsPort, httpsPort] = ports;
  const allow = account => {
    const authorizations = [L.authz({ identities: [L.identityOf(account)] })];
    for (const port of ports) linkerd.inbound.set(port, L.server({ authorizations }));
  };
  const open = [await dial(tcpPort, 'web'), secure(await dial(tlsPort, 'web'))];
  allow('web');
  for (const socket of open) t.equal(String(await once(socket, 'data')), 'hello');
  const request = secure(await dial(httpsPort, 'web'));
  request.write(get('/'));
  t.match(await received(request), /^HTTP\/1.1 200 .*web\.shop\./s);
  for (const port of ports) t.equal(await received(await dial(port, 'cart')), '');

  const path = 'orders.shop.svc.cluster.local:6379';
  const endpoint = L.endpoint({ port: tcpPort, inboundPort, identity: ORDERS, hint: 'opaque' });
  linkerd.setEndpoints(path, [endpoint]);
  linkerd.outbound.set(path, L.opaquePolicy({ backends: L.backends(path) }));
  const client = new LinkerdClient({ env: linkerd.env() });
  t.teardown(() => client.close());
  t.equal(await received(connect(path, { client }).end()), 'hello', 'another client calls it');

  allow('cart');
  t.same(await Promise.all(open.map(received)), ['', ''], 'a change of policy closes them');
});

t.test("an early caller of Linkerd's inbound port waits for XDS_MESH_WAIT_MS", async t => {
  const { run, ports, dial } = await startByteServers(t, { XDS_MESH_WAIT_MS: '300' });
  // It may run out before the handshake, if the certificate is slow.
  t.equal(await dial(ports[0], 'web').then(received, () => ''), '');
  await until(() => /no certificate or policy within 300 ms/.test(run.stderr), 'the warning');
});
