import type { ChannelOptions } from '@grpc/grpc-js';
import { loadBootstrap } from '../bootstrap';
import { type Profile, RULES } from '../resources/profile';
import type { ResourceType } from '../resources/resource-type';
import type { MeterProviderLike } from '../telemetry/metrics/open-telemetry';
import { checkMeterProvider } from '../telemetry/reporter';
import type { Clock } from '../util/clock';
import { Log, type Logger } from '../util/log';
import { createFlags, type RuntimeFlags } from '../watchers/runtime';
import { ResourceWatch, type Watch } from '../watchers/watch';
import { BaseClient } from './base-client';
import { createXdsMesh, type XdsMesh } from './xds-provider';

export interface XdsClientOptions {
  /** A file's path, or its content as an object. By default the environment names it. */
  readonly bootstrap?: string | object;
  /** Whose defaults apply where gRPC and Envoy differ. By default the bootstrap's kind decides. */
  readonly profile?: Profile;
  /** Receives warnings, which otherwise go to stderr. */
  readonly logger?: Logger;
  /** An OpenTelemetry `MeterProvider` to record metrics with. */
  readonly meterProvider?: MeterProviderLike;
  /** The largest discovery response to accept. 256 MiB by default. */
  readonly maxResponseBytes?: number;
  /**
   * HTTP filters to skip as if they were optional, by the message name or type URL of their config.
   */
  readonly skipFilters?: readonly string[];
  /** For the channel to the control plane, such as its keepalive. */
  readonly channelOptions?: ChannelOptions;
  /** For tests: runs TTLs, backoff and timeouts on a clock of your own. */
  readonly clock?: Clock;
  /** For tests: the source of weighted choices and jitter, uniform in [0, 1). */
  readonly random?: () => number;
}

/** A connection to an xDS control plane, and the resources that it has sent. */
export class XdsClient extends BaseClient {
  readonly #mesh: XdsMesh;
  #flags: RuntimeFlags | undefined;

  /** Reads the bootstrap, and throws an `XdsError` if it is unusable. Connects on first use. */
  constructor(options: XdsClientOptions = {}) {
    const { profile, maxResponseBytes: limit } = options;
    if (profile !== undefined && !Object.hasOwn(RULES, profile)) {
      throw new TypeError('`profile` must be "grpc" or "envoy"');
    }
    if (limit !== undefined && !(Number.isSafeInteger(limit) && limit > 0)) {
      throw new TypeError('`maxResponseBytes` must be a positive integer');
    }
    checkMeterProvider(options.meterProvider);
    const mesh = new.target.createMesh(options, new Log(options.logger));
    super(mesh);
    this.#mesh = mesh;
  }

  /** @internal */
  protected static createMesh(options: XdsClientOptions, log: Log): XdsMesh {
    return createXdsMesh(loadBootstrap(options.bootstrap, log), options, log);
  }

  /** @internal */
  static override meshOf(this: void, client: unknown): XdsMesh {
    if (client instanceof XdsClient) return client.#mesh;
    throw new TypeError('`client` must be an XdsClient');
  }

  /** The values of the bootstrap's runtime layers, to use as feature flags. */
  get runtime(): RuntimeFlags {
    return (this.#flags ??= createFlags(this.#mesh.provider.runtime, this.#mesh));
  }

  /** Watches one resource, or with `'*'` all of its type. */
  watch<T>(type: ResourceType<T>, name: string): Watch<T> {
    if (typeof type?.decode !== 'function') {
      throw new TypeError('`type` must be a resource type, such as ClusterType');
    }
    return new ResourceWatch(this.#mesh, this.#mesh.provider.watched, type, this.checkName(name));
  }
}
