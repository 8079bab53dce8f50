'use strict';

// A server that has TLS of its own, behind a chain that has mutual TLS and ends in a TCP proxy.

const https = require('node:https');
const tls = require('node:tls');
const { once } = require('node:events');
const t = require('tap');
const { getPeerIdentity } = require('xds-mesh');
const { createAuthority } = require('../support/certificates');
const { callerTls, downstreamTls, startSidecar, tcpProxy } = require('../support/sidecar');

const authority = createAuthority('own');
const own = authority.issue({ dns: ['app.test'] });
const REQUEST = 'GET / HTTP/1.1\r\nhost: app\r\nconnection: close\r\n\r\n';
const callerOf = given => getPeerIdentity(given).spiffeId;

const SERVERS = {
  https: () => https.createServer(own, (req, res) => res.end(callerOf(req))),
  tls: () =>
    tls.createServer(own, socket => socket.once('data', () => socket.end(callerOf(socket)))),
};

for (const [name, create] of Object.entries(SERVERS)) {
  t.test(
    `a caller may begin a ${name} server's own TLS inside the mesh's, or go without`,
    async t => {
      const { push, open, served } = await startSidecar(t, { server: create() });
      await push({ filter_chains: [{ transport_socket: downstreamTls(), filters: [tcpProxy()] }] });
      await served.ready();
      const ask = async socket => {
        socket.write(REQUEST);
        return (await socket.toArray()).join('');
      };

      const { socket } = await open({ tls: callerTls('web') });
      await once(socket, 'secureConnect');
      const inner = tls.connect({ socket, servername: 'app.test', ca: authority.cert });
      t.match(await ask(inner), /spiffe:\/\/shop\/web$/, "the mesh's certificate names the caller");
      t.match(await ask((await open({ tls: callerTls('web') })).socket), /spiffe:\/\/shop\/web$/);
    },
  );
}
