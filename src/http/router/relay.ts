// What stands between an endpoint's response and the caller, on the few routes that need it.
import type { Duplex } from 'node:stream';
import type { HeaderList } from '../../routing/http-headers';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import type { Pace } from '../../routing/stream';
import { forward, type Forwarding } from '../../upstream/forward';
import { followsRedirect, redirectedRequest } from './internal-redirect';
import type { Reply } from './reply';
import { RoutedRequest, type RouterContext } from './routed-request';

/** Forwards a request, and hands its response to `reply`. */
export function relay(forwarding: Forwarding, context: RouterContext, reply: Reply): Flow {
  const pace = reply.runner?.pace;
  if (pace ?? forwarding.settings.internalRedirect) {
    return new Relay(forwarding, context, reply, pace);
  }
  return forward(forwarding, context.upstreams, context.env, reply);
}

/** Follows an internal redirect, and slows a body down for a fault. */
class Relay implements ResponseSink, Flow {
  private flow: Flow | undefined;
  private paused = false;
  /** The pieces of the body that wait for their time, in order. */
  private paced = Promise.resolve();
  private held = 0;

  constructor(
    private readonly forwarding: Forwarding,
    private readonly context: RouterContext,
    private readonly reply: Reply,
    private readonly pace: Pace | undefined,
  ) {
    this.flow = forward(forwarding, context.upstreams, context.env, this);
  }

  pause(): void {
    this.paused = true;
    this.flow?.pause();
  }

  resume(): void {
    this.paused = false;
    if (this.held === 0) this.flow?.resume();
  }

  abort(reason: Error): void {
    this.flow?.abort(reason);
  }

  inform(status: number, headers: HeaderList): void {
    this.reply.inform(status, headers);
  }

  start(status: number, headers: HeaderList, statusText?: string): void {
    const { forwarding, reply } = this;
    const url = followsRedirect(forwarding, status, headers);
    if (!url) return reply.start(status, headers, statusText);
    const next = redirectedRequest(forwarding, url, status, headers);
    this.abort(new Error('The response is a redirect, which is followed'));
    if ('error' in next) return reply.fail(next);
    // The next route's edits and filters take the place of this one's.
    reply.runner?.end({ httpStatus: status });
    reply.plan = reply.runner = reply.cookies = undefined;
    const routed = (this.flow = new RoutedRequest(this.context, next, reply));
    if (this.paused) routed.pause();
    routed.begin();
  }

  data(chunk: Buffer): void {
    const { pace, reply } = this;
    if (!pace) return reply.data(chunk);
    // The connection reads into the same memory again.
    const copy = Buffer.from(chunk);
    this.held++;
    this.flow?.pause();
    this.paced = this.paced.then(async () => {
      if (!reply.over) await pace(copy.length);
      reply.data(copy);
      if (--this.held === 0 && !this.paused) this.flow?.resume();
    });
  }

  end(trailers: HeaderList | undefined): void {
    if (this.held === 0) this.reply.end(trailers);
    else void this.paced.then(() => this.reply.end(trailers));
  }

  upgrade(status: number, headers: HeaderList, socket: Duplex): void {
    this.reply.upgrade(status, headers, socket);
  }

  fail(failure: Failure): void {
    this.reply.fail(failure);
  }
}
