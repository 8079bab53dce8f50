// Linkerd's filters as plain data: what happens to a request between its route and its backend.
import type { XdsErrorCode } from '../../util/errors';
import { printable, truncate } from '../../util/text';
import { type Check, readRatio, readStatus } from './check';
import { checkEditable, type HeaderStep, readHeaderSteps } from './header-steps';
import { readRedirect, type Redirect } from './redirect';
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
  /** Of the requests, from 0 to 1. */
  readonly share: number;
  /** Set if the mesh has no answer to give, as against a policy that gives this one. */
  readonly code?: XdsErrorCode;
}

/** Each kind of route has some of these. */
export type WireFilter = Partial<
  Omit<wire.HttpRule['filters'][number], 'kind' | 'failureInjector'> &
    Omit<wire.OpaqueRule['filters'][number], 'kind'>
> & {
  readonly failureInjector?: (wire.HttpRule | wire.GrpcRule)['filters'][number]['failureInjector'];
};

const MAX_FILTERS = 100;
const MAX_MESSAGE_LENGTH = 1000;
const GRPC = {
  NOT_FOUND: 5,
  PERMISSION_DENIED: 7,
  FAILED_PRECONDITION: 9,
  INTERNAL: 13,
  UNAVAILABLE: 14,
  LAST: 16,
};

export function fault(code: XdsErrorCode, httpStatus: 404 | 500 | 502, message: string): Failure {
  const grpcStatus = { 404: GRPC.NOT_FOUND, 500: GRPC.INTERNAL, 502: GRPC.UNAVAILABLE }[httpStatus];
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
      return {
        kind: 'redirect',
        redirect: check.within('redirect', () => readRedirect(redirect, check)),
      };
    }
    if (failureInjector) {
      return check.within('failure_injector', () => readFailure(failureInjector, check));
    }
    if (filter.invalid) {
      return fault(
        'UNSUPPORTED_ACTION',
        502,
        `The route is invalid: ${text(filter.invalid.message)}`,
      );
    }
    if (!filter.forbidden) check.reject('', 'is of no known kind');
    const message = 'The route is forbidden';
    return { kind: 'fail', httpStatus: 403, grpcStatus: GRPC.PERMISSION_DENIED, message, share: 1 };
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
    return { ...common, httpStatus, grpcStatus: GRPC.FAILED_PRECONDITION };
  }
  const { code } = message;
  if (code < 1 || code > GRPC.LAST) check.reject('code', `is ${code}, not a gRPC failure`);
  return { ...common, httpStatus: 500, grpcStatus: code };
}

function text(message: string): string {
  return printable(truncate(message, MAX_MESSAGE_LENGTH));
}
