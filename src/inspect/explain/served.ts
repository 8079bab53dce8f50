// What a served port would do with a caller. It holds the port's Listener as `serve` does, and asks
// the code that serves at each step: the chain, its TLS, its network filters, its routes and filters.
import type { DetailedPeerCertificate } from 'node:tls';
import { connectionRunner } from '../../filters/connection';
import type { Forecast } from '../../filters/filter';
import { type ActiveFilter, FilterRunner } from '../../filters/runner';
import { type ListenerServices, ListenerVersion, type LiveChain } from '../../inbound/chains';
import type { Connection } from '../../inbound/connection';
import { type FoundListener, watchListener } from '../../inbound/find-listener';
import { listenerFiltersFor, UNINSPECTED } from '../../resources/listener/chain-match';
import type { InboundRequest } from '../../inbound/request';
import type { ChainRouter } from '../../inbound/router';
import type { Inspected, SocketListener } from '../../resources/model/listener';
import { percent } from '../../routing/describe';
import type { Peer } from '../../routing/request';
import type { RoutePlan } from '../../routing/route-plan';
import { ASSUMED_CLAIMS, type Refusal, type Stream } from '../../routing/stream';
import { needsCertificate } from '../../security/acceptor';
import { checkPeerNames } from '../../security/peer-names';
import type { Environment } from '../../util/environment';
import { XdsError, type XdsErrorCode } from '../../util/errors';
import { Log } from '../../util/log';
import { listSome, printable, quote } from '../../util/text';
import { type Caller, certificateFor } from './caller';
import type { Deadline } from './graph';
import type { ExplanationBuilder } from './report';
import type { ResourceChain } from './resources';
import type { ExplainedFilter, LinkName } from './types';
import { forecastOf, plansFor, reportForecast } from './walk-routes';

type Report = ExplanationBuilder<Caller>;

const NOT_TRIED = 'only a real request could try it';
const CHAIN_ADVICE =
  "Compare the caller with each chain's `filter_chain_match`. A mesh's own callers may offer " +
  'an ALPN value of their own, such as istio-http/1.1';
const TLS_ADVICE = "Compare the caller's TLS with the chain's `transport_socket`";
const RULE_ADVICE = 'If the caller should be let in, change that rule or what the caller presents';
const ROUTE_ADVICE = "Compare the request's host, path and headers with the chain's routes";

/** With no `name`, the Listener is found as a sidecar would find it. */
export async function explainServed(
  services: ListenerServices,
  name: string | undefined,
  resources: ResourceChain,
  deadline: Deadline,
  report: Report,
): Promise<void> {
  const { address, protocol } = report.request;
  const watch = watchListener(services.resources, name, address, deadline.wake);
  let version: ListenerVersion | undefined;
  try {
    const found = await deadline.until(() => watch.current());
    if (!found || found instanceof XdsError) {
      resources.addListener(name ?? '*', undefined, undefined);
      const error = found ?? resources.whyPending("the port's Listener");
      return report.fail({ error, share: 1 });
    }
    const held = new ListenerVersion(found.socket, address.port, protocol, services, deadline.wake);
    version = held;
    await deadline.until(() => held.warm);
    const chain = findChain(found, held, report);
    const routes = chain?.config.http?.routes;
    resources.addListener(found.name, typeof routes === 'string' ? routes : undefined, undefined);
    if (!chain) return;
    if (!held.warm) {
      const error = resources.whyPending('the routes and certificates');
      // The port would not serve yet, though what this chain would then do may be known.
      report.fail({ error, share: 1 });
    }
    const peer = await shakeHands(chain, report);
    if (peer) new Walk(chain, peer, services.env, report).run();
  } finally {
    resources.report(report);
    version?.release();
    watch.cancel();
  }
}

function fail(
  report: Report,
  link: LinkName,
  code: XdsErrorCode,
  message: string,
  check?: string,
): undefined {
  report.fail({ error: new XdsError(code, message), share: 1, link, check });
}

function findChain(
  { name, socket }: FoundListener,
  version: ListenerVersion,
  report: Report,
): LiveChain | undefined {
  const { ends, tls } = report.request;
  const listener = `Listener ${quote(name)}`;
  report.served = { listener: name };
  const inspected = inspect(socket, report);
  if (!inspected) return undefined;
  const chain = version.chainFor({ ends } as Connection, inspected);
  if (!chain) {
    const { serverName, applicationProtocols: offered } = inspected;
    const caller = [
      `a ${tls ? 'TLS' : 'plaintext'} connection from ${ends.remoteAddress}`,
      ` to port ${ends.localPort}`,
      serverName && ` for ${quote(serverName)}`,
      offered.length > 0 ? ` that speaks ${listSome(offered, quote)}` : '',
    ].join('');
    const problem = `${listener} has no filter chain for ${caller}`;
    return fail(report, 'chain', 'LISTENER_MISMATCH', problem, CHAIN_ADVICE);
  }
  const { config } = chain;
  report.served = { listener: name, chain: { path: config.path, name: config.name } };
  const label = `${config.path}${config.name && ` ${quote(config.name)}`} of ${listener}`;
  report.checked('chain', label);
  if (!chain.problem) return chain;
  const problem = `${listener} closes the connection: ${chain.problem}`;
  const check = 'Change that setting, or see `xds-mesh validate` for all that the Listener needs';
  return fail(report, 'chain', 'RESOURCE_INVALID', problem, check);
}

/** What the port's listener filters would learn. Gives undefined if one closes the connection. */
function inspect(listener: SocketListener, report: Report): Inspected | undefined {
  const { ends, tls, protocol } = report.request;
  let inspected = UNINSPECTED;
  for (const filter of listenerFiltersFor(listener, ends.localPort)) {
    if (filter.kind === 'proxy') {
      const need = filter.isOptional ? 'may' : 'must';
      report.note('chain', `The caller ${need} send a PROXY header, whose addresses then count`);
    } else if (filter.kind === 'http' && !tls && protocol !== 'tcp') {
      const applicationProtocols = [protocol === 'grpc' ? 'h2c' : 'http/1.1'];
      inspected = { ...inspected, applicationProtocols };
    } else if (filter.kind === 'tls' && tls) {
      const serverName = tls.serverName.toLowerCase();
      inspected = { serverName, transportProtocol: 'tls', applicationProtocols: tls.alpn };
    } else if (filter.kind === 'tls' && filter.closesIfMalformed) {
      const problem = 'The TLS inspector closes a connection that sends no ClientHello';
      return fail(report, 'chain', 'LISTENER_MISMATCH', problem, CHAIN_ADVICE);
    }
  }
  return inspected;
}

/** Gives the caller as filters would see it, unless the chain's TLS turns it away. */
async function shakeHands(chain: LiveChain, report: Report): Promise<Peer | undefined> {
  const caller = report.request;
  const { tls: offered } = caller;
  const { tls: wanted, tcp } = chain.served ?? {};
  const refuse = (why: string): undefined =>
    fail(report, 'identity', 'HANDSHAKE_FAILED', `The handshake fails: ${why}`, TLS_ADVICE);
  if (!wanted) {
    const own = 'the chain has no TLS, so only a server with TLS of its own could answer';
    if (offered && !tcp) return refuse(own);
    report.checked(
      'identity',
      offered ? own : 'the chain takes plaintext, so the caller is anonymous',
    );
    return caller.peer(false);
  }
  if (!offered) return refuse('the chain needs TLS, and the caller speaks plaintext');
  if (chain.version.role === 'server' && !offered.alpn.includes('h2')) {
    return refuse('the caller does not offer the protocol h2');
  }
  const current = chain.certificates?.current();
  const material = current instanceof XdsError ? undefined : current;
  // The rules are still worth trying, since the command may run where the certificates are not.
  if (!material) {
    const why = current instanceof XdsError ? current.message : 'they have not arrived';
    const problem = `The port's own certificates are unavailable: ${why}`;
    fail(report, 'identity', 'CERTIFICATE_UNAVAILABLE', problem);
  }
  const { identity } = offered;
  if (!wanted.trust || identity === undefined) {
    const isNeeded = material
      ? needsCertificate(wanted, material)
      : wanted.requiresClientCertificate;
    if (wanted.trust && isNeeded) return refuse('the chain needs a client certificate');
    const why = wanted.trust
      ? 'the caller has no certificate'
      : 'the chain asks for no certificate';
    report.checked('identity', `TLS admits the caller as anonymous, since ${why}`);
    return caller.peer(true);
  }
  const certificate = await certificateFor(identity);
  const checked = material?.checkPeer({ raw: certificate } as DetailedPeerCertificate);
  // No root has signed this certificate, and a trust bundle's check ends once it finds that.
  const isUnsigned = checked?.message.includes('is not a leaf issued by');
  if (isUnsigned) report.note('identity', 'Any SAN matchers that come by SDS were not tried');
  const error =
    (isUnsigned ? undefined : checked) ?? checkPeerNames(certificate, wanted.trust.names);
  if (error) return refuse(error.message);
  const proviso = 'if a root that the chain trusts has signed its certificate';
  report.checked('identity', `mutual TLS admits ${quote(identity)}, ${proviso}`);
  return caller.peer(true, certificate);
}

/** One connection's way through its chain, once TLS has admitted it. */
class Walk {
  private readonly env: Environment;
  /** The last thing that the port would have logged, which says more than a caller is told. */
  private logged = '';
  private isUndecided = false;

  constructor(
    private readonly chain: LiveChain,
    private readonly peer: Peer,
    env: Environment,
    private readonly report: Report,
  ) {
    const log = new Log();
    log.warn = message => void (this.logged = message);
    // A request that is matched again passes over the routes that take only a fraction.
    this.env = { ...env, log, reporter: undefined, random: () => 1 - Number.EPSILON };
  }

  run(): void {
    const { chain, peer, env, report } = this;
    const filters = this.foreseeing(chain.networkFilters, 1);
    if (connectionRunner(peer, filters, env).start()) return;
    if (chain.served?.tcp) return this.pass('the connection reaches the application');
    if (chain.router) return this.route(chain.router);
    const error = chain.rds?.error;
    if (error) report.fail({ error, share: 1 });
  }

  private route(manager: ChainRouter): void {
    const { report, env } = this;
    const prepared = (): [InboundRequest, Refusal | undefined] => {
      const request = report.request.request(this.peer, env);
      return [request, manager.prepare(request)];
    };
    const [request, early] = prepared();
    if (early) return this.answer(early, 1, 'REQUEST_INVALID');
    if (request.path !== report.request.path) {
      report.note('route', `The Listener normalises the path ${quote(report.request.path)}`);
      report.request.path = request.path;
    }
    const router = manager.routerFor(request.authority);
    const { plans, left } = router
      ? plansFor(router, request, env, report)
      : { plans: [], left: 1 };
    for (const { plan, share } of left > 0 ? [...plans, { plan: undefined, share: left }] : plans) {
      const [own] = prepared();
      const rematch = (): RoutePlan | undefined => router?.route(own, env);
      this.follow(manager, own, plan, share, rematch);
    }
  }

  private follow(
    manager: ChainRouter,
    request: InboundRequest,
    first: RoutePlan | undefined,
    share: number,
    rematch: () => RoutePlan | undefined,
  ): void {
    const { report, env } = this;
    let plan = first;
    const refused = (refusal: Refusal): void => {
      const code = !plan ? 'NO_ROUTE' : plan.problem ? 'UNSUPPORTED_ACTION' : 'REQUEST_INVALID';
      this.answer(refusal, share, code);
    };
    const early = manager.checkRoute(request, plan);
    if (early) return refused(early);
    const filters = this.foreseeing(manager.filtersOf(plan, env), share);
    const runner: FilterRunner = new ForecastRunner(request, plan, filters, env, () => {
      const next = rematch();
      if (next?.route === plan?.route) return runner.route;
      const name = next ? `the route ${quote(next.route.name)}` : 'no route';
      report.note('route', `A filter has the request matched again, and it then takes ${name}`);
      plan = next;
      const value = next && this.foreseeing(next.filters, share);
      return next && (Object.create(next, { filters: { value } }) as RoutePlan);
    });
    const { claims } = report.request;
    if (claims) runner.metadata.set(ASSUMED_CLAIMS, claims);
    if (runner.start()) return;
    const answer = manager.conclude(request, plan);
    const { kind } = plan?.route.action ?? {};
    if (!answer) this.pass('the request reaches the application');
    else if (!plan?.problem && (kind === 'redirect' || kind === 'directResponse')) {
      this.pass(`its route answers it, with status ${answer.httpStatus}`);
    } else refused(answer);
  }

  private pass(outcome: string): void {
    const proviso = this.isUndecided ? ', unless a filter that was not tried refuses it' : '';
    this.report.checked('policy', outcome + proviso);
  }

  /** The connection manager answers the request itself. */
  private answer(refusal: Refusal, share: number, code: XdsErrorCode): void {
    const { report } = this;
    if ((refusal.httpStatus ?? 500) < 400) return report.checked('route', refusal.message);
    const error = refusal.error ?? new XdsError(code, this.logged || refusal.message);
    report.fail({ error, share, check: code === 'NO_ROUTE' ? ROUTE_ADVICE : undefined });
  }

  /** Stands in for each filter with its forecast, so that the runner itself can take them in turn. */
  private foreseeing(filters: readonly ActiveFilter[], share: number): ActiveFilter[] {
    return filters.map(active => {
      const judge = (stream: Stream): Refusal | undefined =>
        this.record(active.name, forecastOf(active.filter, stream), stream, share);
      return { ...active, filter: { ...active.filter, onRequest: judge, onReroute: judge } };
    });
  }

  private record(
    name: string,
    forecast: Forecast,
    { request }: Stream,
    share: number,
  ): Refusal | undefined {
    const { report } = this;
    const { refusal, isUndecided } = forecast;
    const isRefused = refusal !== undefined && refusal.share >= 1;
    const isUnsure = !isRefused && (isUndecided === true || Boolean(refusal?.share));
    const reason =
      forecast.reason ?? (isRefused ? refusal.value.message : isUndecided ? NOT_TRIED : '');
    const entry: ExplainedFilter = {
      name,
      kind: request.isConnection ? 'network' : 'http',
      verdict: isRefused ? 'refuses' : isUnsure ? 'undecided' : 'allows',
      reason: printable(reason),
      share,
    };
    report.filters.push(entry);
    this.isUndecided ||= isUnsure;
    reportForecast(name, forecast, share, report);
    if (!isRefused) return undefined;
    if (this.isUndecided) {
      report.note('policy', 'An earlier filter was not tried, and what it adds could change this');
    }
    const { httpStatus, error } = refusal.value;
    const status = report.request.protocol === 'http' && httpStatus ? ` with ${httpStatus}` : '';
    const part = share < 1 ? `${percent(share)} of requests` : 'the request';
    const act = request.isConnection
      ? `Network filter ${quote(name)} closes the connection`
      : `Filter ${quote(name)} refuses ${part}${status}`;
    const check = error ? undefined : RULE_ADVICE;
    report.fail({ error: new XdsError('FILTER_FAILED', `${act}: ${reason}`), share, check });
    return refusal.value;
  }
}

class ForecastRunner extends FilterRunner {
  constructor(
    request: InboundRequest,
    plan: RoutePlan | undefined,
    filters: readonly ActiveFilter[],
    env: Environment,
    protected override readonly rematch: () => RoutePlan | undefined,
  ) {
    super(request, plan, filters, env);
  }
}
