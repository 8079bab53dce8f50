// Fault injection (gRFC A33).
import { validateHeader } from '../resources/matchers';
import type { ValueMatcher } from '../resources/model/matchers';
import { decodeDeferred, tolerantly } from '../resources/route/reading';
import type { Validation } from '../resources/validation';
import { matchesHeader } from '../routing/match';
import type { RouteRequest } from '../routing/request';
import { filterFailure, type Refusal, type Stream } from '../routing/stream';
import { holdProcess } from '../util/clock';
import type { RuntimeSnapshot } from '../util/environment';
import { statusName } from '../util/protocol';
import type * as wire from '../wire/config';
import { envoy } from '../wire/generated/fault';
import { envoy as deferred } from '../wire/generated/fault-scope';
import type { FilterType, Forecast, Verdict } from './filter';

const { HTTPFault } = envoy.extensions.filters.http.fault.v3;
const DELAY_HEADER = 'x-envoy-fault-delay-request';
const ABORT_HEADER = 'x-envoy-fault-abort-request';
const GRPC_ABORT_HEADER = 'x-envoy-fault-abort-grpc-request';
const RATE_HEADER = 'x-envoy-fault-throughput-response';
const ABORT_BODY = 'fault filter abort';
const UNKNOWN = 2;
const LAST_GRPC_STATUS = 16;

/** What to inject, and into which share of requests. */
interface Fault<T> {
  readonly value: T | 'header';
  /** From 0 to 1. */
  readonly fraction: number;
  /** What a percentage header is a share of. */
  readonly denominator: number;
}

interface FaultConfig {
  /** In milliseconds. */
  readonly delay: Fault<number> | undefined;
  readonly abort: Fault<Refusal> | undefined;
  readonly abortBody: string;
  /** Of the response's body, in KiB each second. */
  readonly rate: Fault<number> | undefined;
  readonly maxActive: number | undefined;
  /** The requests that it is for, or why that cannot be told. Unset is all. */
  readonly scope: FaultScope | string | undefined;
  /** The runtime keys that override these. */
  readonly keys: Readonly<Record<Setting, string>>;
}

type Setting =
  'delayShare' | 'delayMs' | 'abortShare' | 'httpStatus' | 'grpcStatus' | 'rateShare' | 'maxActive';
type Overrides = Readonly<Record<Setting, number | undefined>>;

/** The limit is on the whole process, across clients and channels. */
let activeFaults = 0;

export const fault: FilterType<FaultConfig> = {
  type: 'envoy.extensions.filters.http.fault.v3.HTTPFault',
  responseFlag: 'FI',
  sides: ['outbound', 'inbound'],
  parse(bytes, check) {
    const message = check.decode(HTTPFault, bytes);
    const { delay, abort, responseRateLimit: rate, maxActiveFaults } = message;
    const delayMs = delay?.headerDelay
      ? 'header'
      : check.duration('delay.fixed_delay', delay?.fixedDelay);
    const refusal = abort?.headerAbort ? 'header' : abortWith(abort?.httpStatus, abort?.grpcStatus);
    if (abort && !refusal) {
      if (check.rules.validatesProxySettings) check.reject('abort', 'has no usable status');
      check.skip('abort');
    }
    const kibps = rate?.headerLimit ? 'header' : Number(rate?.fixedLimit?.limitKbps.toString());
    return {
      delay: faultOf('delay', delayMs, delay?.percentage, check),
      abort: faultOf('abort', refusal, abort?.percentage, check),
      abortBody: abort?.responseBody ?? '',
      rate: faultOf('response_rate_limit', kibps, rate?.percentage, check),
      maxActive: maxActiveFaults?.value,
      scope: message.deferred.length > 0 ? validateScope(message, check) : undefined,
      keys: {
        delayShare: message.delayPercentRuntime || 'fault.http.delay.fixed_delay_percent',
        delayMs: message.delayDurationRuntime || 'fault.http.delay.fixed_duration_ms',
        abortShare: message.abortPercentRuntime || 'fault.http.abort.abort_percent',
        httpStatus: message.abortHttpStatusRuntime || 'fault.http.abort.http_status',
        grpcStatus: message.abortGrpcStatusRuntime || 'fault.http.abort.grpc_status',
        rateShare:
          message.responseRateLimitPercentRuntime || 'fault.http.rate_limit.response_percent',
        maxActive: message.maxActiveFaultsRuntime || 'fault.http.max_active_faults',
      },
    };
  },
  create(config, { runtime }) {
    const { delay, abort, rate, keys, scope } = config;
    const overrides = overridesIn(runtime, keys);
    const delays = delay && (overrides.delayShare ?? delay.fraction) > 0;
    const aborts = abort && (overrides.abortShare ?? abort.fraction) > 0;
    const slows = rate && (overrides.rateShare ?? rate.fraction) > 0;
    if (!delays && !aborts && !slows) return undefined;
    if (typeof scope === 'string') {
      const onRequest = (): Refusal =>
        filterFailure(`The fault filter cannot tell which requests it is for: ${scope}`);
      return { onRequest, foresee: () => ({ refusal: { value: onRequest(), share: 1 } }) };
    }
    const isCovered = (stream: Stream): boolean => !scope || covers(scope, stream);
    return {
      onRequest: stream => (isCovered(stream) ? inject(config, overrides, stream) : undefined),
      foresee: stream => (isCovered(stream) ? forecast(config, overrides, stream.request) : {}),
    };
  },
};

function overridesIn(runtime: RuntimeSnapshot | undefined, keys: FaultConfig['keys']): Overrides {
  return {
    delayShare: runtime?.fraction(keys.delayShare),
    delayMs: runtime?.integer(keys.delayMs),
    abortShare: runtime?.fraction(keys.abortShare),
    httpStatus: runtime?.integer(keys.httpStatus),
    grpcStatus: runtime?.integer(keys.grpcStatus),
    rateShare: runtime?.fraction(keys.rateShare),
    maxActive: runtime?.integer(keys.maxActive),
  };
}

function faultOf<T>(
  field: string,
  value: T | 'header' | undefined,
  percentage: wire.FractionalPercent | null | undefined,
  check: Validation,
): Fault<T> | undefined {
  if (!value) return undefined;
  const fraction = check.fraction(`${field}.percentage`, percentage);
  return { value, fraction, denominator: 100 ** ((percentage?.denominator ?? 0) + 1) };
}

/** Undefined if there is no status, or an HTTP one that no response can have. */
function abortWith(
  httpStatus: number | null | undefined,
  grpcStatus: number | null | undefined,
): Refusal | undefined {
  const message = (status: string): string => `Aborted by fault injection, with ${status}`;
  if (httpStatus != null) {
    if (httpStatus < 200 || httpStatus >= 600) return undefined;
    return { httpStatus, body: ABORT_BODY, message: message(`HTTP status ${httpStatus}`) };
  }
  if (grpcStatus == null) return undefined;
  const code = grpcStatus > LAST_GRPC_STATUS ? UNKNOWN : grpcStatus;
  return { grpcStatus: code, body: ABORT_BODY, message: message(statusName(code)) };
}

function inject(
  { delay, abort, abortBody, rate, maxActive = Infinity }: FaultConfig,
  overrides: Overrides,
  stream: Stream,
): Verdict {
  if (activeFaults >= (overrides.maxActive ?? maxActive)) return undefined;
  const drawnMs = draw(delay, overrides.delayShare, stream, DELAY_HEADER, delayInHeaders);
  const drawn = draw(abort, overrides.abortShare, stream, ABORT_HEADER, abortInHeaders);
  const delayMs = drawnMs && (overrides.delayMs ?? drawnMs);
  let refusal = drawn && withStatus(drawn, overrides);
  if (refusal && abortBody) refusal = { ...refusal, body: abortBody, message: abortBody };
  const kibps = draw(rate, overrides.rateShare, stream, RATE_HEADER, rateInHeaders);
  if (kibps && !refusal) slowDown(kibps, stream);
  if (delayMs) stream.traffic?.flag('DI');
  return delayMs ? wait(delayMs, stream).then(() => refusal) : refusal;
}

function slowDown(kibps: number, stream: Stream): void {
  activeFaults++;
  stream.onEnd(() => activeFaults--);
  stream.paceResponse(pacer(kibps * 1024, stream));
}

/** Each piece of a body is held for as long as it would take to send. */
function pacer(bytesPerSecond: number, stream: Stream): (bytes: number) => Promise<void> {
  const { clock } = stream.env;
  let dueAt = 0;
  let release: (() => void) | undefined;
  stream.onEnd(() => release?.());
  return bytes =>
    new Promise(resolve => {
      dueAt = Math.max(dueAt, clock.now()) + (1000 * bytes) / bytesPerSecond;
      const hold = holdProcess();
      const timer = clock.after(dueAt - clock.now(), () => release?.());
      release = () => {
        release = undefined;
        timer.cancel();
        hold.cancel();
        resolve();
      };
    });
}

/** As in Envoy, a key replaces a status of its own kind, and no other. */
function withStatus(refusal: Refusal, { httpStatus, grpcStatus }: Overrides): Refusal {
  const isHttp = refusal.httpStatus !== undefined;
  return (isHttp ? abortWith(httpStatus, undefined) : abortWith(undefined, grpcStatus)) ?? refusal;
}

function forecast(config: FaultConfig, overrides: Overrides, request: RouteRequest): Forecast {
  if (activeFaults >= (overrides.maxActive ?? config.maxActive ?? Infinity)) return {};
  const delay = odds(config.delay, overrides.delayShare, request, DELAY_HEADER, delayInHeaders);
  const abort = odds(config.abort, overrides.abortShare, request, ABORT_HEADER, abortInHeaders);
  return {
    delayMs: delay && { ...delay, value: overrides.delayMs ?? delay.value },
    refusal: abort && { ...abort, value: withStatus(abort.value, overrides) },
  };
}

/** A delay and an abort are drawn independently. */
function draw<T>(
  fault: Fault<T> | undefined,
  runtimeShare: number | undefined,
  { request, env }: Stream,
  header: string,
  fromHeaders: (request: RouteRequest) => T | undefined,
): T | undefined {
  const found = odds(fault, runtimeShare, request, header, fromHeaders);
  return found && env.random() < found.share ? found.value : undefined;
}

/** Every percentage is applied here. */
function odds<T>(
  fault: Fault<T> | undefined,
  runtimeShare: number | undefined,
  request: RouteRequest,
  header: string,
  fromHeaders: (request: RouteRequest) => T | undefined,
): { value: T; share: number } | undefined {
  if (!fault) return undefined;
  if (fault.value !== 'header')
    return { value: fault.value, share: runtimeShare ?? fault.fraction };
  const value = fromHeaders(request);
  // A header can lower the configured share, and never raise it. The runtime overrides both.
  const asked = (numberIn(request, `${header}-percentage`) ?? Infinity) / fault.denominator;
  return value ? { value, share: runtimeShare ?? Math.min(asked, fault.fraction) } : undefined;
}

function delayInHeaders(request: RouteRequest): number | undefined {
  return numberIn(request, DELAY_HEADER);
}

function rateInHeaders(request: RouteRequest): number | undefined {
  return numberIn(request, RATE_HEADER);
}

function abortInHeaders(request: RouteRequest): Refusal | undefined {
  return (
    abortWith(numberIn(request, ABORT_HEADER), undefined) ??
    abortWith(undefined, numberIn(request, GRPC_ABORT_HEADER))
  );
}

/** An invalid header is ignored. Of repeated ones the last counts, as in grpc-go. */
function numberIn(request: RouteRequest, name: string): number | undefined {
  const values = request.header(name) ?? '';
  const last = values.slice(values.lastIndexOf(',') + 1).trim();
  return /^\d{1,15}$/.test(last) ? Number(last) : undefined;
}

/** Resolves after the delay, or as soon as the request ends. */
function wait(delayMs: number, stream: Stream): Promise<void> {
  return new Promise(resolve => {
    let waiting = true;
    const finish = (): void => {
      if (!waiting) return;
      waiting = false;
      activeFaults--;
      timer.cancel();
      hold.cancel();
      resolve();
    };
    activeFaults++;
    const hold = holdProcess();
    const timer = stream.env.clock.after(delayMs, finish);
    stream.onEnd(finish);
  });
}

/** The settings that narrow a fault to some requests. */
interface FaultScope {
  /** Empty is any. */
  readonly cluster: string;
  readonly nodes: readonly string[];
  readonly headers: readonly ValueMatcher[];
}

/** A string says why it cannot be honoured. */
function validateScope(
  outer: { readonly deferred: readonly Uint8Array[] },
  check: Validation,
): FaultScope | string | undefined {
  const { value, problem } = tolerantly(
    check,
    () => {
      const message = decodeDeferred(
        deferred.extensions.filters.http.fault.v3.HTTPFault,
        outer,
        check,
      );
      const headers = message.headers as wire.HeaderMatcher[];
      return {
        cluster: message.upstreamCluster,
        nodes: message.downstreamNodes,
        headers: check.each('headers', headers, header => validateHeader(header, check)),
      };
    },
    'requests',
  );
  return value ?? problem;
}

function covers({ cluster, nodes, headers }: FaultScope, stream: Stream): boolean {
  const { request, route } = stream;
  if (cluster && cluster !== route?.cluster) return false;
  const node = request.header('x-envoy-downstream-service-node');
  if (nodes.length > 0 && (node === undefined || !nodes.includes(node))) return false;
  return headers.every(header => matchesHeader(header, request));
}
