import { printable } from './text';

/** The step of a request's way at which something broke. */
export type XdsErrorStage =
  'bootstrap' | 'connection' | 'resource' | 'route' | 'endpoint' | 'identity' | 'policy';

const STAGES = {
  BOOTSTRAP_MISSING: 'bootstrap',
  BOOTSTRAP_INVALID: 'bootstrap',
  TARGET_INVALID: 'bootstrap',
  SERVER_UNREACHABLE: 'connection',
  STREAM_FAILED: 'connection',
  FILE_UNUSABLE: 'connection',
  POLL_FAILED: 'connection',
  CLIENT_CLOSED: 'connection',
  UNSUPPORTED_VERSION: 'resource',
  AUTHORITY_UNKNOWN: 'resource',
  NO_SOURCE: 'resource',
  RESOURCE_INVALID: 'resource',
  RESOURCE_NOT_FOUND: 'resource',
  RESOURCE_REMOVED: 'resource',
  RESOURCE_EXPIRED: 'resource',
  RESOURCE_TIMEOUT: 'resource',
  RESOURCE_UNAVAILABLE: 'resource',
  LISTENER_MISMATCH: 'resource',
  WAIT_ABORTED: 'resource',
  NO_SCOPE: 'route',
  NO_VIRTUAL_HOST: 'route',
  NO_ROUTE: 'route',
  UNSUPPORTED_ACTION: 'route',
  REQUEST_INVALID: 'route',
  DNS_FAILED: 'endpoint',
  NO_ENDPOINTS: 'endpoint',
  NO_HEALTHY_ENDPOINTS: 'endpoint',
  ENDPOINTS_UNREACHABLE: 'endpoint',
  UPSTREAM_FAILED: 'endpoint',
  UPSTREAM_TIMEOUT: 'endpoint',
  CERTIFICATE_UNAVAILABLE: 'identity',
  HANDSHAKE_FAILED: 'identity',
  DROPPED: 'policy',
  CIRCUIT_OPEN: 'policy',
  POLICY_FAILED: 'policy',
  FILTER_FAILED: 'policy',
} as const satisfies Record<string, XdsErrorStage>;

export type XdsErrorCode = keyof typeof STAGES;

/** Every failure that xds-mesh reports. Branch on `code` or `stage`; the message is for people. */
export class XdsError extends Error {
  override readonly name = 'XdsError';
  readonly code: XdsErrorCode;
  readonly stage: XdsErrorStage;

  constructor(code: XdsErrorCode, message: string, options?: { cause?: unknown }) {
    super(printable(message), options);
    this.code = code;
    this.stage = STAGES[code];
  }
}

/** Whether an error says only that a source is out of reach, and nothing about a resource. */
export function isOutage(error: XdsError | undefined): boolean {
  if (error?.code !== 'RESOURCE_TIMEOUT') return error?.stage === 'connection';
  return error.cause instanceof XdsError && isOutage(error.cause);
}

/** The message of anything that was thrown. */
export function messageOf(error: unknown): string {
  try {
    return String(error instanceof Error ? error.message : error);
  } catch {
    return 'a value that cannot be printed';
  }
}
