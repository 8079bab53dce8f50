// A route's header edits and rewrites, on gRPC calls. The request's are made as each stream opens,
// since only then has it the headers that call credentials and grpc-js itself add.
import { type Metadata, status } from '@grpc/grpc-js';
import type { OutgoingHttpHeaders } from 'node:http2';
import { Http2Headers } from '../routing/http2-headers';
import { pseudoHeader } from '../routing/request';
import { type EditableRequest, editRequest } from '../routing/rewrite';
import { type OpenStream, refusedCall, type Transport } from '../rpc/grpc-internals';
import type { RoutedCall } from './call';

const GRPC = 'application/grpc';

/** The request of one attempt. It is also the metadata that grpc-js's transport is given. */
export class AttemptRequest implements EditableRequest {
  readonly headers: Http2Headers;
  readonly search = '';
  readonly isGrpc = true;
  readonly isCall = true;

  constructor(
    metadata: Pick<Metadata, 'toHttp2Headers'>,
    public authority: string,
    public path: string,
    /** The transport's own, if that is known. */
    private readonly userAgent?: string,
  ) {
    const fields = Object.create(null) as OutgoingHttpHeaders;
    this.headers = new Http2Headers(Object.assign(fields, metadata.toHttp2Headers()));
  }

  setTarget(target: string): void {
    this.path = target;
  }

  header(name: string): string | undefined {
    return pseudoHeader(name, this) ?? this.headers.get(name);
  }

  queryParameter(): undefined {
    return undefined;
  }

  firstHeader(name: string): string | undefined {
    return pseudoHeader(name, this) ?? this.headers.all(name)[0];
  }

  /** The transport overwrites two of the headers that it is given, which would undo an edit. */
  toHttp2Headers(): OutgoingHttpHeaders {
    const fields = Object.assign({}, this.headers.fields);
    if (fields['content-type'] !== GRPC) pin(fields, 'content-type');
    if (!this.userAgent || fields['user-agent'] !== this.userAgent) pin(fields, 'user-agent');
    return fields;
  }

  get metadata(): Metadata {
    return this as unknown as Metadata;
  }
}

/** Makes writes to a header do nothing. It is slow, and so is every later use of `fields`. */
function pin(fields: OutgoingHttpHeaders, name: string): void {
  const value = fields[name];
  const enumerable = value !== undefined;
  Object.defineProperty(fields, name, { enumerable, get: () => value, set: () => undefined });
}

export function editRequests(
  open: OpenStream,
  call: RoutedCall,
  transport: Transport | undefined,
): OpenStream {
  const { plan, replaced } = call;
  return (metadata, host, _, listener, id) => {
    const request = new AttemptRequest(metadata, host, call.path, transport?.userAgent);
    const { headers } = request;
    headers.set('content-type', GRPC);
    if (transport) headers.set('user-agent', transport.userAgent);
    if (replaced) {
      const isReplaced = (name: string): boolean => replaced.some(matches => matches(name));
      headers.removeWhere(isReplaced);
      for (const [name, value] of call.headers.pairs())
        if (isReplaced(name)) headers.add(name, value);
    }
    const error = plan?.changesRequest ? editRequest(request, plan) : undefined;
    if (error) {
      call.lease?.abandon();
      return refusedCall(listener, status.INTERNAL, error.message);
    }
    call.sentRequest = request;
    return open(request.metadata, request.authority, request.path, listener, id);
  };
}
