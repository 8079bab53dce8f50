'use strict';

// What a connection manager does to a request before it is routed.
const { CALLED, EXPLAIN, LIVE, XDS, XDS_GRPC, to, virtualHost } = require('./words');

const BAD = { refused: 'bad request' };
const TOO_LARGE = { refused: 'too large' };
const CLEANED = { to: 'a', saw: { ':path': '/s/Get' } };
const manyHeaders = count =>
  Object.fromEntries(Array.from({ length: count }, (_, i) => [`x-${i}`, '1']));

/** A case in which only the path `/s/Get` goes to `a`. */
const pathCase = (name, manager, ...tries) => ({
  name,
  on: XDS,
  manager,
  routes: [to('a', '/s/Get'), to('b')],
  tries: tries.map(([path, outcome]) => [{ path }, outcome]),
});
const escapedSlashes = (action, outcome) =>
  pathCase(`escaped slashes: ${action}`, { path_with_escaped_slashes_action: action }, [
    '/s%2FGet',
    outcome,
  ]);

module.exports = [
  {
    name: 'max_request_headers_kb',
    on: XDS,
    manager: { max_request_headers_kb: 2 },
    tries: [
      [{ headers: { 'x-v': 'x'.repeat(1000) } }, { to: 'a' }],
      [{ headers: { 'x-v': 'x'.repeat(3000) } }, TOO_LARGE],
    ],
  },
  {
    name: 'max_headers_count',
    on: XDS,
    manager: { common_http_protocol_options: { max_headers_count: 20 } },
    tries: [
      [{ headers: manyHeaders(5) }, { to: 'a' }],
      [{ headers: manyHeaders(21) }, TOO_LARGE],
    ],
  },
  {
    name: 'a header with an underscore is refused',
    on: XDS,
    manager: {
      common_http_protocol_options: { headers_with_underscores_action: 'REJECT_REQUEST' },
    },
    tries: [
      [{ headers: { 'x-v': '1' } }, { to: 'a' }],
      [{ headers: { x_v: '1' } }, BAD],
    ],
  },
  {
    name: 'a header with an underscore is dropped before routing',
    on: XDS,
    manager: { common_http_protocol_options: { headers_with_underscores_action: 'DROP_HEADER' } },
    routes: [to('b', { headers: [{ name: 'x_v', present_match: true }] }), to('a')],
    tries: [[{ headers: { x_v: '1' } }, { to: 'a', saw: { x_v: null } }]],
  },

  pathCase(
    'normalize_path',
    { normalize_path: true },
    ['/t/../s/./Get', CLEANED],
    ['/s/%47et', CLEANED],
  ),
  pathCase('merge_slashes', { merge_slashes: true }, ['/s//Get', CLEANED]),
  escapedSlashes('UNESCAPE_AND_FORWARD', CLEANED),
  escapedSlashes('KEEP_UNCHANGED', { to: 'b', saw: { ':path': '/s%2FGet' } }),
  escapedSlashes('REJECT_REQUEST', BAD),
  escapedSlashes('UNESCAPE_AND_REDIRECT', {
    answered: 307,
    got: { location: '/s/Get' },
    but: {
      on: XDS_GRPC,
      because: 'Envoy refuses a gRPC call, which cannot follow a redirect',
      ...BAD,
    },
  }),
  pathCase('a path is left as it is by default', {}, [
    '/t/../s/Get',
    {
      to: 'b',
      saw: { ':path': '/t/../s/Get' },
      but: {
        on: ['gateway', 'HTTP server'],
        because: 'its backend might resolve a path that rules saw unresolved',
        ...BAD,
      },
    },
  ]),

  {
    name: 'strip_any_host_port and strip_trailing_host_dot',
    on: XDS,
    manager: { strip_any_host_port: true, strip_trailing_host_dot: true },
    hosts: [virtualHost(['bare.test'], [to('a')]), virtualHost(['*'], [to('b')])],
    tries: ['bare.test:81', 'bare.test.'].map(authority => [
      { authority },
      {
        to: 'a',
        saw: { ':authority': 'bare.test' },
        but: {
          on: ['channel', 'dispatcher', ...EXPLAIN],
          because:
            'the name that a process dialled chooses its virtual host, before any manager is known',
          to: 'b',
        },
      },
    ]),
  },
  {
    name: 'via',
    on: LIVE,
    manager: { via: 'mesh' },
    tries: [[{}, { to: 'a', saw: { via: 'mesh' }, got: { via: 'mesh' } }]],
  },
  {
    name: 'server_name',
    on: CALLED,
    manager: { server_name: 'shop' },
    tries: [[{}, { to: 'a', got: { server: 'shop' } }]],
  },
  {
    name: 'a caller cannot claim a certificate',
    on: CALLED,
    tries: [
      [
        { headers: { 'x-forwarded-client-cert': 'URI=spiffe://shop/admin' } },
        { to: 'a', saw: { 'x-forwarded-client-cert': null } },
      ],
    ],
  },
  {
    name: 'use_remote_address',
    on: CALLED,
    manager: { use_remote_address: true },
    tries: [
      [
        { headers: { 'x-forwarded-proto': 'https', 'x-envoy-internal': 'true' } },
        {
          to: 'a',
          saw: {
            'x-forwarded-proto': 'http',
            'x-envoy-internal': null,
            'x-request-id': /^[\da-f-]{36}$/,
          },
        },
      ],
    ],
  },
];
