'use strict';

// Listener filters, the choice of a filter chain, and TLS.

const { createAuthority, DAY_MS } = require('../../../../support/certificates');
const { add, ANN, as, ask, authority, BOB, chain, differs, H2 } = require('../shapes');
const { httpInspector, mutualTls, named, onlyPort, originalDst, overH2As } = require('../shapes');
const { proxyProtocol, proxyV2, range, raw, spiffe, STRANGER } = require('../shapes');
const { text, tcpProxy, tlsInspector, typed, unparsed } = require('../shapes');

const get = (status, options) => ask('/', status, {}, options);
const TLS = mutualTls();
const HTTP_1_0 = ['GET / HTTP/1.0', 'host: shop.test'];

const inspected = disabledFor => port => ({
  listener_filters: [
    tlsInspector({}, disabledFor.tls?.(port)),
    httpInspector({}, disabledFor.http?.(port)),
  ],
  filter_chains: [
    named('tls', { transport_protocol: 'tls' }, TLS),
    ...['http/1.1', 'h2c'].map(protocol =>
      named(protocol, { transport_protocol: 'raw_buffer', application_protocols: [protocol] }),
    ),
    chain({
      match: { transport_protocol: 'raw_buffer', application_protocols: ['http/1.0'] },
      manager: { http_protocol_options: { accept_http_10: true } },
    }),
    named('other', { transport_protocol: 'raw_buffer' }),
  ],
});

exports['plaintext and mutual TLS on one port'] = {
  listener: inspected({}),
  requests: [
    get(200),
    get(200, H2),
    raw(HTTP_1_0, 200),
    raw(['', 'GET / HTTP/1.1', 'host: shop.test'], 200),
    unparsed(raw(['not http'], 400)),
    ...['TLSv1.2', 'TLSv1.3'].flatMap(note => [
      get(200, { note, ...as(ANN, { maxVersion: note }) }),
      get('closed', { note: `${note} stranger`, ...as(STRANGER, { maxVersion: note }) }),
      get('closed', { note: `${note} anonymous`, ...as({}, { maxVersion: note }) }),
    ]),
    get(200, overH2As(ANN)),
    get(200, as(ANN, { alpn: ['http/1.1'] })),
    get(200, as(ANN, { alpn: ['unknown'] })),
    get(200, { ...H2, ...as(ANN) }),
    get(200, { ...H2, ...as(ANN, { alpn: ['http/1.1', 'h2'] }) }),
  ],
};

exports['a TLS inspector that is disabled for the port'] = {
  listener: inspected({ tls: onlyPort, http: port => onlyPort(port + 1) }),
  requests: [get(200), get(200, H2), get('closed', as(ANN))],
};

exports['an HTTP inspector that is disabled for the port'] = {
  listener: inspected({
    tls: port => ({ and_match: { rules: [{ any_match: true }, { not_match: onlyPort(port) }] } }),
    http: port => ({ or_match: { rules: [onlyPort(1), onlyPort(port)] } }),
  }),
  requests: [get(200), get(200, H2), raw(HTTP_1_0, 426), get(200, as(ANN))],
};

exports['server names and ALPN'] = {
  listener: {
    listener_filters: [tlsInspector()],
    filter_chains: [
      named('exact', { server_names: ['a.shop.test', 'Mixed.Test'] }, TLS),
      named('long', { server_names: ['*.shop.test'] }, TLS),
      named('short', { server_names: ['*.test'] }, TLS),
      named('narrow', { server_names: ['h2.shop.test'], application_protocols: ['h2'] }, TLS),
      named('one', { transport_protocol: 'tls', application_protocols: ['one'] }, TLS),
      named('two', { transport_protocol: 'tls', application_protocols: ['two', 'three'] }, TLS),
    ],
  },
  requests: [
    ...[
      'a.shop.test',
      'A.Shop.Test',
      'b.shop.test',
      'c.b.shop.test',
      'shop.test',
      'mixed.test',
    ].map(sni => get(200, as(ANN, { sni }))),
    ...['test', 'shop.example', 'a.shop.test.', 'h2.shop.test', undefined].map(sni =>
      get('closed', as(ANN, { sni })),
    ),
    get(200, { ...H2, ...as(ANN, { sni: 'h2.shop.test', alpn: ['h2'] }) }),
    ...[['one'], ['three'], ['one', 'two'], ['two', 'one'], ['four', 'two', 'http/1.1']].map(alpn =>
      get(200, as(ANN, { alpn })),
    ),
    get(200, as(ANN, { sni: 'a.shop.test', alpn: ['one'] })),
    get('closed', as(ANN, { alpn: ['four'] })),
    get('closed'),
  ],
};

const from = (address, status = 200) => get(status, { from: address });

exports['source addresses'] = {
  listener: {
    filter_chains: [
      named('wide', { source_prefix_ranges: [range('127.1.0.0', 16)] }),
      named('narrow', { source_prefix_ranges: [range('127.1.1.77', 24), range('127.2.0.1')] }),
      named('single', { source_prefix_ranges: [range('127.1.1.1')] }),
      named('port', { source_prefix_ranges: [range('127.1.2.0', 24)], source_ports: [1] }),
      named('direct', { direct_source_prefix_ranges: [range('127.1.3.0', 24)] }),
      named('six', { source_prefix_ranges: [range('::', 0)] }),
    ],
    default_filter_chain: named('default'),
  },
  requests: ['1.0.1', '1.1.2', '1.1.1', '2.0.1', '2.0.2', '1.2.1', '1.3.1', '0.0.1'].map(rest =>
    from(`127.${rest}`),
  ),
};

exports['source types'] = {
  host: '127.0.0.5',
  listener: {
    filter_chains: ['SAME_IP_OR_LOOPBACK', 'EXTERNAL'].map(type =>
      named(type, { source_type: type }),
    ),
  },
  requests: [from('127.0.0.1'), from('127.0.0.5'), from('127.0.0.6')],
};

for (const [host, status] of [
  ['127.3.0.1', 200],
  ['127.3.1.1', 200],
  ['127.3.2.1', 'closed'],
  ['127.4.0.1', 200],
]) {
  exports[`the destination ${host}`] = {
    host,
    listener: port => ({
      filter_chains: [
        named('port', { destination_port: port }),
        named('wide', { destination_port: port, prefix_ranges: [range('127.3.0.0', 16)] }),
        named('single', { destination_port: port, prefix_ranges: [range('127.3.1.1')] }),
        named('tls', {
          destination_port: port,
          prefix_ranges: [range('127.3.2.0', 24)],
          transport_protocol: 'tls',
        }),
        named('other port', { destination_port: 1, prefix_ranges: [range(host)] }),
        named('any port', { prefix_ranges: [range(host)] }),
      ],
    }),
    requests: [get(status)],
  };
}

exports['a port whose own chains do not fit'] = {
  listener: port => ({
    filter_chains: [
      named('port', { destination_port: port, source_prefix_ranges: [range('127.1.0.1')] }),
      named('any port', { source_prefix_ranges: [range('127.1.0.2')] }),
    ],
  }),
  requests: [from('127.1.0.1'), from('127.1.0.2', 'closed'), from('127.1.0.3', 'closed')],
};

const picks = value => ({
  action: {
    name: value,
    typed_config: { '@type': 'type.googleapis.com/google.protobuf.StringValue', value },
  },
});
function by(name, map, on_no_match, kind = 'exact_match_map') {
  const input = { name, typed_config: typed(`matching.common_inputs.network.v3.${name}Input`) };
  return { matcher: { matcher_tree: { input, [kind]: { map } }, on_no_match } };
}

exports['a filter chain matcher'] = {
  listener: {
    listener_filters: [tlsInspector(), httpInspector()],
    filter_chain_matcher: by('TransportProtocol', {
      tls: by(
        'ServerName',
        { 'shop.test': picks('sni') },
        by('ApplicationProtocol', { "'one'": picks('alpn') }, picks('gone'), 'prefix_match_map'),
      ),
      raw_buffer: by(
        'SourceType',
        { local: picks('local') },
        by(
          'SourceIP',
          { '127.1.0.1': picks('source') },
          by('ApplicationProtocol', { "'h2c'": picks('h2c') }),
        ),
      ),
    }).matcher,
    filter_chains: [
      ...['sni', 'alpn'].map(name => ({ name, ...named(name, undefined, TLS) })),
      ...['local', 'source', 'h2c'].map(name => ({ name, ...named(name) })),
    ],
    default_filter_chain: named('default'),
  },
  requests: [
    get(200, as(ANN, { sni: 'shop.test' })),
    get(200, as(ANN, { alpn: ['one', 'two'] })),
    get('closed', as(ANN, { alpn: ['two', 'one'] })),
    ...['127.0.0.1', '127.1.0.1', '127.1.0.2'].map(address => from(address)),
    get(200, H2),
  ],
};

const ENDS = {
  manager: { use_remote_address: true },
  table: {
    request_headers_to_add: [
      add('x-source', '%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%'),
      add('x-destination', '%DOWNSTREAM_LOCAL_ADDRESS_WITHOUT_PORT%'),
    ],
  },
};
const ends = (name, match, tls) =>
  chain({ ...ENDS, match, tls, host: { request_headers_to_add: [add('x-chain', name)] } });
const proxied = config => ({
  listener_filters: [proxyProtocol(config), tlsInspector()],
  filter_chains: [
    ends('tls', { transport_protocol: 'tls' }, TLS),
    ends('port', { destination_port: 443 }),
    ends('destination', { prefix_ranges: [range('198.51.100.7'), range('2001:db8:1::', 48)] }),
    ends('source port', { source_ports: [77, 78] }),
    ends('source', { source_prefix_ranges: [range('192.0.2.128', 25)] }),
    ends('direct', { direct_source_prefix_ranges: [range('127.1.0.1')] }),
    ends('other'),
  ],
});
const after = (preface, status = 200, options) => get(status, { preface, ...options });
const v1 = (line, ...rest) => after(`PROXY ${line}\r\n`, ...rest);
const V1 = 'TCP4 192.0.2.1 198.51.100.1 1000 2000';
const v2 = options => proxyV2('192.0.2.1', '198.51.100.1', options);

exports['the PROXY protocol'] = {
  listener: proxied(),
  requests: [
    v1(V1),
    v1(V1, 200, H2),
    v1(V1, 200, as(ANN)),
    v1(V1, 200, { from: '127.1.0.1' }),
    v1('TCP4 192.0.2.200 198.51.100.1 1000 2000'),
    v1('TCP4 192.0.2.1 198.51.100.7 1000 2000'),
    v1('TCP4 192.0.2.1 198.51.100.1 78 2000'),
    v1('TCP4 192.0.2.1 198.51.100.1 1000 443'),
    v1('TCP6 2001:DB8:0::1 2001:db8:1::2 1000 2000'),
    v1('UNKNOWN'),
    v1('UNKNOWN 192.0.2.1 198.51.100.1 1000 2000'),
    after(v2()),
    after(v2(), 200, overH2As(ANN)),
    after(v2({ ports: [77, 2000] })),
    after(v2({ ports: [1000, 443] })),
    after(v2({ command: 0x20 })),
    after(v2({ family: 0x12 })),
    after(v2({ extensions: [[0xe0, 'tenant']] })),
    after(proxyV2('2001:db8::1', '2001:db8:2::2')),
    get('closed'),
    get('closed', as(ANN)),
    ...[
      'TCP4 192.0.2.1 198.51.100.1 1000',
      'TCP4 192.0.2.1 198.51.100.1 1000 2000 3000',
      'TCP4 192.0.2.256 198.51.100.1 1000 2000',
      'TCP4 2001:db8::1 2001:db8::2 1000 2000',
      'TCP6 192.0.2.1 198.51.100.1 1000 2000',
      'TCP4 192.0.2.1 198.51.100.1 65536 2000',
      'TCP4 192.0.2.1 198.51.100.1 -1 2000',
      'UDP4 192.0.2.1 198.51.100.1 1000 2000',
      `UNKNOWN ${'x'.repeat(120)}`,
    ].map(line => v1(line, 'closed')),
    ...[{ command: 0x22 }, { command: 0x11 }, { family: 0x21 }, { family: 0x31 }].map(options =>
      after(v2(options), 'closed'),
    ),
    after(v2({ ports: [1000, 2000, 0xe000, 0x0900] }), 'closed'),
  ],
};

exports['an optional PROXY header'] = {
  listener: proxied({ allow_requests_without_proxy_protocol: true }),
  requests: [
    get(200),
    get(200, H2),
    get(200, as(ANN)),
    ask('PUT /', 200),
    v1(V1),
    after(v2()),
    v1('TCP4 nonsense', 'closed'),
  ],
};

exports['a PROXY header of version 2 alone'] = {
  listener: proxied({ disallowed_versions: ['V1'] }),
  requests: [v1(V1, 'closed'), after(v2())],
};

const greeted = (continues, listener_filters) => ({
  kind: 'greeter',
  listener: {
    listener_filters,
    listener_filters_timeout: '0.1s',
    continue_on_listener_filters_timeout: continues,
    filter_chains: [{ filters: [tcpProxy('greeter')] }],
  },
});
const wait = (status, options) => get(status, { over: 'silence', ...options });

exports['a server that speaks first, once the inspectors have given up'] = {
  ...greeted(true, [tlsInspector(), httpInspector()]),
  requests: [wait('greeted'), wait('greeted', { preface: 'GET / HT' })],
};

exports['a silent caller that the inspectors wait for'] = {
  ...greeted(false, [tlsInspector()]),
  requests: [wait('closed'), wait('closed', { preface: Buffer.from([22, 3, 1, 0, 99, 1]) })],
};

exports['a PROXY header that is slow'] = {
  ...greeted(true, [proxyProtocol()]),
  requests: [
    wait('greeted', { preface: v2() }),
    ...['', 'PROXY TCP4'].map(preface =>
      differs('A PROXY header that does not come', 'closed', wait('greeted', { preface })),
    ),
  ],
};

exports['a PROXY header behind a redirect'] = {
  listener: port => ({
    listener_filters: [originalDst(), proxyProtocol()],
    filter_chains: [
      named('own', { destination_port: port }),
      named('claimed', { destination_port: 2000 }),
    ],
  }),
  requests: [
    differs(
      'The destination in a PROXY header',
      { 'request header x-chain': ['claimed', 'own'] },
      v1(V1),
    ),
  ],
};

const certified = (note, identity, status) => get(status, { note, ...as(identity) });
const withDetails = {
  forward_client_cert_details: 'SANITIZE_SET',
  set_current_client_cert_details: { uri: true },
};
const secured = options => ({
  filter_chains: [chain({ tls: mutualTls(options), manager: withDetails })],
});
const sanOf = (san_type, matcher) => ({ san_type, matcher });

exports['the names that a certificate must have'] = {
  listener: secured({
    validation: {
      trusted_ca: text(authority.cert),
      match_typed_subject_alt_names: [
        sanOf('URI', { exact: spiffe('ann') }),
        sanOf('DNS', { suffix: '.partner.test' }),
      ],
    },
  }),
  requests: [
    certified('by URI', ANN, 200),
    certified('by DNS', authority.issue({ dns: ['a.partner.test'] }), 200),
    certified('intermediate', authority.intermediate().issue({ uri: [spiffe('ann')] }), 200),
    certified('another name', BOB, 'closed'),
    certified('another type', authority.issue({ uri: ['a.partner.test'] }), 'closed'),
    ...Object.entries({
      expired: { notBefore: Date.now() - 2 * DAY_MS, notAfter: Date.now() - DAY_MS },
      'for a server': { purposes: ['server'] },
    }).map(([note, leaf]) =>
      certified(note, authority.issue({ uri: [spiffe('ann')], ...leaf }), 'closed'),
    ),
    get('closed'),
  ],
};

exports['an optional certificate'] = {
  listener: secured({
    require_client_certificate: false,
    common: { tls_params: { tls_minimum_protocol_version: 'TLSv1_3' } },
  }),
  requests: [
    certified('known', ANN, 200),
    certified('none', {}, 200),
    certified('stranger', STRANGER, 'closed'),
    certified('TLS 1.2', { ...ANN, maxVersion: 'TLSv1.2' }, 'closed'),
  ],
};

exports['cipher suites and curves'] = {
  listener: secured({
    common: {
      tls_params: { cipher_suites: ['ECDHE-ECDSA-AES256-GCM-SHA384'], ecdh_curves: ['P-256'] },
    },
  }),
  requests: [
    ...[
      ['ECDHE-ECDSA-AES256-GCM-SHA384', 200],
      ['ECDHE-ECDSA-AES128-GCM-SHA256', 'closed'],
    ].map(([ciphers, status]) =>
      certified(ciphers, { ...ANN, ciphers, maxVersion: 'TLSv1.2' }, status),
    ),
    certified('P-256', { ...ANN, ecdhCurve: 'P-256' }, 200),
    certified('X25519', { ...ANN, ecdhCurve: 'X25519' }, 'closed'),
  ],
};

const partner = createAuthority();
const identity = (issuer, domain) => issuer.issue({ uri: [spiffe('ann', domain)] });
const bySpiffe = fields =>
  secured({
    validation: {
      custom_validator_config: {
        name: 'envoy.tls.cert_validator.spiffe',
        typed_config: typed('transport_sockets.tls.v3.SPIFFECertValidatorConfig', {
          trust_domains: [
            { name: 'shop.test', trust_bundle: text(authority.cert) },
            { name: 'partner.test', trust_bundle: text(partner.cert) },
          ],
        }),
      },
      ...fields,
    },
  });

exports['the SPIFFE validator'] = {
  listener: bySpiffe(),
  requests: [
    certified('our domain', ANN, 200),
    certified("a partner's domain", identity(partner, 'partner.test'), 200),
    certified('an intermediate', identity(partner.intermediate(), 'partner.test'), 200),
    certified('our domain, by the partner', identity(partner, 'shop.test'), 'closed'),
    certified("the partner's domain, by us", identity(authority, 'partner.test'), 'closed'),
    certified('an unknown domain', identity(authority, 'other.test'), 'closed'),
    certified('no SPIFFE ID', authority.issue({ dns: ['shop.test'] }), 'closed'),
    certified('a stranger', STRANGER, 'closed'),
    certified('no certificate', {}, 'closed'),
  ],
};

exports['the SPIFFE validator with names'] = {
  listener: bySpiffe({ match_typed_subject_alt_names: [sanOf('URI', { suffix: '/ann' })] }),
  requests: [certified('listed', ANN, 200), certified('not listed', BOB, 'closed')],
};
