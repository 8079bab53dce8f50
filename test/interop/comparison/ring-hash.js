'use strict';

// Each scenario gives its configuration and, apart from that, what gRFCs A42, A76 and A113 make
// of it: `ring` is [backend, its locality's share, its share of that, hash key], and
// `hashed` is the texts whose hashes are combined.
const { endpoints } = require('xds-mesh/testing');
const { differs } = require('./differences');
const { policies, policy } = require('./shapes');

const header = (header_name, more) => ({ header: { header_name, ...more } });
const rewritten = (regex, substitution) =>
  header('user', { regex_rewrite: { pattern: { regex }, substitution } });

/** The metadata of 1,000 calls. The lengths reach every branch of the hash function. */
const KEYS = Array.from({ length: 1000 }, (_, i) => ({
  user: `user-${i}-${'x'.repeat(i % 70)}`,
  tenant: [`t${i}`, 'eu'],
  ...(i % 2 && { session: `s${i}` }),
}));

function scenarios({ a, b, c, d, e }) {
  const even = [a, b, c, d, e].map(backend => [backend, 1, 1 / 5]);
  const base = {
    members: [a, b, c, d, e],
    cluster: { lb_policy: 'RING_HASH' },
    hash: [header('user')],
    ring: even,
    hashed: ({ user }) => [user],
  };
  const keyed = endpoints('main', [a, b, c]).endpoints;
  ['pod-2', 'pod-1'].forEach((hash_key, i) => {
    keyed[0].lb_endpoints[i].metadata = { filter_metadata: { 'envoy.lb': { hash_key } } };
  });
  return [
    { title: 'equal endpoints' },
    {
      title: 'endpoint weights',
      members: [{ ...a, weight: 7 }, { ...b, weight: 3 }, c],
      ring: [
        [a, 1, 7 / 11],
        [b, 1, 3 / 11],
        [c, 1, 1 / 11],
      ],
    },
    {
      title: 'locality and endpoint weights',
      members: [
        { weight: 3, backends: [{ ...a, weight: 2 }, b, e] },
        { weight: 2, backends: [c, { ...d, weight: 4 }] },
      ],
      ring: [
        [a, 3 / 5, 2 / 4],
        [b, 3 / 5, 1 / 4],
        [e, 3 / 5, 1 / 4],
        [c, 2 / 5, 1 / 5],
        [d, 2 / 5, 4 / 5],
      ],
    },
    {
      title: 'unhealthy endpoints and lower priorities are left out',
      members: [a, { ...b, health: 'UNHEALTHY' }, c, { backends: [d], priority: 1 }],
      ring: [
        [a, 1, 1 / 3],
        [c, 1, 1 / 3],
      ],
    },
    {
      title: 'hash_key metadata',
      endpoints: { endpoints: keyed },
      ring: [
        [a, 1, 1 / 3, 'pod-2'],
        [b, 1, 1 / 3, 'pod-1'],
        [c, 1, 1 / 3],
      ],
    },
    {
      title: 'a small ring from a policy list',
      cluster: policies(
        policy('ring_hash.v3.RingHash', {
          hash_function: 'XX_HASH',
          minimum_ring_size: 32,
          maximum_ring_size: 32,
        }),
      ),
      sizes: [32, 32],
    },
    {
      title: 'a ring above the local cap',
      cluster: { lb_policy: 'RING_HASH', ring_hash_lb_config: { minimum_ring_size: 100_000 } },
      sizes: [4096, 4096],
    },
    {
      title: 'several hash policies, one of them terminal',
      hash: [
        { cookie: { name: 'c' } },
        header('absent'),
        { ...header('session'), terminal: true },
        header('Tenant'),
        header('user'),
      ],
      hashed: ({ session, tenant, user }) => (session ? [session] : [tenant.join(','), user]),
    },
    {
      title: 'a terminal policy that yields nothing, after one that did',
      hash: [header('user'), { ...header('session'), terminal: true }, header('tenant')],
      hashed: differs(
        'terminal',
        ({ session, tenant, user }) => [user, session ?? tenant.join(',')],
        ({ session, user }) => (session ? [user, session] : [user]),
      ),
    },
    {
      title: 'a regex rewrite',
      hash: [rewritten('[a-z]+', '_')],
      hashed: ({ user }) => [user.replace(/[a-z]+/g, '_')],
    },
    {
      title: 'a regex rewrite with a group',
      hash: [rewritten('^user-(\\d+)-x*$', 'id\\1')],
      hashed: differs(
        'groups',
        () => ['id\\1'],
        ({ user }) => [`id${user.split('-')[1]}`],
      ),
    },
    {
      title: "a regex rewrite with a group in Go's syntax",
      hash: [rewritten('^user-(\\d+)-x*$', 'id$1')],
      hashed: differs(
        'groups',
        ({ user }) => [`id${user.split('-')[1]}`],
        () => ['id$1'],
      ),
    },
  ].map(scenario => ({ ...base, ...scenario }));
}

/** The name of the backend for each of KEYS. `xxh64` hashes a list of texts. */
async function expectedBackends({ ring, hashed, sizes: [min, max] = [1024, 4096] }, xxh64) {
  // Weights have 31 binary places, and their rounding can decide who gets an entry.
  const fixed = share => BigInt(Math.floor(share * 2 ** 31));
  const weights = ring.map(([, outer, inner]) => Number((fixed(outer) * fixed(inner)) >> 31n));
  const total = weights.reduce((sum, weight) => sum + weight);
  const hosts = ring
    .map(([{ name, address }, , , key = address], i) => ({ name, key, share: weights[i] / total }))
    .sort((x, y) => (x.key < y.key ? -1 : 1));
  const least = Math.min(...hosts.map(({ share }) => share));
  const scale = Math.min(Math.ceil(least * min) / least, max);
  const entries = [];
  let goal = 0;
  for (const { name, key, share } of hosts) {
    goal += scale * share;
    for (let i = 0; entries.length < goal; i++) entries.push({ name, text: `${key}_${i}` });
  }
  const places = await xxh64(entries.map(({ text }) => text));
  const points = entries
    .map(({ name }, i) => ({ name, place: places[i] }))
    .sort((x, y) => (x.place < y.place ? -1 : 1));

  const hashes = (await xxh64(KEYS.flatMap(hashed))).values();
  const rotate = hash => BigInt.asUintN(64, hash << 1n) | (hash >> 63n);
  return KEYS.map(key => {
    const hash = hashed(key).reduce(sofar => rotate(sofar) ^ hashes.next().value, 0n);
    return (points.find(({ place }) => place >= hash) ?? points[0]).name;
  });
}

module.exports = { KEYS, expectedBackends, scenarios };
