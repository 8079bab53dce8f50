// Puts a function before all of a server's listeners, however late they are added.
import type { Server } from 'node:net';

export type Emit = (event: string | symbol, ...given: unknown[]) => boolean;

interface Interception {
  /** Emits an event past the interceptor. */
  readonly next: Emit;
  readonly stop: () => void;
}

/** No listener hears this event. It shows whether an `emit` leads to an interceptor. */
const PROBE = 'xds-mesh.probe';

/**
 * Gives a server's events to `take`, until it is stopped. The application may wrap `emit` meanwhile.
 * A wrapper that would go round `take`, as one does that calls an older `emit`, is put behind it.
 */
export function intercept(
  server: Server,
  take: (event: string | symbol, given: unknown[]) => boolean,
): Interception {
  let own = Object.getOwnPropertyDescriptor(server, 'emit');
  let inner = Reflect.get(server, 'emit') as Emit;
  let isOn = true;
  let probes = 0;
  const next: Emit = (event, ...given) => inner.call(server, event, ...given);
  let emit = before(inner);
  let outer = emit;

  /** Once it is replaced it passes everything on, in case what is behind its successor calls it. */
  function before(behind: Emit): Emit {
    return function made(event, ...given) {
      if (event === PROBE && made === emit) return ++probes > 0;
      return isOn && made === emit ? take(event, given) : behind.call(server, event, ...given);
    };
  }

  function leadsHere(wrapper: Emit): boolean {
    probes = 0;
    try {
      wrapper.call(server, PROBE);
    } catch {
      // It expects only the events that it knows.
    }
    return probes > 0;
  }

  const get = (): Emit => outer;
  const set = (wrapper: Emit): void => {
    outer = wrapper;
    if (leadsHere(wrapper)) return;
    // There may be another interceptor behind this one.
    if (own?.set) own.set.call(server, wrapper);
    else own = { value: wrapper, writable: true, enumerable: true, configurable: true };
    inner = (own.get ? own.get.call(server) : wrapper) as Emit;
    outer = emit = before(inner);
  };
  Object.defineProperty(server, 'emit', { get, set, enumerable: true, configurable: true });
  const stop = (): void => {
    isOn = false;
    // Beneath something else it stays, and passes everything on.
    if (outer !== emit || Object.getOwnPropertyDescriptor(server, 'emit')?.get !== get) return;
    if (own) Object.defineProperty(server, 'emit', own);
    else Reflect.deleteProperty(server, 'emit');
  };
  return { next, stop };
}
