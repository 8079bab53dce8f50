// All that the handler knows of a client.
import { leaseMesh, registration } from '../client/leases';
import type { Mesh } from '../client/mesh';
import { type MeshClient, meshOf } from '../client/mesh-of';
import { watchTarget } from '../client/ready';
import { dumpSteps, dumpTargets, type TargetDump, type XdsDump } from '../inspect/dump';
import type { TargetSnapshot } from '../resources/model/target';
import type { Watch } from '../watchers/watch';

export interface Subject {
  /** Throws once the client is closed. */
  assertOpen(): void;
  /** `dump()`, a little at a time. */
  dumpSteps(options: { values: boolean }): Generator<void, XdsDump>;
  targets(): readonly TargetDump[];
  /** A watch that does not keep the process alive. */
  watchTarget(target: string): Watch<TargetSnapshot>;
}

const subjects = new WeakMap<Mesh, Subject>();

export const isRegistered = (): boolean => registration.mesh !== undefined;

/** With no client, the one that channels use now. Throws an XdsError if that has no bootstrap. */
export function subjectOf(client: MeshClient | undefined): Subject {
  const given = client ? meshOf(client) : registration.mesh;
  const mesh = given?.dialect ? given : leaseMesh(given, {}).mesh;
  const ignore = (): void => undefined;
  const subject: Subject = subjects.get(mesh) ?? {
    assertOpen: () => void mesh.resources,
    dumpSteps: options => dumpSteps(mesh, options),
    targets: () => dumpTargets(mesh),
    watchTarget: target =>
      watchTarget(mesh, target, { log: mesh.log, opened: ignore, closed: ignore }),
  };
  subjects.set(mesh, subject);
  return subject;
}
