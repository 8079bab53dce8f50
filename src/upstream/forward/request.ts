import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { Lease } from '../../lb/lease';
import type { Loss } from '../../resources/model/http';
import { HeaderList } from '../../routing/http-headers';
import type { Flow, ResponseSink } from '../../routing/http-response';
import { coversLoss, coversRequest, coversResponse } from '../../routing/retry-conditions';
import { holdProcess, type Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import type { ClusterRef } from '../cluster';
import type { Upstreams } from '../http';
import type { HttpConnection } from '../http/connection';
import { asError, isOurFault, type Outgoing, UnprocessedRequest } from '../http/sender';
import { Attempt } from './attempt';
import { isOneShot, sizeOf, StreamedBody } from './body';
import {
  attemptHeaders,
  type Controls,
  hideInnerNames,
  markResponse,
  takeControls,
} from './envoy-headers';
import {
  attemptFailure,
  type AttemptFailure,
  filterFailure,
  invalidRequest,
  notRetried,
  pickFailure,
  resetText,
  timeoutError,
  timeoutText,
} from './failures';
import type { AttemptFilters, Forwarding, Mirrors } from './index';
import { HttpPick, Retries, versionFor } from './retries';
import { type TimeoutKind, Timeouts } from './timeouts';

/** Routes that keep naming a retired cluster must not hold the event loop. */
const MAX_REROUTES = 16;
/** A request that crosses a GOAWAY is sent again within these limits, with no retry policy. */
const MAX_RESENDS = 3;
const MAX_RESEND_BYTES = 64 * 1024;
const DEADLINE_EXCEEDED = 4;

/** One request, from its first attempt to the end of its response. */
export class ForwardedRequest implements Flow {
  attempts = 0;
  followsTimeout = false;
  private stage: 'trying' | 'responding' | 'done' = 'trying';
  private cluster: ClusterRef;
  private attempt: Attempt | undefined = undefined;
  private tunnel: Duplex | undefined = undefined;
  /** Set while it waits for an endpoint, for new routes or for a backoff. */
  private wait: { readonly cancel: () => void; readonly hold: Timer } | undefined = undefined;
  private reroutes = 0;
  private resends = 0;
  /** What the current attempt sends. */
  private outgoing: Outgoing | undefined = undefined;
  private filters: AttemptFilters | undefined = undefined;
  private paused = false;
  /** Whether any attempt got as far as sending. */
  private touched = false;
  private controls: Controls;
  private readonly timeouts: Timeouts;
  private retries: Retries | undefined = undefined;
  private readonly stream: StreamedBody | undefined;

  constructor(
    private readonly forwarding: Forwarding,
    private readonly upstreams: Upstreams,
    private readonly env: Environment,
    private readonly sink: ResponseSink,
    private readonly mirrors?: Mirrors,
  ) {
    const { body, headers } = forwarding.request;
    this.cluster = forwarding.cluster;
    this.timeouts = new Timeouts(upstreams.sweep, this);
    this.stream = isOneShot(body)
      ? new StreamedBody(body, Number(headers.get('content-length')), this)
      : undefined;
    this.controls = this.followRoute();
  }

  start(): void {
    const { stream, mirrors, forwarding } = this;
    this.timeouts.start(!stream);
    const { body } = forwarding.request;
    if (body && !isOneShot(body)) forwarding.traffic?.request.count(body);
    stream?.start();
    if (this.stage === 'trying') this.acquire();
    if (!mirrors || stream || this.stage === 'done') return;
    if (sizeOf(body) > forwarding.bufferLimitBytes) return;
    // The caller may fill its buffer again once it has its response, while a copy is still on its way.
    mirrors.send(Buffer.isBuffer(body) ? Buffer.from(body) : body, this.timeouts.routeMs);
  }

  pause(): void {
    this.paused = true;
    if (this.stage === 'responding') this.attempt?.pause();
  }

  resume(): void {
    this.paused = false;
    if (this.stage === 'responding') this.attempt?.resume();
  }

  abort(reason: Error): void {
    if (this.stage === 'done') return;
    this.finish(reason);
    this.mirrors?.abort(reason);
  }

  sent({ lease }: Attempt): void {
    this.touched = true;
    this.timeouts.attemptSent(lease.connection.leaf.settings.maxStreamDurationMs);
  }

  informed(status: number, headers: HeaderList): void {
    this.sink.inform?.(status, headers);
  }

  responded(attempt: Attempt, status: number, headers: HeaderList, text: string | undefined): void {
    if (!this.filterResponse(status, headers)) return;
    const { retries } = this;
    if (retries) {
      const tooEarly = retries.policy.rules && !this.timeouts.requestIsComplete;
      if (tooEarly || !coversResponse(retries.policy, status, headers)) retries.unneeded();
      else if (retries.exhausted) this.forwarding.traffic?.flag('URX');
      else if (!this.retry(retries, undefined, headers)) return;
    }
    const { stream, forwarding } = this;
    // If the redirect is followed, the next request takes its body from this one.
    const mayRedirect = stream && forwarding.settings.internalRedirect?.statuses.includes(status);
    if (mayRedirect) forwarding.request.body = stream.whole() ?? forwarding.request.body;
    this.accept(attempt, headers, this.timeouts.responseStarted());
    if (this.paused) attempt.pause();
    this.sink.start(status, headers, text);
  }

  upgraded(attempt: Attempt, status: number, headers: HeaderList, socket: Duplex): void {
    if (!this.filterResponse(status, headers)) return void socket.destroy();
    this.accept(attempt, headers, -1);
    this.stage = 'done';
    this.tunnel = socket;
    this.stream?.close();
    this.timeouts.upgraded(
      socket instanceof Socket ? () => socket.bytesRead + socket.bytesWritten : undefined,
    );
    socket.once('close', () => {
      this.timeouts.stop();
      attempt.end(false);
    });
    this.sink.upgrade(status, headers, socket);
  }

  data(chunk: Buffer): void {
    this.timeouts.responseData();
    this.sink.data(chunk);
  }

  completed(trailers: HeaderList | undefined): void {
    this.finish();
    this.sink.end(trailers);
  }

  lost(attempt: Attempt, error: Error): void {
    if (this.tunnel) return;
    const { outgoing } = this;
    const mayResend = outgoing && this.stage === 'trying' && this.stream?.replayable !== false;
    if (error instanceof UnprocessedRequest && mayResend && this.resends++ < MAX_RESENDS) {
      return this.dispatch(attempt, outgoing);
    }
    const failure = attemptFailure(error, attempt.sent, this.description);
    attempt.end(failure.loss !== undefined && !isOurFault(error));
    this.retryOrFail(failure);
  }

  bodyData(chunk: Uint8Array): void {
    this.forwarding.traffic?.request.count(chunk);
    this.timeouts.requestData();
  }

  bodyEnded(): void {
    this.timeouts.requestCompleted();
    const whole = this.mirrors && this.stream?.whole();
    if (whole) this.mirrors?.send(whole, this.timeouts.routeMs);
  }

  bodyFailed(error: unknown): void {
    this.fail(invalidRequest("the request's body could not be read", error));
  }

  timedOut(kind: TimeoutKind, limitMs: number): void {
    if (this.tunnel) return void this.tunnel.destroy();
    const error = timeoutError(kind, limitMs, this.description);
    const text = timeoutText(kind);
    const streamStatus = this.timeouts.requestIsComplete || this.controls.plain ? 504 : 408;
    if (kind === 'idle') return this.fail({ error, text, status: streamStatus });
    if (kind === 'max_stream') {
      return this.fail({ error, text, status: streamStatus, grpcStatus: DEADLINE_EXCEEDED });
    }
    if (kind === 'cluster_max_stream') {
      return this.retryOrFail({ error, text, status: streamStatus, loss: 'reset' });
    }
    // An endpoint that has answered may be waiting for a slow reader.
    this.attempt?.abandon(this.stage === 'trying', error);
    const status = this.controls.quietTimeout ? 204 : 504;
    const isFinal = kind === 'route' || kind === 'answer';
    this.retryOrFail(isFinal ? { error, text, status } : { error, text, status, loss: 'timeout' });
  }

  private get description(): string {
    const endpoint = this.attempt ? `${this.attempt.lease.host.address} of ` : '';
    return `the request to ${endpoint}cluster "${this.cluster.name}"`;
  }

  private get keepsBody(): boolean {
    return !!(this.retries ?? this.mirrors ?? this.forwarding.settings.internalRedirect);
  }

  /** Takes the timeouts and retries of the route that the request has now. */
  private followRoute(): Controls {
    const { request, settings, table, bufferLimitBytes } = this.forwarding;
    const { retries: earlier, stream } = this;
    const controls = takeControls(request, settings);
    const { retry } = controls;
    this.timeouts.follow(controls, table.http);
    earlier?.release();
    this.retries =
      retry && coversRequest(retry, request) ? new Retries(retry, this.env, earlier) : undefined;
    const wantedBytes = this.keepsBody ? Infinity : MAX_RESEND_BYTES;
    if (stream) stream.limitBytes = Math.min(wantedBytes, bufferLimitBytes);
    return controls;
  }

  private acquire(): void {
    const pick = new HttpPick(this.forwarding, this.attempts > 0 ? this.retries : undefined);
    const cancel = this.upstreams.acquire(this.cluster, pick, result => {
      this.endWait();
      if (result === 'retired') return this.reroute();
      if (!(result instanceof XdsError)) return this.send(result);
      const failsFast = result.stage === 'endpoint' && this.cluster.resolved?.cluster?.failFastMs;
      const failure: AttemptFailure = failsFast
        ? { error: result, status: 504, loss: 'fail_fast' }
        : pickFailure(result, this.controls.clusterNotFoundStatus);
      if (failure.loss) this.attempts++;
      this.retryOrFail(failure);
    });
    if (cancel) this.startWait(cancel);
  }

  private reroute(): void {
    if (++this.reroutes > MAX_REROUTES) {
      const error = new XdsError('RESOURCE_REMOVED', `cluster "${this.cluster.name}" was removed`);
      return this.fail({ error, status: 503 });
    }
    // The caller's control headers count on the new route too.
    const { given } = this.controls;
    if (given) this.forwarding.request.headers.flat.splice(0, Infinity, ...given.flat);
    let isAnswered = false;
    const cancel = this.forwarding.reroute(result => {
      isAnswered = true;
      this.endWait();
      if (result instanceof XdsError) {
        return this.fail({ error: result, status: result.stage === 'route' ? 404 : 503 });
      }
      this.cluster = result;
      this.controls = this.followRoute();
      this.timeouts.rerouted();
      this.acquire();
    });
    if (cancel && !isAnswered) this.startWait(cancel);
  }

  /** No socket is at work for a request while it waits, so this keeps the process alive. */
  private startWait(cancel: () => void): void {
    this.wait = { cancel, hold: holdProcess() };
  }

  private endWait(): void {
    this.wait?.hold.cancel();
    this.wait = undefined;
  }

  private send(lease: Lease<HttpConnection>): void {
    const { forwarding, stream, env } = this;
    const isRetry = this.attempts > 0;
    if (forwarding.traffic) forwarding.traffic.upstream = lease;
    try {
      this.outgoing = this.prepare(lease);
    } catch (error) {
      lease.abandon();
      return this.fail(filterFailure(error));
    }
    if (isRetry) env.reporter?.retried(this.cluster.name);
    const attempt = (this.attempt = new Attempt(lease, this));
    if (env.tap?.active) {
      const { method, scheme, authority, path } = forwarding.request;
      const sent = new HeaderList(this.outgoing.headers);
      const request = { method, scheme, authority, path, headers: () => sent.pairs() };
      const { endpoint } = lease.host;
      attempt.tap = env.tap.begin({ ...request, endpoint, route: forwarding.route });
    }
    const { version } = this.outgoing;
    this.dispatch(attempt, this.outgoing);
    if (!this.keepsBody && !lease.connection.multiplexes(version)) stream?.stopKeeping();
  }

  /** Gives the request as the router and the cluster's filters edit it for this attempt alone. */
  private prepare({ host, connection }: Lease<HttpConnection>): Outgoing {
    const { forwarding } = this;
    const { request, settings } = forwarding;
    const expectedMs = this.timeouts.expectedMs(this.attempts++ > 0);
    const usesHostname = settings.hostRewrite?.kind === 'endpoint';
    const hostname = usesHostname ? host.endpoint.hostname : undefined;
    let headers = attemptHeaders(forwarding, hostname, this, expectedMs);
    const { cluster } = connection.leaf;
    if (cluster.istio?.isExternal) hideInnerNames(new HeaderList(headers));
    let edited = request;
    this.filters = forwarding.clusterFilters?.(cluster);
    if (this.filters) {
      const own = new HeaderList(headers.slice(0, -2));
      edited = Object.assign(request.copy(), { headers: own, authority: headers.at(-1) });
      this.filters.onRequest(edited);
      headers = [...own.flat, 'host', edited.authority];
    }
    return {
      method: edited.method,
      path: edited.path + edited.search,
      headers,
      headersAsRouted: usesHostname
        ? [...request.headers.flat, 'host', request.authority]
        : undefined,
      body: request.body,
      trailers: this.stream?.trailers,
      upgrade: request.upgrade,
      upgradeOption: request.upgradeOption,
      spellings: request.headers.spellings,
      version: versionFor(forwarding, cluster),
      // Istio's mutual TLS is hidden from the applications at both of its ends.
      scheme: this.env.podAddress && request.scheme,
      alpn: forwarding.table.http.alpn,
      scope: request.scope,
    };
  }

  /** Returns false if one of the cluster's filters has failed the request. */
  private filterResponse(status: number, headers: HeaderList): boolean {
    try {
      this.filters?.onResponse(status, headers);
      return true;
    } catch (error) {
      this.fail(filterFailure(error));
      return false;
    }
  }

  private dispatch(attempt: Attempt, outgoing: Outgoing): void {
    if (this.stream) outgoing.body = this.stream.lend(attempt);
    try {
      attempt.lease.connection.dispatch(outgoing, attempt);
    } catch (error) {
      attempt.onResponseError(asError(error));
    }
  }

  /** This attempt's response is the caller's, so there will be no other. */
  private accept(attempt: Attempt, headers: HeaderList, serviceMs: number): void {
    this.stage = 'responding';
    this.retries?.release();
    markResponse(this.forwarding, headers, this.attempts, serviceMs);
    if (!this.mirrors) this.stream?.stopKeeping();
    this.forwarding.answered(attempt.lease.host);
  }

  private retryOrFail(failure: AttemptFailure): void {
    const { retries } = this;
    const { loss } = failure;
    if (this.stage !== 'trying' || !retries || !loss) return this.fail(failure);
    const isCovered = coversLoss(retries.policy, loss);
    if (!isCovered) retries.unneeded();
    else if (retries.exhausted) this.forwarding.traffic?.flag('URX');
    if (!isCovered || retries.exhausted) return this.fail(failure);
    const obstacle = this.retry(retries, loss);
    if (obstacle) this.fail(notRetried(failure, obstacle));
  }

  /** Gives up the current attempt for another, or says why the body or the budget allows none. */
  private retry(
    retries: Retries,
    loss: Loss | undefined,
    response?: HeaderList,
  ): string | undefined {
    const { stream, attempt, forwarding } = this;
    const replayable = stream
      ? stream.replayable
      : !this.touched || sizeOf(forwarding.request.body) <= forwarding.bufferLimitBytes;
    if (!replayable)
      return `its body is over the ${forwarding.bufferLimitBytes} bytes that are kept`;
    const reserve = () => this.upstreams.reserveRetry(this.cluster, loss !== 'connect_failure');
    const obstacle = retries.take(reserve, attempt?.lease.host);
    if (obstacle) return obstacle;
    this.attempt = undefined;
    this.followsTimeout = loss === 'timeout';
    attempt?.abandon(false);
    stream?.recall();
    this.timeouts.attemptEnded();
    if (retries.policy.rules && retries.exhausted) this.timeouts.liftPerTry();
    const backoff = this.env.clock.after(retries.delayMs(response), () => {
      this.endWait();
      this.acquire();
    });
    this.startWait(() => backoff.cancel());
    return undefined;
  }

  private fail(failure: AttemptFailure): void {
    if (this.stage === 'done') return;
    const { error, status, grpcStatus, headers = new HeaderList() } = failure;
    const answered = this.stage === 'responding';
    this.finish(error);
    markResponse(this.forwarding, headers, this.attempts, -1);
    if (status === 204 && !answered) {
      this.sink.start(status, headers);
      this.sink.end(undefined);
    } else {
      const text = failure.text ?? resetText(failure, this.attempts > 1);
      this.sink.fail({ error: this.forwarding.explain(error), status, grpcStatus, text, headers });
    }
  }

  private finish(reason?: Error): void {
    this.stage = 'done';
    this.timeouts.stop();
    this.wait?.cancel();
    this.endWait();
    this.retries?.release();
    this.attempt?.abandon(false, reason);
    this.stream?.close();
  }
}
