// Calls from filters to the gRPC and HTTP services that they name.
import {
  type FilterServices,
  type GrpcServiceRequest,
  type HttpServiceRequest,
  type HttpServiceResponse,
  isProvoked,
} from '../../filters/services';
import { BOOTSTRAP_FEATURES } from '../../resources/bootstrap-features';
import type {
  ApiTransport,
  ConfigSource,
  ServerFeatures,
  ServerRef,
} from '../../resources/model/config-source';
import type { ServerConfig } from '../../rpc/server-config';
import { type Clock, holdProcess, type Timer } from '../../util/clock';
import { atLeastOne } from '../../util/collections';
import { messageOf, XdsError } from '../../util/errors';
import { ServiceCluster, type ServiceContext } from './cluster';
import { GrpcServiceClient } from './grpc';

/** A service may have this many calls that wait for a connection or for an answer. */
const MAX_CALLS = 4096;
/** A service's first calls also find its cluster and connect, which Envoy does ahead of them. */
const WARM_UP_MS = 1000;
const IDLE_MS = 10 * 60_000;

type Done<Answer> = (answer: Answer | Error) => void;

/** Speaks one protocol to one service. */
interface ServiceClient<Request, Answer> {
  /** Returns what frees all that the call holds, which is called once however the call ends. */
  call(request: Request, done: Done<Answer>): () => void;
  close(): void;
}

/** Equal references share a service, which lasts until it has been idle for a while. */
export class ServicePool implements FilterServices {
  private readonly grpcServices = new Map<string, Service<GrpcServiceRequest, Uint8Array>>();
  private readonly httpServices = new Map<
    string,
    Service<HttpServiceRequest, HttpServiceResponse>
  >();

  /** `resolve` throws an Error that says why a service cannot be called. */
  constructor(
    private readonly context: ServiceContext,
    private readonly resolve: (ref: ServerRef, features: ServerFeatures) => ServerConfig,
  ) {}

  grpc(source: ConfigSource, request: GrpcServiceRequest, done: Done<Uint8Array>): () => void {
    return this.callService(this.grpcServices, source.key, request, done, () => {
      const [ref] = atLeastOne((source.transport as ApiTransport).servers);
      const config = this.resolve(ref, source.features ?? BOOTSTRAP_FEATURES);
      return new GrpcServiceClient(
        config,
        'cluster' in ref ? ref.cluster : undefined,
        this.context,
      );
    });
  }

  http(cluster: string, request: HttpServiceRequest, done: Done<HttpServiceResponse>): () => void {
    return this.callService(this.httpServices, cluster, request, done, () => {
      // This loads undici, which a client that only speaks gRPC never needs.
      const { HttpServiceClient } = require('./http') as typeof import('./http');
      return new HttpServiceClient(new ServiceCluster(cluster, this.context), this.context);
    });
  }

  close(): void {
    for (const service of this.grpcServices.values()) service.close();
    for (const service of this.httpServices.values()) service.close();
  }

  private callService<Request extends { readonly timeoutMs: number }, Answer>(
    services: Map<string, Service<Request, Answer>>,
    key: string,
    request: Request,
    done: Done<Answer>,
    newClient: () => ServiceClient<Request, Answer>,
  ): () => void {
    let service = services.get(key);
    try {
      // Reading it throws once the client is closed.
      void this.context.resources;
      service ??= new Service(newClient(), this.context.env.clock, () => services.delete(key));
    } catch (error) {
      done(new Error(messageOf(error)));
      return () => undefined;
    }
    services.set(key, service);
    return service.call(request, done);
  }
}

/** Bounds a service's calls, ends each of them once, and closes the service when it is idle. */
class Service<Request extends { readonly timeoutMs: number }, Answer> {
  /** Each call is known by the function that ends it. */
  private readonly calls = new Set<Done<Answer>>();
  /** It is zero once the service has answered. */
  private warmAt: number;
  /** Whether the last call that it was given failed. */
  private isFailing = false;
  private used = true;
  private idleTimer: Timer | undefined;
  /** The request that is held back may have nothing else to keep the process alive. */
  private hold: Timer | undefined;

  constructor(
    private readonly client: ServiceClient<Request, Answer>,
    private readonly clock: Clock,
    private readonly onClose: () => void,
  ) {
    this.warmAt = clock.now() + WARM_UP_MS;
    this.closeIfIdle();
  }

  call(request: Request, done: Done<Answer>): () => void {
    const { calls } = this;
    this.used = true;
    if (calls.size >= MAX_CALLS) {
      const problem = `it has not answered the last ${MAX_CALLS} calls`;
      done(this.noted(new XdsError('CIRCUIT_OPEN', problem)));
      return () => undefined;
    }
    let free: (() => void) | undefined = undefined;
    const end = (answer?: Answer | Error): void => {
      if (!calls.delete(end)) return;
      free?.();
      if (calls.size === 0) this.hold?.cancel();
      if (answer) done(this.noted(answer));
    };
    if (calls.add(end).size === 1) this.hold = holdProcess();
    const timeoutMs =
      request.timeoutMs && Math.ceil(Math.max(request.timeoutMs, this.warmAt - this.clock.now()));
    free = this.client.call({ ...request, timeoutMs }, end);
    if (!calls.has(end)) free();
    return () => end();
  }

  close(): void {
    this.onClose();
    this.idleTimer?.cancel();
    for (const end of this.calls) end(new Error('the XdsClient is closed'));
    this.client.close();
  }

  /** An overflow is the callers' doing, and keeps its code, unless the service is failing too. */
  private noted(outcome: Answer | Error): Answer | Error {
    if (outcome instanceof XdsError && outcome.code === 'CIRCUIT_OPEN') {
      return this.isFailing ? new Error(outcome.message) : outcome;
    }
    if (outcome instanceof Error && isProvoked(outcome)) return outcome;
    this.isFailing = outcome instanceof Error;
    if (!this.isFailing) this.warmAt = 0;
    return outcome;
  }

  private closeIfIdle(): void {
    if (!this.used && this.calls.size === 0) return this.close();
    this.used = false;
    this.idleTimer = this.clock.after(IDLE_MS, () => this.closeIfIdle());
  }
}
