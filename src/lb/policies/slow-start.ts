import type { Validation } from '../../resources/validation';
import type { Environment } from '../../util/environment';
import type * as wire from '../../wire/config';
import type { Host } from '../host';
import type { ConnectionState } from '../transport';
import { type Tunable, type TunableMessage, tunableOf, valueOf } from './tunable';

/** Envoy has two such messages, with the same fields. */
export interface SlowStartMessage {
  readonly slowStartWindow?: wire.Duration | null;
  readonly aggression?: TunableMessage | null;
  readonly minWeightPercent?: { readonly value: number } | null;
}

export interface SlowStartSettings {
  readonly windowMs: number;
  readonly aggression: Tunable;
  /** From 0 to 1. */
  readonly minimum: number;
}

/** Reads a `slow_start_config` field. Without a window there is no slow start. */
export function parseSlowStart(
  message: SlowStartMessage | null | undefined,
  check: Validation,
): SlowStartSettings | undefined {
  if (!message) return undefined;
  return check.within('slow_start_config', () => {
    const windowMs = check.duration('slow_start_window', message.slowStartWindow);
    const aggression = message.aggression?.defaultValue ?? 1;
    const percent = message.minWeightPercent?.value ?? 10;
    if (!(aggression > 0 && aggression < Infinity)) {
      check.reject('aggression.default_value', `is ${aggression}, but must be finite and above 0`);
    }
    if (!(percent >= 0 && percent <= 100)) {
      check.reject('min_weight_percent.value', `is ${percent}, but must be from 0 to 100`);
    }
    if (!windowMs) return undefined;
    return {
      windowMs,
      aggression: tunableOf(message.aggression, aggression),
      minimum: percent / 100,
    };
  });
}

/** Tracks how far each host is through its window. A policy passes on its own two events. */
export class SlowStart {
  /** When the last window ends. */
  endsAt = -Infinity;
  private readonly startedAt = new WeakMap<Host, number>();

  constructor(
    private readonly settings: SlowStartSettings,
    private readonly env: Environment,
  ) {}

  /** A host that arrives connected has been serving under another policy or locality. */
  setHosts(hosts: readonly Host[]): void {
    for (const host of hosts) {
      if (host.state === 'ready' && !this.startedAt.has(host)) this.startedAt.set(host, -Infinity);
    }
  }

  /** A host that was down has probably restarted; one that only renewed its connection has not. */
  hostChanged(host: Host, previous: ConnectionState): void {
    if (host.state !== 'ready' || (this.startedAt.has(host) && previous !== 'failed')) return;
    const now = this.env.clock.now();
    this.startedAt.set(host, now);
    this.endsAt = now + this.settings.windowMs;
  }

  /** What to multiply a host's weight by: Envoy's curve. */
  factor(host: Host): number {
    const { windowMs, aggression, minimum } = this.settings;
    const progress = (this.env.clock.now() - (this.startedAt.get(host) ?? -Infinity)) / windowMs;
    if (progress >= 1) return 1;
    const power = 1 / valueOf(aggression, this.env.runtime, Number.MIN_VALUE);
    return Math.max(minimum, progress ** power);
  }
}
