'use strict';

const t = require('tap');
const library = require('xds-mesh');
const X = require('xds-mesh/testing');
const { delimited, join } = require('../fuzz/mutate-wire');
const { listenerWith, typed } = require('../routing/filter-configs');
const R = require('../routing/rate-limit-configs');
const A = require('../routing/rbac-configs');
const { MIB, nest, refusalOfResource, testLimit, times } = require('./support');

function limit(what, value, refusal, make, profile = 'envoy') {
  testLimit(t, what, value, refusal, (n, t) => {
    const resource = make(n);
    const url = resource['@type'] ?? resource.typeUrl;
    const type = Object.values(library).find(({ typeUrl }) => typeUrl === url);
    return refusalOfResource(t, type, resource, { profile });
  });
}
const extension = (name, fields) => ({
  name: 'it',
  typed_config: typed(`envoy.extensions.${name}`, fields),
});
const route = fields => X.routes('a', [X.route('a', fields)]);
const matching = (...regexes) =>
  X.routes(
    'a',
    regexes.map(regex => X.route('a', { match: { safe_regex: { regex } } })),
  );

limit('a regex, in characters', 10_000, /limit of 10000 characters/, n =>
  matching(`[${'a'.repeat(n - 2)}]`),
);
// Every program has two instructions besides those of its characters.
const program = (letter, n) => `${letter}{1000}`.repeat(9) + `${letter}{${n - 9002}}`;
limit('a regex, in instructions', 10_000, /limit of 10000 instructions/, n =>
  matching(program('a', n)),
);
limit('Unicode ranges that ignore case', 16, /limit of 16 Unicode ranges/, n =>
  matching(`(?i)${'[\u0100-\u0200]'.repeat(n)}`),
);

limit('headers to add', 1000, /limit of 1000 headers/, n =>
  route({ request_headers_to_add: times(n, i => R.adding(`x-${i}`, 'a')) }),
);
limit("a header's value", 16_384, /limit of 16384 bytes/, n =>
  route({ request_headers_to_add: [R.adding('x', 'a'.repeat(n))] }),
);
limit("a direct response's body", 4096, /limit of 4096/, n =>
  route({
    route: undefined,
    direct_response: { status: 200, body: { inline_string: 'a'.repeat(n) } },
  }),
);
limit('a runtime key prefix', 1024, /limit of 1024 characters/, n => {
  const clusters = [{ name: 'a', weight: 1 }];
  return route({ route: { weighted_clusters: { clusters, runtime_key_prefix: 'k'.repeat(n) } } });
});
limit('dynamic rate limit descriptors', 1_000_000, /1 to 1000000/, max_dynamic_descriptors =>
  listenerWith(R.limit(R.local(1, { max_dynamic_descriptors }))),
);

const server = fields => X.serverListener('127.0.0.1:9', fields);
const denying = permission =>
  server({ filters: [A.rbac({ rules: A.deny({ a: A.policy(permission) }) })] });
limit(
  'RBAC rules, in depth',
  32,
  /over 32 rules deep/,
  n => denying(nest(n - 1, rule => ({ and_rules: { rules: [rule] } }), A.ANY)),
  'grpc',
);
limit(
  'thousands of filter chain combinations',
  100,
  /limit of 100000 combinations/,
  n => {
    const prefix_ranges = times(n, i => A.cidr(`10.0.${i}.0`, 24));
    const source_ports = times(1000, i => i + 1);
    return server({ chain: { filter_chain_match: { prefix_ranges, source_ports } } });
  },
  'grpc',
);

const policy = (name, fields) => ({
  policies: [{ typed_extension_config: extension(`load_balancing_policies.${name}`, fields) }],
});
limit('policies, in depth', 16, /limit of 16 policies/, n => {
  const wrap = child_policy =>
    policy('random_subsetting.v3.RandomSubsetting', { subset_size: 2, child_policy });
  const load_balancing_policy = nest(n - 1, wrap, policy('round_robin.v3.RoundRobin'));
  return X.cluster('a', { load_balancing_policy });
});
limit("Maglev's table", 5_000_011, /above 5000011/, table_size =>
  X.cluster('a', { load_balancing_policy: policy('maglev.v3.Maglev', { table_size }) }),
);

const check = tcp_health_check => ({
  timeout: '1s',
  interval: '1s',
  unhealthy_threshold: 1,
  healthy_threshold: 1,
  tcp_health_check,
});
limit('health checks', 16, /limit of 16/, n =>
  X.cluster('a', { health_checks: times(n, () => check({})) }),
);
limit("a health check's payload", MIB, /limit of 1048576 bytes/, n =>
  X.cluster('a', { health_checks: [check({ send: { text: '00'.repeat(n) } })] }),
);

const transport_socket = extension('transport_sockets.raw_buffer.v3.RawBuffer');
limit('transport socket matches', 256, /limit of 256/, n =>
  X.cluster('a', {
    transport_socket_matches: times(n, i => ({ name: `m${i}`, transport_socket })),
  }),
);

limit('levels of a runtime layer', 33, /nested over 100 deep/, n => {
  // A level of a Struct is three messages: itself, an entry and a value.
  const field = (id, bytes) => join([delimited(id, bytes)]);
  const struct = value => field(1, Buffer.concat([field(1, 'k'), field(2, value)]));
  const layer = nest(n - 1, inner => struct(field(5, inner)), struct(field(3, 'v')));
  const bytes = Buffer.concat([field(1, 'a'), field(2, layer)]);
  return { typeUrl: library.RuntimeType.typeUrl, name: 'a', bytes };
});
