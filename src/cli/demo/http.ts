// The demo's HTTP backends and callers: node:http, and undici's fetch.
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { fetch, type Dispatcher } from 'undici';
import { DEADLINE_MS, type Backend, type Caller } from './traffic';

/**
 * A server on loopback that answers every request with its name, and with 503 while it is failing.
 */
export async function startHttpBackend(
  name: string,
  isFailing = (): boolean => false,
): Promise<Backend> {
  const server = createServer((_request, response) =>
    response.writeHead(isFailing() ? 503 : 200).end(name),
  );
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const { port } = server.address() as AddressInfo;
  return { address: `127.0.0.1:${port}`, close: () => server.close().closeAllConnections() };
}

export function httpCaller(url: string, dispatcher: Dispatcher): Caller {
  return {
    async call() {
      try {
        const response = await fetch(url, { dispatcher, signal: AbortSignal.timeout(DEADLINE_MS) });
        const name = await response.text();
        return response.ok ? name : new Error(`status ${response.status}`);
      } catch (error) {
        const { cause } = error as Error;
        return cause instanceof Error ? cause : (error as Error);
      }
    },
  };
}
