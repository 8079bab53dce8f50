// An outbound policy's routes.
import { isDeepStrictEqual } from 'node:util';
import type { Route } from '../../resources/model/routes';
import { NONE } from '../../resources/validation';
import { isUnconditional } from '../../routing/match';
import { quote } from '../../util/text';
import { type Backends, type ProtocolSettings, readAccrual } from './backends';
import { type Check, nameOf } from './check';
import { ANY_REQUEST, chooseTlsRoute, rankRoutes } from './match';
import {
  checkChoices,
  type Choice,
  failingRule,
  NO_LIMITS,
  readLimits,
  routeOf,
  type Rule,
} from './rule';
import { type Failure, fault, readSteps, type Step, unsupported, type WireFilter } from './steps';
import type * as wire from './wire';

interface Routes {
  readonly routes: readonly (wire.HttpRoute | wire.GrpcRoute)[];
  readonly failureAccrual?: wire.Maybe<wire.FailureAccrual>;
}

interface RouteBackend {
  readonly backend?: wire.Maybe<wire.Backend>;
  readonly filters: readonly WireFilter[];
}

const NO_ROUTE = fault('NO_ROUTE', 404, 'No route of the outbound policy matches');
const NEEDS_TLS = fault(
  'UNSUPPORTED_ACTION',
  500,
  'The outbound policy has protocol.tls, which takes only TLS that names its server',
);
const NEEDS_HTTP = fault('UNSUPPORTED_ACTION', 500, 'The outbound policy takes only HTTP');
const NO_BACKEND = fault('UNSUPPORTED_ACTION', 500, 'The route has no backend');
const INVALID_BACKEND = fault('UNSUPPORTED_ACTION', 500, "The route's backend is invalid");

export class PolicyReader {
  constructor(
    private readonly target: string,
    private readonly backends: Backends,
    private readonly check: Check,
  ) {}

  read({ protocol }: wire.Policy): Route[] {
    const { check } = this;
    return check.within('protocol', () => {
      const { detect, http1, http2, grpc, opaque, tls } = protocol ?? {};
      if (http1) return this.routes('http1', http1, false);
      if (http2) return this.routes('http2', http2, true);
      if (grpc) return this.routes('grpc', grpc, true);
      if (opaque) return [routeOf(this.target, ANY_REQUEST, this.opaque(opaque.routes))];
      if (tls) return [routeOf(this.target, ANY_REQUEST, this.refusing(NEEDS_TLS))];
      if (!detect) return check.reject('', 'is required');
      return check.within('detect', () => {
        const first = detect.http1 ?? check.reject('http1', 'is required');
        const second = detect.http2 ?? check.reject('http2', 'is required');
        const same = (key: keyof Routes): boolean => isDeepStrictEqual(first[key], second[key]);
        if (same('routes') && same('failureAccrual')) return this.routes('http2', second, false);
        // A dispatcher speaks HTTP/1.1 unless it is told otherwise, and a gRPC channel HTTP/2.
        const forHttp = this.routes('http1', first, false);
        return [
          ...forHttp.map(route => ({ ...route, match: { ...route.match, httpOnly: true } })),
          ...this.routes('http2', second, false),
        ];
      });
    });
  }

  /** The one route of a connection that is not read as HTTP. It has no `serverName` unless it is TLS. */
  readConnection({ protocol }: wire.Policy, serverName: string): Route {
    const { check, backends } = this;
    const { detect, opaque, tls } = protocol ?? {};
    const rule = check.within('protocol', () => {
      if (opaque) return this.opaque(opaque.routes);
      if (tls) return check.within('tls', () => this.tls(tls.routes, serverName));
      if (!detect) return this.refusing(NEEDS_HTTP);
      return check.within('detect', () => this.opaque(detect.opaque?.routes ?? NONE));
    });
    const choices = rule.choices.map((choice): Choice => {
      const failure = choice.steps.find(step => step.kind === 'fail');
      if (!failure) return choice;
      const cluster = backends.refusal(failure.code ?? 'FILTER_FAILED', failure.message);
      return { cluster, weight: choice.weight, steps: NONE, isInvalid: true };
    });
    return routeOf(this.target, ANY_REQUEST, { ...rule, choices });
  }

  private routes(field: 'http1' | 'http2' | 'grpc', message: Routes, http2: boolean): Route[] {
    const { check, target } = this;
    return check.within(field, () => {
      const shared = { http2, failureAccrual: readAccrual(message.failureAccrual, check) };
      const read = (rule: wire.Rule, route: Routes['routes'][number]): Rule => ({
        name: nameOf(route.metadata),
        limits: readLimits(rule, check),
        allowsL5dHeaders: rule.allowL5dRequestHeaders,
        ...this.distribution(rule, shared),
      });
      const kind = field === 'grpc' ? 'grpc' : 'http';
      const { failing } = this;
      const ranked = rankRoutes(message.routes, kind, check, { read, failing, authority: target });
      checkChoices(
        ranked.reduce((sum, { value }) => sum + value.choices.length, 0),
        check,
      );
      const routes = ranked.map(each => routeOf(target, each.match, each.value, each.prefixLength));
      const coversAll = routes.some(
        ({ match }) => match.path === ANY_REQUEST.path && isUnconditional(match),
      );
      if (coversAll) return routes;
      return [...routes, routeOf(target, ANY_REQUEST, this.refusing(NO_ROUTE))];
    });
  }

  private opaque(routes: readonly wire.OpaqueRoute[]): Rule {
    const { check } = this;
    const [route] = routes;
    return check.within('opaque', () => {
      if (routes.length > 1) check.skip('routes[1]');
      return check.within('routes[0]', () => this.firstRule(route));
    });
  }

  /** Every route is read, so that a fault is found when the policy comes. */
  private tls(routes: readonly wire.TlsRoute[], serverName: string): Rule {
    const rules = this.check.each('routes', routes, route => this.firstRule(route));
    const chosen = rules[chooseTlsRoute(routes, serverName, this.check)];
    if (!serverName) return this.refusing(NEEDS_TLS);
    const problem = `No TLSRoute matches the server name ${quote(serverName)}`;
    return chosen ?? this.refusing(fault('NO_ROUTE', 404, problem));
  }

  /** These rules have nothing to match, so the first takes everything. */
  private firstRule(route: wire.OpaqueRoute | wire.TlsRoute | undefined): Rule {
    const rule = route?.rules[0];
    if (!rule) return this.refusing(NO_ROUTE);
    if (route.rules.length > 1) this.check.skip('rules[1]');
    const chosen = this.check.within('rules[0]', () => this.distribution(rule, {}));
    return { name: nameOf(route.metadata), limits: NO_LIMITS, ...chosen };
  }

  private readonly failing = (problem: string): Rule =>
    failingRule('unsupported', unsupported(problem), this.backends);

  private refusing(failure: Failure): Rule {
    return failingRule('no route', failure, this.backends);
  }

  private distribution(
    rule: wire.Rule | wire.OpaqueRule,
    shared: ProtocolSettings,
  ): Pick<Rule, 'choices' | 'skipsEmpty'> {
    const { check } = this;
    const steps = readSteps(rule.filters, check);
    const { firstAvailable, randomAvailable, kind } = rule.backends ?? {};
    if (!kind) check.reject('backends', 'is required');
    const ordered: readonly RouteBackend[] = firstAvailable?.backends ?? NONE;
    const weighted: readonly { backend?: wire.Maybe<RouteBackend>; weight: number }[] =
      randomAvailable?.backends ?? NONE;
    const choices = [
      ...check.each('backends.first_available.backends', ordered, (backend, index) =>
        this.choice(backend, index === 0 ? 1 : 0, steps, shared),
      ),
      ...check
        .each('backends.random_available.backends', weighted, ({ backend, weight }) => {
          if (!backend) return check.reject('backend', 'is required');
          // A sidecar does not look at the weight of an only backend.
          const share = weighted.length === 1 ? weight || 1 : weight;
          if (share === 0) return [];
          return check.within('backend', () => [this.choice(backend, share, steps, shared)]);
        })
        .flat(),
    ];
    if (choices.length > 0) return { choices, skipsEmpty: true };
    const none = { cluster: this.backends.none(), weight: 1, steps: [...steps, NO_BACKEND] };
    return { choices: [none], skipsEmpty: false };
  }

  private choice(
    { backend, filters }: RouteBackend,
    weight: number,
    outer: readonly Step[],
    shared: ProtocolSettings,
  ): Choice {
    const { check, backends } = this;
    if (!backend) return check.reject('backend', 'is required');
    const cluster = check.within('backend', () => backends.read(backend, shared, check));
    const own = readSteps(filters, check);
    // A request meets its route's filters first, and a response its backend's.
    const isForResponse = (step: Step): boolean => step.kind === 'response';
    const steps = [
      ...outer.filter(step => !isForResponse(step)),
      ...own,
      ...outer.filter(isForResponse),
    ];
    if (cluster !== undefined) return { cluster, weight, steps };
    steps.push(INVALID_BACKEND);
    return { cluster: backends.none(), weight, steps, isInvalid: true };
  }
}
