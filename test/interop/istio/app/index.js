'use strict';

// The application of every pod. It knows nothing of any mesh. It serves the ports in servers.js,
// and makes the calls that are posted to the Unix socket CONTROL_SOCKET, which no mesh sees. With
// WORKERS, it runs that many under node:cluster.

const cluster = require('node:cluster');
const http = require('node:http');
const { json } = require('node:stream/consumers');

const { CONTROL_SOCKET, WORKERS } = process.env;

if (WORKERS && cluster.isPrimary) {
  for (let i = 0; i < Number(WORKERS); i++) cluster.fork();
} else {
  const { call } = require('./clients');
  const listening = require('./servers').listen();
  const control = async (request, response) => {
    const answer =
      request.method === 'POST'
        ? await call(await json(request))
        : { ...listening, pid: process.pid };
    response.end(JSON.stringify(answer));
  };
  http.createServer(control).listen(CONTROL_SOCKET);
}
