// Which of a cluster's TLS settings an endpoint gets.
import { createHash } from 'node:crypto';
import { isIP } from 'node:net';
import type * as wire from '../../wire/config';
import type { ClusterSecurity, Endpoint, Labels, Locality } from '../model/clusters';
import { ConfigSource } from '../model/config-source';
import type { Regex } from '../model/matchers';
import type { ExpectedServer, UpstreamTls } from '../model/tls';
import type { Validation } from '../validation';

type Struct = NonNullable<wire.LbEndpoint['metadata']>['filterMetadata'][string];

export interface EndpointTls extends ExpectedServer {
  readonly tls: UpstreamTls;
  /** Two keys are equal exactly when a connection made under one will do for the other. */
  readonly key: string;
}

/** RFC 6066 allows no address as SNI, and nothing but a host name. */
const HOST_NAME = /^[\w.-]{1,255}$/;

const digests = new WeakMap<object, string>();

/** The labels of an endpoint or a locality, which `transport_socket_matches` select by. */
export function labelsIn(
  metadata: wire.LbEndpoint['metadata'],
  check: Validation,
): Labels | undefined {
  const struct = metadata?.filterMetadata['envoy.transport_socket_match'];
  return struct && validateLabels('metadata', struct, check);
}

/** A map has no order on the wire, so the keys are sorted, and equal labels serialize alike. */
export function validateLabels(field: string, struct: Struct, check: Validation): Labels {
  const entries = Object.entries(struct.fields).sort(([a], [b]) => (a < b ? -1 : 1));
  return check.within(field, () =>
    Object.fromEntries(entries.map(([key, value]) => [key, canonical(value, check)])),
  );
}

function canonical(value: Struct['fields'][string], check: Validation): string {
  const { structValue, listValue } = value;
  if (listValue) {
    return `[${check.each('values', listValue.values, item => canonical(item, check)).join()}]`;
  }
  if (structValue) {
    const members = Object.entries(validateLabels('fields', structValue, check));
    const texts = members.map(([key, text]) => `${JSON.stringify(key)}:${text}`);
    return `{${texts.join()}}`;
  }
  return JSON.stringify(value.stringValue ?? value.numberValue ?? value.boolValue ?? null);
}

/** Gives undefined for plaintext. The order is Envoy's: endpoint, then locality, then the cluster's own. */
export function tlsFor(
  { tls: fallback, matches }: ClusterSecurity,
  endpoint: Endpoint,
  locality: Locality,
): EndpointTls | undefined {
  const find = (has: Labels | undefined) =>
    matches.find(({ labels }) => Object.entries(labels).every(([k, text]) => has?.[k] === text));
  const match = find(endpoint.socketLabels) ?? find(locality.socketLabels);
  const tls = match ? match.tls : fallback;
  return tls && expectServer(tls, endpoint);
}

function expectServer(tls: UpstreamTls, { hostname }: Endpoint): EndpointTls {
  const host = hostOf(hostname);
  const serverName = (tls.sniFromHost && isHostName(host) && host) || tls.sni;
  const known = serverName || host;
  const isReplaced = tls.verifiesSni && serverName !== '';
  const names = isReplaced ? [] : tls.trust.names;
  return {
    tls,
    isAnyone: tls.skipsVerification,
    serverName,
    names,
    hosts: known ? [known] : undefined,
    verifiesHost: isReplaced ? 'always' : tls.verifiesSni ? 'unlessMatched' : undefined,
    key: `${digestOf(tls)} ${names.length > 0 ? serverName : known}`,
  };
}

/**
 * The name that a request gives a cluster with `autoName`, from its authority or from the values of
 * the header that overrides it.
 */
export function requestName(authority: string, overrides: readonly unknown[] = []): string {
  return hostOf(overrides.join() || authority).toLowerCase();
}

/** The same endpoint, on a connection for the requests that have this `requestName`. */
export function forRequests(wanted: EndpointTls, name: string): EndpointTls {
  const { autoName, verifiesSni, trust } = wanted.tls;
  if (!autoName) return wanted;
  let result = { ...wanted, key: `${wanted.key} ${name}` };
  if (autoName.isSent && isHostName(name)) {
    result = { ...result, serverName: name, hosts: [name] };
    if (verifiesSni) result = { ...result, names: [], verifiesHost: 'always' };
  }
  // As in Envoy, this is checked as well as the matchers, and in place of the SNI.
  if (!autoName.isVerified) return result;
  return { ...result, names: trust.names, hosts: [name], verifiesHost: 'always' };
}

/** Drops the port (gRFC A101), the brackets of an IPv6 address, and a final dot. */
function hostOf(authority: string): string {
  if (isIP(authority)) return authority;
  return /^\[(.*)\](?::\d+)?$/.exec(authority)?.[1] ?? authority.replace(/\.?(:\d+)?$/, '');
}

function isHostName(host: string): boolean {
  return HOST_NAME.test(host) && !isIP(host);
}

/** Equal TLS settings have equal digests. A secret counts by its fingerprint. */
export function digestOf(tls: object): string {
  let digest = digests.get(tls);
  if (!digest) {
    const text = JSON.stringify(tls, (key, value: unknown) => {
      if (value instanceof ConfigSource) return value.key;
      return key === 'regex' && typeof value === 'object' ? (value as Regex).source : value;
    });
    digests.set(tls, (digest = createHash('sha256').update(text).digest('base64url')));
  }
  return digest;
}
