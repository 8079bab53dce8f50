import { HttpRequest, type RequestBody } from '../../routing/http-request';
import type { Flow, ResponseSink } from '../../routing/http-response';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import type { Upstreams } from '../http';
import { sizeOf } from './body';
import type { Forwarding } from './forwarding';
import { type Copies, Transfer } from './transfer';

/** What the mirrors in flight may hold between them. Past it, requests are not mirrored. */
const MAX_HELD_BYTES = 32 * 1024 * 1024;
/** Counted for each besides its body, which bounds their number too. */
const OVERHEAD_BYTES = 32 * 1024;

const HELD = new WeakMap<Upstreams, { bytes: number }>();

const ignore = (): void => undefined;

/**
 * The copies of one request. They go once its body is whole, and nobody waits for their answers.
 */
export class Mirrors implements Copies {
  private readonly flows: Pick<Flow, 'abort'>[] = [];

  constructor(
    private readonly original: Forwarding,
    private readonly upstreams: Upstreams,
    private readonly env: Environment,
  ) {}

  send(body: RequestBody, timeoutMs: number): void {
    const { original, upstreams } = this;
    const held = HELD.get(upstreams) ?? { bytes: 0 };
    HELD.set(upstreams, held);
    const bytes = sizeOf(body) + OVERHEAD_BYTES;
    for (const { cluster, request } of original.mirrors) {
      if (held.bytes + bytes > MAX_HELD_BYTES) return;
      held.bytes += bytes;
      const release = (): void => {
        if (upstreams.background.delete(flow)) held.bytes -= bytes;
      };
      const { method, authority, path, search, headers } = request;
      const copy = new HttpRequest(method, authority, path + search, headers, body);
      // Envoy marks a copy as its own request. Its control headers are still not obeyed.
      headers.set('x-envoy-internal', 'true');
      copy.internal = false;
      const forwarding: Forwarding = {
        request: copy,
        cluster,
        table: original.table,
        settings: { timeoutMs },
        bufferLimitBytes: 0,
        mirrors: [],
        hash: undefined,
        affinity: undefined,
        answered: ignore,
        reroute: done => void done(new XdsError('RESOURCE_REMOVED', 'the mirror is gone')),
        explain: error => error,
      };
      const sink: ResponseSink = {
        start: ignore,
        data: ignore,
        upgrade: (_status, _headers, socket) => void socket.destroy(),
        end: release,
        fail: release,
      };
      const transfer = new Transfer(forwarding, upstreams, this.env, sink, undefined);
      const flow = {
        abort(reason: Error): void {
          transfer.abort(reason);
          release();
        },
      };
      this.flows.push(flow);
      upstreams.background.add(flow);
      transfer.start();
    }
  }

  abort(reason: Error): void {
    for (const flow of this.flows) flow.abort(reason);
  }
}
