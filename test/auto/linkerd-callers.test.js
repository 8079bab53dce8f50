'use strict';

const t = require('tap');
const L = require('../support/linkerd');
const { ORDERS, get, received } = require('../support/linkerd-server');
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
