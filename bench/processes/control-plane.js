const { XdsClient } = require('xds-mesh');
const { ControlPlane, service } = require('xds-mesh/testing');
const { now, serve } = require('../support/worker');

let plane;
let requests = 0;

serve({
  async start() {
    plane = await ControlPlane.start();
    plane.nextRequest(() => void requests++).catch(() => {});
  },
  /** Has the code compiled, as a real control plane's is, where its latency is part of a figure. */
  async warmUp(rounds) {
    const other = await ControlPlane.start();
    const xds = new XdsClient({ bootstrap: other.bootstrap() });
    for (let i = 0; i < rounds; i++) {
      const watch = xds.watchTarget(`s${i}`);
      await other.replace(service(`s${i}`, ['127.0.0.1:1']));
      await new Promise(resolve => watch.once('update', resolve));
      watch.close();
    }
    await Promise.all([xds.close(), other.close()]);
  },
  bootstrap: apiType => plane.bootstrap({ apiType, serverFeatures: ['xds_v3'] }),
  envoyBootstrap: () => plane.envoyBootstrap(),
  /** Resolves, once the clients have accepted them, with the time at which they were pushed. */
  async push(...resources) {
    const pushedAt = now();
    const { errorDetail } = await plane.push(...resources);
    if (errorDetail) throw new Error(`NACK: ${errorDetail.message}`);
    return pushedAt;
  },
  /** Counted as they come, since the control plane keeps only the latest. */
  requestCount: () => requests,
});
