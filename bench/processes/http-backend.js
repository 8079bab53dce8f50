// HTTP backends. Each answers with its own address, or a PUT with as many bytes as it was sent.
const { once } = require('node:events');
const http = require('node:http');
const { Readable, pipeline } = require('node:stream');
const { zeros } = require('../support/bodies');
const { serve } = require('../support/worker');

async function listen() {
  const server = http.createServer({ keepAliveTimeout: 0 }, (request, response) => {
    if (request.method === 'PUT') {
      let bytes = 0;
      request.on('data', chunk => (bytes += chunk.length));
      request.on('end', () => pipeline(Readable.from(zeros(bytes)), response, () => {}));
    } else response.end(address);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const address = `127.0.0.1:${server.address().port}`;
  return address;
}

serve({ open: count => Promise.all(Array.from({ length: count }, listen)) });
