import type { MeshDispatcherOptions } from './dispatcher';
import * as internal from './dispatcher';

export { MeshAgent, type MeshAgentOptions } from './agent';
export type { MeshDispatcherOptions } from './dispatcher';
export { createProxyHandler, type ProxyHandler, type ProxyHandlerOptions } from './proxy';

/**
 * What the global `fetch` takes. Its type comes from the user's `@types/node`, whose copy of
 * undici's types matches ours only if their versions do.
 */
type FetchDispatcher = RequestInit extends { dispatcher?: infer D } ? NonNullable<D> : unknown;

export type MeshDispatcher = internal.MeshDispatcher & FetchDispatcher;

/** An undici dispatcher that routes requests by xDS: `fetch('http://orders/', { dispatcher })`. */
export const MeshDispatcher = internal.MeshDispatcher as unknown as new (
  options?: MeshDispatcherOptions,
) => MeshDispatcher;
