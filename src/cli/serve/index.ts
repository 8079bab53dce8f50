import { logVerbosity, setLogVerbosity } from '@grpc/grpc-js';
import { resolve } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { PathWatcher, stampOf } from '../../sources/file/path-watcher';
import { ControlPlane } from '../../testing/control-plane';
import { holdProcess } from '../../util/clock';
import { messageOf } from '../../util/errors';
import { type Terminal, untilInterrupted } from '../terminal';
import { ClientLog, printEvent, type ServeEvent } from './events';
import { type Loaded, loadResources } from './load';

export interface ServeOptions {
  readonly port: number;
  readonly delta?: boolean;
  readonly json?: boolean;
}

const MIN_HEARTBEAT_MS = 20;
const MAX_HEARTBEAT_MS = 60_000;

/** Serves `file` until interrupted. Throws if it cannot start. */
export async function runServe(
  file: string,
  options: ServeOptions,
  terminal: Terminal,
): Promise<void> {
  const report = (event: ServeEvent): void => printEvent(event, options.json ?? false, terminal);
  const interrupted = untilInterrupted();
  // Taken first, so that a save during the reading is noticed.
  let stamp = stampOf(file);
  let served = load(file);
  const controlPlane = await listen(options.port, new ClientLog(report));

  const publish = ({ resources, unknown }: Loaded): void => {
    if (unknown.length > 0) report({ event: 'unknown', fields: unknown });
    controlPlane.setHeartbeats(heartbeatInterval(resources));
    // Not awaited: a client that never answers must not hold up the next save.
    controlPlane
      .replace([...resources.values()])
      .catch((error: unknown) => report({ event: 'refused', error: messageOf(error) }));
  };
  const watcher = new PathWatcher(resolve(file), undefined, () => {
    const earlier = stamp;
    stamp = stampOf(file);
    if (isDeepStrictEqual(stamp, earlier)) return;
    try {
      const next = load(file);
      report({ event: 'reloaded', ...differences(served.resources, next.resources) });
      publish((served = next));
    } catch (error) {
      report({ event: 'refused', error: messageOf(error) });
    }
  });

  report({
    event: 'listening',
    address: controlPlane.address,
    resources: served.resources.size,
    bootstrap: controlPlane.bootstrap({
      apiType: options.delta ? 'DELTA_GRPC' : undefined,
      node: { id: 'dev' },
    }),
  });
  publish(served);

  const hold = holdProcess();
  await interrupted;
  hold.cancel();
  watcher.close();
  await controlPlane.close();
}

function load(file: string): Loaded {
  try {
    return loadResources(file);
  } catch (cause) {
    throw new Error(`${file}: ${messageOf(cause)}`, { cause });
  }
}

async function listen(port: number, observer: ClientLog): Promise<ControlPlane> {
  // grpc-js would log a failure to bind, as well as report it.
  if (!process.env.GRPC_VERBOSITY) setLogVerbosity(logVerbosity.NONE);
  try {
    return await ControlPlane.start({ port, observer, reportMissing: true });
  } catch (cause) {
    if (!messageOf(cause).includes('EADDRINUSE')) throw cause;
    throw new Error(`port ${port} is in use; choose another with --port`, { cause });
  }
}

/** Often enough that the shortest TTL outlasts two lost renewals. */
function heartbeatInterval(resources: Loaded['resources']): number | undefined {
  let shortest = Infinity;
  for (const { ttlMs } of resources.values()) if (ttlMs) shortest = Math.min(shortest, ttlMs);
  if (shortest === Infinity) return undefined;
  return Math.min(Math.max(shortest / 3, MIN_HEARTBEAT_MS), MAX_HEARTBEAT_MS);
}

function differences(
  before: Loaded['resources'],
  after: Loaded['resources'],
): Record<'added' | 'changed' | 'removed', string[]> {
  const labels = [...after.keys()];
  return {
    added: labels.filter(label => !before.has(label)),
    changed: labels.filter(
      label => before.has(label) && !isDeepStrictEqual(before.get(label), after.get(label)),
    ),
    removed: [...before.keys()].filter(label => !after.has(label)),
  };
}
