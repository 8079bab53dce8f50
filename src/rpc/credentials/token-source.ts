import type { status } from '@grpc/grpc-js';

export type Header = readonly [name: string, value: string];

export interface TokenSource {
  /** Throws, or rejects with, a TokenError. */
  headers(): readonly Header[] | Promise<readonly Header[]>;
}

/** Why a stream cannot be authorized, and the status that ends it. It never quotes a token. */
export class TokenError extends Error {
  constructor(
    readonly code: status,
    message: string,
  ) {
    super(message);
  }
}
