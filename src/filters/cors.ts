// Envoy's CORS filter. All of its settings are on routes and virtual hosts.
import { matchesString } from '../resources/matchers';
import type { CorsPolicy } from '../resources/model/http';
import { validateCorsPolicy } from '../resources/route/forward';
import { tolerantly } from '../resources/route/reading';
import { fractionOf } from '../routing/match';
import type { RouteRequest } from '../routing/request';
import type { Refusal, Stream } from '../routing/stream';
import { XdsError } from '../util/errors';
import * as wire from '../wire/http-routes';
import type { Filter, FilterType, Forecast } from './filter';

const PACKAGE = 'envoy.extensions.filters.http.cors.v3';

/** An override's policy, or why it cannot be used. The filter in a chain has neither. */
interface Config {
  readonly value?: CorsPolicy | undefined;
  readonly problem?: string | undefined;
}

export const cors: FilterType<Config> = {
  type: `${PACKAGE}.Cors`,
  sides: ['outbound', 'inbound'],
  httpOnly: true,
  parse(bytes, check) {
    check.decode(wire.cors.Cors, bytes);
    return {};
  },
  override: {
    type: `${PACKAGE}.CorsPolicy`,
    parse: (bytes, check) =>
      tolerantly(check, () => validateCorsPolicy(check.decode(wire.cors.CorsPolicy, bytes), check)),
  },
  create(_, { overrides }) {
    const problem = overrides.find(override => override.problem)?.problem;
    if (!problem) return new Cors(merge(overrides.map(({ value }) => value)));
    const error = new XdsError(
      'UNSUPPORTED_ACTION',
      `The route's CorsPolicy cannot be used: ${problem}`,
    );
    return { onRequest: () => ({ httpStatus: 500, message: error.message, error }) };
  },
};

/** `policies` begins with the most specific. */
function merge(policies: readonly (CorsPolicy | undefined)[]): CorsPolicy | undefined {
  return policies.reduceRight((outer, inner) => {
    if (!outer || !inner) return inner ?? outer;
    return { ...outer, fractionKey: '', ...inner };
  }, undefined);
}

class Cors implements Filter {
  constructor(private readonly policy: CorsPolicy | undefined) {}

  foresee({ request }: Stream): Forecast {
    const isUndecided =
      request.header(':method') === 'OPTIONS' && Boolean(request.header('origin'));
    return { isUndecided, reason: isUndecided ? 'it may answer a preflight itself' : undefined };
  }

  onRequest(stream: Stream): Refusal | undefined {
    const { request, route: { route, virtualHost } = {} } = stream;
    const origin = request.header('origin');
    const action = route?.action;
    if (!origin || (action?.kind !== 'forward' && action?.kind !== 'nonForwarding'))
      return undefined;
    const own = action.kind === 'forward' ? action.http?.cors : undefined;
    // The `cors` fields count only where no level has an override.
    const policy = this.policy ?? merge([own, virtualHost?.http?.cors]);
    if (!policy || !this.applies(policy, stream)) return undefined;

    // To Envoy, a matcher that accepts the text `*` accepts every origin.
    const allowed = policy.origins?.some(
      one => matchesString(one, '*') || matchesString(one, origin),
    );
    const answers = isPreflight(request) && (allowed || policy.forwardsOtherPreflights === false);
    const add = (name: string, value: string | undefined): void => {
      if (value !== undefined) stream.addResponseHeader(`access-control-${name}`, value, true);
    };
    if (allowed) {
      add('allow-origin', origin);
      add('expose-headers', policy.exposedHeaders);
    }
    if (policy.credentials && (allowed || answers)) add('allow-credentials', 'true');
    if (!answers) return undefined;

    const asked = (name: string) => request.header(`access-control-request-${name}`) ?? '';
    add('allow-methods', policy.methods === '*' ? asked('method') : policy.methods);
    add('allow-headers', policy.headers === '*' ? asked('headers') : policy.headers);
    add('max-age', policy.maxAge);
    if (policy.privateNetwork && asked('private-network') === 'true') {
      add('allow-private-network', 'true');
    }
    return { httpStatus: 200, message: 'A CORS preflight was answered', body: '' };
  }

  private applies(policy: CorsPolicy, { env }: Stream): boolean {
    const share = fractionOf(policy, env);
    return share === 1 || env.random() < share;
  }
}

function isPreflight(request: RouteRequest): boolean {
  return (
    request.header(':method') === 'OPTIONS' && !!request.header('access-control-request-method')
  );
}
