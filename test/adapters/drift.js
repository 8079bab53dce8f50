'use strict';

const { EXPLAIN, LIVE, XDS_GRPC } = require('./cases/words');

/**
 * Where an adapter differs from the table for no reason. These are reported as `todo`. An entry has
 * `case`, `on`, `today` (what happens instead), and optionally `profile` and the indexes of `tries`.
 */
const DRIFT = [
  ...[
    'normalize_path',
    'merge_slashes',
    'escaped slashes: UNESCAPE_AND_FORWARD',
    'escaped slashes: REJECT_REQUEST',
    'escaped slashes: UNESCAPE_AND_REDIRECT',
  ].map(name => ({
    case: name,
    on: ['channel', 'explain gRPC'],
    today: 'the path is left as it is',
  })),
  ...['max_request_headers_kb', 'max_headers_count', 'a header with an underscore is refused'].map(
    name => ({ case: name, on: EXPLAIN, tries: [1], today: 'the refusal is not foreseen' }),
  ),
  {
    case: 'a header with an underscore is dropped before routing',
    on: ['channel', ...EXPLAIN],
    today: 'routes still match the header',
  },
  {
    case: 'strip_any_host_port and strip_trailing_host_dot',
    on: ['channel', 'dispatcher', ...EXPLAIN],
    today: 'the authority is left as it is',
  },
  { case: 'via', on: ['channel', 'dispatcher'], today: 'the response has no via' },
  {
    case: 'ignore_path_parameters_in_path_matching',
    on: XDS_GRPC,
    today: 'parameters are matched',
  },
  { case: 'a binary header', on: ['server'], today: 'routes see the header, as RBAC should alone' },
  {
    case: 'one line of a repeated header',
    on: ['Linkerd channel'],
    tries: [1],
    today: 'the lines are joined, where a sidecar tries each',
  },
  {
    case: 'a direct response',
    on: ['explain gRPC'],
    profile: 'envoy',
    today: 'it is reported as an unsupported action, though a channel answers with it',
  },
  {
    case: "a route's own answer gets the response's edits",
    on: ['channel'],
    profile: 'envoy',
    today: 'a direct response is not edited',
  },
  {
    case: 'a response meets the filters in reverse order',
    on: LIVE,
    today: "filters' headers are added in the order of the request",
  },
];

module.exports = { DRIFT };
