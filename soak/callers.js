'use strict';

// One way to call for each protocol. Each sends a text, and resolves with the backend's answer.
const grpc = require('@grpc/grpc-js');
const { request } = require('undici');
const { XdsChannelCredentials, register } = require('xds-mesh');
const { MeshDispatcher } = require('xds-mesh/http');
const { PATIENCE_MS } = require('./wait');

/** A google.protobuf.StringValue of under 128 bytes. */
const encode = text => Buffer.from(`\n${String.fromCharCode(text.length)}${text}`, 'latin1');
const decode = bytes => bytes.toString('latin1', 2);

function createCallers(client) {
  register({ client });
  const credentials = new XdsChannelCredentials(grpc.credentials.createInsecure());
  const channel = new grpc.Client('xds:///grpc', credentials, { 'grpc.enable_http_proxy': 0 });
  const dispatcher = new MeshDispatcher({ client });

  const overGrpc = (route, text) =>
    new Promise((resolve, reject) => {
      const metadata = new grpc.Metadata();
      metadata.set('x-route', route);
      const options = { deadline: Date.now() + PATIENCE_MS };
      const done = (error, answer) => (error ? reject(error) : resolve(answer));
      channel.makeUnaryRequest('/soak.Echo/Say', encode, decode, text, metadata, options, done);
    });

  const overHttp = host => async (route, text) => {
    const options = { dispatcher, method: 'POST', headers: { 'x-route': route }, body: text };
    const { statusCode, body } = await request(`http://${host}/say`, options);
    const answer = await body.text();
    if (statusCode !== 200) throw new Error(`status ${statusCode}: ${answer}`);
    return answer;
  };

  return {
    callers: { grpc: overGrpc, http1: overHttp('http1'), http2: overHttp('http2') },
    close() {
      channel.close();
      return dispatcher.close();
    },
  };
}

module.exports = { createCallers };
