import { Metadata, type status } from '@grpc/grpc-js';
import type { Stream, StreamListener } from './streams';

/** A call that ends without being sent. grpc-js would retry for ever if `createCall` threw. */
export function refusedCall(listener: StreamListener, code: status, details: string): Stream {
  process.nextTick(() => listener.onReceiveStatus({ code, details, metadata: new Metadata() }));
  const ignore = (): void => undefined;
  return {
    cancelWithStatus: ignore,
    sendMessageWithContext: ignore,
    startRead: ignore,
    halfClose: ignore,
    getPeer: () => 'unknown',
    getAuthContext: () => ({}),
    getCallNumber: () => 0,
    getDeadlineInfo: () => [],
  };
}
