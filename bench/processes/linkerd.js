// Linkerd's destination and policy controllers, in plaintext.
const { startLinkerd } = require('../../test/support/linkerd');
const { serve } = require('../support/worker');

let linkerd;
const teardowns = [];

serve({
  /** Gives the variables of a client. */
  async start() {
    linkerd = await startLinkerd({ teardown: undo => teardowns.push(undo) }, { tls: false });
    return linkerd.env({ controllers: ['destination', 'policy'] });
  },
  setEndpoints(path, addresses) {
    const ports = addresses.map(address => ({ port: Number(address.split(':')[1]) }));
    linkerd.setEndpoints(path, ports);
  },
});

process.on('SIGTERM', () => process.exit());
process.on('exit', () => teardowns.forEach(undo => undo()));
