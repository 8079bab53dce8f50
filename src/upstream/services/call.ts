import { Metadata, status, type StatusObject } from '@grpc/grpc-js';
import { Lease } from '../../lb/lease';
import { type Attempt, stopWaiting } from '../../lb/member';
import { NONE } from '../../resources/validation';
import type { Authorization } from '../../rpc/credentials/authorizer';
import type { Timer } from '../../util/clock';
import { messageOf } from '../../util/errors';
import { statusName } from '../../util/status';
import { truncate } from '../../util/text';
import type { Upstream } from './upstream';

/** One unary call to a filter's service. */
export class ServiceCall implements Attempt {
  readonly hashPolicies = NONE;
  readonly channelId = 0;
  readonly affinity = undefined;
  hash: bigint | undefined;
  admitted = false;
  waitingIn: Attempt['waitingIn'];
  timer: Timer | undefined;
  authorization: Authorization | undefined;
  private cancel: (() => void) | undefined;
  private over = false;

  /** `ended` is called once, with nothing if the caller gave up. */
  constructor(
    readonly path: string,
    private readonly message: Uint8Array,
    private readonly ended: (answer: Uint8Array | Error | undefined) => void,
  ) {}

  header(): undefined {
    return undefined;
  }

  /** False if it has to wait. */
  send(upstream: Upstream): boolean {
    if (this.over) return true;
    let lease;
    try {
      const picked = upstream.pick(this);
      if (!picked) return false;
      if (picked instanceof Error) throw picked;
      const held = (lease = picked instanceof Lease ? picked : undefined);
      const connection = picked instanceof Lease ? picked.connection : picked;
      const metadata = this.authorization?.metadata ?? new Metadata();
      lease?.start();
      this.cancel = connection.send(this.path, metadata, this.message, (end, message) => {
        this.cancel = undefined;
        held?.end(end.code === status.OK, end.metadata);
        this.end(end.code === status.OK && message ? message : this.errorOf(end));
      });
    } catch (error) {
      lease?.end(false, new Metadata());
      this.end(error instanceof Error ? error : new Error(messageOf(error)));
    }
    return true;
  }

  end(answer?: Uint8Array | Error): void {
    if (this.over) return;
    this.over = true;
    stopWaiting(this);
    this.timer?.cancel();
    this.cancel?.();
    this.ended(answer);
  }

  private errorOf({ code, details }: StatusObject): Error {
    if (code === status.OK) return new Error('it sent no answer');
    const text = this.authorization?.redact(details) ?? details;
    return new Error(`${statusName(code)}: ${truncate(text, 500)}`);
  }
}
