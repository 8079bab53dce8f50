// undici's `request`, through a MeshDispatcher or through a Pool to one address.
const assert = require('node:assert/strict');
const { Readable } = require('node:stream');
const { Pool } = require('undici');
const { zeros } = require('../support/bodies');
const { cpu } = require('../support/meter');
const { median, range } = require('../support/rig');
const { serve } = require('../support/worker');

const [address] = process.argv.slice(2);
const origin = `http://${address ?? 'orders'}`;
const dispatcher = address ? new Pool(origin) : new (require('xds-mesh/http').MeshDispatcher)();

serve({
  /** Sends `count` requests, `width` at a time, all of which `backend` must answer. */
  async batch(path, count, width, backend) {
    const times = [];
    let left = count;
    const [startCpu, start] = [cpu(), performance.now()];
    const keepAsking = async () => {
      while (left-- > 0) {
        const sent = performance.now();
        const { body } = await dispatcher.request({ origin, path, method: 'GET' });
        assert.equal(await body.text(), backend);
        times.push(performance.now() - sent);
      }
    };
    await Promise.all(range(width, keepAsking));
    const [cpuMs, ms] = [cpu() - startCpu, performance.now() - start];
    return { perSecond: (1000 * count) / ms, cpuMs, latencyMs: median(times) };
  },
  /** Uploads `bytes`, and downloads as many. */
  async echo(bytes) {
    const upload = Readable.from(zeros(bytes), { objectMode: false });
    const { body } = await dispatcher.request({ origin, path: '/', method: 'PUT', body: upload });
    let received = 0;
    for await (const chunk of body) received += chunk.length;
    assert.equal(received, bytes);
  },
});
