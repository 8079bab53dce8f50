'use strict';

// Records what a live istiod sends through a real agent, for the tests in test/istio to replay. It
// needs what the rig needs. Secrets are never asked for, so no key or token is recorded.
//
//   node test/interop/istio/record [scenario...]

const fs = require('node:fs');
const path = require('node:path');
const zlib = require('node:zlib');
const grpc = require('@grpc/grpc-js');
const {
  DELTA_METHOD,
  RECORDINGS,
  TYPES,
  namesIn,
  readResponse,
} = require('../../../support/istio-recording');
const { encode } = require('../../../support/scripted-server');
const { Rig, toObjects } = require('../rig');
const { Shop } = require('../shop');
const { BACKENDS, COORDINATES, PORTS, SCENARIOS } = require('./scenarios');

const same = bytes => bytes;

/** A Delta stream that ACKs everything, and asks for whatever a resource names. */
class Recorder {
  responses = [];
  #asked = { LDS: new Set(), RDS: new Set(), CDS: new Set(), EDS: new Set() };

  /** Without `listeners`, it asks for every Cluster and Listener, as Envoy does. */
  constructor(socket, node, listeners) {
    this.isWildcard = !listeners;
    this.node = node;
    this.client = new grpc.Client(`unix://${socket}`, grpc.credentials.createInsecure());
    this.call = this.client.makeBidiStreamRequest(DELTA_METHOD, same, same);
    this.call.on('data', bytes => this.#receive(bytes));
    this.call.on('error', error => {
      if (!this.isClosed) throw error;
    });
    if (this.isWildcard) this.#send('CDS', {});
    this.#send('LDS', { resourceNamesSubscribe: listeners });
  }

  close() {
    this.isClosed = true;
    this.call.cancel();
    this.client.close();
  }

  #send(type, fields) {
    const request = { node: this.node, typeUrl: TYPES[type], ...fields };
    this.call.write(encode('envoy.service.discovery.v3.DeltaDiscoveryRequest', request));
    this.node = undefined;
  }

  #receive(bytes) {
    const { type, nonce, resources } = readResponse(bytes);
    this.responses.push(bytes);
    this.#send(type, { responseNonce: nonce });
    const next = { LDS: 'RDS', CDS: 'EDS', RDS: !this.isWildcard && 'CDS' }[type];
    if (!next) return;
    const named = new Set([...resources.values()].flatMap(each => namesIn(type, each)));
    const names = [...named].filter(name => !this.#asked[next].has(name));
    for (const name of names) this.#asked[next].add(name);
    if (names.length > 0) this.#send(next, { resourceNamesSubscribe: names });
  }
}

/** Turns JSON into a `google.protobuf.Value`. */
function toValue(json) {
  if (Array.isArray(json)) return { listValue: { values: json.map(toValue) } };
  if (typeof json !== 'object') {
    return { [`${typeof json === 'boolean' ? 'bool' : typeof json}Value`]: json };
  }
  const entries = Object.entries(json).map(([key, value]) => [key, toValue(value)]);
  return { structValue: { fields: Object.fromEntries(entries) } };
}

async function apply(shop, objects) {
  await shop.replace(objects);
  const pods = toObjects(objects).filter(each => each.kind === 'Pod');
  for (const { name } of pods.map(pod => pod.metadata).filter(each => BACKENDS[each.name])) {
    await shop.rig.setRunning({ name }, BACKENDS[name]);
  }
}

async function record(shop, { objects, phases, listeners, meshConfig, istiodEnv }) {
  const { rig } = shop;
  await shop.replace([]);
  await rig.stopIstiod();
  await rig.startIstiod(istiodEnv);
  await rig.setMeshConfig(meshConfig);
  await apply(shop, objects);
  const [pod] = await rig.startPods('front');
  const file = pod.path(`/etc/istio/proxy/${listeners ? 'grpc-bootstrap' : 'envoy-rev'}.json`);
  const bootstrap = await pod.waitFor('agent', () => JSON.parse(fs.readFileSync(file, 'utf8')));
  const { id, cluster, locality, metadata } = bootstrap.node;
  const node = { id, cluster, locality, metadata: toValue(metadata).structValue };

  const recorded = {};
  let recorder;
  for (const [name, own] of Object.entries(phases)) {
    await apply(shop, [objects, own]);
    if (!recorder) await rig.settle();
    recorder ??= new Recorder(pod.path('/etc/istio/proxy/XDS'), node, listeners?.(pod.ip));
    await rig.settle(['front']);
    recorded[name] = recorder.responses.splice(0).map(bytes => bytes.toString('latin1'));
    // istiod forgets a proxyless client's names when it asks for more, so each phase starts afresh.
    if (listeners) {
      recorder.close();
      recorder = undefined;
    }
  }
  recorder?.close();
  const pods = { ...BACKENDS, front: pod.ip };
  const { istioVersion } = rig;
  return {
    istioVersion,
    bootstrap,
    pods,
    ports: PORTS,
    coordinates: COORDINATES,
    phases: recorded,
  };
}

async function main(names) {
  const rig = await Rig.up();
  const shop = new Shop(rig);
  for (const name of names.length > 0 ? names : Object.keys(SCENARIOS)) {
    const text = JSON.stringify(await record(shop, SCENARIOS[name]));
    const bytes = zlib.brotliCompressSync(text);
    fs.writeFileSync(path.join(RECORDINGS, `${name}.json.br`), bytes);
    console.log(`${name}: ${bytes.length} bytes from Istio ${rig.istioVersion}`);
  }
  await rig.down();
}

main(process.argv.slice(2));
