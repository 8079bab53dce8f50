import type { ChannelCredentialsConfig, ServerConfig } from '../rpc/server-config';
import type { Log } from '../util/log';
import { fold, quote } from '../util/text';
import type { Field } from './field';
import { readPath } from './tls-config';

/**
 * Takes every type in `call_creds` that we support, and passes over the rest (gRFC A97). A list
 * that would come to nothing is refused, since we would then connect as nobody.
 */
export function readCallCredentials(
  field: Field,
  channel: ChannelCredentialsConfig,
  log: Log,
): ServerConfig['callCredentials'] {
  const found = field.list().flatMap(entry => {
    const type = entry.get('type');
    if (!type.string()) throw type.error('is required');
    if (fold(type.string()) !== 'jwttokenfile') {
      log.warn(`bootstrap: ${entry.path} is skipped: ${quote(type.string())} is not supported`);
      return [];
    }
    const file = entry.get('config').get('jwt_token_file');
    // Paths appear in errors. Every JWT starts with the Base64 of `{"`.
    if (/^\s*(Bearer\s+)?eyJ[\w-]*\.[\w-]+\./i.test(file.string())) {
      throw file.error("must be a file's path, not the token");
    }
    const path = readPath(file);
    if (!path) throw file.error('is required');
    if (channel.type === 'insecure') {
      throw entry.error('would send its token in plaintext; use tls in channel_creds');
    }
    return { type: 'jwt_token_file' as const, path };
  });
  if (found.length > 0) return found;
  if (field.list().length === 0) return undefined;
  throw field.error('has no supported type; the only one is jwt_token_file');
}
