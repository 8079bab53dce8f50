'use strict';

const { AS_CART, AS_WEB, everyProtocol } = require('../requests');

module.exports = [
  {
    name: 'with no policy, a caller with a sidecar comes in over mutual TLS',
    requests: everyProtocol('cart-v1', '{pod}', AS_CART),
  },
  {
    name: 'with no policy, a caller outside the mesh comes in as it is',
    requests: everyProtocol('legacy', '{ip}', undefined),
  },
  {
    name: 'with no policy, calls to a pod with a sidecar go over mutual TLS',
    requests: everyProtocol('{pod}', 'cart', AS_WEB, { http: 80 }),
  },
  {
    name: 'with no policy, calls to a pod outside the mesh go as they are',
    requests: everyProtocol('{pod}', 'legacy', undefined, { grpc: 9000 }),
  },
];
