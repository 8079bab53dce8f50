'use strict';

const http = require('node:http');
const express = require('express');
const { exportJWK, generateKeyPair } = require('jose');
const t = require('tap');
const { manager, named, startSidecar } = require('../support/sidecar');

const anyone = [{ any: true }];
const rules = (action, ...permissions) => ({
  rules: { action, policies: { rule: { permissions, principals: anyone } } },
});
const rbac = (...given) => named('rbac', 'filters.http.rbac.v3.RBAC', rules(...given));
const path = matcher => ({ url_path: { path: matcher } });
const DISGUISES = ['/API/deleteUser', '/api/deleteuser', '/api/deleteUser/'];

/** An Express application with its default settings, which takes each disguise for its own route. */
async function start(t) {
  const app = express();
  app.get('/api/deleteUser', (req, res) => res.status(201).end());
  app.use((req, res) => res.end());
  const sidecar = await startSidecar(t, { server: http.createServer(app) });
  const push = fields => sidecar.push({ filter_chains: [{ filters: [manager('http', fields)] }] });
  const statuses = (...paths) =>
    Promise.all(paths.map(async path => (await sidecar.get({}, path)).status));
  await push();
  t.same(await statuses(...DISGUISES), [201, 201, 201]);
  return { ...sidecar, push, statuses };
}

t.test('a DENY covers every spelling that the application takes for its path', async t => {
  const { push, statuses, port } = await start(t);
  const template = named('t', 'path.match.uri_template.v3.UriTemplateMatchConfig', {
    path_template: '/*/deleteUser',
  });
  const permissions = [
    path({ exact: '/api/deleteUser' }),
    path({ prefix: '/api/deleteU' }),
    path({ suffix: '/deleteUser' }),
    path({ safe_regex: { regex: '/api/delete[A-Z]\\w+' } }),
    { uri_template: template },
    { header: { name: ':path', string_match: { exact: '/api/deleteUser' } } },
  ];
  // A long list is looked up in an index, where a short one is tried in turn.
  const others = Array.from({ length: 30 }, (_, i) => path({ exact: `/other/${i}` }));
  for (const permission of permissions) {
    const forms = [
      rbac('DENY', permission),
      rbac('DENY', ...others, permission),
      rbac('ALLOW', { not_rule: permission }),
    ];
    for (const filter of forms) {
      await push({ filters: [filter] });
      t.same(
        await statuses(...DISGUISES, '/api//deleteUser', '/api/deleteUser;a/b', '/API/list/'),
        [403, 403, 403, 403, 403, 200],
        JSON.stringify(permission),
      );
    }
  }
  await push({ filters: [rbac('DENY', path({ prefix: '/api/' }))] });
  t.same(await statuses('/api'), [200], 'a rule for what is under a path leaves that path alone');
  await push({ filters: [rbac('ALLOW', path({ exact: '/api/deleteUser' }))] });
  t.same(
    await statuses('/api/deleteUser', ...DISGUISES),
    [201, 403, 403, 403],
    'an ALLOW is no wider',
  );
  await push({
    filters: [rbac('DENY', { header: { name: ':method', string_match: { exact: 'GET' } } })],
  });
  t.equal((await fetch(`http://127.0.0.1:${port}/api/deleteUser`, { method: 'HEAD' })).status, 403);
});

t.test('a rule that asks for a token covers those spellings too', async t => {
  const { push, statuses, port } = await start(t);
  const keys = [await exportJWK((await generateKeyPair('ES256')).publicKey)];
  const providers = { login: { local_jwks: { inline_string: JSON.stringify({ keys }) } } };
  const requires = { provider_name: 'login' };
  const pushRules = (...rules) =>
    push({
      filters: [named('jwt', 'filters.http.jwt_authn.v3.JwtAuthentication', { providers, rules })],
    });
  for (const match of [
    { path: '/api/deleteUser' },
    { safe_regex: { regex: '/api/delete[A-Z]\\w+' } },
  ]) {
    await pushRules({ match, requires }, { match: { prefix: '/' } });
    t.same(await statuses(...DISGUISES, '/API/list/'), [401, 401, 401, 200]);
    t.same(await statuses('/api/deleteUser;a/b', '/api/list;a'), [401, 200]);
  }
  const method = exact => ({
    prefix: '/',
    headers: [{ name: ':method', string_match: { exact } }],
  });
  const head = async () => (await fetch(`http://127.0.0.1:${port}/`, { method: 'HEAD' })).status;
  await pushRules({ match: method('GET'), requires });
  t.equal(await head(), 401, 'HEAD reaches the handler for GET');
  await pushRules({ match: method('GET'), requires }, { match: method('HEAD') });
  t.equal(await head(), 200, 'unless it has a rule of its own');
  await pushRules({ match: { path: '/health' } }, { match: { prefix: '/' }, requires });
  t.same(await statuses('/health', '/HEALTH'), [200, 401], 'an open path is no wider');
});

t.test("a spelling that would get round a route's own rules is refused", async t => {
  const { push, statuses } = await start(t);
  const route = { cluster: 'app' };
  const override = rbac => ({
    rbac: named('', 'filters.http.rbac.v3.RBACPerRoute', { rbac }).typed_config,
  });
  const allowing = () => override(rules('ALLOW', { any: true }));
  const pushRoutes = (own, rest) =>
    push({
      filters: [rbac('ALLOW', { any: true })],
      routes: [
        { match: { path: '/api/deleteUser' }, ...own },
        { match: { prefix: '/' }, route, typed_per_filter_config: rest },
      ],
    });
  const strict = [
    { route, typed_per_filter_config: override({ rules: {} }) },
    { direct_response: { status: 403 } },
  ];
  for (const own of strict) {
    await pushRoutes(own);
    t.same(
      await statuses('/api/deleteUser', ...DISGUISES, '/API/list/'),
      [403, 400, 400, 400, 200],
    );
  }
  for (const own of [override(), allowing()]) {
    await pushRoutes({ route, typed_per_filter_config: own }, allowing());
    t.same(await statuses(...DISGUISES), [201, 201, 201], 'unless it has none, or the same');
  }
});
