import type { Duplex } from 'node:stream';
import type { Refusal } from '../../filters/filter';
import type { Host } from '../../lb/host';
import { applyEdits } from '../../routing/header-edits';
import { HeaderList } from '../../routing/http-headers';
import type { HttpRequest } from '../../routing/http-request';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import type { Environment, Reporter } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import type { Found } from '../targets';
import type { FilterRun } from './filter-run';
import { actionResponse, framed, type LocalResponse, refusalResponse } from './local-response';
import type { Plan } from './plan';

/** The way back to the caller. It edits the response, and survives a sink that throws. */
export class Reply implements ResponseSink {
  /** Set if the route's response edits apply. */
  plan: Plan | undefined = undefined;
  cluster = '';
  filters: FilterRun | undefined = undefined;
  host: Host | undefined = undefined;
  /** From hash policies. */
  cookies: string[] | undefined = undefined;
  /** Whether the sink has heard the last of it. */
  over = false;
  private started = false;
  private held: Found | undefined = undefined;

  constructor(
    /** As it was sent on, once it has been. */
    public request: HttpRequest,
    private readonly sink: ResponseSink,
    private readonly flow: Flow,
    private readonly env: Environment,
  ) {}

  /** Keeps the request's host subscribed until it is over. */
  hold(found: Found): void {
    this.held = found;
    found.hold();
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
    try {
      this.sink.data(chunk);
    } catch (error) {
      this.crash(error);
    }
  }

  end(trailers: HeaderList | undefined): void {
    if (!this.finish()) return;
    try {
      this.sink.end(trailers);
    } catch (error) {
      this.report(error);
    }
  }

  upgrade(status: number, headers: HeaderList, socket: Duplex): void {
    if (this.over) return void socket.destroy();
    this.over = true;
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
    if (!this.finish()) return;
    const { code } = failure.error;
    if (code !== 'UPSTREAM_FAILED' && code !== 'UPSTREAM_TIMEOUT') this.countRefusal(code);
    this.tell(this.started ? failure : this.edited(failure));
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

  /** False unless the route is a redirect or a direct response. */
  answerByRoute(plan: Plan, request: HttpRequest): boolean {
    const { http, match } = plan.route;
    if (!http?.action || plan.problem) return false;
    // Envoy edits no headers of the redirect that `require_tls` makes.
    if (!match.withoutTls) this.plan = plan;
    this.local(actionResponse(http.action, request, match.path));
    return true;
  }

  refuse(refusal: Refusal): void {
    const { error } = refusal;
    if (error) return this.fail({ error, status: refusal.httpStatus ?? 500 });
    const response = refusalResponse(refusal);
    // A filter may also answer in good faith, as to a CORS preflight.
    if (!this.over && (refusal.httpStatus ?? 500) >= 400) this.countRefusal('FILTER_REFUSED');
    this.local(response);
  }

  /** Something threw where nothing should: the request fails, and the process carries on. */
  crash(cause: unknown): void {
    if (!this.finish()) return this.report(cause);
    const problem = `Handling the request failed: ${messageOf(cause)}`;
    const error = new XdsError('FILTER_FAILED', problem, { cause });
    this.flow.abort(error);
    this.tell({ error, status: 500 });
  }

  /** False if it was over already. */
  finish(): boolean {
    if (this.over) return false;
    this.over = true;
    this.release();
    return true;
  }

  /** A cluster that a header names is the caller's to invent, so it is left out. */
  private countRefusal(reason: Parameters<Reporter['refused']>[1]): void {
    const action = this.plan?.route.action;
    const isNamed = action?.kind === 'forward' && !action.clusterHeader;
    this.env.reporter?.refused(isNamed ? this.cluster : '', reason);
  }

  private release(): void {
    try {
      this.held?.release();
      this.filters?.end();
    } catch (error) {
      this.report(error);
    }
  }

  private edited(failure: Failure): Failure {
    const headers = failure.headers ?? new HeaderList();
    try {
      this.edit(failure.status, headers);
    } catch (error) {
      this.report(error);
    }
    return { ...failure, headers };
  }

  private edit(status: number, response: HeaderList): void {
    const { request, plan, cluster, host } = this;
    if (host && this.cookies) for (const cookie of this.cookies) response.add('set-cookie', cookie);
    if (plan && plan.responseEdits.length > 0) {
      const facts = { request, plan, cluster, address: host?.address, status, response };
      applyEdits(plan.responseEdits, response, facts);
    }
    this.filters?.respond(response, cluster, host);
  }

  private tell(failure: Failure): void {
    try {
      this.sink.fail(failure);
    } catch (error) {
      this.report(error);
    }
  }

  private report(error: unknown): void {
    this.env.log.warn(`The handler of an HTTP response threw: ${messageOf(error)}`);
  }
}
