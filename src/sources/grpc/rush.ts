/** Time enough for a nearby server's answers, and for a connection to what they name. */
const RUSH_MS = 10;

/** Neither a client's `clock` nor a test runner's fake timers: they could keep an ACK for ever. */
const { setTimeout, clearTimeout } = globalThis;

/**
 * The moment after a response has led us to ask for more, as when routes name a new cluster. Traffic
 * moves once that has come, so requests that ask for nothing wait until the moment is over. It has a
 * fixed length, because a server may send nothing more until it has our ACK.
 */
export class Rush {
  private timer: NodeJS.Timeout | undefined;

  constructor(private readonly onOver: () => void) {}

  get isOn(): boolean {
    return this.timer !== undefined;
  }

  begin(): void {
    this.timer ??= setTimeout(() => {
      this.timer = undefined;
      this.onOver();
    }, RUSH_MS).unref();
  }

  cancel(): void {
    clearTimeout(this.timer);
    this.timer = undefined;
  }
}
