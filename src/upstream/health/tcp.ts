import { MAX_PROBE_BYTES } from '../../resources/cluster/health/probes';
import type { TcpProbe } from '../../resources/model/health-checks';
import { PayloadSearch } from './payload-search';
import { failed, PASSED, type Probe, type ProbeTarget, type Result } from './probe';

/** Connects afresh each time, so that an old answer is never taken for a new one. */
export function tcpProbe({ send, receive }: TcpProbe, { dialer, alpn }: ProbeTarget): Probe {
  return {
    async run(signal) {
      const socket = await dialer.dial({ versions: [], alpn, signal });
      const search = new PayloadSearch(receive.value);
      try {
        signal.throwIfAborted();
        return await new Promise<Result>((resolve, reject) => {
          signal.addEventListener('abort', () => reject(signal.reason as Error));
          socket.on('error', error => reject(dialer.refusal?.(error) ?? error));
          socket.on('close', () => reject(new Error('it hung up without the expected answer')));
          let bytes = 0;
          socket.on('data', (chunk: Buffer) => {
            search.add(chunk);
            if (search.isDone) resolve(PASSED);
            if ((bytes += chunk.length) < MAX_PROBE_BYTES) return;
            resolve(
              failed(`the expected answer is not in the first ${MAX_PROBE_BYTES} bytes`, true),
            );
          });
          const sent = (error?: Error | null): void => {
            if (!error && search.isDone) resolve(PASSED);
          };
          if (send) socket.write(send.value, sent);
          else sent();
        });
      } finally {
        socket.destroy();
      }
    },
    disconnect: () => undefined,
  };
}
