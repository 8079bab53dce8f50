// What load balancing policies and filters share, when a user has written them.
import { isPromise } from 'node:util/types';
import { messageOf } from './errors';
import { truncate } from './text';

const MAX_REASON_LENGTH = 500;

/** Throws if a user's function, which may not wait, has returned a promise. */
export function synchronous<T>(result: T): T {
  if (!isPromise(result)) return result;
  // Left unhandled, its rejection would end the process.
  result.catch(() => undefined);
  throw new Error('it returned a promise, but must be synchronous');
}

/** The message of what a user's function has thrown, at a length that suits a NACK. */
export function reasonOf(error: unknown): string {
  return truncate(messageOf(error), MAX_REASON_LENGTH);
}
