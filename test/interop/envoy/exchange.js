'use strict';

const http = require('node:http');
const os = require('node:os');
const { until } = require('../../support/caller');
const { headersOf } = require('./backends');

const PATIENCE_MS = 5000;
const UUID = /\b[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[\da-f]{4}-[\da-f]{12}\b/g;
const OWN_ADDRESSES = new Set(
  Object.values(os.networkInterfaces()).flatMap(list => list.map(each => each.address)),
);

/** Resolves with the response. After an upgrade, the body is the echo of a message. */
function send(port, { method, path, body, chunked }, headers) {
  const agent = new http.Agent({ keepAlive: true });
  const signal = AbortSignal.timeout(PATIENCE_MS);
  return new Promise(resolve => {
    const request = http.request({ host: '127.0.0.1', port, method, path, headers, agent, signal });
    const done = (response, text, ending) =>
      resolve({ status: response.statusCode, headers: headersOf(response), body: text, ending });
    let answered = false;
    request.on('error', () => {
      if (!answered) resolve({ status: signal.aborted ? 'hung' : 'reset', headers: {} });
    });
    request.on('response', response => {
      answered = true;
      let text = '';
      response.on('data', chunk => (text += chunk)).on('error', () => {});
      response.on('close', () => {
        done(response, text, response.complete ? 'whole' : signal.aborted ? 'hung' : 'cut');
      });
    });
    request.on('upgrade', (response, socket) => {
      socket.setTimeout(PATIENCE_MS, () => socket.destroy()).on('error', () => {});
      socket.once('data', echo => (done(response, String(echo), 'tunnel'), socket.destroy()));
      socket.on('close', () => done(response, '', 'cut')).write('ping');
    });
    if (chunked) request.write(body);
    request.end(chunked ? undefined : body);
  }).finally(() => agent.destroy());
}

/** Masks what depends on the run or the machine, and letter case that means nothing. */
function steady(name, value, given) {
  if (name === 'date' || name === 'x-envoy-upstream-service-time') return '<time>';
  if (name === 'connection') return value.toLowerCase();
  // It is what is left of the timeout.
  if (name === 'x-envoy-expected-rq-timeout-ms') return `${Math.ceil(value / 1000)} s`;
  // Envoy names a caller on loopback by another of the machine's addresses.
  if (name === 'x-forwarded-for') {
    return value.replace(/[^, ]+/g, hop => (OWN_ADDRESSES.has(hop) ? '<this machine>' : hop));
  }
  return value.replace(UUID, id => (id === given ? id : '<uuid>'));
}

/** Sends one request through the proxy at `port`, and gives all that was seen as one flat object. */
async function exchange(port, backends, request) {
  const { arrivals, headers: id } = backends.expect(request.steps);
  const response = await send(port, request, { host: 'shop.test', ...request.headers, ...id });
  if (request.arrivals && response.status === request.status) {
    await until(() => arrivals.length >= request.arrivals, `the mirror of ${request.path}`);
  }
  const seen = { arrivals: arrivals.length };
  const note = (prefix, { headers, ...fields }) => {
    for (const [name, value] of Object.entries(fields)) seen[`${prefix} ${name}`] = value;
    for (const [name, value] of Object.entries(headers)) {
      seen[`${prefix} header ${name}`] = steady(name, value, request.headers['x-request-id']);
    }
  };
  note('response', response);
  // A mirror races with the request that it copies.
  const ordered = arrivals.toSorted((x, y) => (x.backend === 'shadow') - (y.backend === 'shadow'));
  ordered.forEach((arrival, i) => note(`request ${i + 1}`, arrival));
  return seen;
}

module.exports = { exchange, steady };
