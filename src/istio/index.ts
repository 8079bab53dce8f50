import { XdsClient, type XdsClientOptions } from '../client/xds-client';
import type { XdsMesh } from '../client/xds-provider';
import type { Log } from '../util/log';
import { readPod } from './pod';
import { createIstioMesh } from './provider';

export interface IstioClientOptions extends Omit<XdsClientOptions, 'bootstrap' | 'profile'> {
  /** Where the variables are read from. `process.env` by default. */
  readonly env?: Readonly<Record<string, string | undefined>>;
  /** `router` takes an ingress or egress gateway's configuration. `sidecar` by default. */
  readonly nodeType?: 'sidecar' | 'router';
}

/** A pod's place in an Istio mesh, with no sidecar and no agent: its certificate and configuration. */
export class IstioClient extends XdsClient {
  /**
   * Reads the pod's variables and mounts, and throws an `XdsError` that names the fix if they are
   * unusable. Connects on first use.
   */
  constructor(options: IstioClientOptions = {}) {
    if (![undefined, 'sidecar', 'router'].includes(options.nodeType)) {
      throw new TypeError('`nodeType` must be "sidecar" or "router"');
    }
    super({ ...options, profile: 'envoy' });
  }

  /** @internal */
  protected static override createMesh(options: IstioClientOptions, log: Log): XdsMesh {
    return createIstioMesh(readPod(options.env ?? process.env), options, log);
  }
}
