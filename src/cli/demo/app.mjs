import grpc from '@grpc/grpc-js';
import { once } from 'node:events';
import http from 'node:http';
import net from 'node:net';
import { text } from 'node:stream/consumers';
import { promisify } from 'node:util';

const METHOD = '/demo.Shop/WhoAnswers';
const insecure = grpc.credentials.createInsecure();
const orders = new grpc.Client('orders:50051', insecure);
const call = promisify(orders.makeUnaryRequest).bind(orders);
const get = url => once(http.request(url).end(), 'response');

const pages = {
  '/': () => 'served',
  '/fetch': async () => (await fetch('http://cart/')).text(),
  '/request': async () => text(...(await get('http://cart/'))),
  '/grpc': () => call(METHOD, Buffer.from, String, 'hello'),
  '/tcp': () => text(net.connect(7000, 'stock')),
};
const web = http.createServer(async (request, response) => {
  try {
    response.end(await pages[request.url]());
  } catch (error) {
    response.writeHead(502).end(String(error.cause ?? error));
  }
});
await once(web.listen(0), 'listening');

const rpc = new grpc.Server();
const answer = (_call, reply) => reply(null, 'served');
rpc.register(METHOD, answer, Buffer.from, String, 'unary');
const bind = promisify(rpc.bindAsync).bind(rpc);
const plaintext = grpc.ServerCredentials.createInsecure();
const port = await bind('0.0.0.0:0', plaintext);
console.log(`HTTP on ${web.address().port}, gRPC on ${port}`);
