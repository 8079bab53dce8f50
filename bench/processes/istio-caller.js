// Sends requests to the application's pods, over mutual TLS as a sidecar would, or in plaintext.
const assert = require('node:assert/strict');
const { once } = require('node:events');
const fs = require('node:fs');
const tls = require('node:tls');
const { Pool } = require('undici');
const { median, range } = require('../support/rig');
const { serve } = require('../support/worker');

/** Istio's agent writes them for a proxyless pod. */
const read = name => fs.readFileSync(`/var/lib/istio/data/${name}.pem`);
const pools = new Map();
let sent = 0;

/** undici's own connector would not offer the ALPN values by which a sidecar knows its peers. */
function connectAsPeer({ hostname: host, port }, done) {
  const socket = tls.connect({
    host,
    port,
    cert: read('cert-chain'),
    key: read('key'),
    ca: read('root-cert'),
    ALPNProtocols: ['istio-http/1.1', 'istio', 'http/1.1'],
    checkServerIdentity: (_, { subjectaltname }) => assert.match(subjectaltname, /sa\/web$/),
  });
  once(socket.setNoDelay(), 'secureConnect').then(() => done(null, socket), done);
}

function poolFor(origin) {
  const connect = origin.startsWith('https:') ? connectAsPeer : undefined;
  if (!pools.has(origin)) {
    pools.set(origin, new Pool(origin, { connect, connections: 10, keepAliveTimeout: 600_000 }));
  }
  return pools.get(origin);
}

serve({
  /** Gives the median latency, in milliseconds. */
  async requests(origin, count, width) {
    const latencies = [];
    let left = count;
    const work = async () => {
      while (left-- > 0) {
        const id = String(sent++);
        const start = performance.now();
        const request = { method: 'GET', path: `/orders/${id}`, headers: { host: 'web:8080' } };
        const { body } = await poolFor(origin).request(request);
        const text = await body.text();
        latencies.push(performance.now() - start);
        assert.equal(text, JSON.stringify({ id, cart: { path: `/carts/${id}`, items: 3 } }));
      }
    };
    await Promise.all(range(width, work));
    return median(latencies);
  },
});
