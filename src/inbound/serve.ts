// `serve` for an xDS client: one server on one port that follows a Listener.
import type { Server } from 'node:net';
import { fillTemplate } from '../resources/xdstp';
import { XdsError } from '../util/errors';
import { guardServer } from './application';
import { IngressPorts, reacherOf } from './ingress-ports';
import { checkGrace, DRAIN_GRACE_MS, ListenerPort, type PortClient } from './listener-port';
import type { Application, ApplicationEvents } from './port';
import type { ServedPort, ServeOptions } from './served-port';

const CLOSE_GRACE_MS = 30_000;

/** What a bootstrap says of servers' Listeners. */
interface ListenerSource {
  readonly template: string | undefined;
  /** Whether the control plane can be asked for all Listeners, as a sidecar's can. */
  readonly listsAll: boolean;
}

export async function serveListener(
  client: PortClient,
  { template, listsAll }: ListenerSource,
  server: unknown,
  options: ServeOptions,
): Promise<ServedPort> {
  const { host, listener, drainGraceMs = DRAIN_GRACE_MS } = options;
  const { pod, allowLoopback = pod !== undefined } = options;
  if (typeof allowLoopback !== 'boolean') throw new TypeError('`allowLoopback` must be a boolean');
  if (listener !== undefined && (typeof listener !== 'string' || ['', '*'].includes(listener))) {
    throw new TypeError('`listener` must be the name of a Listener');
  }
  if (!listener && !template && !listsAll) {
    const problem = 'server_listener_resource_name_template in the bootstrap, or a `listener`';
    throw new XdsError('BOOTSTRAP_INVALID', `\`serve\` needs ${problem}`);
  }
  const isAtEndpoint = pod ? reacherOf(server as Server) : undefined;
  const waiters = new Set<() => void>();
  const whenDrained = (done: () => void): void => (ingress ? ingress.whenDrained(done) : done());
  const guard = (events: ApplicationEvents): Application =>
    guardServer(server, pod ? { ...events, whenDrained } : events);
  let ingress: IngressPorts | undefined = undefined;
  const port: ListenerPort = new ListenerPort(client, guard, {
    host,
    port: options.port,
    listenerName: address => listener ?? (template && fillTemplate(template, address)),
    drainGraceMs: checkGrace('drainGraceMs', drainGraceMs),
    allowsLoopback: allowLoopback,
    reaches: isAtEndpoint && (endpoints => !endpoints || isAtEndpoint(endpoints)),
    stateChanged: error => void (error?.code === 'CLIENT_CLOSED' && port.close(CLOSE_GRACE_MS)),
    updated: () => waiters.forEach(check => check()),
  });
  try {
    await port.listen();
  } catch (error) {
    await port.close(0);
    port.application.release();
    throw error;
  }
  if (pod && !port.isClosed) ingress = new IngressPorts(client, pod, server as Server, port);

  function ready({ signal }: { signal?: AbortSignal } = {}): Promise<void> {
    return new Promise((resolve, reject) => {
      const check = (): void => {
        const state = port.readiness;
        // A control plane that is out of reach may yet come back.
        const isOpen = state === undefined || (state !== true && state.stage === 'connection');
        if (isOpen && !signal?.aborted && !port.isClosed) return;
        waiters.delete(check);
        signal?.removeEventListener('abort', check);
        const what = port.isClosed ? 'The port was closed' : 'The wait was aborted';
        const problem = `${what} before ${port.address} had its Listener, routes and certificates`;
        if (state === true) resolve();
        else reject(state ?? new XdsError('WAIT_ABORTED', problem, { cause: signal?.reason }));
      };
      waiters.add(check);
      signal?.addEventListener('abort', check);
      check();
    });
  }

  return {
    port: port.number,
    ready,
    async close({ graceMs = CLOSE_GRACE_MS } = {}) {
      checkGrace('graceMs', graceMs);
      await Promise.all([port.close(graceMs), ingress?.close(graceMs)]);
    },
  };
}
