// The process's ring hash and Maglev tables. The largest take seconds and 100 MB each, so policies
// that need the same table share it, and large ones are built in turn and limited in total.
import { runInSlices } from '../../util/clock';
import { XdsError } from '../../util/errors';
import type { Hasher } from '../request-hash';

export type Hash = Hasher['hash'];

export interface HashedHost {
  readonly key: string;
  readonly weight: number;
}

export interface HashTable {
  /** For each slot, its host's index. */
  readonly slots: Uint32Array;
  slotOf(hash: bigint): number;
}

export interface TablePlan {
  /** The field that bounds `size`. */
  readonly field: string;
  /** With the field and the hosts, it settles the table. A ring's may have a fraction. */
  readonly size: number;
  /** It yields now and then, if the table is large. */
  build(hash: Hash): Generator<void, HashTable>;
}

type User = (table: HashTable | XdsError) => void;

interface Entry {
  readonly id: string;
  readonly plan: TablePlan;
  readonly hash: Hash;
  readonly users: Set<User>;
  table?: HashTable;
}

/** A table of up to this size, as every default one is, neither waits its turn nor counts. */
const SMALL = 2 ** 17;
/** Twice the largest ring. */
const MAX_SLOTS = 2 ** 24;

const entries = new Map<string, Entry>();
/** The large tables that are yet to be built. The first is under way. */
const queue = new Set<Entry>();
const counted = new Set<Entry>();

export function tableId({ field, size }: TablePlan, hosts: readonly HashedHost[]): string {
  return JSON.stringify([field, size, hosts.map(({ key, weight }) => [key, weight])]);
}

export function hasRoomFor({ size }: TablePlan): boolean {
  return [...counted].reduce((sum, { plan }) => sum + plan.size, size) <= MAX_SLOTS;
}

/** Calls `user` once, and before it returns if it can. What it returns gives the table up. */
export function useTable(id: string, plan: TablePlan, hash: Hash, user: User): () => void {
  const known = entries.get(id);
  const entry = known ?? { id, plan, hash, users: new Set() };
  entries.set(id, entry);
  entry.users.add(user);
  if (entry.table) user(entry.table);
  else if (!known && plan.size <= SMALL) build(entry);
  else if (!known && queue.add(entry).size === 1) buildNext();
  return () => {
    if (!entry.users.delete(user) || entry.users.size > 0) return;
    entries.delete(id);
    counted.delete(entry);
    leaveQueue(entry);
  };
}

function build(entry: Entry): void {
  const { plan, hash, users } = entry;
  runInSlices(
    plan.build(hash),
    () => users.size > 0,
    table => {
      entry.table = table;
      for (const user of users) user(table);
      leaveQueue(entry);
    },
  );
}

function leaveQueue(entry: Entry): void {
  const [first] = queue;
  // A push that closes many policies must not start the table of each in turn.
  if (queue.delete(entry) && entry === first) setImmediate(buildNext);
}

function buildNext(): void {
  for (const entry of queue) {
    if (counted.has(entry)) return;
    if (hasRoomFor(entry.plan)) {
      counted.add(entry);
      return build(entry);
    }
    queue.delete(entry);
    entries.delete(entry.id);
    for (const user of entry.users) user(noRoom(entry.plan));
    entry.users.clear();
  }
}

function noRoom({ field, size }: TablePlan): XdsError {
  const limit = `the process's large ones may have ${MAX_SLOTS} between them`;
  const problem = `There is no room for a hash table of ${Math.ceil(size)} slots, since ${limit}`;
  return new XdsError('POLICY_FAILED', `${problem}. Lower ${field}`);
}
