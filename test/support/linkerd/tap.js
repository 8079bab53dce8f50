'use strict';

const http2 = require('node:http2');
const { dialAsSidecar } = require('./sockets');
const { decode, encode, frame, onFrames } = require('./wire');

/**
 * Calls `Observe`. `dial` is as for `dialAsSidecar`. `events` fills as they come; `accepted` gives
 * the response's headers, and `ended` its `{ code, details }`, with no code if the stream was cut.
 */
async function observe(t, dial, request) {
  const connection = await dialAsSidecar(dial);
  const session = http2.connect('http://tap', { createConnection: () => connection });
  session.on('error', () => {});
  t.teardown(() => session.destroy());
  const stream = session.request({
    ':method': 'POST',
    ':path': '/io.linkerd.proxy.tap.Tap/Observe',
    'content-type': 'application/grpc',
    te: 'trailers',
  });
  stream.on('error', () => {}).end(frame(encode('tap.ObserveRequest', request)));
  const events = [];
  onFrames(stream, bytes => events.push(decode('tap.TapEvent', bytes)));
  const status = {};
  const note = headers => {
    if (headers['grpc-status'] === undefined) return;
    status.code = Number(headers['grpc-status']);
    status.details = decodeURIComponent(headers['grpc-message'] ?? '');
  };
  stream.on('response', note).on('trailers', note);
  return {
    events,
    stream,
    accepted: new Promise(resolve => stream.on('response', resolve).on('close', resolve)),
    ended: new Promise(resolve => stream.on('close', () => resolve(status))),
    cancel: () => stream.close(http2.constants.NGHTTP2_CANCEL),
  };
}

module.exports = { observe };
