// A number in a policy's settings that a runtime key may override.
import type { Runtime } from '../../util/environment';

export interface TunableMessage {
  readonly defaultValue: number;
  readonly runtimeKey: string;
}

export type Tunable = number | { readonly key: string; readonly fallback: number };

export function tunableOf(message: TunableMessage | null | undefined, fallback: number): Tunable {
  return message?.runtimeKey ? { key: message.runtimeKey, fallback } : fallback;
}

/** A key's value is ignored unless it is a number from `least` up. */
export function valueOf(tunable: Tunable, runtime: Runtime | undefined, least: number): number {
  if (typeof tunable === 'number') return tunable;
  const value = runtime?.snapshot.get(tunable.key);
  const number = typeof value === 'string' && value.trim() ? Number(value) : value;
  return typeof number === 'number' && number >= least && number < Infinity
    ? number
    : tunable.fallback;
}
