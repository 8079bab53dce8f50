'use strict';

// Connect and grpc-js, each speaking HTTP/2 on a socket that the mesh carries.
const { once } = require('node:events');
const http2 = require('node:http2');
const net = require('node:net');
const { create, createFileRegistry } = require('@bufbuild/protobuf');
const { FileDescriptorProtoSchema } = require('@bufbuild/protobuf/wkt');
const { Code, ConnectError, createClient } = require('@connectrpc/connect');
const connectNode = require('@connectrpc/connect-node');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { connect } = require('xds-mesh');
const { route, routes, service } = require('xds-mesh/testing');
const { createCaller, until } = require('../../support/caller');
const { serve } = require('../../support/http-upstream');
const { ORDERS } = require('../../support/http2-callers');
const { startMesh } = require('../../support/mesh');

const STRING = 9;
const types = { inputType: '.shop.Text', outputType: '.shop.Text' };
const file = create(FileDescriptorProtoSchema, {
  name: 'orders.proto',
  syntax: 'proto3',
  package: 'shop',
  messageType: [
    { name: 'Text', field: [{ name: 'value', jsonName: 'value', number: 1, type: STRING }] },
  ],
  service: [
    {
      name: 'Orders',
      method: [
        { name: 'Get', ...types },
        { name: 'Chat', ...types, clientStreaming: true, serverStreaming: true },
        { name: 'Unrouted', ...types },
      ],
    },
  ],
});
const Orders = createFileRegistry(file, () => undefined).getService('shop.Orders');

/** A Connect server, which speaks gRPC too. `held` has the signal of each call that says `hold`. */
async function start(t) {
  const held = [];
  const handlers = {
    async get({ value }, { signal, responseTrailer }) {
      if (value === 'missing') throw new ConnectError('no such order', Code.NotFound);
      if (value === 'hold' && held.push(signal)) await once(signal, 'abort');
      responseTrailer.set('x-cost', '3');
      return { value: `got ${value}` };
    },
    async *chat(messages) {
      for await (const { value } of messages) yield { value: value.toUpperCase() };
    },
  };
  const adapter = connectNode.connectNodeAdapter({ routes: to => to.service(Orders, handlers) });
  const backend = await serve(t, http2.createServer(adapter));
  const { controlPlane, xds } = await startMesh(t);
  const list = ['Get', 'Chat'].map(name =>
    route(ORDERS, { match: { path: `/shop.Orders/${name}` } }),
  );
  await controlPlane.push(service(ORDERS, [backend]));
  await controlPlane.push(routes(ORDERS, list));
  return { held, dial: () => connect(ORDERS, { client: xds }) };
}

for (const [protocol, createTransport, unrouted] of [
  ['gRPC', connectNode.createGrpcTransport, { code: Code.Unimplemented, message: /no route/i }],
  [
    'Connect',
    connectNode.createConnectTransport,
    { code: Code.Unavailable, cause: { cause: { name: 'XdsError', code: 'NO_ROUTE' } } },
  ],
]) {
  t.test(`Connect's client calls through the mesh in the ${protocol} protocol`, async t => {
    const { held, dial } = await start(t);
    const baseUrl = `http://${ORDERS}`;
    const sessionManager = new connectNode.Http2SessionManager(
      baseUrl,
      {},
      { createConnection: dial },
    );
    t.teardown(() => sessionManager.abort());
    const orders = createClient(
      Orders,
      createTransport({ baseUrl, httpVersion: '2', sessionManager }),
    );

    let cost;
    const onTrailer = trailers => (cost = trailers.get('x-cost'));
    t.match(await orders.get({ value: '7' }, { onTrailer }), { value: 'got 7' });
    t.equal(cost, '3');
    await t.rejects(orders.get({ value: 'missing' }), { code: Code.NotFound });
    await t.rejects(orders.unrouted({}), unrouted);

    const heard = [];
    async function* inTurn() {
      for (const [i, value] of ['a', 'b', 'c'].entries()) {
        yield { value };
        await until(() => heard.length > i);
      }
    }
    for await (const { value } of orders.chat(inTurn())) heard.push(value);
    t.same(heard, ['A', 'B', 'C']);

    const caller = new AbortController();
    const cancelled = t.rejects(orders.get({ value: 'hold' }, caller), { code: Code.Canceled });
    await until(() => held.length === 1);
    caller.abort();
    await Promise.all([cancelled, until(() => held[0].aborted)]);
  });
}

t.test('grpc-js calls through the mesh with no resolver of ours', async t => {
  const { held, dial } = await start(t);
  const { connect: native } = net;
  // No server has this port, so a socket that is not replaced reaches nothing.
  net.connect = (address, connected) =>
    address.port === 1 ? dial().once('connect', connected) : native(address, connected);
  t.teardown(() => (net.connect = native));
  const channelOptions = { 'grpc.default_authority': ORDERS };
  const caller = createCaller(t, 'ipv4:127.0.0.1:1', { channelOptions });
  const text = value => Buffer.from([10, value.length, ...Buffer.from(value)]);
  const get = value => caller.call({ path: '/shop.Orders/Get', request: text(value) });

  t.match(await get('7'), { code: grpc.status.OK, name: 'got 7', trailers: { 'x-cost': '3' } });
  t.match(await get('missing'), { code: grpc.status.NOT_FOUND, details: 'no such order' });
  t.match(await caller.call(), { code: grpc.status.UNIMPLEMENTED, details: /no route/i });

  const same = bytes => bytes;
  const chat = caller.client.makeBidiStreamRequest('/shop.Orders/Chat', same, same);
  for (const value of ['a', 'b']) {
    chat.write(text(value));
    t.same(await once(chat, 'data'), [text(value.toUpperCase())]);
  }
  t.match(await once(chat.end(), 'status'), [{ code: grpc.status.OK }]);

  const call = get('hold');
  await until(() => held.length === 1);
  call.cancel();
  await until(() => held[0].aborted);
});
