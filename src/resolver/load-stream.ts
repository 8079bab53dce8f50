// Out-of-band load reports: a stream from a backend, on the connection that calls use (gRFC A51).
import { connectivityState, type experimental, type Metadata, status } from '@grpc/grpc-js';
import { decodeLoadReport } from '../lb/load-report';
import type { LoadWatcher } from '../lb/transport';
import { RULES } from '../resources/profile';
import { letProcessExit, type Stream, streamsOf } from '../rpc/grpc-internals';
import { RetryingStream } from '../rpc/retrying-stream';
import { OrcaLoadReportRequest, toDuration } from '../wire/load';

const SERVICE = 'xds.service.orca.v3.OpenRcaService';
const METHOD = `/${SERVICE}/StreamCoreMetrics`;
/** A message begins with a flag for compression, which we do not offer, and its length. */
const PREFIX_BYTES = 5;

/** Passes the backend's reports to `watcher`, until the returned function is called. */
export function watchLoad(
  subchannel: experimental.SubchannelInterface | null,
  authority: string,
  watcher: LoadWatcher,
): () => void {
  if (!subchannel) return () => undefined;
  const ended = (code: status): void => {
    if (code !== status.UNIMPLEMENTED) return stream.retry();
    stream.close();
    const backend = `The backend at ${subchannel.getAddress()}`;
    const problem = `${backend} does not serve ${SERVICE}, which enable_oob_load_report needs`;
    watcher.env.log.warn(
      `${problem}. It gets an average share of calls`,
      `${SERVICE} ${authority}`,
    );
  };
  const start = (): { cancel(): void } => {
    let call: Stream | undefined;
    const attempt = {
      cancel: () => call?.cancelWithStatus(status.CANCELLED, 'The client closed the stream'),
    };
    const isCurrent = (): boolean => stream.current === attempt;
    const send = (metadata: Metadata): void => {
      if (!isCurrent()) return;
      if (subchannel.getConnectivityState() !== connectivityState.READY) return stream.retry();
      call = streamsOf(subchannel)(metadata, authority, METHOD, {
        onReceiveMetadata: () => undefined,
        onReceiveMessage: (frame: Buffer) => {
          if (!isCurrent()) return;
          const report = frame[0] === 0 && decodeLoadReport(frame.subarray(PREFIX_BYTES));
          if (report) {
            stream.backoff.reset();
            watcher.reported(report);
          }
          call?.startRead();
        },
        onReceiveStatus: ({ code }) => isCurrent() && ended(code),
      });
      letProcessExit(subchannel, call);
      call.sendMessageWithContext({}, frameRequest(watcher.intervalMs));
      call.halfClose();
      call.startRead();
    };
    const service_url = `https://${authority.replace(/:\d+$/, '')}/${SERVICE}`;
    Promise.resolve(subchannel.getCallCredentials())
      .then(credentials => credentials.generateMetadata({ method_name: METHOD, service_url }))
      .then(send)
      .catch(() => isCurrent() && stream.retry());
    return attempt;
  };
  const stream = new RetryingStream(start, RULES.grpc.streamBackoff, watcher.env);
  stream.open();
  return () => stream.close();
}

function frameRequest(intervalMs: number): Buffer {
  const request = OrcaLoadReportRequest.encode({ reportInterval: toDuration(intervalMs) }).finish();
  const frame = Buffer.concat([Buffer.alloc(PREFIX_BYTES), request]);
  frame.writeUInt32BE(request.length, 1);
  return frame;
}
