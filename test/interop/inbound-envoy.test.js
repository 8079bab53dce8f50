'use strict';

// The same Listeners and requests go to real Envoy in front of an application, and to `serve`.

const { once } = require('node:events');
const fs = require('node:fs');
const net = require('node:net');
const t = require('tap');
const { serve, XdsClient } = require('xds-mesh');
const { inline, staticCluster } = require('../support/envoy');
const { listen } = require('./envoy/backends');
const { Application, startServices } = require('./envoy/inbound/application');
const { SERVICES, ...SECURITY } = require('./envoy/inbound/cases/security');
const { compare, STATED } = require('./envoy/inbound/differences');
const { exchange } = require('./envoy/inbound/exchange');
const { startEnvoy } = require('./envoy/process');

t.setTimeout(300_000);

/**
 * Each group has a Listener's fields, or a function that gives them for its port, and `requests`. It
 * may have a `host` on loopback, and the `kind` of its application.
 */
const GROUPS = Object.entries({
  ...require('./envoy/inbound/cases/connections'),
  ...require('./envoy/inbound/cases/http'),
  ...SECURITY,
}).map(([name, group]) => ({ name, host: '127.0.0.1', kind: 'http', ...group }));
/** The kind of application behind each cluster. */
const KINDS = { a: 'http', tcp: 'tcp', greeter: 'greeter' };
const WITH_TRAILERS = { http_protocol_options: { enable_trailers: true } };
const skip = !process.env.ENVOY_BIN && 'set ENVOY_BIN to the path of an Envoy binary';

/** A Listener may match on its own port, so each port is chosen before its Listener is written. */
async function freePorts(groups) {
  const servers = groups.map(({ host }) => net.createServer().listen(0, host));
  await Promise.all(servers.map(server => once(server, 'listening')));
  const ports = servers.map(server => server.address().port);
  await Promise.all(servers.map(server => once(server.close(), 'close')));
  return ports;
}

function bootstrapOf(groups, ports, clusters) {
  const listeners = groups.map(({ name, host, listener }, i) => ({
    name,
    address: { socket_address: { address: host, port_value: ports[i] } },
    traffic_direction: 'INBOUND',
    ...(typeof listener === 'function' ? listener(ports[i]) : listener),
  }));
  return { node: { id: 'sidecar', cluster: 'test' }, static_resources: { listeners, clusters } };
}

function titleOf({ method, path, headers, raw, over, from, preface, tls, note }) {
  const how = { over, from, preface: preface?.toString('latin1'), sni: tls?.sni, alpn: tls?.alpn };
  const parts = [note, raw ?? `${method} ${path}`, headers, { ...how, tls: tls && true }];
  return JSON.stringify(parts.filter(Boolean), (_, value) => value?.slice?.(0, 80) ?? value);
}

t.test('the docs list every stated difference from Envoy', async t => {
  const page = fs.readFileSync(require.resolve('../../docs/compatibility.md'), 'utf8');
  for (const name of Object.keys(STATED)) t.ok(page.includes(`| ${name} `), name);
});

t.test('`serve` treats callers as Envoy does', { skip }, async t => {
  const application = new Application();
  const services = await startServices(t, SERVICES);
  const clustersAt = ports => [
    ...Object.keys(KINDS).map((name, i) =>
      inline(staticCluster(name, [`127.0.0.1:${ports[i]}`], WITH_TRAILERS)),
    ),
    ...services.clusters,
  ];
  const servers = Object.values(KINDS).map(kind => application[kind]());
  const behind = clustersAt(await Promise.all(servers.map(server => listen(t, server))));
  const ports = await freePorts(GROUPS);
  const envoy = await startEnvoy(bootstrapOf(GROUPS, ports, behind));
  t.teardown(envoy.stop);

  async function startOurs(t, group) {
    const [port] = await freePorts([group]);
    const bootstrap = bootstrapOf([group], [port], clustersAt(servers.map(() => port)));
    const client = new XdsClient({ bootstrap, logger: { warn() {} } });
    const served = await serve(client, application[group.kind](), { port, host: group.host });
    t.teardown(() => served.close({ graceMs: 0 }).then(() => client.close()));
    await served.ready();
    return port;
  }

  const counts = new Map(Object.keys(STATED).map(name => [name, 0]));
  let [total, same] = [0, 0];
  for (const group of GROUPS) {
    await t.test(group.name, async t => {
      const own = await startOurs(t, group);
      for (const request of group.requests) {
        const through = port => exchange({ ...group, port }, application, services, request);
        const theirs = await through(envoy.ports[group.name]);
        const ours = await through(own);
        // Envoy's status shows that the case still tests what it was written for.
        const isAsExpected = t.strictSame(...compare(theirs, ours, request), titleOf(request));
        const { stated } = request;
        total++;
        if (stated) counts.set(stated.name, counts.get(stated.name) + 1);
        else if (isAsExpected) same++;
      }
    });
  }
  t.comment(`Envoy ${envoy.version}: ${total} requests to ${GROUPS.length} Listeners`);
  t.comment(`${same} are the same`);
  for (const [name, count] of counts) t.ok(count > 0, `${count} differ in: ${name}`);
});
