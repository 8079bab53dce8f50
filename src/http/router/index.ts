import type { Mesh } from '../../client/mesh';
import { ownPeer } from '../../inbound/own-requests';
import type { HttpRequest } from '../../routing/http-request';
import type { Flow, ResponseSink } from '../../routing/http-response';
import { Upstreams } from '../../upstream/http';
import type { Clock } from '../../util/clock';
import type { Log } from '../../util/log';
import { HttpTargets } from '../targets';
import { RoutedRequest, type RouterContext } from './routed-request';

const MAX_RETRY_BODY_BYTES = 1024 * 1024;

interface RouterOptions {
  listener?: string;
  maxHosts?: number;
  maxRetryBodyBytes?: number;
}

/** Routes HTTP requests as Envoy does, for a dispatcher or a gateway. */
export class HttpRouter {
  readonly targets: HttpTargets;
  private readonly context: RouterContext;

  /** With `answersFailures`, a request that fails before its response gets a sidecar's answer. */
  constructor(
    mesh: Mesh,
    options: RouterOptions,
    role: RouterContext['role'] = 'dispatcher',
    readonly answersFailures = false,
  ) {
    const { podAddress } = mesh.env;
    this.targets = new HttpTargets(mesh, options);
    mesh.provider.expectHttp?.();
    this.context = {
      role,
      routers: new WeakMap(),
      env: mesh.env,
      targets: this.targets,
      upstreams: new Upstreams(mesh),
      maxBodyBytes: options.maxRetryBodyBytes ?? MAX_RETRY_BODY_BYTES,
      id: String(mesh.env.random()),
      self: podAddress && role === 'dispatcher' ? ownPeer(podAddress) : undefined,
      answersFailures,
    };
  }

  get log(): Log {
    return this.context.env.log;
  }

  get clock(): Clock {
    return this.context.env.clock;
  }

  /**
   * Never throws. The sink may be called before it returns. Redirects, direct responses and
   * filters' refusals arrive as ordinary responses.
   */
  send(request: HttpRequest, sink: ResponseSink): Flow {
    const routed = new RoutedRequest(this.context, request, sink);
    routed.begin();
    return routed;
  }

  close(): Promise<void> {
    this.targets.close();
    return this.context.upstreams.close();
  }

  destroy(error: Error): Promise<void> {
    const destroyed = this.context.upstreams.destroy(error);
    this.targets.close();
    return destroyed;
  }
}
