import type { Regex } from '../../resources/model/matchers';
import { addressBits, rangeBits } from '../../routing/address-bits';
import { quote } from '../../util/text';
import { io } from '../../wire/generated/linkerd-inbound';
import { ipText } from '../addresses';
import { canonicalDnsName } from '../identity/names';
import { Check } from '../routes/check';
import { rankRoutes } from '../routes/match';
import { readPolicyRegex } from '../routes/regex';
import { readSteps } from '../routes/steps';
import {
  type Authorization,
  EVERY_REQUEST,
  isUri,
  type PolicyRoute,
  type PortPolicy,
  type RateLimit,
  type Rule,
} from './policy';
import { looseMatcherOf } from './readings';

type Route = io.linkerd.proxy.inbound.HttpRoute | io.linkerd.proxy.inbound.GrpcRoute;
type Labels = PortPolicy['labels'];
type Maybe<T> = T | null | undefined;

/** Throws, naming the field, if any of the policy can't be enforced. */
export function decodePolicy(bytes: Buffer): { policy: PortPolicy; skipped: readonly string[] } {
  const check = new Check();
  const server = check.decode(io.linkerd.proxy.inbound.Server, bytes);
  const { kind, detect, http1, http2, grpc } = server.protocol ?? {};
  const protocol = kind ?? check.reject('protocol', 'is required');
  const http = http1 ?? http2;
  const routes = detect?.httpRoutes ?? (http ?? grpc)?.routes;
  const policy: PortPolicy = {
    name: nameOf(server.labels, 'policy'),
    protocol,
    labels: server.labels,
    addresses: check.each('server_ips', server.serverIps, ip => addressBits(textOf(ip, check))),
    authorizations: readAuthorizations(server.authorizations, check),
    rules:
      routes &&
      check.within(`protocol.${protocol}`, () => readRules(routes, grpc ? 'grpc' : 'http', check)),
    rateLimit: readRateLimit(detect?.httpLocalRateLimit ?? http?.localRateLimit),
    detectTimeoutMs: check.duration('protocol.detect.timeout', detect?.timeout),
  };
  return { policy, skipped: check.skipped };
}

function labelsOf(metadata: Maybe<io.linkerd.proxy.meta.Metadata>): Labels {
  const { group = '', kind = 'default', name = metadata?.default ?? '' } = metadata?.resource ?? {};
  return { group, kind, name };
}

function nameOf({ kind, name = '' }: Labels, noun: string): string {
  const isResource = kind !== 'default' && /^[a-z]{1,64}$/i.test(kind ?? '');
  const what = kind === 'server' ? 'Server' : kind;
  return `${isResource ? what : `the default ${noun}`} ${quote(name)}`;
}

function readRules(routes: readonly Route[], kind: 'http' | 'grpc', check: Check): Rule[] {
  // A sidecar takes an empty list for a controller that knows nothing of routes.
  if (routes.length === 0) return [EVERY_REQUEST];
  const read = check.each('routes', routes, message => {
    const labels = labelsOf(message.metadata);
    const authorizations = readAuthorizations(message.authorizations, check);
    const route: PolicyRoute = { name: nameOf(labels, 'route'), labels, authorizations };
    return { hosts: message.hosts, rules: message.rules, route };
  });
  const ranked = rankRoutes(read, kind, check, {
    read: (rule, { route }) => ({ route, filters: readSteps(rule.filters, check) }),
  });
  const foldCase = (source: string): Regex => readPolicyRegex('path', `(?i)${source}`, check);
  return ranked.map(({ value, ...rest }) => ({
    ...rest,
    ...value,
    resembles: looseMatcherOf(rest.match.path, foldCase),
  }));
}

function readRateLimit(
  message: Maybe<io.linkerd.proxy.inbound.HttpLocalRateLimit>,
): RateLimit | undefined {
  if (!message) return undefined;
  return {
    name: nameOf(labelsOf(message.metadata), 'rate limit'),
    total: message.total?.requestsPerSecond ?? 0,
    identity: message.identity?.requestsPerSecond ?? 0,
    overrides: message.overrides.map(({ limit, clients }) => ({
      rate: limit?.requestsPerSecond ?? 0,
      identities: clients?.identities.map(identityOf) ?? [],
    })),
  };
}

function textOf(address: Maybe<io.linkerd.proxy.net.IPAddress>, check: Check): string {
  return ipText(address) ?? check.reject('', 'has no address');
}

function rangeOf(network: Maybe<io.linkerd.proxy.net.IPNetwork>, check: Check): string {
  const [address, length] = [textOf(network?.ip, check), network?.prefixLen ?? 0];
  return rangeBits(address, length) ?? check.reject('', `is ${address}/${length}, not a network`);
}

const identityOf = ({ name }: { name: string }): string =>
  isUri(name) ? name : canonicalDnsName(name);

function callersOf(
  authentication: io.linkerd.proxy.inbound.Authz['authentication'],
  check: Check,
): Authorization['callers'] {
  if (authentication?.unauthenticated) return 'any';
  const { unauthenticated, identities: named } = authentication?.meshTLS ?? {};
  if (unauthenticated) return 'tls';
  if (!named) return check.reject('authentication', 'does not say whom it permits');
  return {
    identities: new Set(named.identities.map(identityOf)),
    suffixes: named.suffixes.map(({ parts }) =>
      parts.length > 0 ? `.${canonicalDnsName(parts.join('.'))}` : '',
    ),
  };
}

function readAuthorizations(
  list: readonly io.linkerd.proxy.inbound.Authz[],
  check: Check,
): readonly Authorization[] {
  return check.each('authorizations', list, ({ metadata, labels, networks, authentication }) => ({
    isAudit: (metadata ? metadata.default : labels.kind === 'default' && labels.name) === 'audit',
    networks: check.each('networks', networks, ({ net, except }) => ({
      range: check.within('net', () => rangeOf(net, check)),
      except: check.each('except', except, network => rangeOf(network, check)),
    })),
    callers: callersOf(authentication, check),
  }));
}
