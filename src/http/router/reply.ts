import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { FilterRunner } from '../../filters/runner';
import { signAsSidecar } from '../../inbound/own-requests';
import type { Host } from '../../lb/host';
import type { GatewaySettings } from '../../resources/model/http-settings';
import { editResponse } from '../../routing/header-edits';
import { HeaderList } from '../../routing/http-headers';
import type { HttpRequest } from '../../routing/http-request';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import type { RoutePlan } from '../../routing/route-plan';
import type { Refusal } from '../../routing/stream';
import type { Reporter } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import type { Found } from '../targets';
import {
  failureResponse,
  flagOf,
  framed,
  type LocalResponse,
  refusalResponse,
} from '../../routing/local-response';
import type { RouterContext } from './routed-request';

const NO_SETTINGS: GatewaySettings = {};
/** What a request's first line and `host` take besides their values, and a usual status line. */
const REQUEST_LINE_BYTES = '  HTTP/1.1\r\nhost: '.length;
const STATUS_LINE_BYTES = 'HTTP/1.1 200 OK'.length;

/** The way back to the caller. It edits the response, and survives a sink that throws. */
export class Reply implements ResponseSink {
  /** Set if the route's response edits apply. */
  plan: RoutePlan | undefined = undefined;
  runner: FilterRunner | undefined = undefined;
  host: Host | undefined = undefined;
  /** The cookies that hash policies have made up. */
  cookies: string[] | undefined = undefined;
  /** It is set if the response is to be signed as an Istio sidecar with these settings would. */
  sidecar: GatewaySettings | undefined;
  /** Whether the sink has heard the last of it. */
  over = false;
  private started = false;
  private held: Found | undefined = undefined;

  constructor(
    /** As it was sent on, once it has been. */
    public request: HttpRequest,
    private readonly sink: ResponseSink,
    private readonly flow: Flow,
    private readonly context: Pick<RouterContext, 'env' | 'answersFailures'>,
  ) {
    this.sidecar = context.answersFailures ? NO_SETTINGS : undefined;
  }

  /** Keeps the request's host subscribed until it is over. */
  hold(found: Found): void {
    this.held = found;
    found.hold();
  }

  /** Gives the request its filters, before they have edited it. */
  watch(runner: FilterRunner): void {
    this.runner = runner;
    const { method, path, search, authority, protocol, headers } = this.request;
    if (protocol === 'HTTP/2') return;
    const bytes = method.length + path.length + search.length + authority.length;
    runner.traffic?.request.countHead(bytes + REQUEST_LINE_BYTES, headers);
  }

  inform(status: number, headers: HeaderList): void {
    if (this.over) return;
    try {
      this.sink.inform?.(status, headers);
    } catch (error) {
      this.crash(error);
    }
  }

  start(status: number, headers: HeaderList, statusText?: string): void {
    if (this.over) return;
    try {
      this.edit(status, headers);
      this.started = true;
      this.sink.start(status, headers, statusText);
    } catch (error) {
      this.crash(error);
    }
  }

  data(chunk: Buffer): void {
    if (this.over) return;
    this.runner?.traffic?.response.count(chunk);
    try {
      this.sink.data(chunk);
    } catch (error) {
      this.crash(error);
    }
  }

  end(trailers: HeaderList | undefined): void {
    if (!this.finish(undefined, trailers)) return;
    try {
      this.sink.end(trailers);
    } catch (error) {
      this.report(error);
    }
  }

  upgrade(status: number, headers: HeaderList, socket: Duplex): void {
    if (this.over) return void socket.destroy();
    this.over = true;
    if (socket instanceof Socket) this.runner?.traffic?.follow(socket, 'endpoint', socket);
    if (socket.closed) this.release();
    else socket.once('close', () => this.release());
    try {
      this.edit(status, headers);
      this.sink.upgrade(status, headers, socket);
    } catch (error) {
      socket.destroy();
      this.report(error);
    }
  }

  fail(failure: Failure): void {
    if (this.over) return;
    this.runner?.traffic?.flag(flagOf(failure));
    const edited = this.started ? failure : this.edited(failure);
    this.finish(failure.error);
    const { code } = failure.error;
    if (code !== 'UPSTREAM_FAILED' && code !== 'UPSTREAM_TIMEOUT') this.countRefusal(code);
    this.tell(edited);
  }

  /** Answers in place of an endpoint. */
  local(response: LocalResponse): void {
    if (this.over) return;
    this.edit(response.status, response.headers);
    const { status, headers, body } = framed(response, this.request);
    this.started = true;
    this.sink.start(status, headers);
    if (body.length > 0) this.data(body);
    this.end(undefined);
  }

  refuse(refusal: Refusal): void {
    const { error, grpcStatus } = refusal;
    if (error) return this.fail({ error, status: refusal.httpStatus ?? 500, grpcStatus });
    const response = refusalResponse(refusal);
    // A filter may also answer in good faith, as to a CORS preflight.
    if (!this.over && (refusal.httpStatus ?? 500) >= 400) this.countRefusal('FILTER_REFUSED');
    this.local(response);
  }

  /** Something threw where nothing should: the request fails, and the process carries on. */
  crash(cause: unknown): void {
    if (this.over) return this.report(cause);
    const problem = `Handling the request failed: ${messageOf(cause)}`;
    const error = new XdsError('FILTER_FAILED', problem, { cause });
    this.finish(error);
    this.flow.abort(error);
    this.tell({ error, status: 500 });
  }

  /** Gives false if it was over already. */
  finish(error?: Error, trailers?: HeaderList): boolean {
    if (this.over) return false;
    this.over = true;
    this.release(error, trailers);
    return true;
  }

  /** A cluster that a header names is the caller's to invent, so it is left out. */
  private countRefusal(reason: Parameters<Reporter['refused']>[1]): void {
    this.context.env.reporter?.refused(this.plan?.configured.name ?? '', reason);
  }

  private release(error?: Error, trailers?: HeaderList): void {
    this.held?.release();
    if (!this.runner) return;
    const { response } = this.runner;
    const code = (trailers ?? response?.headers)?.get('grpc-status');
    const grpcStatus = code === undefined ? undefined : Number(code);
    this.runner.end({ httpStatus: response?.status, grpcStatus, error });
  }

  private edited(failure: Failure): Failure {
    const headers = failure.headers ?? new HeaderList();
    try {
      this.edit(failure.status, headers);
    } catch (error) {
      this.report(error);
      return { ...failure, headers: new HeaderList() };
    }
    return { ...failure, headers };
  }

  /** Throws if a filter does. */
  private edit(status: number, headers: HeaderList): void {
    const { request, plan, runner, host } = this;
    if (host && this.cookies) for (const cookie of this.cookies) headers.add('set-cookie', cookie);
    if (runner || plan?.responseEdits.length) {
      const response = { status, headers, upstream: host };
      if (plan) editResponse(plan, request, response);
      const error = runner?.respond(response)?.error;
      if (error) throw error;
    }
    if (this.sidecar) signAsSidecar(headers, this.sidecar);
    if (request.protocol !== 'HTTP/2')
      runner?.traffic?.response.countHead(STATUS_LINE_BYTES, headers);
  }

  private tell(failure: Failure): void {
    try {
      if (this.context.answersFailures && !this.started) this.answer(failure);
      else this.sink.fail(failure);
    } catch (error) {
      this.report(error);
    }
  }

  /** The application sees no error, so the trace is where an operator finds the cause. */
  private answer(failure: Failure): void {
    const { sink, request } = this;
    const { status, headers, body } = framed(failureResponse(failure), request, flagOf(failure));
    this.context.env.log.trace?.(`A request got ${failure.status}: ${failure.error.message}`);
    sink.start(status, headers);
    if (body.length > 0) sink.data(body);
    sink.end(undefined);
  }

  private report(error: unknown): void {
    this.context.env.log.warn(`The handler of an HTTP response threw: ${messageOf(error)}`);
  }
}
