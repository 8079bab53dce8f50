// Calls a server over mutual TLS. It speaks HTTP/2 directly, since the server is what is measured.
const { once } = require('node:events');
const http2 = require('node:http2');
const tls = require('node:tls');
const { serve } = require('../support/worker');

const HEADERS = {
  ':method': 'POST',
  ':path': '/bench.Service/Call',
  'content-type': 'application/grpc',
  te: 'trailers',
};
let secureContext;
const sessions = new Map();

const connect = address =>
  http2.connect(`https://${address}`, { secureContext, servername: 'bench' });

/** Resolves with the status code. */
async function call(session, headers) {
  const stream = session.request({ ...HEADERS, ...headers });
  let code;
  for (const event of ['response', 'trailers']) {
    stream.on(event, received => (code ??= received['grpc-status']));
  }
  await once(stream.end(Buffer.alloc(5)).resume(), 'close');
  return Number(code);
}

function sessionTo(address) {
  if (!sessions.has(address)) sessions.set(address, connect(address));
  return sessions.get(address);
}

function repeat(count, concurrency, makeCall) {
  let left = count;
  const work = async () => {
    while (left-- > 0) if ((await makeCall()) !== 0) throw new Error('A call was refused');
  };
  return Promise.all(Array.from({ length: concurrency }, work)).then(() => {});
}

serve({
  useCertificate: pems => void (secureContext = tls.createSecureContext(pems)),
  statusOf: (address, headers) => call(sessionTo(address), headers),
  calls: (address, headers, count) => repeat(count, 10, () => call(sessionTo(address), headers)),
  shortConnections: (address, headers, count) =>
    repeat(count, 4, async () => {
      const session = connect(address);
      const code = await call(session, headers);
      await new Promise(resolve => session.close(resolve));
      return code;
    }),
});
