// Judges connections and requests by a port's policy of the moment.
import { status } from '@grpc/grpc-js';
import { LRUCache } from 'lru-cache';
import { isDeepStrictEqual } from 'node:util';
import { Bucket } from '../../filters/rate-limit/limiter';
import { DenialLog } from '../../filters/rbac/denial-log';
import { type ActiveFilter, FilterRunner } from '../../filters/runner';
import type { Connection, Guard } from '../../inbound/connection';
import { Http2Request } from '../../inbound/http2';
import { BAD_REQUEST, type InboundRequest } from '../../inbound/request';
import { addressBits } from '../../routing/address-bits';
import { isUnconditional, meetsConditions } from '../../routing/match';
import type { Peer } from '../../routing/request';
import { createRouteFinder, type RouteFinder } from '../../routing/route-index';
import type { Refusal, Stream } from '../../routing/stream';
import type { Environment } from '../../util/environment';
import { messageOf } from '../../util/errors';
import { runStep } from '../routes/filter';
import type { Step } from '../routes/steps';
import type { TapRegistry } from '../tap/registry';
import type { Payload } from './detect';
import { accessOf, PENDING, type PortPolicy, type RateLimit, type Rule } from './policy';
import { ambiguityOf, readingsOf } from './readings';
import { tapRequest } from './tapping';

const CLIENT_ID = 'l5d-client-id';
const ORIGINAL_PROTOCOL = 'l5d-orig-proto';

/** A bucket fills in a second, so one is forgotten early only if this many others call within it. */
const MAX_CALLERS = 10_000;

const refusal = (httpStatus: number, grpcStatus: number, message: string): Refusal => ({
  httpStatus,
  grpcStatus,
  message,
});

// None of these says anything of the rules.
const DENIED = refusal(403, status.PERMISSION_DENIED, 'The request is not authorized');
const NO_ROUTE = refusal(404, status.NOT_FOUND, 'No route matches the request');
const LIMITED = refusal(429, status.RESOURCE_EXHAUSTED, 'Too many requests');
const BROKEN = refusal(500, status.INTERNAL, 'The request could not be judged');
const NOT_READY = refusal(503, status.UNAVAILABLE, 'The server has no policy yet');

const denials = new DenialLog('Linkerd policy refused');
const audits = new DenialLog('Linkerd policy, in audit mode, let through');

/** The stream that this guard's filters are given, whose request is always an inbound one. */
type InboundStream = Stream & { readonly request: InboundRequest };

interface Routes {
  readonly rules: readonly Rule[];
  readonly finder: RouteFinder<Rule>;
}

export class PolicyGuard implements Guard {
  readonly identityHeader = CLIENT_ID;
  /** The port's number, once it listens. */
  port = 0;
  /** It is unset if connections are judged, and not requests. */
  private routes: Routes | undefined;
  private readonly filters = new WeakMap<Rule, readonly ActiveFilter[]>();
  private limiter: Limiter | undefined;
  /** These are the connections whose bytes go to the application as they come. */
  private readonly forwarded = new WeakMap<Connection, Payload>();

  constructor(
    public policy: PortPolicy,
    private readonly env: Environment,
    private readonly taps: TapRegistry,
  ) {
    this.update(policy);
  }

  update(policy: PortPolicy): void {
    const { rules, rateLimit } = policy;
    this.policy = policy;
    this.routes = rules && { rules, finder: createRouteFinder(rules) };
    // A change to something else must not fill the buckets.
    if (isDeepStrictEqual(rateLimit, this.limiter?.limit)) return;
    this.limiter = rateLimit && new Limiter(rateLimit, this.env.clock.now());
  }

  /** From now on, the connection as a whole needs an authorization. */
  forward(connection: Connection, payload: Payload): void {
    this.forwarded.set(connection, payload);
  }

  /** Whether a connection may be open. One that has left HTTP is judged by its last request. */
  admits(connection: Connection): boolean {
    const { peer, upgrade } = connection;
    const { addresses } = this.policy;
    if (addresses.length > 0 && !addresses.includes(addressBits(peer.localAddress))) {
      this.log(denials, peer, 'a connection', 'does not list the address that was called');
      return false;
    }
    if (!this.routes) return this.authorizes(peer, 'a connection');
    const payload = this.forwarded.get(connection);
    if (payload && !this.admitsPayload(peer, payload, this.routes)) return false;
    if (!upgrade) return true;
    const request = upgrade();
    const rule = this.route(this.routes, request);
    return 'route' in rule && this.authorizes(peer, request.path, rule);
  }

  judge(request: InboundRequest): Refusal | undefined {
    const { routes } = this;
    // No sidecar sends an upgrade over HTTP/2, and a change of policy could not revoke one.
    if (request.upgrade && request instanceof Http2Request) return BAD_REQUEST;
    echoOriginalProtocol(request);
    nameCaller(request);
    if (!routes) return undefined;
    const found = this.route(routes, request);
    const refusal = 'route' in found ? this.filter(found, request) : found;
    const route = 'route' in found ? found.route : undefined;
    // What the application's own TLS protects is not for a tap to see.
    if (this.taps.active && !this.forwarded.has(request.connection)) {
      tapRequest(this.taps, request, this.port, this.policy, route);
    }
    return refusal;
  }

  /** A route's authorizations count for nothing here, since there is no request to match it. */
  private admitsPayload(peer: Peer, payload: Payload, { rules }: Routes): boolean {
    const { protocol, rateLimit } = this.policy;
    let why;
    if (this.policy === PENDING) why = 'is not over';
    else if (protocol !== 'detect') {
      why = `has the protocol ${protocol}, and the server speaks TCP or TLS of its own`;
    } else if (
      payload === 'http' &&
      (rateLimit || !rules.some(matchesAll) || rules.some(({ filters }) => filters.length > 0))
    ) {
      why = 'has routes or a rate limit, which cannot be applied to HTTP for a TCP server';
    } else return this.authorizes(peer, 'a connection');
    this.log(denials, peer, 'a connection', why);
    return false;
  }

  /** These filters decide at once, and look at neither the response nor the outcome. */
  private filter(rule: Rule, request: InboundRequest): Refusal | undefined {
    const runner = new FilterRunner(request, undefined, this.filtersOf(rule), this.env);
    const refusal = runner.start() as Refusal | undefined;
    // An HTTP caller is told only the status of a failure that the route injects.
    if (!refusal?.error) return refusal?.body ? { ...refusal, body: '' } : refusal;
    this.log(denials, request.peer, request.path, `could not be applied: ${refusal.message}`);
    return BROKEN;
  }

  private route(routes: Routes, request: InboundRequest): Rule | Refusal {
    const { rules, finder } = routes;
    const { path, peer } = request;
    const refuse = (answer: Refusal, why: string): Refusal => {
      this.log(denials, peer, path, why);
      return answer;
    };
    if (this.policy === PENDING) return refuse(NOT_READY, 'is not over');
    try {
      const best = finder.find(request, this.env);
      const ambiguity = ambiguityOf(request) ?? this.slipsPast(routes, best, request);
      if (ambiguity && !this.treatsAllAlike(rules, peer)) {
        return refuse(BAD_REQUEST, `has routes that differ for this caller, and ${ambiguity}`);
      }
      const rule = ambiguity ? rules.find(matchesAll) : best;
      return rule ?? refuse(NO_ROUTE, 'has no route that matches');
    } catch (error) {
      return refuse(BROKEN, `could not be applied: ${messageOf(error)}`);
    }
  }

  /**
   * Says how, if the application might take a request that `best` allows for one that the policy
   * would refuse, or would filter otherwise.
   */
  private slipsPast(
    { rules, finder }: Routes,
    best: Rule | undefined,
    request: InboundRequest,
  ): string | undefined {
    const { peer } = request;
    if (!best || this.denies(peer, best) || (rules.length === 1 && matchesAll(best))) {
      return undefined;
    }
    // To miss a redirect is harmless, and many lead to just such another spelling.
    const isStricter = (rule: Rule): boolean =>
      this.denies(peer, rule) ||
      (rule.filters !== best.filters && rule.filters.some(({ kind }) => kind !== 'redirect'));
    const readings = readingsOf(request.path);
    if (!readings) return 'its path can be read in too many ways';
    for (const path of readings) {
      const rule: Rule | undefined =
        path === request.path ? best : finder.find(request, this.env, path);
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
    if (request.method !== 'HEAD') return false;
    const asGet = Object.create(request, { method: { value: 'GET' } }) as InboundRequest;
    return meetsConditions(match, asGet, this.env);
  }

  private denies(peer: Peer, { route }: Rule): boolean {
    return accessOf(peer, this.policy, route) === 'denied';
  }

  /** If so, there is nothing to slip past, however the handler reads the request. */
  private treatsAllAlike(rules: readonly Rule[], peer: Peer): boolean {
    const fallback = rules.find(matchesAll);
    if (!fallback) return false;
    const isDenied = (rule: Rule): boolean => this.denies(peer, rule);
    const hasOwnFilters = ({ filters }: Rule): boolean =>
      filters.length > 0 && filters !== fallback.filters;
    return isDenied(fallback) || rules.every(rule => !isDenied(rule) && !hasOwnFilters(rule));
  }

  /** Authorization comes first, then the route's own filters, then the rate limit. */
  private filtersOf(rule: Rule): readonly ActiveFilter[] {
    let filters = this.filters.get(rule);
    if (filters) return filters;
    filters = [
      filterOf('authorization', ({ request: { peer, path } }) =>
        this.authorizes(peer, path, rule) ? undefined : DENIED,
      ),
      ...rule.filters.map(step => filterOf(step.kind, stream => applyStep(step, rule, stream))),
      filterOf('rate limit', ({ request }) => this.limit(request)),
    ];
    this.filters.set(rule, filters);
    return filters;
  }

  private authorizes(peer: Peer, what: string, rule?: Rule): boolean {
    const access = accessOf(peer, this.policy, rule?.route);
    if (access === 'allowed') return true;
    const why = `has no authorization for it${rule ? ` on ${rule.route.name}` : ''}`;
    this.log(access === 'audited' ? audits : denials, peer, what, why);
    return access === 'audited';
  }

  private limit({ path, peer }: InboundRequest): Refusal | undefined {
    const { limiter } = this;
    const exceeded = limiter?.exceeded(peer.principals[0], this.env.clock.now());
    if (!limiter || !exceeded) return undefined;
    this.log(denials, peer, path, `is over the ${exceeded} limit of ${limiter.limit.name}`);
    return LIMITED;
  }

  private log(log: DenialLog, peer: Peer, what: string, why: string): void {
    log.add(this.env, peer, what, `${this.policy.name} on port ${this.port} ${why}`);
  }
}

function filterOf(
  name: string,
  onRequest: (stream: InboundStream) => Refusal | undefined,
): ActiveFilter {
  return { name, filter: { onRequest } };
}

function applyStep(step: Step, rule: Rule, stream: InboundStream): Refusal | undefined {
  const { route, filters: steps, prefixLength = 0 } = rule;
  const refusal = runStep(step, { name: route.name, steps, prefixLength }, stream);
  if (step.kind !== 'request') return refusal;
  const host = step.edits.findLast(({ name }) => name === 'host');
  if (host) stream.request.setAuthority(host.value);
  nameCaller(stream.request);
  return refusal;
}

/** Neither the caller nor a route's filter decides what the application is told of the caller. */
function nameCaller({ headers, peer }: InboundRequest): void {
  const identity = peer.principals[0];
  if (identity === undefined) headers.remove(CLIENT_ID);
  else headers.set(CLIENT_ID, identity);
}

/** A sidecar that carried HTTP/1 as HTTP/2 is told which version to answer its application in. */
function echoOriginalProtocol(request: InboundRequest): void {
  const version = /^HTTP\/1\.[01]/.exec(request.headers.get(ORIGINAL_PROTOCOL) ?? '')?.[0];
  request.headers.remove(ORIGINAL_PROTOCOL);
  if (!version || !(request instanceof Http2Request)) return;
  request.editResponse(({ headers }) => headers.set(ORIGINAL_PROTOCOL, version));
}

function matchesAll({ match }: Rule): boolean {
  const { path } = match;
  return isUnconditional(match) && path.kind === 'prefix' && path.value.length <= 1;
}

const bucketOf = (rate: number, now: number): Bucket | undefined =>
  rate > 0 ? new Bucket({ maxTokens: rate, tokensPerFill: rate, fillMs: 1000 }, now) : undefined;

/** The buckets of one HTTPLocalRateLimitPolicy. */
class Limiter {
  private readonly total: Bucket | undefined;
  private readonly overrides = new Map<string, Bucket | undefined>();
  private readonly callers = new LRUCache<string, Bucket>({ max: MAX_CALLERS });

  constructor(
    readonly limit: RateLimit,
    now: number,
  ) {
    this.total = bucketOf(limit.total, now);
    for (const { rate, identities } of limit.overrides) {
      const bucket = bucketOf(rate, now);
      for (const identity of identities) this.overrides.set(identity, bucket);
    }
  }

  /**
   * Counts a request, and names the limit that it is over. Callers with no identity count as one.
   */
  exceeded(identity: string | undefined, now: number): string | undefined {
    if (this.total?.take(1, now) === false) return 'total';
    if (identity !== undefined && this.overrides.has(identity)) {
      return this.overrides.get(identity)?.take(1, now) === false ? 'override' : undefined;
    }
    const key = identity ?? '';
    let bucket = this.callers.get(key);
    if (!bucket && (bucket = bucketOf(this.limit.identity, now))) this.callers.set(key, bucket);
    return bucket?.take(1, now) === false ? 'identity' : undefined;
  }
}
