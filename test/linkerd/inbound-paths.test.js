'use strict';

const t = require('tap');
const L = require('../support/linkerd');
const { get, send, startPod } = require('../support/linkerd-server');

const ANYONE = [L.authz()];
const ADMIN = [L.authz({ identities: [L.identityOf('admin')] })];
const route = (match, authorizations, filters) => ({
  metadata: L.resource('HTTPRoute', 'route'),
  authorizations,
  rules: [{ matches: [match], filters }],
});
const under = prefix => ({ path: { prefix } });

async function expectStatuses(t, session, expected, headers) {
  for (const [status, paths] of Object.entries(expected)) {
    for (const path of paths) t.equal((await send(session, path, headers)).status, +status, path);
  }
}

t.test('a path passes if it stays on its route however it is read', async t => {
  const pod = await startPod(t, { policy: { routes: [route(under('/api'), ANYONE)] } });
  const session = await pod.connect();
  await expectStatuses(t, session, {
    200: ['/api/group%2Fname', '/api//x', '/api/a/../b', '/api/%41', '/api/a\\b', '/api/a;b=c'],
    400: [
      '/api/../x',
      '/api/%2e%2e/x',
      '/api/..%2Fx',
      '/api/..\\x',
      '/api/..;/x',
      '/api/a//../../x',
    ],
    404: ['/api%2Fx', '/x/../api', '//api'],
  });
  t.equal((await send(session, '/api/group%2Fname')).seen().url, '/api/group%2Fname');
});

t.test('no spelling that a router accepts leads past a stricter route', async t => {
  const slash = [{ redirect: { path: { full: '/docs/' } } }];
  const routes = [
    route(under('/'), ANYONE),
    route(under('/admin'), ADMIN),
    route({ path: { exact: '/Keys' } }, ADMIN),
    route({ path: { regex: '/users/\\d+/token' } }, ADMIN),
    route({ path: { exact: '/report' }, method: { registered: 0 } }, ADMIN),
    route({ path: { exact: '/off' } }, ANYONE, [{ failureInjector: { status: 410 } }]),
    route({ path: { exact: '/docs' } }, ANYONE, slash),
  ];
  const pod = await startPod(t, { policy: { routes } });
  const spellings = ['/ADMIN/x', '/%61dmin', '//admin', '//host/admin', '/admin;x', '/admin%2Fx'];
  spellings.push('/keys', '/Keys/', '/Users/1/token', '/users/1/token/');
  const session = await pod.connect();
  await expectStatuses(t, session, {
    200: ['/Other', '/administer', '/keys/x', '/docs/', '/a%2Fb'],
    400: [...spellings, '/OFF'],
    403: ['/admin', '/Keys', '/admin/../x'],
  });
  await expectStatuses(t, session, { 400: ['/report'] }, { ':method': 'HEAD' });
  await expectStatuses(t, await pod.connect({ as: 'admin' }), { 200: spellings });
});

t.test('a filter can set the host, and one that cannot be applied admits no one', async t => {
  const sets = headers => [{ requestHeaderModifier: { set: L.headers(headers) } }];
  const routes = [
    route(under('/legacy'), ANYONE, sets({ Host: 'legacy.example' })),
    route(under('/framed'), ANYONE, sets({ 'Content-Length': '1' })),
  ];
  const pod = await startPod(t, { policy: { routes } });
  const session = await pod.connect();
  t.equal((await send(session, '/legacy')).seen().headers.host, 'legacy.example');
  t.match(await pod.exchange(get('/legacy')), '"host":"legacy.example"');
  t.equal((await send(session, '/framed')).status, 500);
  await pod.logged(/routes\[1\].*set has "content-length"/);
});
