'use strict';

// Filters that users supply with `registerFilter`.
const { setImmediate } = require('node:timers/promises');
const { registerFilter } = require('xds-mesh');
const { CALLED, LIVE, OUTBOUND, to, typed, withFilters } = require('./words');

const struct = (type, value) =>
  typed('xds.type.v3.TypedStruct', { type_url: `type.googleapis.com/${type}`, value });
const filter = (type, value, fields) => ({
  name: 'f',
  typed_config: struct(type, value),
  ...fields,
});

registerFilter('cases.Stamp', {
  sides: ['outbound', 'inbound', 'cluster'],
  onRequest({ headers, path, peer, metadata }, { text }, listed) {
    headers.set('X-Stamp', `${text} of ${listed.text}`);
    headers.append('x-list', 'ours');
    headers.delete('x-gone');
    headers.set('x-seen', `${path} ${peer?.address ?? 'own'}`);
    metadata.set('cases', { role: headers.get('X-Role') });
  },
  onResponse({ headers, status, request }, { text }) {
    headers.set('x-stamp', `${text} ${status} ${request.headers.get('x-list')}`);
    headers.delete('x-secret');
  },
});

/** What the filter `cases.Act` does, by the request's header `x-act`. */
const ACTS = {
  'waits and edits': async ({ headers }) => headers.set('x-waited', await setImmediate('yes')),
  refuses: () => ({ status: 401, headers: { 'WWW-Authenticate': 'Key' }, body: 'No key' }),
  'refuses later': async () => ({ status: 429, grpcStatus: 8 }),
  throws: () => JSON.parse('{'),
  rejects: () => Promise.reject(new Error('broken')),
  hangs: () => new Promise(() => {}),
  'says true': () => true,
  'says null': async () => null,
  'has no status': () => ({ body: 'No' }),
  'says OK in gRPC': () => ({ status: 403, grpcStatus: 0 }),
  'splits a header': ({ headers }) => headers.set('x-a', 'a\r\nx-admin: 1'),
  'names a header badly': ({ headers }) => headers.append('x a', 'a'),
  'moves the request': ({ headers }) => headers.set(':path', '/admin'),
  'reframes the body': ({ headers }) => headers.delete('Content-Length'),
  'splits its refusal': () => ({ status: 403, headers: { 'x-a': 'a\nb' } }),
  'forges claims': ({ metadata }) => metadata.set('xds_mesh.jwt_claims', { idp: {} }),
};
registerFilter('cases.Act', {
  timeoutMs: 200,
  onRequest: request => ACTS[request.headers.get('x-act')]?.(request),
});
const acting = act => ({ headers: { 'x-act': act } });

const RBAC = {
  name: 'rbac',
  typed_config: typed('envoy.extensions.filters.http.rbac.v3.RBAC', {
    rules: {
      policies: {
        admins: {
          permissions: [{ any: true }],
          principals: [
            {
              metadata: {
                filter: 'cases',
                path: [{ key: 'role' }],
                value: { string_match: { exact: 'admin' } },
              },
            },
          ],
        },
      },
    },
  }),
};

module.exports = [
  {
    name: 'registered filter: it sees and edits a request and its response',
    on: LIVE,
    filters: [filter('cases.Stamp', { text: 'chain' })],
    tries: [
      [
        { headers: { 'x-list': 'theirs', 'x-gone': '1', 'x-stamp': 'forged' } },
        {
          to: 'a',
          saw: { 'x-stamp': 'chain of chain', 'x-list': 'theirs,ours', 'x-gone': null },
          got: { 'x-stamp': 'chain 200 theirs,ours', 'x-secret': null, 'x-reply': 'app' },
        },
      ],
      [{ on: CALLED }, { to: 'a', saw: { 'x-seen': '/shop.Orders/Get 127.0.0.1' } }],
      [{ on: ['channel', 'dispatcher'] }, { to: 'a', saw: { 'x-seen': '/shop.Orders/Get own' } }],
    ],
  },
  {
    name: 'registered filter: routes override it and turn it off',
    on: LIVE,
    filters: [filter('cases.Stamp', { text: 'chain' })],
    routes: [
      to('b', '/own/config', {
        typed_per_filter_config: { f: typed('cases.Stamp', { text: 'route' }) },
      }),
      to('c', '/turned/off', {
        typed_per_filter_config: {
          f: typed('envoy.config.route.v3.FilterConfig', { disabled: true }),
        },
      }),
    ],
    tries: [
      [{ path: '/own/config' }, { to: 'b', saw: { 'x-stamp': 'route of chain' } }],
      [{ path: '/turned/off' }, { to: 'c', saw: { 'x-stamp': null }, got: { 'x-secret': 'app' } }],
    ],
  },
  {
    name: "registered filter: it runs among a cluster's own filters",
    on: OUTBOUND,
    clusters: { a: withFilters(filter('cases.Stamp', { text: 'cluster' })) },
    tries: [
      [
        {},
        {
          to: 'a',
          saw: { 'x-stamp': 'cluster of cluster' },
          got: { 'x-stamp': 'cluster 200 ours' },
        },
      ],
    ],
  },
  {
    name: 'registered filter: it may wait, and may refuse',
    on: LIVE,
    filters: [filter('cases.Act')],
    tries: [
      [acting('waits and edits'), { to: 'a', saw: { 'x-waited': 'yes' } }],
      [acting('refuses'), { filtered: 401, got: { 'www-authenticate': 'Key' }, body: 'No key' }],
      [acting('refuses later'), { filtered: 429, grpc: 'RESOURCE_EXHAUSTED' }],
    ],
  },
  {
    name: 'registered filter: a fault of its own fails that request alone',
    on: LIVE,
    filters: [filter('cases.Act')],
    tries: Object.keys(ACTS)
      .filter(act => !/^waits|^refuses/.test(act))
      .flatMap(act => [
        [acting(act), { refused: 'filter failed' }],
        [{}, { to: 'a' }],
      ]),
  },
  {
    name: 'registered filter: RBAC matches the metadata that it leaves',
    on: CALLED,
    filters: [filter('cases.Stamp', { text: 'chain' }), RBAC],
    tries: [
      [{ headers: { 'x-role': 'admin' } }, { to: 'a' }],
      [{ headers: { 'x-role': 'guest' } }, { filtered: 403 }],
      [{}, { filtered: 403, got: { 'x-stamp': /^chain/ } }],
    ],
  },
];
