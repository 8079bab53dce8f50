// An ordinary service, which imports nothing of xds-mesh. main.js starts it as
// `node -r xds-mesh/auto app.js`.
const { promisify } = require('node:util');
const grpc = require('@grpc/grpc-js');
const axios = require('axios');
const express = require('express');
const { Shop } = require('./shop');

const { HTTP_PORT = 8080, GRPC_PORT = 50051 } = process.env;
const orders = new Shop('orders:50051', grpc.credentials.createInsecure());

const app = express();
app.get('/', async (req, res) => {
  res.json({
    fetch: await (await fetch('http://cart/')).text(),
    axios: (await axios.get('http://cart/')).data,
    grpc: await promisify(orders.hello).call(orders, 'hi'),
  });
});

const server = new grpc.Server();
server.addService(Shop.service, { hello: (call, reply) => reply(null, 'hello') });

const web = app.listen(HTTP_PORT, error => {
  if (error) throw error;
  server.bindAsync(
    `0.0.0.0:${GRPC_PORT}`,
    grpc.ServerCredentials.createInsecure(),
    (error, port) => {
      if (error) throw error;
      console.log(JSON.stringify({ http: web.address().port, grpc: port }));
    },
  );
});
