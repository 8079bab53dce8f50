import type { HeaderFile, ServerRef } from '../../resources/model/config-source';
import type { ServerConfig } from '../../rpc/server-config';
import { Secret } from '../../util/secret';
import { quote } from '../../util/text';
import { HeaderFileValue } from './header-file';

/** Envoy's default limit on a request's headers. */
const MAX_BYTES = 60 * 1024;
const MAX_ENTRIES = 100;
/** The transport writes these itself, or HTTP/2 forbids them. */
const RESERVED =
  /^(grpc-.*|__proto__|host|te|connection|keep-alive|proxy-connection|transfer-encoding|upgrade|http2-settings|accept-encoding|content-(type|length|encoding)|user-agent)$/;

type Metadata = NonNullable<ServerConfig['metadata']>;

/** The headers to send on each stream: `initial_metadata`, and those whose values are in `files`. */
export function readMetadata(ref: ServerRef, files: readonly HeaderFile[]): Metadata | undefined {
  let metadata = readInitialMetadata(ref);
  for (const file of files) {
    const { header } = file;
    if (RESERVED.test(header)) throw new Error(`the header ${quote(header)} is reserved`);
    const others = metadata.filter(([name]) => name !== header);
    if (file.yields && others.length < metadata.length) continue;
    metadata = [...others, [header, new HeaderFileValue(file)]];
  }
  return metadata.length > 0 ? metadata : undefined;
}

/** Its characters are already checked. No error quotes a value. */
function readInitialMetadata(ref: ServerRef): Metadata {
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
