// From a request and its route's rules to the descriptors that it is counted under.
import { isIPv4, isIPv6, SocketAddress } from 'node:net';
import { networkInterfaces } from 'node:os';
import type { RateLimitAction, RateLimitRule } from '../../resources/model/http';
import { NONE } from '../../resources/validation';
import { matchesHeader, matchesValue } from '../../routing/match';
import type { RouteRequest } from '../../routing/request';
import { filterFailure, type Refusal, type Stream } from '../../routing/stream';
import { lazy } from '../../util/descriptors';
import type { Environment } from '../../util/environment';
import { draw } from './settings';

const LOOPBACK = '127.0.0.1';

export interface Entry {
  readonly key: string;
  readonly value: string;
}

export interface Descriptor {
  readonly entries: readonly Entry[];
  readonly rule: RateLimitRule;
}

export interface RuleChoice {
  /** The filter's own, which replace those of the route and its virtual host. */
  readonly rules: readonly RateLimitRule[];
  readonly stage: number;
  readonly hostRules: 'unless_route' | 'include' | 'ignore';
}

export function answersItself(plan: Stream['route']): boolean {
  return plan?.route.action.kind === 'redirect' || plan?.route.action.kind === 'directResponse';
}

function rulesFor(choice: RuleChoice, where: Stream['route']): readonly RateLimitRule[] {
  if (choice.rules.length > 0) return choice.rules;
  if (!where || answersItself(where)) return NONE;
  const { action } = where.route;
  const forward = action.kind === 'forward' ? action : undefined;
  const own = forward?.rateLimits ?? NONE;
  const { hostRules, stage } = choice;
  const includesHost =
    forward?.includesHostRateLimits === true ||
    hostRules === 'include' ||
    (hostRules === 'unless_route' && own.length === 0);
  const inherited = (includesHost ? where.virtualHost.rateLimits : undefined) ?? NONE;
  return [...own, ...inherited].filter(rule => rule.stage === stage || rule.problem);
}

/** A refusal if the rules that apply cannot be followed, since the request must not go unlimited. */
export function describe(choice: RuleChoice, stream: Stream): Descriptor[] | Refusal {
  const rules = rulesFor(choice, stream.route).filter(rule => isOn(rule, stream.env));
  for (const rule of rules) {
    const problem = problemOf(rule, stream.request);
    if (problem) return filterFailure(`A rate limit cannot be applied: ${problem}`);
  }
  return rules.flatMap(rule => {
    const entries: Entry[] = [];
    for (const action of rule.actions) {
      const entry = entryOf(action, stream);
      if (entry) entries.push(entry);
      else if (!('skipIfAbsent' in action && action.skipIfAbsent)) return [];
    }
    return entries.length > 0 ? { entries, rule } : [];
  });
}

function isOn({ disableKey }: RateLimitRule, env: Environment): boolean {
  return (
    !disableKey ||
    draw({ fraction: 1, fractionKey: `ratelimit.${disableKey}.http_filter_enabled` }, env)
  );
}

function problemOf({ problem, actions }: RateLimitRule, request: RouteRequest): string | undefined {
  const isServer = request.peer && request.isCall;
  return isServer && actions.some(({ kind }) => kind === 'destination_cluster')
    ? 'rate_limits has a `destination_cluster` action, and a server has no clusters'
    : problem;
}

function entryOf(action: RateLimitAction, { request, route, env }: Stream): Entry | undefined {
  const entry = (key: string, value: string | undefined): Entry | undefined =>
    value === undefined ? undefined : { key, value };
  switch (action.kind) {
    case 'source_cluster':
      return entry(action.kind, env.localCluster ?? '');
    case 'destination_cluster':
      return entry(action.kind, route?.cluster || undefined);
    case 'remote_address':
      return entry(action.kind, addressOf(request));
    case 'masked_remote_address':
      return entry(action.kind, mask(addressOf(request), action.v4Bits, action.v6Bits));
    case 'generic_key':
      return entry(action.key, action.value);
    case 'header':
      // Joined repeats would give a caller a fresh descriptor for each value that it adds.
      return entry(action.key, request.firstHeader(action.name));
    case 'query':
      return entry(action.key, request.queryParameter(action.name));
    case 'header_match':
    case 'query_match': {
      const matches = action.matchers.every(matcher =>
        action.kind === 'header_match'
          ? matchesHeader(matcher, request)
          : matchesValue(matcher, request.queryParameter(matcher.name)),
      );
      return matches === action.expectMatch ? entry(action.key, action.value) : undefined;
    }
  }
}

/** The address that a sidecar would see this process's requests come from. */
const ownInterface = lazy(
  () =>
    Object.values(networkInterfaces())
      .flat()
      .find(each => each && !each.internal && !each.address.startsWith('fe80:')) ?? {
      address: LOOPBACK,
    },
);

/** A caller on a Unix socket has no address, and counts as loopback so that it is limited too. */
function addressOf({ clientAddress, peer }: RouteRequest): string {
  const given = clientAddress ?? peer?.remoteAddress ?? ownInterface().address;
  const address = given.replace(/%.*$/, '');
  if (!isIPv6(address)) return address || LOOPBACK;
  return shortest(address).replace(/^::ffff:(?=\d+\.)/, '');
}

function shortest(address: string): string {
  return new SocketAddress({ address, family: 'ipv6' }).address;
}

function mask(address: string, v4Bits: number, v6Bits: number): string {
  const keep = (part: number, width: number, bits: number): number =>
    part - (part % 2 ** Math.min(Math.max(width - bits, 0), width));
  if (isIPv4(address)) {
    const parts = address.split('.').map((part, i) => keep(Number(part), 8, v4Bits - 8 * i));
    return `${parts.join('.')}/${v4Bits}`;
  }
  // A URL spells an embedded IPv4 address in hexadecimal.
  const halves = new URL(`http://[${address}]`).hostname.slice(1, -1).split('::');
  const [head = [], tail = []] = halves.map(half => (half ? half.split(':') : []));
  const groups = [...head, ...Array<string>(8 - head.length - tail.length).fill('0'), ...tail];
  const parts = groups.map((part, i) => keep(parseInt(part, 16), 16, v6Bits - 16 * i).toString(16));
  return `${shortest(parts.join(':'))}/${v6Bits}`;
}
