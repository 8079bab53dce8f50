// Which client a channel, server, dispatcher, gateway or admin handler uses when it is given none.
import type { ChannelOptions } from '@grpc/grpc-js';
import { loadBootstrap, parseBootstrap } from '../bootstrap';
import type { MeterProviderLike } from '../telemetry/metrics/open-telemetry';
import { Log } from '../util/log';
import { meshOf } from './base-client';
import type { Mesh } from './mesh';
import { createXdsMesh, type XdsMesh, XdsProvider } from './xds-provider';

/** Tests written for `@grpc/grpc-js-xds` pass their bootstrap in this channel option. */
const BOOTSTRAP_OPTION = 'grpc.TEST_ONLY_DO_NOT_USE_IN_PROD.xds_bootstrap_config';

/** What was last given to `register()`. */
export const registration: { mesh?: XdsMesh; meterProvider?: MeterProviderLike } = {};

let fromEnvironment: XdsMesh | undefined;
/** It is set under `xds-mesh/auto`, and gives the mesh that the whole process has joined. */
let joined: (() => Mesh) | undefined;
const fromOption = new Map<string, { mesh: XdsMesh; channels: number }>();
/** The clients that the user made. They are held weakly, so that CSDS keeps none alive. */
const given = new Set<WeakRef<Mesh>>();
const noted = new WeakSet<Mesh>();

export interface MeshLease<M extends Mesh = Mesh> {
  readonly mesh: M;
  readonly release?: () => void;
}

export function setDefault(
  mesh: XdsMesh | undefined,
  meterProvider: MeterProviderLike | undefined,
): void {
  registration.mesh = mesh;
  registration.meterProvider = meterProvider;
  // A gateway takes its client when it is made, which may have been before this.
  (mesh ?? fromEnvironment)?.meterWith(meterProvider);
}

/** Puts `mesh`, which is first called when it is needed, in place of the environment's client. */
export function setJoined(mesh: () => Mesh): void {
  joined = mesh;
}

/** The mesh that `xds-mesh/auto` has joined, if that is loaded. */
export function joinedMesh(): Mesh | undefined {
  const mesh = joined?.();
  if (isXds(mesh)) fromEnvironment = mesh;
  mesh?.meterWith(registration.meterProvider);
  return mesh;
}

function isXds(mesh: Mesh | undefined): mesh is XdsMesh {
  return mesh?.provider instanceof XdsProvider;
}

/**
 * The mesh of `client`, or else of the process's default client. Throws an XdsError if that has no
 * usable bootstrap.
 */
export function meshOrDefault(client: object | undefined): Mesh {
  return leaseMesh(client ? meshOf(client) : (registration.mesh ?? joinedMesh()), {}).mesh;
}

/** Throws an XdsError if there is no usable bootstrap. The next call tries again. */
export function leaseMesh<M extends Mesh>(
  chosen: M | undefined,
  options: ChannelOptions,
): MeshLease<M | XdsMesh> {
  const text: unknown = options[BOOTSTRAP_OPTION];
  if (typeof text === 'string' && text) return leaseForOption(text);
  if (chosen) {
    note(chosen);
    return { mesh: chosen };
  }
  joinedMesh();
  if (!fromEnvironment) {
    const log = new Log();
    fromEnvironment = createXdsMesh(loadBootstrap(undefined, log), {}, log);
  }
  fromEnvironment.meterWith(registration.meterProvider);
  return { mesh: fromEnvironment };
}

/** The open xDS clients that are registered, or that an adapter has used. */
export function meshesInUse(): XdsMesh[] {
  const all = [registration.mesh, fromEnvironment, ...[...given].map(ref => ref.deref())];
  for (const { mesh } of fromOption.values()) all.push(mesh);
  return [...new Set(all)].filter((mesh): mesh is XdsMesh => isXds(mesh) && !mesh.isClosed);
}

function note(mesh: Mesh): void {
  if (noted.has(mesh)) return;
  for (const ref of given) if (ref.deref()?.isClosed !== false) given.delete(ref);
  noted.add(mesh);
  given.add(new WeakRef(mesh));
}

function leaseForOption(text: string): MeshLease<XdsMesh> {
  const log = new Log();
  const origin = `the channel option ${BOOTSTRAP_OPTION}`;
  const shared = fromOption.get(text) ?? {
    mesh: createXdsMesh(parseBootstrap(text, origin, log), {}, log),
    channels: 0,
  };
  fromOption.set(text, shared);
  shared.mesh.meterWith(registration.meterProvider);
  shared.channels++;
  const release = (): void => {
    if (--shared.channels > 0) return;
    fromOption.delete(text);
    void shared.mesh.close();
  };
  return { mesh: shared.mesh, release };
}
