import type { Validation } from '../../resources/validation';
import * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/policies';
import { type Int64, toNumber } from '../../wire/scalars';
import type { PolicyType } from '../policy';
import type { Hash, HashedHost, HashTable, TablePlan } from './hash-tables';
import {
  HashingPolicy,
  type HashingSettings,
  parseHashing,
  parseHashingFields,
  weighHashed,
} from './hashing';

const { RingHash } = envoy.extensions.load_balancing_policies.ring_hash.v3;

interface Settings extends HashingSettings {
  readonly minSize: number;
  readonly maxSize: number;
}

/** What the policy's own message and `ring_hash_lb_config` have in common. */
type Message = Omit<NonNullable<wire.Cluster['ringHashLbConfig']>, 'hashFunction'>;

const DEFAULT_MIN_SIZE = 1024;
const LARGEST_VALID = 8_388_608;
/** How many points are worked on between yields. */
const BATCH = 2048;

export function ringSettings(
  message: Message,
  hashing: HashingSettings,
  check: Validation,
): Settings {
  const sizeOf = (field: string, value: Int64 = 0): number => {
    const size = toNumber(value);
    if (size > LARGEST_VALID) check.reject(field, `is ${size}, above ${LARGEST_VALID}`);
    return size;
  };
  const min = sizeOf('minimum_ring_size', message.minimumRingSize?.value) || DEFAULT_MIN_SIZE;
  const max = sizeOf('maximum_ring_size', message.maximumRingSize?.value) || LARGEST_VALID;
  if (min > max) check.reject('minimum_ring_size', `is ${min}, above maximum_ring_size (${max})`);
  const cap = check.rules.maxRingSize;
  if (min > cap) check.skip('minimum_ring_size');
  return { minSize: Math.min(min, cap), maxSize: Math.min(max, cap), ...hashing };
}

function checkFunction(name: string | number, check: Validation): void {
  if (name !== 'XX_HASH') check.refuse('hash_function', `is ${name}; only XX_HASH is supported`);
}

/** The order of the floating-point operations matters: every client must round alike (gRFC A42). */
function planRing(hosts: readonly HashedHost[], { minSize, maxSize }: Settings): TablePlan {
  const total = hosts.reduce((sum, { weight }) => sum + weight, 0);
  const least = hosts.reduce((min, { weight }) => Math.min(min, weight / total), 1);
  const size = Math.min(Math.ceil(least * minSize) / least, maxSize);
  const targets: number[] = [];
  for (const { weight } of hosts) targets.push((targets.at(-1) ?? 0) + size * (weight / total));
  return { field: 'maximum_ring_size', size, build: hash => buildRing(hosts, targets, hash) };
}

/** `targets` has, for each host, how many points it and those before it have. */
function* buildRing(
  hosts: readonly HashedHost[],
  targets: readonly number[],
  hash: Hash,
): Generator<void, HashTable> {
  const size = Math.ceil(targets.at(-1) ?? 0);
  const hashes = new BigUint64Array(size);
  const owners = new Uint32Array(size);
  let at = 0;
  for (const [index, { key }] of hosts.entries()) {
    for (let n = 0; at < (targets[index] ?? 0); n++) {
      hashes[at] = hash(`${key}_${n}`);
      owners[at] = index;
      if (++at % BATCH === 0) yield;
    }
  }
  const { points, slots } = yield* sortPoints(hashes, owners);
  return {
    slots,
    slotOf(wanted) {
      let low = 0;
      let high = points.length;
      while (low < high) {
        const middle = (low + high) >>> 1;
        if ((points[middle] ?? 0n) >= wanted) high = middle;
        else low = middle + 1;
      }
      return low % points.length;
    },
  };
}

/** A sort that can pause. Hashes are spread evenly, so their top bits leave few to put in order. */
function* sortPoints(
  hashes: BigUint64Array,
  owners: Uint32Array,
): Generator<void, { points: BigUint64Array; slots: Uint32Array }> {
  const size = hashes.length;
  const bits = 32 - Math.clz32(size >> 2);
  const shift = BigInt(64 - bits);
  const bucketOf = (index: number): number => Number((hashes[index] ?? 0n) >> shift);
  const starts = new Uint32Array(2 ** bits + 1);
  for (let i = 0; i < size; i++) {
    const after = bucketOf(i) + 1;
    starts[after] = (starts[after] ?? 0) + 1;
    if (i % BATCH === BATCH - 1) yield;
  }
  for (let i = 1; i < starts.length; i++) {
    starts[i] = (starts[i] ?? 0) + (starts[i - 1] ?? 0);
    if (i % BATCH === 0) yield;
  }
  const ends = starts.slice();
  const points = new BigUint64Array(size);
  const slots = new Uint32Array(size);
  for (let i = 0; i < size; i++) {
    const point = hashes[i] ?? 0n;
    const bucket = bucketOf(i);
    let place = ends[bucket] ?? 0;
    ends[bucket] = place + 1;
    for (; place > (starts[bucket] ?? 0) && (points[place - 1] ?? 0n) > point; place--) {
      points[place] = points[place - 1] ?? 0n;
      slots[place] = slots[place - 1] ?? 0;
    }
    points[place] = point;
    slots[place] = owners[i] ?? 0;
    if (i % BATCH === BATCH - 1) yield;
  }
  return { points, slots };
}

export const ringHash: PolicyType<Settings> = {
  parse(bytes, check) {
    const message = check.decode(RingHash, bytes);
    const { hashFunction, localityWeightedLbConfig, consistentHashingLbConfig: config } = message;
    // Envoy's default is XX_HASH; gRPC wants it named.
    if (check.rules.requiresHashFunction || hashFunction !== RingHash.HashFunction.DEFAULT_HASH) {
      checkFunction(RingHash.HashFunction[hashFunction] ?? hashFunction, check);
    }
    const localityWeights = check.rules.alwaysWeighsLocalities || Boolean(localityWeightedLbConfig);
    // The message has two deprecated fields of its own, which that one takes the place of.
    const hashing = config
      ? check.within('consistent_hashing_lb_config', () =>
          parseHashing(config, localityWeights, check),
        )
      : parseHashing(message, localityWeights, check);
    return ringSettings(message, hashing, check);
  },
  parseFields(cluster, check) {
    const hashing = parseHashingFields(cluster, check);
    return check.within('ring_hash_lb_config', () => {
      const { HashFunction } = wire.cluster.Cluster.RingHashLbConfig;
      const hashFunction = cluster.ringHashLbConfig?.hashFunction ?? HashFunction.XX_HASH;
      checkFunction(HashFunction[hashFunction] ?? hashFunction, check);
      return ringSettings(cluster.ringHashLbConfig ?? {}, hashing, check);
    });
  },
  expect: weighHashed,
  create: (settings, context) =>
    new HashingPolicy(hosts => planRing(hosts, settings), settings, context),
};
