import { type experimental, Metadata, status, type StatusObject } from '@grpc/grpc-js';

type Subchannel = experimental.SubchannelInterface;
type RealSubchannel = ReturnType<Subchannel['getRealSubchannel']>;

/**
 * The route's timeout, for a call that was routed after grpc-js had fixed its deadline. grpc-js
 * gives no handle on the call, so it is ended wherever it is: in its filters, a pick, or a stream.
 */
export class LateTimeout {
  /** Set once the time is up. */
  status: StatusObject | undefined;
  /** Resolves then. */
  readonly expiry: Promise<StatusObject>;
  private readonly endsAt: number;
  private timer: NodeJS.Timeout | undefined;
  private stream: ReturnType<RealSubchannel['createCall']> | undefined;

  /** `pickAgain` has grpc-js offer its queued calls to the picker. */
  constructor(ms: number, pickAgain: () => void) {
    this.endsAt = performance.now() + ms;
    this.expiry = new Promise(resolve => {
      this.timer = setTimeout(() => {
        const details = `Deadline exceeded after the route's timeout of ${ms / 1000}s`;
        this.status = { code: status.DEADLINE_EXCEEDED, details, metadata: new Metadata() };
        resolve(this.status);
        this.stream?.cancelWithStatus(status.DEADLINE_EXCEEDED, details);
        pickAgain();
      }, ms);
    });
  }

  /** A subchannel whose streams tell the server of the timeout, and end with it. */
  limit(subchannel: Subchannel): Subchannel {
    const real = subchannel.getRealSubchannel();
    const createCall: RealSubchannel['createCall'] = (metadata, ...rest) => {
      const left = Math.max(Math.ceil(this.endsAt - performance.now()), 1);
      if (left < parseTimeout(metadata.get('grpc-timeout')[0])) {
        metadata.set('grpc-timeout', formatTimeout(left));
      }
      const stream = (this.stream = real.createCall(metadata, ...rest));
      // The time may have run out while the call's credentials were being fetched.
      const { status: late } = this;
      if (late) process.nextTick(() => stream.cancelWithStatus(late.code, late.details));
      return stream;
    };
    const view = Object.create(subchannel) as Subchannel;
    view.getRealSubchannel = () => ({ createCall }) as RealSubchannel;
    return view;
  }

  cancel(): void {
    clearTimeout(this.timer);
  }
}

const UNIT_MS: Record<string, number> = { H: 3_600_000, M: 60_000, S: 1000, m: 1 };

/** In milliseconds. grpc-js writes no finer unit. */
function parseTimeout(header: string | Buffer | undefined): number {
  const text = String(header ?? '');
  return parseInt(text) * (UNIT_MS[text.slice(-1)] ?? NaN) || Infinity;
}

/** The header has room for eight digits. */
function formatTimeout(ms: number): string {
  return ms < 1e8 ? `${ms}m` : `${Math.ceil(ms / 1000)}S`;
}
