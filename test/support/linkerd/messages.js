'use strict';

// Builders of the common messages. Each gives a plain object, with the schema's names in camelCase.
const net = require('node:net');
const { addressBytes } = require('../certificates');

const identityOf = (account, namespace = 'shop') =>
  `${account}.${namespace}.serviceaccount.identity.linkerd.cluster.local`;

const duration = ms => ({ seconds: Math.floor(ms / 1000), nanos: Math.round((ms % 1000) * 1e6) });

function ip(address) {
  const bytes = Buffer.from(addressBytes(address));
  if (net.isIPv4(address)) return { ipv4: bytes.readUInt32BE() };
  const [first, last] = [0, 8].map(at => String(bytes.readBigUInt64BE(at)));
  return { ipv6: { first, last } };
}

function ipText({ ipv4, ipv6 }) {
  if (!ipv6) return [24, 16, 8, 0].map(shift => (ipv4 >>> shift) & 255).join('.');
  const hex = ((BigInt(ipv6.first ?? 0) << 64n) | BigInt(ipv6.last ?? 0)).toString(16);
  return new URL(`http://[${hex.padStart(32, '0').replace(/.{4}(?!$)/g, '$&:')}]`).hostname;
}

const tcpAddress = ({ host = '127.0.0.1', port }) => ({ ip: ip(host), port });

function cidr(text) {
  const [address, length] = text.split('/');
  return { ip: ip(address), prefixLen: Number(length) };
}

/** A WeightedAddr. With `identity` it is meshed, and `inboundPort` asks for a transport header. */
function endpoint({ host, port, identity, inboundPort, hint = 'h2', labels, weight = 10000 }) {
  return {
    addr: tcpAddress({ host, port }),
    weight,
    metricLabels: labels,
    ...(identity && {
      tlsIdentity: { dnsLikeIdentity: { name: identity }, serverName: { name: identity } },
      protocolHint: { [hint]: {}, opaqueTransport: inboundPort && { inboundPort } },
    }),
  };
}

/** Takes a WeightedAddr, a meshed backend, or anything with a `host` and a `port`. */
const toEndpoint = item => (item.addr ? item : (item.endpoint ?? endpoint(item)));
const add = items => ({ add: { addrs: items.map(toEndpoint) } });
const remove = items => ({ remove: { addrs: items.map(item => toEndpoint(item).addr) } });

const byDefault = name => ({ default: name });
const resource = (kind, name, namespace = 'shop') => ({
  resource: { group: 'policy.linkerd.io', kind, name, namespace },
});

const headers = values => ({
  headers: Object.entries(values).map(([name, value]) => ({ name, value: Buffer.from(value) })),
});

const profile = (fields = {}) => ({
  retryBudget: { retryRatio: 0.2, minRetriesPerSecond: 10, ttl: duration(10_000) },
  ...fields,
});

/** A RouteBackend that balances over what `Get` says of `path`. */
const balanced = (path, load) => ({
  backend: {
    metadata: byDefault('service'),
    queue: { capacity: 100, failfastTimeout: duration(3000) },
    balancer: {
      discovery: { dst: { path } },
      ...(load ?? { peakEwma: { defaultRtt: duration(30), decay: duration(10_000) } }),
    },
  },
});

/** A Distribution: one path, or weights by path. */
function backends(to) {
  if (typeof to === 'string') return { firstAvailable: { backends: [balanced(to)] } };
  const weighted = Object.entries(to).map(([path, weight]) => ({
    backend: balanced(path),
    weight,
  }));
  return { randomAvailable: { backends: weighted } };
}

const EVERY_PATH = { path: { prefix: '/' } };

/** An OutboundPolicy. With no routes, it is what a Service has until one is attached to it. */
function outboundPolicy(path, { routes, grpcRoutes, failureAccrual } = {}) {
  const metadata = resource('Service', path.split('.')[0]);
  if (grpcRoutes) return { metadata, protocol: { grpc: { routes: grpcRoutes, failureAccrual } } };
  const rules = [{ matches: [EVERY_PATH], backends: backends(path) }];
  const http = { routes: routes ?? [{ metadata: byDefault('http'), rules }], failureAccrual };
  const opaque = {
    routes: [{ metadata: byDefault('opaq'), rules: [{ backends: backends(path) }] }],
  };
  const detect = { timeout: duration(10_000), http1: http, http2: http, opaque };
  return { metadata, protocol: { detect } };
}

/** An OutboundPolicy for an opaque port. `rule` has `backends`, and may have `filters`. */
const opaquePolicy = rule => ({
  protocol: { opaque: { routes: [{ metadata: byDefault('opaq'), rules: [rule] }] } },
});

/** An OutboundPolicy of TLSRoutes, from rules by server name. `*` alone matches every name. */
function tlsPolicy(rules) {
  const sniOf = name =>
    name.startsWith('*.')
      ? { suffix: { reverseLabels: name.split('.').slice(1).reverse() } }
      : { exact: name };
  const routes = Object.entries(rules).map(([name, rule]) => ({
    metadata: resource('TLSRoute', name),
    snis: name === '*' ? [] : [sniOf(name)],
    rules: [rule],
  }));
  return { protocol: { tls: { routes } } };
}

/** What an address outside the cluster has. With `deny`, an EgressNetwork forbids it. */
function egressPolicy({ host, port }, { deny = false, ...httpRule } = {}) {
  const backend = { forward: endpoint({ host, port }) };
  const routes = rule => ({
    routes: [{ rules: [{ backends: { firstAvailable: { backends: [{ backend }] } }, ...rule }] }],
  });
  const failureInjector = { status: 403, message: 'traffic not allowed' };
  const http = routes({ filters: deny ? [{ failureInjector }] : [], ...httpRule });
  const opaque = routes({ filters: deny ? [{ forbidden: {} }] : [] });
  return { protocol: { detect: { timeout: duration(10_000), http1: http, http2: http, opaque } } };
}

/** An Authz. It needs no TLS unless given `identities` or `suffixes`; the suffix '' is anyone's. */
function authz({
  name = 'allow',
  networks = ['0.0.0.0/0', '::/0'],
  except = [],
  identities,
  suffixes,
} = {}) {
  const clients = {
    identities: identities?.map(identity => ({ name: identity })),
    suffixes: suffixes?.map(suffix => ({ parts: suffix ? suffix.split('.') : [] })),
  };
  return {
    networks: networks.map(network => ({ net: cidr(network), except: except.map(cidr) })),
    authentication:
      identities || suffixes ? { meshTLS: { identities: clients } } : { unauthenticated: {} },
    labels: { group: 'policy.linkerd.io', kind: 'authorizationpolicy', name },
    metadata: resource('authorizationpolicy', name),
  };
}

/** An inbound Server. `protocol` is detect, http1, http2, grpc, opaque or tls. */
function server({
  name = 'server',
  protocol = 'detect',
  authorizations = [],
  routes,
  rateLimit,
} = {}) {
  const matches = [protocol === 'grpc' ? { rpc: {} } : EVERY_PATH];
  routes ??= [{ metadata: byDefault('default'), rules: [{ matches }] }];
  const http = { routes, localRateLimit: rateLimit };
  const detect = { timeout: duration(10_000), httpRoutes: routes, httpLocalRateLimit: rateLimit };
  const settings = { detect, http1: http, http2: http, grpc: { routes } }[protocol] ?? {};
  const labels = { group: 'policy.linkerd.io', kind: 'server', name };
  return { protocol: { [protocol]: settings }, authorizations, labels };
}

module.exports = {
  add,
  authz,
  backends,
  balanced,
  byDefault,
  cidr,
  duration,
  egressPolicy,
  endpoint,
  headers,
  identityOf,
  ip,
  ipText,
  opaquePolicy,
  outboundPolicy,
  profile,
  remove,
  resource,
  server,
  tcpAddress,
  tlsPolicy,
  toEndpoint,
};
