import { closeSync, constants, fstatSync, openSync, readFileSync } from 'node:fs';
import { withReserve } from './descriptors';
import { DocumentError } from './document';

export const MIB = 1024 * 1024;

const REASONS: Readonly<Record<string, string>> = {
  ENOENT: 'does not exist',
  ENOTDIR: 'does not exist',
  EACCES: 'cannot be read: permission denied',
  EISDIR: 'is a directory',
};

export function checkSize(bytes: number, maxBytes: number): void {
  if (bytes > maxBytes) {
    throw new DocumentError(`is ${bytes} bytes, above the limit of ${maxBytes / MIB} MiB`);
  }
}

/** Decodes UTF-8, and drops a byte order mark. */
export function decodeText(bytes: Uint8Array): string {
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(bytes);
  } catch {
    throw new DocumentError('is not UTF-8 text; save it as UTF-8');
  }
}

export function readTextFile(path: string, maxBytes: number): string {
  return decodeText(readRegularFile(path, maxBytes));
}

/** A system error becomes the `cause` of the `DocumentError` that this throws. */
export function readRegularFile(path: string, maxBytes: number): Buffer {
  try {
    return withReserve(() => openAndRead(path, maxBytes));
  } catch (cause) {
    if (cause instanceof DocumentError) throw cause;
    const { code = 'unknown error' } = cause as NodeJS.ErrnoException;
    throw new DocumentError(REASONS[code] ?? `cannot be read (${code})`, { cause });
  }
}

function openAndRead(path: string, maxBytes: number): Buffer {
  // A blocking open of a pipe would wait for a writer, and stop the whole process meanwhile.
  const descriptor = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK);
  try {
    const stats = fstatSync(descriptor);
    if (stats.isDirectory()) throw new DocumentError('is a directory');
    if (!stats.isFile()) throw new DocumentError('is a pipe or device, not a regular file');
    checkSize(stats.size, maxBytes);
    return readFileSync(descriptor);
  } finally {
    closeSync(descriptor);
  }
}
