import { formatTargetName, parseTargetName, type TargetName } from '../../client/target-name';
import { pseudoHeader, type RouteRequest } from '../../routing/request';
import type { KeyedRequest } from '../../watchers/graph/scope-key';
import type { ExplainOptions } from './types';

/** The request that is asked about. Matchers see it as they would a real one of its protocol. */
export class ExplainedRequest implements RouteRequest, KeyedRequest {
  readonly protocol: 'grpc' | 'http';
  /** As it is shown. */
  readonly target: string;
  readonly name: TargetName;
  /** What is matched against virtual hosts. */
  readonly host: string;
  readonly method: string;
  readonly scheme?: string;
  readonly internal = true;
  readonly headers?: { all(name: string): readonly string[] };
  /** Whether it is an HTTP request to a Listener that was named, as a gateway's is. */
  readonly mayBeForGateway: boolean;
  readonly hasPath: boolean;
  path: string;
  private readonly search: string;
  private readonly lines = new Map<string, string[]>();

  /** Throws a TypeError if the target or the options make no sense. */
  constructor(target: string, { path, method, headers = {} }: ExplainOptions) {
    if (path !== undefined && (typeof path !== 'string' || !path.startsWith('/'))) {
      throw new TypeError('`path` must start with a slash');
    }
    if (method !== undefined && (typeof method !== 'string' || !/^[\w-]+$/.test(method))) {
      throw new TypeError('`method` must be an HTTP method, such as GET');
    }
    this.readHeaders(headers);
    const url = parseUrl(target);
    this.protocol = url || method ? 'http' : 'grpc';
    this.method = method?.toUpperCase() ?? (url ? 'GET' : 'POST');
    this.name = url ? { authority: '', name: url.host } : parseTargetName(target);
    this.target = url?.origin ?? formatTargetName(this.name);
    this.host = this.name.name;
    this.hasPath = path !== undefined || url !== undefined;
    this.mayBeForGateway = this.protocol === 'http' && !url;
    const whole = path ?? (url ? url.pathname + url.search : '/');
    this.path = whole.replace(/\?.*/s, '');
    this.search = whole.slice(this.path.length);
    if (this.protocol === 'grpc') return;
    this.host = (this.lines.get('host')?.[0] ?? this.host).toLowerCase();
    this.scheme = url?.protocol.slice(0, -1) ?? 'http';
    this.headers = { all: name => this.lines.get(name) ?? [] };
  }

  get isGrpc(): boolean {
    return /^application\/grpc($|\+)/.test(this.header('content-type') ?? '');
  }

  header(name: string): string | undefined {
    return this.valuesOf(name)?.join(',');
  }

  firstHeader(name: string): string | undefined {
    return this.valuesOf(name)?.[0];
  }

  /** The first value, not decoded. */
  queryParameter(name: string): string | undefined {
    if (this.protocol === 'grpc') return undefined;
    const pairs = this.search.slice(1).split('&');
    return pairs.find(pair => pair === name || pair.startsWith(`${name}=`))?.slice(name.length + 1);
  }

  private valuesOf(name: string): readonly string[] | undefined {
    if (this.protocol === 'grpc') {
      // Binary headers are not matched, and the content type is always the same (gRFC A28).
      if (name === 'content-type') return ['application/grpc'];
      const pseudo = pseudoHeader(name, { authority: this.host, path: this.path });
      if (pseudo !== undefined) return [pseudo];
      return name.endsWith('-bin') ? undefined : this.lines.get(name);
    }
    if (name === ':method') return [this.method];
    if (name === ':authority' || name === 'host') return this.lines.get('host') ?? [this.host];
    if (name === ':path') return [this.path + this.search];
    return name === ':scheme' && this.scheme ? [this.scheme] : this.lines.get(name);
  }

  private readHeaders(headers: unknown): void {
    const problem = '`headers` must be a plain object of strings, or of arrays of strings';
    if (typeof headers !== 'object' || !headers || Symbol.iterator in headers) {
      throw new TypeError(problem);
    }
    for (const [key, given] of Object.entries(headers)) {
      const name = key.toLowerCase();
      for (const value of [given as unknown].flat()) {
        if (typeof value !== 'string') throw new TypeError(problem);
        if (!this.lines.get(name)?.push(value)) this.lines.set(name, [value]);
      }
    }
  }
}

function parseUrl(target: string): URL | undefined {
  if (!/^https?:\/\//i.test(target)) return undefined;
  // It is not quoted, since it may hold a password.
  if (!URL.canParse(target)) throw new TypeError('The target is not a valid URL');
  return new URL(target);
}
