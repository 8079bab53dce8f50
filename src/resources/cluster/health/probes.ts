// What a health check sends, and what it takes for a healthy answer.
import { quote } from '../../../util/text';
import * as wire from '../../../wire/health-checks';
import { toNumber } from '../../../wire/scalars';
import { validateString } from '../../matchers';
import type { HealthCheck, HttpProbe, StatusRange, TcpProbe } from '../../model/health-checks';
import { validateAdditions } from '../../route/header-edits';
import { hostText, pathText, token } from '../../route/text';
import type { Validation } from '../../validation';
import { conceal } from './concealed';

/** The most that is sent, looked for, or read of an answer. */
export const MAX_PROBE_BYTES = 1024 * 1024;
const SEARCHED_BYTES = 1024;
const ONLY_200: readonly StatusRange[] = [{ start: 200, end: 201 }];
const METHODS_WITH_BODIES = ['POST', 'PUT', 'PATCH', 'OPTIONS'];

export function validateProbe(message: wire.HealthCheck, check: Validation): HealthCheck['probe'] {
  const { httpHealthCheck: http, grpcHealthCheck: grpc, tcpHealthCheck: tcp } = message;
  if (http) return check.within('http_health_check', () => validateHttp(http, check));
  if (tcp)
    return check.within('tcp_health_check', () => ({
      kind: 'tcp',
      ...validatePayloads(tcp, check),
    }));
  if (grpc) {
    return check.within('grpc_health_check', () => ({
      kind: 'grpc',
      host: hostText('authority', grpc.authority, check),
      serviceName: grpc.serviceName,
      addHeaders: validateAdditions('initial_metadata', grpc.initialMetadata, check),
    }));
  }
  const supported = 'http_health_check, grpc_health_check or tcp_health_check';
  if (!message.customHealthCheck) check.reject('', `needs one of ${supported}`);
  const name = quote(message.customHealthCheck.name);
  check.reject('custom_health_check', `is ${name}, which is not supported; use ${supported}`);
}

function validateHttp(message: wire.HttpHealthCheck, check: Validation): HttpProbe {
  const { codecClientType: codec, serviceNameMatcher: matcher } = message;
  const { HTTP1, HTTP2 } = wire.CodecClientType;
  if (codec !== HTTP1 && codec !== HTTP2) {
    check.reject(
      'codec_client_type',
      `is ${wire.CodecClientType[codec] ?? codec}, which is not supported; use HTTP1 or HTTP2`,
    );
  }
  const method = wire.RequestMethod[message.method || wire.RequestMethod.GET];
  if (!method || method === 'CONNECT') {
    check.reject('method', `is ${method ?? message.method}, which a health check cannot use`);
  }
  if (message.send && !METHODS_WITH_BODIES.includes(method)) {
    check.reject('send', `cannot be the body of a ${method} request`);
  }
  if (!message.path) check.reject('path', 'is required');
  const expected = validateRanges('expected_statuses', message.expectedStatuses, check);
  const searched = toNumber(message.responseBufferSize?.value ?? SEARCHED_BYTES);
  return {
    kind: 'http',
    version: codec === HTTP2 ? 'http2' : 'http1',
    usesAlpn: message.useAlpnProtocol,
    method,
    host: hostText('host', message.host, check),
    path: conceal(pathText('path', message.path, check)),
    addHeaders: validateAdditions('request_headers_to_add', message.requestHeadersToAdd, check),
    removeHeaders: check.each('request_headers_to_remove', message.requestHeadersToRemove, name =>
      token('', name, check).toLowerCase(),
    ),
    ...validatePayloads(message, check),
    searchedBytes: Math.min(searched || Infinity, MAX_PROBE_BYTES),
    expected: expected.length > 0 ? expected : ONLY_200,
    retriable: validateRanges('retriable_statuses', message.retriableStatuses, check),
    serviceName: matcher
      ? check.within('service_name_matcher', () => validateString(matcher, check))
      : undefined,
  };
}

function validateRanges(
  field: string,
  ranges: wire.HttpHealthCheck['expectedStatuses'],
  check: Validation,
): readonly StatusRange[] {
  return check.each(field, ranges, range => {
    const [start, end] = [toNumber(range.start), toNumber(range.end)];
    if (start < 100 || start >= end || end > 600) {
      check.reject('', `is [${start}, ${end}), which is not a range within [100, 600)`);
    }
    return { start, end };
  });
}

function validatePayloads(
  { send, receive }: Pick<wire.HttpHealthCheck, 'send' | 'receive'>,
  check: Validation,
): Pick<TcpProbe, 'send' | 'receive'> {
  return {
    send: send ? conceal(check.within('send', () => validatePayload(send, check))) : undefined,
    receive: conceal(check.each('receive', receive, each => validatePayload(each, check))),
  };
}

function validatePayload({ text, binary }: wire.Payload, check: Validation): Uint8Array {
  if (text && (text.length % 2 === 1 || /[^\da-f]/i.test(text))) {
    check.reject('text', 'is not hexadecimal, with two digits for each byte');
  }
  // A copy, so that the response that it came in can be freed.
  const bytes = text ? Buffer.from(text, 'hex') : Buffer.from(binary ?? []);
  if (bytes.length === 0) check.reject('', 'needs `text` or `binary`');
  if (bytes.length > MAX_PROBE_BYTES)
    check.reject('', `is over the limit of ${MAX_PROBE_BYTES} bytes`);
  return bytes;
}
