import { AttemptFilters } from '../../filters/runner';
import {
  type HttpServiceRequest,
  type HttpServiceResponse,
  UnreadableResponse,
} from '../../filters/services';
import { CONNECTION_HEADERS } from '../../routing/http-headers';
import { HttpRequest } from '../../routing/http-request';
import type { ResponseSink } from '../../routing/http-response';
import type { UpstreamContext } from '../cluster';
import { forward, unrouted } from '../forward';
import { Upstreams } from '../http';
import type { ServiceCluster } from './cluster';

/** A filter may pass on its caller's headers, and these describe the caller's own message. */
const OWN_HEADERS = new Set([...CONNECTION_HEADERS, 'host', 'content-length']);
const CALL_ENDED = new Error('the call has ended');

/** Sends a filter's requests to one cluster, as any other request is forwarded. */
export class HttpServiceClient {
  private readonly upstreams: Upstreams;

  constructor(
    private readonly cluster: ServiceCluster,
    private readonly context: UpstreamContext,
  ) {
    this.upstreams = new Upstreams(context);
  }

  call(call: HttpServiceRequest, done: (answer: HttpServiceResponse | Error) => void): () => void {
    const { method, authority, path, body, timeoutMs, maxResponseBytes } = call;
    const headers = call.headers.copy();
    headers.removeWhere(name => OWN_HEADERS.has(name));
    const request = new HttpRequest(method, authority, path, headers, body);
    const chunks: Buffer[] = [];
    let bytes = 0;
    let head = { status: 0, headers };
    const answer = (): void =>
      done({ ...head, body: Buffer.concat(chunks, Math.min(bytes, maxResponseBytes)) });
    const sink: ResponseSink = {
      start: (status, headers) => (head = { status, headers }),
      data(chunk) {
        chunks.push(chunk);
        if ((bytes += chunk.length) <= maxResponseBytes) return;
        if (call.truncates) answer();
        else done(new Error(`its response is over the limit of ${maxResponseBytes} bytes`));
      },
      end: answer,
      // No upgrade is asked for, so a 101 is a failure before it gets here.
      upgrade: (_status, _headers, socket) => void socket.destroy(),
      fail({ error, status }) {
        if (call.truncates && head.status > 200) answer();
        else done(status === 502 ? new UnreadableResponse(error.message) : error);
      },
    };
    // A plain request has no `x-envoy-*` header added or obeyed.
    const forwarding = unrouted(request, this.cluster, { plain: true, timeoutMs });
    const { env } = this.context;
    forwarding.clusterFilters = cluster =>
      cluster.filters && new AttemptFilters(cluster, undefined, env);
    const flow = forward(forwarding, this.upstreams, env, sink);
    return () => flow.abort(CALL_ENDED);
  }

  close(): void {
    void this.upstreams.destroy(CALL_ENDED);
    this.cluster.close();
  }
}
