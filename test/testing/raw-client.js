// A discovery stream with no logic of its own, to see exactly what a control plane sends.
const { on } = require('node:events');
const grpc = require('@grpc/grpc-js');
const { root, typeOf } = require('../../dist/wire/json');

const ADS = '/envoy.service.discovery.v3.AggregatedDiscoveryService';
const Wrapper = root.lookupType('envoy.service.discovery.v3.Resource');

function summarize(entry) {
  if (entry.type_url?.endsWith('.Resource')) return summarize(Wrapper.decode(entry.value));
  const body = entry.type_url ? entry : entry.resource;
  const decoded = entry.name ? {} : typeOf(body.type_url).decode(body.value);
  return {
    name: entry.name ?? decoded.name ?? decoded.clusterName,
    version: entry.version,
    bytes: body?.value,
    ttlMs: entry.ttl ? Number(entry.ttl.seconds) * 1000 + entry.ttl.nanos / 1e6 : undefined,
  };
}

function openStream(t, controlPlane, apiType, path) {
  const prefix = apiType === 'GRPC' ? '' : 'Delta';
  const Request = root.lookupType(`${prefix}DiscoveryRequest`);
  const Response = root.lookupType(`${prefix}DiscoveryResponse`);
  const client = new grpc.Client(controlPlane.address, grpc.credentials.createInsecure(), {
    'grpc.use_local_subchannel_pool': 1,
    'grpc.max_receive_message_length': -1,
  });
  const call = client.makeBidiStreamRequest(
    path ?? `${ADS}/${prefix || 'Stream'}AggregatedResources`,
    request => (Buffer.isBuffer(request) ? request : Request.encode(request).finish()),
    bytes => Response.decode(bytes),
  );
  call.on('error', () => {});
  const responses = on(call, 'data');
  let probes = 0;
  t.teardown(() => {
    call.cancel();
    client.close();
  });

  const stream = {
    status: new Promise(resolve => call.on('status', resolve)),
    send: request => call.write(request),
    cancel: () => call.cancel(),
    async next() {
      const [response] = (await responses.next()).value;
      const resources = response.resources.map(summarize);
      return {
        typeUrl: response.typeUrl,
        nonce: response.nonce,
        version: response.versionInfo,
        resources,
        names: resources.map(({ name }) => name),
        removed: response.removedResources ?? [],
      };
    },
    /** Everything sent so far. A wildcard for a new type is always answered, which marks the end. */
    async drain() {
      const typeUrl = `probe/${probes++}`;
      stream.send({ typeUrl });
      const seen = [];
      for (let r = await stream.next(); r.typeUrl !== typeUrl; r = await stream.next())
        seen.push(r);
      return seen;
    },
    /** Sends a request, and returns the responses that it caused. */
    ask(request) {
      stream.send(request);
      return stream.drain();
    },
  };
  return stream;
}

module.exports = { openStream };
