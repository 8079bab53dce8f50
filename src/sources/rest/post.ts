import http, { type ClientRequest, type IncomingMessage } from 'node:http';
import https, { type RequestOptions } from 'node:https';
import { parseAddress } from '../../resources/address';
import type { ServerConfig } from '../../rpc/server-config';
import { connectionOptions } from '../../rpc/server-tls';
import type { Clock, Timer } from '../../util/clock';
import { messageOf } from '../../util/errors';

const JSON_TYPE = 'application/json';

/** One endpoint of an HTTP server. */
export interface RestServer {
  /** For messages. */
  readonly uri: string;
  /** Its address, TLS settings and headers. It may throw. */
  options(): RequestOptions;
}

export interface Limits {
  readonly timeoutMs: number;
  readonly maxResponseBytes: number;
}

export type Outcome =
  /** Without a body, nothing has changed. */
  { readonly body: Buffer | undefined } | { readonly problem: string; readonly reached: boolean };

/** Makes one poll. `done` is called once, later, unless the poll is cancelled. */
export function post(
  server: RestServer,
  path: string,
  json: string,
  { timeoutMs, maxResponseBytes }: Limits,
  clock: Clock,
  done: (outcome: Outcome) => void,
): Timer {
  let request: ClientRequest | undefined;
  let reached = false;
  let over = false;
  const cancel = (): void => {
    over = true;
    timer.cancel();
    request?.destroy();
  };
  const fail = (problem: string): void => {
    if (over) return;
    cancel();
    done({ problem, reached });
  };
  const timer = clock.after(timeoutMs, () => {
    fail(`no complete answer within the request_timeout of ${timeoutMs / 1000} s`);
  });

  const read = (response: IncomingMessage): void => {
    const { statusCode = 0, headers } = response;
    reached = true;
    response.on('error', () => fail('the connection closed in the middle of the response'));
    if (statusCode !== 200 && statusCode !== 304) {
      // A redirect could take the node's metadata and our credentials to any other server.
      const isRedirect = statusCode >= 300 && statusCode < 400;
      return fail(`HTTP status ${statusCode}${isRedirect ? '; redirects are not followed' : ''}`);
    }
    const tooLarge = `the response is over the maxResponseBytes limit of ${maxResponseBytes}`;
    if (statusCode === 200 && Number(headers['content-length']) > maxResponseBytes) {
      return fail(tooLarge);
    }
    const chunks: Buffer[] = [];
    let size = 0;
    response.on('data', (chunk: Buffer) => {
      size += chunk.length;
      if (size > maxResponseBytes) fail(tooLarge);
      else chunks.push(chunk);
    });
    response.on('end', () => {
      if (over) return;
      over = true;
      timer.cancel();
      done({ body: statusCode === 200 ? Buffer.concat(chunks) : undefined });
    });
  };

  try {
    const options = server.options();
    const headers = { ...options.headers, 'content-type': JSON_TYPE, accept: JSON_TYPE };
    const client = options.protocol === 'https:' ? https : http;
    request = client.request({ ...options, method: 'POST', path, headers }, read);
    request.on('socket', socket => socket.unref());
    // Where a name has several addresses and all fail, the error has a code but no message.
    request.on('error', ({ message, code }: NodeJS.ErrnoException) => fail(message || `${code}`));
    request.end(json);
  } catch (error) {
    queueMicrotask(() => fail(messageOf(error)));
  }
  return { cancel };
}

/**
 * How to make one REST request to a static cluster. Each value of `turn` takes the next endpoint.
 * Throws if its TLS files can't be read.
 */
export function httpOptionsFor(config: ServerConfig, turn = 0): RequestOptions {
  const { cluster, credentials, metadata = [] } = config;
  const address = cluster?.addresses[turn % cluster.addresses.length];
  if (!cluster || !address || !['insecure', 'tls_context'].includes(credentials.type)) {
    throw new Error('a REST server must be a static cluster');
  }
  const place = parseAddress(address);
  const family = { v4: 4, v6: 6 }[cluster.family as string];
  return {
    protocol: 'http:',
    ...('path' in place ? { socketPath: place.path } : { ...place, family }),
    headers: {
      ...Object.fromEntries(metadata.map(([name, value]) => [name, value.reveal()])),
      host: cluster.authority,
    },
    // A shared agent could lend a connection that was verified against other names.
    agent: false,
    ...(credentials.type === 'tls_context' && {
      protocol: 'https:',
      ...connectionOptions(credentials.tls, cluster),
      ALPNProtocols: ['http/1.1'],
    }),
  };
}
