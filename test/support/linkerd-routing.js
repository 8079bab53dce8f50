'use strict';

// A Linkerd client with both adapters, and builders of outbound routes.
const { request } = require('undici');
const { MeshDispatcher } = require('xds-mesh/http');
const { LinkerdClient, register } = require('xds-mesh/linkerd');
const { createCaller } = require('./caller');
const L = require('./linkerd');

const pathOf = name => `${name}.shop.svc.cluster.local:8080`;
const ORDERS = pathOf('orders');

/** A rule that sends to the Service `to`, or to a Distribution. */
const rule = (to, fields) => ({
  backends: typeof to === 'string' ? L.backends(pathOf(to)) : to,
  ...fields,
});
const route = (rules, hosts) => ({ metadata: L.resource('HTTPRoute', 'orders'), hosts, rules });

/** Starts a Service with one backend for each name. `policy` and `profile` are those of `orders`. */
async function startRouting(t, names, { policy, profile, clock } = {}) {
  const linkerd = await L.startLinkerd(t, { tls: false });
  const backends = {};
  for (const name of names) {
    backends[name] = await linkerd.startBackend(name, { mode: 'unmeshed' });
    linkerd.setEndpoints(pathOf(name), [backends[name]]);
  }
  const setPolicy = given =>
    linkerd.outbound.set(ORDERS, given.protocol ? given : L.outboundPolicy(ORDERS, given));
  const setProfile = given => linkerd.profiles.set(ORDERS, L.profile(given));
  if (policy) setPolicy(policy);
  if (profile) setProfile(profile);
  const warnings = [];
  const client = new LinkerdClient({
    env: linkerd.env({ controllers: ['destination', 'policy'] }),
    clock,
    logger: { warn: message => warnings.push(message) },
  });
  register({ client });
  const dispatcher = new MeshDispatcher({ client });
  t.teardown(() => Promise.all([dispatcher.destroy(), client.close()]));
  const send = async (path = '/', options) => {
    const response = await request(`http://${ORDERS}${path}`, { dispatcher, ...options });
    const { statusCode: status, headers, body } = response;
    return { status, headers, text: await body.text() };
  };
  const who = async (path, options) => (await send(path, options)).text;
  const grpc = createCaller(t, `linkerd:///${ORDERS}`);
  const parts = { linkerd, backends, client, dispatcher, grpc, warnings };
  return { ...parts, send, who, setPolicy, setProfile };
}

/** A handler that gives each of `answers` in turn, and then the last for ever. */
function inTurn(...answers) {
  return (request, response) => {
    const answer = answers.length > 1 ? answers.shift() : answers[0];
    if (typeof answer === 'function') return answer(request, response);
    response.writeHead(answer).end(String(answer));
  };
}

/** A response that is all trailers. */
const grpcStatus = code => (_, response) => {
  const headers = { ':status': 200, 'content-type': 'application/grpc', 'grpc-status': code };
  response.stream.respond(headers, { endStream: true });
};

module.exports = { ORDERS, grpcStatus, inTurn, pathOf, route, rule, startRouting };
