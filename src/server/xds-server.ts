import {
  Server,
  type ServerCredentials,
  type ServerOptions,
  type StatusObject,
} from '@grpc/grpc-js';
import type { XdsClient } from '../client/xds-client';
import type { XdsError } from '../util/errors';
import type { Ports } from './ports';

export interface XdsServerOptions extends ServerOptions {
  /** How long calls may go on once their Listener has changed. Ten minutes by default. */
  drainGraceTimeMs?: number;
  /** By default, the one given to `register()`, or else one from the environment's bootstrap. */
  client?: XdsClient;
}

export interface XdsServerEvents {
  serving: (address: string) => void;
  notServing: (address: string, error: XdsError) => void;
}

/** A grpc-js server whose ports take their TLS, routes and access rules from the control plane. */
export class XdsServer extends Server {
  readonly #ports: Ports;

  /** Throws an `XdsError` if the bootstrap is unusable or has no server listener template. */
  constructor(options: XdsServerOptions = {}) {
    super(options);
    try {
      this.#ports = new (require('./ports') as typeof import('./ports')).Ports(this, options);
    } catch (error) {
      // Or channelz would keep it for ever.
      super.forceShutdown();
      throw error;
    }
  }

  /** `address` is `IP:port`. Calls back when the port first serves, or cannot be bound. */
  override bindAsync(
    address: string,
    credentials: ServerCredentials,
    callback: (error: Error | null, port: number) => void,
  ): void {
    this.#ports.bind(address, credentials, callback);
  }

  /** @deprecated A port serves as soon as it has its Listener. */
  override start(): void {
    // grpc-js's own would throw, as it does not know of our sockets.
  }

  /** Always throws: an injected connection has no Listener, so no rule would guard its calls. */
  override createConnectionInjector(): never {
    throw new Error('An XdsServer takes connections only on the ports given to bindAsync');
  }

  override unbind(address: string): void {
    this.#ports.unbind(address);
  }

  override drain(address: string, graceTimeMs: number): void {
    this.#ports.drain(address, graceTimeMs);
  }

  override tryShutdown(callback: (error?: Error) => void): void {
    void this.#ports.shutDown(Infinity).then(() => super.tryShutdown(callback));
  }

  override forceShutdown(): void {
    void this.#ports.shutDown(0);
    super.forceShutdown();
  }

  on<E extends keyof XdsServerEvents>(event: E, listener: XdsServerEvents[E]): this {
    this.#ports.events.on(event, listener);
    return this;
  }

  once<E extends keyof XdsServerEvents>(event: E, listener: XdsServerEvents[E]): this {
    this.#ports.events.once(event, listener);
    return this;
  }

  off<E extends keyof XdsServerEvents>(event: E, listener: XdsServerEvents[E]): this {
    this.#ports.events.off(event, listener);
    return this;
  }

  /** As `off`. Node's `events.once()` needs it. */
  removeListener<E extends keyof XdsServerEvents>(event: E, listener: XdsServerEvents[E]): this {
    return this.off(event, listener);
  }

  /** For one bound port, as in `@grpc/grpc-js-xds`: OK while it serves, and else UNAVAILABLE. */
  addServingStateListener(address: string, listener: (state: StatusObject) => void): void {
    this.#ports.listenersOf(address)?.add(listener);
  }

  removeServingStateListener(address: string, listener: (state: StatusObject) => void): void {
    this.#ports.listenersOf(address)?.delete(listener);
  }
}
