// How a response travels back, from an endpoint through the router to a dispatcher or a gateway.
import type { Duplex } from 'node:stream';
import type { XdsError } from '../util/errors';
import type { HeaderList } from './http-headers';

/** Exactly one of `upgrade`, `end` and `fail` comes last, unless the flow is aborted first. */
export interface ResponseSink {
  /** A 1xx response, such as early hints. Any number may come before `start`. */
  inform?(status: number, headers: HeaderList): void;
  start(status: number, headers: HeaderList, statusText?: string): void;
  data(chunk: Buffer): void;
  end(trailers: HeaderList | undefined): void;
  /** In place of `start`. The sink owns the socket from here on. */
  upgrade(status: number, headers: HeaderList, socket: Duplex): void;
  /** May come before or after `start`. */
  fail(failure: Failure): void;
}

/**
 * The mesh has no response to give. A dispatcher rejects with `error`; a gateway answers `status`.
 */
export interface Failure {
  readonly error: XdsError;
  /** What Envoy would answer. */
  readonly status: number;
  /** For a gRPC call. Unset is the usual reading of `status`. */
  readonly grpcStatus?: number | undefined;
  /** The body of Envoy's answer, where an endpoint's silence or loss has more to it than `error.code` says. */
  readonly text?: string | undefined;
  /** For a gateway's answer: the route's response edits, and those of filters. */
  readonly headers?: HeaderList;
}

/** A request in flight. Each method may be called at any stage, and any number of times. */
export interface Flow {
  pause(): void;
  resume(): void;
  /** Frees all that is held for the request. The sink hears nothing more. */
  abort(reason: Error): void;
}
