// Which client a channel or a server uses.
import type { ChannelOptions } from '@grpc/grpc-js';
import { loadBootstrap, parseBootstrap } from '../bootstrap';
import type { MeterProviderLike } from '../telemetry/metrics/meter-provider';
import { Log } from '../util/log';
import { Mesh } from './mesh';

/** Tests written for `@grpc/grpc-js-xds` pass their bootstrap in this channel option. */
const BOOTSTRAP_OPTION = 'grpc.TEST_ONLY_DO_NOT_USE_IN_PROD.xds_bootstrap_config';

/** What was given to `register()`. */
export const registration: { mesh?: Mesh; meterProvider?: MeterProviderLike } = {};

let fromEnvironment: Mesh | undefined;
const fromOption = new Map<string, { mesh: Mesh; channels: number }>();

/** Weak, since being reported on must not keep a client alive. */
const leased = new Set<WeakRef<Mesh>>();
const noted = new WeakSet<Mesh>();

export interface MeshLease {
  readonly mesh: Mesh;
  readonly release?: () => void;
}

/**
 * Throws an XdsError if there is no usable bootstrap. That is not remembered, so it can be fixed.
 */
export function leaseMesh(registered: Mesh | undefined, options: ChannelOptions): MeshLease {
  const text: unknown = options[BOOTSTRAP_OPTION];
  if (typeof text === 'string' && text) return leaseForOption(text);
  if (registered) return { mesh: note(registered) };
  if (!fromEnvironment) {
    const log = new Log();
    fromEnvironment = new Mesh(loadBootstrap(undefined, log), {}, log);
  }
  fromEnvironment.meterWith(registration.meterProvider);
  return { mesh: fromEnvironment };
}

/** The open clients that are registered, or that a channel, server or dispatcher has used. */
export function meshesInUse(): Mesh[] {
  const all = [registration.mesh, fromEnvironment, ...[...leased].map(ref => ref.deref())];
  for (const { mesh } of fromOption.values()) all.push(mesh);
  return [...new Set(all)].filter((mesh): mesh is Mesh => mesh?.isClosed === false);
}

function note(mesh: Mesh): Mesh {
  if (noted.has(mesh)) return mesh;
  for (const ref of leased) if (ref.deref()?.isClosed !== false) leased.delete(ref);
  noted.add(mesh);
  leased.add(new WeakRef(mesh));
  return mesh;
}

function leaseForOption(text: string): MeshLease {
  let shared = fromOption.get(text);
  if (!shared) {
    const log = new Log();
    const bootstrap = parseBootstrap(text, `the channel option ${BOOTSTRAP_OPTION}`, log);
    fromOption.set(text, (shared = { mesh: new Mesh(bootstrap, {}, log), channels: 0 }));
  }
  const entry = shared;
  entry.mesh.meterWith(registration.meterProvider);
  entry.channels++;
  const release = (): void => {
    if (--entry.channels > 0) return;
    fromOption.delete(text);
    entry.mesh.close();
  };
  return { mesh: entry.mesh, release };
}
