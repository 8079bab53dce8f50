// Sends HTTP/1.1 requests with tokens over mutual TLS.
const assert = require('node:assert/strict');
const tls = require('node:tls');
const { Client, Pool } = require('undici');
const { range } = require('../support/rig');
const { serve } = require('../support/worker');

const WIDTH = 10;
const pools = new Map();
const held = [];
let options;
let tokens;
let sent = 0;

function poolFor(address) {
  if (!pools.has(address))
    pools.set(address, new Pool(`https://${address}`, { ...options, connections: WIDTH }));
  return pools.get(address);
}

/** No path repeats, as is usual for paths that hold ids. */
function send(dispatcher, token = tokens[sent % tokens.length]) {
  const headers = { host: 'bench', accept: '*/*', authorization: `Bearer ${token}` };
  return dispatcher.request({ method: 'GET', path: `/orders/${sent++}`, headers });
}

async function repeat(count, address, dispatcherFor) {
  let left = count;
  const work = async () => {
    while (left-- > 0)
      assert.equal(await (await send(dispatcherFor(address))).body.text(), address);
  };
  await Promise.all(range(WIDTH, work));
}

function newConnection(address) {
  held.push(new Client(`https://${address}`, options));
  return held.at(-1);
}

serve({
  use(pems, signed) {
    const connect = { secureContext: tls.createSecureContext(pems), servername: 'bench' };
    options = { connect, keepAliveTimeout: 600_000 };
    tokens = signed;
  },
  async statusOf(address, token) {
    const { statusCode, body } = await send(poolFor(address), token);
    await body.dump();
    return statusCode;
  },
  requests: (address, count) => repeat(count, address, poolFor),
  /** Each makes one request, and stays open. */
  holdConnections: (address, count) => repeat(count, address, newConnection),
  closeConnections: async () => void (await Promise.all(held.splice(0).map(each => each.close()))),
});
