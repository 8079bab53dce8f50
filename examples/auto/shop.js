// A stand-in for the code that you would generate from a .proto file.
const grpc = require('@grpc/grpc-js');

const hello = {
  path: '/shop.Shop/Hello',
  requestSerialize: Buffer.from,
  requestDeserialize: String,
  responseSerialize: Buffer.from,
  responseDeserialize: String,
};

exports.Shop = grpc.makeGenericClientConstructor({ hello }, 'shop.Shop');
