import type { Endpoint, Endpoints } from '../../resources/model/clusters';
import type { Labelled } from '../../resources/labels';
import type { Http2Keepalive } from '../../resources/model/connections';
import type { io } from '../../wire/generated/linkerd-destination';
import { toMilliseconds } from '../../wire/scalars';
import { peerOf } from '../dial';
import type { Identity } from '../identity';
import { ipText } from '../ip-text';

type WeightedAddr = io.linkerd.proxy.destination.WeightedAddr;
type Labels = Readonly<Record<string, string>>;

/** Throws unless it has an IP address and a port. */
export function addressOf(address: WeightedAddr['addr']): string {
  const { ip, port = 0 } = address ?? {};
  if (port < 1 || port > 65_535) throw new Error(`its port is ${port}, not from 1 to 65535`);
  const text = ipText(ip);
  if (!text) throw new Error('it has no IP address');
  return `${text.includes(':') ? new URL(`http://[${text}]`).hostname : text}:${port}`;
}

/** As in a sidecar, there is none unless both of its times are given. */
function keepaliveOf(params: WeightedAddr['http2']): Http2Keepalive | undefined {
  const { interval, timeout, whileIdle = false } = params?.keepAlive ?? {};
  if (!interval || !timeout) return undefined;
  const [intervalMs, timeoutMs] = [toMilliseconds(interval), toMilliseconds(timeout)];
  if (intervalMs < 1 || timeoutMs < 1) return undefined;
  return { intervalMs, timeoutMs, whileIdle, jitter: 0, idleIntervalMs: 0 };
}

/** Throws if it cannot be called as discovery asks. As in a sidecar, its weight is not used. */
export function toEndpoint(
  weighted: WeightedAddr,
  own: Identity | undefined,
  setLabels?: Labels,
): Endpoint {
  const { tlsIdentity: tls, protocolHint: hint } = weighted;
  const address = addressOf(weighted.addr);
  const http2Keepalive = keepaliveOf(weighted.http2);
  const endpoint: Endpoint = {
    address,
    additionalAddresses: [],
    hostname: '',
    hashKey: '',
    weight: 1,
    health: 'HEALTHY',
    labels: { ...setLabels, ...weighted.metricLabels },
    ...(http2Keepalive && { http2Keepalive }),
  };
  if (!tls) return endpoint;
  const identity =
    tls.strategy === 'uriLikeIdentity'
      ? ({ kind: 'uri', name: tls.uriLikeIdentity?.uri ?? '' } as const)
      : ({ kind: 'dns', name: tls.dnsLikeIdentity?.name ?? '' } as const);
  const hints = {
    identity,
    serverName: tls.serverName?.name,
    inboundPort: hint?.opaqueTransport?.inboundPort,
    opaque: hint?.protocol === 'opaque',
    authorityOverride: weighted.authorityOverride?.authorityOverride,
  };
  return { ...endpoint, peer: peerOf(address, hints, own) };
}

/** The controller has already chosen by topology, so all are in one locality. */
export function endpointsOf(name: string, endpoints: readonly Endpoint[]): Endpoints & Labelled {
  const locality = { region: '', zone: '', subZone: '', weight: 1, endpoints };
  return {
    name,
    label: 'the destination controller',
    priorities: [[locality]],
    drops: [],
    overprovisioning: 1.4,
  };
}
