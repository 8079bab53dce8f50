import type { Duplex } from 'node:stream';
import type { Lease, Trailers } from '../../lb/lease';
import { HeaderList } from '../../routing/http-headers';
import type { Controller, HttpConnection, ResponseHandler } from '../http';
import { endToEnd } from './response-headers';
import type { TappedAttempt } from './tapped';

export interface AttemptListener {
  sent(attempt: Attempt): void;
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
export class Attempt implements ResponseHandler {
  /** Set only while somebody taps it. */
  tap: TappedAttempt | undefined = undefined;
  private controller: Controller | undefined = undefined;
  private withdraw: (() => void) | undefined = undefined;
  private over = false;
  private status: number | undefined = undefined;
  /** As the endpoint sent them, before any route's edits. Kept only if the lease is observed. */
  private headers: HeaderList | undefined = undefined;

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

  end(blamed: boolean, trailers?: HeaderList): void {
    if (this.over) return;
    this.over = true;
    this.withdraw?.();
    this.tap?.ended(blamed);
    const { lease, headers } = this;
    if (!lease.observed) return lease.release();
    const grpcStatus = trailers?.get('grpc-status') ?? headers?.get('grpc-status');
    const status = (grpcStatus !== undefined && GRPC_FAULTS.get(grpcStatus)) || this.status;
    if (blamed) lease.end(false, NO_TRAILERS, 'local_failure');
    else lease.end((status ?? 0) < 500, loadReportsIn(headers, trailers), status);
  }

  onRequestQueued(withdraw: () => void): void {
    this.withdraw = withdraw;
  }

  onRequestStart(controller: Controller): void {
    this.withdraw = undefined;
    // undici cannot drop a request that waits for its connection until it has one.
    if (this.over) return controller.abort(abandoned());
    this.controller = controller;
    this.listener.sent(this);
  }

  onResponseStart(status: number, flat: string[], text: string): void {
    // No request is sent with `expect`, so a 100 tells its caller nothing.
    if (this.over || status === 100) return;
    if (status < 200) return this.listener.informed(status, endToEnd(flat));
    this.note(status, flat);
    this.listener.responded(this, status, endToEnd(flat), text);
  }

  onRequestUpgrade(status: number, flat: string[], socket: Duplex): void {
    if (this.over) return void socket.destroy();
    this.note(status, flat);
    this.controller = undefined;
    this.listener.upgraded(this, status, new HeaderList(flat), socket);
  }

  onResponseData(chunk: Buffer): void {
    if (this.over) return;
    this.lease.watcher?.answered();
    this.tap?.data(chunk.length);
    this.listener.data(chunk);
  }

  onResponseEnd(flat: string[] | undefined): void {
    if (this.over) return;
    const trailers = flat && endToEnd(flat);
    this.tap?.completed(trailers);
    this.end(false, trailers);
    this.listener.completed(trailers);
  }

  onResponseError(error: Error): void {
    if (!this.over) this.listener.lost(this, error);
  }

  private note(status: number, flat: string[]): void {
    this.status = status;
    this.tap?.responded(status, flat);
    if (this.lease.observed) this.headers = new HeaderList(flat.slice());
  }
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
