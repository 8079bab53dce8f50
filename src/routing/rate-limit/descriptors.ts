// From a request and its route's rules to the descriptors that it is counted under.
import { isIPv4, isIPv6, SocketAddress } from 'node:net';
import type { RateLimitAction, RateLimitRule } from '../../resources/model/rate-limits';
import { NONE } from '../../resources/validation';
import type { Exchange } from '../filters/filter';
import { matchesHeader, matchesValue } from '../match';
import type { RouteRequest } from '../request';

export interface Entry {
  readonly key: string;
  readonly value: string;
}

export interface Descriptor {
  readonly entries: readonly Entry[];
  readonly hits: number | undefined;
}

export interface RuleChoice {
  /** The filter's own, which replace those of the route and its virtual host. */
  readonly rules: readonly RateLimitRule[];
  readonly stage: number;
  readonly hostRules: 'unless_route' | 'include' | 'ignore';
}

export function rulesFor(choice: RuleChoice, where: Exchange['route']): readonly RateLimitRule[] {
  if (choice.rules.length > 0) return choice.rules;
  if (!where || where.route.http?.action) return NONE;
  const { action } = where.route;
  const forward = action.kind === 'forward' ? action : undefined;
  const own = forward?.rateLimits ?? NONE;
  const { hostRules, stage } = choice;
  const includesHost =
    forward?.includesHostRateLimits === true ||
    hostRules === 'include' ||
    (hostRules === 'unless_route' && own.length === 0);
  const inherited = (includesHost ? where.virtualHost.rateLimits : undefined) ?? NONE;
  return [...own, ...inherited].filter(rule => rule.stage === stage);
}

export function describe(rules: readonly RateLimitRule[], exchange: Exchange): Descriptor[] {
  return rules.flatMap(({ actions, hitsAddend }) => {
    const entries: Entry[] = [];
    for (const action of actions) {
      const entry = entryOf(action, exchange);
      if (entry) entries.push(entry);
      else if (!('skipIfAbsent' in action && action.skipIfAbsent)) return [];
    }
    return entries.length > 0 ? { entries, hits: hitsAddend } : [];
  });
}

function entryOf(action: RateLimitAction, { request, route, env }: Exchange): Entry | undefined {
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
      return entry(action.key, firstValue(request, action.name));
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

/** Joined repeats would give a caller a fresh descriptor for each value that it adds. */
function firstValue(
  request: RouteRequest & { firstHeader?(name: string): string | undefined },
  name: string,
): string | undefined {
  return request.firstHeader?.(name) ?? request.header(name);
}

/** A process's own requests have none. */
function addressOf({ clientAddress, peer }: RouteRequest): string | undefined {
  const address = (clientAddress ?? peer?.remoteAddress)?.replace(/^::ffff:(?=\d+\.)|%.*$/gi, '');
  if (address === undefined || isIPv4(address)) return address;
  return isIPv6(address) ? shortest(address) : undefined;
}

function shortest(address: string): string {
  return new SocketAddress({ address, family: 'ipv6' }).address;
}

function mask(address: string | undefined, v4Bits: number, v6Bits: number): string | undefined {
  if (address === undefined) return undefined;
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
