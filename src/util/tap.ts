/** Gives names and values in order, and is called only if a tap wants them. A name may repeat. */
export type TapHeaders = () => Iterable<readonly [name: string, value: string | Uint8Array]>;

export interface TapOutcome {
  readonly grpcStatus?: number | undefined;
  /** The HTTP/2 error code, if the exchange was cut short. */
  readonly resetCode?: number | undefined;
  readonly trailers?: TapHeaders | undefined;
}

/** One request that is being tapped. It must be ended, and then ignores whatever it is told. */
export interface TappedExchange {
  response(status: number, headers: TapHeaders): void;
  /** This many more bytes of the response's body have passed. */
  data(bytes: number): void;
  end(outcome: TapOutcome): void;
}

/** An attempt at a request, as it is sent. */
export interface SentAttempt {
  readonly endpoint: { readonly address: string };
  /** Whatever stands for the route that it took. */
  readonly route: object | undefined;
  readonly method: string;
  readonly scheme: string;
  readonly authority: string;
  readonly path: string;
  readonly headers: TapHeaders;
}

/** Watches the requests that a client sends. */
export interface AttemptTap {
  /** While this is false, it is told nothing. */
  readonly active: boolean;
  /** Returns undefined if the attempt is of no interest. */
  begin(attempt: SentAttempt): TappedExchange | undefined;
}
