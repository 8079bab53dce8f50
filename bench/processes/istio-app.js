// An Express service that makes one call out for each request. It knows nothing of any mesh.
const http = require('node:http');
const express = require('express');

const [upstream, library] = process.argv.slice(2);
const agent = new http.Agent({ keepAlive: true });

const CALLS = {
  http: url =>
    new Promise((resolve, reject) => {
      const read = response => {
        let text = '';
        response.setEncoding('utf8').on('data', chunk => (text += chunk));
        response.on('end', () => resolve(text)).on('error', reject);
      };
      http.get(url, { agent }, read).on('error', reject);
    }),
  fetch: async url => (await fetch(url)).text(),
};

const app = express();
app.get('/orders/:id', async ({ params: { id } }, response) => {
  response.json({ id, cart: JSON.parse(await CALLS[library](`${upstream}/carts/${id}`)) });
});
app.listen(8080).keepAliveTimeout = 600_000;
