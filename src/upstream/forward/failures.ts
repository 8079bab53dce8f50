// Why a request has no response, and the status that Envoy gives for it.
import { EJECTED } from '../../lb/host';
import type { Loss } from '../../resources/model/http';
import { HeaderList } from '../../routing/http-headers';
import type { Failure } from '../../routing/http-response';
import { NO_HEALTHY_UPSTREAM } from '../../routing/local-response';
import { messageOf, XdsError } from '../../util/errors';
import { connectFailures, MalformedResponse, NO_ANSWER, UnprocessedRequest } from '../http/sender';
import type { TimeoutKind } from './timeouts';

/** `loss` is unset if the endpoint is not to blame, so that another attempt would do no better. */
export interface AttemptFailure extends Failure {
  readonly loss?: Loss;
  /** Envoy's name for the way in which the attempt was lost. */
  readonly resetReason?: string;
}

const INVALID_REQUEST = new Set([
  'UND_ERR_INVALID_ARG',
  'UND_ERR_NOT_SUPPORTED',
  'UND_ERR_REQ_CONTENT_LENGTH_MISMATCH',
]);

/** Node's HTTP/2 resets a stream with ENHANCE_YOUR_CALM when its headers are over a limit. */
const MALFORMED_TEXT = /^(bad response|bad upgrade)$|NGHTTP2_(PROTOCOL_ERROR|ENHANCE_YOUR_CALM)/;
/** undici gives the second for whatever it cannot parse after a `content-length`. */
const MALFORMED_CODES = new Set([
  'UND_ERR_HEADERS_OVERFLOW',
  'UND_ERR_RES_CONTENT_LENGTH_MISMATCH',
]);

const TIMEOUTS: Record<TimeoutKind, string> = {
  route: "did not finish within the route's timeout",
  answer: "was not answered within the route's timeout",
  per_try: 'was not answered within the per_try_timeout',
  per_try_idle: 'was silent for the per_try_idle_timeout',
  idle: 'was silent for the idle timeout',
  max_stream: 'outlasted the max_stream_duration',
  cluster_max_stream: "outlasted the cluster's max_stream_duration",
};

export function attemptFailure(cause: Error, sent: boolean, request: string): AttemptFailure {
  const unreached = connectFailures.get(cause);
  if (unreached) return connectFailure(unreached);
  const code = 'code' in cause ? String(cause.code) : '';
  if (INVALID_REQUEST.has(code)) return invalidRequest('the request cannot be sent', cause);
  const message = messageOf(cause);
  const malformed =
    cause instanceof MalformedResponse ||
    cause.name === 'HTTPParserError' ||
    MALFORMED_CODES.has(code) ||
    code === 'ERR_HTTP2_ERROR' ||
    MALFORMED_TEXT.test(message);
  const refused = cause instanceof UnprocessedRequest || message.includes('NGHTTP2_REFUSED_STREAM');
  return {
    error: new XdsError('UPSTREAM_FAILED', `${request} failed: ${message}`, { cause }),
    status: malformed ? 502 : 503,
    loss: refused ? 'refused_stream' : sent ? 'reset' : 'unsent',
    resetReason: malformed
      ? 'protocol error'
      : refused
        ? 'remote refused stream reset'
        : code === 'ERR_HTTP2_STREAM_ERROR'
          ? 'remote reset'
          : 'connection termination',
  };
}

function connectFailure(error: XdsError): AttemptFailure {
  const isSilent = error.message.includes(NO_ANSWER);
  const resetReason = isSilent ? 'connection timeout' : 'remote connection failure';
  return { error, status: 503, loss: 'connect_failure', resetReason };
}

/** What Envoy's answer says of a request whose last attempt was lost, if it was. */
export function resetText({ resetReason }: AttemptFailure, isRetry: boolean): string | undefined {
  if (!resetReason) return undefined;
  const which = isRetry ? 'retried and the latest reset reason' : 'reset reason';
  return `upstream connect error or disconnect/reset before headers. ${which}: ${resetReason}`;
}

/** Adds why a failure that the route's policy covers was not retried. */
export function notRetried(failure: AttemptFailure, reason: string): AttemptFailure {
  const { code, message, cause } = failure.error;
  const error = new XdsError(code, `${message}. It was not retried, because ${reason}`, { cause });
  return { ...failure, error };
}

export function invalidRequest(what: string, cause: unknown): AttemptFailure {
  const error = new XdsError('REQUEST_INVALID', `${what}: ${messageOf(cause)}`, { cause });
  return { error, status: 400 };
}

/** One of a cluster's filters has thrown. The request fails closed, and is not retried. */
export function filterFailure(cause: unknown): AttemptFailure {
  if (cause instanceof XdsError) return { error: cause, status: 503 };
  const problem = `a filter of the cluster failed: ${messageOf(cause)}`;
  return { error: new XdsError('UPSTREAM_FAILED', problem, { cause }), status: 503 };
}

/** The failure of a request whose cluster gave no endpoint. */
export function pickFailure(error: XdsError, clusterNotFoundStatus = 503): AttemptFailure {
  switch (error.code) {
    // Envoy would try such an endpoint again and fail to connect, which a policy may retry.
    case 'ENDPOINTS_UNREACHABLE':
    case 'HANDSHAKE_FAILED':
      return {
        ...connectFailure(error),
        ...(error.message.includes(EJECTED) && { text: NO_HEALTHY_UPSTREAM }),
      };
    case 'CIRCUIT_OPEN': {
      const headers = new HeaderList(['x-envoy-overloaded', 'true']);
      return { error, status: 503, headers, resetReason: 'overflow' };
    }
    default:
      return { error, status: error.stage === 'resource' ? clusterNotFoundStatus : 503 };
  }
}

/** The body of Envoy's answer to a request whose time has run out. */
export function timeoutText(kind: TimeoutKind): string {
  if (kind === 'idle') return 'stream timeout';
  if (kind === 'max_stream') return 'downstream duration timeout';
  return kind === 'cluster_max_stream'
    ? 'upstream max stream duration reached'
    : 'upstream request timeout';
}

export function timeoutError(kind: TimeoutKind, limitMs: number, request: string): XdsError {
  return new XdsError('UPSTREAM_TIMEOUT', `${request} ${TIMEOUTS[kind]} of ${limitMs} ms`);
}
