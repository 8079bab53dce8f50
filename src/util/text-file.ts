import { isUtf8 } from 'node:buffer';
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

/** Decodes UTF-8 or UTF-16, and drops a byte order mark. */
export function decodeText(bytes: Buffer): string {
  const [first, second] = bytes;
  // Without a mark, UTF-16 shows in the zero half of its first character, which is ASCII.
  const bigEndian = (first === 0xfe && second === 0xff) || first === 0;
  const utf16 = bigEndian || (first === 0xff && second === 0xfe) || second === 0;
  let text: string | undefined;
  if (!utf16) text = isUtf8(bytes) ? bytes.toString() : undefined;
  else if (bytes.length % 2 === 0) {
    text = (bigEndian ? Buffer.from(bytes).swap16() : bytes).toString('utf16le');
  }
  if (text === undefined || text.includes('\0')) {
    throw new DocumentError('is not UTF-8 or UTF-16 text; save it as UTF-8');
  }
  return text.replace(/^\ufeff+/, '');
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
