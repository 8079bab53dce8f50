// The credentials and certificate providers of a gRPC bootstrap.
import { resolve } from 'node:path';
import type { ProviderConfig, WatchedFiles } from '../resources/model/tls';
import type { ChannelCredentialsConfig, ServerConfig } from '../rpc/server-config';
import type { Log } from '../util/log';
import { fold, listSome, quote } from '../util/text';
import { Field } from './field';

const DEFAULT_REFRESH_INTERVAL_MS = 600_000;
const KNOWN = [
  'ca_certificate_file',
  'certificate_file',
  'private_key_file',
  'spiffe_trust_bundle_map_file',
  'refresh_interval',
];

type Reader = (config: Field, log: Log) => ChannelCredentialsConfig;

const READERS = new Map<string, Reader>([
  ['insecure', () => ({ type: 'insecure' })],
  ['tls', readTlsConfig],
  ['googledefault', () => ({ type: 'google_default' })],
]);

/** The `channel_creds` and `call_creds` of a server or an allowed service. */
export function readCredentials(
  server: Field,
  log: Log,
): Pick<ServerConfig, 'credentials' | 'callCredentials'> {
  const credentials = readChannelCredentials(server.get('channel_creds'), log);
  const callCredentials = readCallCredentials(server.get('call_creds'), credentials, log);
  return { credentials, ...(callCredentials && { callCredentials }) };
}

/**
 * Takes the first type in `channel_creds` that we support (gRFC A27). One that we skip asks for some
 * kind of security, perhaps as a misspelt `tls`, so it does not give way to plaintext.
 */
function readChannelCredentials(field: Field, log: Log): ChannelCredentialsConfig {
  const supported = 'the supported types are google_default, insecure and tls';
  const skipped: string[] = [];
  for (const entry of field.list()) {
    const name = entry.get('type').requiredString();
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

/**
 * Takes every type in `call_creds` that we support, and passes over the rest (gRFC A97). A list
 * that would come to nothing is refused, since we would then connect as nobody.
 */
function readCallCredentials(
  field: Field,
  channel: ChannelCredentialsConfig,
  log: Log,
): ServerConfig['callCredentials'] {
  const found = field.list().flatMap(entry => {
    const type = entry.get('type').requiredString();
    if (fold(type) !== 'jwttokenfile') {
      log.warn(`bootstrap: ${entry.path} is skipped: ${quote(type)} is not supported`);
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

/** A plugin that we lack is an error only for a resource that names its instance (gRFC A29). */
export function readCertificateProvider(entry: Field, log: Log): ProviderConfig {
  const plugin = entry.get('plugin_name').requiredString();
  const isKnown = plugin.toLowerCase() === 'file_watcher';
  return { plugin, files: isKnown ? readWatchedFiles(entry.get('config'), log) : undefined };
}

/** The path is made absolute, so that the process may change directory between reads. */
function readPath(field: Field): string | undefined {
  const path = field.string();
  // Paths appear in errors, so a key pasted here must stop before it gets that far.
  if (/-----BEGIN|\n./.test(path)) throw field.error("must be a file's path, not its content");
  return path ? resolve(path) : undefined;
}

function readInterval(field: Field): number {
  if (!field.isSet) return DEFAULT_REFRESH_INTERVAL_MS;
  if (typeof field.value !== 'string' || !/^\d{1,12}(\.\d{1,9})?s$/i.test(field.value.trim())) {
    throw field.error('must be seconds followed by "s", such as "600s"');
  }
  return parseFloat(field.value) * 1000;
}

/** The `config` of `tls` channel credentials (gRFC A65). */
function readTlsConfig(config: Field, log: Log): ChannelCredentialsConfig {
  // It would replace the CA file (gRFC A87), so ignoring it would trust other servers.
  const trustBundle = config.get('spiffe_trust_bundle_map_file');
  if (trustBundle.string()) throw trustBundle.error('is not supported; use ca_certificate_file');
  return { type: 'tls', ...readWatchedFiles(config, log) };
}

function readWatchedFiles(config: Field, log: Log): WatchedFiles {
  // Unknown fields are allowed, but a misspelt CA file would mean trusting the system's roots instead.
  const known = KNOWN.map(fold);
  const unknown = Object.keys(config.object()).filter(key => !known.includes(fold(key)));
  const caFile = readPath(config.get('ca_certificate_file'));
  const bundleMapFile = readPath(config.get('spiffe_trust_bundle_map_file'));
  if (unknown.length > 0) {
    const problem = `has the unknown ${listSome(unknown, quote)}; its fields are ${KNOWN.join(', ')}`;
    const isForRoots = unknown.some(key => /^ca|root|trust/.test(fold(key)));
    if (isForRoots && !caFile && !bundleMapFile) throw config.error(problem);
    log.warn(`bootstrap: ${config.path} ${problem}`);
  }

  const certificateFile = readPath(config.get('certificate_file'));
  const keyFile = readPath(config.get('private_key_file'));
  if (!certificateFile !== !keyFile) {
    throw config.error('must set both certificate_file and private_key_file, or neither');
  }
  return {
    caFile,
    bundleMapFile,
    identity: certificateFile && keyFile ? { certificateFile, keyFile } : undefined,
    refreshIntervalMs: readInterval(config.get('refresh_interval')),
  };
}
