// Linkerd's filters as plain data: what happens to a request between its route and its backend.
import { headerText, hostText, pathText, token } from '../../resources/route/reading';
import { NONE, type Validation } from '../../resources/validation';
import type { XdsErrorCode } from '../../util/errors';
import { UNAVAILABLE } from '../../util/protocol';
import { printable, quote, truncate } from '../../util/text';
import { asBuffer } from '../../wire/scalars';
import { type Check, readRatio, readStatus } from './check';
import type * as wire from './wire';

export type Step =
  | { readonly kind: 'request' | 'response'; readonly edits: readonly HeaderStep[] }
  | { readonly kind: 'redirect'; readonly redirect: Redirect }
  | Failure;

export interface Failure {
  readonly kind: 'fail';
  readonly httpStatus: number;
  readonly grpcStatus: number;
  readonly message: string;
  /** The share of requests that fail, from 0 to 1. */
  readonly share: number;
  /** Set if the mesh has no answer to give, as against a policy that gives this one. */
  readonly code?: XdsErrorCode;
}

/** A filter of any kind of route. Each kind has only some of these fields. */
export type WireFilter = Partial<
  Omit<wire.HttpRule['filters'][number], 'kind' | 'failureInjector'> &
    Omit<wire.OpaqueRule['filters'][number], 'kind'>
> & {
  readonly failureInjector?: wire.Rule['filters'][number]['failureInjector'];
};

const MAX_FILTERS = 100;
const MAX_MESSAGE_LENGTH = 1000;
const NOT_FOUND = 5;
const PERMISSION_DENIED = 7;
const FAILED_PRECONDITION = 9;
const INTERNAL = 13;
const LAST_STATUS = 16;

export function fault(code: XdsErrorCode, httpStatus: 404 | 500 | 502, message: string): Failure {
  const grpcStatus = { 404: NOT_FOUND, 500: INTERNAL, 502: UNAVAILABLE }[httpStatus];
  return { kind: 'fail', httpStatus, grpcStatus, message, share: 1, code };
}

/** Takes the place of a setting that a sidecar would follow and we cannot. */
export function unsupported(problem: string): Failure {
  return fault('UNSUPPORTED_ACTION', 500, `The route cannot be followed: ${problem}`);
}

export function readSteps(filters: readonly WireFilter[], check: Check): readonly Step[] {
  if (filters.length > MAX_FILTERS) check.reject('filters', `are over the limit of ${MAX_FILTERS}`);
  return check.each('filters', filters, (filter): Step => {
    const { requestHeaderModifier: request, responseHeaderModifier: response } = filter;
    const { redirect, failureInjector } = filter;
    if (request) return readModifier('request', request, check);
    if (response) return readModifier('response', response, check);
    if (redirect) {
      const read = check.within('redirect', () => readRedirect(redirect, check));
      return { kind: 'redirect', redirect: read };
    }
    if (failureInjector) {
      return check.within('failure_injector', () => readFailure(failureInjector, check));
    }
    if (filter.invalid) {
      const problem = `The route is invalid: ${text(filter.invalid.message)}`;
      return fault('UNSUPPORTED_ACTION', 502, problem);
    }
    if (!filter.forbidden) check.reject('', 'is of no known kind');
    const message = 'The route is forbidden';
    return { kind: 'fail', httpStatus: 403, grpcStatus: PERMISSION_DENIED, message, share: 1 };
  });
}

function readModifier(
  kind: 'request' | 'response',
  message: wire.HeaderModifier,
  check: Check,
): Step {
  return check.within(`${kind}_header_modifier`, () => {
    const edits = readHeaderSteps(message, check);
    return check.tolerate(
      'its requests fail',
      () => (checkEditable(edits, kind === 'request', check), { kind, edits }),
      unsupported,
    );
  });
}

function readFailure(message: NonNullable<WireFilter['failureInjector']>, check: Check): Failure {
  const share = readRatio(message.ratio, check);
  const common = { kind: 'fail', message: text(message.message), share } as const;
  if ('status' in message) {
    // What a caller's sidecar gives a gRPC call that an HTTP route fails, whatever the status.
    const httpStatus = readStatus('status', message.status, check);
    return { ...common, httpStatus, grpcStatus: FAILED_PRECONDITION };
  }
  const { code } = message;
  if (code < 1 || code > LAST_STATUS) check.reject('code', `is ${code}, not a gRPC failure`);
  return { ...common, httpStatus: 500, grpcStatus: code };
}

function text(message: string): string {
  return printable(truncate(message, MAX_MESSAGE_LENGTH));
}

/** `name` is in lower case. `value` has a character for each byte, and none in a removal. */
export interface HeaderStep {
  readonly kind: 'add' | 'set' | 'remove';
  readonly name: string;
  readonly value: string;
}

/** Changing one of these would change where a message ends, or what becomes of its connection. */
const FRAMING =
  /^(content-length|transfer-encoding|connection|keep-alive|proxy-connection|upgrade|te|expect|http2-settings)$/;

/** Throws if one of `edits` cannot be made. A request's host can only be set. */
function checkEditable(edits: readonly HeaderStep[], isRequest: boolean, check: Validation): void {
  for (const { kind, name, value } of edits) {
    const isHost = isRequest && name === 'host';
    if (isHost && kind === 'set' && hostText(kind, value, check)) continue;
    if (isHost || FRAMING.test(name)) {
      check.reject(kind, `has ${quote(name)}, which a route may not change in that way`);
    }
  }
}

/** The edits are in Linkerd's order: additions, then replacements, then removals. */
function readHeaderSteps(message: wire.HeaderModifier, check: Validation): HeaderStep[] {
  const readName = (field: string, text: string): string => token(field, text, check).toLowerCase();
  const edits = (['add', 'set'] as const).flatMap(kind =>
    check.each(`${kind}.headers`, message[kind]?.headers ?? NONE, header => ({
      kind,
      name: readName('name', header.name),
      value: headerText('value', asBuffer(header.value).toString(), check),
    })),
  );
  const removals = check.each('remove', message.remove, name => readName('', name));
  return [...edits, ...removals.map(name => ({ kind: 'remove' as const, name, value: '' }))];
}

/** What is unset stays as the request has it. */
export interface Redirect {
  readonly status: number;
  readonly scheme: string | undefined;
  readonly host: string | undefined;
  readonly port: number | undefined;
  /** Replaces the path and the query. */
  readonly full: string | undefined;
  /** Replaces the prefix that the route matched. */
  readonly prefix: string | undefined;
}

interface Origin {
  readonly scheme: string;
  readonly authority: string;
  readonly path: string;
  readonly search: string;
}

const SCHEMES = ['http', 'https'];
const DEFAULT_PORTS: Readonly<Record<string, number | undefined>> = { http: 80, https: 443 };

function readRedirect(message: wire.Redirect, check: Validation): Redirect {
  const { scheme: given, port, path } = message;
  const scheme = given ? (given.unregistered ?? SCHEMES[given.registered ?? -1] ?? '') : undefined;
  if (scheme !== undefined && !/^[a-z][a-z\d+.-]{0,63}$/i.test(scheme)) {
    check.reject('scheme', 'is not a valid scheme');
  }
  if (port > 65535) check.reject('port', `is ${port}, above 65535`);
  const readPath = (kind: 'full' | 'prefix'): string | undefined => {
    if (path?.replace !== kind) return undefined;
    const text = path[kind] ?? '';
    if (!text.startsWith('/')) check.reject(`path.${kind}`, 'does not begin with a slash');
    return pathText(`path.${kind}`, text, check);
  };
  return {
    status: readStatus('status', message.status || 301, check),
    scheme,
    host: hostText('host', message.host, check),
    port: port || undefined,
    full: readPath('full'),
    prefix: readPath('prefix'),
  };
}

/** Gives undefined for the request's own URL, since Linkerd then forwards the request instead. */
export function locationOf(
  redirect: Redirect,
  from: Origin,
  prefixLength: number,
): string | undefined {
  const scheme = redirect.scheme ?? from.scheme;
  let target = redirect.full ?? from.path + from.search;
  if (redirect.prefix !== undefined) {
    const rest = from.path.slice(prefixLength);
    const tail = rest === '' || rest.startsWith('/') ? rest : `/${rest}`;
    const head =
      tail && redirect.prefix.endsWith('/') ? redirect.prefix.slice(0, -1) : redirect.prefix;
    target = head + tail + from.search;
  }
  const location = `${scheme}://${authorityOf(redirect, scheme, from.authority)}${target}`;
  const here = `${from.scheme}://${from.authority}${from.path}${from.search}`;
  return location === here ? undefined : location;
}

function authorityOf({ host, port }: Redirect, scheme: string, authority: string): string {
  if (host && port) return `${host}:${port}`;
  if (!host && !port) return authority;
  const oldPort = /:(\d+)$/.exec(authority);
  const name = host ?? authority.slice(0, oldPort?.index);
  const number = port ?? Number(oldPort?.[1]);
  return !number || number === DEFAULT_PORTS[scheme] ? name : `${name}:${number}`;
}
