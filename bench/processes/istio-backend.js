// The service that the application calls.
const http = require('node:http');

const server = http.createServer((request, response) => {
  response.setHeader('content-type', 'application/json');
  response.end(JSON.stringify({ path: request.url, items: 3 }));
});
server.listen(8080).keepAliveTimeout = 600_000;
