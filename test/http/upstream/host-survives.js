'use strict';

// What host-survives.test.js runs in a process of its own. It prints its outcome as JSON.
const { once } = require('node:events');
const fs = require('node:fs');
const http2 = require('node:http2');
const net = require('node:net');
const { setImmediate: turn, setTimeout } = require('node:timers/promises');
const { service } = require('xds-mesh/testing');
const { start } = require('../../support/http-upstream');
const { startRawHttp1, startRawHttp2 } = require('../../support/raw-backends');

const H2 = { http2_protocol_options: {} };
const GET = { origin: 'http://orders', path: '/', method: 'GET' };
const t = { teardown() {} };

async function startCaller(backend, cluster) {
  const { dispatcher, push } = await start(t, { profile: 'envoy' });
  await push(service('orders', [backend], { cluster }));
  const get = options =>
    dispatcher
      .request({ ...GET, ...options })
      .then(({ body }) => body.text())
      .catch(error => error.code);
  return { dispatcher, get };
}

const SCENES = {
  /** The last stream's end closes the session, and a collection follows before the stream is freed. */
  async malformedAfterGoaway() {
    const collector = await startRawHttp1(t, () => globalThis.gc());
    const side = net.connect(collector.server.address().port, '127.0.0.1');
    await once(collector.server, 'connection');
    const backend = await startRawHttp2(t, (f, socket) => {
      backend.onGoaway = () => {
        backend.onGoaway = undefined;
        socket.write(f.head(204, ['content-length', 4]));
        side.write('GET / HTTP/1.1');
      };
      return [f.goaway(0)];
    });
    const { dispatcher, get } = await startCaller(backend, H2);
    const outcome = await get();
    await dispatcher.close();
    await turn();
    return outcome;
  },

  /** How many of them are left, once sessions that a protocol error ended have been collected. */
  async deadSessions() {
    const sessions = [];
    const { connect } = http2;
    http2.connect = (url, options) => {
      const session = connect(url, options);
      // The control plane's has no limit on headers.
      if (options.maxHeaderListPairs) sessions.push(new WeakRef(session));
      return session;
    };
    const backend = await startRawHttp2(t, f => [f.data('before the headers')]);
    const { dispatcher, get } = await startCaller(backend, H2);
    await get();
    await dispatcher.close();
    const left = () => sessions.filter(session => session.deref()).length;
    for (let i = 0; i < 20 && left() > 0; i++) {
      await setTimeout(10);
      globalThis.gc();
    }
    return `${left()} of ${sessions.length}`;
  },

  async noDescriptors(version) {
    const backend = await (version === 'http2'
      ? startRawHttp2(t, f => [f.head(200), f.data('ok', true)])
      : startRawHttp1(t, socket => socket.end('HTTP/1.1 200 OK\r\n\r\nok')));
    const outlier_detection = { consecutive_5xx: 1, max_ejection_percent: 100 };
    const { get } = await startCaller(backend, {
      ...(version === 'http2' && H2),
      outlier_detection,
      max_requests_per_connection: 1,
      common_lb_config: { healthy_panic_threshold: { value: 0 } },
    });
    const outcomes = [await get()];
    while (backend.sockets.size > 0) await turn();
    const held = [];
    try {
      for (;;) held.push(fs.openSync(__filename));
    } catch {
      outcomes.push(await get(), await get());
    }
    for (const descriptor of held) fs.closeSync(descriptor);
    return [...outcomes, await get()];
  },
};

SCENES[process.argv[2]](process.argv[3]).then(outcome => {
  fs.writeSync(1, JSON.stringify(outcome));
  process.exit();
});
