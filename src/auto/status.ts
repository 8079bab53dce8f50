// Under Istio, the process answers on the ports where the kubelet and Prometheus expect a sidecar.
import childProcess from 'node:child_process';
import { syncBuiltinESMExports } from 'node:module';
import { PodStatus } from '../istio/status';
import { ProcessStatus } from '../istio/status/process';
import { readStatusSettings, type StatusPod, type StatusPorts } from '../istio/status/settings';

/** `join` makes the client. Throws an XdsError if a setting is unusable. */
export function serveStatus(pod: StatusPod, ports: StatusPorts, join: () => void): ProcessStatus {
  const own = new ProcessStatus(join);
  const status = new PodStatus(readStatusSettings(pod, ports), own);
  // A launcher that waits for its child by one of these would hold the ports and never answer.
  for (const name of ['spawnSync', 'execSync', 'execFileSync'] as const) {
    const blocking = new Proxy(childProcess[name], {
      apply: (...call) => status.whileBlocked((): unknown => Reflect.apply(...call)),
    });
    Object.assign(childProcess, { [name]: blocking });
  }
  syncBuiltinESMExports();
  return own;
}
