// A resource file holds one DiscoveryResponse, as it does for Envoy.
import { DocumentError, parseDocument } from '../../util/document';
import { messageOf } from '../../util/errors';
import { isObject } from '../../util/objects';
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

/** JSON or YAML; the content tells which. Throws a DocumentError. */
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
