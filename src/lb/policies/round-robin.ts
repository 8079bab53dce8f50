import type { Host } from '../host';
import type { Policy, PolicyType } from '../policy';

class RoundRobin implements Policy {
  /** It starts anywhere, so that a fleet of new clients does not all call the first host. */
  constructor(private turn: number) {}

  pick<H extends Host>(ready: readonly H[]): H | undefined {
    const index = this.turn % ready.length;
    this.turn = index + 1;
    return ready[index];
  }
}

export const roundRobin: PolicyType = {
  create: (_, { random }) => new RoundRobin(Math.floor(random() * 2 ** 30)),
};
