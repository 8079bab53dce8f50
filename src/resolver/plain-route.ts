// The timeouts and retry rules of a route that is not Envoy's, for gRPC calls. grpc-js has only a
// deadline and a list of codes, so each attempt's stream is watched here.
import { type ChannelOptions, type experimental, status } from '@grpc/grpc-js';
import type { Clock, Timer } from '../util/clock';
import type { RoutedCall } from './call';
import type { RoutePlan } from './route-plan';

type Subchannel = experimental.SubchannelInterface;
type RealSubchannel = ReturnType<Subchannel['getRealSubchannel']>;
type Timeout = 'answer' | 'response' | 'idle' | 'retry';

/** What a call's attempts share. */
interface Progress {
  readonly startedAt: number;
  requestEndedAt: number | undefined;
  attempts: number;
}

/** grpc-js's default for `grpc-node.retry_max_attempts_limit`. */
const MAX_ATTEMPTS = 5;

const progressByCall = new WeakMap<RoutedCall, Progress>();

/** A subchannel whose next stream, which is an attempt of `call`, keeps to the rules of `plan`. */
export function withRouteRules(
  subchannel: Subchannel,
  call: RoutedCall,
  { action: { http = {} }, route, methodConfig }: RoutePlan,
  options: ChannelOptions,
  clock: Clock,
): Subchannel {
  const real = subchannel.getRealSubchannel();
  const { retryPolicy } = methodConfig;
  const { rules, perTryMs } = http.retry ?? {};
  const limit = Number(options['grpc-node.retry_max_attempts_limit'] ?? MAX_ATTEMPTS);
  const maxAttempts =
    options['grpc.enable_retries'] === 0 ? 1 : Math.min(retryPolicy?.maxAttempts ?? 1, limit);

  const createCall: RealSubchannel['createCall'] = (metadata, host, method, listener, ...rest) => {
    const progress = progressByCall.get(call) ?? {
      startedAt: clock.now(),
      requestEndedAt: undefined,
      attempts: 0,
    };
    progressByCall.set(call, progress);
    const timers = new Map<Timeout, Timer>();
    let expired: Timeout | undefined;
    let [isAnswered, isOver, sentBytes] = [false, false, 0];
    const canRetry = (): boolean =>
      !isAnswered &&
      progress.attempts < maxAttempts &&
      progress.requestEndedAt !== undefined &&
      sentBytes <= (route.http?.bufferLimitBytes ?? Infinity);
    const start = (timeout: Timeout, limitMs: number | undefined, since?: number): void => {
      if (!limitMs || isOver) return;
      timers.get(timeout)?.cancel();
      const leftMs = since === undefined ? limitMs : Math.max(since + limitMs - clock.now(), 0);
      const expire = (): void => {
        expired ??= timeout;
        const details = `Deadline exceeded after the route's ${timeout} timeout of ${limitMs} ms`;
        stream.cancelWithStatus(status.DEADLINE_EXCEEDED, details);
      };
      timers.set(timeout, clock.after(leftMs, expire));
    };
    const isRetried = (code: status): boolean => {
      const hasFailed = expired
        ? expired === 'retry'
        : code !== status.OK && rules?.coversResponse(200, String(code));
      if (!hasFailed) rules?.budget?.earn(clock.now());
      return (
        !!hasFailed && !call.ended && canRetry() && (rules?.budget?.spend(clock.now()) ?? true)
      );
    };

    const watcher: typeof listener = {
      onReceiveMetadata(headers) {
        isAnswered = true;
        timers.get('answer')?.cancel();
        timers.get('retry')?.cancel();
        start('idle', http.idleTimeoutMs);
        listener.onReceiveMetadata(headers);
      },
      onReceiveMessage(message) {
        start('idle', http.idleTimeoutMs);
        listener.onReceiveMessage(message);
      },
      onReceiveStatus(end) {
        isOver = true;
        for (const timer of timers.values()) timer.cancel();
        if (retryPolicy) {
          // grpc-js reads the codes from the call each time that an attempt ends.
          const retryableStatusCodes = isRetried(end.code) ? [end.code] : [];
          call.methodConfig = {
            ...methodConfig,
            retryPolicy: { ...retryPolicy, retryableStatusCodes },
          };
        }
        listener.onReceiveStatus(end);
      },
    };
    const stream = real.createCall(metadata, host, method, watcher, ...rest);
    progress.attempts++;
    const send = stream.sendMessageWithContext.bind(stream);
    const halfClose = stream.halfClose.bind(stream);
    stream.sendMessageWithContext = (context, message) => {
      sentBytes += message.length;
      start('idle', http.idleTimeoutMs);
      send(context, message);
    };
    stream.halfClose = () => {
      start('response', http.timeoutMs, (progress.requestEndedAt ??= clock.now()));
      if (canRetry()) start('retry', perTryMs);
      halfClose();
    };
    start('answer', http.answerTimeoutMs, progress.startedAt);
    start('idle', http.idleTimeoutMs);
    return stream;
  };
  const view = Object.create(subchannel) as Subchannel;
  view.getRealSubchannel = () => ({ createCall }) as RealSubchannel;
  return view;
}
