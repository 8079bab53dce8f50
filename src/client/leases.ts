// Which client a channel or a server uses.
import type { ChannelOptions } from '@grpc/grpc-js';
import { loadBootstrap, parseBootstrap } from './bootstrap';
import { Mesh } from './mesh';
import { Log } from '../util/log';

/** Tests written for `@grpc/grpc-js-xds` pass their bootstrap in this channel option. */
export const BOOTSTRAP_OPTION = 'grpc.TEST_ONLY_DO_NOT_USE_IN_PROD.xds_bootstrap_config';

/** The client that was given to `register()`. */
export const registration: { mesh?: Mesh } = {};

let fromEnvironment: Mesh | undefined;
const fromOption = new Map<string, { mesh: Mesh; channels: number }>();

export interface MeshLease {
  readonly mesh: Mesh;
  readonly release?: () => void;
}

/** Throws an XdsError if there is no usable bootstrap. That is not remembered, so it can be fixed. */
export function leaseMesh(registered: Mesh | undefined, options: ChannelOptions): MeshLease {
  const text: unknown = options[BOOTSTRAP_OPTION];
  if (typeof text === 'string' && text) return leaseForOption(text);
  if (registered) return { mesh: registered };
  if (!fromEnvironment) {
    const log = new Log();
    fromEnvironment = new Mesh(loadBootstrap(undefined, log), {}, log);
  }
  return { mesh: fromEnvironment };
}

function leaseForOption(text: string): MeshLease {
  let shared = fromOption.get(text);
  if (!shared) {
    const log = new Log();
    const bootstrap = parseBootstrap(text, `the channel option ${BOOTSTRAP_OPTION}`, log);
    fromOption.set(text, (shared = { mesh: new Mesh(bootstrap, {}, log), channels: 0 }));
  }
  const entry = shared;
  entry.channels++;
  const release = (): void => {
    if (--entry.channels > 0) return;
    fromOption.delete(text);
    entry.mesh.close();
  };
  return { mesh: entry.mesh, release };
}
