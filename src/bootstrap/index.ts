import { isObject } from '../util/collections';
import { DocumentError, parseDocument } from '../util/document';
import { XdsError } from '../util/errors';
import type { Log } from '../util/log';
import { quote } from '../util/text';
import { checkSize, MIB, readTextFile } from '../util/text-file';
import type { Bootstrap } from './config';
import { Field } from './field';
import { readGrpcBootstrap } from './grpc-bootstrap';

export type { Bootstrap };

const MAX_BOOTSTRAP_BYTES = 16 * MIB;
export const ENVOY_FIELDS = [
  'static_resources',
  'dynamic_resources',
  'layered_runtime',
  'hds_config',
  'stats_sinks',
  'admin',
];

function interpret(document: unknown, log: Log, file: string | undefined): Bootstrap {
  if (!isObject(document)) {
    const hint = typeof document === 'string' ? "; a file's path goes in GRPC_XDS_BOOTSTRAP" : '';
    throw new DocumentError(`must be a JSON or YAML object, in gRPC's format or Envoy's${hint}`);
  }
  const root = new Field(document);
  if (!root.get('xds_servers').isSet && ENVOY_FIELDS.some(name => root.get(name).isSet)) {
    const { readEnvoyBootstrap } =
      require('./envoy-bootstrap') as typeof import('./envoy-bootstrap');
    return readEnvoyBootstrap(root, log, file);
  }
  return readGrpcBootstrap(root, log);
}

/** Reads the document that `read` returns, and says in any error where it came from. */
function load(subject: string, log: Log, read: () => unknown, file?: string): Bootstrap {
  try {
    return interpret(read(), log, file);
  } catch (error) {
    if (!(error instanceof DocumentError)) throw error;
    const cause = error.cause as NodeJS.ErrnoException | undefined;
    const missing = cause?.code === 'ENOENT' || cause?.code === 'ENOTDIR';
    throw new XdsError(
      missing ? 'BOOTSTRAP_MISSING' : 'BOOTSTRAP_INVALID',
      `${subject} ${error.message}`,
      cause && { cause },
    );
  }
}

function loadFile(path: string, origin: string, placeForText: string, log: Log): Bootstrap {
  // Text given in place of a path may hold secrets, so it must not be quoted as a file name.
  if (/^\s*\{|\n./.test(path)) {
    throw new XdsError(
      'BOOTSTRAP_INVALID',
      `${origin} holds a bootstrap's text, not a file's path; ${placeForText}`,
    );
  }
  const read = (): unknown => parseDocument(readTextFile(path, MAX_BOOTSTRAP_BYTES));
  return load(`the bootstrap file ${quote(path)} (from ${origin})`, log, read, path);
}

/** Reads a bootstrap's text. `origin` is the variable or option that held it. */
export function parseBootstrap(text: string, origin: string, log: Log): Bootstrap {
  return load(`the bootstrap in ${origin}`, log, () => {
    checkSize(Buffer.byteLength(text), MAX_BOOTSTRAP_BYTES);
    return parseDocument(text);
  });
}

/** Reads a file or an object or, given neither, what the environment names (gRFC A27). */
export function loadBootstrap(source: string | object | undefined, log: Log): Bootstrap {
  if (typeof source === 'string') {
    return loadFile(source, 'the bootstrap option', 'parse it and pass the object', log);
  }
  if (source !== undefined) return load('the bootstrap option', log, () => source);

  const { GRPC_XDS_BOOTSTRAP: path, GRPC_XDS_BOOTSTRAP_CONFIG: text } = process.env;
  if (path) return loadFile(path, 'GRPC_XDS_BOOTSTRAP', 'use GRPC_XDS_BOOTSTRAP_CONFIG', log);
  if (text) return parseBootstrap(text, 'GRPC_XDS_BOOTSTRAP_CONFIG', log);
  throw new XdsError(
    'BOOTSTRAP_MISSING',
    "there is no bootstrap: set GRPC_XDS_BOOTSTRAP to a file's path, or GRPC_XDS_BOOTSTRAP_CONFIG to its text",
  );
}
