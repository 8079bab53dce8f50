'use strict';

// Which virtual host and which route take a request.
const { ALL, LINKERD_HTTP, XDS, XDS_GRPC, XDS_HTTP, to, virtualHost } = require('./words');

const A = { to: 'a' };
const B = { to: 'b' };
const C = { to: 'c' };
const fraction = numerator => ({ runtime_fraction: { default_value: { numerator } } });

/** A case in which the `yes` paths meet `match`, and the `no` paths do not. */
const pathCase = (name, on, match, yes, no) => ({
  name,
  on,
  routes: [to('a', match), to('b')],
  tries: [...yes.map(path => [{ path }, A]), ...no.map(path => [{ path }, B])],
});

/** The same for values of the header `x-v`, where `null` is a request without it. */
function headerCase(name, on, matcher, yes, no, ...more) {
  const sending = value => ({ headers: value === null ? {} : { 'x-v': value } });
  return {
    name,
    on,
    routes: [to('a', { headers: [{ name: 'x-v', ...matcher }] }), to('b')],
    tries: [
      ...yes.map(value => [sending(value), A]),
      ...no.map(value => [sending(value), B]),
      ...more.map(([value, outcome]) => [sending(value), outcome]),
    ],
  };
}

const text = string_match => ({ string_match });
const joinedInGrpc = outcome => ({
  on: XDS_GRPC,
  because: 'gRFC A28 matches the values of a repeated header joined by commas',
  ...outcome,
});

module.exports = [
  {
    name: 'an exact domain beats the longest suffix, then the longest prefix, then *',
    on: XDS,
    hosts: [
      virtualHost(['*'], [to('c')]),
      virtualHost(['api.*', '*.eu.shop.test'], [to('a')]),
      virtualHost(['*.shop.test', 'api.v2.*'], [to('b')]),
      virtualHost(['api.eu.shop.test'], [to('c')]),
    ],
    tries: [
      [{ authority: 'api.eu.shop.test' }, C],
      [{ authority: 'web.eu.shop.test' }, A],
      [{ authority: 'api.shop.test' }, B],
      [{ authority: 'api.v2.test' }, B],
      [{ authority: 'api.v1.test' }, A],
      [{ authority: 'shop.test' }, C],
    ],
  },
  {
    name: 'a port is part of a domain, and an unknown domain is refused',
    on: XDS,
    hosts: [virtualHost(['port.test:81'], [to('a')]), virtualHost(['port.test'], [to('b')])],
    tries: [
      [{ authority: 'port.test:81' }, A],
      [{ authority: 'port.test' }, B],
      [{ authority: 'port.test:82' }, { refused: 'no host' }],
    ],
  },
  {
    name: 'ignore_port_in_host_matching',
    on: XDS,
    table: { ignore_port_in_host_matching: true },
    hosts: [virtualHost(['any-port.test'], [to('a')]), virtualHost(['*'], [to('b')])],
    tries: [[{ authority: 'any-port.test:81' }, A]],
  },
  {
    name: 'a domain matches in any letter case',
    on: XDS,
    hosts: [virtualHost(['lower.test', 'UPPER.test'], [to('a')]), virtualHost(['*'], [to('b')])],
    tries: ['LOWER.test', 'upper.test'].map(authority => [
      { authority },
      { ...A, but: { on: XDS_GRPC, profile: 'grpc', because: 'grpc-go minds the case', ...B } },
    ]),
  },

  pathCase('an exact path', ALL, '/s/Get', ['/s/Get'], ['/s/GetAll', '/t/Get']),
  pathCase('a prefix', XDS, { prefix: '/s/Get' }, ['/s/Get', '/s/GetAll'], ['/s/get', '/s/G']),
  pathCase(
    'a prefix of whole segments',
    ALL,
    { path_separated_prefix: '/s' },
    ['/s', '/s/Get'],
    ['/st/Get'],
  ),
  pathCase(
    'a regex, which must match the whole path',
    ALL,
    { safe_regex: { regex: '/s/G.t' } },
    ['/s/Get'],
    ['/s/Gets', '/t/s/Get'],
  ),
  pathCase(
    'an exact path in any case',
    XDS,
    { path: '/s/Get', case_sensitive: false },
    ['/S/GET'],
    ['/S/GETS'],
  ),
  pathCase(
    'a prefix in any case',
    XDS,
    { prefix: '/s/G', case_sensitive: false },
    ['/S/get'],
    ['/S/put'],
  ),
  pathCase(
    'a query is no part of the path',
    [...XDS_HTTP, ...LINKERD_HTTP],
    '/s/Get',
    ['/s/Get?a=1'],
    ['/s?/Get'],
  ),
  pathCase(
    'a query parameter',
    [...XDS_HTTP, ...LINKERD_HTTP],
    { query_parameters: [{ name: 'v', string_match: { exact: '2' } }] },
    ['/s?v=2', '/s?a=1&v=2'],
    ['/s?v=3', '/s'],
  ),
  pathCase(
    'a gRPC call has no query',
    XDS_GRPC,
    { query_parameters: [{ name: 'v', present_match: true }] },
    [],
    ['/s/Get'],
  ),
  {
    name: 'ignore_path_parameters_in_path_matching',
    on: XDS,
    table: { ignore_path_parameters_in_path_matching: true },
    routes: [to('a', '/s/Get'), to('b')],
    tries: [[{ path: '/s/Get;v=1' }, A]],
  },

  headerCase('an exact header', ALL, text({ exact: 'on' }), ['on'], ['ON', 'only', null]),
  headerCase('a header in any case', XDS, text({ exact: 'on', ignore_case: true }), ['ON'], ['no']),
  headerCase('a prefix of a header', XDS, text({ prefix: 'ab' }), ['abc'], ['cab']),
  headerCase('a suffix of a header', XDS, text({ suffix: 'ab' }), ['cab'], ['abc']),
  headerCase('a part of a header', XDS, text({ contains: 'ab' }), ['cabc'], ['acb']),
  headerCase(
    'a regex on a header',
    ALL,
    text({ safe_regex: { regex: 'v\\d' } }),
    ['v1'],
    ['v12', null],
  ),
  headerCase('the older exact_match', XDS, { exact_match: 'on' }, ['on'], ['only']),
  headerCase(
    'a range',
    XDS,
    { range_match: { start: -1, end: 10 } },
    ['-1', '9'],
    ['10', '1x', null],
  ),
  headerCase('a header that is present', XDS, { present_match: true }, ['x', ''], [null]),
  headerCase('a header that is absent', XDS, { present_match: false }, [null], ['x']),
  headerCase('inverted presence', XDS, { present_match: true, invert_match: true }, [null], ['x']),
  headerCase(
    'an inverted test fails without the header',
    XDS,
    { ...text({ exact: 'on' }), invert_match: true },
    ['off'],
    ['on', null],
  ),
  headerCase(
    'treat_missing_header_as_empty',
    XDS,
    { ...text({ exact: 'on' }), invert_match: true, treat_missing_header_as_empty: true },
    [null],
    ['on'],
  ),
  headerCase(
    'one line of a repeated header',
    ALL,
    text({ exact: 'y' }),
    [],
    ['x,y'],
    [['x', 'y'], { ...A, but: joinedInGrpc(B) }],
  ),
  headerCase(
    'the joined lines of a repeated header',
    XDS,
    text({ exact: 'x,y' }),
    ['x,y'],
    [],
    [['x', 'y'], { ...B, but: joinedInGrpc(A) }],
  ),
  headerCase(
    'an inverted test of a repeated header',
    XDS,
    { ...text({ exact: 'y' }), invert_match: true },
    [['x', 'z']],
    [],
    [['x', 'y'], { ...B, but: joinedInGrpc(A) }],
  ),
  {
    name: 'every header must match, and its name may be in any case',
    on: ALL,
    routes: [
      to('a', { headers: ['X-One', 'x-two'].map(name => ({ name, ...text({ exact: '1' }) })) }),
      to('b'),
    ],
    tries: [
      [{ headers: { 'x-one': '1', 'x-two': '1' } }, A],
      [{ headers: { 'x-one': '1' } }, B],
    ],
  },
  {
    name: 'the method',
    on: ALL,
    routes: [to('a', { headers: [{ name: ':method', ...text({ exact: 'POST' }) }] }), to('b')],
    tries: [
      [{ method: 'POST' }, A],
      [{ method: 'GET', on: [...XDS_HTTP, ...LINKERD_HTTP] }, B],
    ],
  },
  {
    name: 'the authority, the path and the scheme as headers',
    on: XDS,
    routes: [
      to('a', { headers: [{ name: ':authority', ...text({ exact: 'pseudo.test' }) }] }),
      to('b', { headers: [{ name: ':path', ...text({ suffix: '/List' }) }] }),
      to('c', { headers: [{ name: ':scheme', ...text({ exact: 'http' }) }] }),
    ],
    tries: [
      [{ authority: 'pseudo.test' }, A],
      [{ path: '/s/List' }, B],
      [{}, C],
    ],
  },
  {
    name: 'a binary header',
    on: XDS,
    routes: [to('a', { headers: [{ name: 'x-v-bin', present_match: true }] }), to('b')],
    tries: [
      [
        { headers: { 'x-v-bin': 'AAAA' } },
        { ...A, but: { on: XDS_GRPC, because: 'gRFC A28 hides -bin headers from routes', ...B } },
      ],
    ],
  },
  {
    name: 'a route for gRPC alone',
    on: XDS,
    routes: [to('a', { grpc: {} }), to('b')],
    tries: [
      [{ on: XDS_GRPC }, A],
      [{ on: XDS_HTTP }, B],
      [{ on: XDS_HTTP, method: 'POST', headers: { 'content-type': 'application/grpc' } }, A],
    ],
  },

  {
    name: 'the first route that matches wins, however specific a later one is',
    on: XDS,
    routes: [
      to('a', { safe_regex: { regex: '.*/List' } }),
      to('b', { prefix: '/s/' }),
      to('c', '/s/Get'),
      to('c', '/s/List'),
      to('c'),
    ],
    tries: [
      [{ path: '/s/List' }, A],
      [{ path: '/s/Get' }, B],
      [{ path: '/t/Get' }, C],
    ],
  },
  {
    name: 'a fraction of none, of all and of half',
    on: XDS,
    routes: [
      to('c', fraction(0)),
      to('a', { path: '/s/All', ...fraction(100) }),
      to('a', fraction(50)),
      to('b'),
    ],
    tries: [
      [{ path: '/s/All', times: 4 }, A],
      [{ times: 16 }, { to: 'a b' }],
    ],
  },
  {
    name: 'a request that matches no route is refused',
    on: ALL,
    routes: [to('a', '/s/Get')],
    tries: [[{ path: '/t/List' }, { refused: 'no route' }]],
  },
  {
    name: 'a virtual host with no route for a request does not pass it to another',
    on: XDS,
    hosts: [virtualHost(['own.test'], [to('a', '/s/Get')]), virtualHost(['*'], [to('b')])],
    tries: [[{ authority: 'own.test' }, { refused: 'no route' }]],
  },
];
