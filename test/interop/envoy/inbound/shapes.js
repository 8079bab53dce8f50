'use strict';

// Short ways to write inbound Listeners and their callers, beside those in ../shapes.js.

const { addressBytes, createAuthority } = require('../../../support/certificates');
const {
  httpInspector,
  originalDst,
  proxyProtocol,
  tlsInspector,
} = require('../../../support/sidecar');
const shapes = require('../shapes');

const { gatewayListener, on, typed } = shapes;

/** Envoy writes another of the machine's addresses in place of 127.0.0.1, so callers avoid that. */
const CALLER = '127.0.0.9';

const authority = createAuthority();
const spiffe = (name, domain = 'shop.test') => `spiffe://${domain}/ns/shop/sa/${name}`;
const SERVER = authority.issue({ uri: [spiffe('server')], dns: ['shop.test'] });
const ANN = authority.issue({
  commonName: 'ann',
  organization: 'Shop, Inc',
  uri: [spiffe('ann')],
  dns: ['ann.test', 'ann.shop.test'],
});
const BOB = authority.issue({ commonName: 'bob', uri: [spiffe('bob')] });
const STRANGER = createAuthority().issue({ uri: [spiffe('ann')] });

const text = inline_string => ({ inline_string });

/** A chain's `transport_socket`, which asks for a certificate from `authority` unless told otherwise. */
function mutualTls({ validation, alpn = ['h2', 'http/1.1'], common, ...fields } = {}) {
  const common_tls_context = {
    tls_certificates: [{ certificate_chain: text(SERVER.cert), private_key: text(SERVER.key) }],
    validation_context: validation ?? { trusted_ca: text(authority.cert) },
    alpn_protocols: alpn,
    ...common,
  };
  const context = { common_tls_context, require_client_certificate: true, ...fields };
  const typed_config = typed('transport_sockets.tls.v3.DownstreamTlsContext', context);
  return { name: 'envoy.transport_sockets.tls', typed_config };
}

const networkFilter = (name, type, fields) => ({
  name,
  typed_config: typed(`filters.network.${type}`, { stat_prefix: name, ...fields }),
});
const tcpProxy = cluster => networkFilter('tcp', 'tcp_proxy.v3.TcpProxy', { cluster });

/** A filter chain for HTTP, with the options of `gatewayListener`. `ahead` are network filters. */
function chain({ match, tls, ahead = [], routes = [on('/')], ...options } = {}) {
  const [{ filters }] = gatewayListener('in', { routes, ...options }).filter_chains;
  return { filter_chain_match: match, transport_socket: tls, filters: [...ahead, ...filters] };
}

/** A chain that tells the application its name. */
const named = (name, match, tls) =>
  chain({ match, tls, host: { request_headers_to_add: [shapes.add('x-chain', name)] } });

/** A Listener's fields, for plaintext and mutual TLS on one port with the same connection manager. */
const permissive = options => ({
  listener_filters: [tlsInspector()],
  filter_chains: [
    chain({ ...options, match: { transport_protocol: 'tls' }, tls: mutualTls() }),
    chain(options),
  ],
});

const range = (address_prefix, prefix_len = 32) => ({ address_prefix, prefix_len });
const onlyPort = port => ({ destination_port_range: { start: port, end: port + 1 } });

/** A PROXY header of version 2. Each of `extensions` is a type and a value. */
function proxyV2(source, destination, { ports = [1000, 2000], command = 0x21, ...more } = {}) {
  const short = number => [number >> 8, number & 0xff];
  const { family = source.includes(':') ? 0x21 : 0x11, extensions = [] } = more;
  const body = [
    ...[source, destination].flatMap(address => [...addressBytes(address)]),
    ...ports.flatMap(short),
    ...extensions.flatMap(([type, value]) => [type, ...short(value.length), ...Buffer.from(value)]),
  ];
  const signature = Buffer.from('\r\n\r\n\0\r\nQUIT\n');
  return Buffer.from([...signature, command, family, ...short(body.length), ...body]);
}

/**
 * Options of `ask`, which also takes `from` (an address), `preface` (bytes to send first), `over`
 * (`h2`, `tcp` or `silence`), `raw` (the request's own text), `trailers`, `reply` (see
 * application.js) and `note` (for its title).
 */
const H2 = { over: 'h2' };
const as = (identity, options) => ({ tls: { ...identity, ...options } });
const overH2As = identity => ({ ...H2, ...as(identity, { alpn: ['h2'] }) });

/** A request that is sent as it is written, line by line. */
const raw = (lines, status, options) =>
  shapes.ask('/', status, {}, { raw: `${lines.join('\r\n')}\r\n\r\n`, ...options });

/**
 * Marks a request that gets another answer from us, for the reason that ./differences.js gives under
 * `name`. `ours` is the status with which we refuse it, or has `[Envoy's, ours]` for each thing seen.
 */
const differs = (name, ours, request) => ({ ...request, stated: { name, ours } });

/** Marks a request that Node's parser refuses, with the same status as Envoy and no body. */
const unparsed = request =>
  differs(
    "What Node's own server answers",
    {
      'response body': ['Bad Request', ''],
      'response header content-type': ['text/plain', undefined],
    },
    request,
  );

module.exports = {
  ...shapes,
  ANN,
  as,
  authority,
  BOB,
  CALLER,
  chain,
  differs,
  H2,
  httpInspector,
  mutualTls,
  named,
  networkFilter,
  onlyPort,
  originalDst,
  overH2As,
  permissive,
  proxyProtocol,
  proxyV2,
  range,
  raw,
  spiffe,
  STRANGER,
  tcpProxy,
  text,
  tlsInspector,
  unparsed,
};
