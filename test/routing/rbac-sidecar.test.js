'use strict';

const net = require('node:net');
const t = require('tap');
const { until } = require('../support/caller');
const sidecars = require('../support/sidecar');
const { LISTENER, runCases } = require('./rbac-cases');
const configs = require('./rbac-configs');

const { callerTls, downstreamTls, manager, networkRbac, proxyProtocol, startSidecar, tcpProxy } =
  sidecars;
const { ANY, allow, cidr, deny, header, matching, metadata, named, path, policy, rbac } = configs;
const { action, extension, headerInput, is, list, sslInput } = matching;

const echoServer = () => net.createServer(socket => socket.on('error', () => {}).pipe(socket));
const httpChain = config => ({
  filter_chains: [{ filters: [manager('http', { filters: [rbac(config)] })] }],
});
const tcpChain = (configs, transport_socket) => ({
  filter_chains: [
    { filters: [...[configs].flat().map(networkRbac), tcpProxy()], transport_socket },
  ],
});

t.test('a served port decides by every form of rule', async t => {
  const { push, port, warnings } = await startSidecar(t);
  t.notOk((await push(LISTENER)).errorDetail);
  await runCases(t, port, 403);
  t.match(
    warnings.join(),
    'policy "unsupplied", and no filter supplies the metadata "a" of "other"',
  );
});

t.test("a served port's rules see the headers that gRPC hides or a gateway consumes", async t => {
  const { push, get } = await startSidecar(t);
  for (const [name, value] of [
    ['connection', 'close'],
    ['te', 'trailers'],
    ['grpc-timeout', '1S'],
  ]) {
    await push(httpChain({ rules: allow({ p: policy(header(name, value)) }) }));
    t.equal((await get({}, '/', { [name]: value })).status, 200, name);
    await push(httpChain({ rules: deny({ p: policy(header(name, value)) }) }));
    t.equal((await get()).status, 200);
  }
});

t.test('only `direct_remote_ip` looks past a PROXY header', async t => {
  const { push, get } = await startSidecar(t);
  const prefix = 'PROXY TCP4 10.1.2.3 10.9.9.9 40000 80\r\n';
  for (const [field, address] of [
    ['direct_remote_ip', '127.0.0.1'],
    ['source_ip', '10.1.2.3'],
    ['remote_ip', '10.1.2.3'],
  ]) {
    const rules = allow({ p: policy(ANY, { [field]: cidr(address, 32) }) });
    await push({ ...httpChain({ rules }), listener_filters: [proxyProtocol()] });
    t.equal((await get({ prefix })).status, 200, field);
  }
});

t.test("Istio's rules for choosing what goes to ext_authz are not logged as denials", async t => {
  const { push, get, warnings } = await startSidecar(t);
  const logs = async shadow_rules_stat_prefix => {
    await push(httpChain({ shadow_rules: deny({ p: policy() }), shadow_rules_stat_prefix }));
    t.equal((await get()).status, 200);
    return warnings.some(line => line.includes('would have denied'));
  };
  t.same([await logs('istio_ext_authz_'), await logs('istio_dry_run_allow_')], [false, true]);
});

t.test('a matcher that is invalid is rejected, and one that we lack fails closed', async t => {
  const { push, get } = await startSidecar(t);
  const role = is(headerInput('x-role'), { exact: 'a' });
  const nested = depth =>
    depth ? { matcher: { on_no_match: nested(depth - 1) } } : action('ALLOW');
  const rejection = async matcher => (await push(httpChain({ matcher }))).errorDetail?.message;
  for (const [pattern, matcher] of [
    [/matchers\[0\].on_match is required/, list([[role]])],
    [/predicate has no condition/, list([[{}, action('ALLOW')]])],
    [/or_matcher.predicate needs at least two/, list([[{ or_matcher: { predicate: [role] } }]])],
    [/action.typed_config.name is required/, { on_no_match: action('ALLOW', '') }],
    [
      /"type.googleapis.com\/acme.Allow".* not Action/,
      { on_no_match: { action: extension('acme.Allow') } },
    ],
    [
      /cidr_ranges\[0\] is "a\/8", not an IP range/,
      list([[matching.inRanges(headerInput('a'), cidr('a', 8))]]),
    ],
    [/has a NaN/, list([[matching.hasMetadata('a', ['b'], { double_match: { exact: 'NaN' } })]])],
    [/path needs at least one/, list([[matching.hasMetadata('a', [], { bool_match: true })]])],
  ]) {
    t.match(await rejection(matcher), pattern);
  }
  t.equal(await rejection({ on_no_match: nested(20) }), undefined);
  t.equal((await get()).status, 200);
  for (const config of [
    { matcher: { on_no_match: { ...action('ALLOW'), keep_matching: true } } },
    {
      matcher: { matcher_tree: { input: headerInput('a'), custom_match: extension('acme.Tree') } },
    },
    { rules: deny({ p: policy(configs.template('/admin*')) }) },
  ]) {
    await push(httpChain({}));
    await push(httpChain(config));
    t.not((await get()).status, 200);
  }
});

t.test("the network filter closes a connection by Kuma's matcher, and logs why", async t => {
  const { push, open, warnings } = await startSidecar(t, { server: echoServer() });
  const matcher = list([
    [is(sslInput('UriSan'), { exact: 'spiffe://shop/ads' }), action('DENY', 'no-ads')],
    [is(sslInput('UriSan'), { prefix: 'spiffe://shop/' }), action('ALLOW')],
  ]);
  await push(tcpChain({ matcher }, downstreamTls()));
  const answer = async name => (await open({ tls: callerTls(name) })).say('hi');
  t.same([await answer('web'), await answer('ads')], ['hi', 'closed']);
  t.match(warnings.join(), /denied "a connection" from "spiffe:\/\/shop\/ads".*policy "no-ads"/);
});

t.test('for a connection, any condition on its requests is in doubt', async t => {
  const { push, open, warnings } = await startSidecar(t, { server: echoServer() });
  const claim = metadata('envoy.filters.http.jwt_authn', ['payload'], { present_match: true });
  const answer = async rules => {
    t.notOk((await push(tcpChain({ rules }))).errorDetail);
    return (await open()).say('hi');
  };
  for (const rule of [
    path({ prefix: '/admin' }),
    configs.template('/**'),
    header('a', 'b'),
    claim,
  ]) {
    t.equal(await answer(deny({ p: policy(rule) })), 'closed');
    t.equal(await answer(allow({ p: policy({ not_rule: rule }) })), 'closed');
    t.equal(await answer(deny({ p: policy(rule, named({ exact: 'other' })) })), 'hi');
  }
  t.match(warnings.join(), /url_path \(cannot be evaluated/);
  const matcher = list([[is(headerInput('a'), { exact: 'b' }), action('DENY')]]);
  t.match((await push(tcpChain({ matcher }))).errorDetail?.message, /not an HTTP request/);
});

t.test("a network filter reads what an earlier one's shadow rules decided", async t => {
  const { push, open } = await startSidecar(t, { server: echoServer() });
  const shadow_rules = deny({ second: policy(ANY, { remote_ip: cidr('127.0.0.2', 32) }) });
  const chosen = metadata('envoy.filters.network.rbac', ['my_shadow_effective_policy_id'], {
    string_match: { exact: 'second' },
  });
  await push({
    ...tcpChain([
      { shadow_rules, shadow_rules_stat_prefix: 'my_' },
      { rules: deny({ p: policy(chosen) }) },
    ]),
    listener_filters: [proxyProtocol()],
  });
  const from = async address =>
    (await open({ prefix: `PROXY TCP4 ${address} 127.0.0.1 1 2\r\n` })).say('hi');
  t.same([await from('127.0.0.1'), await from('127.0.0.2')], ['hi', 'closed']);
});

t.test('`delay_deny` holds a denied connection, which never reaches the application', async t => {
  const server = echoServer();
  let accepted = 0;
  server.on('connection', () => accepted++);
  const { push, open, clock, warnings } = await startSidecar(t, { server, manualClock: true });
  await push(tcpChain({ rules: {}, delay_deny: '2s' }));
  const caller = await open();
  const answer = caller.say('hi');
  await until(() => warnings.some(line => line.includes('RBAC denied')));
  await clock.advance(1999);
  t.notOk(caller.socket.destroyed);
  await clock.advance(1);
  t.equal(await answer, 'closed');
  t.equal(accepted, 0);
});
