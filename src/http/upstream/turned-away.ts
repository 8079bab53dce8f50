/** A request crossed a GOAWAY, so the server has not processed it (RFC 9113, 8.7). */
export class TurnedAway extends Error {
  constructor(cause: Error) {
    super(cause.message, { cause });
  }
}
