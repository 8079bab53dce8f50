import { createHmac, randomBytes } from 'node:crypto';

let salt: Buffer | undefined;

/** A key or a token. Printing or serializing it shows only its fingerprint. */
export class Secret {
  readonly #text: string;
  /** Equal for equal secrets in one process, and of no use for guessing one. */
  readonly fingerprint: string;

  constructor(text: string) {
    this.#text = text;
    salt ??= randomBytes(32);
    this.fingerprint = createHmac('sha256', salt).update(text).digest('base64url');
  }

  reveal(): string {
    return this.#text;
  }
}
