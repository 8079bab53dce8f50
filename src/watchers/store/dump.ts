// How a dump shows a table. These types are public, so the file exports nothing else unmarked.
import type { Table } from './table';

/** The states of Envoy's client status API. */
export type ResourceStatus =
  'REQUESTED' | 'ACKED' | 'NACKED' | 'DOES_NOT_EXIST' | 'RECEIVED_ERROR' | 'TIMEOUT';

export interface TypeDump {
  readonly typeUrl: string;
  /** The version of the last response that was accepted whole. */
  readonly version: string;
  readonly wildcard: boolean;
  readonly resources: readonly ResourceDump[];
}

export interface ResourceDump {
  readonly name: string;
  readonly state: ResourceStatus;
  /** The version of the value in use. */
  readonly version?: string;
  /** The version of the update that was rejected, while the state is `NACKED`. */
  readonly rejectedVersion?: string;
  readonly ttlMs?: number;
  readonly expiresInMs?: number;
  readonly error?: string;
  /** The paths of settings that have no effect. */
  readonly skipped?: readonly string[];
  /**
   * With `[redacted]` in place of what could be a token. Left out for secrets, and for types from
   * `defineResourceType`, whose values could hold anything.
   */
  readonly value?: unknown;
}

/** @internal Yields after each resource. Without `show`, values are left out. */
export function* dumpTable(
  table: Table<unknown>,
  show: ((value: unknown) => unknown) | undefined,
): Generator<void, TypeDump> {
  const { typeUrl, version, wildcard, type } = table;
  const now = table.env.clock.now();
  const resources: ResourceDump[] = [];
  for (const { name, status, held, rejected, ownError } of [...table.entries.values()]) {
    resources.push({
      name,
      state: status,
      version: held?.version,
      rejectedVersion: status === 'NACKED' ? rejected?.version : undefined,
      ttlMs: held?.ttl?.ms,
      expiresInMs: held?.ttl && Math.max(Math.round(held.ttl.expiresAt - now), 0),
      error: ownError?.message,
      skipped: held?.skipped.length ? held.skipped : undefined,
      value: held && !type.opaque ? show?.(held.peek()) : undefined,
    });
    yield;
  }
  return { typeUrl, version, wildcard, resources };
}
