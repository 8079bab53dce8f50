'use strict';

const dgram = require('node:dgram');
const { once } = require('node:events');
const { dnsAnswer, dnsQuestion } = require('./dns-message');
const { typed } = require('./http-upstream');

/** A DNS server on loopback that has the IPv4 addresses in `records`, and counts `queries`. */
async function startDnsServer(t, records, { ttl = 0 } = {}) {
  const socket = dgram.createSocket('udp4');
  const server = { host: '127.0.0.1', queries: 0 };
  socket.on('message', (query, from) => {
    server.queries++;
    socket.send(dnsAnswer(query, records[dnsQuestion(query).name], ttl), from.port, from.address);
  });
  await once(socket.bind(0, server.host), 'listening');
  t.teardown(() => void socket.close());
  return Object.assign(server, { port: socket.address().port });
}

/** A `typed_dns_resolver_config`. */
function cares(fields) {
  const type = 'extensions.network.dns_resolver.cares.v3.CaresDnsResolverConfig';
  return { name: 'cares', typed_config: typed(type, fields) };
}

/** A cluster's fields that make it a `DnsCluster`. */
function dnsCluster(fields) {
  const typed_config = typed('extensions.clusters.dns.v3.DnsCluster', fields);
  return { type: undefined, cluster_type: { name: 'envoy.cluster.dns', typed_config } };
}

module.exports = { cares, dnsCluster, startDnsServer };
