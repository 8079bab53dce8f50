'use strict';

// The application that stands behind Envoy and behind `serve`, and the services that filters call.

const http = require('node:http');
const net = require('node:net');
const { inline, staticCluster } = require('../../../support/envoy');
const { GoTool } = require('../../support/go');
const { headersOf, listen } = require('../backends');

/** A reply is `hang`, `stall`, or `{ status, headers, trailers }`. */
function answer(reply, response) {
  if (reply === 'hang') return;
  if (reply === 'stall') return void response.write('half');
  const { status = 200, headers, trailers } = reply;
  response.statusCode = status;
  for (const [name, value] of Object.entries({ ...headers })) response.setHeader(name, value);
  if (!trailers) return void response.end('hello');
  response.write('hello');
  response.addTrailers(trailers);
  response.end();
}

/** Every server that it makes notes what arrives in `arrivals`, and answers with `reply`. */
class Application {
  arrivals = [];
  reply = {};

  http() {
    const note = (request, body) => {
      const { method, url: path, rawTrailers } = request;
      const trailers = JSON.stringify(headersOf({ rawHeaders: rawTrailers }));
      this.arrivals.push({ method, path, headers: headersOf(request), body, trailers });
    };
    return http
      .createServer({ keepAliveTimeout: 0, maxHeaderSize: 2 ** 17 }, (request, response) => {
        let body = '';
        request.on('data', chunk => (body += chunk));
        request.on('end', () => (note(request, body), answer(this.reply, response)));
      })
      .on('upgrade', (request, socket) => {
        note(request, '');
        const { upgrade } = request.headers;
        socket.write(
          `HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: ${upgrade}\r\n\r\n`,
        );
        socket.on('error', () => {}).pipe(socket);
      });
  }

  /** It speaks first, as a database does. */
  greeter() {
    return net.createServer(socket =>
      socket
        .on('error', () => {})
        .resume()
        .write('welcome'),
    );
  }

  tcp() {
    return net.createServer(socket => {
      socket.on('error', () => {}).pipe(socket);
      socket.once('data', bytes => this.arrivals.push({ body: String(bytes), headers: {} }));
    });
  }
}

/**
 * Starts a key server and two authorization services: go-control-plane's for gRPC, and one for HTTP
 * that judges as it does. `checks()` gives what the two have been asked since it was last called.
 */
async function startServices(t, { keys, users, principals }) {
  const go = new GoTool('authorizer');
  t.teardown(() => go.close());
  const asked = [];
  const authorizer = http.createServer(async (request, response) => {
    const body = Buffer.concat(await request.toArray()).toString();
    asked.push({ method: request.method, path: request.url, headers: headersOf(request), body });
    const user = users[request.headers.authorization?.replace('Bearer ', '')];
    if (user) response.writeHead(200, { 'x-user': user, 'x-other': 'unlisted' }).end();
    else response.writeHead(401, { 'www-authenticate': 'Bearer' }).end('who are you?');
  });
  const keyServer = http.createServer(({ url }, response) => {
    if (url in keys) response.end(keys[url]);
    else response.writeHead(404).end();
  });
  const at = (name, port, fields) => inline(staticCluster(name, [`127.0.0.1:${port}`], fields));
  return {
    clusters: [
      at('authz', await go.send('start', { users, principals }), { http2_protocol_options: {} }),
      at('authz-http', await listen(t, authorizer)),
      at('keys', await listen(t, keyServer)),
      inline(staticCluster('down', [], { http2_protocol_options: {} })),
    ],
    checks: async () => [...asked.splice(0), ...(await go.send('requests')).map(fromGrpc)],
  };
}

function fromGrpc({ attributes: { source, destination, request, ...rest } }) {
  const { headers = {}, ...fields } = request?.http ?? {};
  const end = ({ address, ...others }) =>
    JSON.stringify({ address: address.socket_address.address, ...others });
  const ends = { source: end(source), destination: end(destination) };
  return { ...fields, id: undefined, ...ends, context: JSON.stringify(rest), headers };
}

module.exports = { Application, startServices };
