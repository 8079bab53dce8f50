'use strict';

// Requests that several areas make.

const AS_CART = /URI=spiffe:\/\/cluster\.local\/ns\/shop\/sa\/cart$/;
const AS_WEB = /URI=spiffe:\/\/cluster\.local\/ns\/shop\/sa\/web$/;
const ECHO = /^hello case-\w+\n$/;

const calledBy = identity => [{ headers: { 'x-forwarded-client-cert': identity } }];

/** One request of each protocol to `host`, whose application must see the caller's `identity`. */
function everyProtocol(from, host, identity, { http = 8080, grpc = 7070 } = {}) {
  const seen = calledBy(identity);
  const ok = { status: 200, body: 'ok', seen };
  return [
    { url: `http://${host}:${http}/items?page=2`, expect: ok },
    { url: `http://${host}:${http}/items`, via: 'fetch', expect: ok },
    {
      url: `http://${host}:${http}/items`,
      method: 'POST',
      body: 'a new item',
      reply: { status: 201, headers: { 'set-cookie': ['a=1', 'b=2'] } },
      expect: { status: 201, seen: [{ body: 'a new item' }] },
    },
    { url: `http://${host}:8081/items`, via: 'http2', expect: ok },
    { url: `ws://${host}:${http}/chat`, expect: { status: 101, body: 'hello', code: 1000, seen } },
    { url: `grpc://${host}:${grpc}`, expect: { code: 0, body: 'ok', seen } },
    {
      url: `grpc://${host}:${grpc}`,
      reply: { code: 5, details: 'no such item', trailers: { 'x-why': 'sold' } },
      expect: { code: 5, details: 'no such item', trailers: { 'x-why': 'sold' } },
    },
    { url: `grpc://${host}:${grpc}`, messages: ['a', 'b'], expect: { code: 0, body: 'ab', seen } },
    { url: `tcp://${host}:6379`, expect: { body: ECHO } },
    { url: `https://${host}:8443/`, expect: { ...ok, seen: calledBy(undefined) } },
  ].map(request => ({ from, ...request }));
}

module.exports = { AS_CART, AS_WEB, everyProtocol };
