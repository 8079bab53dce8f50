'use strict';

// An ordinary application, which knows nothing of any mesh. Once it listens, it prints a line of
// JSON with its `http` and `grpc` ports. Its variables:
//
//   HOST, HTTP_PORT, GRPC_PORT    where it listens; by default, free ports of every address
//   FETCH_URL, AXIOS_URL          what `GET /fetch` and `GET /axios` ask for
//   GRPC_TARGET                   what `GET /grpc` calls, at /test.Service/Call
//   REDIS_ADDRESS                 the `host:port` where `GET /redis` sets a key and reads it back
//
// Each of those routes answers with what it was told, or with 502 and the error. `GET /` and the
// method /test.Service/Call answer with the request's headers as JSON.

const { once } = require('node:events');
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const axios = require('axios');
const express = require('express');
const Redis = require('ioredis');

const { HOST, HTTP_PORT = 0, GRPC_PORT = 0 } = process.env;
const { FETCH_URL, AXIOS_URL, GRPC_TARGET, REDIS_ADDRESS } = process.env;

const asIs = bytes => bytes;
const service = {
  call: {
    path: '/test.Service/Call',
    requestSerialize: asIs,
    requestDeserialize: asIs,
    responseSerialize: asIs,
    responseDeserialize: asIs,
  },
};
const Client = grpc.makeGenericClientConstructor(service, 'Service');
let client;

const calls = {
  async fetch() {
    const response = await fetch(FETCH_URL);
    if (!response.ok) throw new Error(`${response.status} ${await response.text()}`);
    return response.text();
  },
  async axios() {
    return (await axios.get(AXIOS_URL, { responseType: 'text' })).data;
  },
  async grpc() {
    client ??= new Client(GRPC_TARGET, grpc.credentials.createInsecure());
    return String(await promisify(client.call.bind(client))(Buffer.alloc(0)));
  },
  async redis() {
    const redis = new Redis(`redis://${REDIS_ADDRESS}`, { retryStrategy: null });
    const failed = once(redis, 'error').then(([error]) => Promise.reject(error));
    try {
      const read = redis.set('greeting', 'hello').then(() => redis.get('greeting'));
      return await Promise.race([failed, read]);
    } finally {
      redis.disconnect();
    }
  },
};

async function main() {
  const app = express();
  app.get('/', (request, response) => response.json(request.headers));
  for (const [name, call] of Object.entries(calls)) {
    app.get(`/${name}`, (_, response) =>
      call().then(
        answer => response.send(answer),
        error => response.status(502).send(`${error.message}: ${error.cause?.message}`),
      ),
    );
  }
  const web = app.listen(Number(HTTP_PORT), HOST);
  await once(web, 'listening');

  const server = new grpc.Server();
  server.addService(service, {
    call: ({ metadata }, reply) => reply(null, Buffer.from(JSON.stringify(metadata.getMap()))),
  });
  const port = await promisify(server.bindAsync.bind(server))(
    `${HOST ?? '0.0.0.0'}:${GRPC_PORT}`,
    grpc.ServerCredentials.createInsecure(),
  );
  console.log(JSON.stringify({ http: web.address().port, grpc: port }));
}

main();
