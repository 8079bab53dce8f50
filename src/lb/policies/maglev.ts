import type { Validation } from '../../resources/validation';
import { envoy } from '../../wire/generated/policies';
import { type Int64, toNumber } from '../../wire/scalars';
import type { PolicyType } from '../policy';
import type { Hash, HashedHost, HashTable } from './hash-tables';
import {
  HashingPolicy,
  type HashingSettings,
  parseHashing,
  parseHashingFields,
  weighHashed,
} from './hashing';

const { Maglev } = envoy.extensions.load_balancing_policies.maglev.v3;

interface Settings extends HashingSettings {
  readonly tableSize: number;
}

const DEFAULT_SIZE = 65_537;
const LARGEST_VALID = 5_000_011;
/** How many slots are looked at between yields. */
const BATCH = 65_536;
/** Filling takes about ln(size) probes a slot, unless many hosts' preferences coincide. */
const MAX_PROBES_PER_SLOT = 40;
const FREE = 0xffffffff;

function parseSize(value: Int64 | undefined, check: Validation): number {
  const size = toNumber(value ?? DEFAULT_SIZE);
  if (size > LARGEST_VALID) check.reject('table_size', `is ${size}, above ${LARGEST_VALID}`);
  if (!isPrime(size)) check.reject('table_size', `is ${size}, which is not a prime number`);
  return size;
}

function isPrime(n: number): boolean {
  for (let divisor = 2; divisor * divisor <= n; divisor++) if (n % divisor === 0) return false;
  return n >= 2;
}

/**
 * In each round, hosts take the free slot that they most prefer. The heaviest has a turn in every
 * round, and the others in proportion. Turns are booked ahead, so that light hosts cost nothing.
 */
function* buildTable(
  hosts: readonly HashedHost[],
  hash: Hash,
  size: number,
): Generator<void, HashTable> {
  const modulus = BigInt(size);
  const heaviest = hosts.reduce((max, { weight }) => Math.max(max, weight), 0);
  const takers = hosts.map(({ key, weight }, index) => ({
    index,
    weight,
    turns: 0,
    slot: Number(hash(key) % modulus),
    stride: Number(hash(key, 1n) % (modulus - 1n)) + 1,
  }));
  const rounds = new Map([[1, takers]]);
  const slots = new Uint32Array(size).fill(FREE);
  let probes = MAX_PROBES_PER_SLOT * size;
  let pauseAt = probes + size - BATCH;
  let lowestFree = 0;
  for (let round = 1, free = size; free > 0; round++) {
    const booked = rounds.get(round) ?? [];
    rounds.delete(round);
    for (const taker of booked.sort((a, b) => a.index - b.index)) {
      if (free-- <= 0) break;
      if (probes + free < pauseAt) {
        pauseAt = probes + free - BATCH;
        yield;
      }
      let { slot } = taker;
      while (slots[slot] !== FREE && probes-- > 0) slot = (slot + taker.stride) % size;
      if (slots[slot] !== FREE) slot = lowestFree = slots.indexOf(FREE, lowestFree);
      slots[slot] = taker.index;
      taker.slot = slot;
      const next = Math.max(round + 1, Math.ceil((++taker.turns * heaviest) / taker.weight));
      if (!rounds.get(next)?.push(taker)) rounds.set(next, [taker]);
    }
  }
  return { slots, slotOf: wanted => Number(wanted % modulus) };
}

export const maglev: PolicyType<Settings> = {
  parse(bytes, check) {
    const message = check.decode(Maglev, bytes);
    const weighs = check.rules.alwaysWeighsLocalities || Boolean(message.localityWeightedLbConfig);
    return {
      tableSize: parseSize(message.tableSize?.value, check),
      ...check.within('consistent_hashing_lb_config', () =>
        parseHashing(message.consistentHashingLbConfig, weighs, check),
      ),
    };
  },
  parseFields: (cluster, check) => ({
    tableSize: check.within('maglev_lb_config', () =>
      parseSize(cluster.maglevLbConfig?.tableSize?.value, check),
    ),
    ...parseHashingFields(cluster, check),
  }),
  expect: weighHashed,
  create(settings, context) {
    const size = settings.tableSize;
    return new HashingPolicy(
      hosts => ({ field: 'table_size', size, build: hash => buildTable(hosts, hash, size) }),
      settings,
      context,
    );
  },
};
