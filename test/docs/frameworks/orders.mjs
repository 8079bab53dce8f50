// What the code generators of Connect and nice-grpc would make of orders.proto.
import { create, createFileRegistry, fromBinary, toBinary } from '@bufbuild/protobuf';
import { FileDescriptorProtoSchema } from '@bufbuild/protobuf/wkt';

const STRING = 9;
const method = { name: 'Get', inputType: '.shop.Text', outputType: '.shop.Text' };
const file = create(FileDescriptorProtoSchema, {
  name: 'orders.proto',
  syntax: 'proto3',
  package: 'shop',
  messageType: [
    { name: 'Text', field: [{ name: 'value', jsonName: 'value', number: 1, type: STRING }] },
  ],
  service: [{ name: 'Orders', method: [method] }],
});
const registry = createFileRegistry(file, () => undefined);
const Text = registry.getMessage('shop.Text');

export const Orders = registry.getService('shop.Orders');
export const OrdersDefinition = {
  get: {
    path: '/shop.Orders/Get',
    requestStream: false,
    responseStream: false,
    requestDeserialize: bytes => fromBinary(Text, bytes),
    responseSerialize: fields => toBinary(Text, create(Text, fields)),
    options: {},
  },
};
