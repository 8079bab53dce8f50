import { formatTargetName, parseTargetName, type TargetName } from '../../resources/target-name';
import { HeaderList } from '../../routing/http-headers';
import { HttpRequest } from '../../routing/http-request';
import type { KeyedRequest } from '../../watchers/graph/scopes';
import type { ExplainOptions, Explanation } from './types';

/** What an explanation says of the request that it is about. */
export interface Asked extends Readonly<Explanation['request']> {
  /** The target as it is shown. */
  readonly target: string;
  readonly hasPath: boolean;
}

/** The request that is asked about. Routes see it as they would a real one of its protocol. */
export class ExplainedRequest implements Asked, KeyedRequest {
  readonly protocol: 'grpc' | 'http';
  readonly target: string;
  readonly name: TargetName;
  /** What is matched against virtual hosts. */
  readonly host: string;
  readonly method: string;
  /** What routes and filters are shown. */
  readonly sent: HttpRequest;
  /** Whether it is an HTTP request to a Listener that was named, as a gateway's is. */
  readonly mayBeForGateway: boolean;
  readonly hasPath: boolean;
  path: string;

  /** Throws a TypeError if the target or the options make no sense. */
  constructor(target: string, options: ExplainOptions) {
    const { path, method, caller, listener } = options;
    if (caller !== undefined) throw new TypeError('`caller` needs an xDS client');
    if (listener !== undefined) throw new TypeError('`listener` needs a `caller`');
    const lines = checkRequest(options);
    const url = parseUrl(target);
    this.protocol = url || method ? 'http' : 'grpc';
    this.method = method?.toUpperCase() ?? (url ? 'GET' : 'POST');
    this.name = url ? { authority: '', name: url.host } : parseTargetName(target);
    this.target = url?.origin ?? formatTargetName(this.name);
    this.hasPath = path !== undefined || url !== undefined;
    this.mayBeForGateway = this.protocol === 'http' && !url;
    const whole = path ?? (url ? url.pathname + url.search : '/');
    const isCall = this.protocol === 'grpc';
    const authority = (isCall ? undefined : lines.all('host')[0]) ?? this.name.name;
    this.host = isCall ? authority : authority.toLowerCase();
    // A call has no query, binary headers are not matched, and the content type is fixed (gRFC A28).
    lines.removeWhere(name => name === 'host' || (isCall && name.endsWith('-bin')));
    if (isCall) lines.set('content-type', 'application/grpc');
    const asked = isCall ? whole.replace(/\?.*/s, '') : whole;
    this.sent = new HttpRequest(this.method, authority, asked, lines, null);
    this.sent.isCall = isCall;
    this.sent.scheme = url?.protocol.slice(0, -1) ?? 'http';
    this.path = this.sent.path;
  }

  header(name: string): string | undefined {
    return this.sent.header(name);
  }

  firstHeader(name: string): string | undefined {
    return this.sent.firstHeader(name);
  }
}

/** Gives its headers. Throws a TypeError if they, its path or its method make no sense. */
export function checkRequest({ path, method, headers = {} }: ExplainOptions): HeaderList {
  if (path !== undefined && (typeof path !== 'string' || !path.startsWith('/'))) {
    throw new TypeError('`path` must start with a slash');
  }
  if (method !== undefined && (typeof method !== 'string' || !/^[\w-]+$/.test(method))) {
    throw new TypeError('`method` must be an HTTP method, such as GET');
  }
  return readHeaders(headers);
}

function readHeaders(headers: unknown): HeaderList {
  const problem = '`headers` must be a plain object of strings, or of arrays of strings';
  if (typeof headers !== 'object' || !headers || Symbol.iterator in headers) {
    throw new TypeError(problem);
  }
  const lines = new HeaderList();
  for (const [name, given] of Object.entries(headers)) {
    for (const value of [given as unknown].flat()) {
      if (typeof value !== 'string') throw new TypeError(problem);
      lines.add(name.toLowerCase(), value);
    }
  }
  return lines;
}

function parseUrl(target: string): URL | undefined {
  if (!/^https?:\/\//i.test(target)) return undefined;
  // It is not quoted, since it may hold a password.
  if (!URL.canParse(target)) throw new TypeError('The target is not a valid URL');
  return new URL(target);
}
