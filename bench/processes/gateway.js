const { once } = require('node:events');
const http = require('node:http');
const { createProxyHandler } = require('xds-mesh/http');
const { serve } = require('../support/worker');

serve({
  async open(listener) {
    const server = http.createServer(createProxyHandler({ listener }));
    await once(server.listen(0, '127.0.0.1'), 'listening');
    return `127.0.0.1:${server.address().port}`;
  },
  /** The most that has been resident so far, in MB. */
  peakMemory: () => (process.resourceUsage().maxRSS * 1024) / 1e6,
});
