// What a user's filter is shown of a request. Nothing that it throws, returns or does too late may
// reach any other request.
import { append, type EditableHeaders } from '../../routing/header-edits';
import { HOP_BY_HOP } from '../../routing/hop-by-hop';
import type { Body, Refusal, Stream, StreamResponse } from '../../routing/stream';
import { holdProcess } from '../../util/clock';
import { isObject } from '../../util/collections';
import { NOT_IN_VALUE, TOKEN } from '../../util/protocol';
import { quote, truncate } from '../../util/text';
import { synchronous } from '../../util/user-code';
import type { Verdict } from '../filter';
import type { FilterHeaders, FilterRequest, FilterResponse } from './register';

const MAX_HEADER_LENGTH = 16 * 1024;
const MAX_READ_BYTES = 64 * 1024 * 1024;
const MAX_BODY_BYTES = 64 * 1024;
/** A call's details travel in a header, percent-encoded. */
const MAX_DETAILS_LENGTH = 500;
/** These say where a message goes and where it ends, as do the hop-by-hop headers. */
const RESERVED = new Set(['host', 'content-length', 'expect', ...HOP_BY_HOP]);
/** What is in these namespaces is believed, as the claims of a verified token are. */
const OWN_NAMESPACES = 'xds_mesh.';

export class FilterView {
  private readonly request: FilterRequest;
  /** Whether `onRequest` is under way. At any other time an edit does nothing. */
  private isOpen = false;
  private controller: AbortController | undefined = undefined;
  /** It settles when every read of the body has. */
  private reading: Promise<unknown> | undefined = undefined;

  constructor(private readonly stream: Stream) {
    const { request } = stream;
    const { peer, isConnection } = request;
    const signal = (): AbortSignal => (this.controller ??= new AbortController()).signal;
    this.request = Object.freeze<FilterRequest>({
      protocol: isConnection ? 'tcp' : request.isCall || request.isGrpc ? 'grpc' : 'http',
      method: request.header(':method') ?? '',
      authority: request.header(':authority') ?? '',
      path: request.path,
      search: request.search,
      headers: headersOf(request.headers, () => this.isOpen),
      peer: peer && {
        address: request.clientAddress ?? peer.remoteAddress,
        localPort: peer.localPort,
        secure: peer.secure,
        principals: [...peer.principals],
      },
      metadata: {
        get: namespace => this.getMetadata(namespace),
        set: (namespace, values) => this.setMetadata(namespace, values),
      },
      get signal() {
        return signal();
      },
      body: limit => this.body(limit),
    });
  }

  /** Runs `onRequest`. The runner fails the request if this throws or rejects. */
  judge(timeoutMs: number, onRequest: (request: FilterRequest) => unknown): Verdict {
    let result: unknown;
    this.isOpen = true;
    try {
      result = onRequest(this.request);
      if (this.reading || isThenable(result)) return this.wait(result, timeoutMs);
    } catch (error) {
      this.isOpen = false;
      throw error;
    }
    this.isOpen = false;
    return refusalOf(result);
  }

  /** Runs `onResponse`. */
  show({ status, headers }: StreamResponse, onResponse: (shown: FilterResponse) => void): void {
    let isOpen = true;
    const shown = { request: this.request, status, headers: headersOf(headers, () => isOpen) };
    try {
      synchronous(onResponse(Object.freeze(shown)));
    } finally {
      isOpen = false;
    }
  }

  private wait(result: unknown, timeoutMs: number): Promise<Refusal | undefined> {
    const { stream } = this;
    const verdict = new Promise<Refusal | undefined>((resolve, reject) => {
      const hold = holdProcess();
      const timer = stream.env.clock.after(timeoutMs, () =>
        abort(`it gave no answer within ${timeoutMs} ms`, 'TimeoutError'),
      );
      const close = (): void => {
        this.isOpen = false;
        timer.cancel();
        hold.cancel();
      };
      const abort = (message: string, name: string): void => {
        if (!this.isOpen) return;
        close();
        const reason = new DOMException(message, name);
        reject(reason);
        (this.controller ??= new AbortController()).abort(reason);
      };
      Promise.resolve(result)
        .then(async answer => {
          const refusal = refusalOf(answer);
          // A read that it has not waited for would take bytes from whoever gets the body next.
          for (let last; !refusal && last !== this.reading;) await (last = this.reading);
          return refusal;
        })
        .finally(close)
        .then(resolve, reject);
      stream.onEnd(() => abort('the request ended first', 'AbortError'));
    });
    // A cluster's filter may not wait, and then nobody reads this.
    verdict.catch(() => undefined);
    return verdict;
  }

  private body(limit: number): Promise<Body> {
    const read = async (): Promise<Body> => {
      if (!this.isOpen) throw new Error('the body can be read only during onRequest');
      if (!isBetween(limit, 0, MAX_READ_BYTES)) {
        throw new TypeError(`body() needs a limit from 0 to ${MAX_READ_BYTES} bytes`);
      }
      if (this.stream.request.isConnection) throw new Error('a connection has no body');
      const { bytes, isWhole } = await this.stream.body(limit);
      return { bytes: Buffer.from(bytes), isWhole };
    };
    const body = this.reading ? this.reading.then(read) : read();
    this.reading = body.catch(() => undefined);
    return body;
  }

  private getMetadata(namespace: string): Record<string, unknown> | undefined {
    const values = this.stream.metadata.get(namespace);
    return isObject(values) && !namespace.startsWith(OWN_NAMESPACES) ? copyOf(values) : undefined;
  }

  private setMetadata(namespace: string, values: Readonly<Record<string, unknown>>): void {
    if (!this.isOpen) return;
    if (typeof namespace !== 'string' || !isObject(values)) {
      throw new TypeError('metadata.set() needs a namespace and an object');
    }
    if (namespace.startsWith(OWN_NAMESPACES)) {
      throw new TypeError(`the namespace ${quote(namespace)} is reserved`);
    }
    const { metadata } = this.stream;
    metadata.set(namespace, { ...(metadata.get(namespace) as object), ...copyOf(values) });
  }
}

/** Copies JSON, and keeps a key of the top level that has no value, since matchers can tell. */
function copyOf(values: Readonly<Record<string, unknown>>): Record<string, unknown> {
  const entries = Object.entries(values).map(([key, value]): [string, unknown] => {
    const text = JSON.stringify(value) as string | undefined;
    return [key, text && JSON.parse(text)];
  });
  return Object.fromEntries(entries);
}

function headersOf(headers: EditableHeaders, isOpen: () => boolean): FilterHeaders {
  const isShown = (name: string): boolean => name !== 'host' && !name.startsWith(':');
  return {
    get(name) {
      const lower = name.toLowerCase();
      return isShown(lower) ? headers.get(lower) : undefined;
    },
    entries: () => headers.pairs().filter(([name]) => isShown(name)),
    set(name, value) {
      if (isOpen()) headers.set(...checkHeader(name, value));
    },
    append(name, value) {
      if (isOpen()) append(headers, ...checkHeader(name, value));
    },
    delete(name) {
      if (isOpen()) headers.remove(checkHeader(name, '')[0]);
    },
  };
}

/** Gives the header as it is to be sent. No error quotes a value, since it may be a token. */
function checkHeader(name: unknown, value: unknown): [name: string, value: string] {
  if (typeof name !== 'string' || !TOKEN.test(name) || name.length > MAX_HEADER_LENGTH) {
    throw new TypeError(`${quote(String(name))} is not the name of a header`);
  }
  const lower = name.toLowerCase();
  if (RESERVED.has(lower)) throw new TypeError(`the header ${quote(lower)} cannot be edited`);
  if (typeof value !== 'string' || value.length > MAX_HEADER_LENGTH || NOT_IN_VALUE.test(value)) {
    const rule = 'a string of Latin-1, with no control character, of at most 16 KiB';
    throw new TypeError(`the value of the header ${quote(lower)} must be ${rule}`);
  }
  // HTTP/2 forbids white space at either end, and HTTP/1.1 ignores it.
  return [lower, value.trim()];
}

/** Only `undefined` lets a request through, so that a `false` or a `null` cannot pass for a yes. */
function refusalOf(answer: unknown): Refusal | undefined {
  if (answer === undefined) return undefined;
  if (!isObject(answer)) throw new TypeError('it returned neither undefined nor a refusal');
  const { status, grpcStatus, headers = {}, body = '' } = answer;
  const faulty = (problem: string): TypeError => new TypeError(`its refusal needs ${problem}`);
  if (!isBetween(status, 200, 599)) throw faulty('a `status` from 200 to 599');
  if (grpcStatus !== undefined && !isBetween(grpcStatus, 1, 16)) {
    throw faulty('`grpcStatus` to be from 1 to 16');
  }
  if (typeof body !== 'string' || Buffer.byteLength(body) > MAX_BODY_BYTES) {
    throw faulty('`body` to be a string of at most 64 KiB');
  }
  if (!isObject(headers) || Symbol.iterator in headers) {
    throw faulty('`headers` to be a plain object');
  }
  // Half of a surrogate pair cannot be percent-encoded, and UTF-8 replaces it.
  const text = Buffer.from(body).toString();
  return {
    httpStatus: status,
    ...(grpcStatus && { grpcStatus }),
    message: truncate(text, MAX_DETAILS_LENGTH) || 'Refused by a filter',
    headers: Object.entries(headers).flatMap(([name, values]) =>
      [values].flat().map(value => checkHeader(name, value)),
    ),
    ...(text && { body: text }),
  };
}

function isBetween(value: unknown, min: number, max: number): value is number {
  return typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max;
}

function isThenable(value: unknown): boolean {
  return isObject(value) && typeof value.then === 'function';
}
