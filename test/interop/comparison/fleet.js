'use strict';

// One go-control-plane, a few backends, and the clients to compare, behind one interface.
const { once } = require('node:events');
const { status } = require('@grpc/grpc-js');
const { XdsClient, register } = require('xds-mesh');
const { DEFAULT_PATH, startBackend } = require('../../support/backend');
const { PATIENCE_MS, createCaller, until } = require('../../support/caller');
const { startGoControlPlane } = require('../support/control-plane');
const { GoTool } = require('../support/go');

const CONCURRENCY = 16;
let lastId = 0;

function bootstrapOf(controlPlane, name, apiType) {
  const bootstrap = controlPlane.bootstrap(apiType);
  bootstrap.node.cluster = name;
  bootstrap.xds_servers[0].server_features.push('trusted_xds_server');
  return bootstrap;
}

function grpcGo(t, controlPlane) {
  const name = 'grpc-go';
  const tool = new GoTool('client', [], {
    GRPC_XDS_BOOTSTRAP: '',
    GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(bootstrapOf(controlPlane, name)),
    GRPC_EXPERIMENTAL_XDS_AUTHORITY_REWRITE: 'true',
    // Resolving localhost must not ask a DNS server for anything.
    GRPC_ENABLE_TXT_SERVICE_CONFIG: 'false',
  });
  t.teardown(() => tool.close());
  return {
    name,
    side: 'go',
    xxh64: async texts => (await tool.send('xxh64', texts)).map(BigInt),
    async dial(t, target) {
      await tool.send('dial', { target });
      t.teardown(() => tool.send('close', { target }));
      return async calls => {
        const batch = `batch ${++lastId}`;
        const done = once(tool, batch);
        await tool.send('calls', { target, batch, concurrency: CONCURRENCY, calls });
        return (await done)[0].outcomes;
      };
    },
  };
}

function xdsMesh(name, apiType, controlPlane) {
  return {
    name,
    side: 'ours',
    dial(t, target) {
      // grpc-go also has an xDS client for each target, so no scenario sees another's resources.
      const bootstrap = bootstrapOf(controlPlane, name, apiType);
      const client = new XdsClient({ bootstrap, logger: { warn() {} } });
      t.teardown(() => client.close());
      register({ client });
      const caller = createCaller(t, target);
      return async calls => {
        const outcomes = [];
        const queue = calls.entries();
        const work = async () => {
          for (const [i, call] of queue) {
            const started = performance.now();
            outcomes[i] = await caller.call(call);
            outcomes[i].elapsedMs = performance.now() - started;
          }
        };
        await Promise.all(Array.from({ length: Math.min(calls.length, CONCURRENCY) }, work));
        return outcomes;
      };
    },
  };
}

/** With defaults, and with an id by which a backend counts its attempts if it is to fail. */
function completeCall({ metadata = {}, ...call }) {
  const lists = Object.entries(metadata).map(([key, values]) => [key, [values].flat()]);
  if (metadata['fail-with']) lists.push(['call-id', [String(++lastId)]]);
  const defaults = { path: DEFAULT_PATH, timeoutMs: PATIENCE_MS };
  return { ...defaults, ...call, metadata: Object.fromEntries(lists) };
}

/** `result` is the backend that answered, or the name of the status. go/backends.go has the rest. */
function describeOutcome({ code, details, trailers, elapsedMs }) {
  return {
    result: code === status.OK ? (trailers.backend ?? 'OK') : status[code],
    attempts: Number(trailers.attempts ?? 0),
    authority: trailers['seen-authority'],
    // Scenarios use multiples of 100 s, so time spent on the way cannot change the answer.
    deadlineS: Math.round(trailers['seen-timeout-ms'] / 100_000) * 100,
    elapsedMs,
    details,
  };
}

async function startFleet(t) {
  const controlPlane = await startGoControlPlane(t);
  const servers = new GoTool('backends');
  t.teardown(() => servers.close());
  const backends = {};
  for (const name of 'abcdef') {
    const port = await servers.send('start', name);
    backends[name] = { name, port, address: `127.0.0.1:${port}` };
  }
  // Go's server resets a stream at its deadline, and grpc-js reads that as CANCELLED if it comes
  // before its own timer. This one never answers, and ends calls with a status.
  backends.stuck = await startBackend(t, 'stuck');
  backends.stuck.hold();
  const clients = [
    grpcGo(t, controlPlane),
    xdsMesh('xds-mesh', 'GRPC', controlPlane),
    xdsMesh('xds-mesh on Delta', 'DELTA_GRPC', controlPlane),
  ];

  /** A channel of each client, open until the test ends. */
  const dial = async (t, name) => {
    const channels = [];
    for (const client of clients) {
      const send = await client.dial(t, `xds:///${name}`);
      const calls = async list => (await send(list.map(completeCall))).map(describeOutcome);
      channels.push({ name: client.name, side: client.side, calls });
    }
    return channels;
  };

  /** Publishes, and resolves with each client's NACK text for that type, or null for an ACK. */
  const verdicts = async (resources, typeUrl) => {
    const [requestsBefore, responsesBefore] = [
      controlPlane.requests.length,
      controlPlane.responses.length,
    ];
    const version = await controlPlane.setSnapshot(resources);
    const onStreamOf = a => b => a.variant === b.variant && a.stream === b.stream;
    const replyOf = name => {
      const { requests, responses } = controlPlane;
      const isTheirs = onStreamOf(requests.findLast(request => request.client === name));
      const sent = responses
        .slice(responsesBefore)
        .find(r => isTheirs(r) && r.typeUrl === typeUrl && r.version === version);
      return (
        sent && requests.slice(requestsBefore).find(r => isTheirs(r) && r.nonce === sent.nonce)
      );
    };
    const errors = {};
    for (const { name } of clients) {
      errors[name] = (await until(() => replyOf(name), `a reply from ${name}`)).error;
    }
    return errors;
  };

  return { controlPlane, servers, backends, dial, verdicts, xxh64: clients[0].xxh64 };
}

module.exports = { startFleet };
