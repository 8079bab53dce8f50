// Turns what node:http has parsed into a request that is safe to route.
import type { IncomingMessage, Server, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import { Readable } from 'node:stream';
import {
  AUTHORITY,
  FORWARDING_HEADERS,
  forwardClientCert,
  identify,
  stripAuthority,
} from '../../inbound/caller';
import type { GatewaySettings } from '../../resources/model/http-settings';
import { checkLimits, checkUnderscores } from '../../routing/connection-manager';
import { HOP_BY_HOP, NOT_A_TRAILER, removeHopByHop, tokensOf } from '../../routing/hop-by-hop';
import { HeaderList } from '../../routing/http-headers';
import { HttpRequest, type RequestBody } from '../../routing/http-request';
import type { Failure } from '../../routing/http-response';
import { normalizePath } from '../../routing/path';
import type { Peer } from '../../routing/request';
import { TRAILERS } from '../../upstream/forward/body';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';

const ABSOLUTE = /^https?:\/\/([^/?]*)\/?(.*)$/is;

/** How many of a request's headers Node keeps by default. */
const MAX_HEADERS = 1000;

/** Express takes the path that a handler is mounted under off `url`. */
type Mounted = IncomingMessage & { baseUrl?: string; originalUrl?: string };

/** `hasMiddleware` says whether the application's own code may have judged the request first. */
export function readRequest(
  req: Mounted,
  body: RequestBody,
  peer: Peer,
  settings: GatewaySettings,
  hasMiddleware: () => boolean,
): HttpRequest | Failure {
  if (req.httpVersionMajor !== 1) return invalid(`uses HTTP/${req.httpVersion}, not HTTP/1`, 505);
  const headers = readHeaders(req, settings);
  if (!(headers instanceof HeaderList)) return headers;

  const given = (req.baseUrl ? req.originalUrl : req.url) ?? '';
  if (given.includes('#')) return invalid(`has a fragment in ${quoteTarget(given)}`);
  const absolute = given.startsWith('/') ? null : ABSOLUTE.exec(given);
  if (absolute && settings.http1?.allowAbsoluteUrl === false) {
    return invalid(`is for ${quoteTarget(given)}, and \`allow_absolute_url\` is false`, 404);
  }
  const target = absolute ? `/${absolute[2]}` : given;
  if (!target.startsWith('/'))
    return invalid(`is for ${quoteTarget(given)}, which is not a path`, 404);
  const host = absolute?.[1] ?? req.headers.host ?? defaultHost(req, settings) ?? '';
  const authority = AUTHORITY.test(host) && stripAuthority(host, peer, settings);
  if (!authority)
    return invalid(
      `has the host ${quote(host.slice(host.lastIndexOf('@') + 1))}, which is not valid`,
    );

  const request = new HttpRequest(req.method ?? 'GET', authority, target, headers, body);
  if (req.httpVersionMinor === 0) request.protocol = 'HTTP/1.0';
  const verdict = normalizePath(request.path, settings);
  if ('problem' in verdict) {
    return invalid(`is for ${quote(request.path)}, which has ${verdict.problem}`);
  }
  const location = verdict.path + request.search;
  if (verdict.redirect) return redirected('an escaped slash in its path', location);
  if (verdict.path !== request.path && isDisguised(request.path, settings) && hasMiddleware()) {
    const isRewritten = (req.originalUrl ?? given) !== given;
    return isRewritten || (req.baseUrl && leaves(req.baseUrl, verdict.path, settings))
      ? invalid(`is for ${quote(request.path)}, which is not the path that middleware took it for`)
      : redirected('a path that middleware saw before it was normalised', location);
  }
  request.path = verdict.path;

  identify(request, peer, settings, name => isAsSent(req, name));
  forwardClientCert(headers, req.socket, peer, settings);
  return request;
}

/**
 * No rule or middleware sees a trailer, and some backends take it for a header. So trailers pass only
 * if the Listener asks for them, and never under the name of a header.
 */
export function checkTrailers(
  { headers, trailers, rawTrailers }: IncomingMessage,
  settings: GatewaySettings,
): Failure | undefined {
  if (rawTrailers.length === 0) return undefined;
  if (!settings.http1?.enableTrailers) {
    return invalid('has trailers, and the Listener lacks `enable_trailers`', 501);
  }
  const name = Object.keys(trailers)
    .map(name => name.replaceAll('_', '-'))
    .find(name => NOT_A_TRAILER.test(name) || HOP_BY_HOP.has(name) || Object.hasOwn(headers, name));
  return name
    ? invalid(`has the trailer ${quote(name)}, which can only be a header`)
    : asFailure(checkLimits('', rawTrailers, settings));
}

/** `problem` completes a sentence about a request that will not be routed as it was sent. */
export function invalid(problem: string, status = 400): Failure {
  return { status, error: new XdsError('REQUEST_INVALID', `The request ${problem}`) };
}

function redirected(fault: string, location: string): Failure {
  const headers = new HeaderList(['location', location]);
  return { ...invalid(`has ${fault}, and was redirected`, 307), headers };
}

const asFailure = (refusal: ReturnType<typeof checkLimits>): Failure | undefined =>
  refusal && { error: refusal.error, status: refusal.httpStatus ?? 400 };

/** Leaves out the query, and a user's name and password, any of which may hold a token. */
const quoteTarget = (target: string): string =>
  quote(target.replace(/[?#].*/s, '').replace(/\/\/[^/]*@/, '//'));

function defaultHost(req: IncomingMessage, { http1 }: GatewaySettings): string | undefined {
  return req.httpVersionMinor === 0 && http1?.acceptHttp10 ? http1.defaultHostForHttp10 : undefined;
}

/** Whether normalising it does more than change how its characters are escaped. */
function isDisguised(path: string, { escapedSlashes }: GatewaySettings): boolean {
  return 'problem' in normalizePath(path, escapedSlashes === 'keep' ? { escapedSlashes } : {});
}

function leaves(mount: string, path: string, settings: GatewaySettings): boolean {
  const base = normalizePath(mount, settings);
  return 'problem' in base || !`${path}/`.startsWith(`${base.path}/`);
}

/** Reads `headers` and not `rawHeaders`, so that what middleware judged or set is what is sent. */
function readHeaders(req: IncomingMessage, settings: GatewaySettings): HeaderList | Failure {
  const { rawHeaders } = req;
  let hosts = 0;
  for (let i = 0; i < rawHeaders.length; i += 2) {
    const name = rawHeaders[i] as string;
    if (name.length === 4 && name.toLowerCase() === 'host') hosts++;
  }
  if (hosts > 1) return invalid('has more than one Host header');
  if (mayHaveLostHeaders(req)) return invalid("has reached your server's `maxHeadersCount`", 431);
  const excess = asFailure(checkLimits(req.url ?? '', rawHeaders, settings));
  if (excess) return excess;

  const headers = new HeaderList();
  for (const [key, joined] of Object.entries(req.headers)) {
    const name = key.toLowerCase();
    // We answer `expect` ourselves.
    if (joined === undefined || name === 'host' || name === 'expect') continue;
    const value = typeof joined === 'string' ? linesOf(req, name, joined) : joined;
    if (Array.isArray(value)) for (const each of value) headers.add(name, each);
    else headers.add(name, String(value));
  }
  const coding = req.headers['transfer-encoding'];
  if (coding !== undefined && coding.toLowerCase() !== 'chunked') {
    return invalid(`has the transfer encoding ${quote(coding)}`, 501);
  }
  const takesTrailers = tokensOf(headers.get('te')).includes('trailers');
  const named = removeHopByHop(headers, name => isAsSent(req, name));
  const stolen = FORWARDING_HEADERS.find(name => named.has(name));
  if (stolen) return invalid(`names ${stolen} in its Connection header`);
  if (takesTrailers) headers.add('te', 'trailers');
  return asFailure(checkUnderscores(headers, settings)) ?? headers;
}

/** Gives false if middleware has set the header to something else. */
function isAsSent({ headers, headersDistinct }: IncomingMessage, name: string): boolean {
  const lines = headersDistinct[name];
  if (!lines) return false;
  // Node joins the lines of most headers, and keeps only the first of some.
  const value = [headers[name]].flat().join(', ');
  return value === lines[0] || value === lines.join(name === 'cookie' ? '; ' : ', ');
}

/** Undoes Node's joining of a repeated header. */
function linesOf(req: IncomingMessage, name: string, joined: string): string | string[] {
  const lines = joined.includes(', ') ? req.headersDistinct[name] : undefined;
  return lines?.join(', ') === joined ? lines : joined;
}

export function serverOf(socket: Socket): Server | undefined {
  return (socket as { server?: Server }).server;
}

/** Node silently drops the headers past its server's limit, even one that gives the body's length. */
export function mayHaveLostHeaders({ rawHeaders, socket }: IncomingMessage): boolean {
  const limit = serverOf(socket)?.maxHeadersCount ?? MAX_HEADERS;
  return limit > 0 && rawHeaders.length >= 2 * limit;
}

/**
 * A request's body, read only as it is asked for. Destroying it spares the caller's connection,
 * which still has an answer to carry.
 */
export class IncomingBody extends Readable {
  private started = false;
  /** Only a chunked body can have any. */
  readonly [TRAILERS]: (() => string[]) | undefined;

  constructor(
    private readonly req: IncomingMessage,
    private readonly res: ServerResponse,
    /** Called once all of it has come. It may destroy the body, which then never ends. */
    private readonly beforeEnd: () => void,
  ) {
    super();
    if (req.headers['transfer-encoding']) this[TRAILERS] = () => req.rawTrailers;
    // Whoever destroys it with an error has that error already.
    this.on('error', () => undefined);
  }

  override _read(): void {
    const { req, res } = this;
    if (!this.started) {
      this.started = true;
      if (!res.headersSent && awaitsContinue(req)) res.writeContinue();
      req.on('data', this.onData).once('end', this.onEnd);
    }
    req.resume();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    // The rest is discarded, so that the connection's next request can be read.
    this.req.off('data', this.onData).off('end', this.onEnd).resume();
    done(error);
  }

  private readonly onData = (chunk: Buffer): void => {
    if (!this.push(chunk)) this.req.pause();
  };

  private readonly onEnd = (): void => {
    this.beforeEnd();
    if (!this.destroyed) this.push(null);
  };
}

/** Node sends `100 Continue` itself unless the server has a `checkContinue` listener. */
function awaitsContinue({ headers, httpVersionMinor, socket }: IncomingMessage): boolean {
  return (
    headers.expect !== undefined &&
    httpVersionMinor === 1 &&
    Boolean(serverOf(socket)?.listenerCount('checkContinue'))
  );
}
