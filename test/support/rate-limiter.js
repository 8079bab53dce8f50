'use strict';

const fs = require('node:fs');
const path = require('node:path');
const grpc = require('@grpc/grpc-js');
const protobuf = require('protobufjs');

const PROTO = path.join(__dirname, '../../proto');
const METHOD = '/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit';
const files = fs.readdirSync(PROTO).filter(file => file.endsWith('.proto'));
const root = protobuf.loadSync(files.map(file => path.join(PROTO, file)));
const Request = root.lookupType('envoy.service.ratelimit.v3.RateLimitRequest');
const Response = root.lookupType('envoy.service.ratelimit.v3.RateLimitResponse');

/**
 * A Rate Limit Service on loopback, which the resource builders take as a backend.
 *
 * `answer` is what it says: a RateLimitResponse, bytes, an Error with a `code`, or undefined for
 * silence. `requests` has `{ domain, descriptors, metadata, authority, cancelled }` for each call,
 * with each descriptor as text such as `user=ann,plan=free*3`.
 */
async function startRateLimiter(t, credentials = grpc.ServerCredentials.createInsecure()) {
  const limiter = { answer: { overallCode: 'OK' }, requests: [], port: 0 };
  const describe = ({ entries, hitsAddend, limit }) =>
    entries.map(({ key, value }) => `${key}=${value}`) +
    (hitsAddend ? `*${hitsAddend.value}` : '') +
    (limit ? ` ${limit.requestsPerUnit} per unit ${limit.unit}` : '');
  const handle = (call, reply) => {
    const { domain, descriptors } = call.request;
    const seen = {
      domain,
      descriptors: descriptors.map(describe),
      metadata: call.metadata.getMap(),
      authority: call.getHost(),
    };
    limiter.requests.push(seen);
    const { answer } = limiter;
    if (answer instanceof Error) reply(answer);
    else if (answer) reply(null, answer);
    else call.on('cancelled', () => (seen.cancelled = true));
  };
  const encode = answer =>
    Buffer.isBuffer(answer) ? answer : Response.encode(Response.fromObject(answer)).finish();

  let server;
  limiter.stop = () => server.forceShutdown();
  limiter.start = async () => {
    server = new grpc.Server();
    server.register(METHOD, handle, encode, bytes => Request.decode(bytes), 'unary');
    limiter.port = await new Promise((resolve, reject) =>
      server.bindAsync(`127.0.0.1:${limiter.port}`, credentials, (error, port) =>
        error ? reject(error) : resolve(port),
      ),
    );
    limiter.address = `127.0.0.1:${limiter.port}`;
  };
  await limiter.start();
  t.teardown(limiter.stop);
  return limiter;
}

module.exports = { startRateLimiter };
