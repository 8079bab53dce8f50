// A grpc-js server with mutual TLS: an XdsServer, or a plain one with fixed certificates.
const { once } = require('node:events');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const { cpu, heap } = require('../support/meter');
const { serve } = require('../support/worker');

const bytes = value => value;

async function bind(server, address, credentials) {
  const answer = (_call, reply) => reply(null, Buffer.from(address));
  server.register('/bench.Service/Call', answer, bytes, bytes, 'unary');
  await promisify(server.bindAsync).call(server, address, credentials);
}

serve({
  async start(contender, address, { ca, cert, key }) {
    if (contender === 'plain') {
      const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) };
      const credentials = grpc.ServerCredentials.createSsl(Buffer.from(ca), [pair], true);
      return bind(new grpc.Server(), address, credentials);
    }
    const { XdsServer, XdsServerCredentials } = require('xds-mesh');
    const server = new XdsServer();
    const credentials = new XdsServerCredentials(grpc.ServerCredentials.createInsecure());
    await Promise.all([once(server, 'serving'), bind(server, address, credentials)]);
  },
  cpu,
  heap,
});
