'use strict';

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const { inline, staticCluster } = require('../../support/envoy');
const { filter, typed } = require('./shapes');

/** Names the exchange that a request belongs to. */
const ID = 'x-exchange';

/** Values by name in lower case. Repeated lines are joined, which HTTP defines to mean the same. */
function headersOf({ rawHeaders }) {
  const headers = {};
  for (let i = 0; i < rawHeaders.length; i += 2) {
    const [name, value] = [rawHeaders[i].toLowerCase(), rawHeaders[i + 1]];
    const separator = { 'set-cookie': '\n', cookie: '; ' }[name] ?? ',';
    headers[name] = name in headers ? headers[name] + separator + value : value;
  }
  return headers;
}

async function listen(t, server) {
  const sockets = new Set();
  server.on('connection', socket => sockets.add(socket.on('error', () => {})));
  t.teardown(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return server.address().port;
}

/** A step is a status, `{ status, headers }`, or one of `hang`, `reset`, `stall` and `cut`. */
function act(step = 200, name, request, response) {
  if (step === 'hang') return;
  if (step === 'reset') return void request.socket.destroy();
  if (step === 'stall') return void response.write('half');
  if (step === 'cut') return void response.write('half', () => request.socket.end());
  const { status = 200, headers = {} } = typeof step === 'number' ? { status: step } : step;
  response.statusCode = status;
  for (const [key, value] of Object.entries(headers)) response.setHeader(key, value);
  response.end(name);
}

/**
 * Starts the backends of every case. `expect(steps)` opens an exchange: each of its attempts is
 * answered by the next step, and is recorded in `arrivals`.
 */
async function startBackends(t) {
  const exchanges = [];
  const record = (backend, request, body) => {
    const { [ID]: id, ...headers } = headersOf(request);
    const { arrivals, steps } = exchanges[id];
    arrivals.push({ backend, method: request.method, path: request.url, headers, body });
    return backend === 'shadow' ? 500 : steps.shift();
  };
  const start = async (name, server = http.createServer({ keepAliveTimeout: 0 })) => {
    server.on('request', (request, response) => {
      let body = '';
      request.on('data', chunk => (body += chunk));
      request.on('end', () => act(record(name, request, body), name, request, response));
    });
    server.on('upgrade', (request, socket) => {
      const refusal = record(name, request, '');
      if (refusal) return void socket.end(`HTTP/1.1 ${refusal} No\r\ncontent-length: 2\r\n\r\nno`);
      const { upgrade } = request.headers;
      socket.write(`HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: ${upgrade}\r\n\r\n`);
      socket.pipe(socket);
    });
    return `127.0.0.1:${await listen(t, server)}`;
  };

  const [a, b, shadow] = [await start('a'), await start('b'), await start('shadow')];
  const h2 = await start('h2', http2.createServer());
  const gone = http.createServer();
  const dead = `127.0.0.1:${await listen(t, gone)}`;
  const options = typed('upstreams.http.v3.HttpProtocolOptions', {
    explicit_http_config: { http2_protocol_options: {} },
  });
  const signs = [{ append: { header: { key: 'x-order', value: 'cluster' } } }];
  const mutations = { request_mutations: signs, response_mutations: signs };
  const filtered = typed('upstreams.http.v3.HttpProtocolOptions', {
    explicit_http_config: { http_protocol_options: {} },
    http_filters: [
      filter('own', 'header_mutation.v3.HeaderMutation', { mutations }),
      filter('codec', 'upstream_codec.v3.UpstreamCodec'),
    ],
  });
  const clusters = [
    ...Object.entries({ a, b, shadow, dead }).map(([name, at]) => staticCluster(name, [at])),
    staticCluster('empty', []),
    staticCluster('ring', [a, b], { lb_policy: 'RING_HASH' }),
    staticCluster('maglev', [a, b], { lb_policy: 'MAGLEV' }),
    staticCluster('full', [a], { circuit_breakers: { thresholds: [{ max_requests: 0 }] } }),
    staticCluster('no-retries', [a], { circuit_breakers: { thresholds: [{ max_retries: 0 }] } }),
    staticCluster('h2', [h2], {
      typed_extension_protocol_options: { [options['@type'].split('/')[1]]: options },
    }),
    staticCluster('filtered', [a], {
      typed_extension_protocol_options: { [options['@type'].split('/')[1]]: filtered },
    }),
  ].map(inline);

  return {
    clusters,
    /** Call it once all else listens, so that nothing is given the port of the cluster `dead`. */
    closeDead: () => once(gone.close(), 'close'),
    expect(steps = []) {
      const arrivals = [];
      const id = exchanges.push({ arrivals, steps: [...steps] }) - 1;
      return { arrivals, headers: { [ID]: id } };
    },
  };
}

module.exports = { headersOf, listen, startBackends };
