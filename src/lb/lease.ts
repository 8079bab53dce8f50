import type { Host } from './host';
import type { Connection } from './transport';

/** One request's place on a host. It is counted from the pick, so that a burst is counted too. */
export class Lease<C extends Connection> {
  private held = true;

  constructor(
    readonly host: Host<C>,
    readonly connection: C,
  ) {
    host.activeCalls++;
  }

  /** May be called any number of times. */
  release(): void {
    if (!this.held) return;
    this.held = false;
    this.host.activeCalls--;
  }
}
