'use strict';

const { GoTool } = require('./go');

/**
 * Go's Health Discovery Service and Metrics Service. `health` and `metrics` grow with
 * `{ stream, message, problems }` for each message received; see go/inspect.go.
 */
async function startGoCollector(t, port = 0) {
  const health = [];
  const metrics = [];
  const tool = new GoTool('collector')
    .on('health', event => health.push(event))
    .on('metrics', event => metrics.push(event));
  t.teardown(() => tool.close());
  return {
    port: await tool.send('start', port),
    health,
    metrics,
    assign: specifier => tool.send('assign', specifier),
    kill: () => tool.kill(),
  };
}

module.exports = { startGoCollector };
