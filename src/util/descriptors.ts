// Keeps our own loading of code and reading of files going while the process is out of descriptors.
import { closeSync, openSync } from 'node:fs';
import { devNull } from 'node:os';

/** Loading and reading need one at a time. The other is for when another thread takes that one. */
const RESERVE = 2;
const SHORTAGES = new Set<unknown>(['EMFILE', 'ENFILE', 'ENOMEM']);

/** How long work that ran short waits before it is done again. */
export const SHORTAGE_RETRY_MS = 1000;

const reserve: number[] = [];
const loaded = new Set<string>();
let holders = 0;
let isLent = false;
let lastShortage: Error | undefined;

function keep(count: number): void {
  for (const descriptor of reserve.splice(count)) closeSync(descriptor);
  try {
    while (reserve.length < count) reserve.push(openSync(devNull, 'r'));
  } catch {
    // The next loan tries again.
  }
}

function refill(): void {
  keep(holders > 0 && !isLent ? RESERVE : 0);
}

/** Sets a few descriptors aside, for the whole process, until the returned function is called. */
export function reserveDescriptors(): () => void {
  holders++;
  refill();
  return () => {
    holders--;
    refill();
  };
}

/**
 * Runs synchronous work that opens files, with the reserve closed meanwhile. It is lent before the
 * work, not after a failure, because Node remembers a package.json that it could not open as absent.
 */
export function withReserve<T>(work: () => T): T {
  if (isLent) return work();
  isLent = true;
  refill();
  try {
    return work();
  } catch (error) {
    if (isShortage(error)) {
      lastShortage = error;
      queueMicrotask(() => (lastShortage = undefined));
    }
    throw error;
  } finally {
    isLent = false;
    refill();
  }
}

/** The build sends every `require()` of ours through this, since it may run at any time. */
export function loadLazily<T>(id: string, load: () => T): T {
  if (loaded.has(id)) return load();
  const exports = withReserve(load);
  loaded.add(id);
  return exports;
}

/** Whether the process lacked something, which says nothing of the input and is worth a retry. */
export function isShortage(error: unknown): error is Error {
  return SHORTAGES.has((error as NodeJS.ErrnoException | null | undefined)?.code);
}

/**
 * Call this before blaming an input, or keeping what was made of it. It throws `cause` if that is a
 * shortage, or else any that `withReserve` has just met, though that has been caught.
 */
export function throwIfShort(cause?: unknown): void {
  const shortage = isShortage(cause) ? cause : lastShortage;
  lastShortage = undefined;
  if (shortage) throw shortage;
}

/** For a module that is asked for in a loop: `require` looks it up afresh on every call. */
export function lazy<T extends object>(load: () => T): () => T {
  let loaded: T | undefined;
  return () => (loaded ??= load());
}
