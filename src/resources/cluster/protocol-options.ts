// The options of TCP and HTTP that clusters and Listeners share.
import type { envoy } from '../../wire/generated/config';
import { typeNameOf } from '../../wire/scalars';
import { validateString } from '../matchers';
import type { Http1Options, Http2Keepalive, HttpLimits, TcpKeepalive } from '../model/connections';
import { wrongType } from '../type-url';
import type { Validation } from '../validation';

type Optional<Message> = Message | null | undefined;

const JITTER_PERCENT = 15;
const MAX_HEADERS_KB = 8192;
const PRESERVE_CASE =
  'envoy.extensions.http.header_formatters.preserve_case.v3.PreserveCaseFormatterConfig';

/** Gives undefined if no PING would ever be sent. */
export function validateHttp2Keepalive(
  field: string,
  message: Optional<envoy.config.core.v3.KeepaliveSettings>,
  check: Validation,
): Http2Keepalive | undefined {
  if (!message) return undefined;
  return check.within(field, () => {
    const timeoutMs = check.duration('timeout', message.timeout) ?? 0;
    if (timeoutMs < 1) check.reject('timeout', 'must be at least 1 ms');
    const intervalMs = check.duration('interval', message.interval) ?? 0;
    const idleIntervalMs =
      check.duration('connection_idle_interval', message.connectionIdleInterval) ?? 0;
    const jitter = check.percent(
      'interval_jitter',
      message.intervalJitter?.value ?? JITTER_PERCENT,
    );
    if (!intervalMs && !idleIntervalMs) return undefined;
    return { intervalMs, jitter, timeoutMs, idleIntervalMs, whileIdle: true };
  });
}

/** A zero in any of its fields turns it off. */
export function tcpKeepaliveOf(
  message: Optional<envoy.config.core.v3.TcpKeepalive>,
): TcpKeepalive | undefined {
  if (!message) return undefined;
  const time = message.keepaliveTime?.value;
  const interval = message.keepaliveInterval?.value;
  const probes = message.keepaliveProbes?.value;
  if (time === 0 || interval === 0 || probes === 0) return undefined;
  return { timeMs: time && time * 1000, intervalMs: interval && interval * 1000, probes };
}

export function validateHttpLimits(
  field: string,
  message: Optional<envoy.config.core.v3.HttpProtocolOptions>,
  check: Validation,
): HttpLimits {
  if (!message) return {};
  return check.within(field, () => {
    const maxHeadersCount = message.maxHeadersCount?.value;
    if (maxHeadersCount === 0) check.reject('max_headers_count', 'is 0, but must be at least 1');
    const kb = message.maxResponseHeadersKb?.value;
    if (kb !== undefined && (kb < 1 || kb > MAX_HEADERS_KB)) {
      check.reject('max_response_headers_kb', `is ${kb}, not from 1 to ${MAX_HEADERS_KB}`);
    }
    // Kuma sends a duration of zero for no limit, which is how Envoy reads it.
    return {
      maxHeadersCount,
      maxResponseHeadersBytes: kb && kb * 1024,
      maxConnectionDurationMs:
        check.duration('max_connection_duration', message.maxConnectionDuration) || undefined,
      maxStreamDurationMs:
        check.duration('max_stream_duration', message.maxStreamDuration) || undefined,
    };
  });
}

export function validateHttp1Options(
  field: string,
  message: Optional<envoy.config.core.v3.Http1ProtocolOptions>,
  check: Validation,
): Http1Options | undefined {
  if (!message) return undefined;
  return check.within(field, () => ({
    enableTrailers: message.enableTrailers,
    headerCase: validateHeaderCase(message.headerKeyFormat, check),
    allowChunkedLength: message.allowChunkedLength,
    sendFullyQualifiedUrl: message.sendFullyQualifiedUrl,
    allowAbsoluteUrl: message.allowAbsoluteUrl?.value ?? true,
    allowCustomMethods: message.allowCustomMethods,
    acceptHttp10: message.acceptHttp_10,
    defaultHostForHttp10: message.defaultHostForHttp_10,
    ignoredUpgrades: check.each('ignore_http_11_upgrade', message.ignoreHttp_11Upgrade, matcher =>
      validateString(matcher, check),
    ),
  }));
}

function validateHeaderCase(
  format: envoy.config.core.v3.Http1ProtocolOptions['headerKeyFormat'],
  check: Validation,
): Http1Options['headerCase'] {
  if (!format?.statefulFormatter) return format?.properCaseWords ? 'proper' : 'lower';
  const field = 'header_key_format.stateful_formatter.typed_config';
  const any = format.statefulFormatter.typedConfig ?? check.reject(field, 'is required');
  if (typeNameOf(any.type_url) !== PRESERVE_CASE) {
    check.refuse(field, wrongType(any.type_url, 'but must be a PreserveCaseFormatterConfig'));
  }
  // Its own fields concern the reason phrase, and the case of headers that a proxy adds.
  if (any.value.length > 0) check.skip(field);
  return 'preserve';
}
