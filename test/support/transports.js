'use strict';

// One story, told over every transport, against whichever management server a test supplies.

const fs = require('node:fs');
const YAML = require('yaml');
const { cluster, endpoints, routes, service } = require('xds-mesh/testing');
const { startBackends } = require('./backend');
const { until } = require('./caller');
const envoy = require('./envoy');
const { scratch } = require('./scratch');

const KINDS = ['Listeners', 'Routes', 'Clusters', 'Endpoints'];
const TYPE_URLS = service('any', []).map(resource => resource['@type']);
const FILE_FORMATS = ['json', 'yaml', 'pb'];
const all = via => KINDS.map(() => via);

/** How each of the four kinds arrives, and the variant of ADS if that is used. */
const TRANSPORTS = {
  'JSON files': { via: all('json') },
  'YAML files': { via: all('yaml') },
  'binary files': { via: all('pb') },
  REST: { via: all('REST') },
  'State of the World on ADS': { via: all('ADS'), ads: 'GRPC' },
  'Delta on ADS': { via: all('ADS'), ads: 'DELTA_GRPC' },
  "State of the World on each type's own service": { via: all('GRPC') },
  "Delta on each type's own service": { via: all('DELTA_GRPC') },
  'a file, REST, ADS and a Delta service': {
    via: ['yaml', 'REST', 'ADS', 'DELTA_GRPC'],
    ads: 'GRPC',
  },
  'a service, Delta ADS, REST and a file': {
    via: ['GRPC', 'ADS', 'REST', 'pb'],
    ads: 'DELTA_GRPC',
  },
  'a static Listener and clusters, with a file and REST': {
    via: ['static', 'yaml', 'static', 'REST'],
  },
};

/** The gRPC method or REST path that a kind must use, if it uses the server. */
function methodFor(kind, via, ads) {
  const prefix = { GRPC: 'Stream', DELTA_GRPC: 'Delta' };
  if (via === 'ADS') return `${prefix[ads]}AggregatedResources`;
  if (via === 'REST') return `/v3/discovery:${kind.toLowerCase()}`;
  return prefix[via] ? prefix[via] + kind : [];
}

async function runOver(t, server, { via, ads }) {
  const [blue, green, red, gold] = await startBackends(t, 'blue', 'green', 'red', 'gold');
  const file = scratch(t);
  const pathOf = i => file(`${KINDS[i]}.${via[i]}`);
  const [lds, rds, cds, eds] = via.map((each, i) => {
    if (each === 'static') return undefined;
    if (!FILE_FORMATS.includes(each)) return envoy.configSource(each);
    return { path_config_source: { path: pathOf(i) }, resource_api_version: 'V3' };
  });
  const listenerFor = name =>
    envoy.socketListener('orders', {
      connectionManager: { rds: { route_config_name: name, config_source: rds } },
    });
  const clusterFor = (name, service_name = name) =>
    cluster(name, { eds_cluster_config: { eds_config: eds, service_name } });

  const state = {
    listeners: [listenerFor('main')],
    routes: [routes('main', 'one'), routes('spare', 'one')],
    clusters: [clusterFor('one'), clusterFor('two')],
    endpoints: [endpoints('one', [blue]), endpoints('two', [red]), endpoints('three', [gold])],
  };
  let version = 0;
  /** Each kind goes to its own source alone, so that no other could supply it. */
  const publish = async () => {
    const served = [];
    version++;
    for (const [i, resources] of Object.values(state).entries()) {
      if (FILE_FORMATS.includes(via[i])) {
        const response = { version_info: String(version), type_url: TYPE_URLS[i], resources };
        const write = { json: JSON.stringify, yaml: YAML.stringify, pb: server.encode }[via[i]];
        fs.renameSync(file('next', await write(response)), pathOf(i));
      } else if (via[i] !== 'static') {
        served.push(resources);
      }
    }
    await server.set(served);
  };
  await publish();

  const { dial, warnings } = envoy.startEnvoyClient(t, file, {
    node: server.node,
    static_resources: {
      listeners: (lds ? [] : state.listeners).map(envoy.inline),
      clusters: [...envoy.managementClusters(server), ...(cds ? [] : state.clusters)].map(
        envoy.inline,
      ),
    },
    dynamic_resources: {
      ads_config: ads && envoy.apiSource(ads),
      lds_config: lds,
      cds_config: cds,
    },
  });
  const orders = dial('orders');
  t.equal(await orders.whoAnswers(), 'blue');

  const load = orders.startLoad({ concurrency: 1 });
  const change = async (kind, index, resource, backend) => {
    state[kind][index] = resource;
    await publish();
    await load.more(1, backend.name);
    t.equal(await orders.whoAnswers(), backend.name, `a change of ${kind} moves calls`);
  };
  await change('endpoints', 0, endpoints('one', [green]), green);
  await change('routes', 0, routes('main', 'two'), red);
  if (cds) await change('clusters', 1, clusterFor('two', 'three'), gold);
  if (lds) await change('listeners', 0, listenerFor('spare'), green);

  t.strictSame((await load.stop()).failures, []);
  t.strictSame(warnings, []);
  const expected = new Set(KINDS.flatMap((kind, i) => methodFor(kind, via[i], ads)));
  await until(() => new Set(server.methods()).size >= expected.size, 'every method');
  t.strictSame([...new Set(server.methods())].sort(), [...expected].sort());
}

/**
 * `startServer(t)` resolves with `port`, `restPort`, `node`, `set(resources)`, `methods()` (the
 * gRPC methods and REST paths used so far) and `encode(response)` (proto-JSON to bytes).
 */
function testEveryTransport(t, startServer) {
  t.test('static resources alone route a call', async t => {
    const [blue] = await startBackends(t, 'blue');
    const { dial, warnings } = envoy.startEnvoyClient(t, scratch(t), {
      static_resources: {
        listeners: [envoy.inline(envoy.socketListener('orders', { routes: routes('main') }))],
        clusters: [envoy.inline(envoy.staticCluster('main', [blue]))],
      },
    });
    t.equal(await dial('orders').whoAnswers(), 'blue');
    t.strictSame(warnings, []);
  });
  for (const [name, transport] of Object.entries(TRANSPORTS)) {
    t.test(`calls follow each update, and none fails, over ${name}`, async t => {
      await runOver(t, await startServer(t), transport);
    });
  }
}

module.exports = { testEveryTransport };
