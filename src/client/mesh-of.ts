import { leaseMesh, registration } from './leases';
import type { Mesh } from './mesh';
import { XdsClient } from './xds-client';

/** An `XdsClient`, or a `LinkerdClient`. */
export type MeshClient = Pick<XdsClient, 'watchTarget' | 'ready' | 'explain' | 'dump' | 'close'>;

const others = new WeakMap<object, Mesh>();

/**
 * @internal Lets a client of another kind be given wherever a client is taken, without being
 * imported there.
 */
export function bindMesh(client: object, mesh: Mesh): void {
  others.set(client, mesh);
}

/** @internal Throws a TypeError unless it is a client. */
export function meshOf(client: object): Mesh {
  const mesh = client instanceof XdsClient ? XdsClient.meshOf(client) : others.get(client);
  if (!mesh) throw new TypeError('`client` must be an XdsClient or a LinkerdClient');
  return mesh;
}

/**
 * @internal With no client, it is the mesh of the process's default client. Throws an XdsError if
 * that has no usable bootstrap.
 */
export function meshOrDefault(client: object | undefined): Mesh {
  const given = client ? meshOf(client) : registration.mesh;
  return given?.dialect ? given : leaseMesh(given, {}).mesh;
}
