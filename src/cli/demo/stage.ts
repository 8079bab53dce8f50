// What the demo's acts share.
import { setTimeout as sleep } from 'node:timers/promises';
import type { DemoMesh } from './mesh';
import type { Screen } from './screen';
import type { Tally, Traffic } from './traffic';

const FRAME_MS = 50;

export interface Demo extends DemoMesh {
  readonly screen: Screen;
  readonly signal: AbortSignal;
}

/** Counts calls on one row until `done`. */
export async function show(
  { screen, signal }: Demo,
  label: string,
  backends: readonly string[],
  traffic: Traffic,
  done: (tally: Tally) => boolean,
): Promise<Tally> {
  const tally = traffic.count();
  while (!done(tally) && !signal.aborted) {
    screen.update(label, backends, tally);
    await sleep(FRAME_MS);
  }
  screen.finish(label, backends, tally);
  signal.throwIfAborted();
  return tally;
}

export async function until({ signal }: Demo, isSo: () => unknown): Promise<void> {
  while (!(await isSo())) await sleep(5, undefined, { signal });
}

export function after(durationMs: number): () => boolean {
  const end = performance.now() + durationMs;
  return () => performance.now() >= end;
}
