import type { Environment } from '../util/environment';
import type { Host } from './host';

/** Chooses among the hosts of one locality, or of one priority. */
export interface Policy {
  /** `ready` is never empty, and is the same array until it changes. */
  pick<H extends Host>(ready: readonly H[]): H | undefined;
}

export interface PolicyType {
  create(settings: unknown, env: Environment): Policy;
}
