// Moved.
export { type MeshClient, meshOf } from './base-client';
export { meshOrDefault } from './default-client';
