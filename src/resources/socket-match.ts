// Which of a cluster's TLS settings an endpoint gets.
import { createHash } from 'node:crypto';
import { isIP } from 'node:net';
import type * as wire from '../wire/config';
import type { ClusterSecurity, Endpoint, Labels, Locality } from './model/clusters';
import { ConfigSource } from './model/config-source';
import type { Regex } from './model/matchers';
import type { SanMatcher, UpstreamTls } from './model/tls';
import type { Validation } from './validation';

type Struct = NonNullable<wire.LbEndpoint['metadata']>['filterMetadata'][string];

export interface EndpointTls {
  readonly tls: UpstreamTls;
  /** Empty if there is none. */
  readonly serverName: string;
  /** The server must have one of them, unless there are none. */
  readonly names: readonly SanMatcher[];
  /** Equal exactly when a connection made under one will do for the other. */
  readonly key: string;
}

const digests = new WeakMap<UpstreamTls, string>();

export function validateLabels(field: string, struct: Struct, check: Validation): Labels {
  const entries = Object.entries(struct.fields);
  return check.within(field, () =>
    Object.fromEntries(entries.map(([key, value]) => [key, canonical(value, check)])),
  );
}

/** As JSON, with the keys in order. */
function canonical(value: Struct['fields'][string], check: Validation): string {
  const { structValue, listValue } = value;
  if (listValue) {
    return `[${check.each('values', listValue.values, item => canonical(item, check)).join()}]`;
  }
  if (structValue) {
    const members = Object.entries(validateLabels('fields', structValue, check));
    const texts = members.map(([key, text]) => `${JSON.stringify(key)}:${text}`);
    return `{${texts.sort().join()}}`;
  }
  return JSON.stringify(value.stringValue ?? value.numberValue ?? value.boolValue ?? null);
}

/** Unset for plaintext. The order is Envoy's: endpoint, then locality, then the cluster's own. */
export function tlsFor(
  { tls: fallback, matches }: ClusterSecurity,
  endpoint: Endpoint,
  locality: Locality,
): EndpointTls | undefined {
  const find = (has: Labels | undefined) =>
    matches.find(({ labels }) => Object.entries(labels).every(([k, text]) => has?.[k] === text));
  const match = find(endpoint.socketLabels) ?? find(locality.socketLabels);
  const tls = match ? match.tls : fallback;
  if (!tls) return undefined;
  const serverName = (tls.sniFromHost && hostOf(endpoint)) || tls.sni;
  const names = tls.verifiesSni && serverName ? [exactly(serverName)] : tls.trust.names;
  return { tls, serverName, names, key: `${digestOf(tls)} ${serverName}` };
}

/** Without its port (gRFC A101). An address is no host name. */
function hostOf({ hostname }: Endpoint): string {
  if (isIP(hostname) || hostname.startsWith('[')) return '';
  const host = hostname.replace(/\.?(:\d+)?$/, '');
  return isIP(host) || host.length > 255 ? '' : host;
}

function exactly(value: string): SanMatcher {
  const type = isIP(value) ? 'IP_ADDRESS' : 'DNS';
  return { type, matcher: { kind: 'exact', value, ignoreCase: false } };
}

/** A secret serializes as its fingerprint. */
function digestOf(tls: UpstreamTls): string {
  let digest = digests.get(tls);
  if (!digest) {
    const text = JSON.stringify(tls, (key, value: unknown) => {
      if (value instanceof ConfigSource) return value.key;
      return key === 'regex' ? (value as Regex).source : value;
    });
    digests.set(tls, (digest = createHash('sha256').update(text).digest('base64url')));
  }
  return digest;
}
