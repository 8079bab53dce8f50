// Calls from filters to the gRPC services that they name.
import { BOOTSTRAP_FEATURES } from '../../client/config-sources';
import { resolveService } from '../../client/management';
import type { Mesh } from '../../client/mesh';
import type { ApiTransport, ConfigSource } from '../../resources/model/config-source';
import { createAuthorizer } from '../../rpc/credentials';
import type { Authorizer } from '../../rpc/credentials/authorizer';
import { atLeastOne } from '../../util/arrays';
import { type Clock, holdProcess, type Timer } from '../../util/clock';
import type { RemoteServices } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { ServiceCall } from './call';
import type { ServiceConnection } from './connection';
import { ClusterUpstream, TargetUpstream, type Upstream, type UpstreamOwner } from './upstream';

type Request = Parameters<RemoteServices['call']>[1];
type Done = Parameters<RemoteServices['call']>[2];

/** Waiting for a connection or for an answer. */
const MAX_CALLS = 4096;
/** A service's first calls also find its cluster and connect, which Envoy does ahead of them. */
const WARM_UP_MS = 1000;
const IDLE_MS = 10 * 60_000;

/** Equal references share a service, which lasts until it has been idle for a while. */
export class FilterServices implements RemoteServices {
  private readonly services = new Map<string, Service>();

  constructor(private readonly mesh: Mesh) {}

  call(source: ConfigSource, request: Request, done: Done): () => void {
    const { key } = source;
    let service = this.services.get(key);
    try {
      if (!service) {
        service = new Service(source, this.mesh, () => this.services.delete(key));
        this.services.set(key, service);
      }
    } catch (error) {
      done(new Error(messageOf(error)));
      return () => undefined;
    }
    return service.call(request, done);
  }

  close(): void {
    for (const service of this.services.values()) service.close();
  }
}

class Service implements UpstreamOwner {
  readonly clock: Clock;
  readonly dormant = new Set<ServiceConnection>();
  private readonly upstream: Upstream;
  private readonly authorizer: Authorizer | undefined;
  private readonly calls = new Set<ServiceCall>();
  private readonly waiting = new Set<ServiceCall>();
  /** Zero once it has answered. */
  private warmAt: number;
  /** Whether the last call that it was given failed. */
  private isFailing = false;
  private used = true;
  private due = false;
  private idleTimer: Timer | undefined;
  /** The request that is held back may have nothing else to keep the process alive. */
  private hold: Timer | undefined;

  constructor(
    source: ConfigSource,
    readonly mesh: Mesh,
    private readonly closed: () => void,
  ) {
    // Throws once the client is closed.
    void mesh.resources;
    const [ref] = atLeastOne((source.transport as ApiTransport).servers);
    const config = resolveService(ref, mesh.bootstrap, source.features ?? BOOTSTRAP_FEATURES);
    this.clock = mesh.env.clock;
    this.authorizer = createAuthorizer(config, mesh.env);
    this.upstream =
      'cluster' in ref
        ? new ClusterUpstream(ref.cluster, config.uri, this)
        : new TargetUpstream(config, this);
    this.warmAt = this.clock.now() + WARM_UP_MS;
    this.closeIfIdle();
  }

  call({ method, message, timeoutMs }: Request, done: Done): () => void {
    this.used = true;
    if (this.calls.size >= MAX_CALLS) {
      const problem = `it has not answered the last ${MAX_CALLS} calls`;
      done(this.noted(new XdsError('CIRCUIT_OPEN', problem)));
      return () => undefined;
    }
    const call: ServiceCall = new ServiceCall(method, message, answer => {
      this.forget(call);
      if (answer) done(this.noted(answer));
    });
    this.calls.add(call);
    this.hold ??= holdProcess();
    if (timeoutMs > 0) {
      const waitMs = Math.ceil(Math.max(timeoutMs, this.warmAt - this.clock.now()));
      // The question is written once this turn of the event loop ends, and its time counts from then.
      const start = setImmediate(() => {
        call.timer = this.clock.after(waitMs, () =>
          call.end(new Error(`no answer in ${waitMs} ms`)),
        );
      });
      call.timer = { cancel: () => clearImmediate(start) };
    }
    for (const connection of this.dormant) connection.connect();
    if (this.authorizer) void this.authorize(call, this.authorizer);
    else this.send(call);
    return () => call.end();
  }

  changed(): void {
    if (this.due) return;
    this.due = true;
    queueMicrotask(() => {
      this.due = false;
      for (const call of this.waiting) if (call.send(this.upstream)) this.waiting.delete(call);
    });
  }

  close(): void {
    this.closed();
    this.idleTimer?.cancel();
    for (const call of this.calls) call.end(new Error('the XdsClient is closed'));
    this.upstream.close();
  }

  /** An overflow is the callers' doing, and keeps its code, unless the service is failing too. */
  private noted(outcome: Uint8Array | Error): Uint8Array | Error {
    if (outcome instanceof XdsError && outcome.code === 'CIRCUIT_OPEN') {
      return this.isFailing ? new Error(outcome.message) : outcome;
    }
    this.isFailing = outcome instanceof Error;
    if (!this.isFailing) this.warmAt = 0;
    return outcome;
  }

  private async authorize(call: ServiceCall, authorizer: Authorizer): Promise<void> {
    try {
      call.authorization = await authorizer.authorize();
    } catch (error) {
      call.end(new Error(messageOf(error)));
    }
    this.send(call);
  }

  private send(call: ServiceCall): void {
    if (!call.send(this.upstream)) this.waiting.add(call);
  }

  private forget(call: ServiceCall): void {
    this.calls.delete(call);
    this.waiting.delete(call);
    if (this.calls.size > 0) return;
    this.hold?.cancel();
    this.hold = undefined;
  }

  private closeIfIdle(): void {
    if (!this.used && this.calls.size === 0) return this.close();
    this.used = false;
    this.idleTimer = this.clock.after(IDLE_MS, () => this.closeIfIdle());
  }
}
