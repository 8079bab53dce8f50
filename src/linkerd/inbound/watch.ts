import { holdProcess } from '../../util/clock';
import { messageOf, XdsError } from '../../util/errors';
import { listSome } from '../../util/text';
import { io } from '../../wire/generated/linkerd-requests';
import type { LinkerdContext } from '../context';
import { decodePolicy } from './decode';
import { LOOPBACK, type PortPolicy, UNUSABLE } from './policy';

const WATCH_PORT = '/io.linkerd.proxy.inbound.InboundServerPolicies/WatchPort';

/** Follows one port's policy. While it has nothing new to say, the last policy stands. */
export class PolicyWatch {
  /** Why the controller's policy is missing or stale. */
  private failure: XdsError | undefined;
  /** Why the last policy that it sent can't be used. */
  private rejection: XdsError | undefined;
  private skipped: readonly string[] = [];
  private last: Buffer | undefined;
  private isOver = false;
  private readonly waiters = new Set<() => void>();
  private readonly stream: { cancel(): void } | undefined;

  constructor(
    private readonly context: LinkerdContext,
    private readonly port: number,
    private readonly allowsLoopback: boolean,
    private readonly apply: (policy: PortPolicy) => void,
  ) {
    const { PortSpec } = io.linkerd.proxy.inbound;
    const request = PortSpec.encode({ workload: context.config.workload, port }).finish();
    this.stream = context.controller('policy')?.watch(WATCH_PORT, request, {
      message: bytes => this.receive(bytes),
      failed: (error, _, final) => {
        this.failure = error;
        this.isOver = final;
        const effect = this.last ? 'keeps its last policy' : 'has no policy, and admits no one';
        context.env.log.warn(`Port ${port} ${effect}: ${error.message}`, this.key);
        this.wake();
      },
    });
  }

  private get key(): string {
    return `inbound policy ${this.port}`;
  }

  /**
   * Resolves once the controller has given a policy that can be used, or at once if there is none.
   */
  ready(signal?: AbortSignal): Promise<void> {
    return new Promise((resolve, reject) => {
      const hold = holdProcess();
      const check = (): void => {
        const isAnswered = this.last !== undefined || !this.stream;
        if (!isAnswered && !this.isOver && !signal?.aborted) return;
        hold.cancel();
        this.waiters.delete(check);
        signal?.removeEventListener('abort', check);
        if (isAnswered && !this.rejection) return resolve();
        const silence = `The policy controller has sent no policy for port ${this.port}`;
        reject(this.rejection ?? this.failure ?? new XdsError('WAIT_ABORTED', silence));
      };
      this.waiters.add(check);
      signal?.addEventListener('abort', check);
      check();
    });
  }

  describe(): object {
    const error = this.rejection ?? this.failure;
    const current = this.failure ? 'stale' : 'current';
    const unheard = this.stream ? 'pending' : 'default';
    return {
      state: this.rejection ? 'rejected' : this.last ? current : unheard,
      error: error && { code: error.code, stage: error.stage, message: error.message },
      skipped: this.skipped,
    };
  }

  cancel(): void {
    this.stream?.cancel();
    this.isOver = true;
    this.wake();
  }

  private receive(bytes: Buffer): void {
    const { log } = this.context.env;
    this.failure = undefined;
    log.forget(this.key);
    if (this.last?.equals(bytes)) return;
    this.last = bytes;
    if (this.rejection) log.forget(this.rejection.message);
    this.rejection = undefined;
    this.apply(this.decode(bytes));
    this.wake();
  }

  private decode(bytes: Buffer): PortPolicy {
    const { log } = this.context.env;
    try {
      const { policy, skipped } = decodePolicy(bytes);
      this.skipped = skipped;
      if (skipped.length > 0) {
        log.warn(
          `The policy of port ${this.port} has settings that are skipped: ${listSome(skipped, String)}`,
        );
      }
      if (!this.allowsLoopback) return policy;
      return { ...policy, authorizations: [...policy.authorizations, LOOPBACK] };
    } catch (cause) {
      const problem = `Port ${this.port} denies everything, because its policy can't be used: ${messageOf(cause)}`;
      this.rejection = new XdsError('POLICY_FAILED', problem, { cause });
      this.skipped = [];
      log.warn(this.rejection.message);
      return UNUSABLE;
    }
  }

  private wake(): void {
    for (const waiter of [...this.waiters]) waiter();
  }
}
