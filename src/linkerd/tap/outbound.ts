import type { Endpoint } from '../../resources/model/clusters';
import type { Route } from '../../resources/model/routes';
import type { AttemptTap, SentAttempt, TappedExchange } from '../../util/tap';
import type { TapLabels, TapRegistry } from './registry';

/** Offers what the adapters send to the taps, with the labels that Linkerd's proxy gives it. */
export class OutboundTap implements AttemptTap {
  constructor(private readonly taps: TapRegistry) {}

  get active(): boolean {
    return this.taps.active;
  }

  begin({ endpoint, route, ...request }: SentAttempt): TappedExchange | undefined {
    const { address, labels, peer } = endpoint as Endpoint;
    const [, ip, port] = /^\[?(.*?)\]?:(\d+)$/.exec(address) ?? [];
    const security: TapLabels = peer
      ? { tls: 'true', server_id: peer.identity }
      : { tls: 'no_identity', no_tls_reason: 'not_provided_by_service_discovery' };
    return this.taps.begin({
      ...request,
      direction: 'outbound',
      // No connection leads from the application to us.
      source: { ip: undefined, port: undefined, labels: {} },
      destination: { ip, port: Number(port), labels: { ...labels, ...security } },
      routeLabels: (route as Route | undefined)?.labels ?? {},
    });
  }
}
