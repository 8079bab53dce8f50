import { XdsClient } from '../client/xds-client';
import { IstioClient } from '../istio';
import { hasMounts } from '../istio/mounts';
import { LinkerdClient } from '../linkerd/client';
import { XdsError } from '../util/errors';
import type { Terminal } from './terminal';

export interface ConnectOptions {
  readonly bootstrap?: string;
  /** In milliseconds. */
  readonly timeout: number;
  readonly skipFilter?: readonly string[];
  readonly json?: boolean;
  readonly linkerd?: boolean;
}

export type Client = XdsClient | LinkerdClient;

/**
 * Runs `work` with a client, which is closed afterwards. `signal` aborts at the timeout. Throws an
 * XdsError if the bootstrap is unusable.
 */
export async function withClient<T>(
  target: string | undefined,
  options: ConnectOptions,
  terminal: Terminal,
  work: (xds: Client, signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const xds = isLinkerd(target, options) ? createLinkerd() : createClient(options, terminal);
  const deadline = new AbortController();
  // Unlike that of AbortSignal.timeout, this timer keeps the process alive.
  const timer = setTimeout(() => deadline.abort(), options.timeout);
  try {
    return await work(xds, deadline.signal);
  } finally {
    clearTimeout(timer);
    await xds.close();
  }
}

function createLinkerd(): LinkerdClient {
  // The command itself reports the faults that would be warned of.
  return new LinkerdClient({ logger: { warn: () => undefined } });
}

function createClient({ bootstrap, skipFilter }: ConnectOptions, terminal: Terminal): XdsClient {
  let isReadingBootstrap = true;
  // Later warnings are of faults that the command itself reports.
  const warn = (line: string): void => {
    if (isReadingBootstrap) terminal.note(line);
  };
  try {
    const options = { skipFilters: skipFilter, logger: { warn } };
    const { GRPC_XDS_BOOTSTRAP: path, GRPC_XDS_BOOTSTRAP_CONFIG: text } = process.env;
    const isIstio = bootstrap === undefined && !path && !text && hasMounts(process.env);
    return isIstio ? new IstioClient(options) : new XdsClient({ bootstrap, ...options });
  } catch (error) {
    if (!(error instanceof XdsError)) throw error;
    const message = error.message
      .replace('the bootstrap option', '--bootstrap')
      .replace('parse it and pass the object', 'use GRPC_XDS_BOOTSTRAP_CONFIG')
      .replace('no bootstrap: set', 'no bootstrap: pass --bootstrap FILE, or set');
    throw new XdsError(error.code, message, { cause: error });
  } finally {
    isReadingBootstrap = false;
  }
}

/** A `linkerd:` target is Linkerd's, and so is any target with `--linkerd`. */
export function isLinkerd(target: string | undefined, options: { linkerd?: boolean }): boolean {
  return options.linkerd === true || /^linkerd:\//.test(target ?? '');
}
