// A node:http server under a Listener that is shaped like the one Istio gives a sidecar.
const assert = require('node:assert/strict');
const { route, routes, serverListener } = require('xds-mesh/testing');
const { RBAC, typed } = require('../../test/support/gateway');
const tokens = require('../../test/support/tokens');
const { CALLER, MUTUAL_TLS, freeAddress, runWithCertificates } = require('../support/mutual-tls');
const { OURS, PLAIN, meansInTurn, median, range } = require('../support/rig');

const ISSUER = 'https://login.example';

const claim = (key, value) => ({
  metadata: { filter: 'envoy.filters.http.jwt_authn', path: [{ key: 'payload' }, { key }], value },
});
const text = exact => ({ string_match: { exact } });
const inGroup = name =>
  claim('group', {
    or_match: { value_matchers: [{ list_match: { one_of: text(name) } }, text(name)] },
  });
const ANY_USER = {
  and_ids: {
    ids: [
      claim('iss', text(ISSUER)),
      claim('sub', { string_match: { safe_regex: { regex: '.+' } } }),
    ],
  },
};
const from = principal_name => ({ or_ids: { ids: [{ authenticated: { principal_name } }] } });
const under = prefix => ({ or_rules: { rules: [{ url_path: { path: { prefix } } }] } });
const READS = {
  or_rules: {
    rules: ['GET', 'HEAD'].map(each => ({ header: { name: ':method', ...text(each) } })),
  },
};
const ANY = { any: true };
const policy = (ids, rules) => ({
  principals: [{ and_ids: { ids } }],
  permissions: [{ and_rules: { rules } }],
});

/** None matches a request of the benchmark. */
const DENY_SHAPES = [
  i => policy([ANY], [under(`/admin${i}`)]),
  i => policy([inGroup(`banned${i}`)], [ANY]),
];
const ALLOW_SHAPES = [
  i => policy([from({ exact: `spiffe://bench/ns/shop/sa/other${i}` })], [READS]),
  i => policy([from({ safe_regex: { regex: `.*/ns/other${i}/.*` } })], [ANY]),
  i => policy([from({ exact: CALLER })], [READS, under(`/service${i}/`)]),
  i => policy([ANY_USER, inGroup(`team${i}`)], [ANY]),
];
const ALLOWING = policy(
  [ANY_USER, from({ safe_regex: { regex: '.*/ns/shop/.*' } }), inGroup('staff')],
  [READS, under('/orders/')],
);

function rbacFilter(action, list) {
  const entries = list.map((each, i) => [`rule[${String(i).padStart(5, '0')}]`, each]);
  const rules = { action, policies: Object.fromEntries(entries) };
  return { name: `rbac.${action}`, typed_config: typed(RBAC, { rules }) };
}

function listenerFor(name, address, issuer, ruleCount) {
  const some = (shapes, count) => range(count, i => shapes[i % shapes.length](i));
  const provider = issuer.provider({
    audiences: ['shop'],
    payload_in_metadata: 'payload',
    normalize_payload_in_metadata: { space_delimited_claims: ['permission', 'scope'] },
    claim_to_headers: [{ header_name: 'x-sub', claim_name: 'sub' }],
  });
  const requires = tokens.anyOf('login', tokens.ALLOW_MISSING);
  return serverListener(address, {
    name,
    traffic_direction: 'INBOUND',
    listener_filters: [
      {
        name: 'tls_inspector',
        typed_config: typed('envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector'),
      },
    ],
    chain: { filter_chain_match: { transport_protocol: 'tls' } },
    tls: MUTUAL_TLS,
    filters: [
      tokens.jwtFilter({ login: provider }, { requires, bypass_cors_preflight: true }),
      rbacFilter('DENY', some(DENY_SHAPES, ruleCount / 10)),
      rbacFilter('ALLOW', [...some(ALLOW_SHAPES, ruleCount * 0.9 - 1), ALLOWING]),
    ],
    routes: routes('inbound', [route('application', { action: { timeout: '0s' } })]),
    connectionManager: {
      server_name: 'istio-envoy',
      stream_idle_timeout: '0s',
      use_remote_address: false,
      forward_client_cert_details: 'APPEND_FORWARD',
      set_current_client_cert_details: { subject: true, dns: true, uri: true },
      upgrade_configs: [{ upgrade_type: 'websocket' }],
      normalize_path: true,
    },
  });
}

/** Starts a server for each of `ruleCounts`, where 0 is a plain one, and gives their runs. */
async function startServers(rig, { pems, callerPems, env }, ruleCounts, size) {
  const issuer = tokens.createIssuer(ISSUER, { alg: 'RS256' });
  const sign = (sub, group) =>
    issuer.sign({ sub, group, aud: 'shop', scope: 'read write', exp: tokens.inSeconds(3600) });
  const caller = rig.start('https-caller.js');
  await caller.use(
    callerPems,
    range(10, i => sign(`user${i}`, ['everyone', 'staff'])),
  );
  const runs = [];
  for (const ruleCount of ruleCounts) {
    const address = await freeAddress();
    const name = `inbound${runs.length}`;
    if (ruleCount) await rig.plane.push(listenerFor(name, address, issuer, ruleCount));
    const server = rig.start('https-server.js', { env, execArgv: ['--expose-gc'] });
    await (ruleCount ? server.startOurs(address, name) : server.startPlain(address, pems));
    if (ruleCount) {
      const refused = [
        `${sign('ann', ['staff'])}A`,
        sign('ann', []),
        sign('ann', ['staff', 'banned1']),
      ];
      const statuses = await Promise.all(refused.map(token => caller.statusOf(address, token)));
      assert.deepEqual(statuses, [401, 403, 403]);
    }
    const batch = async () => {
      const before = await server.cpu();
      await caller.requests(address, size(1000, 10));
      return (((await server.cpu()) - before) * 1000) / size(1000, 10);
    };
    runs.push({ contender: ruleCount, address, server, batch });
  }
  return { caller, runs };
}

exports.httpServer = ({ contenders, size }) =>
  runWithCertificates(async (rig, tls) => {
    // Two processes that run the same code can differ by a tenth, so each side has several.
    const sides = range(size(3, 1), () => contenders(OURS, PLAIN)).flat();
    const ruleCounts = sides.map(contender => (contender === OURS ? 100 : 0));
    const { runs } = await startServers(rig, tls, ruleCounts, size);
    const times = await meansInTurn(runs, size(20, 1));
    return times.map(([ruleCount, time]) => ['httpServerCpu', ruleCount ? OURS : PLAIN, time]);
  });

exports.rules = ({ contenders, size }) =>
  runWithCertificates(async (rig, tls) => {
    const [few, many] = [100, size(10_000, 200)];
    const ruleCounts = range(size(3, 1), () => contenders(few, many)).flat();
    const { caller, runs } = await startServers(rig, tls, ruleCounts, size);
    const times = new Map(await meansInTurn(runs, size(20, 1)));
    const heaps = { [few]: [], [many]: [] };
    for (const { contender, address, server } of runs) {
      await caller.holdConnections(address, size(100, 1));
      const before = await server.heap();
      await caller.holdConnections(address, size(500, 2));
      heaps[contender].push((await server.heap()) - before);
      await caller.closeConnections();
    }
    return [
      ['rulesCpu', OURS, times.get(many) / times.get(few)],
      ['rulesHeap', OURS, median(heaps[many]) / median(heaps[few])],
    ];
  });
