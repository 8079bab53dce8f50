'use strict';

// Header edits, at each level and in Envoy's order.
const {
  HTTP,
  LINKERD_IN,
  LINKERD_OUT,
  LIVE,
  OUTBOUND,
  add,
  matching,
  set,
  to,
  weighted,
} = require('./words');

/** Appends the level's name to `x-order`, both ways. */
const signed = level => ({
  request_headers_to_add: [add('x-order', level)],
  response_headers_to_add: [add('x-order', level)],
});
const inOrder = order => ({ to: 'a', saw: { 'x-order': order }, got: { 'x-order': order } });
const removing = {
  request_headers_to_remove: ['x-drop'],
  response_headers_to_remove: ['x-secret'],
};
const REMOVED = [
  { headers: { 'x-drop': ['1', '2'], 'x-keep': '1' } },
  { to: 'a', saw: { 'x-drop': null, 'x-keep': '1' }, got: { 'x-secret': null, 'x-reply': 'app' } },
];

module.exports = [
  {
    name: "a route appends to, sets and removes a request's headers",
    on: [...LIVE, ...LINKERD_OUT, ...LINKERD_IN],
    routes: [
      to(
        'a',
        {},
        {
          request_headers_to_add: [add('x-add', 'new'), set('X-Set', 'new')],
          request_headers_to_remove: ['X-Drop'],
        },
      ),
    ],
    tries: [
      [{}, { to: 'a', saw: { 'x-add': 'new', 'x-set': 'new' } }],
      [
        { headers: { 'x-add': 'old', 'x-set': ['old', 'older'], 'x-drop': 'old' } },
        { to: 'a', saw: { 'x-add': 'old,new', 'x-set': 'new', 'x-drop': null } },
      ],
    ],
  },
  {
    name: "a route appends to, sets and removes a response's headers",
    on: [...LIVE, ...LINKERD_OUT],
    routes: [
      to('a', '/s/Set', { response_headers_to_add: [set('x-reply', 'new')] }),
      to(
        'a',
        {},
        {
          response_headers_to_add: [add('x-reply', 'new'), add('x-new', 'new')],
          response_headers_to_remove: ['x-secret'],
        },
      ),
    ],
    tries: [
      [{}, { to: 'a', got: { 'x-reply': 'app,new', 'x-new': 'new', 'x-secret': null } }],
      [{ path: '/s/Set' }, { to: 'a', got: { 'x-reply': 'new', 'x-secret': 'app' } }],
    ],
  },
  {
    name: 'ADD_IF_ABSENT, OVERWRITE_IF_EXISTS and empty values',
    on: LIVE,
    host: {
      request_headers_to_add: [
        add('x-absent', 'new', 'ADD_IF_ABSENT'),
        add('x-exists', 'new', 'OVERWRITE_IF_EXISTS'),
        add('x-empty', ''),
        { ...add('x-kept', ''), keep_empty_value: true },
      ],
    },
    tries: [
      [
        {},
        { to: 'a', saw: { 'x-absent': 'new', 'x-exists': null, 'x-empty': null, 'x-kept': '' } },
      ],
      [
        { headers: { 'x-absent': 'old', 'x-exists': 'old' } },
        { to: 'a', saw: { 'x-absent': 'old', 'x-exists': 'new' } },
      ],
    ],
  },
  {
    name: 'a level removes before it adds',
    on: LIVE,
    host: { request_headers_to_add: [add('x-v', 'new')], request_headers_to_remove: ['x-v'] },
    tries: [[{ headers: { 'x-v': 'old' } }, { to: 'a', saw: { 'x-v': 'new' } }]],
  },
  {
    name: 'a value may quote the request',
    on: LIVE,
    host: {
      request_headers_to_add: [add('x-copy', '%REQ(x-v)% 100%%')],
      response_headers_to_add: [add('x-copy', '%REQ(x-v)%')],
    },
    tries: [
      [
        { headers: { 'x-v': '1' } },
        { to: 'a', saw: { 'x-copy': '1 100%' }, got: { 'x-copy': '1' } },
      ],
    ],
  },
  { name: 'a virtual host removes headers', on: LIVE, host: removing, tries: [REMOVED] },
  { name: 'a route configuration removes headers', on: LIVE, table: removing, tries: [REMOVED] },
  {
    name: 'a weighted cluster removes headers',
    on: [...OUTBOUND, ...LINKERD_OUT],
    routes: [to([weighted('a', 1, removing)])],
    tries: [REMOVED],
  },
  {
    name: 'edits run from the most specific level to the least',
    on: LIVE,
    table: signed('table'),
    host: signed('host'),
    routes: [
      to([weighted('a', 1, signed('cluster'))], '/s/Split', signed('route')),
      to('a', {}, signed('route')),
    ],
    tries: [
      [{}, inOrder('route,host,table')],
      [{ path: '/s/Split', on: OUTBOUND }, inOrder('cluster,route,host,table')],
    ],
  },
  {
    name: 'most_specific_header_mutations_wins',
    on: LIVE,
    table: { ...signed('table'), most_specific_header_mutations_wins: true },
    host: signed('host'),
    routes: [
      to([weighted('a', 1, signed('cluster'))], '/s/Split', signed('route')),
      to('a', {}, signed('route')),
    ],
    tries: [
      [{}, inOrder('table,host,route')],
      [{ path: '/s/Split', on: OUTBOUND }, inOrder('cluster,table,host,route')],
    ],
  },
  {
    name: 'routes match the headers as they were before any edit',
    on: LIVE,
    table: { request_headers_to_add: [add('x-v', '1')] },
    routes: [to('b', { headers: [{ name: 'x-v', present_match: true }] }), to('a')],
    tries: [[{}, { to: 'a', saw: { 'x-v': '1' } }]],
  },
  {
    name: "a route's own answer gets the response's edits",
    on: [...HTTP, 'HTTP server', 'channel'],
    host: signed('host'),
    routes: [
      { match: matching('/s/Moved'), redirect: { path_redirect: '/new' }, ...signed('route') },
      { match: matching(), direct_response: { status: 403 }, ...signed('route') },
    ],
    tries: [
      [
        { path: '/s/Moved', on: HTTP },
        { answered: 301, got: { 'x-order': 'route,host' } },
      ],
      [{ profile: 'envoy' }, { answered: 403, got: { 'x-order': 'route,host' } }],
    ],
  },
  {
    name: 'internal_only_headers are taken from outside callers before routing',
    on: LIVE,
    table: { internal_only_headers: ['x-staff'] },
    routes: [to('b', { headers: [{ name: 'x-staff', present_match: true }] }), to('a')],
    tries: [
      [
        { headers: { 'x-staff': '1' } },
        {
          to: 'a',
          saw: { 'x-staff': null },
          but: {
            on: ['channel', 'dispatcher'],
            because: "a process's own requests are internal",
            to: 'b',
            saw: { 'x-staff': '1' },
          },
        },
      ],
    ],
  },
  {
    name: 'the count of attempts',
    on: OUTBOUND,
    host: { include_request_attempt_count: true, include_attempt_count_in_response: true },
    tries: [
      [
        {},
        { to: 'a', saw: { 'x-envoy-attempt-count': '1' }, got: { 'x-envoy-attempt-count': '1' } },
      ],
    ],
  },
];
