import type { HttpProbe, StatusRange } from '../../resources/model/health-checks';
import { matchesString } from '../../resources/string-match';
import { AlpnClient } from './alpn-client';
import { Http1Client } from './http1-client';
import { Http2Client } from './http2-client';
import { PayloadSearch } from './payload-search';
import { ASKED_TO_LEAVE, failed, PASSED, type Probe, type ProbeTarget, type Result } from './probe';
import { addHeaders, hostOf, type Request, type Response, USER_AGENT } from './request';

/** A body up to this size is read to its end, so that the connection can be used again. */
const DRAINED_BYTES = 64 * 1024;
const SERVICE_NAME = 'x-envoy-upstream-healthchecked-cluster';

export function httpProbe(config: HttpProbe, target: ProbeTarget): Probe {
  const Kind = config.version === 'http2' ? Http2Client : Http1Client;
  const client = config.usesAlpn ? new AlpnClient(target, config.version) : new Kind(target);
  const body = config.send?.value;
  const own = new Map(
    config.removeHeaders.includes('user-agent') ? [] : [['user-agent', USER_AGENT]],
  );
  if (body) own.set('content-length', String(body.length));
  const request: Request = {
    method: config.method,
    host: hostOf(config.host, target),
    path: config.path.value,
    headers: addHeaders(own, config.addHeaders, target),
    body,
    limit: Math.max(config.receive.value.length > 0 ? config.searchedBytes : 0, DRAINED_BYTES),
  };
  return {
    run: async signal => judge(config, await client.send(request, signal)),
    disconnect: () => client.disconnect(),
  };
}

function judge(config: HttpProbe, { status, headers, body }: Response): Result {
  const isIn = (ranges: readonly StatusRange[]): boolean =>
    ranges.some(({ start, end }) => status >= start && status < end);
  const search = new PayloadSearch(config.receive.value);
  search.add(body.subarray(0, config.searchedBytes));
  if (!isIn(config.expected) || !search.isDone) {
    if ('x-envoy-immediate-health-check-fail' in headers) return ASKED_TO_LEAVE;
    return isIn(config.expected)
      ? failed(`the first ${config.searchedBytes} bytes of its body lack what \`receive\` expects`)
      : failed(`it answered with HTTP status ${status}`, search.isDone && isIn(config.retriable));
  }
  if (
    config.serviceName &&
    !matchesString(config.serviceName, String(headers[SERVICE_NAME] ?? ''))
  ) {
    return failed(`its ${SERVICE_NAME} does not match service_name_matcher`);
  }
  return 'x-envoy-degraded' in headers ? { health: 'DEGRADED' } : PASSED;
}
