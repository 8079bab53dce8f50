// Finds the policy that a request matches. Tests of the connection are answered once for each
// connection and tests of the path once for each of its methods, which leaves only the headers.
import { matchesString } from '../../resources/string-match';
import { matchesHeader, matchesValue } from '../match';
import type { Peer, RouteRequest } from '../request';
import { addressBits } from './address-bits';
import type { Policy, Rule } from './model';
import { type Answers, narrowPolicies } from './narrow';

/**
 * Callers choose their paths, so what is kept for them has a limit. Past it, tests run each time.
 */
const MAX_METHODS = 64;
const MAX_METHOD_LENGTH = 256;

interface Connection {
  readonly policies: readonly Policy[];
  readonly byMethod: Map<string, readonly Policy[]>;
}

export class Engine {
  private readonly policies: readonly Policy[];
  private readonly connections = new WeakMap<Peer, Connection>();

  constructor(policies: readonly Policy[], isGateway: boolean) {
    this.policies = narrowPolicies(policies, ({ kind }) =>
      kind === 'gateway' ? isGateway : undefined,
    );
  }

  /** The first policy that matches, if any does. */
  match(request: RouteRequest, peer: Peer): Policy | undefined {
    for (const policy of this.candidates(request, peer)) {
      if (holds(policy.rule, request)) return policy;
    }
    return undefined;
  }

  private candidates({ path, isGrpc }: RouteRequest, peer: Peer): readonly Policy[] {
    let connection = this.connections.get(peer);
    if (!connection) {
      connection = { policies: narrowPolicies(this.policies, about(peer)), byMethod: new Map() };
      this.connections.set(peer, connection);
    }
    const { policies, byMethod } = connection;
    let left = byMethod.get(path);
    if (left) return left;
    if (!isGrpc || byMethod.size >= MAX_METHODS || path.length > MAX_METHOD_LENGTH) return policies;
    left = narrowPolicies(policies, test =>
      test.kind === 'path' ? matchesString(test.path, path) : undefined,
    );
    byMethod.set(path, left);
    return left;
  }
}

function about(peer: Peer): Answers {
  let remote: string | undefined;
  let local: string | undefined;
  // A caller with no certificate has the empty name (gRFC A41).
  const names = peer.principals.length > 0 ? peer.principals : [''];
  return test => {
    switch (test.kind) {
      case 'authenticated': {
        const { name } = test;
        return peer.secure && (!name || names.some(given => matchesString(name, given)));
      }
      case 'remoteIp':
        return (remote ??= addressBits(peer.remoteAddress)).startsWith(test.prefix);
      case 'localIp':
        return (local ??= addressBits(peer.localAddress)).startsWith(test.prefix);
      case 'localPort':
        return peer.localPort >= test.start && peer.localPort < test.end;
      case 'serverName':
        return matchesString(test.name, peer.serverName);
      case 'gateway':
      case 'clientIp':
      case 'path':
      case 'header':
      case 'headerLine':
        return undefined;
    }
  };
}

function holds(rule: Rule, request: RouteRequest): boolean {
  if (typeof rule === 'boolean') return rule;
  switch (rule.kind) {
    case 'header':
      return matchesValue(rule.header, request.header(rule.header.name));
    case 'headerLine':
      return matchesHeader(rule.header, request);
    case 'path':
      return matchesString(rule.path, request.path);
    case 'clientIp':
      return addressBits(request.clientAddress ?? '').startsWith(rule.prefix);
    case 'not':
      return !holds(rule.rule, request);
    case 'and':
      return rule.rules.every(member => holds(member, request));
    case 'or':
      return rule.rules.some(member => holds(member, request));
    default:
      throw new Error(`A test of ${rule.kind} was not answered for its connection`);
  }
}
