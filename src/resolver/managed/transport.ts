// A cluster's settings, applied to one HTTP/2 connection of grpc-js's. Its own keepalive would not
// do: it gives all of a channel's subchannels the longest interval of any, and its timers take
// a pause of ours for the peer's silence.
import { Metadata, status, type StatusObject } from '@grpc/grpc-js';
import type { Http2Session } from 'node:http2';
import { requestName } from '../../resources/cluster/socket-match';
import type { ConnectionSettings, HttpLimits } from '../../resources/model/connections';
import { refusedCall, type TransportMethods } from '../../rpc/grpc-internals';
import { Keepalive } from '../../security/keepalive';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { quote } from '../../util/text';

export interface TransportPlan {
  readonly settings: ConnectionSettings;
  readonly env: Environment;
  /** It is set if the handshake was made for one `requestName`, and so is good for no other. */
  readonly naming?:
    | {
        readonly name: string;
        readonly header: string | undefined;
        /** What `auto_host_rewrite` makes of the authority, which as in Envoy does not count. */
        readonly rewrittenHost: string;
      }
    | undefined;
}

/** Returns nothing if the plan has no setting that concerns HTTP/2. */
export function applySettings(
  original: TransportMethods,
  session: Http2Session,
  plan: TransportPlan,
): TransportMethods | undefined {
  const { tcpKeepalive: _, sourceAddresses: __, proxyProtocol: ___, ...rest } = plan.settings;
  if (!plan.naming && !Object.values(rest).some(Boolean)) return undefined;
  return new ManagedTransport(original, session, plan);
}

type DisconnectListener = (tooManyPings: boolean) => void;

class ManagedTransport implements TransportMethods {
  private readonly keepalive: Keepalive | undefined;
  private readonly listeners: DisconnectListener[] = [];
  private readonly lifetime: Timer | undefined;
  private activeCalls = 0;
  private isShutDown = false;

  constructor(
    private readonly original: TransportMethods,
    session: Http2Session,
    private readonly plan: TransportPlan,
  ) {
    const { settings, env } = plan;
    const { http2Keepalive, maxConnectionDurationMs } = settings;
    original.addDisconnectListener(tooManyPings => this.disconnected(tooManyPings));
    this.keepalive =
      http2Keepalive && new Keepalive(session, http2Keepalive, env, () => this.activeCalls > 0);
    if (maxConnectionDurationMs) {
      this.lifetime = env.clock.after(maxConnectionDurationMs, () => this.disconnected(false));
    }
  }

  readonly createCall: TransportMethods['createCall'] = (
    metadata,
    host,
    method,
    listener,
    ...rest
  ) => {
    const { settings, env } = this.plan;
    const misnamed = this.checkName(metadata, host);
    if (misnamed) return refusedCall(listener, status.UNAVAILABLE, misnamed);
    this.keepalive?.requesting();
    const call = this.original.createCall(
      metadata,
      host,
      method,
      {
        onReceiveMetadata: headers => {
          const excess = checkHeaders(headers, settings);
          if (excess) call.cancelWithStatus(excess.code, excess.details);
          else listener.onReceiveMetadata(headers);
        },
        onReceiveMessage: message => listener.onReceiveMessage(message),
        onReceiveStatus: end => {
          timer?.cancel();
          if (--this.activeCalls === 0 && this.isShutDown) this.original.shutdown();
          listener.onReceiveStatus(checkHeaders(end.metadata, settings) ?? end);
        },
      },
      ...rest,
    );
    this.activeCalls++;
    const { maxStreamDurationMs: limitMs } = settings;
    const timer = limitMs
      ? env.clock.after(limitMs, () => {
          const details = `The call outlasted its cluster's max_stream_duration of ${limitMs / 1000} s`;
          call.cancelWithStatus(status.DEADLINE_EXCEEDED, details);
        })
      : undefined;
    return call;
  };

  /** It waits for the last call, since our GOAWAY could overtake one that has just been made. */
  readonly shutdown = (): void => {
    this.isShutDown = true;
    this.lifetime?.cancel();
    if (this.activeCalls === 0) this.original.shutdown();
  };

  readonly addDisconnectListener = (listener: DisconnectListener): void => {
    this.listeners.push(listener);
  };

  /** The subchannel hears of it once: a second time, it would drop its next connection. */
  private disconnected(tooManyPings: boolean): void {
    for (const listener of this.listeners.splice(0)) listener(tooManyPings);
  }

  private checkName(metadata: Metadata, host: string): string | undefined {
    const { naming } = this.plan;
    if (!naming) return undefined;
    const authority = host === naming.rewrittenHost ? naming.name : host;
    const name = requestName(authority, naming.header ? metadata.toJSON()[naming.header] : []);
    if (name === naming.name) return undefined;
    return (
      `The call is for ${quote(name)}, but with auto_sni or auto_san_validation a channel can ` +
      `call only its own authority, ${quote(naming.name)}; use a channel for each name`
    );
  }
}

/** How a call ends whose headers or trailers are over a limit. */
function checkHeaders(metadata: Metadata, limits: HttpLimits): StatusObject | undefined {
  const { maxHeadersCount: maxCount, maxResponseHeadersBytes: maxBytes } = limits;
  if (!maxCount && !maxBytes) return undefined;
  const sizes = Object.entries(metadata.toHttp2Headers()).flatMap(([name, values]) =>
    [values].flat().map(value => name.length + String(value).length),
  );
  const limit =
    (maxCount && sizes.length > maxCount && 'max_headers_count') ||
    (maxBytes &&
      sizes.reduce((sum, size) => sum + size, 0) > maxBytes &&
      'max_response_headers_kb');
  if (!limit) return undefined;
  const details = `The response's metadata is over its cluster's ${limit}`;
  return { code: status.RESOURCE_EXHAUSTED, details, metadata: new Metadata() };
}
