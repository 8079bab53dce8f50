import type { ServerRef } from '../../resources/model/config-source';
import type { ServerConfig } from '../../sources/server-config';
import { Secret } from '../../util/secret';
import { quote } from '../../util/text';

/** Envoy's default limit on a request's headers. */
const MAX_BYTES = 60 * 1024;
const MAX_ENTRIES = 100;
/** The transport writes these itself, or HTTP/2 forbids them. */
const RESERVED =
  /^(grpc-.*|__proto__|host|te|connection|keep-alive|proxy-connection|transfer-encoding|upgrade|http2-settings|accept-encoding|content-(type|length|encoding)|user-agent)$/;

/** The `initial_metadata` to send. Its characters are already checked. No error quotes a value. */
export function readMetadata(ref: ServerRef): ServerConfig['metadata'] {
  if (ref.metadata.length === 0) return undefined;
  const size = ref.metadata.reduce((sum, [key, value]) => sum + key.length + value.length, 0);
  if (size > MAX_BYTES || ref.metadata.length > MAX_ENTRIES) {
    throw new Error(
      `initial_metadata is over the limit of ${MAX_ENTRIES} entries or ${MAX_BYTES / 1024} KiB`,
    );
  }
  return ref.metadata.map(([name, text], index) => {
    const refuse = (problem: string): Error => new Error(`initial_metadata[${index}].${problem}`);
    if (RESERVED.test(name)) throw refuse(`key is ${quote(name)}, which is reserved`);
    if (name.endsWith('-bin')) return [name, new Secret(text)];
    // HTTP/2 allows no space at either end.
    const value = text.trim();
    if ('cluster' in ref && /%[A-Z_]{3,}[%(]/.test(value)) {
      throw refuse('value has a %COMMAND% for Envoy to fill in, which is not supported');
    }
    return [name, new Secret(value)];
  });
}
