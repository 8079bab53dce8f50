// External authorization, which asks a service about each request or each connection.
import { booleanOf, type RuntimeValue } from '../../resources/runtime';
import { withHyphens } from '../../routing/header-edits';
import type { Peer } from '../../routing/request';
import type { Body, Refusal, Stream } from '../../routing/stream';
import { fractionOf } from '../../routing/match';
import { UNAVAILABLE } from '../../util/protocol';
import { asBuffer } from '../../wire/scalars';
import type { Filter, FilterType, Forecast, Verdict } from '../filter';
import { draw } from '../rate-limit/settings';
import type { Answer } from './answer';
import { askByGrpc, askByHttp, isOffByMetadata, isWaived, shareMetadata } from './check';
import { encodeConnectionCheck, encodeRequestCheck, httpCheck, isListed } from './check-request';
import { applyAnswer, refusalOf, validateEdits } from './edits';
import {
  type BodySettings,
  type CheckConfig,
  type GrpcService,
  type HttpConfig,
  parseHttpFilter,
  parseNetworkFilter,
  parseRoute,
  type RouteConfig,
  withRoutes,
} from './settings';

const HTTP_TYPE = 'envoy.extensions.filters.http.ext_authz.v3.ExtAuthz';
const HTTP_NAMESPACE = 'envoy.filters.http.ext_authz';
const NETWORK_NAMESPACE = 'envoy.filters.network.ext_authz';
const FAILURE_MARK = 'x-envoy-auth-failure-mode-allowed';
const MAX_BODY_BYTES = 64 * 1024 * 1024;
/** A caller's own credentials and message, and what the connection manager has vouched for. */
const NEVER_FORGED =
  /^(:|(host|authorization|cookie|content-(type|length|encoding)|transfer-encoding|connection|upgrade|te|x-request-id|x-forwarded-(for|proto|port|client-cert))$)/;

const OFF_BY_METADATA = '`filter_enabled_metadata` does not match, so no service is asked';
const OFF_BY_SHARE = '`filter_enabled` is zero, so no service is asked';

const DENIED: Refusal = { httpStatus: 403, message: 'Access denied' };
const ENDED: Refusal = { httpStatus: 400, message: 'The request has ended' };
const UNUSABLE: Refusal = { httpStatus: 500, message: 'The request could not be authorized' };
const TOO_LARGE: Refusal = {
  httpStatus: 413,
  grpcStatus: 8,
  message: 'Payload Too Large',
  headers: [['content-type', 'text/plain']],
  body: 'Payload Too Large',
};
const UNCHECKED: Refusal = {
  httpStatus: 503,
  grpcStatus: UNAVAILABLE,
  message: 'The route has changed since the request was authorized',
  canJudgeAgain: true,
};

export const extAuthz: FilterType<HttpConfig | RouteConfig> = {
  type: HTTP_TYPE,
  responseFlag: 'UAEX',
  sides: ['inbound'],
  enforcesSecurity: true,
  parse: parseHttpFilter,
  override: { type: `${HTTP_TYPE}PerRoute`, parse: parseRoute },
  create(_, { name, inChain, overrides }) {
    const routes = overrides as readonly RouteConfig[];
    if (routes[0]?.disabled) return undefined;
    return new RequestAuthorizer(name, withRoutes(inChain as HttpConfig, routes));
  },
};

export const networkExtAuthz: FilterType<CheckConfig> = {
  type: 'envoy.extensions.filters.network.ext_authz.v3.ExtAuthz',
  sides: ['network'],
  responseFlag: 'UAEX',
  enforcesSecurity: true,
  parse: parseNetworkFilter,
  create: config => ({
    onRequest(stream) {
      if (begin(config, stream, NETWORK_NAMESPACE)) return undefined;
      const { peer } = stream.request;
      return peer ? authorizeConnection(config, stream, peer) : DENIED;
    },
    foresee(stream) {
      const isOff = begin(config, stream, NETWORK_NAMESPACE);
      return { reason: isOff ? OFF_BY_METADATA : reasonOf(config), isUndecided: !isOff };
    },
  }),
};

async function authorizeConnection(
  config: CheckConfig,
  stream: Stream,
  peer: Peer,
): Promise<Refusal | undefined> {
  const check = encodeConnectionCheck(config, stream, peer);
  const answer = await askByGrpc(config.service as GrpcService, check, stream);
  if (!answer) return ENDED;
  shareMetadata(stream, NETWORK_NAMESPACE, answer.metadata);
  if (answer.kind === 'failed') return isWaived(config, answer, stream) ? undefined : DENIED;
  return answer.kind === 'allowed' || config.shadowMode ? undefined : DENIED;
}

/** Claims the filter's namespace, and gives true if `filter_enabled_metadata` turns the filter off. */
function begin(config: CheckConfig, stream: Stream, namespace: string): boolean {
  const isOff = isOffByMetadata(config, stream);
  shareMetadata(stream, namespace);
  return isOff;
}

function reasonOf(config: CheckConfig): string {
  const role = config.shadowMode ? 'is asked in shadow mode' : 'decides';
  return `${config.service.description} ${role}`;
}

/** What the filters of this kind have done for one request. */
interface Progress {
  /** The `key` of each that has let it through. */
  readonly passed: string[];
  /** The request headers that they have written, which are therefore not the caller's. */
  readonly written: string[];
}

const progresses = new WeakMap<Stream, Progress>();

class RequestAuthorizer implements Filter {
  /** It is equal for the routes on which a request would be put to the same service in the same way. */
  readonly #key: string;

  constructor(
    name: string,
    private readonly config: HttpConfig,
  ) {
    const { service, body, contextExtensions } = config;
    const extensions = Object.entries(contextExtensions).sort(([a], [b]) => (a < b ? -1 : 1));
    const address =
      service.kind === 'grpc' ? service.source.key : service.headersToAdd.map(each => each.value);
    this.#key = JSON.stringify([name, service, address, body, extensions]);
  }

  onRequest(stream: Stream): Verdict {
    const { config } = this;
    const { headers, peer } = stream.request;
    if (!progresses.get(stream)?.written.includes(FAILURE_MARK)) headers.remove(FAILURE_MARK);
    if (begin(config, stream, HTTP_NAMESPACE)) return this.whenOff(stream);
    // As in Envoy, a request that has no route is not put to the service. `onReroute` catches it if
    // a later filter finds it one.
    if (!stream.route) return undefined;
    if (draw(config.enabled, stream.env)) return peer ? this.authorize(stream, peer) : DENIED;
    return this.whenOff(stream) ?? this.pass(stream, []);
  }

  onReroute(stream: Stream): Refusal | undefined {
    if (progresses.get(stream)?.passed.includes(this.keyFor(stream))) return undefined;
    return isOffByMetadata(this.config, stream) ? this.whenOff(stream) : UNCHECKED;
  }

  foresee(stream: Stream): Forecast {
    const { config } = this;
    const isOff = begin(config, stream, HTTP_NAMESPACE);
    const offShare = isOff ? 1 : 1 - fractionOf(config.enabled, stream.env);
    const value = offShare > 0 ? this.whenOff(stream) : undefined;
    const reason = isOff ? OFF_BY_METADATA : offShare === 1 ? OFF_BY_SHARE : reasonOf(config);
    const refusal = value && { value, share: offShare };
    return { reason, refusal, isUndecided: offShare < 1 };
  }

  /** The service may go by the route's metadata too. */
  private keyFor({ route }: Stream): string {
    const metadata = this.config.routeMetadataNamespaces.length > 0 && route?.route.metadata;
    return metadata ? this.#key + asBuffer(metadata).toString('latin1') : this.#key;
  }

  private whenOff({ env }: Stream): Refusal | undefined {
    const { denyAtDisable, errorStatus, shadowMode } = this.config;
    const { value, runtimeKey } = denyAtDisable;
    const given = runtimeKey ? env.runtime?.snapshot.get(runtimeKey) : undefined;
    const denies = booleanOf(given as RuntimeValue | undefined) ?? value;
    return denies && !shadowMode ? { ...DENIED, httpStatus: errorStatus } : undefined;
  }

  private async authorize(stream: Stream, peer: Peer): Promise<Refusal | undefined> {
    const { config } = this;
    const { service } = config;
    const read = config.body && (await readBody(config.body, config.shadowMode, stream));
    if (read && !('bytes' in read)) return read;
    const askedAt = stream.env.clock.now();
    const answer = await (service.kind === 'grpc'
      ? askByGrpc(service, encodeRequestCheck(config, stream, peer, read), stream)
      : askByHttp(service, httpCheck(config, service, stream, read), stream));
    if (!answer) return ENDED;
    if (answer.metadata && config.ingestsMetadata) {
      const duration = Math.floor(stream.env.clock.now() - askedAt);
      const timing = answer.kind === 'allowed' && { ext_authz_duration: duration };
      shareMetadata(stream, HTTP_NAMESPACE, { ...answer.metadata, ...timing });
    }
    const verdict = this.obey(answer, stream);
    if (typeof verdict !== 'string') return verdict;
    const subject = `The answer of ${service.description}`;
    stream.env.log.warn(`${subject} ${verdict}. Such requests are refused`);
    return UNUSABLE;
  }

  /** Gives text if the answer cannot be followed. */
  private obey(answer: Answer, stream: Stream): Refusal | string | undefined {
    const { config } = this;
    if (answer.kind === 'allowed') {
      const edits = validateEdits(answer, config, stream.request);
      if (typeof edits === 'string' && !config.shadowMode) return edits;
      const removed = this.removeForged(stream);
      if (typeof edits === 'string') return this.pass(stream, removed);
      const { written } = progressOf(stream);
      for (const { name, overwrite } of edits.headers) if (overwrite === true) written.push(name);
      return this.pass(stream, [...removed, ...applyAnswer(edits, stream)]);
    }
    const isLetIn = answer.kind === 'failed' ? isWaived(config, answer, stream) : config.shadowMode;
    if (!isLetIn) {
      return refusalOf(answer.reply, answer.kind === 'failed' ? config.errorStatus : 403, config);
    }
    const removed = this.removeForged(stream);
    if (answer.kind === 'failed' && config.failureModeAllow && config.marksFailure) {
      stream.request.headers.set(FAILURE_MARK, 'true');
      progressOf(stream).written.push(FAILURE_MARK);
    }
    return this.pass(stream, removed);
  }

  /**
   * The application takes the headers of `allowed_upstream_headers` for the service's. Envoy lets a
   * caller's through whenever the service sends none, or is down.
   */
  private removeForged(stream: Stream): string[] {
    const { service } = this.config;
    const removed: string[] = [];
    if (service.kind !== 'http' || service.upstreamHeaders.length === 0) return removed;
    const { written } = progressOf(stream);
    stream.request.headers.removeWhere(name => {
      const isOurs = [name, withHyphens(name)].some(each =>
        isListed(service.upstreamHeaders, each),
      );
      return (
        isOurs && !NEVER_FORGED.test(name) && !written.includes(name) && removed.push(name) > 0
      );
    });
    return removed;
  }

  /** `edited` names the request headers that have changed. */
  private pass(stream: Stream, edited: readonly string[]): undefined {
    const { clearsRouteCache, routingHeaders } = this.config;
    progressOf(stream).passed.push(this.keyFor(stream));
    const affectsRoute = (name: string): boolean =>
      routingHeaders.length === 0 || name === ':path' || routingHeaders.includes(name);
    if (clearsRouteCache && edited.some(affectsRoute)) stream.clearRouteCache();
    return undefined;
  }
}

function progressOf(stream: Stream): Progress {
  let progress = progresses.get(stream);
  if (!progress) progresses.set(stream, (progress = { passed: [], written: [] }));
  return progress;
}

/** Gives undefined for a request that has no body. */
async function readBody(
  { maxBytes, allowsPartial }: BodySettings,
  shadowMode: boolean,
  stream: Stream,
): Promise<Body | Refusal | undefined> {
  const { request } = stream;
  // What follows its headers is a tunnel, which opens only once the request has been let through.
  if (request.header(':method') === 'CONNECT') return undefined;
  const limit = Math.min(maxBytes, MAX_BODY_BYTES);
  const takesPart = shadowMode || (allowsPartial && limit === maxBytes);
  if (!takesPart && Number(request.header('content-length')) > limit) return TOO_LARGE;
  try {
    const body = await stream.body(limit);
    if (!body.isWhole && !takesPart) return TOO_LARGE;
    return body.bytes.length > 0 ? body : undefined;
  } catch {
    return ENDED;
  }
}
