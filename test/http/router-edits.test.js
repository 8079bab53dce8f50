'use strict';

const { hostname } = require('node:os');
const t = require('tap');
const { route } = require('xds-mesh/testing');
const { add, startRouted } = require('./routed');

const regex = (pattern, substitution) => ({ pattern: { regex: pattern }, substitution });
const at = (prefix, action, more) => route('blue', { match: { prefix }, action, ...more });

t.test('a path is rewritten by prefix or regex, and keeps its query', async t => {
  const { send } = await startRouted(t, [
    at('/old/', { prefix_rewrite: '/new/' }),
    route('blue', { match: { safe_regex: { regex: '/r.x' } }, action: { prefix_rewrite: '/all' } }),
    at('/swap', { regex_rewrite: regex('^/swap/([^/]+)/(.*)$', '/\\2/\\1') }),
    at('/bare/', { regex_rewrite: regex('^/bare/', '') }),
    at('/'),
  ]);
  for (const [path, url] of [
    ['/old/a?q=/old/', '/new/a?q=/old/'],
    ['/rex?q', '/all?q'],
    ['/swap/a/b?q', '/b/a?q'],
    ['/bare/http://elsewhere/', '/http://elsewhere/'],
  ]) {
    t.has((await send(path)).seen, { url, headers: { 'x-envoy-original-path': path } }, path);
  }
  t.notOk((await send('/plain')).seen.headers['x-envoy-original-path']);
});

t.test('a rewrite cannot make a path climb out of its prefix', async t => {
  const { send, blue } = await startRouted(t, [at('/files', { prefix_rewrite: '/public/' })]);
  for (const path of ['/files../key', '/files%2E%2e/key', '/files..%2fkey', '/files..']) {
    await t.rejects(send(path), { code: 'REQUEST_INVALID', message: /climbs/ }, path);
  }
  t.same(blue.requests, []);
  t.equal((await send('/files..a')).seen.url, '/public/..a');
});

t.test('a host is rewritten from a literal, a header or the path', async t => {
  const { send } = await startRouted(t, [
    at('/literal', { host_rewrite_literal: 'inner', append_x_forwarded_host: true }),
    at('/header', { host_rewrite_header: 'x-host' }),
    at('/', { host_rewrite_path_regex: regex('^/([^/]+)/.*$', '\\1') }),
  ]);
  const seen = async (path, headers) => (await send(path, { headers })).seen.headers;
  t.has(await seen('/literal', { 'x-forwarded-host': 'edge' }), {
    host: 'inner',
    'x-envoy-original-host': 'orders',
    'x-forwarded-host': 'edge,orders',
  });
  t.equal((await seen('/header', { 'x-host': 'other:81' })).host, 'other:81');
  t.equal((await seen('/header')).host, 'orders');
  t.equal((await seen('/shop.example/a?q')).host, 'shop.example');
  await t.rejects(seen('/header', { 'x-host': 'a@b/c d' }), { code: 'REQUEST_INVALID' });
});

for (const [mostSpecificWins, order] of [
  [false, ['cluster', 'route', 'host', 'config']],
  [true, ['cluster', 'config', 'host', 'route']],
]) {
  t.test(`header edits are applied in the order ${order.join(', ')}`, async t => {
    const edits = level => ({
      request_headers_to_add: [add('x-order', level)],
      response_headers_to_add: [add('x-order', level)],
    });
    const clusters = [{ name: 'blue', weight: 1, host_rewrite_literal: 'w', ...edits('cluster') }];
    const list = [
      { match: { prefix: '/' }, route: { weighted_clusters: { clusters } }, ...edits('route') },
    ];
    const config = {
      most_specific_header_mutations_wins: mostSpecificWins,
      virtualHost: edits('host'),
      ...edits('config'),
    };
    const { seen, headers } = await (await startRouted(t, list, { config })).send('/');
    t.has(seen.headers, { 'x-order': order.join(', '), host: 'w' });
    t.same(headers['x-order'], order);
  });
}

t.test('each append action does what it says, after the removals', async t => {
  const { send } = await startRouted(t, [
    route('blue', {
      request_headers_to_remove: ['x-gone', 'x-again'],
      response_headers_to_remove: ['x-backend'],
      request_headers_to_add: [
        add('x-again', 'new'),
        add('user-agent', 'new'),
        add('x-kept', 'new', 'ADD_IF_ABSENT'),
        add('x-added', 'new', 'ADD_IF_ABSENT'),
        add('x-set', 'new', 'OVERWRITE_IF_EXISTS_OR_ADD'),
        add('x-changed', 'new', 'OVERWRITE_IF_EXISTS'),
        add('x-never', 'new', 'OVERWRITE_IF_EXISTS'),
        add('x-dropped', ''),
        add('x-empty', '', undefined, { keep_empty_value: true }),
      ],
    }),
  ]);
  const names = ['x-gone', 'x-again', 'user-agent', 'x-kept', 'x-set', 'x-changed'];
  const { seen, headers } = await send('/', { headers: names.flatMap(name => [name, 'old']) });
  t.same(
    Object.fromEntries(Object.entries(seen.headers).filter(([n]) => /^(x-(?!envoy)|u)/.test(n))),
    {
      'x-again': 'new',
      'user-agent': 'old,new',
      'x-kept': 'old',
      'x-added': 'new',
      'x-set': 'new',
      'x-changed': 'new',
      'x-empty': '',
    },
  );
  t.notOk(headers['x-backend']);
});

t.test('operators in header values are filled in, and never add a line', async t => {
  const { send, blue } = await startRouted(t, [
    route('blue', {
      name: 'naïve\r\nx-injected: 1',
      request_headers_to_add: [
        add('x-a', '%REQ(:METHOD)% %REQ(x-no?x-user)% %REQ(x-user):2% %PROTOCOL% 100%%'),
        add('x-b', '%VIRTUAL_HOST_NAME% %UPSTREAM_CLUSTER% %HOSTNAME%'),
        add('x-route', '%ROUTE_NAME%'),
        add('x-none', '%REQ(x-no)%%DOWNSTREAM_REMOTE_ADDRESS%'),
      ],
      response_headers_to_add: [add('x-c', '%RESPONSE_CODE% %RESP(x-backend)% %UPSTREAM_HOST%')],
    }),
  ]);
  const { seen, headers } = await send('/', { headers: { 'x-user': 'tester' } });
  t.has(seen.headers, {
    'x-a': 'GET tester te HTTP/1.1 100%',
    'x-b': `orders blue ${hostname()}`,
    'x-route': Buffer.from('naïvex-injected: 1').toString('latin1'),
  });
  t.same([seen.headers['x-none'], seen.headers['x-injected']], [undefined, undefined]);
  t.equal(headers['x-c'], `200 blue ${blue.address}`);
});

t.test('a redirect is built from each of its fields', async t => {
  const cases = [
    [{ https_redirect: true }, 'https://orders/0/a?q'],
    [{ scheme_redirect: 'ws', port_redirect: 81 }, 'ws://orders:81/1/a?q'],
    [{ host_redirect: 'shop', response_code: 'SEE_OTHER' }, 'http://shop/2/a?q', 303],
    [{ path_redirect: '/b', response_code: 'PERMANENT_REDIRECT' }, 'http://orders/b?q', 308],
    [{ path_redirect: '/b', strip_query: true }, 'http://orders/b'],
    [{ path_redirect: '/b?own', strip_query: true }, 'http://orders/b?own'],
    [{ prefix_rewrite: '/v2/' }, 'http://orders/v2/a?q'],
    [{ regex_rewrite: regex('^/7/', '.'), strip_query: true }, 'http://orders/.a'],
    [{ https_redirect: true }, 'https://orders/8/a?q', 301, 'orders:80'],
    [{ https_redirect: true }, 'https://orders:81/9/a?q', 301, 'orders:81'],
    [{ port_redirect: 82 }, 'http://[::1]:82/10/a?q', 301, '[::1]:81'],
  ];
  const list = cases.map(([redirect], i) => ({ match: { prefix: `/${i}/` }, redirect }));
  const { send } = await startRouted(t, list);
  for (const [i, [, location, status = 301, host = 'orders']] of cases.entries()) {
    const response = await send(`/${i}/a?q`, { headers: { host } });
    t.has(response, { status, headers: { location }, text: '' }, location);
  }
});

t.test('fetch follows a redirect through the mesh', async t => {
  const list = [{ match: { path: '/old' }, redirect: { path_redirect: '/new' } }, route('blue')];
  const { echo } = await startRouted(t, list);
  t.equal((await echo('http://orders/old')).url, '/new');
});

t.test('a direct response has its status, its body and the edits', async t => {
  const direct_response = { status: 418, body: { inline_string: 'thé' } };
  const { send, fetch } = await startRouted(t, [
    { match: { path: '/none' }, direct_response: { status: 204 } },
    {
      match: { path: '/html' },
      direct_response,
      response_headers_to_add: [add('content-type', 'text/html')],
    },
    { match: { prefix: '/' }, direct_response },
  ]);
  const headers = { 'content-type': 'text/plain', 'content-length': '4' };
  t.same(await send('/'), { status: 418, headers, text: 'thé', seen: undefined });
  t.has(await send('/', { method: 'HEAD' }), { status: 418, headers, text: '' });
  t.equal((await send('/html')).headers['content-type'], 'text/html');
  t.equal((await fetch('http://orders/none')).status, 204);
  for (let i = 0; i < 2; i++) t.equal(await (await fetch('http://orders/')).text(), 'thé');
  t.has(await send('/', { method: 'POST', headers: { 'content-type': 'application/grpc' } }), {
    status: 200,
    headers: { 'grpc-status': '2', 'grpc-message': 'th%C3%A9' },
    text: '',
  });
});
