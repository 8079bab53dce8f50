// A route's filters, from the wire. Each throws on what it can't apply.
import { status } from '@grpc/grpc-js';
import { validateHeaderName, validateHeaderValue } from 'node:http';
import { grpcStatusOf } from '../../routing/filters/grpc';
import { quote } from '../../util/text';
import type { io } from '../../wire/generated/linkerd-inbound';
import type { Filter, Header } from './policy';

type WireFilter = io.linkerd.proxy.inbound.HttpRoute.Filter | io.linkerd.proxy.inbound.GrpcRoute.Filter;

/** These say where a request's body ends, and a filter that changed them could split it in two. */
const FRAMING = ['content-length', 'transfer-encoding', 'connection', 'upgrade'];

/** `prefix` is the path prefix that the rule matched by, if it did. */
export function filterOf(filter: WireFilter, prefix: string | undefined): Filter {
  const { requestHeaderModifier: edits, failureInjector: failure } = filter;
  if (edits) {
    const remove = edits.remove.map(headerName);
    return { kind: 'headers', add: headersOf(edits.add), set: headersOf(edits.set), remove };
  }
  if (failure) {
    const { numerator, denominator } = failure.ratio ?? { numerator: 1, denominator: 1 };
    if (denominator === 0) throw new Error("a failure's ratio has the denominator 0");
    const isGrpc = 'code' in failure;
    const httpStatus = isGrpc ? 500 : checkStatus(failure.status, 200, 599);
    const grpcStatus = isGrpc ? failure.code : grpcStatusOf({ httpStatus, message: '' });
    if (grpcStatus > Number(status.UNAUTHENTICATED)) throw new Error(`${grpcStatus} is not a gRPC status`);
    const answer = { httpStatus, grpcStatus, message: failure.message };
    return { kind: 'fail', share: numerator / denominator, answer };
  }
  if ('redirect' in filter && filter.redirect) return redirectOf(filter.redirect, prefix);
  throw new Error('a filter is of no known kind');
}

function redirectOf(redirect: io.linkerd.proxy.http_route.RequestRedirect, matched: string | undefined): Filter {
  const { host, port } = redirect;
  const { full, prefix } = redirect.path ?? {};
  const { registered, unregistered } = redirect.scheme ?? {};
  const scheme = unregistered ?? (registered == null ? '' : ['http', 'https'][registered]);
  if (scheme === undefined) throw new Error("a redirect's scheme is unknown");
  if (port > 65535) throw new Error(`a redirect's port is ${port}`);
  const text = full ?? prefix;
  if (/[^!-~]/.test(`${scheme}${host}${text ?? ''}`)) {
    throw new Error('a redirect has a character that a URL cannot');
  }
  if (prefix != null && matched === undefined) {
    throw new Error('a redirect replaces a prefix, and its rule matches none');
  }
  const length = prefix == null ? {} : { length: matched?.replace(/\/+$/, '').length ?? 0 };
  const path = text == null ? undefined : { text, ...length };
  const code = checkStatus(redirect.status || 301, 300, 399);
  return { kind: 'redirect', status: code, scheme, host, port, path };
}

function checkStatus(code: number, min: number, max: number): number {
  if (code >= min && code <= max) return code;
  throw new Error(`a filter's status is ${code}, not from ${min} to ${max}`);
}

function headerName(given: string): string {
  const name = given.toLowerCase();
  validateHeaderName(name);
  if (FRAMING.includes(name) || name === '__proto__') throw new Error(`a filter may not edit ${quote(name)}`);
  return name;
}

function headersOf(list: io.linkerd.proxy.http_types.Headers | null | undefined): Header[] {
  return (list?.headers ?? []).map(({ name, value }) => {
    const text = Buffer.from(value).toString('latin1');
    validateHeaderValue(name, text);
    return [headerName(name), text];
  });
}
