// Out-of-band load reports: a stream from a backend, on the connection that calls use (gRFC A51).
import { connectivityState, type experimental, status } from '@grpc/grpc-js';
import { decodeLoadReport } from '../lb/load-report';
import type { LoadWatcher } from '../lb/transport';
import { RULES } from '../resources/profile';
import { letProcessExit, type Stream, streamsOf } from '../rpc/grpc-internals';
import { Backoff } from '../util/backoff';
import type { Timer } from '../util/clock';
import { OrcaLoadReportRequest, toDuration } from '../wire/load';

const SERVICE = 'xds.service.orca.v3.OpenRcaService';
const METHOD = `/${SERVICE}/StreamCoreMetrics`;
/** A flag for compression, which we do not offer, and the length. */
const PREFIX_BYTES = 5;

export function watchLoad(
  subchannel: experimental.SubchannelInterface | null,
  authority: string,
  watcher: LoadWatcher,
): () => void {
  const stream = subchannel && new LoadStream(subchannel, authority, watcher);
  stream?.open();
  return () => stream?.close();
}

class LoadStream {
  private readonly backoff: Backoff;
  private call: Stream | undefined;
  private timer: Timer | undefined;
  private closed = false;

  constructor(
    private readonly subchannel: experimental.SubchannelInterface,
    private readonly authority: string,
    private readonly watcher: LoadWatcher,
  ) {
    this.backoff = new Backoff(RULES.grpc.streamBackoff, watcher.env.random);
  }

  open(): void {
    this.start().catch(() => this.ended(status.UNAVAILABLE));
  }

  close(): void {
    this.closed = true;
    this.timer?.cancel();
    this.call?.cancelWithStatus(status.CANCELLED, 'The client closed the stream');
  }

  private async start(): Promise<void> {
    const { authority, watcher } = this;
    const metadata = await this.subchannel.getCallCredentials().generateMetadata({
      method_name: METHOD,
      service_url: `https://${authority.replace(/:\d+$/, '')}/${SERVICE}`,
    });
    if (this.closed || this.subchannel.getConnectivityState() !== connectivityState.READY) {
      return this.ended(status.UNAVAILABLE);
    }
    const call = streamsOf(this.subchannel)(metadata, authority, METHOD, {
      onReceiveMetadata: () => undefined,
      onReceiveMessage: (frame: Buffer) => {
        if (this.closed) return;
        const report = frame[0] === 0 && decodeLoadReport(frame.subarray(PREFIX_BYTES));
        if (report) {
          this.backoff.reset();
          watcher.reported(report);
        }
        call.startRead();
      },
      onReceiveStatus: ({ code }) => this.ended(code),
    });
    this.call = call;
    letProcessExit(this.subchannel, call);
    call.sendMessageWithContext({}, frameRequest(watcher.intervalMs));
    call.halfClose();
    call.startRead();
  }

  private ended(code: status): void {
    const { clock, log } = this.watcher.env;
    this.call = undefined;
    this.timer?.cancel();
    if (this.closed) return;
    if (code !== status.UNIMPLEMENTED) {
      this.timer = clock.after(this.backoff.next(), () => this.open());
      return;
    }
    const backend = `The backend at ${this.subchannel.getAddress()}`;
    const problem = `${backend} does not serve ${SERVICE}, which enable_oob_load_report needs`;
    log.warn(`${problem}. It gets an average share of calls`, `${SERVICE} ${this.authority}`);
  }
}

function frameRequest(intervalMs: number): Buffer {
  const request = OrcaLoadReportRequest.encode({ reportInterval: toDuration(intervalMs) }).finish();
  const frame = Buffer.concat([Buffer.alloc(PREFIX_BYTES), request]);
  frame.writeUInt32BE(request.length, 1);
  return frame;
}
