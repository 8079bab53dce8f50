import type { TargetSnapshot } from '../resources/model/target';
import { XdsError } from '../util/errors';
import type { TargetObserver } from '../watchers/graph/target';
import { TargetWatch } from '../watchers/target-watch';
import type { WatchOwner } from '../watchers/watch';
import type { Mesh } from './mesh';
import { parseTargetName } from './target-name';

/** How long a target stays subscribed after `ready`, for the channel that is about to use it. */
const KEEP_WARM_MS = 60_000;

export function watchTarget(mesh: Mesh, text: string, owner: WatchOwner = mesh): TargetWatch {
  const name = parseTargetName(text);
  return new TargetWatch(owner, name.name, observer => mesh.openTarget(name, name.name, observer));
}

export function whenReady(mesh: Mesh, text: string, signal?: AbortSignal): Promise<TargetSnapshot> {
  const name = parseTargetName(text);
  return new Promise((resolve, reject) => {
    let outage: XdsError | undefined;
    const onAbort = (): void => {
      const problem = 'The wait was aborted before the control plane had sent everything';
      const aborted = new XdsError('WAIT_ABORTED', problem, { cause: signal?.reason });
      fail(outage && !mesh.isConnected ? outage : mesh.explain(name, aborted));
    };
    const fail = (error: XdsError): void => {
      reject(error);
      watch.close();
    };
    const watch = watchTarget(mesh, text, {
      log: mesh.log,
      opened: opened => mesh.opened(opened),
      closed: closed => {
        mesh.closed(closed);
        signal?.removeEventListener('abort', onAbort);
        // Any other reason for the watch to end, or never to open, has settled the promise by then.
        queueMicrotask(() =>
          reject(new XdsError('CLIENT_CLOSED', `The ${mesh.clientName} was closed`)),
        );
      },
    });
    watch.on('error', error => (error.stage === 'connection' ? (outage = error) : fail(error)));
    watch.on('update', snapshot => {
      const clusters = [...snapshot.clusters.values()];
      const error = clusters.every(cluster => cluster.error) ? clusters[0]?.error : undefined;
      if (error) return fail(mesh.explain(name, error));
      resolve(snapshot);
      keepWarm(mesh, text);
      watch.close();
    });
    if (signal?.aborted) onAbort();
    else signal?.addEventListener('abort', onAbort);
  });
}

function keepWarm(mesh: Mesh, text: string): void {
  const name = parseTargetName(text);
  const timer = mesh.env.clock.after(KEEP_WARM_MS, () => handle.release());
  const observer: TargetObserver = {
    targetChanged: () => {
      if (handle.target.error?.code === 'CLIENT_CLOSED') timer.cancel();
    },
  };
  const handle = mesh.openTarget(name, name.name, observer);
}
