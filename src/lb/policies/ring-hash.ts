import { weighsLocalities } from '../../resources/lb-policy';
import type { Validation } from '../../resources/validation';
import * as wire from '../../wire/config';
import { type Int64, toNumber } from '../../wire/scalars';
import type { PolicyType } from '../policy';
import { compare, type Hash, type HashedHost, HashingPolicy, type HashTable } from './hashing';
import { RingHash } from './messages';

interface Settings {
  readonly minSize: number;
  readonly maxSize: number;
  readonly localityWeights: boolean;
}

/** What the policy's own message and `ring_hash_lb_config` have in common. */
interface Message {
  readonly minimumRingSize?: { readonly value: Int64 } | null;
  readonly maximumRingSize?: { readonly value: Int64 } | null;
}

const DEFAULT_MIN_SIZE = 1024;
const LARGEST_VALID = 8_388_608;
/** Larger sizes are accepted, and count as this (gRFC A42). */
const CAP = 4096;

function settingsOf(message: Message, localityWeights: boolean, check: Validation): Settings {
  const sizeOf = (field: string, value: Int64 = 0): number => {
    const size = toNumber(value);
    if (size > LARGEST_VALID) check.reject(field, `is ${size}, above ${LARGEST_VALID}`);
    return size;
  };
  const min = sizeOf('minimum_ring_size', message.minimumRingSize?.value) || DEFAULT_MIN_SIZE;
  const max = sizeOf('maximum_ring_size', message.maximumRingSize?.value) || LARGEST_VALID;
  if (min > max) check.reject('minimum_ring_size', `is ${min}, above maximum_ring_size (${max})`);
  return { minSize: Math.min(min, CAP), maxSize: Math.min(max, CAP), localityWeights };
}

function checkFunction(name: string | number, check: Validation): void {
  if (name !== 'XX_HASH') check.reject('hash_function', `is ${name}; only XX_HASH is supported`);
}

/** The order of the floating-point operations matters: every client must round alike (gRFC A42). */
function buildRing(hosts: readonly HashedHost[], hash: Hash, settings: Settings): HashTable {
  const total = hosts.reduce((sum, { weight }) => sum + weight, 0);
  const least = hosts.reduce((min, { weight }) => Math.min(min, weight / total), 1);
  const scale = Math.min(Math.ceil(least * settings.minSize) / least, settings.maxSize);
  const entries: { point: bigint; index: number }[] = [];
  let target = 0;
  hosts.forEach(({ key, weight }, index) => {
    target += scale * (weight / total);
    for (let n = 0; entries.length < target; n++)
      entries.push({ point: hash(`${key}_${n}`), index });
  });
  entries.sort((a, b) => compare(a.point, b.point));
  const points = BigUint64Array.from(entries, ({ point }) => point);
  return {
    slots: Uint32Array.from(entries, ({ index }) => index),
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

export const ringHash: PolicyType<Settings> = {
  parse(bytes, check) {
    const message = check.decode(RingHash, bytes);
    const { hashFunction, localityWeightedLbConfig } = message;
    const isGrpc = check.context.profile === 'grpc';
    // Envoy's default is XX_HASH; gRPC wants it named.
    if (isGrpc || hashFunction !== RingHash.HashFunction.DEFAULT_HASH) {
      checkFunction(RingHash.HashFunction[hashFunction] ?? hashFunction, check);
    }
    return settingsOf(message, isGrpc || Boolean(localityWeightedLbConfig), check);
  },
  parseFields: (cluster, check) =>
    check.within('ring_hash_lb_config', () => {
      const { HashFunction } = wire.cluster.Cluster.RingHashLbConfig;
      const hashFunction = cluster.ringHashLbConfig?.hashFunction ?? HashFunction.XX_HASH;
      checkFunction(HashFunction[hashFunction] ?? hashFunction, check);
      return settingsOf(cluster.ringHashLbConfig ?? {}, weighsLocalities(cluster, check), check);
    }),
  create: (settings, context) =>
    new HashingPolicy(
      (hosts, hash) => buildRing(hosts, hash, settings),
      settings.localityWeights,
      context,
    ),
};
