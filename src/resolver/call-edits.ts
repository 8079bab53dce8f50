// A route's header edits and rewrites, on gRPC calls. The request's are made as each stream opens,
// since only then has it the headers that call credentials and grpc-js itself add.
import { Metadata, status } from '@grpc/grpc-js';
import type { OutgoingHttpHeaders } from 'node:http2';
import { AttemptFilters } from '../filters/runner';
import type { Lease } from '../lb/lease';
import type { EditableHeaders } from '../routing/header-edits';
import { Http2Headers, pairsOf } from '../routing/http-headers';
import { pseudoHeader } from '../routing/request';
import { type EditableRequest, editRequest } from '../routing/rewrite';
import type { RoutePlan } from '../routing/route-plan';
import {
  isTrailersOnly,
  type OpenStream,
  refusedCall,
  type StreamListener,
  type Transport,
} from '../rpc/grpc-internals';
import { hideInnerNames } from '../upstream/forward/envoy-headers';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import type { RoutedCall } from './call';
import type { GrpcConnection } from './connection';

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

/** `picked` is the attempt's metadata, to which grpc-js has yet to add the call credentials. */
export function editRequests(
  open: OpenStream,
  call: RoutedCall,
  picked: Metadata,
  transport: Transport | undefined,
): OpenStream {
  const { plan, replaced, conditional } = call;
  const isReplaced = (name: string): boolean => replaced?.some(matches => matches(name)) === true;
  // These are put back below. grpc-js would fail a call with two values of `authorization`.
  if (isReplaced('authorization')) picked.remove('authorization');
  conditional?.forEach(({ action }, name) => action === 'add_if_absent' && picked.remove(name));
  return (metadata, host, _, listener, id) => {
    const request = new AttemptRequest(metadata, host, call.path, transport?.userAgent);
    const { headers } = request;
    headers.set('content-type', GRPC);
    if (transport) headers.set('user-agent', transport.userAgent);
    if (replaced) {
      headers.removeWhere(isReplaced);
      for (const [name, value] of call.headers.pairs())
        if (isReplaced(name)) headers.add(name, value);
    }
    conditional?.forEach(({ action, value }, name) => {
      const isAbsent = headers.get(name) === undefined;
      if (isAbsent === (action === 'add_if_absent')) headers.set(name, value);
    });
    const error = plan?.changesRequest ? editRequest(request, plan) : undefined;
    if (error) {
      call.lease?.abandon();
      return refusedCall(listener, status.INTERNAL, error.message);
    }
    call.sentRequest = request;
    return open(request.metadata, request.authority, request.path, listener, id);
  };
}

/** Runs the cluster's own filters on one attempt. `open` must be given an edited request. */
export function filterAttempt(
  open: OpenStream,
  lease: Lease<GrpcConnection>,
  plan: RoutePlan | undefined,
  env: Environment,
): OpenStream {
  return (metadata, host, path, listener, id) => {
    const filters = new AttemptFilters(lease.cluster, plan, env);
    const request = new AttemptRequest(metadata, host, path);
    try {
      filters.onRequest(request);
    } catch (error) {
      lease.abandon();
      return refusedCall(listener, status.UNAVAILABLE, messageOf(error));
    }
    let isAnswered = false;
    /** Gives why the response must not be passed on, if a filter has failed. */
    const respond = (headers: Metadata): string | undefined => {
      isAnswered = true;
      try {
        return void filters.onResponse(200, new MetadataHeaders(headers));
      } catch (error) {
        return messageOf(error);
      }
    };
    const relay: StreamListener = {
      onReceiveMetadata(headers) {
        const problem = respond(headers);
        if (problem) stream.cancelWithStatus(status.UNAVAILABLE, problem);
        else listener.onReceiveMetadata(headers);
      },
      onReceiveMessage: message => listener.onReceiveMessage(message),
      onReceiveStatus(result) {
        const details = !isAnswered && isTrailersOnly(result) && respond(result.metadata);
        const failure = details && { code: status.UNAVAILABLE, details, metadata: new Metadata() };
        listener.onReceiveStatus(failure || result);
      },
    };
    const stream = open(request.metadata, host, path, relay, id);
    return stream;
  };
}

/** Whether grpc-js's `Metadata` takes a header. */
export const metadataHolds = (name: string, value: string): boolean =>
  /^[\da-z_.-]+$/.test(name) && /^[ -~]*$/.test(value);

/**
 * Reads and edits metadata as the headers that carry it, so a binary value is its base64. What
 * metadata cannot hold is left out, as grpc-js leaves it out of a response.
 */
export class MetadataHeaders implements EditableHeaders {
  constructor(private readonly metadata: Metadata) {}

  get(name: string): string | undefined {
    const values = this.all(name);
    return values.length > 0 ? values.join() : undefined;
  }

  all(name: string): string[] {
    return this.metadata
      .get(name)
      .map(value => (typeof value === 'string' ? value : value.toString('base64')));
  }

  add(name: string, value: string): void {
    if (!metadataHolds(name, value)) return;
    this.metadata.add(name, name.endsWith('-bin') ? Buffer.from(value, 'base64') : value);
  }

  set(name: string, value: string): void {
    this.remove(name);
    this.add(name, value);
  }

  remove(name: string): void {
    this.metadata.remove(name);
  }

  removeWhere(isUnwanted: (name: string) => boolean): void {
    for (const name in this.metadata.getMap()) if (isUnwanted(name)) this.metadata.remove(name);
  }

  pairs(): [string, string][] {
    return pairsOf(Object.keys(this.metadata.getMap()), this);
  }
}

/** Wraps the streams to a server outside Istio's mesh. */
export function leavingMesh(open: OpenStream): OpenStream {
  return (metadata, ...rest) => {
    hideInnerNames(metadata instanceof AttemptRequest ? metadata.headers : metadata);
    return open(metadata, ...rest);
  };
}
