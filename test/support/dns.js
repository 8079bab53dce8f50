'use strict';

const dgram = require('node:dgram');
const { once } = require('node:events');
const { typed } = require('./http-upstream');

const HEADER_BYTES = 12;
const TYPE_A = 1;
const NXDOMAIN = 3;

/** A DNS server on loopback that has the IPv4 addresses in `records`, and counts `queries`. */
async function startDnsServer(t, records, { ttl = 0 } = {}) {
  const socket = dgram.createSocket('udp4');
  const server = { host: '127.0.0.1', queries: 0 };
  socket.on('message', (query, from) => {
    server.queries++;
    const labels = [];
    let at = HEADER_BYTES;
    for (; query[at] > 0; at += query[at] + 1) {
      labels.push(query.toString('latin1', at + 1, at + 1 + query[at]));
    }
    const known = records[labels.join('.').toLowerCase()];
    const addresses = (query.readUInt16BE(at + 1) === TYPE_A && known) || [];
    // Each answer points back at the question's name.
    const answers = addresses.map(address =>
      Buffer.from([0xc0, HEADER_BYTES, 0, 1, 0, 1, 0, 0, 0, ttl, 0, 4, ...address.split('.')]),
    );
    const flags = [0x81, 0x80 | (known ? 0 : NXDOMAIN)];
    const header = Buffer.from([query[0], query[1], ...flags, 0, 1, 0, answers.length, 0, 0, 0, 0]);
    const question = query.subarray(HEADER_BYTES, at + 5);
    socket.send(Buffer.concat([header, question, ...answers]), from.port, from.address);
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
