'use strict';

const http = require('node:http');
const t = require('tap');
const { httpService, names } = require('../support/authorizer');
const { until } = require('../support/caller');
const { RBAC, typed } = require('../support/gateway');
const { protect, testBoth } = require('./protected');

const replying = (status, headers, body) => (_, res) => res.writeHead(status, headers).end(body);
const lists = authorization_response => ({ http_service: httpService({ authorization_response }) });

testBoth(
  "a check has the caller's method, path, host and only the allowed headers",
  async (t, start) => {
    const headers_to_add = [
      { key: 'x-from', value: '%REQ(:path)%' },
      { key: 'x-empty', value: '%REQ(x-none)%' },
    ];
    const authorization_request = {
      allowed_headers: { patterns: [{ prefix: 'x-e' }, { exact: 'cookie' }] },
      headers_to_add,
    };
    const { service, send } = await start({
      http_service: httpService({ path_prefix: '/check', authorization_request }),
    });
    const headers = {
      host: 'shop',
      authorization: 'a',
      cookie: 'b',
      'x-other': 'c',
      'x-empty': 'forged',
    };
    t.equal((await send('/a?b', { method: 'POST', body: 'whole', headers })).seen.body, 'whole');
    const [check] = service.requests;
    t.has(check, { method: 'POST', url: '/check/a?b' });
    t.same(check.headers, {
      host: 'shop',
      connection: 'keep-alive',
      authorization: 'a',
      cookie: 'b',
      'x-from': '/a?b',
      'content-length': '0',
    });
  },
);

testBoth(
  'only 200 allows, a 5xx is a failure, and any other answer goes to the caller',
  async (t, start) => {
    const { service, send, statusOf, app } = await start({ http_service: httpService() });
    service.handler = replying(302, { location: '/login', 'x-why': 'unknown' }, 'away');
    t.has(await send(), {
      status: 302,
      body: 'away',
      headers: { location: '/login', 'x-why': 'unknown' },
    });
    service.handler = replying(204);
    t.equal(await statusOf(), 204);
    service.handler = replying(500, {}, 'inside detail');
    t.has(await send(), { status: 403, body: '' });
    service.handler = req => req.socket.end('nonsense');
    t.equal(await statusOf(), 403);
    t.equal(app.requests.length, 0);
  },
);

testBoth("the lists say where each of an answer's headers goes", async (t, start) => {
  const { service, send } = await start(
    lists({
      allowed_upstream_headers: names('x-set'),
      allowed_upstream_headers_to_append: names('x-append'),
      allowed_client_headers_on_success: names('x-success'),
      allowed_client_headers: names('x-denial'),
    }),
  );
  const all = ['x-set', 'x-append', 'x-success', 'x-denial', 'www-authenticate'];
  const given = Object.fromEntries(all.map(name => [name, 'new']));
  const valuesIn = headers => all.map(name => headers[name] ?? '-').join('|');
  service.handler = replying(200, {
    ...given,
    'x-envoy-auth-headers-to-remove': 'X-A , authorization',
  });
  const { seen, headers } = await send('/', {
    headers: { 'x-set': 'old', 'x-append': 'old', 'x-a': '1', authorization: '1' },
  });
  t.same([valuesIn(seen.headers), valuesIn(headers)], ['new|old, new|-|-|-', '-|-|new|-|-']);
  t.same([seen.headers['x-a'], seen.headers.authorization], [undefined, undefined]);
  service.handler = replying(401, given);
  t.equal(valuesIn((await send()).headers), '-|-|-|new|new');
});

testBoth('a caller cannot supply a header that the service may set', async (t, start) => {
  const allowed_upstream_headers = { patterns: [{ prefix: 'x-' }, { exact: 'authorization' }] };
  const { service, send } = await start({
    ...lists({ allowed_upstream_headers }),
    failure_mode_allow: true,
  });
  for (const status of [200, 503]) {
    service.handler = replying(status);
    const { headers } = (
      await send('/', { headers: { 'x-user': 'admin', x_user: 'admin', authorization: 'own' } })
    ).seen;
    t.same(
      [headers['x-user'], headers.x_user, headers.authorization],
      [undefined, undefined, 'own'],
    );
    t.ok(headers['x-request-id']);
  }
});

t.test('headers become metadata for later filters', async t => {
  const metadata = {
    filter: 'envoy.filters.http.ext_authz',
    path: [{ key: 'x-role' }],
    value: { string_match: { exact: 'admin' } },
  };
  const policies = { admin: { permissions: [{ any: true }], principals: [{ metadata }] } };
  const after = [{ name: 'rbac', typed_config: typed(RBAC, { rules: { policies } }) }];
  const { service, statusOf } = await protect(
    t,
    'server',
    lists({ dynamic_metadata_from_headers: names('x-role') }),
    { after },
  );
  t.equal(await statusOf('/', { headers: { 'x-role': 'admin' } }), 403);
  service.handler = replying(200, { 'x-role': 'admin' });
  t.equal(await statusOf(), 200);
});

testBoth('a huge denial is cut short, and is still a denial', async (t, start) => {
  const { service, send } = await start({ http_service: httpService(), failure_mode_allow: true });
  service.handler = replying(401, {}, Buffer.alloc(2 ** 20, 'x'));
  const { status, body } = await send();
  t.same([status, body.length], [401, 2 ** 18]);
});

testBoth(
  'an odd request is checked or refused, and never taken for a failure',
  async (t, start) => {
    const allowed_headers = { patterns: [{ safe_regex: { regex: '.*' } }] };
    const { service, statusOf, app } = await start({
      http_service: httpService(),
      allowed_headers,
      failure_mode_allow: true,
      with_request_body: { max_request_bytes: 9 },
    });
    service.handler = replying(401);
    for (const [path, init] of [
      ['*', { method: 'OPTIONS' }],
      ['/caf\xe9', {}],
      ['/', { method: 'HEAD', body: 'a', headers: { 'content-length': 1 } }],
      ['/', { method: 'GET', body: 'a', headers: { 'content-length': 1 } }],
      [
        '/',
        {
          method: 'PUT',
          body: 'a',
          headers: { expect: '100-continue', te: 'trailers', trailer: 'a' },
        },
      ],
      ['/', { headers: { host: 'a b' } }],
    ]) {
      t.ok((await statusOf(path, init)) >= 400, JSON.stringify([path, init]));
    }
    t.same(app.requests, []);
  },
);

testBoth('a caller that leaves closes its check', async (t, start) => {
  const { service, port } = await start({ http_service: httpService() });
  let held;
  service.handler = (_, res) => (held = res);
  const pending = http.get({ host: '127.0.0.1', port, agent: false }).on('error', () => {});
  await until(() => held);
  pending.socket.resetAndDestroy();
  t.ok(await until(() => held.destroyed));
});
