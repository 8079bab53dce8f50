import type { Clock, Random } from './clock';
import type { Log } from './log';

/** What every part of a client is given instead of reaching for globals. */
export interface Environment {
  readonly clock: Clock;
  readonly random: Random;
  readonly log: Log;
}

/** What decides a fraction of requests. */
export type Chance = Pick<Environment, 'random'>;
