import { Socket } from 'node:net';
import type { HttpProtocol } from '../../resources/model/clusters';
import type { Clock } from '../../util/clock';
import type { Dialer } from './dialer';
import { Session } from './http2/session';
import type { Leaf } from './leaf';
import type { Link } from './sender';

export interface LinkRequest {
  readonly version: HttpProtocol['version'];
  readonly requestName?: string | undefined;
  /** Aborted once the link is no longer wanted. */
  readonly wanted: AbortSignal;
}

const ALPN = { http1: ['http/1.1'], http2: ['h2'], auto: ['h2', 'http/1.1'] };

/** Dials, and begins HTTP/2 if that is to be spoken. The link does not keep the process alive. */
export async function openLink(
  dialer: Dialer,
  { version, requestName, wanted }: LinkRequest,
  { settings, cluster: { connectTimeoutMs: timeoutMs } }: Leaf,
  clock: Clock,
): Promise<Link> {
  wanted.throwIfAborted();
  const abort = new AbortController();
  const { signal } = abort;
  const unwanted = (): void => abort.abort(wanted.reason);
  const late = (): void => abort.abort(new Error(`no answer in ${timeoutMs / 1000} s`));
  const timer = clock.after(timeoutMs, late);
  wanted.addEventListener('abort', unwanted);
  try {
    const socket = await dialer.dial({ versions: ALPN[version], requestName, signal });
    const agreesOnHttp2 = 'alpnProtocol' in socket && socket.alpnProtocol === 'h2';
    if (version !== 'http2' && !agreesOnHttp2) return socket;
    const session = new Session(socket, settings);
    await session.handshake(dialer, signal);
    return session;
  } finally {
    timer.cancel();
    wanted.removeEventListener('abort', unwanted);
  }
}

export function isSocket(link: Link): link is Socket {
  return link instanceof Socket;
}
