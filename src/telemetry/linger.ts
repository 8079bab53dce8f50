import { setTimeout as sleep } from 'node:timers/promises';

/** A server may throw away what it has not read when a stream is cancelled. It gets this long. */
const LINGER_MS = 100;
const MAX_LINGER_MS = 1000;

/** Gives a stream's last message time to be written and read, before the stream is cancelled. */
export async function linger(isOpen: () => boolean, isWritten: () => boolean): Promise<void> {
  // In real time: these timers must hold the process, and a test's clock may never move.
  for (let waitedMs = 0; isOpen() && waitedMs < MAX_LINGER_MS; waitedMs += LINGER_MS) {
    const wasWritten = isWritten();
    await sleep(LINGER_MS);
    if (wasWritten) return;
  }
}
