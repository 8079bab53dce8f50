import { constants } from 'node:http2';
import type { Duplex } from 'node:stream';
import { GRPC_SERVER_ERRORS, type Lease, NO_TRAILERS, type Trailers } from '../../lb/lease';
import { CONNECTION_HEADERS, HeaderList } from '../../routing/http-headers';
import { matchesHeader } from '../../routing/match';
import type { TappedExchange } from '../../util/tap';
import type { HttpConnection } from '../http/connection';
import type { RequestController, ResponseHandler } from '../http/sender';
import type { ForwardedRequest } from './request';

/** One try on one endpoint. It ends its lease once, and its owner hears nothing after that. */
export class Attempt implements ResponseHandler {
  /** Set only while somebody taps it. */
  tap: TappedExchange | undefined = undefined;
  private controller: RequestController | undefined = undefined;
  private withdraw: (() => void) | undefined = undefined;
  private over = false;
  private status: number | undefined = undefined;
  /** For a tap or an observed lease, the headers are kept as the endpoint sent them, before any edits. */
  private headers: HeaderList | undefined = undefined;

  constructor(
    readonly lease: Lease<HttpConnection>,
    private readonly owner: ForwardedRequest,
  ) {
    if (lease.observed) lease.start();
  }

  /** Whether any of the request may have left. */
  get sent(): boolean {
    return this.controller !== undefined;
  }

  get unflushedBytes(): number {
    return this.controller?.unflushedBytes ?? Infinity;
  }

  pause(): void {
    this.controller?.pause();
  }

  resume(): void {
    this.controller?.resume();
  }

  /** Stops it wherever it is. Unless it is `blamed`, the endpoint is judged by what it has said. */
  abandon(blamed: boolean, reason?: Error): void {
    if (this.over) return;
    this.end(blamed);
    this.controller?.abort(reason ?? abandoned());
  }

  end(blamed: boolean, trailers?: HeaderList): void {
    if (this.over) return;
    this.over = true;
    this.withdraw?.();
    // A tap ignores this if it has heard of the response's end.
    const resetCode = blamed ? constants.NGHTTP2_INTERNAL_ERROR : constants.NGHTTP2_CANCEL;
    this.tap?.end(this.status === 101 ? {} : { resetCode });
    const { lease, headers } = this;
    if (!lease.observed) return lease.release();
    const status =
      this.asMatched() ?? GRPC_SERVER_ERRORS.get(Number(this.grpcStatus(trailers))) ?? this.status;
    if (blamed) lease.end(false, NO_TRAILERS, 'local_failure');
    else lease.end((status ?? 0) < 500, loadReportsIn(headers, trailers), status);
  }

  onRequestQueued(withdraw: () => void): void {
    this.withdraw = withdraw;
  }

  onRequestStart(controller: RequestController): void {
    this.withdraw = undefined;
    // undici cannot drop a request that waits for its connection until it has one.
    if (this.over) return controller.abort(abandoned());
    this.controller = controller;
    this.owner.sent(this);
  }

  onResponseStart(status: number, flat: string[], text: string, spellings?: string[]): void {
    // No request is sent with `expect`, so a 100 tells its caller nothing.
    if (this.over || status === 100) return;
    if (status < 200) return this.owner.informed(status, endToEnd(flat));
    this.note(status, flat);
    const headers = endToEnd(flat);
    headers.spellings = spellings;
    this.owner.responded(this, status, headers, text);
  }

  onRequestUpgrade(status: number, flat: string[], socket: Duplex): void {
    if (this.over) return void socket.destroy();
    this.note(status, flat);
    this.controller = undefined;
    this.owner.upgraded(this, status, new HeaderList(flat), socket);
  }

  onResponseData(chunk: Buffer): void {
    if (this.over) return;
    this.lease.watcher?.answered();
    this.tap?.data(chunk.length);
    this.owner.data(chunk);
  }

  onResponseEnd(flat: string[] | undefined): void {
    if (this.over) return;
    const trailers = flat && endToEnd(flat);
    if (this.tap) {
      const code = this.grpcStatus(trailers);
      const grpcStatus = /^\d{1,9}$/.test(code) ? Number(code) : undefined;
      this.tap.end({ grpcStatus, trailers: trailers && (() => trailers.pairs()) });
    }
    this.end(false, trailers);
    this.owner.completed(trailers);
  }

  onResponseError(error: Error): void {
    if (!this.over) this.owner.lost(this, error);
  }

  private note(status: number, flat: string[]): void {
    this.status = status;
    if (!this.lease.observed && !this.tap) return;
    const headers = (this.headers = new HeaderList(flat.slice()));
    this.tap?.response(status, () => headers.pairs());
  }

  /** The status that a response counts as, where the cluster says which responses are errors. */
  private asMatched(): number | undefined {
    const { status, headers } = this;
    const errors = this.lease.cluster.http?.errors;
    if (!errors || !status || !headers) return undefined;
    const header = (name: string) => (name === ':status' ? `${status}` : headers.get(name));
    const isError = errors.some(all => all.every(each => matchesHeader(each, { header })));
    return isError ? Math.max(status, 500) : 200;
  }

  private grpcStatus(trailers: HeaderList | undefined): string {
    return trailers?.get('grpc-status') ?? this.headers?.get('grpc-status') ?? '';
  }
}

/** Takes over `flat`, and leaves out the headers that belong to the endpoint's connection. */
function endToEnd(flat: string[]): HeaderList {
  let named: string | undefined;
  let kept = 0;
  for (let i = 0; i < flat.length; i += 2) {
    const name = flat[i] as string;
    const value = flat[i + 1] as string;
    if (!(CONNECTION_HEADERS as readonly string[]).includes(name)) {
      flat[kept++] = name;
      flat[kept++] = value;
    } else if (name === 'connection' && value !== 'keep-alive') {
      named = `${named ?? ''},${value}`;
    }
  }
  // Setting the length costs more, and frees the room that added headers would use.
  while (flat.length > kept) flat.pop();
  const headers = new HeaderList(flat);
  if (named !== undefined) {
    const names = new Set(named.toLowerCase().match(/[^\s,]+/g));
    headers.removeWhere(name => names.has(name));
  }
  return headers;
}

function abandoned(): Error {
  return new Error('the attempt was abandoned');
}

/** An HTTP endpoint may report its load in its headers, since few can send trailers. */
function loadReportsIn(headers?: HeaderList, trailers?: HeaderList): Trailers {
  return {
    get(name) {
      const source = trailers?.get(name) === undefined ? headers : trailers;
      const values = source?.all(name) ?? [];
      return name.endsWith('-bin') ? values.map(value => Buffer.from(value, 'base64')) : values;
    },
  };
}
