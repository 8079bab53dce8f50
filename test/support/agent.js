'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { text } = require('node:stream/consumers');
const { MeshAgent } = require('xds-mesh/http');
const { until } = require('./caller');
const { startOrders, URL } = require('./forwarding');

/** Keeps a request that has left the mesh by mistake from asking DNS. */
const lookup = (host, _, reply) => reply(new Error(`${host} was looked up`));

/** An agent that reaches 127.0.0.1 and Unix sockets, and no name. */
const localAgent = options => new http.Agent({ lookup, ...options });

/** Ends a request, and gives its response with the `body` read. */
async function answerTo(request, body) {
  const [response] = await once(request.end(body), 'response');
  return Object.assign(response, { body: await text(response) });
}

/** Resolves with an emitter's next error. */
const errorOf = emitter => new Promise(resolve => emitter.once('error', resolve));

/**
 * `startOrders` (see forwarding.js, whose options it takes) with a `MeshAgent`, whose own options go
 * in `agent`. The backend echoes until `hold()` is called. The result also has:
 * - `agent`, and `open(options, url)`, which starts a request through it.
 * - `ask(options, body)`: the response, as `answerTo` gives it.
 * - `dial()`: one of the agent's sockets, whose `heard` has all that it has read, and whose
 *   `hears(pattern)` waits for that to match.
 */
async function startAgent(t, { agent: agentOptions, ...options } = {}) {
  const mesh = await startOrders(t, options);
  const agent = new MeshAgent({ client: mesh.xds, fallback: localAgent(), ...agentOptions });
  t.teardown(() => agent.destroy());
  const { backend } = mesh;
  const holder = backend.handler;
  backend.handler = undefined;

  const open = (more, url = URL) => http.request(url, { agent, lookup, ...more });
  const dial = () => {
    const socket = agent.createConnection({ host: 'orders', port: 80, lookup });
    t.teardown(() => socket.destroy());
    socket.heard = '';
    socket.hears = pattern => until(() => pattern.test(socket.heard), `to hear ${pattern}`);
    return socket.on('data', bytes => (socket.heard += bytes.toString('latin1')));
  };
  return {
    ...mesh,
    agent,
    open,
    dial,
    ask: (more, body) => answerTo(open(more), body),
    hold: () => void (backend.handler = holder),
  };
}

module.exports = { answerTo, errorOf, localAgent, lookup, startAgent };
