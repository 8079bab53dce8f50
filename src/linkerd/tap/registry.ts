import type { TapHeaders, TappedExchange } from '../../util/tap';

export type { TapHeaders, TappedExchange } from '../../util/tap';

export type TapLabels = Readonly<Record<string, string>>;

/** One end of a connection. */
export interface TapPeer {
  /** An IPv4 or IPv6 address, without brackets. Unset if it is not known. */
  readonly ip: string | undefined;
  readonly port: number | undefined;
  readonly labels: TapLabels;
}

export interface TapRequest {
  readonly direction: 'inbound' | 'outbound';
  readonly source: TapPeer;
  readonly destination: TapPeer;
  readonly routeLabels: TapLabels;
  readonly method: string;
  readonly scheme: string;
  readonly authority: string;
  /** Any query is cut off before it is matched or shown. */
  readonly path: string;
  readonly headers: TapHeaders;
}

export interface Tap {
  /** Gives undefined if the tap does not want the request. */
  offer(request: TapRequest): TappedExchange | undefined;
}

/** The taps that are open on one client. */
export class TapRegistry {
  /** Whether anyone is tapping. Check it before putting a `TapRequest` together. */
  active = false;
  private readonly taps = new Set<Tap>();

  add(tap: Tap): void {
    this.taps.add(tap);
    this.active = true;
  }

  remove(tap: Tap): void {
    this.taps.delete(tap);
    this.active = this.taps.size > 0;
  }

  /** Gives undefined unless a tap wants the request. */
  begin(request: TapRequest): TappedExchange | undefined {
    if (!this.active) return undefined;
    const all = [...this.taps].flatMap(tap => tap.offer(request) ?? []);
    if (all.length <= 1) return all[0];
    return {
      response: (status, headers) => all.forEach(one => one.response(status, headers)),
      data: bytes => all.forEach(one => one.data(bytes)),
      end: outcome => all.forEach(one => one.end(outcome)),
    };
  }
}
