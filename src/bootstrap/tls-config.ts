import { resolve } from 'node:path';
import type { WatchedFiles } from '../resources/model/tls';
import type { ChannelCredentialsConfig } from '../rpc/server-config';
import type { Log } from '../util/log';
import { fold, listSome, quote } from '../util/text';
import type { Field } from './field';

const DEFAULT_REFRESH_INTERVAL_MS = 600_000;
const KNOWN = [
  'ca_certificate_file',
  'certificate_file',
  'private_key_file',
  'spiffe_trust_bundle_map_file',
  'refresh_interval',
];

/** Made absolute, so that the process may change directory between reads. */
export function readPath(field: Field): string | undefined {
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
export function readTlsConfig(config: Field, log: Log): ChannelCredentialsConfig {
  // It would replace the CA file (gRFC A87), so ignoring it would trust other servers.
  const trustBundle = config.get('spiffe_trust_bundle_map_file');
  if (trustBundle.string()) throw trustBundle.error('is not supported; use ca_certificate_file');
  return { type: 'tls', ...readWatchedFiles(config, log) };
}

export function readWatchedFiles(config: Field, log: Log): WatchedFiles {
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
