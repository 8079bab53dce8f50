// The parts of undici that we use. Its main module installs a global dispatcher as it loads, which
// would take Node's own `fetch` away from the one that Node ships, so they are loaded one by one.
import type * as undici from 'undici';

type Handler = undici.Dispatcher.DispatchHandler;

export const errors = require('undici/lib/core/errors') as typeof undici.errors;
export const Agent = require('undici/lib/dispatcher/agent') as typeof undici.Agent;
export const Client = require('undici/lib/dispatcher/client') as typeof undici.Client;
export type Client = undici.Client;

/** With `request`, `stream` and the other methods that undici's main module gives it. */
export const BaseDispatcher =
  require('undici/lib/dispatcher/dispatcher') as typeof undici.Dispatcher;
Object.assign(BaseDispatcher.prototype, require('undici/lib/api'));

/** Makes a handler one of the old kind, which dispatchers of every version take. */
export const { unwrap } = require('undici/lib/handler/unwrap-handler') as {
  unwrap: (handler: Handler) => Handler;
};

/** Every copy of undici, Node's included, keeps it here. Unset until one of them has loaded. */
export function globalDispatcher(): undici.Dispatcher | undefined {
  return Reflect.get(globalThis, Symbol.for('undici.globalDispatcher.1')) as undici.Dispatcher;
}
