// An Express service that the mesh protects. Only `serve` differs from a service with a sidecar.
const http = require('node:http');
const express = require('express');
const { XdsClient, getJwtClaims, getPeerIdentity, serve } = require('xds-mesh');

const app = express();
app.get('/orders', (req, res) => {
  res.send(`orders of ${getJwtClaims(req).sub}, for ${getPeerIdentity(req).spiffeId}`);
});
app.delete('/orders', (req, res) => res.send('deleted'));

async function main() {
  const client = new XdsClient(); // It reads GRPC_XDS_BOOTSTRAP.
  const { PORT = 8080, HOST } = process.env;
  const served = await serve(client, http.createServer(app), { port: Number(PORT), host: HOST });
  await served.ready();
  console.log(`serving on ${served.port}`);
  process.once('SIGTERM', () => served.close().then(() => client.close()));
}

main();
