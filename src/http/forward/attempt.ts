import type { Duplex } from 'node:stream';
import type { Dispatcher } from 'undici';
import type { Lease, Trailers } from '../../lb/lease';
import type { HeaderList } from '../headers';
import type { HttpConnection } from '../upstream';
import { listHeaders, listTrailers, type ParsedHeaders } from './response-headers';

type Controller = Dispatcher.DispatchController;

export interface AttemptListener {
  sent(): void;
  informed(status: number, headers: HeaderList): void;
  responded(attempt: Attempt, status: number, headers: HeaderList, text: string | undefined): void;
  upgraded(attempt: Attempt, status: number, headers: HeaderList, socket: Duplex): void;
  data(chunk: Buffer): void;
  completed(trailers: HeaderList | undefined): void;
  lost(attempt: Attempt, error: Error): void;
}

/** The HTTP statuses of the gRPC ones that count against an endpoint. */
const GRPC_FAULTS = new Map([
  ['2', 500],
  ['4', 504],
  ['12', 501],
  ['13', 500],
  ['14', 503],
  ['15', 500],
]);

const NO_TRAILERS: Trailers = { get: () => [] };

/** One try on one endpoint. It ends its lease once, and its listener hears nothing after that. */
export class Attempt implements Dispatcher.DispatchHandler {
  private controller: Controller | undefined = undefined;
  private over = false;
  private status: number | undefined = undefined;
  private headers: ParsedHeaders | undefined = undefined;

  constructor(
    readonly lease: Lease<HttpConnection>,
    private readonly listener: AttemptListener,
  ) {
    if (lease.observed) lease.start();
  }

  /** Whether any of the request may have left. */
  get sent(): boolean {
    return this.controller !== undefined;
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

  end(blamed: boolean, trailers?: ParsedHeaders): void {
    if (this.over) return;
    this.over = true;
    const { lease, headers } = this;
    if (!lease.observed) return lease.release();
    const grpcStatus = trailers?.['grpc-status'] ?? headers?.['grpc-status'];
    const status = (typeof grpcStatus === 'string' && GRPC_FAULTS.get(grpcStatus)) || this.status;
    if (blamed) lease.end(false, NO_TRAILERS, 'local_failure');
    else lease.end((status ?? 0) < 500, loadReportsIn(headers, trailers), status);
  }

  onRequestStart(controller: Controller): void {
    // undici cannot drop a request that waits for its connection until it has one.
    if (this.over) return controller.abort(abandoned());
    this.controller = controller;
    this.listener.sent();
  }

  onResponseStart(_: Controller, status: number, headers: ParsedHeaders, text?: string): void {
    if (this.over) return;
    if (status < 200) return this.listener.informed(status, listHeaders(headers));
    this.status = status;
    this.headers = headers;
    this.listener.responded(this, status, listHeaders(headers), text);
  }

  onRequestUpgrade(_: Controller, status: number, headers: ParsedHeaders, socket: Duplex): void {
    if (this.over) return void socket.destroy();
    this.status = status;
    this.headers = headers;
    this.controller = undefined;
    this.listener.upgraded(this, status, listHeaders(headers, true), socket);
  }

  onResponseData(_: Controller, chunk: Buffer): void {
    if (!this.over) this.listener.data(chunk);
  }

  onResponseEnd(_: Controller, trailers: ParsedHeaders): void {
    if (this.over) return;
    this.end(false, trailers);
    this.listener.completed(listTrailers(trailers));
  }

  onResponseError(_: Controller | undefined, error: Error): void {
    if (!this.over) this.listener.lost(this, error);
  }
}

function abandoned(): Error {
  return new Error('the attempt was abandoned');
}

/** An HTTP endpoint may report its load in its headers, since few can send trailers. */
function loadReportsIn(headers?: ParsedHeaders, trailers?: ParsedHeaders): Trailers {
  return {
    get(name) {
      const values = [trailers?.[name] ?? headers?.[name] ?? []].flat();
      return name.endsWith('-bin') ? values.map(value => Buffer.from(value, 'base64')) : values;
    },
  };
}
