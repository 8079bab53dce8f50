// One node:http application, under `serve` or as a plain https server that checks nothing.
const { once } = require('node:events');
const http = require('node:http');
const https = require('node:https');
const { cpu, heap } = require('../support/meter');
const { serve } = require('../support/worker');

const OPTIONS = { keepAliveTimeout: 0 };
const host = '127.0.0.1';
const portOf = address => Number(address.split(':')[1]);
const answerWith = address => (_request, response) => response.end(address);

serve({
  async startPlain(address, pems) {
    const server = https.createServer(
      { ...OPTIONS, ...pems, requestCert: true },
      answerWith(address),
    );
    await once(server.listen(portOf(address), host), 'listening');
  },
  async startOurs(address, listener) {
    const mesh = require('xds-mesh');
    const server = http.createServer(OPTIONS, answerWith(address));
    const served = await mesh.serve(undefined, server, { host, port: portOf(address), listener });
    await served.ready();
  },
  cpu,
  heap,
});
