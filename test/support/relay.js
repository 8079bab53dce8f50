// A TCP relay on loopback, which stands for the network between a client and a server.
const { once } = require('node:events');
const net = require('node:net');

class Relay {
  /** How many connections it has accepted. */
  connections = 0;
  #pairs = new Set();
  #isFrozen = false;
  #server;

  constructor(port) {
    this.#server = net.createServer({ noDelay: true }, near => {
      const far = net.connect({ port, host: '127.0.0.1', noDelay: true });
      const pair = [near, far];
      this.connections++;
      this.#pairs.add(pair);
      for (const socket of pair) socket.on('error', () => {});
      near.on('close', () => this.#pairs.delete(pair) && far.destroy());
      if (!this.#isFrozen) near.pipe(far).pipe(near);
    });
  }

  get address() {
    return `127.0.0.1:${this.#server.address().port}`;
  }

  /** Its end of each open connection from a client. */
  get sockets() {
    return [...this.#pairs].map(([near]) => near);
  }

  /** Nothing more crosses the connections that are open, and new ones work. */
  cut() {
    for (const [near, far] of this.#pairs) near.unpipe(far) && far.unpipe(near);
  }

  /** New connections are accepted, but nothing crosses any, as with a process that is stopped. */
  freeze() {
    this.#isFrozen = true;
    this.cut();
  }

  thaw() {
    this.#isFrozen = false;
    for (const [near, far] of this.#pairs) near.pipe(far).pipe(near);
  }

  /** While it is cut, passes on this many bytes from the server, if there are as many. */
  trickle(bytes) {
    for (const [near, far] of this.#pairs) near.write(far.read(bytes) ?? '');
  }

  async start(t) {
    t.teardown(() => {
      this.#server.close();
      for (const [near] of this.#pairs) near.destroy();
    });
    await once(this.#server.listen(0, '127.0.0.1'), 'listening');
    return this;
  }
}

module.exports = { startRelay: (t, port) => new Relay(port).start(t) };
