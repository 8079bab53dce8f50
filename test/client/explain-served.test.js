'use strict';

// `explain` for a caller of a served port. test/adapters compares its routes and filters with a port's.
const net = require('node:net');
const t = require('tap');
const { ListenerType, XdsClient, registerFilter } = require('xds-mesh');
const { LinkerdClient } = require('xds-mesh/linkerd');
const { serverListener, serverRoutes } = require('xds-mesh/testing');
const { start } = require('../cli/command');
const { until } = require('../support/caller');
const { typed } = require('../support/gateway');
const { startLinkerd } = require('../support/linkerd');
const { startMesh } = require('../support/mesh');
const sidecar = require('../support/sidecar');
const { ALLOW_MISSING, anyOf, bearer, createIssuer, jwtFilter } = require('../support/tokens');

const { allowing, callerTls, downstreamTls, manager, named, networkRbac, startSidecar } = sidecar;
const { httpInspector, tcpProxy, tlsInspector } = sidecar;
const issuer = createIssuer();

/** They all have one name, as Istio's do. */
const rbac = (action, name, principal, permission = { any: true }) =>
  named('rbac', 'filters.http.rbac.v3.RBAC', {
    rules: { action, policies: { [name]: { permissions: [permission], principals: [principal] } } },
  });
const is = name => ({ authenticated: { principal_name: { exact: `spiffe://shop/${name}` } } });
const inGroup = exact => ({
  metadata: {
    filter: 'envoy.filters.http.jwt_authn',
    path: [{ key: 'payload' }, { key: 'group' }],
    value: { string_match: { exact } },
  },
});

function withNames(socket, prefix) {
  const { validation_context } = socket.typed_config.common_tls_context;
  validation_context.match_typed_subject_alt_names = [{ san_type: 'URI', matcher: { prefix } }];
  return socket;
}

const provider = issuer.provider({ payload_in_metadata: 'payload' });
const MESH = {
  name: 'mesh',
  filter_chain_match: { transport_protocol: 'tls' },
  transport_socket: withNames(downstreamTls(), 'spiffe://shop/ns'),
  filters: [
    networkRbac(allowing({ not_id: is('ns/banned') })),
    manager('mesh', {
      normalize_path: true,
      filters: [
        jwtFilter({ idp: provider }, { requires: anyOf('idp', ALLOW_MISSING) }),
        rbac('DENY', 'no-admin', { any: true }, { url_path: { path: { prefix: '/admin' } } }),
        rbac('ALLOW', 'web-or-staff', { or_ids: { ids: [is('ns/web'), inGroup('staff')] } }),
      ],
    }),
  ],
};
const LISTENER = {
  listener_filters: [tlsInspector(), httpInspector()],
  filter_chains: [
    MESH,
    {
      name: 'public',
      filter_chain_match: { server_names: ['*.shop.test'] },
      transport_socket: downstreamTls({ mutual: false }),
      filters: [manager('public', { filters: [rbac('ALLOW', 'web', is('ns/web'))] })],
    },
    {
      name: 'probes',
      filter_chain_match: {
        application_protocols: ['http/1.1'],
        source_prefix_ranges: [{ address_prefix: '127.0.0.2', prefix_len: 32 }],
      },
      filters: [manager('probes', { routes: [{ match: { path: '/' }, route: { cluster: 'a' } }] })],
    },
  ],
};

t.test('it names the chain and the rule that decide, and the port then agrees', async t => {
  const { xds, push, served, port, get } = await startSidecar(t);
  await push(LISTENER);
  await served.ready();
  const [staff, guest] = ['staff', 'guest'].map(group => ({ iss: 'shop', group }));
  for (const [given, status, chain, link, words] of [
    [{ name: 'ns/web' }, 200, 'mesh', undefined, /ALLOW policy "web-or-staff" matches/],
    [{ name: 'ns/web', path: '/a/../admin' }, 403, 'mesh', 'policy', /DENY policy "no-admin"/],
    [{ name: 'ns/cart' }, 403, 'mesh', 'policy', /with 403: no ALLOW policy matches/],
    [{ name: 'ns/cart', claims: staff }, 200, 'mesh', undefined, /"web-or-staff" matches/],
    [{ name: 'ns/cart', claims: guest }, 403, 'mesh', 'policy', /no ALLOW policy/],
    [{ name: 'ns/web', claims: { iss: 'other' } }, 401, 'mesh', 'policy', /"jwt" refuses/],
    [{ name: 'ns/banned' }, 'closed', 'mesh', 'policy', /Network filter "rbac" closes/],
    [{ name: 'stranger' }, 'closed', 'mesh', 'identity', /no accepted subject alternative name/],
    [{ tls: true }, 'closed', 'mesh', 'identity', /needs a client certificate/],
    [{ name: 'ns/web', serverName: 'A.shop.test' }, 403, 'public', 'policy', /no ALLOW policy/],
    [{}, 'closed', undefined, 'chain', /no filter chain for a plaintext connection/],
    [{ address: '127.0.0.2' }, 200, 'probes', undefined, /^$/],
    [{ address: '127.0.0.2', path: '/b' }, 404, 'probes', 'route', /no route for "\/b"/],
  ]) {
    const { name, path = '/', claims, serverName, address = '127.0.0.1', tls } = given;
    const identity = name && `spiffe://shop/${name}`;
    const caller = { address, tls, identity, serverName, claims };
    const found = await xds.explain(`127.0.0.1:${port}`, { caller, method: 'GET', path });
    const secure = name || tls ? callerTls(name, { servername: serverName }) : undefined;
    const headers = claims && bearer(issuer.sign(claims));
    const real = await get({ tls: secure, localAddress: address }, path, headers);
    const title = JSON.stringify(given);
    t.same(
      [real.status, found.served.chain?.name, found.broken?.link],
      [status, chain, link],
      title,
    );
    t.match(found.broken?.message ?? found.served.filters.at(-1)?.reason ?? '', words, title);
  }
});

t.test('it lists the filters in order, echoes no token, and logs nothing', async t => {
  const { xds, push, served, port, warnings } = await startSidecar(t);
  await push(LISTENER);
  await served.ready();
  warnings.length = 0;
  const token = issuer.sign({ group: 'guest', secret: 'hunter2' });
  const found = await xds.explain(String(port), {
    caller: { identity: 'spiffe://shop/ns/cart' },
    ...{ method: 'GET', path: `/a?key=${token}`, headers: bearer(token) },
  });
  t.match(found.served, {
    listener: 'in',
    chain: { path: 'filter_chains[0]' },
    filters: [
      { name: 'rbac', kind: 'network', verdict: 'allows' },
      { name: 'jwt', kind: 'http', verdict: 'undecided', reason: /provider "idp" accepts/ },
      { name: 'rbac', verdict: 'allows', reason: 'no DENY policy matches' },
      { name: 'rbac', verdict: 'refuses' },
    ],
  });
  t.same(found.links.map(({ name }) => name).slice(-4), ['chain', 'identity', 'route', 'policy']);
  for (const part of [...token.split('.'), 'hunter2']) t.notMatch(JSON.stringify(found), part);
  t.same(warnings, []);
});

t.test('a filter that asks a service or runs your code is undecided, and is not run', async t => {
  registerFilter('explained.Own', { onRequest: () => t.fail('it ran') });
  const { xds, push, port } = await startSidecar(t);
  const filters = [
    { name: 'own', typed_config: typed('explained.Own') },
    named('authz', 'filters.http.ext_authz.v3.ExtAuthz', {
      grpc_service: { envoy_grpc: { cluster_name: 'authz' } },
    }),
  ];
  await push({ filter_chains: [{ filters: [manager('a', { filters })] }] });
  const { served, links, broken } = await xds.explain(String(port), { caller: {} });
  t.same(
    [broken, ...served.filters.map(each => each.verdict)],
    [undefined, 'undecided', 'undecided'],
  );
  t.match(links.at(-1).summary, /unless a filter that was not tried refuses it/);
});

t.test('a request that a filter has matched again meets the rules of its new route', async t => {
  const { xds, push, served, port, get } = await startSidecar(t);
  const claim_to_headers = [{ header_name: 'x-group', claim_name: 'group' }];
  const jwt = jwtFilter({ idp: issuer.provider({ claim_to_headers, clear_route_cache: true }) });
  const closed = typed('envoy.extensions.filters.http.rbac.v3.RBACPerRoute', {
    rbac: { rules: {} },
  });
  const guests = { prefix: '/', headers: [{ name: 'x-group', string_match: { exact: 'guest' } }] };
  const routes = [
    { name: 'guests', match: guests, typed_per_filter_config: { rbac: closed } },
    { match: { prefix: '/' } },
  ].map(route => ({ ...route, route: { cluster: 'app' } }));
  const filters = [jwt, rbac('ALLOW', 'all', { any: true })];
  await push({ filter_chains: [{ filters: [manager('a', { filters, routes })] }] });
  await served.ready();
  for (const [group, status, code] of [
    ['staff', 200, undefined],
    ['guest', 403, 'FILTER_FAILED'],
  ]) {
    const claims = { iss: 'shop', group };
    const { broken } = await xds.explain(String(port), { caller: { claims }, method: 'GET' });
    const real = await get({}, '/', bearer(issuer.sign(claims)));
    t.same([real.status, broken?.code], [status, code], group);
  }
});

t.test('a TCP connection goes as far as its network filters', async t => {
  const { xds, push, port } = await startSidecar(t, { server: net.createServer() });
  const near = { direct_remote_ip: { address_prefix: '10.0.0.0', prefix_len: 8 } };
  const explain = address => xds.explain(String(port), { caller: { tcp: true, address } });
  await push({ filter_chains: [{ filters: [networkRbac(allowing(near)), tcpProxy()] }] });
  t.match((await explain('10.1.2.3')).links.at(-1), { state: 'ok', summary: /connection reaches/ });
  t.match((await explain()).broken, { link: 'policy', message: /closes the connection/ });
  await push({ filter_chains: [{ filters: [manager()] }] });
  t.match((await explain()).broken, { link: 'chain', message: /needs a tcp_proxy/ });
});

t.test("gRPC's own Listener is found by its template, waited for, and then let go", async t => {
  const { xds, controlPlane } = await startMesh(t);
  const explain = options => xds.explain('7070', { caller: {}, path: '/s/Get', ...options });
  t.match((await explain({ timeoutMs: 0 })).broken.message, /wait ended/);
  await controlPlane.push(serverListener('0.0.0.0:7070', { routes: 'in' }));
  const waiting = explain();
  await controlPlane.push(serverRoutes('in', [{ match: { path: '/s/Get' } }]));
  t.match(await waiting, { broken: undefined, routes: [{ action: 'to the application' }] });
  t.match((await explain({ path: '/s/List' })).broken, { link: 'route', code: 'NO_ROUTE' });
  t.match((await explain({ caller: { tls: true } })).broken.message, /the chain has no TLS/);
  await until(() => controlPlane.subscriptions(ListenerType).length === 0);
});

t.test('it says when there can be no Listener, and rejects what makes no sense', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const { server_listener_resource_name_template: _, ...bootstrap } = controlPlane.bootstrap();
  const bare = new XdsClient({ bootstrap });
  t.teardown(() => bare.close());
  t.equal((await bare.explain('80', { caller: {} })).broken.code, 'BOOTSTRAP_INVALID');
  for (const [target, options, message] of [
    ['orders', { caller: {} }, /must be a served port/],
    ['80', { caller: { address: 'here' } }, /`caller.address` must be an IP/],
    ['80', { caller: { claims: 'a.b.c' } }, /^`caller.claims` must be a JSON object$/],
    ['80', { caller: { tls: false, identity: 'a' } }, /no TLS has no identity/],
    ['80', { caller: { tcp: true }, path: '/' }, /has no method, path/],
    ['80', { listener: 'in' }, /needs a `caller`/],
  ]) {
    await t.rejects(xds.explain(target, options), { name: 'TypeError', message });
  }
  const client = new LinkerdClient({ env: (await startLinkerd(t)).env() });
  t.teardown(() => client.close());
  await t.rejects(client.explain('a.test:80', { caller: {} }), /needs an xDS client/);
});

t.test(
  'the command prints each verdict, and exits with 1 for a caller that is refused',
  async t => {
    const { controlPlane } = await startMesh(t);
    const near = { direct_remote_ip: { address_prefix: '10.0.0.0', prefix_len: 8 } };
    const filters = [rbac('ALLOW', 'near', near)];
    await controlPlane.push(serverListener('0.0.0.0:7070', { filters }));
    const env = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()) };
    const explain = (...args) => start(t, ['explain', '7070', ...args], { env }).ended;
    t.match(await explain('--source', '10.0.0.7:99'), {
      code: 0,
      stdout: /chain +filter_chains\[0\].* allows {2}rbac: the ALLOW policy "near" matches/s,
    });
    t.match(await explain('--inbound'), { code: 1, stdout: /REFUSES {2}rbac: no ALLOW policy/ });
    const { code, stderr } = await explain('--claims', 'eyJhbGciOi.secret');
    t.same([code, stderr.split('\n')[0]], [2, 'error: --claims must be a JSON object']);
  },
);
