'use strict';

// The Delta responses that a live istiod sent, which test/interop/istio/record wrote down. Its
// scenarios.js has the objects behind each phase.

const fs = require('node:fs');
const path = require('node:path');
const zlib = require('node:zlib');
const { fieldsAt, stringAt } = require('../../dist/wire/fields');

const RECORDINGS = path.join(__dirname, '../istio/recordings');
const DELTA_METHOD =
  '/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources';
/** In the order of a push. */
const TYPES = {
  CDS: 'type.googleapis.com/envoy.config.cluster.v3.Cluster',
  EDS: 'type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment',
  LDS: 'type.googleapis.com/envoy.config.listener.v3.Listener',
  RDS: 'type.googleapis.com/envoy.config.route.v3.RouteConfiguration',
  SDS: 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret',
};
const typeOf = typeUrl => Object.keys(TYPES).find(key => TYPES[key] === typeUrl);

/** Reads a DeltaDiscoveryResponse. `resources` has the bytes of each by its name. */
function readResponse(bytes) {
  const entries = fieldsAt(bytes, 2).map(each => [stringAt(each, 3), fieldsAt(each, 2, 2)[0]]);
  return {
    type: typeOf(stringAt(bytes, 4)),
    nonce: stringAt(bytes, 5),
    resources: new Map(entries),
    removed: fieldsAt(bytes, 6).map(String),
  };
}

/** The paths of field numbers to the names that a resource of each type leads to. */
const REFERENCES = {
  // The routes of a filter chain, the default chain and an API listener.
  LDS: [
    [3, 3, 4, 2, 3, 2],
    [25, 3, 4, 2, 3, 2],
    [19, 1, 2, 3, 2],
  ],
  // A route's cluster, and its weighted clusters.
  RDS: [
    [2, 3, 2, 1],
    [2, 3, 2, 3, 1, 1],
  ],
  // A cluster's endpoints.
  CDS: [[3, 2]],
};

function namesIn(type, bytes) {
  const found = REFERENCES[type].flatMap(numbers => fieldsAt(bytes, ...numbers)).map(String);
  // Other network filters have other things under the connection manager's numbers.
  return found.filter(name => /^[\w.|:*-]+$/.test(name));
}

const texts = new Map();
let networks = process.pid * 7;

/**
 * Reads a recording, with its addresses moved to a loopback network of its own, so that tests side
 * by side can listen on the same ports. `jwk` is the public key to put in its key sets. Each
 * replacement is as long as its original, which keeps the bytes valid.
 */
function loadRecording(name, { jwk } = {}) {
  if (!texts.has(name)) {
    const file = path.join(RECORDINGS, `${name}.json.br`);
    texts.set(name, zlib.brotliDecompressSync(fs.readFileSync(file)).toString());
  }
  const number = 100 + (networks++ % 900);
  const podNetwork = `127.${Math.floor(number / 10)}.${number % 10}.`;
  const { phases, ...rest } = JSON.parse(texts.get(name));
  const rewrite = text => {
    const moved = text.replaceAll('10.244.0.', podNetwork).replaceAll('10.96.0.', '127.9.0.');
    const { x, y } = rest.coordinates;
    return jwk ? moved.replaceAll(x, jwk.x).replaceAll(y, jwk.y) : moved;
  };
  const read = text => readResponse(Buffer.from(rewrite(text), 'latin1'));
  return {
    ...JSON.parse(rewrite(JSON.stringify(rest))),
    phases: Object.keys(phases),
    /** The responses of a phase, in the order in which they came. */
    responsesOf: phase => phases[phase].map(read),
  };
}

/** Gives, for each type, the resources that a client holds after these responses. */
function fold(responses) {
  const state = Object.fromEntries(Object.keys(TYPES).map(type => [type, new Map()]));
  for (const { type, resources, removed } of responses) {
    for (const [name, bytes] of resources) state[type].set(name, bytes);
    for (const name of removed) state[type].delete(name);
  }
  return state;
}

module.exports = {
  DELTA_METHOD,
  RECORDINGS,
  TYPES,
  fold,
  loadRecording,
  namesIn,
  readResponse,
  typeOf,
};
