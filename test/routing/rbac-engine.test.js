'use strict';

// The filter with no transport, which allows callers that loopback cannot provide.
const { BlockList } = require('node:net');
const t = require('tap');
const { ManualClock } = require('xds-mesh/testing');
const { RULES } = require('../../dist/resources/profile');
const { Validation } = require('../../dist/resources/validation');
const { rbac } = require('../../dist/filters/rbac/filter');
const { HeaderList } = require('../../dist/routing/http-headers');
const { HttpRequest } = require('../../dist/routing/http-request');
const { Log } = require('../../dist/util/log');
const { encodeJson } = require('../../dist/wire/json');
const { seededRandom } = require('../support/mesh');
const { ANY, allow, cidr, deny, header, named, path, policy } = require('./rbac-configs');
const { REQUEST, SHAPES } = require('./rbac-shapes');

const PEER = {
  remoteAddress: '10.1.2.3',
  remotePort: 40000,
  localAddress: '10.9.9.9',
  localPort: 443,
  secure: true,
  serverName: '',
  principals: ['spiffe://shop/web'],
};

const parse = (bytes, profile = 'grpc') =>
  rbac.parse(bytes, new Validation({ rules: RULES[profile] }));

function start(config, profile) {
  const lines = [];
  const env = { clock: new ManualClock(), log: new Log({ warn: line => lines.push(line) }) };
  const parsed = parse(encodeJson(rbac.type, config), profile);
  const filter = rbac.create(parsed, { inChain: parsed, isInbound: true });
  const allows = (peer, path = '/a.A/Get', headers = {}) =>
    !filter.onRequest({
      env,
      metadata: new Map(),
      request: Object.assign(
        new HttpRequest('POST', 'a', path, new HeaderList(Object.entries(headers).flat()), null),
        { peer, isCall: true },
      ),
    });
  return { ...env, lines, filter, allows };
}

const ADDRESSES = [
  '10.1.2.3',
  '10.1.3.3',
  '192.168.0.1',
  '::ffff:10.1.2.3',
  '::1',
  '2001:db8::7',
  '2001:db8:8000:0:1:2:3:4',
  'fe80::1%eth0',
  '',
];
const RANGES = [
  ['10.1.2.0', 24],
  ['10.1.2.200', 23],
  ['10.1.2.3', 32],
  ['0.0.0.0', 0],
  ['::', 0],
  ['::1', 128],
  ['2001:db8::', 32],
  ['2001:db8::', 33],
  ['fe80::', 10],
];
const NAMES = ['spiffe://shop/web', 'spiffe://shop/Web2', 'db.shop', ''];
const PATHS = ['/a.A/Get', '/a.A/GetAll', '/b.B/get'];
const VALUES = ['admin', 'Admin', 'admin,guest'];

/** Reads the configuration afresh for each request, in three-valued logic: undefined is unknown. */
function model(rule, call) {
  const { peer, headers } = call;
  const [[kind, value]] = Object.entries(rule);
  const text = ({ ignore_case, ...matcher }, given) => {
    const [[how, wanted]] = Object.entries(matcher);
    const plain = how === 'safe_regex' ? wanted.regex : wanted.replaceAll('.', '\\.');
    const pattern = { prefix: `${plain}.*`, suffix: `.*${plain}`, contains: `.*${plain}.*` }[how];
    return new RegExp(`^(?:${pattern ?? plain})$`, ignore_case ? 'i' : '').test(given);
  };
  const within = given => {
    if (!given) return undefined;
    const address = given.replace(/^::ffff:|%.*/, '');
    const [family, wanted] = [address, value.address_prefix].map(ip =>
      ip.includes(':') ? 'ipv6' : 'ipv4',
    );
    const list = new BlockList();
    list.addSubnet(value.address_prefix, value.prefix_len, wanted);
    return family === wanted && list.check(address, family);
  };
  const members = value.rules ?? value.ids;
  if (members) {
    const decisive = kind.startsWith('or_');
    const answers = members.map(member => model(member, call));
    if (answers.includes(decisive)) return decisive;
    return answers.includes(undefined) ? undefined : !decisive;
  }
  if (kind.startsWith('not_')) return { true: false, false: true }[model(value, call)];
  if (kind.endsWith('_ip'))
    return within(kind === 'destination_ip' ? peer.localAddress : peer.remoteAddress);
  return {
    any: () => true,
    metadata: () => undefined,
    url_path: () => text(value.path, call.path),
    destination_port: () => peer.localPort === value,
    destination_port_range: () => value.start <= peer.localPort && peer.localPort < value.end,
    authenticated() {
      const names = peer.principals.length ? peer.principals : [''];
      return (
        peer.secure && names.some(name => !value.principal_name || text(value.principal_name, name))
      );
    },
    header() {
      const given = headers[value.name.toLowerCase()];
      if (given === undefined) return value.present_match === value.invert_match;
      return (value.present_match ?? text(value.string_match, given)) !== value.invert_match;
    },
  }[kind]();
}

t.test('random rules decide as a naive reading of them does', t => {
  const random = seededRandom(41);
  const pick = items => items[Math.floor(random() * items.length)];
  const flip = () => random() < 0.5;
  // A list of nine is long enough to be indexed.
  const some = make => Array.from({ length: random() < 0.1 ? 9 : pick([1, 1, 2]) }, make);
  const text = samples => {
    const sample = pick(samples);
    if (!sample) return { exact: '' };
    if (random() < 0.2)
      return { safe_regex: { regex: `${sample.slice(0, -1)}${pick(['', '.', '.*'])}` } };
    const parts = {
      exact: sample,
      prefix: sample.slice(0, -1),
      suffix: sample.slice(-3),
      contains: sample.slice(1, 4),
    };
    const how = pick(Object.keys(parts));
    return { [how]: parts[how], ignore_case: flip() };
  };
  const shared = [
    () => ANY,
    () => ({
      metadata: { filter: 'a', path: [{ key: 'b' }], value: { bool_match: true }, invert: flip() },
    }),
    () => path(text(PATHS)),
    () => ({
      header: { name: pick(['x-a', 'X-B']), string_match: text(VALUES), invert_match: flip() },
    }),
    () => ({ header: { name: 'x-a', present_match: flip(), invert_match: flip() } }),
  ];
  const tree = (word, leaves, depth = 3) => {
    const next = () => tree(word, leaves, depth - 1);
    if (depth === 0 || flip()) return pick([...shared, ...leaves])();
    const kind = pick(['and', 'or', 'not']);
    return kind === 'not'
      ? { [`not_${word}`]: next() }
      : { [`${kind}_${word}s`]: { [`${word}s`]: some(next) } };
  };
  const permission = () =>
    tree('rule', [
      () => ({ destination_ip: cidr(...pick(RANGES)) }),
      () => ({ destination_port: pick([80, 81]) }),
      () => ({ destination_port_range: { start: pick([79, 80]), end: pick([81, 82]) } }),
    ]);
  const principal = () =>
    tree('id', [
      () => named(flip() ? text(NAMES) : undefined),
      () => named(text(NAMES)),
      () => ({ [pick(['source_ip', 'remote_ip', 'direct_remote_ip'])]: cidr(...pick(RANGES)) }),
    ]);

  const counts = { true: 0, false: 0 };
  for (let round = 0; round < 200; round++) {
    const policies = some(() => policy(some(permission), some(principal)));
    const rules = pick([allow, deny])({ ...policies });
    const { allows } = start({ rules });
    const peers = Array.from({ length: 4 }, () => ({
      remoteAddress: pick(ADDRESSES),
      localAddress: pick(ADDRESSES),
      localPort: pick([79, 80, 81, 82]),
      secure: random() < 0.8,
      principals: some(() => pick(NAMES)).filter(Boolean),
    }));
    for (let i = 0; i < 30; i++) {
      const headers = { 'x-a': pick([...VALUES, undefined]), 'x-b': pick([...VALUES, undefined]) };
      const call = { peer: pick(peers), path: pick(PATHS), headers };
      const anyOf = rules => ({ or_rules: { rules } });
      const whole = policies.map(lists => ({
        and_rules: { rules: Object.values(lists).map(anyOf) },
      }));
      const matches = model(anyOf(whole), call);
      const expected = matches === (rules.action === 'ALLOW');
      counts[expected]++;
      if (allows(call.peer, call.path, headers) !== expected) {
        t.fail(`expected ${expected} for ${JSON.stringify({ call, rules })}`);
        return t.end();
      }
    }
  }
  t.ok(counts.true > 1000 && counts.false > 1000, 'both answers are common');
  t.end();
});

t.test(
  'a long list costs a request no more than a short one, and names the first match',
  async t => {
    const many = make => Array.from({ length: 2000 }, (_, i) => make(i));
    const range = i => ({ remote_ip: cidr(`10.${i >> 8}.${i & 255}.0`, 24) });
    for (const [policies, first] of [
      [{ p: policy(ANY, many(range)) }, 'p'],
      [{ p: policy(ANY, { not_id: { or_ids: { ids: many(i => range(i + 1000)) } } }) }, 'p'],
      [{ ...many(i => policy(path({ prefix: '/' }), range(i))) }, '258'],
      [{ ...many(i => policy(path({ prefix: `/${i}` }), range(258))) }, '1'],
      [{ ...many(i => policy(header('x-key', `k${i}`), named({ prefix: 'spiffe:' }))) }, '77'],
    ]) {
      const { allows, lines } = start({ rules: deny(policies) });
      // Every test of these rules looks at the peer, or follows one that does.
      let reads = 0;
      const peer = new Proxy(PEER, { get: (target, key) => (reads++, target[key]) });
      t.notOk(allows(peer, '/1234', { 'x-key': 'k77' }));
      t.match(lines[0], `policy "${first}"`);
      t.ok(reads < 100, `${reads} reads`);
    }
  },
);

t.test('no shape of rule that control planes send costs more when there are more', async t => {
  /** Every test reads the request or its metadata, so their reads count the tests. */
  function readsAmong(config) {
    let reads = 0;
    const counted = object =>
      new Proxy(object, {
        get(target, key) {
          reads++;
          return target instanceof Map ? target[key].bind(target) : target[key];
        },
      });
    const { path, headers, peer } = REQUEST;
    const request = new HttpRequest('GET', 'a', path, new HeaderList([...headers]), null);
    const { reason } = start(config, 'envoy').filter.foresee({
      request: counted(Object.assign(request, { peer: counted(peer) })),
      metadata: counted(new Map(REQUEST.metadata)),
    });
    return { reason, reads };
  }
  for (const [name, make] of Object.entries(SHAPES)) {
    const [few, many] = [10, 1000].map(count => readsAmong(make(count)));
    t.equal(many.reason, 'the ALLOW policy "7" matches', name);
    t.ok(many.reads <= few.reads + 5, `${few.reads} reads, and then ${many.reads}`);
  }
});

t.test('the index finds a regex for every text that it matches', async t => {
  const random = seededRandom(7);
  const pick = items => items[Math.floor(random() * items.length)];
  const join = (count, items) => Array.from({ length: count }, () => pick(items)).join('');
  const atoms = [
    'a',
    'b',
    'a',
    'b',
    '\\.',
    '.',
    '[^]a]',
    '[ab]',
    '\\w',
    '\\x61',
    '(a|b)',
    '(?:ab)',
  ];
  const quantified = atoms.flatMap(atom => ['', '', '', '?', '*', '+', '{0,2}'].map(q => atom + q));
  const others = Array.from({ length: 8 }, (_, i) => header('x-other', String(i)));
  const texts = Array.from({ length: 40 }, (_, i) => join(1 + (i % 4), 'aabb.]A'));
  let matches = 0;
  for (let round = 0; round < 200; round++) {
    const parts = join(pick([1, 2, 3]), [...quantified, '|', '|', '\\Qa.\\E']);
    const regex = pick(['', '', '^', '(?i)']) + parts + pick(['', '$']);
    const rule = { header: { name: 'x-a', string_match: { safe_regex: { regex } } } };
    const [alone, indexed] = [[rule], [...others, rule]].map(rules => {
      const { allows } = start({ rules: allow({ p: policy(rules) }) });
      return texts.filter(text => allows(PEER, '/', { 'x-a': text }));
    });
    matches += alone.length;
    if (alone.join() !== indexed.join()) return t.fail(`${regex} misses some of ${alone}`);
  }
  t.ok(matches > 500, `${matches} matches`);
});

t.test('a long value that repeats what many rules look for is judged at once', async t => {
  const regex = i => ({ header: { name: 'x-a', safe_regex_match: { regex: `.*/${i}/.*z\\d` } } });
  const { allows } = start({ rules: deny({ p: policy([...Array(50).keys()].map(regex)) }) });
  const value = '/1/2/3'.repeat(10_000);
  t.ok(allows(PEER, '/', { 'x-a': value }));
  t.notOk(allows(PEER, '/', { 'x-a': `${value}z1` }));
});

t.test('paths past those that are remembered are judged all the same', async t => {
  const { allows } = start({ rules: deny({ p: policy(path({ safe_regex: { regex: '.*7' } })) }) });
  const paths = Array.from({ length: 1500 }, (_, i) => `/${'a'.repeat(i % 300)}/${i}`);
  t.same(
    paths.filter(path => !allows(PEER, path)),
    paths.filter(path => path.endsWith('7')),
  );
});

t.test('an IPv4-mapped range is an IPv4 range', async t => {
  const { allows } = start({
    rules: deny({ p: policy(ANY, { remote_ip: cidr('::ffff:10.1.0.0', 112) }) }),
  });
  const addresses = ['10.1.2.3', '::ffff:a01:203', '10.2.0.0'];
  t.same(
    addresses.map(remoteAddress => allows({ ...PEER, remoteAddress })),
    [false, false, true],
  );
});

t.test('the server name is in doubt for gRPC, and is the SNI in any case for Envoy', async t => {
  const rules = allow({ p: policy({ requested_server_name: { exact: 'shop' } }) });
  const peer = { ...PEER, serverName: 'Shop' };
  t.notOk(start({ rules }, 'grpc').allows(peer));
  t.ok(start({ rules }, 'envoy').allows(peer));
  t.notOk(start({ rules }, 'envoy').allows(PEER));
});

t.test('a request with no known caller is denied', async t => {
  t.notOk(start({ rules: allow({ p: policy() }) }).allows(undefined));
});

t.test('a field newer than the schema is rejected at every level', async t => {
  const inside = (number, bytes) => [(number << 3) | 2, bytes.length, ...bytes];
  const FIELD_99 = [0x98, 0x06, 1];
  // The filter, its rules, a policy, a permission, a set, a path, a principal, `authenticated`.
  for (const numbers of [
    [],
    [1],
    [1, 2, 2],
    [1, 2, 2, 1],
    [1, 2, 2, 1, 1],
    [1, 2, 2, 1, 10],
    [1, 2, 2, 2],
    [1, 2, 2, 2, 4],
  ]) {
    const bytes = Buffer.from(
      numbers.reduceRight((body, number) => inside(number, body), FIELD_99),
    );
    t.throws(() => parse(bytes), /#99 is an unknown field that is not safe to skip/);
  }
});

t.test('a flood of denials gives few lines, and pushes out no other warning', async t => {
  const { allows, lines, clock, log } = start({
    rules: deny({ guests: policy(header('x-role', 'guest')) }),
  });
  const call = (name, path) => allows({ ...PEER, principals: [name] }, path, { 'x-role': 'guest' });
  log.warn('something else');
  lines.length = 0;
  for (let i = 0; i < 2000; i++) call('busy', `/a.A/${i}`);
  call('quiet\n', '/a.A/Get');
  t.same(lines, [
    'xds-mesh: RBAC denied "/a.A/0" from "busy" at 10.1.2.3: it matches the DENY policy "guests"',
    'xds-mesh: RBAC denied "/a.A/Get" from "quiet\\u000a" at 10.1.2.3: it matches the DENY policy "guests"',
  ]);
  await clock.advance(60_000);
  t.equal(lines[2], 'xds-mesh: RBAC denied 1999 more requests in the last minute');

  lines.length = 0;
  for (let minute = 0; minute < 30; minute++) {
    for (let i = 0; i < 200; i++) call(`caller ${minute} ${i}`);
    await clock.advance(60_000);
  }
  log.warn('something else');
  t.equal(lines.length, 30 * 51);
});
