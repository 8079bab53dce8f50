'use strict';

// The header mutation filter, at the Listener, on routes and among a cluster's own filters.
const { LIVE, OUTBOUND, add, set, to, typed, weighted, withFilters } = require('./words');

const TYPE = 'envoy.extensions.filters.http.header_mutation.v3.HeaderMutation';

const both = (...list) => ({ request_mutations: list, response_mutations: list });
const signs = name => both({ append: add('x-order', name) });
const filter = (mutations, fields, name = 'f') => ({
  name,
  typed_config: typed(TYPE, { mutations, ...fields }),
});
const at = (mutations, name = 'f') => ({
  typed_per_filter_config: { [name]: typed(`${TYPE}PerRoute`, { mutations }) },
});
const ordered = (saw, got = saw) => ({ to: 'a', saw: { 'x-order': saw }, got: { 'x-order': got } });
const levels = { table: at(signs('table')), host: at(signs('host')) };

module.exports = [
  {
    name: 'header mutation: each step sees the one before',
    on: LIVE,
    filters: [
      filter({
        request_mutations: [
          { remove: 'x-gone' },
          { append: set('x-one', 'new') },
          { append: add('x-copy', '%REQ(x-one)%') },
          { append: add('x-kept', 'ours', 'ADD_IF_ABSENT') },
          { append: add('x-default', 'ours', 'ADD_IF_ABSENT') },
          { append: add('x-default', 'second', 'ADD_IF_ABSENT') },
          { append: add('x-grown', 'ours', 'ADD_IF_ABSENT') },
          { append: add('x-grown', 'more') },
          { append: add('x-undone', 'ours', 'ADD_IF_ABSENT') },
          { append: add('x-absent', 'ours', 'OVERWRITE_IF_EXISTS') },
          { append: add('x-undone', 'ours') },
          { remove: 'x-undone' },
          { remove_on_match: { key_matcher: { prefix: 'x-debug-' } } },
        ],
        response_mutations: [
          { append: add('x-echo', '%REQ(x-copy)% %RESP(x-reply)%') },
          { remove_on_match: { key_matcher: { suffix: 'secret' } } },
        ],
      }),
    ],
    tries: [
      [
        { headers: { 'x-gone': '1', 'x-one': 'old', 'x-kept': 'theirs', 'x-debug-a': '1' } },
        {
          to: 'a',
          saw: {
            ...{ 'x-one': 'new', 'x-copy': 'new', 'x-kept': 'theirs' },
            ...{ 'x-default': 'ours', 'x-grown': 'ours,more' },
            ...{ 'x-gone': null, 'x-absent': null, 'x-undone': null, 'x-debug-a': null },
          },
          got: { 'x-echo': 'new app', 'x-secret': null, 'x-reply': 'app' },
        },
      ],
    ],
  },
  {
    name: 'header mutation: a name or value that gRPC metadata cannot hold is sent',
    on: OUTBOUND,
    filters: [
      filter({
        request_mutations: [
          { append: add('x-city', 'Malmö') },
          { append: add('x-odd~name', 'yes') },
          { append: add('x-gone', 'Malmö') },
          { remove: 'x-gone' },
        ],
      }),
    ],
    tries: [
      [
        { headers: { 'x-city': 'Lund' } },
        {
          to: 'a',
          saw: {
            'x-city': Buffer.from('Lund,Malmö').toString('latin1'),
            'x-odd~name': 'yes',
            'x-gone': null,
          },
        },
      ],
    ],
  },
  {
    name: 'header mutation: every level applies, the least specific last',
    on: LIVE,
    filters: [filter(signs('chain'))],
    ...levels,
    routes: [to('a', {}, at(signs('route')))],
    tries: [[{}, ordered('chain,route,host,table')]],
  },
  {
    name: 'header mutation: most_specific_header_mutations_wins',
    on: OUTBOUND,
    filters: [filter(signs('chain'), { most_specific_header_mutations_wins: true })],
    ...levels,
    routes: [to([weighted('a', 1, at(signs('weighted')))], {}, at(signs('route')))],
    tries: [[{}, ordered('chain,table,host,route,weighted')]],
  },
  {
    name: 'header mutation: one that is disabled acts only on the routes that configure it',
    on: LIVE,
    filters: [{ ...filter(signs('chain')), disabled: true }],
    routes: [to('a', '/s/On', at(signs('route'))), to('a')],
    tries: [
      [{ path: '/s/On' }, ordered('chain,route')],
      [{}, ordered(null)],
    ],
  },
  {
    name: "header mutation: a cluster's comes after the route's edits, and routes override it",
    on: OUTBOUND,
    filters: [filter(signs('chain'))],
    clusters: { a: withFilters(filter(signs('cluster'), {}, 'g')) },
    routes: [
      to('a', '/s/Own', at(signs('override'), 'g')),
      to('b', '/s/Other'),
      to(
        'a',
        {},
        {
          request_headers_to_add: [add('x-order', 'route')],
          response_headers_to_add: [add('x-order', 'route')],
        },
      ),
    ],
    tries: [
      [{}, ordered('chain,route,cluster', 'cluster,route,chain')],
      [{ path: '/s/Own' }, ordered('chain,cluster,override', 'cluster,override,chain')],
      [{ path: '/s/Other' }, { ...ordered('chain'), to: 'b' }],
    ],
  },
  {
    name: 'header mutation: a local reply is edited too',
    on: LIVE,
    filters: [
      filter(signs('before')),
      {
        name: 'limit',
        typed_config: typed('envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit', {
          stat_prefix: 'none',
          token_bucket: { max_tokens: 0, fill_interval: '60s' },
        }),
      },
      filter(signs('after'), {}, 'g'),
    ],
    tries: [[{}, { filtered: 429, got: { 'x-order': 'after,before' } }]],
  },
];
