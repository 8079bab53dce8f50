import type { ChannelCredentialsConfig } from '../rpc/server-config';
import type { Log } from '../util/log';
import { fold, listSome, quote } from '../util/text';
import type { Field } from './field';
import { readTlsConfig } from './tls-config';

type Reader = (config: Field, log: Log) => ChannelCredentialsConfig;

const READERS = new Map<string, Reader>([
  ['insecure', () => ({ type: 'insecure' })],
  ['tls', (config, log) => readTlsConfig(config, log)],
  ['googledefault', () => ({ type: 'google_default' })],
]);

/**
 * Takes the first type in `channel_creds` that we support (gRFC A27). One that we skip asks for some
 * kind of security, perhaps as a misspelt `tls`, so it does not give way to plaintext.
 */
export function readChannelCredentials(field: Field, log: Log): ChannelCredentialsConfig {
  const supported = 'the supported types are google_default, insecure and tls';
  const skipped: string[] = [];
  for (const entry of field.list()) {
    const type = entry.get('type');
    const name = type.string();
    if (!name) throw type.error('is required');
    const credentials = READERS.get(fold(name))?.(entry.get('config'), log);
    if (credentials) {
      if (skipped.length === 0) return credentials;
      const unsupported = `the unsupported ${listSome(skipped, quote)}`;
      if (credentials.type === 'insecure') {
        throw field.error(`would fall from ${unsupported} to insecure; ${supported}`);
      }
      log.warn(`bootstrap: ${field.path} uses ${credentials.type}, having skipped ${unsupported}`);
      return credentials;
    }
    skipped.push(name);
  }
  throw field.error(
    skipped.length > 0
      ? `offers only ${listSome(skipped, quote)}; ${supported}`
      : `is required, as in [{"type": "insecure"}]; ${supported}`,
  );
}
