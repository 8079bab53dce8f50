// `http.request`, through a MeshAgent or through a keep-alive agent to one address.
const assert = require('node:assert/strict');
const http = require('node:http');
const { Readable } = require('node:stream');
const { zeros } = require('../support/bodies');
const { cpu } = require('../support/meter');
const { range } = require('../support/rig');
const { serve } = require('../support/worker');

// With `close` after the address, each request has a connection of its own.
const [address, reuse] = process.argv.slice(2);
const [host, port] = (address ?? 'orders').split(':');
const agent = address
  ? new http.Agent({ keepAlive: reuse !== 'close' })
  : new (require('xds-mesh/http').MeshAgent)();

/** Resolves with the size of the response's body, once `write` has sent the request's. */
const send = (method, write) =>
  new Promise((resolve, reject) => {
    const request = http.request({ agent, host, port, method, path: '/orders/42' }, response => {
      let bytes = 0;
      response.on('data', chunk => (bytes += chunk.length)).on('end', () => resolve(bytes));
    });
    write(request.on('error', reject));
  });

serve({
  /** CPU time in µs for each of `count` requests, `width` at a time, which `backend` must answer. */
  async batch(count, width, backend, body) {
    let left = count;
    const start = cpu();
    const keepAsking = async () => {
      while (left-- > 0) {
        const bytes = await send(body ? 'POST' : 'GET', request => request.end(body));
        assert.equal(bytes, backend.length);
      }
    };
    await Promise.all(range(width, keepAsking));
    return (1000 * (cpu() - start)) / count;
  },
  /** CPU time in ms to upload `bytes`, and download as many. */
  async echo(bytes) {
    const start = cpu();
    assert.equal(await send('PUT', request => Readable.from(zeros(bytes)).pipe(request)), bytes);
    return cpu() - start;
  },
});
