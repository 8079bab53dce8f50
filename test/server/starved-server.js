'use strict';

// A server that uses up its descriptors, or gives them back, when its parent says so.
const { closeSync, openSync } = require('node:fs');
const { devNull } = require('node:os');
const { ServerCredentials } = require('@grpc/grpc-js');
const { XdsClient, XdsServer } = require('xds-mesh');
const { DEFAULT_PATH } = require('../support/backend');

const client = new XdsClient({ bootstrap: JSON.parse(process.argv[2]), logger: { warn() {} } });
const server = new XdsServer({ client });
server.register(DEFAULT_PATH, (_, reply) => reply(null, 'ok'), Buffer.from, Buffer.from, 'unary');
server.bindAsync('127.0.0.1:0', ServerCredentials.createInsecure(), () => {});

const taken = [];
process.on('message', message => {
  try {
    while (message === 'starve' && taken.length < 1000) taken.push(openSync(devNull, 'r'));
    for (const descriptor of taken.splice(0)) closeSync(descriptor);
  } catch (error) {
    if (error.code !== 'EMFILE') throw error;
  }
  process.send('done');
});
