import { statSync } from 'node:fs';
import { dirname } from 'node:path';
import type { Pem } from '../../resources/model/tls';
import type { PemText } from '../../resources/tls/pem';
import { messageOf } from '../../util/errors';
import type { Log } from '../../util/log';
import { quote } from '../../util/text';
import { MIB, readTextFile } from '../../util/text-file';

const MAX_FILE_BYTES = 16 * MIB;
/** Some tools replace a file by deleting it and writing another. */
const REPLACEMENT_MS = 1000;

/** A file or inline text, and the setting that gave it. */
export type Input = Pem & { readonly field: string };

/** Who wants the files, for one connection. */
export interface Reader {
  /** On the client's clock. */
  readonly now: number;
  readonly log: Log | undefined;
  /** A deleted file does not cut us off from the control plane, as it does from peers. */
  readonly isControlPlane?: boolean;
}

class MissingFile extends Error {
  constructor(
    message: string,
    readonly path: string,
  ) {
    super(message);
  }
}

function read(input: Input): PemText {
  if (input.kind === 'inline')
    return { label: `${input.field} (inline)`, text: input.text.reveal() };
  const label = `${input.field} ${quote(input.path)}`;
  try {
    return { label, text: readTextFile(input.path, MAX_FILE_BYTES) };
  } catch (cause) {
    const problem = messageOf(cause);
    if (problem === 'does not exist') throw new MissingFile(`${label} ${problem}`, input.path);
    throw new Error(`${label} ${problem}`, { cause });
  }
}

function directoryJustChanged(path: string): boolean {
  try {
    return Date.now() - statSync(dirname(path)).mtimeMs < REPLACEMENT_MS;
  } catch {
    return false;
  }
}

/**
 * What some files hold, read together. Only a handshake uses them, so they are read again by the
 * first connection after each interval. That needs no timer, and follows any swap of symlinks.
 */
export class Reloading<T> {
  #good: { value: T; readAt: number } | undefined;
  /** The last texts that were parsed, so that the same ones never are again. */
  #parsed: ({ texts: readonly PemText[] } & ({ value: T } | { error: unknown })) | undefined;
  #missingSince: number | undefined;
  #warning: string | undefined;

  constructor(
    private readonly inputs: readonly Input[],
    private readonly intervalMs: number,
    private readonly parse: (...texts: PemText[]) => T,
    /** Whether to look for a replacement before the interval is over. */
    private readonly isSpent?: (value: T) => boolean,
  ) {}

  /** The same value until the files change. Throws if there is no good one. */
  get(reader: Reader): T {
    const { now, log, isControlPlane } = reader;
    const good = this.#good;
    if (good && now - good.readAt < this.intervalMs && !this.isSpent?.(good.value))
      return good.value;
    try {
      const value = this.load();
      this.#good = { value, readAt: now };
      this.#missingSince = undefined;
      if (this.#warning) log?.forget(this.#warning);
      return value;
    } catch (error) {
      if (!isControlPlane && this.wasRemoved(error, now)) this.#good = undefined;
      if (!this.#good) throw error;
      // `readAt` stays as it is, so the next connection tries the files again.
      const purpose = isControlPlane ? ' for the control plane' : '';
      this.#warning = `keeping the last good TLS files${purpose}: ${messageOf(error)}`;
      log?.warn(this.#warning);
      return this.#good.value;
    }
  }

  private load(): T {
    try {
      return this.readOnce();
    } catch {
      // A directory may have been swapped between one file and the next.
      return this.readOnce();
    }
  }

  private readOnce(): T {
    const texts = this.inputs.map(read);
    if (!this.#parsed?.texts.every(({ text }, i) => text === texts[i]?.text)) {
      try {
        this.#parsed = { texts, value: this.parse(...texts) };
      } catch (error) {
        this.#parsed = { texts, error };
      }
    }
    if ('error' in this.#parsed) throw this.#parsed.error;
    return this.#parsed.value;
  }

  private wasRemoved(error: unknown, now: number): boolean {
    if (!(error instanceof MissingFile)) return false;
    this.#missingSince ??= now;
    return now - this.#missingSince >= REPLACEMENT_MS || !directoryJustChanged(error.path);
  }
}
