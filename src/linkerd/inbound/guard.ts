// Judges connections and requests by a port's policy of the moment.
import { status } from '@grpc/grpc-js';
import { isDeepStrictEqual } from 'node:util';
import { DenialLog } from '../../filters/rbac/denial-log';
import { matchesString } from '../../resources/matchers';
import { addressBits } from '../../routing/address-bits';
import { isUnconditional, meetsConditions } from '../../routing/match';
import type { Environment } from '../../util/environment';
import { messageOf } from '../../util/errors';
import { locationOf } from '../routes/redirect';
import { PENDING } from './defaults';
import { Limiter } from './limiter';
import { accessOf, type Answer, type Caller, type PortPolicy, type Rule } from './policy';
import { readingsOf } from './readings';
import { CLIENT_ID, type InboundRequest } from './request';

const answer = (httpStatus: number, grpcStatus: number, message: string): Answer => ({
  httpStatus,
  grpcStatus,
  message,
});

// None of these says anything of the rules.
export const BAD_REQUEST = answer(400, status.INTERNAL, 'The request is malformed');
const DENIED = answer(403, status.PERMISSION_DENIED, 'The request is not authorized');
const NO_ROUTE = answer(404, status.NOT_FOUND, 'No route matches the request');
const LIMITED = answer(429, status.RESOURCE_EXHAUSTED, 'Too many requests');
const BROKEN = answer(500, status.INTERNAL, 'The request could not be judged');
const NOT_READY = answer(503, status.UNAVAILABLE, 'The server has no policy yet');

const denials = new DenialLog('Linkerd policy refused');
const audits = new DenialLog('Linkerd policy, in audit mode, let through');

export class Guard {
  /** For the log. */
  port = 0;
  private limiter: Limiter | undefined;

  constructor(
    public policy: PortPolicy,
    private readonly env: Environment,
  ) {}

  update(policy: PortPolicy): void {
    this.policy = policy;
    const { rateLimit } = policy;
    // A change to something else must not fill the buckets.
    if (isDeepStrictEqual(rateLimit, this.limiter?.limit)) return;
    this.limiter = rateLimit && new Limiter(rateLimit, this.env.clock.now());
  }

  /** Whether a connection may be open. `upgrade` is the request that took it out of HTTP. */
  admits(caller: Caller, upgrade?: InboundRequest): boolean {
    const { addresses, rules } = this.policy;
    if (addresses.length > 0 && !addresses.includes(addressBits(caller.peer.localAddress))) {
      this.log(denials, caller, 'a connection', 'does not list the address that was called');
      return false;
    }
    if (!rules) return this.authorizes(caller, 'a connection');
    return !upgrade || !('httpStatus' in this.route(rules, upgrade, caller));
  }

  /** Undefined if the request, whose headers this edits, may go to its handler. */
  judge(request: InboundRequest, caller: Caller): Answer | undefined {
    try {
      request.set(CLIENT_ID, caller.identity);
      const { rules } = this.policy;
      if (!rules) return undefined;
      if (this.policy === PENDING) {
        this.log(denials, caller, request.path, 'is not over');
        return NOT_READY;
      }
      const rule = this.route(rules, request, caller);
      if ('httpStatus' in rule) return rule;
      return this.filter(rule, request, caller) ?? this.limit(request, caller);
    } catch (error) {
      this.log(denials, caller, request.path, `could not be applied: ${messageOf(error)}`);
      return BROKEN;
    }
  }

  private route(rules: readonly Rule[], request: InboundRequest, caller: Caller): Rule | Answer {
    const { path } = request;
    const best = this.ruleFor(rules, request, path);
    const ambiguity = request.ambiguity ?? this.slipsPast(rules, best, request, caller);
    if (ambiguity && !this.treatsAllAlike(rules, caller)) {
      this.log(denials, caller, path, `has routes that differ for this caller, and ${ambiguity}`);
      return BAD_REQUEST;
    }
    const rule = ambiguity ? rules.find(matchesAll) : best;
    if (!rule) {
      this.log(denials, caller, path, 'has no route that matches');
      return NO_ROUTE;
    }
    request.route = rule.route;
    return this.authorizes(caller, path, rule) ? rule : DENIED;
  }

  private ruleFor(rules: readonly Rule[], request: InboundRequest, path: string): Rule | undefined {
    return rules.find(
      ({ match }) => matchesString(match.path, path) && meetsConditions(match, request, this.env),
    );
  }

  /**
   * Says how, if the application might take a request that `best` allows for one that the policy
   * would refuse, or would filter otherwise.
   */
  private slipsPast(
    rules: readonly Rule[],
    best: Rule | undefined,
    request: InboundRequest,
    caller: Caller,
  ): string | undefined {
    if (!best || this.denies(caller, best) || (rules.length === 1 && matchesAll(best))) {
      return undefined;
    }
    // To miss a redirect is harmless, and many lead to just such another spelling.
    const isStricter = (rule: Rule): boolean =>
      this.denies(caller, rule) ||
      (rule.filters !== best.filters && rule.filters.some(({ kind }) => kind !== 'redirect'));
    const readings = readingsOf(request.path);
    if (!readings) return 'its path can be read in too many ways';
    for (const path of readings) {
      const rule: Rule | undefined =
        path === request.path ? best : this.ruleFor(rules, request, path);
      if (!rule || (rule !== best && isStricter(rule))) {
        return 'its path can be read in more than one way';
      }
      for (const other of rules) {
        if (other === rule) break;
        if (other.resembles(path) && this.mightMeet(other, request) && isStricter(other)) {
          return `a router could take it for a request of ${other.route.name}`;
        }
      }
    }
    return undefined;
  }

  /** Routers give a HEAD request to the handler for GET. */
  private mightMeet({ match }: Rule, request: InboundRequest): boolean {
    if (meetsConditions(match, request, this.env)) return true;
    return request.method === 'HEAD' && meetsConditions(match, request.withMethod('GET'), this.env);
  }

  private denies(caller: Caller, { route }: Rule): boolean {
    return accessOf(caller, this.policy, route) === 'denied';
  }

  /** If so, there is nothing to slip past, however the handler reads the request. */
  private treatsAllAlike(rules: readonly Rule[], caller: Caller): boolean {
    const fallback = rules.find(matchesAll);
    if (!fallback) return false;
    const isDenied = (rule: Rule): boolean => this.denies(caller, rule);
    const hasOwnFilters = ({ filters }: Rule): boolean =>
      filters.length > 0 && filters !== fallback.filters;
    return isDenied(fallback) || rules.every(rule => !isDenied(rule) && !hasOwnFilters(rule));
  }

  private authorizes(caller: Caller, what: string, rule?: Rule): boolean {
    const access = accessOf(caller, this.policy, rule?.route);
    if (access === 'allowed') return true;
    const why = `has no authorization for it${rule ? ` on ${rule.route.name}` : ''}`;
    this.log(access === 'audited' ? audits : denials, caller, what, why);
    return access === 'audited';
  }

  private filter(
    { filters, prefixLength = 0 }: Rule,
    request: InboundRequest,
    caller: Caller,
  ): Answer | undefined {
    for (const filter of filters) {
      if (filter.kind === 'redirect') {
        const { scheme, authority, path, query: search } = request;
        const location = locationOf(
          filter.redirect,
          { scheme, authority, path, search },
          prefixLength,
        );
        if (location)
          return { ...answer(filter.redirect.status, status.NOT_FOUND, 'Redirected'), location };
      } else if (filter.kind === 'request') {
        request.edit(filter.edits);
        request.set(CLIENT_ID, caller.identity);
      } else if (filter.kind === 'fail' && this.env.random() < filter.share) {
        if (!filter.code) return filter;
        this.log(denials, caller, request.path, `could not be applied: ${filter.message}`);
        return BROKEN;
      }
    }
    return undefined;
  }

  private limit({ path }: InboundRequest, caller: Caller): Answer | undefined {
    const { limiter } = this;
    const exceeded = limiter?.exceeded(caller.identity, this.env.clock.now());
    if (!limiter || !exceeded) return undefined;
    this.log(denials, caller, path, `is over the ${exceeded} limit of ${limiter.limit.name}`);
    return LIMITED;
  }

  private log(log: DenialLog, { peer }: Caller, what: string, why: string): void {
    log.add(this.env, peer, what, `${this.policy.name} on port ${this.port} ${why}`);
  }
}

function matchesAll({ match }: Rule): boolean {
  const { path } = match;
  return isUnconditional(match) && path.kind === 'prefix' && path.value.length <= 1;
}
