import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Duplex } from 'node:stream';
import type { TlsOptions } from 'node:tls';
import { meshOrDefault } from '../../client/default-client';
import { XdsClient } from '../../client/xds-client';
import { parseTargetName } from '../../resources/target-name';
import type { Environment } from '../../util/environment';
import { messageOf, type XdsError } from '../../util/errors';
import { HttpRouter } from '../router';
import { GatewayChains } from './chains';
import { type Gateway, ProxyExchange } from './exchange';
import { serverOf } from './incoming';
import { receiveUpgrade } from './upgrade';

type ErrorListener = (error: XdsError, req: IncomingMessage) => unknown;

const PERIOD_MS = 60_000;
const MAX_LINES_PER_CODE = 5;

export interface ProxyHandlerOptions {
  /** The Listener whose routes, filters and settings serve every request. */
  readonly listener: string;
  /** By default it is the process's default client, which channels and dispatchers use too. */
  readonly client?: XdsClient;
  /**
   * A file's path, or its content. With it, the handler makes a client of its own, and closes that
   * when it is closed.
   */
  readonly bootstrap?: string | object;
  /**
   * What your application handles, by the message name of its config. With it too, the handler makes
   * a client of its own.
   */
  readonly skipFilters?: readonly string[];
  /**
   * Told why a request was refused or failed, which its caller is not. By default that is logged.
   */
  readonly onError?: (error: XdsError, req: IncomingMessage) => unknown;
  /** How many hosts are remembered. 10,000 by default. */
  readonly maxHosts?: number;
  /** The largest request body that is kept for a retry. 1 MiB by default. */
  readonly maxRetryBodyBytes?: number;
}

export interface ProxyHandler {
  (req: IncomingMessage, res: ServerResponse): void;
  /**
   * For the server's `upgrade` event. It gives the request to the server's `request` listeners, so
   * an upgrade reaches the gateway by the same middleware as any other request.
   */
  readonly upgrade: (req: IncomingMessage, socket: Duplex, head: Buffer) => void;
  /**
   * Options for your https server, with which each caller is shown the certificate that the Listener
   * has for its SNI name.
   */
  readonly tlsOptions: () => Pick<TlsOptions, 'SNICallback'>;
  /**
   * Ends upgraded connections and answers new requests with 503. Resolves once the rest have ended.
   */
  readonly close: () => Promise<void>;
}

/** A request handler for node:http, Express or Fastify that proxies as one Listener says to. */
export function createProxyHandler(options: ProxyHandlerOptions): ProxyHandler {
  checkOptions(options);
  const { bootstrap, skipFilters } = options;
  const ownClient =
    bootstrap || skipFilters
      ? new XdsClient({ ...(bootstrap && { bootstrap }), ...(skipFilters && { skipFilters }) })
      : undefined;
  const mesh = meshOrDefault(ownClient ?? options.client);
  const name = parseTargetName(options.listener);
  let router: HttpRouter;
  try {
    router = new HttpRouter(mesh, options, 'gateway');
  } catch (error) {
    void ownClient?.close();
    throw error;
  }
  const chains = new GatewayChains(mesh, name, router.targets);
  const gateway = {
    router,
    env: mesh.env,
    chains,
    tunnels: new Set<Duplex>() as Gateway['tunnels'],
    hasMiddleware: ({ socket }: IncomingMessage): boolean =>
      !serverOf(socket)?.listeners('request').includes(handle),
    explain: (error: XdsError) => mesh.explain(name, error),
    report: createReporter(mesh.env, options.onError),
  };

  const handle = (req: IncomingMessage, res: ServerResponse): void =>
    new ProxyExchange(gateway, req, res).run();

  const upgrade = (req: IncomingMessage, stream: Duplex, head: Buffer): void =>
    receiveUpgrade(req, stream, head, handle);

  const tlsOptions: ProxyHandler['tlsOptions'] = () => {
    chains.givesCertificates = true;
    return {
      SNICallback: (serverName, done) =>
        void chains.contextFor(serverName).then(
          context => done(null, context),
          (error: XdsError) => {
            // Callers choose the names, so those are not part of the key.
            const message = `The gateway refused a TLS handshake: ${error.message}`;
            mesh.env.log.warn(message, `gateway handshake ${error.code}`);
            done(error);
          },
        ),
    };
  };

  let closing: Promise<void> | undefined;
  const shutDown = async (): Promise<void> => {
    const { tunnels } = gateway;
    gateway.tunnels = undefined;
    tunnels?.forEach(socket => socket.destroy());
    chains.close();
    await router.close();
    await ownClient?.close();
  };
  return Object.assign(handle, { upgrade, tlsOptions, close: () => (closing ??= shutDown()) });
}

function checkOptions(options: Partial<ProxyHandlerOptions> | undefined): void {
  const { listener, client, bootstrap, skipFilters, onError } = options ?? {};
  if (typeof listener !== 'string' || !listener) {
    throw new TypeError('`listener` must be the name of a Listener');
  }
  if (client !== undefined && !(client instanceof XdsClient)) {
    throw new TypeError('`client` must be an XdsClient');
  }
  if (client && (bootstrap ?? skipFilters)) {
    throw new TypeError('With `client`, give `bootstrap` and `skipFilters` to that XdsClient');
  }
  if (onError !== undefined && typeof onError !== 'function') {
    throw new TypeError('`onError` must be a function');
  }
}

/** Callers decide how many errors there are, so the log gets a few of each code a minute. */
function createReporter(
  { log, clock }: Environment,
  onError: ErrorListener | undefined,
): (error: XdsError, req: IncomingMessage) => void {
  if (onError) {
    const complain = (fault: unknown): void =>
      log.warn(`The gateway's \`onError\` threw: ${messageOf(fault)}`, 'gateway onError');
    return (error, req) => {
      try {
        const result = onError(error, req);
        if (result instanceof Promise) result.catch(complain);
      } catch (fault) {
        complain(fault);
      }
    };
  }
  const periods = new Map<string, { logged: Set<string>; unlogged: number }>();
  const write = (line: string): void => {
    log.warn(line);
    log.forget(line);
  };
  return ({ code, message }) => {
    const period = periods.get(code) ?? { logged: new Set<string>(), unlogged: 0 };
    if (!periods.has(code)) {
      periods.set(code, period);
      clock.after(PERIOD_MS, () => {
        periods.delete(code);
        const { unlogged } = period;
        if (unlogged > 0)
          write(`The gateway failed ${unlogged} more with ${code} in the last minute`);
      });
    }
    if (period.logged.size >= MAX_LINES_PER_CODE || period.logged.has(message)) {
      period.unlogged++;
    } else {
      period.logged.add(message);
      write(`The gateway failed a request with ${code}: ${message}`);
    }
  };
}
