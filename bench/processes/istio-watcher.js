// Polls a pod from outside the mesh, as the kubelet does.
const { once } = require('node:events');
const http = require('node:http');
const { setTimeout: pause } = require('node:timers/promises');
const { until } = require('../support/meter');
const { serve } = require('../support/worker');

const INTERVAL_MS = 10;

const isOk = url =>
  once(http.get(url, { agent: false }), 'response').then(
    ([response]) => response.resume().statusCode === 200,
    () => false,
  );

serve({
  /** Gives the time of the first 200, by `Date.now()`. */
  async whenOk(url) {
    await until(async () => (await isOk(url)) || pause(INTERVAL_MS, false), url);
    return Date.now();
  },
});
