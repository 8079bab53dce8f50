'use strict';

// Puts the same connections to `connect` and to a real Envoy with a sidecar's outbound Listeners. A PROXY
// header tells Envoy where each was going, as redirection would. Every address is on loopback.

const { once } = require('node:events');
const net = require('node:net');
const { Duplex } = require('node:stream');
const tls = require('node:tls');
const t = require('tap');
const { XdsClient, connect } = require('xds-mesh');
const { inline, staticCluster } = require('../support/envoy');
const outbound = require('../support/outbound');
const { httpInspector, manager, proxyProtocol, tlsInspector } = require('../support/sidecar');
const { LOOPBACK, startEnvoy } = require('./envoy/process');

const { blackHole, originalDstCluster, outboundListener, tcpChain, tcpListener } = outbound;
const BACKENDS = [
  'own',
  'port',
  'cart',
  'legacy',
  'raw',
  'exact',
  'wild',
  'alpn',
  'near',
  'nearer',
];

/** It answers the first bytes, whatever they are, with an HTTP response that names it. */
async function startNamer(t, name, host = '127.0.0.1', port = 0) {
  const reply = `HTTP/1.1 200 OK\r\nx-backend: ${name}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n`;
  const server = net.createServer(socket =>
    socket.on('error', () => {}).once('data', () => socket.end(reply)),
  );
  await once(server.listen(port, host), 'listening');
  t.teardown(() => server.close());
  return server.address().port;
}

function clientHello(options) {
  return new Promise(resolve => {
    const socket = new Duplex({ read() {}, write: hello => resolve(hello) });
    tls.connect({ socket, ...options }).on('error', () => {});
  });
}

function httpChain(hosts) {
  const virtual_hosts = Object.entries(hosts).map(([cluster, domains]) => ({
    name: cluster,
    domains,
    routes: [{ match: { prefix: '/' }, route: { cluster } }],
  }));
  const route_config = { virtual_hosts, ignore_port_in_host_matching: true };
  return {
    filter_chain_match: {
      transport_protocol: 'raw_buffer',
      application_protocols: ['http/1.1', 'h2c'],
    },
    filters: [manager('out', { route_config })],
  };
}

function listenersFor([web, secure, data, ranged]) {
  const range = (address_prefix, prefix_len) => ({
    prefix_ranges: [{ address_prefix, prefix_len }],
  });
  const sniffing = (hosts, otherwise) => ({
    listener_filters: [tlsInspector(), httpInspector()],
    filter_chains: [httpChain(hosts)],
    default_filter_chain: tcpChain(otherwise),
  });
  return [
    outboundListener(
      '0.0.0.0',
      web,
      sniffing({ cart: ['cart', '*.cart.shop'], passthrough: ['*'] }, 'passthrough'),
    ),
    outboundListener('127.0.0.2', web, sniffing({ legacy: ['*'] }, 'raw')),
    outboundListener('0.0.0.0', secure, {
      listener_filters: [tlsInspector()],
      filter_chains: [
        tcpChain('exact', { server_names: ['pay.example'] }),
        tcpChain('wild', { server_names: ['*.example'] }),
        tcpChain('alpn', { transport_protocol: 'tls', application_protocols: ['h2'] }),
      ],
      default_filter_chain: tcpChain('blackhole'),
    }),
    tcpListener('127.0.0.2', data, 'own'),
    tcpListener('0.0.0.0', data, 'port'),
    outboundListener('0.0.0.0', ranged, {
      filter_chains: [
        tcpChain('near', range('127.0.0.0', 24)),
        tcpChain('nearer', range('127.0.0.2', 32)),
      ],
    }),
  ].map(listener => ({ ...listener, bind_to_port: false }));
}

/** Gives the backend that answered, or "nobody". */
function ask(socket, bytes) {
  return new Promise(resolve => {
    socket.on('error', () => {}).once('close', () => resolve('nobody'));
    socket.once('data', data => resolve(/x-backend: (\S+)/.exec(data)?.[1] ?? 'nobody'));
    socket.write(bytes);
  }).finally(() => socket.destroy());
}

const skip = !process.env.ENVOY_BIN && 'set ENVOY_BIN to the path of an Envoy binary';

t.test('a connection reaches the backend that it reaches through Envoy', { skip }, async t => {
  const hosts = ['127.0.0.2', '127.0.0.3', '127.0.1.4'];
  const ports = [];
  for (let i = 0; i < 6; i++) {
    const port = await startNamer(t, `original-${hosts[0]}`, hosts[0]);
    for (const host of hosts.slice(1)) await startNamer(t, `original-${host}`, host, port);
    ports.push(port);
  }
  const clusters = [originalDstCluster('passthrough'), blackHole()];
  for (const name of BACKENDS)
    clusters.push(staticCluster(name, [`127.0.0.1:${await startNamer(t, name)}`]));
  const catchAll = {
    ...outbound.virtualOutbound(),
    address: LOOPBACK,
    filter_chains: [tcpChain('blackhole', { destination_port: ports[4] }), tcpChain('passthrough')],
  };
  const bootstrapWith = fields => ({
    static_resources: {
      listeners: [{ ...catchAll, ...fields }, ...listenersFor(ports)].map(inline),
      clusters: clusters.map(inline),
    },
  });
  const envoy = await startEnvoy(bootstrapWith({ listener_filters: [proxyProtocol()] }));
  t.teardown(envoy.stop);
  const client = new XdsClient({ bootstrap: bootstrapWith(), logger: { warn() {} } });
  t.teardown(() => client.close());

  const request = (host, version = '1.1') => `GET / HTTP/${version}\r\nhost: ${host}\r\n\r\n`;
  const openings = {
    'a known host': request('cart'),
    'a known host with a port, in capitals': request('V1.Cart.Shop:80'),
    'an unknown host': request('example.org'),
    'HTTP/1.0': request('cart', '1.0'),
    'another protocol': '*1\r\n$4\r\nPING\r\n',
    'TLS to a known name': await clientHello({ servername: 'pay.example' }),
    'TLS to a wildcard': await clientHello({ servername: 'a.b.example', ALPNProtocols: ['h2'] }),
    'TLS with ALPN alone': await clientHello({ ALPNProtocols: ['h2', 'http/1.1'] }),
    'TLS with neither': await clientHello({}),
  };
  const seen = new Set();
  for (const host of hosts) {
    for (const [index, port] of ports.entries()) {
      for (const [name, bytes] of Object.entries(openings)) {
        const redirected = net.connect(envoy.ports.virtualOutbound, '127.0.0.1');
        redirected.write(`PROXY TCP4 10.0.0.1 ${host} 40000 ${port}\r\n`);
        const expected = await ask(redirected, bytes);
        t.equal(
          await ask(connect(`${host}:${port}`, { client }), bytes),
          expected,
          `${name}, to ${host} on port ${index}`,
        );
        seen.add(expected);
      }
    }
  }
  t.same(
    [...seen].sort(),
    [...BACKENDS, 'nobody', ...hosts.map(host => `original-${host}`)].sort(),
    'every chain was met',
  );
});
