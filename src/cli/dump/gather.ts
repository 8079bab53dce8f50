// Subscribes to what a dump is to show, and waits for it.
import { setTimeout as sleep } from 'node:timers/promises';
import { XdsClient } from '../../client/xds-client';
import type { XdsDump } from '../../inspect/dump';
import type { Client } from '../connect';
import { EveryListener } from './every-listener';

const LOOK_MS = 50;

/** Unset `target` stands for every Listener. The dump is as far as it got if `signal` aborts. */
export async function gather(
  xds: Client,
  target: string | undefined,
  signal: AbortSignal,
): Promise<{ dump: XdsDump; isComplete: boolean }> {
  if (target === undefined && !(xds instanceof XdsClient)) {
    throw new Error('Linkerd cannot list its targets: name one, or use --from');
  }
  const listeners =
    xds instanceof XdsClient && target === undefined ? new EveryListener(xds) : undefined;
  if (target !== undefined) xds.watchTarget(target);
  // A large response is taken in slices, so one look could fall between two of its resources.
  for (let calmLooks = 0, pause = LOOK_MS; ;) {
    await sleep(pause, undefined, { signal }).catch(() => undefined);
    const start = performance.now();
    const dump = xds.dump();
    pause = Math.max(LOOK_MS, 2 * (performance.now() - start));
    const isCalm =
      isCutOff(dump) ||
      (dump.targets.every(({ state }) => state !== 'warming') &&
        dump.linkerd?.identity?.state !== 'pending' &&
        (listeners?.hasSettled(dump) ?? true));
    calmLooks = isCalm ? calmLooks + 1 : 0;
    if (calmLooks > 1 || signal.aborted) return { dump, isComplete: isCalm };
  }
}

/** Whether everything that was asked has failed, so that nothing more is on its way. */
function isCutOff({ servers, sources }: XdsDump): boolean {
  const asked = [...servers, ...sources.filter(({ kind }) => kind !== 'static')];
  const inUse = asked.filter(each => !('state' in each) || each.state !== 'idle');
  return inUse.length > 0 && inUse.every(({ error }) => error);
}
