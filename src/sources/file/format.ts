// A resource file holds one DiscoveryResponse, as it does for Envoy.
import { isDeepStrictEqual } from 'node:util';
import { isObject } from '../../util/collections';
import { DocumentError, parseDocument } from '../../util/document';
import { messageOf } from '../../util/errors';
import { didYouMean, nearest } from '../../util/spelling';
import { decodeText, MIB } from '../../util/text-file';
import { readResponse, type Response } from '../responses';

export const MAX_FILE_BYTES = 256 * MIB;
const YAML_LIMITS = { tokens: 1_000_000, aliasedSize: 16_000_000 };

export function isBinary(path: string): boolean {
  return /\.pb$/i.test(path);
}

/** Throws a DocumentError. */
export function parseBinary(bytes: Buffer): Response {
  // Zero bytes are a valid response, which would delete everything.
  if (bytes.length === 0) throw new DocumentError('is empty');
  try {
    return readResponse(bytes);
  } catch (error) {
    throw new DocumentError(`is not a binary DiscoveryResponse (${messageOf(error)})`);
  }
}

/** Parses JSON or YAML, as the content says. Throws a DocumentError. */
export function parseText(path: string, bytes: Buffer): unknown {
  if (/\.pb_text$/i.test(path)) {
    throw new DocumentError(
      "is in protobuf's text format, which is not supported; use YAML, JSON or binary",
    );
  }
  return parseDocument(decodeText(bytes), YAML_LIMITS);
}

/** A file that was cut short must not pass for one that lists nothing. */
export function requireResources(document: unknown): void {
  if (isObject(document) && document.resources != null) return;
  const keys = isObject(document) ? Object.keys(document) : [];
  const slip = keys.some(key => key !== 'resources' && nearest(key, ['resources']));
  let hint = slip ? didYouMean('resources') : '; write `resources: []` if there are none';
  if (Array.isArray(document) || keys.includes('@type')) hint = '; put its content in one';
  throw new DocumentError(`has no \`resources\` list${hint}`);
}

// The rest tells whether a file that was written in place is all there. Half of a YAML list is a
// valid list, and would delete the other half.

/** JSON parses only once its last brace is there, and YAML can say with `...` that it has ended. */
export function marksItsEnd(text: string): boolean {
  return /^\s*(\{|\/[/*])/.test(text) || text.trimEnd().endsWith('\n...');
}

/** Keeps as much of a document as `keepsEnding` reads, so that the rest need not be kept. */
export function endingOf(document: unknown): unknown {
  if (!isObject(document) || !Array.isArray(document.resources)) return document;
  return { ...document, resources: document.resources.slice(-1) };
}

/** Whether what came last in `before`, at every depth, is in `after`. A cut loses that first. */
export function keepsEnding(before: unknown, after: unknown): boolean {
  if (isObject(before)) {
    const key = Object.keys(before).at(-1);
    return isObject(after) && (key === undefined || keepsEnding(before[key], after[key]));
  }
  if (!Array.isArray(before)) return before === null || (after !== undefined && after !== null);
  if (!Array.isArray(after)) return false;
  const last: unknown = before.at(-1);
  if (last === undefined || after.some(item => isDeepStrictEqual(item, last))) return true;
  const id = idOf(last);
  if (id === undefined) return after.length >= before.length && keepsEnding(last, after.at(-1));
  const index = after.findIndex(item => idOf(item) === id);
  return index >= 0 && (index < after.length - 1 || keepsEnding(last, after[index]));
}

function idOf(item: unknown): string | undefined {
  if (!isObject(item)) return undefined;
  const name = item.name ?? item.cluster_name ?? item.clusterName;
  return name === undefined ? undefined : JSON.stringify([item['@type'], name]);
}
