import type { ConfigSource } from './config-source';
import type { TcpKeepalive } from './connections';
import type { HttpSettings } from './http-settings';
import type { HttpFilter, RouteConfiguration } from './routes';
import type { DownstreamTls } from './tls';

/** What a Listener tells an `XdsServer` (gRFC A36). */
export interface ServerListener {
  /** `ip:port`, in its shortest spelling. The port 0 stands for any. */
  readonly address: string;
  readonly chains: readonly ServerChain[];
  readonly defaultChain: ServerChain | undefined;
  readonly tcpKeepalive: TcpKeepalive | undefined;
}

export interface ServerChain {
  /** Its place in the Listener, as a field's path. */
  readonly path: string;
  /** Unset if no connection can match, and in the default chain. */
  readonly match: ChainMatch | undefined;
  readonly tls: DownstreamTls | undefined;
  /** Equal exactly when two chains ask for the same TLS, and empty for none. */
  readonly tlsId: string;
  readonly settings: HttpSettings | undefined;
  /** Zero is none, here and below. */
  readonly handshakeTimeoutMs: number;
  readonly maxCallMs: number;
  readonly routes: RouteConfiguration | string;
  readonly routesSource: ConfigSource | undefined;
  readonly filters: readonly HttpFilter[];
}

/** An empty list matches anything. A range is its leading bits, as `bitsOf` writes them. */
export interface ChainMatch {
  readonly destinationPort: number | undefined;
  readonly destinations: readonly string[];
  readonly rawBuffer: boolean;
  readonly directSources: readonly string[];
  readonly sourceType: 'any' | 'local' | 'external';
  readonly sources: readonly string[];
  readonly sourcePorts: readonly number[];
}
